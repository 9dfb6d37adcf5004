import copy

import pytest
import torch
from helpers import Counted, is_freed, mlp, peak, random_state, relative_error
from torch import nn
from torch.testing import assert_close

import invtorch
from invtorch import InversionError, reuse
from invtorch.compat import memcnn
from invtorch.compat.memcnn import AdditiveCoupling, AffineCoupling, is_invertible_module
from invtorch.compat.memcnn import InvertibleModuleWrapper as Wrapper

both_ways = pytest.mark.parametrize("way", ["forward", "inverse"])


def noise(*shape):
    return torch.randn(shape, dtype=torch.float64)


def activation(*shape):
    return torch.randn(shape, requires_grad=True).clone()


def assert_gradients(model, loss, plain_loss):
    """Calls both losses on the same random numbers."""
    found = []
    for each in (loss, plain_loss):
        torch.manual_seed(1)
        found.append(torch.autograd.grad(each(), list(model.parameters())))
    assert relative_error(*found) < 1e-11


def plain_additive(coupling, x):
    x1, x2 = (half.contiguous() for half in x.chunk(2, 1))
    y1 = x1 + coupling.Fm(x2)
    return torch.cat([y1, x2 + coupling.Gm(y1)], 1)


class Pair(nn.Module):
    def __init__(self, forward, inverse):
        super().__init__()
        self.forward, self.inverse = forward, inverse


# The wrapper

SCALE_AND_SHIFT = {
    None: lambda h: (1, h),
    memcnn.AffineAdapterNaive: lambda h: (h.exp(), h),
    memcnn.AffineAdapterSigmoid: lambda h: (torch.sigmoid(h[:, 1::2] + 2), h[:, 0::2]),
}


@both_ways
@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize("adapter", SCALE_AND_SHIFT)
def test_couplings_train_both_ways_with_two_calls_of_each_subnetwork(adapter, keep, way, device):
    width = 6 if adapter is memcnn.AffineAdapterSigmoid else 3
    f, g = (Counted(nn.Sequential(nn.Linear(3, width), nn.Tanh(), nn.Dropout(0.3))) for _ in "fg")
    coupling = memcnn.create_coupling(f, g, "affine" if adapter else "additive", adapter=adapter)
    block, x = Wrapper(coupling, keep, keep).double(), noise(5, 6)

    def plain():
        halves = list(x.chunk(2, 1))
        for target, net in [(0, f), (1, g)] if way == "forward" else [(1, g), (0, f)]:
            scale, shift = SCALE_AND_SHIFT[adapter](net.inner(halves[1 - target]))
            halves[target] = halves[target] * scale + shift if way == "forward" else (halves[target] - shift) / scale
        return torch.cat(halves, 1).square().sum()

    assert_gradients(block, lambda: getattr(block, way)(x.clone()).square().sum(), plain)
    assert (f.calls, g.calls) == (2, 2)


@both_ways
@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("flag", [None, "keep_input", "keep_input_inverse", "disable"])
def test_flags_set_later_decide_what_is_freed(flag, grad, way, device):
    block, x = Wrapper(AdditiveCoupling(mlp(3))), torch.randn(5, 6)
    before = x.clone()
    if flag:
        setattr(block, flag, True)
    with torch.set_grad_enabled(grad):
        y = getattr(block, way)(x)
    assert y.requires_grad == grad
    assert is_freed(x) != (flag in ("disable", "keep_input" if way == "forward" else "keep_input_inverse"))
    assert_close(x, before)


def test_disable_runs_each_subnetwork_once():
    block = Wrapper(AdditiveCoupling(Counted(mlp(3))), disable=True)
    block(torch.randn(5, 6)).sum().backward()
    assert (block._fn.Fm.calls, block._fn.Gm.calls) == (1, 1)


@pytest.mark.parametrize("context", [torch.inference_mode, invtorch.disabled])
def test_contexts_that_free_nothing(context):
    block, x = Wrapper(AdditiveCoupling(mlp(3))), torch.randn(5, 6)
    with context():
        y = block(x)
    assert not is_freed(x)
    assert_close(y, plain_additive(block._fn, x))


@pytest.mark.parametrize(("way", "grad"), [("inverse", True), ("forward", False)])
def test_memory_is_flat_in_depth(way, grad, device):
    x = torch.randn(512, 64)

    def step(blocks):
        y = first = x.clone()
        with torch.set_grad_enabled(grad):
            for block in blocks:
                y = getattr(block, way)(y)
        assert is_freed(first)
        if grad:
            y.square().sum().backward()

    blocks = [Wrapper(AdditiveCoupling(mlp(32))) for _ in range(24)]
    assert peak(lambda: step(blocks), device) - peak(lambda: step(blocks[:4]), device) < x.nbytes


