"""`InvertibleModule`, `InvertibleWrapper` and `InvertibleSequential`."""

import collections
import copy
import gc
import types
import weakref

import pytest
import torch
from blocks import Plain, Subclass, batch, doubled, loss, stack
from callables import Compiled, Opaque
from helpers import Counted, engine_runs, gradients, is_freed, mlp, needs_torchscript, random_state
from torch import nn

from invtorch import (
    InversionError,
    InvertibleLinear,
    InvertibleModule,
    InvertibleSequential,
    InvertibleWrapper,
)
from invtorch.nn import ActNorm, AdditiveCoupling, AffineCoupling


@pytest.mark.parametrize("requires_grad", [False, True])
def test_invertible_linear_frees_and_restores_its_input(requires_grad, device):
    x, model = torch.randn(10, 3, requires_grad=requires_grad), InvertibleLinear(3, 5)
    values = x.detach().clone()
    assert model.check_inverse(x) is True
    y = model(x)
    assert y.requires_grad and x.untyped_storage().size() == 0
    y.backward(slope := torch.randn_like(y))
    assert x.untyped_storage().size() == 120
    torch.testing.assert_close((x, model.weight.grad), (values, slope.T @ values))


def test_invertible_linear_takes_one_step_of_a_spectral_norm_for_each_call():
    layer, plain = InvertibleLinear(4, 4), nn.Linear(4, 4)
    for each in layer, plain:
        nn.utils.parametrizations.spectral_norm(each).double()
    plain.parametrizations.weight.original.data += torch.eye(4)  # so that the power iteration has not settled
    layer.load_state_dict(plain.state_dict())
    x = torch.randn(5, 4).double()
    loss(plain(x)).backward()
    with engine_runs():
        loss(layer(x.clone())).backward()
    torch.testing.assert_close((layer.state_dict(), gradients(layer)), (plain.state_dict(), gradients(plain)))


def test_the_modes_imply_each_other():
    layer = InvertibleModule(checkpoint=False)
    assert (layer.invertible, layer.checkpoint, layer.keep_input, layer.check) == (False, False, False, True)
    layer.invertible = True
    assert layer.checkpoint
    layer.invertible = False
    assert layer.checkpoint
    layer.invertible, layer.checkpoint = True, False
    assert not layer.invertible


@pytest.mark.parametrize(
    "form", [Subclass, AdditiveCoupling, lambda f, g: InvertibleSequential(Subclass(f, g), keep_input=False)]
)
@pytest.mark.parametrize(
    ("option", "value", "frees", "calls"),
    [
        ("invertible", True, True, 2),
        ("invertible", False, False, 2),
        ("keep_input", True, False, 2),
        ("checkpoint", False, False, 1),
    ],
)
def test_what_each_mode_frees_and_recomputes(form, option, value, frees, calls):
    f, g, x = Counted(mlp(4).double()), mlp(4).double(), batch()
    layer = form(f, g)
    setattr(layer, option, value)
    expected = torch.autograd.grad(loss(Plain(f.inner, g)(x)), [x, *layer.parameters()])
    y = layer(x)
    assert is_freed(x) == frees
    torch.testing.assert_close(torch.autograd.grad(loss(y), [x, *layer.parameters()]), expected)
    assert f.calls == calls


class Pair(InvertibleModule):
    def __init__(self, spoil):
        super().__init__()
        self.spoil = spoil

    def function(self, a, b):
        return a + b, b

    def inverse(self, y, b):
        return self.spoil(y - b, b)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda a, b: (a, b.index_fill(0, torch.tensor(1), 5)), r"input 1 .* index \(1,\), is 5, not 1: an error of 4"),
        (lambda a, b: (a / 0 * 0, b), "input 0 .* nan"),
        (lambda a, b: (a[None], b), r"shape is \(1, 3\)"),
        (lambda a, b: (a.double(), b), "dtype is torch.float64"),
        (lambda a, b: a, "1 values for 2"),
    ],
)
def test_check_inverse_says_what_is_wrong(spoil, message):
    with pytest.raises(AssertionError, match=message):
        Pair(spoil).check_inverse(torch.ones(3), torch.ones(3))


