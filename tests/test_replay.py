"""A replay sees what forward saw, and leaves no trace."""

import functools
import types
import weakref

import pytest
import torch
from blocks import Plain, Subclass, all_forms, assert_same, batch, loss, stack
from helpers import HAS_TORCHSCRIPT, Counted, engine_runs, gradients, mlp, random_state, relative_error
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import invtorch
from invtorch import InversionError, invertible_checkpoint, reuse


class Stateful(nn.Module):
    """Its output depends on a buffer that it updates."""

    def __init__(self, size, update):
        super().__init__()
        self.update = update
        self.register_buffer("state", torch.ones(size))

    def forward(self, x):
        self.update(self)
        return (x * self.state.mean()).sin()


class Noise(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator(torch.get_default_device()).manual_seed(1)

    def forward(self, x):
        return x * torch.rand(x.shape, generator=self.generator, dtype=x.dtype)


class Attention(nn.Module):
    def forward(self, x):
        x = x[None, None].contiguous()
        return nn.functional.scaled_dot_product_attention(x, x, x)[0, 0]


def in_place(module):
    module.state.mul_(1.1)


def through_data(module):
    module.state.data.mul_(1.1)


def rebinding(module):
    module.state = module.state * 1.1


SUBNETS = {
    "dropout": lambda: mlp(4, nn.Dropout()),
    "rrelu": lambda: mlp(4, nn.RReLU()),
    "own generator": lambda: mlp(4, Noise()),
    "batch norm": lambda: mlp(4, nn.BatchNorm1d(8)),
    "cumulative batch norm": lambda: mlp(4, nn.BatchNorm1d(8, momentum=None)),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)),
    "old spectral norm": lambda: nn.utils.spectral_norm(nn.Linear(4, 4)),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
    "torchscript": lambda: torch.jit.script(mlp(4, nn.BatchNorm1d(8), nn.Dropout())),
    "lazy": lambda: nn.Sequential(nn.LazyLinear(4), nn.Dropout()),
    "in-place activation": lambda: mlp(4, nn.Linear(8, 8), nn.ELU(inplace=True)),
    "transformer": lambda: nn.TransformerEncoderLayer(4, 2, 8, activation="gelu"),
    **{
        f"buffer of {size}, {update.__name__}": lambda size=size, update=update: mlp(4, Stateful(size, update))
        for size in (3, 5000)
        for update in (in_place, through_data, rebinding)
    },
}


@all_forms
@pytest.mark.parametrize("subnet", SUBNETS.values(), ids=SUBNETS)
@pytest.mark.filterwarnings("ignore:Lazy modules", "ignore:`torch.jit.script")
def test_two_forwards_then_backwards(form, subnet):
    if subnet is SUBNETS["torchscript"] and not HAS_TORCHSCRIPT:
        pytest.skip("this PyTorch has no TorchScript")
    if subnet is SUBNETS["own generator"] and torch.get_default_device().type == "simulated":
        pytest.skip("the simulated device has only its default generator")

    def program(net):
        first, second = loss(net(batch())), loss(net(batch()))
        first.backward(retain_graph=True)
        (first + second).backward()
        loss(net(batch())).backward()

    assert_same(form, program, fallback=subnet is SUBNETS["lazy"], subnet=subnet)


@all_forms
@pytest.mark.parametrize("name", ["dropout", "batch norm", "spectral norm"])
def test_one_subnetwork_serves_everywhere(form, name):
    def program(net):
        shared = SUBNETS[name]().double()
        for block in net.modules():
            if hasattr(block, "f"):
                block.f = block.g = shared
        loss(net(batch())).backward()

    assert_same(form, program)


def set_dropout(net):
    for module in net.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.49


def replace_modules(net):
    for module in list(net.modules()):
        if isinstance(module, nn.Sequential) and isinstance(module[1], nn.Tanh):
            module[1] = nn.Sigmoid()