def test_a_round_trip_trains():
    there, back = (Wrapper(AdditiveCoupling(mlp(3), mlp(3))).double() for _ in range(2))
    x = noise(5, 6)
    assert_gradients(
        nn.ModuleList([there, back]),
        lambda: back.inverse(there(x.clone())).square().sum(),
        lambda: back._fn.inverse(plain_additive(there._fn, x)).square().sum(),
    )


@pytest.mark.parametrize("tied", [False, True])
def test_wrappers_share_one_coupling(tied, device):
    f = mlp(3, nn.Dropout())
    coupling, x = AdditiveCoupling(f, f if tied else None).double(), noise(5, 6)
    model = nn.Sequential(*(Wrapper(coupling) for _ in range(5)))

    def plain():
        y = x
        for _ in model:
            y = plain_additive(coupling, y)
        return y.square().sum()

    assert_gradients(model, lambda: model(x.clone()).square().sum(), plain)


@both_ways
def test_wrappers_nest(way):
    coupling, x = AdditiveCoupling(mlp(3, nn.Dropout())).double(), noise(5, 6)
    nested, bare = getattr(Wrapper(Wrapper(coupling)), way), getattr(coupling, way)
    assert_gradients(coupling, lambda: nested(x.clone()).square().sum(), lambda: bare(x).square().sum())


def test_several_inputs_and_outputs(device):
    def split(x):
        return x[:, :2].clone(), x[:, 2:].clone()

    def concatenate(a, b):
        return torch.cat([a, b], 1)

    narrow = AdditiveCoupling(nn.Conv2d(1, 1, 3, padding=1))
    wide = AdditiveCoupling(nn.Conv2d(2, 2, 5, padding=2))
    x = noise(2, 6, 5, 5)

    def wrapped():
        a, b = Wrapper(Pair(split, concatenate))(first := x.clone())
        c, d = Wrapper(narrow)(a), Wrapper(wide)(b)
        y = Wrapper(Pair(concatenate, split))(c, d)
        assert [is_freed(each) for each in (first, a, b, c, d)] == [True] * 5
        return y.square().sum()

    def plain():
        return concatenate(plain_additive(narrow, x[:, :2]), plain_additive(wide, x[:, 2:])).square().sum()

    assert_gradients(nn.ModuleList([narrow, wide]).double(), wrapped, plain)


def test_a_tuple_of_one_is_unpacked():
    block = Wrapper(Pair(lambda x: (x * 2,), lambda y: (y / 2,)))
    x = torch.randn(3)
    assert torch.equal(block.inverse(block(x.clone())), x)


