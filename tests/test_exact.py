"""`AdditiveCoupling(..., exact=True)`."""

import contextlib
import random

import pytest
import torch
from helpers import assert_flat, engine_runs, gradients, is_freed, large, mlp, peak, relative_error
from torch import nn

import invtorch
from invtorch import InversionError, InversionWarning, InvertibleSequential
from invtorch.nn import AdditiveCoupling, GroupCoupling


def subnet(*middle):
    return nn.Sequential(nn.LayerNorm(8), mlp(8, *middle))


def build(depth, subnet=subnet, chain=InvertibleSequential, exact=True):
    return chain(*(AdditiveCoupling(subnet(), subnet(), exact=exact) for _ in range(depth)))


def assert_bits_equal(net, x, forward=contextlib.nullcontext):
    def run(mode):
        net.zero_grad()
        torch.manual_seed(1)
        leaf = x.clone().requires_grad_()
        with mode(), forward():
            y = net(leaf)
        y.float().square().mean().backward()
        return [y, leaf, leaf.grad, *gradients(net)]

    with engine_runs(fallback=bool(getattr(net, "budget", 0))):
        actual = run(contextlib.nullcontext)
    expected = run(invtorch.disabled)
    assert all(each.isfinite().all() for each in expected) and expected[2].any()
    assert all(map(torch.equal, actual, expected))


def test_500_blocks_in_float32(device):
    assert_bits_equal(build(500), torch.randn(8, 16))


@pytest.mark.parametrize("keeper", ["the same call", "an earlier call"])
def test_a_stream_that_shares_memory_with_a_kept_one(keeper, device):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first = AdditiveCoupling(subnet(), exact=True) if keeper == "an earlier call" else None
            self.second = AdditiveCoupling(subnet(), subnet(), exact=True, keep_input=keeper == "the same call")

        def forward(self, x):
            h = x.tanh()
            row = h[:1].expand_as(h)
            other, row = self.first(x.sin(), row) if self.first else (0, row)
            return sum(self.second(h, row)) + other

    assert_bits_equal(Net(), torch.randn(8, 8))


def test_the_comparison_fails_without_it():
    with pytest.raises(AssertionError):
        assert_bits_equal(build(20, exact=False), torch.randn(8, 16))


@pytest.mark.parametrize("shared", [False, True])
def test_100_blocks_under_autocast(shared, device):
    net = InvertibleSequential(*list(build(2)) * 50) if shared else build(100)
    assert_bits_equal(net, torch.randn(8, 16), lambda: torch.autocast(device.type, torch.bfloat16))


@pytest.mark.parametrize(("chain", "dtype"), [(InvertibleSequential, torch.bfloat16), (nn.Sequential, torch.float32)])
def test_100_blocks_of_bf16_weights(chain, dtype, device):
    net, x = build(100, chain=chain).bfloat16(), torch.randn(8, 16).bfloat16()
    assert_bits_equal(net, x)
    assert net(x).dtype == dtype


@pytest.mark.parametrize("variant", ["dropout", "float64", "reversed", "no g", "budget", "mixed"])
def test_variants(variant, device):
    net, x = build(30, lambda: subnet(nn.Dropout())), torch.randn(8, 16)
    if variant == "float64":
        net, x = net.double(), x.double()
    elif variant == "reversed":
        net = net.reversed()
    elif variant == "no g":
        net[0].g = net[7].g = None
    elif variant == "budget":
        net.budget = 20_000
    elif variant == "mixed":
        net[10] = nn.Linear(16, 16)
    assert_bits_equal(net, x)


@pytest.mark.parametrize("size", [1e4, 1e9, 1e18])
@pytest.mark.parametrize("source", ["input", "subnetwork"])
def test_a_few_large_activations(size, source):
    net, x = build(50, lambda: mlp(8)), torch.randn(8, 16)
    with torch.no_grad():
        if source == "input":
            x[0, 3], x[5, 12] = size, -size
        else:
            net[5].f[-1].bias[2], net[30].f[-1].bias[2] = size, -size
    assert_bits_equal(net, x)


