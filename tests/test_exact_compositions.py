"""However exact layers are put together, the gradients are plain autograd's bit for bit."""

from typing import NamedTuple

import pytest
import torch
from helpers import engine_runs, mlp
from hypothesis import example, given, settings
from hypothesis import strategies as st
from test_exact import assert_bits_equal
from torch import nn

from invtorch import InvertibleModule, InvertibleSequential, disabled
from invtorch.nn import AdditiveCoupling, GroupCoupling, UNet

CHANNELS = 12


class ReadsTwice(nn.Conv1d):
    """So the order in which autograd sums the gradients of its input shows."""

    def __init__(self, in_channels, out_channels):
        super().__init__(in_channels, out_channels, 1)

    def forward(self, x):
        return super().forward(x).tanh() * x.sin().mean(1, keepdim=True)


def subnetworks(count, parts):
    return [ReadsTwice(CHANNELS // parts, CHANNELS // parts) for _ in range(count)]


LAYERS = {
    "f": lambda: AdditiveCoupling(*subnetworks(1, 2), exact=True),
    "f and g": lambda: AdditiveCoupling(*subnetworks(2, 2), exact=True),
    "2 groups": lambda: GroupCoupling(*subnetworks(2, 2), exact=True),
    "4 groups": lambda: GroupCoupling(*subnetworks(4, 4), exact=True),
    "U-Net": lambda: UNet(CHANNELS, 2, 1, ReadsTwice, dims=1, exact=True),
}
OPTIONS = [{}, {"keep_input": True}, {"keep_input": False}, {"invertible": False}]


class Plan(NamedTuple):
    kind: str | list  # the name of a layer, or the plans of a chain's layers
    options: dict = OPTIONS[0]
    has_hook: bool = False
    is_reversed: bool = False


def varied(kinds):
    return st.builds(Plan, kinds, st.sampled_from(OPTIONS), st.booleans(), st.booleans())


plans = st.recursive(
    varied(st.sampled_from(list(LAYERS))), lambda parts: varied(st.lists(parts, min_size=1, max_size=3)), max_leaves=5
)


def build(kind, options, has_hook, is_reversed):
    layer = LAYERS[kind]() if isinstance(kind, str) else InvertibleSequential(*(build(*part) for part in kind))
    for name, value in options.items():
        setattr(layer, name, value)
    if has_hook:
        layer.register_forward_hook(lambda *_: None)
    return layer.reversed() if is_reversed else layer


@pytest.mark.usefixtures("deterministic")
@settings(max_examples=60)
@given(st.lists(plans, min_size=1, max_size=2), st.sampled_from([torch.float32, torch.bfloat16]))
@example([Plan("4 groups", is_reversed=True)], torch.float32)
@example([Plan([Plan("f"), Plan("f and g")], {"keep_input": False})], torch.float32)
def test_any_composition(plans, dtype):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv1d(2, CHANNELS, 1), *(build(*plan) for plan in plans))
    assert_bits_equal(net.to(dtype), torch.randn(2, 2, 5).to(dtype))


class Viewing(InvertibleModule):
    def function(self, a, b):
        return a.view_as(a), 2 * b

    def inverse(self, a, b):
        return a, b / 2


def test_a_stream_that_is_a_view_of_a_kept_tensor_comes_back_whole():
    """It is small and off the grid, so without its lost bits the check would warn."""

    def gradients():
        first, second = keeping(*streams)
        return torch.autograd.grad(torch.mul(*chain(second, first)).sum(), weights)

    keeping, streams = AdditiveCoupling(mlp(8), keep_input=True), [1e-3 * torch.randn(4, 8) for _ in range(2)]
    chain = InvertibleSequential(Viewing(), AdditiveCoupling(mlp(8), mlp(8), exact=True), keep_input=False)
    weights = [*keeping.parameters(), *chain.parameters()]
    with engine_runs():
        actual = gradients()
    with disabled():
        torch.testing.assert_close(actual, gradients(), rtol=0, atol=0)


def test_the_last_exact_coupling_of_a_chain_may_return_more_than_its_streams():
    class WithPenalty(AdditiveCoupling):
        def forward(self, x):
            return (y := super().forward(x)), y.square().mean()

    net = InvertibleSequential(*(kind(mlp(4), mlp(4), exact=True) for kind in (AdditiveCoupling, WithPenalty)))
    x, weights = torch.randn(6, 8), list(net.parameters())
    expected = torch.autograd.grad(net[1].function(net[0].function(x)).square().mean(), weights)
    with engine_runs():
        torch.testing.assert_close(torch.autograd.grad(net(x)[1], weights), expected, rtol=0, atol=0)


def test_what_it_returns_beside_its_streams_is_not_cast():
    class WithIndices(AdditiveCoupling):
        def forward(self, x):
            return torch.tensor([257, 1001]), super().forward(x)

    net = InvertibleSequential(*(kind(mlp(4), mlp(4), exact=True) for kind in (AdditiveCoupling, WithIndices)))
    x = torch.randn(6, 8).bfloat16()
    expected = torch.tensor([257, 1001]), net.bfloat16()[1].function(net[0].function(x))
    torch.testing.assert_close(net(x), expected, rtol=0, atol=0)
