"""A report comes when the gradients are off and only then, names the layer, and gives a remedy that works."""

import contextlib
import contextvars
import functools
import types
import warnings

import pytest
import torch
from blocks import Plain, Subclass, all_forms, batch, loss, stack
from helpers import engine_runs, gradients, mlp, overflow_is_reported, relative_error
from torch import nn

import invtorch
from invtorch import InversionError, InversionWarning, InvertibleModule, InvertibleSequential, invertible_checkpoint
from invtorch.compat import memcnn, revtorch
from invtorch.nn import ActNorm, AdditiveCoupling, Glow, UNet


@contextlib.contextmanager
def reports():
    """Collects the messages of warnings and of an error."""
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", InversionWarning)
        try:
            yield messages
        except InversionError as error:
            messages.append(str(error))
    messages[:0] = [str(each.message) for each in caught]


@pytest.mark.parametrize("chain", [InvertibleSequential, nn.Sequential])
@pytest.mark.parametrize("form", [AdditiveCoupling, Subclass])
@pytest.mark.parametrize("scale", [0, 1e-8, 1e-4])
def test_a_tiny_input_is_no_fault(chain, form, scale):
    def run(chain, form):
        torch.manual_seed(0)
        net = chain(*stack(form, 6, dtype=torch.float32))
        loss(net(batch(dtype=torch.float32) * scale)).backward()
        return gradients(net)

    with engine_runs():
        assert relative_error(run(chain, form), run(nn.Sequential, Plain)) < 1e-5


def source():
    return torch.arange(64).sin()


class Leapfrog(InvertibleModule):
    """A damped wave, whose inverse magnifies rounding. It hands one of its inputs on."""

    def function(self, a, b, *, speed):
        return b, 1.7 * b + speed * (b.roll(1) + b.roll(-1) - 2 * b) - 0.8 * a + source()

    def inverse(self, b, y, *, speed):
        return (1.7 * b + speed * (b.roll(1) + b.roll(-1) - 2 * b) + source() - y) / 0.8, b


@pytest.mark.parametrize("how", ["functions", "layers", "chain"])
def test_keep_input_cures_drift(how):
    speed, start = torch.full((64,), 0.2, requires_grad=True), torch.randn(2, 64)

    def gradient(every, how=how):
        layers = [Leapfrog(keep_input=index % every == 0) for index in range(200)]
        streams = start[0].clone(), start[1].clone()
        for layer in [InvertibleSequential(*layers)] if how == "chain" else layers:
            if how == "functions":
                pair = layer.function, layer.inverse
                streams = invertible_checkpoint(*pair, *streams, keep_input=layer.keep_input, speed=speed)
            else:
                streams = (layer.function if how == "plain" else layer)(*streams, speed=speed)
        return torch.autograd.grad(streams[1].square().sum(), speed)

    with reports() as messages:
        gradient(every=1000)
    assert len(messages) == 1 and "`keep_input=True`" in messages[0]
    with engine_runs():
        assert relative_error(gradient(every=10), gradient(1, "plain")) < 1e-4


def steep(*_):
    net = nn.Sequential(nn.Conv1d(4, 8, 1), nn.Tanh(), nn.Conv1d(8, 4, 1))
    for parameter in net.parameters():
        parameter.data *= 3
    return net


WITHOUT_A_TOLERANCE = {
    "UNet": lambda: UNet(8, 1, 48, steep, dims=1),
    "MemCNN": lambda: stack(lambda *nets: memcnn.InvertibleModuleWrapper(memcnn.AdditiveCoupling(*nets)), 96, steep),
    "RevTorch": lambda: revtorch.ReversibleSequence(stack(revtorch.ReversibleBlock, 96, steep)),
}