def test_beyond_the_range_is_an_error():
    with pytest.raises(InversionError, match="beyond the range"):
        build(2, lambda: mlp(8), nn.Sequential)(torch.full((2, 16), 1e36))


def test_the_callers_input_comes_back_bit_for_bit():
    x = torch.randn(8, 16)
    values = x.clone()
    y = build(20, chain=nn.Sequential)(x)
    assert is_freed(x)
    y.sum().backward()
    assert torch.equal(x, values)


def test_it_is_close_to_the_unrounded_model_and_shares_its_state_dict():
    exact, unrounded, x = build(24), build(24, exact=False), torch.randn(64, 16)
    unrounded.load_state_dict(exact.state_dict())
    exact.load_state_dict(unrounded.state_dict())
    outputs = [net(x) for net in (exact, unrounded)]
    for y in outputs:
        y.square().mean().backward()
    assert 0 < relative_error(outputs[:1], outputs[1:]) < 5e-4
    assert relative_error(gradients(exact), gradients(unrounded)) < 5e-4


@pytest.mark.parametrize("chain", [InvertibleSequential, nn.Sequential])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_memory_is_flat_even_with_outliers(chain, dtype, device):
    x = torch.randn(large(2048), 16, dtype=dtype)
    x[:: len(x) // 8, 3] = 1e4

    def peak_at(depth):
        net = build(depth, chain=chain).to(dtype)
        return peak(lambda: net(x.clone()).square().mean().backward(), device)

    assert_flat(peak_at)


class Jitter(nn.Module):
    """Moves one element by a grid step or two, by turns."""

    def __init__(self):
        super().__init__()
        self.source = random.Random(0)

    def forward(self, x):
        x = x.clone()
        x[self.source.randrange(len(x)), 0] += 3e-5
        return x


@pytest.mark.parametrize("position", [0, 2])
def test_a_subnetwork_that_is_not_deterministic_is_reported(position):
    net = build(3)
    net[position].g.append(Jitter())
    with pytest.warns(InversionWarning, match="not deterministic") as caught:
        net(torch.randn(512, 16)).sum().backward()
    assert f"layer {position}" in str(caught[0].message)


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("kind", [AdditiveCoupling, GroupCoupling])
def test_a_subnetwork_that_overwrites_its_stream_is_reported(kind, exact):
    layer = kind(*(nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 4)) for _ in range(2)), exact=exact)
    with pytest.warns(InversionWarning, match=f"{kind.__name__}: a subnetwork changes its input.*`inplace=False`"):
        layer(torch.randn(5, 8, requires_grad=True) * 1)


def test_an_ordinary_layer_after_exact_couplings_gets_the_16_bits_back():
    net, seen = InvertibleSequential(*build(2), nn.Linear(16, 16), *build(2)).bfloat16(), []
    net[2].register_forward_pre_hook(lambda layer, args: seen.append(args[0].dtype))
    assert_bits_equal(net, torch.randn(8, 16).bfloat16())
    assert seen == [torch.bfloat16] * 2


@pytest.mark.parametrize("kind", [AdditiveCoupling, GroupCoupling])
def test_a_subnetwork_that_needs_another_dtype_is_told_to_cast(kind):
    net, x = mlp(4).bfloat16(), torch.randn(6, 8).bfloat16()
    with pytest.raises(RuntimeError, match="cast the stream inside it"):
        InvertibleSequential(kind(*[lambda h: net(h)] * 2, exact=True))(x)
    chain = InvertibleSequential(kind(*[lambda h: net(h.bfloat16())] * 2, exact=True))
    with engine_runs():
        actual = torch.autograd.grad(chain(x).sum(), net.parameters())
    with invtorch.disabled():
        torch.testing.assert_close(actual, torch.autograd.grad(chain(x).sum(), net.parameters()), atol=0, rtol=0)