CHANGES = {
    "eval": nn.Module.eval,
    "attribute": set_dropout,
    "submodule": replace_modules,
    "freeze": lambda net: net[1].requires_grad_(False),
    "seed": lambda net: torch.manual_seed(5),
    "no_grad forward": torch.no_grad()(lambda net: net(batch())),
}


@all_forms
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_between_forward_and_backward(form, change):
    def program(net):
        y = net(batch())
        change(net)
        state = repr(net), net.training
        loss(y).backward()
        assert (repr(net), net.training) == state

    assert_same(form, program, subnet=lambda: mlp(4, nn.BatchNorm1d(8), nn.Dropout()))


@all_forms
@pytest.mark.parametrize("name", ["batch norm", "spectral norm"])
def test_a_forward_in_eval_mode_then_one_in_training_mode(form, name):
    def program(net):
        x = batch()
        y = net.eval()(x)
        net.train()(batch())
        loss(y).backward()
        return x

    assert_same(form, program, subnet=SUBNETS[name])


@all_forms
def test_functional_call(form):
    def program(net):
        weights = {name: (each * 1.01).detach().requires_grad_() for name, each in net.named_parameters()}
        loss(torch.func.functional_call(net, weights, batch())).backward()
        return [each.grad for each in weights.values()]

    assert_same(form, program)


@all_forms
def test_the_attention_kernel_is_chosen_for_forward_only(form):
    def program(net):
        with sdpa_kernel(SDPBackend.MATH):
            y = net(batch())
        loss(y).backward()

    assert_same(form, program, subnet=lambda: mlp(4, Attention()))


@all_forms
@pytest.mark.parametrize("where", ["forward", "backward"])
def test_autocast_in_one_pass_only(form, where, device):
    def run(form):
        torch.manual_seed(0)
        net = stack(form, dtype=torch.float32)
        with torch.autocast(device.type, torch.bfloat16, enabled=where == "forward"):
            y = net(batch(dtype=torch.float32))
        with torch.autocast(device.type, torch.bfloat16, enabled=where == "backward"):
            loss(y).backward()
        return gradients(net)

    # Replayed in the wrong precision, the gradients would be about 5e-3 off.
    assert relative_error(run(form), run(Plain)) < 1e-3


def test_loop_variables_that_closures_share():
    def run(call):
        torch.manual_seed(0)
        nets = nn.ModuleList(mlp(8, nn.BatchNorm1d(16)).double() for _ in range(3))
        a, b = batch(), batch()
        for f in nets:
            a, b = call(lambda a, b: (b, a + f(b)), lambda b, y: (y - f(b), b), a, b)  # noqa: B023
        loss(a * b).backward()
        return gradients(nets), list(nets.buffers())

    torch.testing.assert_close(run(invertible_checkpoint), run(lambda f, _, *args: f(*args)))


class Holder:
    def __init__(self, net):
        self.nets = {"net": [net]}

    def method(self, x):
        return self.nets["net"][0](x)


@pytest.mark.parametrize(
    "hide",
    [
        lambda net: Holder(net).method,
        lambda net: lambda x, net=net: net(x),
        lambda net: (lambda box: lambda x: box.net.forward(x))(types.SimpleNamespace(net=net)),
        lambda net: (lambda nets: lambda x: sum(each(x) for each in nets))([net]),
        lambda net: functools.partial(Holder.method, Holder(net)),
        lambda net: torch.enable_grad()(lambda x: net(x)),
    ],
)
def test_modules_are_found_however_a_function_holds_them(hide):
    norm = nn.BatchNorm1d(8).double()
    f = hide(norm)
    _, y = invertible_checkpoint(lambda a, b: (b, a + f(b)), lambda b, y: (y - f(b), b), batch(), batch())
    mean = norm.running_mean.clone()
    loss(y).backward()
    assert norm.num_batches_tracked == 1 and torch.equal(norm.running_mean, mean)


