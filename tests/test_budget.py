"""`InvertibleSequential(..., budget=)`."""

import functools

import pytest
import torch
from blocks import Plain, Subclass
from helpers import Counted, gradients, mlp, peak
from torch import nn

import invtorch
from invtorch import InvertibleSequential
from invtorch.nn import AdditiveCoupling

DEPTH = 16
SUBNETS = {
    "saves its input": lambda: mlp(16, nn.Dropout()),
    "does not": lambda: nn.Sequential(nn.Tanh(), nn.Linear(16, 16)),
}


def build(form, subnet):
    torch.manual_seed(0)
    return InvertibleSequential(*(form(Counted(subnet()), Counted(subnet())) for _ in range(DEPTH))).double()


def train(net):
    torch.manual_seed(1)
    net(torch.randn(256, 32, dtype=torch.float64)).square().mean().backward()


@pytest.mark.parametrize("form", [AdditiveCoupling, Subclass])
@pytest.mark.parametrize("subnet", SUBNETS.values(), ids=SUBNETS)
@pytest.mark.parametrize(("share", "most_repeated"), [(0.02, 1), (0.25, 1), (0.5, 0.6), (0.9, 0.4), (1, 0)])
def test_memory_buys_fewer_repeats(form, subnet, share, most_repeated, device):
    oracle, net = build(Plain, subnet), build(form, subnet)
    train(oracle)
    expected = [each.clone() for each in gradients(oracle)]
    flat = peak(lambda: train(net), device)
    net = build(form, subnet)
    net.budget = int(share * peak(lambda: train(oracle), device))
    train(net)
    torch.testing.assert_close(gradients(net), expected)
    repeats = [each.calls - 1 for each in net.modules() if isinstance(each, Counted)]
    assert set(repeats) <= {0, 1} and sum(repeats) <= most_repeated * len(repeats)
    if share < 0.9:
        assert repeats == sorted(repeats, reverse=True)
    assert peak(lambda: train(net), device) <= flat + net.budget


@pytest.mark.parametrize("share", [0.1, 0.5, 0.8])
def test_the_bound_holds_for_uneven_nested_layers(share):
    flow, x = invtorch.nn.Glow(2, levels=2, steps=4, hidden=16), torch.randn(8, 2, 16, 16)

    def step():
        z, logdet = flow(x, logdet=True)
        (z.square().sum() - logdet.sum()).backward()

    flat = peak(step)
    with invtorch.disabled():
        flow.budget = share * peak(step)
    assert flow.budget / 2 < peak(step) <= flat + flow.budget


class Halves(invtorch.InvertibleModule):
    def function(self, x):
        return tuple(half.clone() for half in (2 * x).chunk(2, 1))

    def inverse(self, a, b):
        return torch.cat([a, b], 1) / 2


def test_the_bound_holds_for_layers_that_return_clones_of_slices():
    couplings = [AdditiveCoupling(mlp(16), mlp(16)) for _ in range(DEPTH)]
    net = InvertibleSequential(*(part for each in couplings for part in (Halves(), each, Halves().reversed()))).double()
    oracle = nn.Sequential(*(Plain(each.f, each.g) for each in couplings))
    train(lambda x: functools.reduce(lambda x, layer: layer(2 * x) / 2, oracle, x))
    expected = [each.clone() for each in gradients(oracle)]
    flat, net.budget = peak(lambda: train(net)), 2**18
    assert peak(lambda: train(net)) <= flat + net.budget
    net.zero_grad()
    train(net)
    torch.testing.assert_close(gradients(net), expected)


@pytest.mark.parametrize(("budget", "error"), [(-1, ValueError), (float("nan"), ValueError), ("1GB", TypeError)])
def test_a_bad_budget(budget, error):
    with pytest.raises(error, match="number of bytes"):
        InvertibleSequential(budget=budget)