def test_a_cifar_revnet_trains_as_plain_autograd(device):
    def residual(inputs, outputs, stride=1):
        first, second = nn.Conv2d(inputs, outputs, 3, stride, 1), nn.Conv2d(outputs, outputs, 3, 1, 1)
        return nn.Sequential(nn.BatchNorm2d(inputs), nn.ReLU(True), first, nn.BatchNorm2d(outputs), nn.ReLU(), second)

    class Downsample(nn.Module):
        def __init__(self, channels):
            super().__init__()
            self.body, self.shortcut = residual(channels, 2 * channels, 2), nn.Conv2d(channels, 2 * channels, 1, 2)

        def forward(self, x):
            return self.body(x) + self.shortcut(x)

    def stage(channels):
        return [Wrapper(AdditiveCoupling(*(residual(channels // 2, channels // 2) for _ in "fg"))) for _ in range(2)]

    def plain(x):
        for layer in twin:
            x = plain_additive(layer._fn, x) if isinstance(layer, Wrapper) else layer(x)
        return x

    def train(network, run):
        optimizer = torch.optim.SGD(network.parameters(), lr=0.05, momentum=0.9)
        for _ in range(3):
            optimizer.zero_grad()
            nn.functional.cross_entropy(run(images), labels).backward()
            optimizer.step()
        return network.state_dict()

    stem = [nn.Conv2d(3, 4, 3, padding=1), nn.ReLU()]
    head = [nn.BatchNorm2d(16), nn.ReLU(True), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10)]
    model = nn.Sequential(*stem, *stage(4), Downsample(4), *stage(8), Downsample(8), *stage(16), *head).double()
    twin, images, labels, freed = copy.deepcopy(model), noise(4, 3, 32, 32), torch.arange(4), []
    for layer in model[3:]:  # the first block's input is one that the stem's ReLU saves
        if isinstance(layer, Wrapper):
            layer.register_forward_hook(lambda _, inputs, output: freed.append(is_freed(inputs[0])))
    assert_close(train(model, model), train(twin, plain), rtol=1e-9, atol=1e-9)
    assert freed == [True] * 15


class OwnCoupling(nn.Module):
    """A user's own, with dropout in both subnetworks. Its inverse calls them in the other order."""

    def __init__(self, call):
        super().__init__()
        self.f, self.g, self.call = mlp(8, nn.Dropout()), mlp(8, nn.Dropout()), call

    def forward(self, a, b):
        a = a + self.call(self.f, b)
        return a, b + self.call(self.g, a)

    def inverse(self, a, b):
        b = b - self.call(self.g, a)
        return a - self.call(self.f, b), b


def marked(module, x):
    return reuse(module, x)


def directly(module, x):
    return module(x)


def test_random_subnetworks_that_are_not_marked_raise_and_name_the_fix():
    a, b = Wrapper(OwnCoupling(directly))(activation(16, 8), activation(16, 8))
    with pytest.raises(InversionError, match=r"OwnCoupling.*drew random numbers outside `reuse`"):
        (a * b).sum().backward()


@pytest.mark.parametrize(("call", "keep_input"), [(marked, False), (directly, True)])
def test_random_subnetworks_train_when_marked_or_with_the_input_kept(call, keep_input):
    module, x = OwnCoupling(call).double(), (noise(16, 8), noise(16, 8))
    block = Wrapper(module, keep_input)
    assert_gradients(
        module, lambda: torch.mul(*block(x[0].clone(), x[1].clone())).sum(), lambda: torch.mul(*module(*x)).sum()
    )


def test_random_numbers_drawn_in_the_same_order_need_no_mark():
    module = Pair(lambda x: (x + torch.rand_like(x)).sinh(), lambda y: y.asinh() - torch.rand_like(y))
    stem, x = nn.Linear(3, 3).double(), noise(5, 3)
    assert_gradients(stem, lambda: Wrapper(module)(stem(x)).sum(), lambda: module(stem(x)).sum())


def test_check_catches_a_wrong_inverse():
    wrong = Pair(torch.exp, torch.neg)
    with pytest.raises(InversionError, match=r"Pair.*fix the inverse"):
        Wrapper(wrong)(activation(50)).sum().backward()
    Wrapper(wrong, check=False)(activation(50)).sum().backward()


def test_changing_an_output_in_place_raises():
    y = Wrapper(AdditiveCoupling(mlp(3)))(activation(5, 6)).relu_()
    with pytest.raises(InversionError, match="inplace=False"):
        y.sum().backward()


@both_ways
def test_a_module_may_return_its_input_unless_strict(way):
    identity, x = Pair(lambda x: x, lambda y: y), torch.randn(3, requires_grad=True)
    getattr(Wrapper(identity), way)(x * 2).square().sum().backward()
    assert_close(x.grad, 8 * x)
    with pytest.raises(RuntimeError, match=f"`Pair.{way}` returned its own input"):
        getattr(Wrapper(identity, strict=True), way)(x)
    assert torch.equal(getattr(Wrapper(Pair(torch.clone, torch.clone), strict=True), way)(x.clone()), x)


# The couplings


@both_ways
def test_a_bare_coupling_is_plain_autograd(way):
    coupling, x = AdditiveCoupling(Counted(mlp(3))), torch.randn(5, 6)
    y = getattr(coupling, way)(x)
    assert not is_freed(x)
    y.sum().backward()
    assert (coupling.Fm.calls, coupling.Gm.calls) == (1, 1)


@pytest.mark.parametrize("kind", [AdditiveCoupling, AffineCoupling])
def test_gm_defaults_to_a_deep_copy(kind):
    coupling = kind(f := nn.Linear(3, 3))
    assert coupling.Fm is f
    assert coupling.Gm.weight is not f.weight
    assert torch.equal(coupling.Gm.weight, f.weight)


def test_a_subnetwork_may_view_its_input():
    flip = Pair(lambda x: x.view(-1).flip(0).view_as(x), None)
    assert is_invertible_module(AdditiveCoupling(flip), (5, 6))


@pytest.mark.parametrize("implementation", [0, 1])
def test_other_implementations_warn_and_give_the_same_map(implementation):
    with pytest.warns(DeprecationWarning, match="implementation_fwd"):
        coupling = AdditiveCoupling(mlp(3), None, implementation, implementation)
    x = torch.randn(5, 6)
    assert torch.equal(coupling(x), plain_additive(coupling, x))


def test_reversible_block_warns_and_passes_its_flags_on():
    with pytest.warns(DeprecationWarning, match="ReversibleBlock is deprecated"):
        block = memcnn.ReversibleBlock(mlp(3), keep_input_inverse=True)
    assert (type(block._fn), block.keep_input, block.keep_input_inverse) == (AdditiveCoupling, False, True)


def test_bad_arguments():
    with pytest.raises(NotImplementedError, match="'spline'"):
        memcnn.create_coupling(mlp(3), coupling="spline")
    with pytest.warns(DeprecationWarning):
        coupling = AdditiveCoupling(mlp(3), implementation_bwd=2)
    y = coupling(torch.randn(5, 6))
    with pytest.raises(NotImplementedError, match="implementation 2"):
        coupling.inverse(y)
    with pytest.raises(ValueError, match="3 channels"):
        memcnn.AffineAdapterSigmoid(mlp(3))(torch.randn(5, 3))


# is_invertible_module


@pytest.mark.parametrize("wrap", [Wrapper, lambda module: module])
@pytest.mark.parametrize(
    ("module", "shape", "expected"),
    [
        (Pair(torch.exp, torch.log), (2, 3), True),
        (Pair(torch.exp, torch.log), [torch.Size([2, 3])], True),
        (Pair(lambda a, b: (-b, -a), lambda b, a: (-a, -b)), ((2, 3), (4,)), True),
        (Pair(lambda a, b: (-b, -a), lambda b, a: (-a, b)), ((2, 3), (4,)), False),
        (Pair(lambda a, b: -a, torch.neg), ((2,), (2,)), False),
        (Pair(torch.neg, lambda y: -y[None]), (2, 3), False),
        (Pair(torch.exp, torch.sqrt), (2, 3), False),
        (nn.Tanh(), (2, 3), False),
    ],
)
def test_is_invertible_module(module, shape, expected, wrap):
    assert is_invertible_module(wrap(module), shape) is expected


def test_is_invertible_module_uses_its_options():
    seen = []
    module = Pair(lambda x: seen.append(x) or x + 1e-3, torch.clone)
    assert is_invertible_module(module, (5,), torch.float64, atol=2e-3, random_seed=7)
    assert not is_invertible_module(module, (5,))
    torch.manual_seed(7)
    assert torch.equal(seen[0].cpu(), torch.rand(5, dtype=torch.float64, device="cpu"))


def test_is_invertible_module_leaves_no_trace(device):
    block = Wrapper(AdditiveCoupling(mlp(3, nn.BatchNorm1d(6))))
    before = copy.deepcopy(block.state_dict()), random_state()
    assert is_invertible_module(block, (5, 6))
    assert not is_invertible_module(AdditiveCoupling(nn.Dropout()), (5, 6))
    assert_close((block.state_dict(), random_state()), before, rtol=0, atol=0)


def test_is_invertible_module_leaves_a_lazy_module_usable():
    coupling = AdditiveCoupling(nn.LazyLinear(3), nn.LazyLinear(3))
    assert is_invertible_module(coupling, (5, 6))
    assert coupling(torch.randn(5, 6)).shape == (5, 6)


@pytest.mark.parametrize("shape", ["23", None, 3, (2.0, 3), ((2, 3), 4), ((2, 3), (4.0,))])
def test_is_invertible_module_refuses_bad_shapes(shape):
    with pytest.raises(ValueError, match="test_input_shape"):
        is_invertible_module(Pair(torch.neg, torch.neg), shape)


@pytest.mark.parametrize(
    ("module", "message", "strictly"),
    [
        (Pair(lambda x: x, torch.clone), "a result of `forward` share", False),
        (Pair(torch.clone, lambda y: y), "a result of `inverse` share", False),
        (Pair(lambda x: (-x,) * 2, lambda a, b: -a), "Two results of `forward` share", True),
        (Pair(lambda x: (-x, x * 0), lambda a, b: -a), "all zeros", True),
    ],
)
def test_is_invertible_module_warns(module, message, strictly, recwarn):
    with pytest.warns(UserWarning, match=message):
        assert is_invertible_module(module, (2, 3))
    assert is_invertible_module(module, (2, 3), strict=True) is strictly
    assert is_invertible_module(Wrapper(module, strict=True), (2, 3)) is strictly