def test_a_closure_over_a_model_depends_only_on_the_block_it_indexes():
    model = nn.ModuleDict({"blocks": nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 8)])}).double()
    index, b = 0, batch(requires_grad=False)
    _, y = invertible_checkpoint(
        lambda a, b: (b, a + model.blocks[index](b)), lambda b, y: (y - model.blocks[index](b), b), batch(), b
    )
    nn.init.zeros_(model.blocks[1].weight)
    y.sum().backward()
    torch.testing.assert_close(model.blocks[0].weight.grad, b.sum(0).expand(8, 8))


@pytest.mark.parametrize("keep_input", [False, True])
def test_a_flag_that_changes_before_backward(keep_input):
    settings, x = types.SimpleNamespace(boost=False), batch()
    with engine_runs():
        y = invertible_checkpoint(
            lambda x: (x * (1 + settings.boost)).sinh(),
            lambda y: y.asinh() / (1 + settings.boost),
            x,
            keep_input=keep_input,
        )
        settings.boost = True
        y.sum().backward()
    assert settings.boost
    torch.testing.assert_close(x.grad, x.cosh())


class WarmUp(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.steps = 0

    def forward(self, x):
        self.steps += 1
        return super().forward(x) * self.steps / 200


@all_forms
def test_a_counter_moves_once_per_step(form):
    def program(net):
        for _ in range(2):
            loss(net(batch())).backward()
        return [each.steps for each in net.modules() if isinstance(each, WarmUp)]

    assert_same(form, program, subnet=WarmUp)


def test_a_shared_subnetwork_runs_twice_per_use():
    f = Counted(mlp(4)).double()
    loss(nn.Sequential(Subclass(f, f), Subclass(f, f))(batch())).backward()
    assert f.calls == 8


class Positioned(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.position = 0

    def forward(self, x):
        self.position += 100
        return (super().forward(x) + self.position).sin()


@all_forms
def test_a_position_that_forward_advances(form):
    assert_same(form, lambda net: [loss(net(batch())).backward() for _ in range(2)], subnet=Positioned)


def test_an_index_that_closures_share():
    def run(call):
        torch.manual_seed(0)
        nets = nn.Sequential(*(mlp(8, nn.BatchNorm1d(16)) for _ in range(3))).double()
        a, b = batch(), batch()
        for i in range(3):
            a, b = call(lambda a, b: (b, a + nets[i](b) / 1000), lambda b, y: (y - nets[i](b) / 1000, b), a, b)  # noqa: B023
        loss(a * b).backward()
        return gradients(nets), list(nets.buffers())

    torch.testing.assert_close(run(invertible_checkpoint), run(lambda f, _, *args: f(*args)), rtol=1e-9, atol=1e-12)


class Cached(nn.Linear):
    """Grows a table as the batches do, and scales by a number from its first."""

    def __init__(self):
        super().__init__(4, 4)
        self.rows, self.table, self.is_ready, self.scale = 0, None, False, None

    def forward(self, x):
        if len(x) > self.rows:
            self.rows, self.table = len(x), torch.arange(len(x))[:, None].cos()
        if not self.is_ready:
            self.is_ready, self.scale = True, x.detach().std()
        return (super().forward(x) * self.table[: len(x)] / self.scale).tanh()


class BufferedCache(Cached):
    def __init__(self):
        super().__init__()
        del self.scale
        self.register_buffer("scale", torch.ones(()))


@all_forms
@pytest.mark.parametrize("subnet", [Cached, BufferedCache])
def test_caches(form, subnet):
    def program(net):
        for rows in (3, 4, 9, 2):
            loss(net(torch.randn(rows, 8, dtype=torch.float64))).backward()

    assert_same(form, program, fallback=True, subnet=subnet)  # in the first call, which switches a flag


class Switched(nn.Module):
    def __init__(self):
        super().__init__()
        self.norms, self.domain, self.penalties = nn.ModuleList(nn.BatchNorm1d(4) for _ in range(2)), 0, []

    def forward(self, x):
        y = self.norms[self.domain](x).tanh()
        self.penalties.append(y.square().mean())
        return y / 1000


@all_forms
def test_a_branch_chosen_per_forward_and_a_list_of_extra_losses(form):
    def program(net):
        subnets = [each for each in net.modules() if isinstance(each, Switched)]
        for _ in range(2):
            total = 0
            for domain in (0, 1):
                for subnet in subnets:
                    subnet.domain = domain
                total = total + loss(net(batch()))
            total = total + sum(subnet.penalties.pop() for subnet in subnets * 2)
            total.backward()
            assert not any(subnet.penalties for subnet in subnets)

    assert_same(form, program, subnet=Switched)


@all_forms
def test_a_hook_that_is_removed_before_backward(form):
    def program(net):
        linear = next(each for each in net[1].modules() if isinstance(each, nn.Linear))
        with linear.register_forward_hook(lambda module, inputs, output: output.sin()):
            y = net(batch())
        loss(y).backward()
        return net(batch())

    assert_same(form, program)


def test_backward_from_what_a_hook_stored_in_a_replay_is_an_error():
    net, stored = stack(Subclass), {}
    net[0].f.register_forward_hook(lambda module, inputs, output: stored.update(output=output))
    loss(net(batch())).backward(retain_graph=True)
    with pytest.raises(InversionError, match="a hook or the layer itself stored"):
        loss(stored["output"]).backward()


def test_a_replay_that_saves_other_tensors_is_an_error():
    turns = iter([torch.sin, torch.neg])
    y = invertible_checkpoint(lambda x: next(turns)(x * 2), None, batch(), keep_input=True)
    with pytest.raises(InversionError, match="took another path"):
        loss(y).backward()


def test_unmarked_dropout_in_two_subnetworks_asks_for_reuse():
    f, g = mlp(4, nn.Dropout()).double(), mlp(4, nn.Dropout()).double()

    def inverse(y):
        y1, y2 = y.chunk(2, 1)
        x2 = y2 - g(y1)
        return torch.cat([y1 - f(x2), x2], 1)

    with pytest.raises(InversionError, match="random numbers outside `reuse`"):
        loss(invertible_checkpoint(Plain(f, g), inverse, batch())).backward()


def test_random_numbers_and_buffers_around_a_reuse_call():
    def run(call):
        torch.manual_seed(0)
        f = nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)), nn.Dropout()).double()

        def function(a, b):
            return b, a + reuse(f, b), f(b).sin()

        *_, extra = outputs = call(function, lambda b, y, _: (y - reuse(f, b), b), batch(), batch())
        loss(outputs[1] * extra).backward()
        return gradients(f), list(f.buffers()), torch.rand(1)

    torch.testing.assert_close(run(invertible_checkpoint), run(lambda f, _, *args: f(*args)))