def test_check_inverse_takes_tolerances():
    assert Pair(lambda a, b: (a + 0.01, b)).check_inverse(torch.ones(3), torch.ones(3), atol=0.1)


def test_check_inverse_leaves_no_trace():
    subnet = lambda: mlp(4, nn.BatchNorm1d(8), nn.Dropout())  # noqa: E731
    net, x = (
        InvertibleSequential(ActNorm(8), *stack(AdditiveCoupling, 2, subnet), *stack(Subclass, 1, subnet)).double(),
        batch(),
    )
    before = copy.deepcopy((net.state_dict(), x, random_state()))
    assert net.check_inverse(x)
    torch.testing.assert_close((net.state_dict(), x, random_state()), before, rtol=0, atol=0)
    assert net[0](x + 5).mean().abs() < 1e-9


def test_check_inverse_does_not_initialise_a_lazy_module():
    with pytest.raises(ValueError, match="Call the model once"):
        AdditiveCoupling(nn.LazyLinear(4)).check_inverse(batch())


def test_the_static_helpers():
    x, leaf = torch.ones(1), torch.ones(1, requires_grad=True)
    assert InvertibleModule.pack(x) == (x,) and InvertibleModule.pack((x, 1)) == (x, 1)
    assert InvertibleModule.pack(x, is_tensor=True) == ((x,), True)
    assert InvertibleModule.pack((x,), True) == ((x,), False)
    assert InvertibleModule.do_require_grad(x, None, leaf) and not InvertibleModule.do_require_grad(x, 1)
    assert not InvertibleModule.do_require_grad(x, leaf, at_least_one=False)
    assert InvertibleModule.do_require_grad(leaf, leaf, at_least_one=False)


def test_missing_methods_are_named():
    class Half(InvertibleModule):
        def function(self, x):
            return x.sinh()

    with pytest.raises(NotImplementedError, match="must define `function"):
        InvertibleModule(invertible=False)(batch())
    with pytest.raises(NotImplementedError, match="Half must define `inverse"):
        Half()(x := batch())
    assert not is_freed(x)
    Half(invertible=False)(x).sum().backward()
    torch.testing.assert_close(x.grad, x.cosh())


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor(2.0))

    def forward(self, x, shift=0):
        return x * self.weight + shift

    def inverse(self, y, shift=0):
        return (y - shift) / self.weight


def test_the_wrapper():
    layer, x = InvertibleWrapper(Scale()), batch()
    y = InvertibleSequential(layer, keep_input=False)(x, shift=1)
    assert is_freed(x)
    y.sum().backward()
    torch.testing.assert_close((y, layer.module.weight.grad), (2 * x + 1, x.sum().float()))
    with pytest.raises(TypeError, match="Linear has no `inverse`"):
        InvertibleWrapper(nn.Linear(2, 2))


def test_a_subclass_of_a_coupling_with_its_own_map():
    kind, f, g, x = doubled(AdditiveCoupling), mlp(4).double(), mlp(4).double(), batch()
    y = InvertibleSequential(kind(f, g), kind(g, f))(x)
    expected = 2 * Plain(g, f)(2 * Plain(f, g)(x))
    torch.testing.assert_close(
        *((each, torch.autograd.grad(loss(each), [x, *f.parameters()])) for each in (y, expected))
    )


def test_a_subclass_of_a_coupling_gets_its_own_context():
    class Shifted(AdditiveCoupling):
        def function(self, x, shift=0):
            return super().function(x) + shift

        def inverse(self, y, shift=0):
            return super().inverse(y - shift)

    x = batch()
    torch.testing.assert_close(
        InvertibleSequential(Shifted(torch.sin, torch.cos))(x, shift=2), Plain(torch.sin, torch.cos)(x) + 2
    )


