"""A backward pass stops inside a run, and the caller goes on to use the stream that the last step handed on.

A fault here is a segfault, so `test_freed.py` runs this in a child.
"""

from contextlib import suppress
from unittest import mock

import pytest
import torch
from helpers import engine_runs, gradients, is_freed, mlp
from torch import nn

from invtorch import InvertibleModule, InvertibleSequential, reuse
from invtorch.nn import AdditiveCoupling


class Half(InvertibleModule):
    def __init__(self, net, target, **options):
        super().__init__(**options)
        self.net, self.target = net, target

    def function(self, a, b):
        return (a, b + reuse(self.net, a)) if self.target else (a + reuse(self.net, b), b)

    def inverse(self, a, b):
        return (a, b - reuse(self.net, a)) if self.target else (a - reuse(self.net, b), b)


def plain(nets, check):
    def call(a, b):
        for f, g in zip(nets[::2], nets[1::2], strict=True):
            a = a + f(b)
            b = b + g(a.clone())  # The engine saves no stream, so it does not mind a change to one either.
        return a, b

    return call


def couplings(nets, check):
    layers = (AdditiveCoupling(f, g, check=check) for f, g in zip(nets[::2], nets[1::2], strict=True))
    return InvertibleSequential(*layers, keep_input=False)


def own_layers(nets, check):
    layers = (Half(net, index % 2, check=check) for index, net in enumerate(nets))
    return InvertibleSequential(*layers, keep_input=False)


def retaining(loss, nets):
    torch.autograd.grad(loss, nets[-1][0].weight, retain_graph=True)


def releasing(loss, nets):
    torch.autograd.grad(loss, nets[-1][0].weight)


def in_inference_mode(loss, nets):
    with torch.inference_mode():
        retaining(loss, nets)


def failing(loss, nets):
    """The second replay runs out of memory. Plain autograd has none."""
    linear = nn.functional.linear

    def until_the_second_replay(x, weight, bias):
        if weight is nets[-2][0].weight:
            raise torch.OutOfMemoryError
        return linear(x, weight, bias)

    with mock.patch.object(nn.functional, "linear", until_the_second_replay), suppress(torch.OutOfMemoryError):
        torch.autograd.grad(loss, nets[0][0].weight, retain_graph=True)


def assert_same(form, check, stop, go_on):
    """`stop` gets no further than the last subnetwork. `go_on` is given the first stream, and returns a loss."""

    def run(form):
        torch.manual_seed(0)
        nets = nn.ModuleList(mlp(4) for _ in range(6)).double()
        x = torch.randn(5, 4, dtype=torch.float64, requires_grad=True)
        streams = list(form(nets[:4], check)(x * 1, x * 2))
        stop(streams.pop().sin().sum(), nets[:4])
        go_on(streams.pop(), form(nets[4:], check)).backward()
        return x.grad, gradients(nets)

    expected = run(plain)
    with engine_runs():
        torch.testing.assert_close(run(form), expected, rtol=1e-9, atol=1e-9)


forms = pytest.mark.parametrize("form", [couplings, own_layers])
checks = pytest.mark.parametrize("check", [True, False])


@forms
@checks
@pytest.mark.parametrize("stop", [retaining, releasing, in_inference_mode, failing])
def test_the_next_run_takes_the_stream(form, check, stop):
    freed = []

    def go_on(stream, layers):
        a, b = layers(stream, torch.ones_like(stream))
        freed.append(is_freed(stream))
        return (a * b).sum()

    assert_same(form, check, stop, go_on)
    assert freed == [False, stop is not failing]


@forms
@checks
@pytest.mark.parametrize("stop", [retaining, releasing, in_inference_mode])
def test_the_stream_is_changed_in_place(form, check, stop):
    assert_same(form, check, stop, lambda stream, layers: stream.mul_(0.5).sin().sum())