def test_without_preserve_rng_state_the_replay_draws_anew():
    y = invertible_checkpoint(
        lambda x: x + torch.rand(1) * 0, lambda y: y + torch.rand(1) * 0, x := batch(), preserve_rng_state=False
    )
    state = random_state()
    loss(y).backward()
    assert not torch.equal(random_state(), state) and x.grad is not None


def test_a_layer_that_initialises_itself_inside_another():
    inner = invtorch.nn.ActNorm(8).double()
    x = batch()
    loss(invertible_checkpoint(inner, inner.reversed(), x * 1)).backward()
    z = x.detach().requires_grad_()
    loss((z - inner.mean) / inner.std).backward()
    torch.testing.assert_close(x.grad, z.grad)


def test_attributes_that_forward_leaves_are_not_overwritten():
    class Stash(nn.Linear):
        def forward(self, x):
            self.last = super().forward(x)
            return self.last.tanh()

    net = stack(Subclass, subnet=lambda: Stash(4, 4))
    for _ in range(2):
        y = net(batch())
        last = net[0].f.last
        loss(y).backward()
        assert net[0].f.last is last


# Layers that change the conditions of a call themselves


class Surrounded(invtorch.InvertibleModule):
    """It calls `f` in a `context` of its own."""

    def __init__(self, f, context):
        super().__init__()
        self.f, self.context = f, context
        self.gain = nn.Parameter(torch.randn(4))

    def update(self, b):
        with self.context():
            result = reuse(self.f, b)
        return self.gain * result

    def function(self, a, b):
        return b, a + self.update(b)

    def inverse(self, b, y):
        return y - self.update(b), b