@pytest.mark.parametrize("takes_keywords", [False, True])
def test_a_subclass_with_its_own_forward_reverses(takes_keywords):
    class Own(Subclass):
        def forward(self, x, **ignored):
            return super().forward(x)

    class Narrow(Subclass):
        def forward(self, x):
            return super().forward(x)

    layer, x = (Own if takes_keywords else Narrow)(torch.sin, torch.cos), batch()
    for net in (layer, InvertibleSequential(layer)):
        torch.testing.assert_close(net.reversed()(Plain(torch.sin, torch.cos)(x)), x)
    with pytest.raises(TypeError, match="logdet"):
        InvertibleSequential(layer)(x, logdet=True)


def test_an_option_changed_before_backward():
    layer, x = AffineCoupling(nn.Linear(4, 8)).double(), batch()
    expected = torch.autograd.grad(loss(layer.function(x)), x)
    y = layer(x)
    layer.clamp = 1.0
    torch.testing.assert_close(torch.autograd.grad(loss(y), x), expected)


# Chains


def test_a_chain_keeps_the_callers_input_and_frees_what_follows():
    net, x, seen = InvertibleSequential(*stack(AdditiveCoupling)), batch(), []
    for layer in net:
        layer.register_forward_pre_hook(lambda layer, inputs: seen.append(*inputs))
    values = x.detach().clone()
    y = net(x)
    assert [is_freed(each) for each in seen] == [False, True, True]
    loss(y).backward()
    assert torch.equal(x, values)


def test_a_chain_splits_and_joins_once():
    node, names = InvertibleSequential(*stack(AdditiveCoupling, 5))(batch()).grad_fn, collections.Counter()
    unvisited, seen = [node], {node}
    while unvisited:
        node = unvisited.pop()
        names[node.name()] += 1
        found = {each for each, _ in node.next_functions if each} - seen
        seen |= found
        unvisited += found
    assert (names["CatBackward0"], names["SplitBackward0"]) == (1, 1)


def test_a_chain_is_indexed_like_nn_sequential():
    layers = list(stack(AdditiveCoupling, 3))
    net, x = InvertibleSequential(*layers, layers[0], budget=5), batch()
    assert len(net) == 4 and list(net) == [*layers, layers[0]] and net[-2] is layers[2]
    assert type(net[1:]) is InvertibleSequential and net[1:].budget == 5
    assert net.state_dict().keys() == nn.Sequential(*net).state_dict().keys()
    torch.testing.assert_close(net[2:](net[:2](x)), net(x))
    assert net[:0](x) is x and len(net[1:].append(layers[1])) == 4
    net[0] = layers[1]
    assert net[0] is layers[1]
    assert InvertibleSequential(collections.OrderedDict(first=layers[0])).first is layers[0]
    with pytest.raises(IndexError):
        net[4]
    with pytest.raises(TypeError, match="unpack it"):
        InvertibleSequential(layers)


def test_ordinary_modules_in_a_chain():
    def run(chain, form):
        torch.manual_seed(0)
        net = chain(*stack(form, 2), nn.ReLU(inplace=True), nn.Linear(8, 8), nn.Tanh(), *stack(form, 2)).double()
        loss(net(batch())).backward()
        return net

    net = run(InvertibleSequential, AdditiveCoupling)
    torch.testing.assert_close(gradients(net), gradients(run(nn.Sequential, Plain)))
    for call in (net.inverse, net.reversed(), lambda x: net(x, logdet=True)):
        with pytest.raises(InversionError, match="layer 2, a ReLU"):
            call(batch())


def test_context_goes_where_it_is_named():
    class Named(nn.Module):
        def forward(self, x, scale):
            return x * scale

    class Any(nn.Module):
        def forward(self, x, **context):
            return x * len(context)

    x = batch()
    net = InvertibleSequential(AdditiveCoupling(Named(), nn.Identity()), nn.Identity(), Named())
    torch.testing.assert_close(net(x, scale=3), 3 * Plain(lambda x: 3 * x, nn.Identity())(x))
    with pytest.raises(TypeError, match="'mask', which nothing in it takes"):
        net(x, scale=3, mask=None)
    torch.testing.assert_close(net.append(Any())(x, scale=3, mask=None), 2 * net[:3](x, scale=3))