@pytest.mark.parametrize("name", WITHOUT_A_TOLERANCE)
def test_a_chain_around_any_model_cures_drift(name):
    model, x = WITHOUT_A_TOLERANCE[name]().float(), torch.randn(4, 8, 4)

    def gradient(net):
        return torch.autograd.grad(net(x.clone()).square().mean(), list(net.parameters()))

    with invtorch.disabled():
        expected = gradient(model)
    with reports() as messages:
        gradient(model)
    assert messages and "`InvertibleSequential(model, tolerance=1e-5)`" in messages[0]
    with engine_runs():  # There is no report now. A network that drifts so much magnifies an error of 1e-5 too.
        assert relative_error(gradient(InvertibleSequential(model, tolerance=1e-5)), expected) < 1e-2


@pytest.mark.parametrize("inverse", [lambda h, _: h.asinh().double(), lambda h, _: h.no_such_method()])
def test_a_scan_is_told_how_to_do_without_its_inverse(inverse):
    x = torch.rand(4, requires_grad=True)

    def gradient(inverse):
        last, _ = invtorch.scan(lambda h, _: (h.sinh(), None), inverse, x, steps=2, tolerance=None)
        return torch.autograd.grad(last.sum(), x)

    with pytest.raises(InversionError, match="for `scan`, pass None as the inverse"):
        gradient(inverse)
    with engine_runs():
        torch.testing.assert_close(gradient(None), torch.autograd.grad(x.sinh().sinh().sum(), x))


def test_a_condition_that_is_passed_by_position_is_named():
    with pytest.raises(ValueError, match="is a condition, pass it by keyword"):
        AdditiveCoupling(nn.Linear(4, 4))(torch.randn(2, 8), torch.randn(2, 4))


def test_each_chain_in_16_bits_warns_once_and_exact_cures_it():
    def model(exact):
        torch.manual_seed(0)
        chains = [[AdditiveCoupling(mlp(8), mlp(8), exact=exact) for _ in range(40)] for _ in range(2)]
        chains = [InvertibleSequential(*layers) for layers in chains]
        return nn.Sequential(chains[0], nn.LayerNorm(16), chains[1]).bfloat16()

    net, x = model(exact=False), torch.randn(64, 16).bfloat16()
    with reports() as messages:
        for _ in range(2):
            net(x).float().square().mean().backward()
    assert len(messages) == 2
    assert all(each.index("exact=True") < each.index("keep_input=True") for each in messages)
    with engine_runs():
        model(exact=True)(x).float().square().mean().backward()


class Skewed(InvertibleModule):
    def __init__(self, factor=1.0):
        super().__init__()
        self.factor = factor

    def function(self, x):
        return x.clone()

    def inverse(self, y):
        return y * self.factor


@pytest.mark.parametrize("chain", [InvertibleSequential, nn.Sequential])
def test_one_warning_names_the_worst_layer_by_its_path(chain):
    model = nn.ModuleDict({"encoder": chain(Skewed(), Skewed(), Skewed(1.05), Skewed(), Skewed(1.001))})
    with reports() as messages:
        model.encoder(batch() * 1).sum().backward()
    assert len(messages) == 1 and messages[0].startswith("Skewed (layer encoder.2):")


@pytest.mark.parametrize(("precision", "count"), [("highest", 1), ("high", 0)])
def test_the_limit_follows_the_precision_of_products(precision, count):
    torch.set_float32_matmul_precision(precision)
    try:
        with reports() as messages:
            Skewed(1.001)(batch(dtype=torch.float32)).sum().backward()
    finally:
        torch.set_float32_matmul_precision("highest")
    assert len(messages) == count


@pytest.mark.parametrize("gain", [1e4, 1e8])
@pytest.mark.cpu_only  # it takes a rerun, which cannot wait for an accelerator's answer
def test_a_large_stream_later_does_not_hide_a_wrong_inverse(gain):
    h = Skewed(1.3)(batch(dtype=torch.float32) * 1)
    y = invertible_checkpoint(lambda x: x * gain, lambda y: y / gain, h)
    with pytest.raises(InversionError, match=r"^Skewed.*30\.0%.*fix the inverse"):
        y.sum().backward()