def in_a_chain(layers, a, b):
    return invtorch.InvertibleSequential(*layers)(a, b)


def in_a_loop(layers, a, b):
    layer = layers[0]
    step, back = (lambda state, _: (layer.function(*state), None)), (lambda state, _: layer.inverse(*state))
    return invtorch.scan(step, back, (a, b), torch.zeros(len(layers)))[0]


@pytest.mark.parametrize("run", [in_a_chain, in_a_loop])
@pytest.mark.parametrize("context", ["autocast", "no autocast", "no_grad", "disabled"])
def test_a_reuse_call_in_a_context_of_its_own(run, context, device):
    autocast = functools.partial(torch.autocast, device.type, torch.bfloat16, cache_enabled=False)
    inner = {
        "autocast": autocast,
        "no autocast": functools.partial(autocast, enabled=False),
        "no_grad": torch.no_grad,
        "disabled": invtorch.disabled,
    }[context]
    layer, inputs = Surrounded(mlp(4), inner), [torch.randn(6, 4, requires_grad=True) for _ in range(2)]

    def plain(layers, a, b):
        for _ in layers:
            with inner():
                result = layer.f(b)
            a, b = b, a + layer.gain * result
        return a, b

    def gradients_of(run):
        with autocast(enabled=context == "no autocast"):
            outputs = run([layer] * 9, *inputs)
        return torch.autograd.grad(sum(map(loss, outputs)), [*inputs, *layer.parameters()], materialize_grads=True)

    expected = gradients_of(plain)
    with engine_runs():
        actual = gradients_of(run)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_an_inverse_that_leaves_out_the_autocast_around_a_reuse_call(device):
    f, inputs = mlp(4), [torch.randn(6, 4, requires_grad=True) for _ in range(2)]

    def function(a, b):
        with torch.autocast(device.type, torch.bfloat16):
            return b, a + reuse(f, b)

    expected = torch.autograd.grad(loss(function(*inputs)[1]), [*inputs, *f.parameters()])
    with engine_runs():
        _, y = invertible_checkpoint(function, lambda b, y: (y - reuse(f, b), b), *(each * 1 for each in inputs))
        torch.testing.assert_close(torch.autograd.grad(loss(y), [*inputs, *f.parameters()]), expected)


@all_forms
def test_weights_that_are_widened_before_backward_stay_wide(form):
    net, x = stack(form, dtype=torch.float32), batch(dtype=torch.float32)
    plain = stack(Plain, dtype=torch.float32)
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(net.parameters()).detach(), plain.parameters())
    with engine_runs():
        y = net(x * 1)
        net.double()
        torch.testing.assert_close(torch.autograd.grad(loss(y), x), torch.autograd.grad(loss(plain(x)), x))
    assert {each.dtype for each in net.parameters()} == {torch.float64}


@pytest.mark.parametrize(
    ("replayed", "saved"),
    [([2, 2, 2], "the tensors of one more `reuse` call"), ([2, 1], "the tensors of another"), ([2], "nothing")],
    ids=["more", "others", "fewer"],
)
def test_a_replay_that_makes_other_reuse_calls_is_an_error(replayed, saved):
    f = mlp(4)

    def function(x):
        return x + sum(reuse(f, x[:rows]).sum() for rows in (replayed if invtorch.replaying() else [2, 2]))

    y = invertible_checkpoint(function, None, torch.randn(6, 4, requires_grad=True), keep_input=True)
    with pytest.raises(InversionError, match=f"took another path when it was replayed: it saved {saved}"):
        y.sum().backward()


