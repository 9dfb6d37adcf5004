"""One additive block, written in each way that users write it, and the comparison with plain autograd."""

import functools

import pytest
import torch
from helpers import engine_runs, mlp
from torch import nn

from invtorch import InvertibleModule, InvertibleSequential, invertible_checkpoint, reuse
from invtorch.nn import AdditiveCoupling


class Plain(nn.Module):
    """The oracle."""

    def __init__(self, f, g):
        super().__init__()
        self.f, self.g = f, g

    def forward(self, x, **context):
        x1, x2 = x.chunk(2, 1)
        y1 = x1 + self.f(x2, **context)
        return torch.cat([y1, x2 + self.g(y1, **context)], 1)


def couple(f, g, x, **context):
    x1, x2 = x.chunk(2, 1)
    y1 = x1 + reuse(f, x2, **context)
    return torch.cat([y1, x2 + reuse(g, y1, **context)], 1)


def uncouple(f, g, y, **context):
    y1, y2 = y.chunk(2, 1)
    x2 = y2 - reuse(g, y1, **context)
    return torch.cat([y1 - reuse(f, x2, **context), x2], 1)


class Subclass(InvertibleModule):
    def __init__(self, f, g, **options):
        super().__init__(**options)
        self.f, self.g = f, g

    def function(self, x, **context):
        return couple(self.f, self.g, x, **context)

    def inverse(self, y, **context):
        return uncouple(self.f, self.g, y, **context)


class Closure(Plain):
    def forward(self, x, **context):
        f, g = self.f, self.g
        return invertible_checkpoint(
            lambda x, **context: couple(f, g, x, **context), functools.partial(uncouple, f, g), x, **context
        )


class Rerun(Plain):
    """Ordinary checkpointing of a function with no marks."""

    def forward(self, x, **context):
        return invertible_checkpoint(super().forward, None, x, keep_input=True, **context)


def doubled(base):
    class Doubled(base):
        def function(self, x):
            return 2 * super().function(x)

        def inverse(self, y):
            return super().inverse(y / 2)

    return Doubled


def chained(f, g):
    return InvertibleSequential(AdditiveCoupling(f, g), keep_input=False)


FREEING = [AdditiveCoupling, Subclass, Closure, chained]
freeing_forms = pytest.mark.parametrize("form", FREEING)
all_forms = pytest.mark.parametrize("form", [*FREEING, Rerun])


def stack(form, depth=3, subnet=lambda: mlp(4), dtype=torch.float64):
    return nn.Sequential(*(form(subnet(), subnet()) for _ in range(depth))).to(dtype)


def batch(requires_grad=True, dtype=torch.float64):
    return torch.randn(6, 8, dtype=dtype, requires_grad=requires_grad)


def loss(y):
    return y.sin().sum()


def assert_same(form, program, tolerance=1e-9, fallback=False, **options):
    """`program(net)` gives the results, gradients, buffers and random stream that it gives for `Plain`.

    The engine has to have done the work, unless the test expects a `fallback` on plain autograd.
    """

    def run(form):
        torch.manual_seed(0)
        net = stack(form, **options)
        results = program(net)
        return results, [each.grad for each in net.parameters()], list(net.buffers()), torch.rand(3)

    expected = run(Plain)
    assert expected[0] is not None or any(each is not None for each in expected[1])
    with engine_runs(fallback):
        actual = run(form)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