def test_a_warning_comes_again_when_the_error_has_grown_tenfold():
    layer = Skewed()
    with reports() as messages:
        for layer.factor in (1.001, 1.002, 1.2, 1.2):
            layer(batch()).sum().backward()
    assert len(messages) == 2 and "20.0%" in messages[1]


def test_checkpoint_false_allows_a_change_of_the_output():
    net, x = InvertibleSequential(*stack(lambda f, g: AdditiveCoupling(f, g, checkpoint=False))), batch()
    plain = nn.Sequential(*(Plain(each.f, each.g) for each in net))
    torch.testing.assert_close(*(torch.autograd.grad(loss(each(x).relu_()), x) for each in (net, plain)))


def test_a_report_names_no_private_class():
    flow, x = Glow(2, 1, 2, 8), torch.randn(4, 2, 8, 8)
    flow(x)
    z = flow(x)
    flow.step1.coupling.f[0].weight.data.normal_()
    with pytest.raises(InversionError, match=r"^InvertibleSequential \(layer step1\)"):
        loss(z).backward()


def test_actnorm_that_was_set_from_too_few_values_is_named():
    flow = Glow(3, 3, 16, 8)
    with reports() as messages:
        flow(torch.rand(1, 3, 8, 8) * torch.ones(1, 1, 1, 1))
        for parameter in flow.parameters():
            parameter.data += 1e-2 * torch.randn_like(parameter)
        flow(torch.rand(4, 3, 16, 16)).square().mean().backward()
    assert messages and all("ActNorm" in each and "fix the inverse" not in each for each in messages)


def test_an_actnorm_that_may_be_to_blame_does_not_hide_a_wrong_inverse():
    net = InvertibleSequential(ActNorm(1), Skewed(2.0), Skewed())
    with reports() as messages:
        net(torch.tensor([[0.0], [0.02]]))
        net(torch.randn(8, 1)).sum().backward()
    assert messages and all(each.index("ActNorm was set") < each.index("fix the inverse") for each in messages)


GATE = contextvars.ContextVar("gate", default=None)


class Gated(nn.Linear):
    def __init__(self, has_default, size):
        super().__init__(4, 4)
        self.has_default, self.size = has_default, size

    def forward(self, x):
        gate = 1.0 if self.has_default and GATE.get() is None else GATE.get().gate
        return super().forward(x).tanh() * self.size * gate


@all_forms
@pytest.mark.parametrize(("has_default", "size"), [(False, 1), (True, 1), (True, 0.01)])
def test_a_context_that_has_ended_is_named_and_staying_in_it_cures_that(form, has_default, size):
    class Scope:
        gate = 0.5

    net = stack(form, subnet=lambda: Gated(has_default, size))
    token = GATE.set(Scope)
    with torch.autograd.set_multithreading_enabled(False):  # A device's thread would not see the context.
        loss(net(batch())).backward()
    y = net(batch())
    GATE.reset(token)
    with reports() as messages:
        loss(y).backward()
    assert messages and all("context" in each for each in messages)


def test_a_subnetwork_that_returns_a_tuple_is_told_how_to_pass_a_loss_out():
    with pytest.raises(ValueError, match=r"auxiliary loss.*list"):
        AdditiveCoupling(lambda x: (x, x.sum()))(batch())


@pytest.mark.parametrize("form", [AdditiveCoupling, Subclass])
def test_an_inf_in_the_middle_of_a_chain_leaves_the_other_samples_right(form):
    class Spoiling(nn.Linear):
        def forward(self, x):
            return super().forward(x.nan_to_num(0, 0, 0)).tanh().index_fill(0, torch.tensor(0), self.value)

    def run(chain, form):
        torch.manual_seed(0)
        net = chain(*stack(form, 4, lambda: Spoiling(4, 4)))
        for index, each in enumerate(each for each in net.modules() if isinstance(each, Spoiling)):
            each.value = torch.inf if index == 3 else 0
        loss(net(batch())[1:]).backward()
        return gradients(net)

    with engine_runs(), overflow_is_reported():
        torch.testing.assert_close(run(InvertibleSequential, form), run(nn.Sequential, Plain))