class Settings:
    gain = 2.0

    def __init__(self):
        self.shift = 0.5

    def apply(self, x):
        return (x * self.gain + self.shift).sinh()

    def undo(self, y):
        return (y.asinh() - self.shift) / self.gain


@pytest.mark.parametrize("hold", [lambda each: each, weakref.proxy], ids=["itself", "a weak proxy"])
@pytest.mark.parametrize("name", ["gain", "shift"])
def test_a_default_of_an_object_in_a_closure_is_overridden_before_backward(hold, name):
    settings, x = Settings(), torch.randn(6, dtype=torch.float64, requires_grad=True)
    held = hold(settings)
    with engine_runs():
        y = invertible_checkpoint(lambda x: held.apply(x), lambda y: held.undo(y), x * 1)
        setattr(settings, name, 3.0)
        y.sum().backward()
    torch.testing.assert_close(x.grad, 2 * (2 * x.detach() + 0.5).cosh())
    assert getattr(settings, name) == 3


def test_a_variable_of_a_closure_that_is_deleted_before_backward():
    gain, x = 2.0, torch.randn(6, dtype=torch.float64, requires_grad=True)
    with engine_runs():
        y = invertible_checkpoint(lambda x: (gain * x).sinh(), lambda y: y.asinh() / gain, x * 1)  # noqa: F821
        del gain
        y.sum().backward()
    torch.testing.assert_close(x.grad, 2 * (2 * x.detach()).cosh())
    assert "gain" not in locals()


@all_forms
def test_statistics_that_are_replaced_in_evaluation_mode(form):
    def program(net):
        net.eval()
        first = loss(net(batch())) + loss(net(batch()))
        for each in net.modules():
            if isinstance(each, nn.BatchNorm1d):
                each.running_mean = each.running_mean + 1
        (first + loss(net(batch()))).backward()

    assert_same(form, program, subnet=lambda: mlp(4, nn.BatchNorm1d(8)))


def test_a_function_draws_random_numbers_before_a_random_reuse_call():
    def function(a, b):
        noise = torch.rand_like(b)
        return b, a + reuse(f, b), (noise * b).sin()

    def gradients(call):
        torch.manual_seed(1)
        *pair, first = call(a * 1, b * 1)
        return torch.autograd.grad(loss(first) + sum(map(loss, call(*pair))), [a, b, *f.parameters()]), torch.rand(1)

    f, a, b = mlp(8, nn.Dropout()).double(), batch(), batch()
    with engine_runs():
        actual = gradients(functools.partial(invertible_checkpoint, function, lambda b, y, _: (y - reuse(f, b), b)))
    torch.testing.assert_close(actual, gradients(function))


@pytest.mark.parametrize("rate", [0, 0.5])
def test_a_reuse_call_under_a_checkpoint_belongs_to_the_checkpoint(rate):
    def update(b):
        return checkpoint(reuse, f, b, use_reentrant=False) + reuse(g, b)

    def function(a, b):
        return b, (a + update(b)).sinh()

    def gradients(call):
        torch.manual_seed(1)
        return torch.autograd.grad(sum(map(loss, call(a * 1, b * 1))), [a, b, *f.parameters(), *g.parameters()])

    f, g, a, b = mlp(8, nn.Dropout(rate)).double(), mlp(8).double(), batch(), batch()
    with engine_runs():
        actual = gradients(functools.partial(invertible_checkpoint, function, lambda b, y: (y.asinh() - update(b), b)))
    torch.testing.assert_close(actual, gradients(function))