def test_context_reaches_a_default_of_a_compiled_forward():
    class Gain(InvertibleLinear):
        forward = Compiled(lambda self, x, gain=1: gain * InvertibleLinear.forward(self, x), "Gain.forward")

    layer, x = Gain(8, 8).double(), batch()
    torch.testing.assert_close(InvertibleSequential(layer)(x * 1, gain=3), 3 * layer(x))


@pytest.mark.parametrize("kind", [Opaque, type("WeaklyHeld", (Opaque,), {})])
def test_context_for_a_method_without_a_signature_is_refused(kind):
    class Scaled(nn.Module):
        forward = kind(lambda self, x, scale=1: x * scale)

    class Named(Scaled):
        def forward(self, x, scale=1):
            return super().forward(x, scale)

    x = batch()
    with pytest.raises(TypeError, match=r"Scaled has no signature.*subclass"):
        AdditiveCoupling(Scaled(), Named())(x, scale=3)
    tripled = Plain(lambda x: 3 * x, lambda x: 3 * x)
    torch.testing.assert_close(AdditiveCoupling(Named(), Named())(x * 1, scale=3), tripled(x))


def test_a_wrapper_without_an_inverse_is_a_checkpoint():
    layer, x = InvertibleWrapper(mlp(8).double(), invertible=False), batch()
    with engine_runs():
        actual = torch.autograd.grad(loss(layer(x)), x)
    torch.testing.assert_close(actual, torch.autograd.grad(loss(layer.module(x)), x))


def test_a_wrapper_asks_its_module_for_the_log_determinant():
    with pytest.raises(NotImplementedError, match=r"Scale has no log-determinant.*give it a method"):
        InvertibleWrapper(Scale())(batch(), logdet=True)


@pytest.mark.parametrize("option", ["invertible", "checkpoint", "check", "keep_input", "training"])
def test_a_slice_has_the_options_of_its_chain(option):
    chain = InvertibleSequential(AdditiveCoupling(mlp(4)), AdditiveCoupling(mlp(4)))
    setattr(chain, option, False)
    assert getattr(chain[1:], option) is False


def test_a_chain_gives_the_log_determinant_of_streams_in_a_tuple():
    layer, a, b = AffineCoupling(f := nn.Linear(4, 8)), torch.randn(3, 4), torch.randn(3, 4)
    _, log_det = InvertibleSequential(layer)((a, b), logdet=True)
    torch.testing.assert_close(log_det, (2 * (f(b)[:, :4] / 2).tanh()).sum(1))


def test_a_patched_forward_that_took_context_goes_with_its_module():
    def train():
        original = (f := nn.Linear(4, 4)).forward
        f.forward = types.MethodType(lambda self, x, shift: original(x) + shift, f)
        AdditiveCoupling(f)(torch.randn(2, 8), shift=1.0).sum().backward()
        return weakref.ref(f.weight)

    with engine_runs():
        weight = train()
    gc.collect()
    assert weight() is None


@needs_torchscript
@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
def test_a_chain_holds_a_torchscript_module():
    layers = AdditiveCoupling(mlp(4), mlp(4)), nn.Linear(8, 8), AdditiveCoupling(mlp(4), mlp(4))
    x, weights = torch.randn(6, 8), list(nn.ModuleList(layers).parameters())
    expected = torch.autograd.grad(layers[2].function(layers[1](layers[0].function(x))).sin().sum(), weights)
    with engine_runs():
        y = InvertibleSequential(layers[0], torch.jit.script(layers[1]), layers[2])(x)
        torch.testing.assert_close(torch.autograd.grad(y.sin().sum(), weights), expected)