@pytest.mark.not_simulated("sparse tensors")
def test_diagnose_takes_sparse_context():
    class Graph(nn.Linear):
        def forward(self, x, adjacency):
            return adjacency @ super().forward(x)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse CSR")
        adjacency = torch.eye(6).to_sparse_csr()
    assert (
        invtorch.diagnose(AdditiveCoupling(Graph(4, 4)), torch.randn(6, 8), adjacency=adjacency).gradient_error < 1e-5
    )


@pytest.mark.parametrize("seed", range(3))
def test_a_steep_map_is_right_or_reported_and_a_tolerance_cures_it(seed):
    """Where a sigmoid is flat, its inverse is steep, and a small error in the input is a large one in the gradient."""

    class Steps(InvertibleModule):
        def __init__(self):
            super().__init__()
            self.sharpness = nn.Parameter(torch.rand(8) + 1.5)

        def function(self, x):
            return 8 * (x * self.sharpness).sigmoid() - 4

        def inverse(self, y):
            return ((y + 4) / 8).logit() / self.sharpness

    torch.manual_seed(seed)
    chain, x = InvertibleSequential(*(Steps() for _ in range(4))), torch.randn(64, 8)

    def gradient(model):
        return torch.autograd.grad(model(x).square().sum(), list(chain.parameters()))

    expected = gradient(lambda x: functools.reduce(lambda x, layer: layer.function(x), chain, x))
    with reports() as messages:
        error = relative_error(gradient(chain), expected)
    assert messages or error < 1e-3
    chain.tolerance = 1e-5
    with engine_runs(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*of no use")
        assert relative_error(gradient(chain), expected) < 1e-3


class Cache:
    """Keeps each layer's keys in an object of its own, as transformers' caches do."""

    def __init__(self, depth):
        self.layers = [types.SimpleNamespace(keys=torch.zeros(0, 4)) for _ in range(depth)]


class Attending(nn.Linear):
    def forward(self, x, cache):
        entry = cache.layers[self.index]
        entry.keys = torch.cat([entry.keys, super().forward(x)])
        return (x @ entry.keys.T).softmax(1) @ entry.keys


def test_a_cache_that_forward_grows_is_put_back_for_the_replay():
    nets, x = [Attending(4, 4) for _ in range(3)], torch.randn(5, 8)
    for index, net in enumerate(nets):
        net.index = index
    weights, cache, (a, b) = [net.weight for net in nets], Cache(3), x.chunk(2, 1)
    for net in nets:
        a = a + net(b, cache)
    expected, cache = torch.autograd.grad(a.square().sum(), weights), Cache(3)
    with engine_runs():
        y = InvertibleSequential(*map(AdditiveCoupling, nets))(x, cache=cache)
        torch.testing.assert_close(torch.autograd.grad(y[:, :4].square().sum(), weights), expected)
    assert [len(entry.keys) for entry in cache.layers] == [5] * 3


def test_an_unrelated_module_that_cannot_be_hashed_does_not_spoil_a_report():
    class Unhashable(nn.Module):
        __hash__ = None

    other = Unhashable()
    net = invtorch.InvertibleSequential(invtorch.nn.AdditiveCoupling(nn.Linear(2, 2), nn.Linear(2, 2)))
    y = net(torch.randn(3, 4))
    with torch.no_grad():
        net[0].g.weight += 1
    with pytest.raises(InversionError, match=r"AdditiveCoupling \(layer 0\).*modified"):
        y.sum().backward()
    del other
