"""The manual's rules on what is reported, each from just below its limit and from just above."""

import contextlib
import functools

import pytest
import torch
from helpers import engine_runs, mlp
from torch import nn

from invtorch import (
    InversionError,
    InversionWarning,
    InvertibleModule,
    InvertibleSequential,
    invertible_checkpoint,
    replaying,
    reuse,
)
from invtorch.nn import AdditiveCoupling

pytestmark = pytest.mark.usefixtures("checks")

# Any warning that a test does not expect fails it.
PASSES, WARNS, RAISES = (
    engine_runs,
    functools.partial(pytest.warns, InversionWarning, match="differs from forward's"),
    functools.partial(pytest.raises, InversionError, match="differs from forward's"),
)


@pytest.fixture(params=["bfloat16", "float16", "autocast"])
def reduced(request, device):
    """A dtype for the streams, and a context for forward."""
    if request.param == "autocast":
        return torch.float32, functools.partial(torch.autocast, device.type, torch.bfloat16)
    return getattr(torch, request.param), contextlib.nullcontext


def train(function, inverse, dtype=torch.float32, context=contextlib.nullcontext):
    a, b = (torch.randn(16, 64, dtype=dtype, requires_grad=True) * 1 for _ in range(2))
    with context():
        _, y = invertible_checkpoint(function, inverse, a, b)
    y.sum().backward()


def with_a_wrong_input(error, *precision, update=torch.sin):
    train(lambda a, b: (b, a + update(b)), lambda b, y: ((y - update(b)) * (1 + error), b), *precision)


def off_in_a_replay(error):
    """A subnetwork that adds nothing to its stream, so that only its activation can give it away."""
    return lambda x: 0 * (x * (1 + error * replaying())).square()


def with_a_wrong_activation(error, *precision):
    f = off_in_a_replay(error)
    train(lambda a, b: (b, a + reuse(f, b)), lambda b, y: (y - reuse(f, b), b), *precision)


@pytest.mark.parametrize(("error", "verdict"), [(5e-5, PASSES), (2e-4, WARNS), (0.2, WARNS), (0.4, RAISES)])
def test_an_input_in_full_precision(error, verdict):
    with verdict():
        with_a_wrong_input(error)


@pytest.mark.parametrize(("error", "verdict"), [(0.004, PASSES), (0.02, WARNS), (0.2, WARNS), (0.4, RAISES)])
def test_an_input_in_reduced_precision(error, verdict, reduced):
    with verdict():
        with_a_wrong_input(error, *reduced)


@pytest.mark.parametrize(("error", "verdict"), [(0.008, PASSES), (0.02, WARNS), (0.2, WARNS), (0.5, RAISES)])
def test_an_activation_in_full_precision(error, verdict):
    with verdict():
        with_a_wrong_activation(error)


@pytest.mark.parametrize(("error", "verdict"), [(0.08, PASSES), (0.2, WARNS), (5, WARNS)])
def test_an_activation_in_reduced_precision_only_ever_warns(error, verdict, reduced):
    with verdict():
        with_a_wrong_activation(error, *reduced)


def draws(x):
    return x.sin() + 0 * torch.rand_like(x)


@pytest.mark.parametrize(
    ("update", "error", "verdict"),
    [(draws, 0.005, WARNS), (draws, 0.02, RAISES), (functools.partial(reuse, draws), 0.02, WARNS)],
)
def test_random_numbers_outside_reuse_lower_the_limit(update, error, verdict):
    with verdict():
        with_a_wrong_input(error, update=update)


@pytest.mark.parametrize("spoilt", [0, 1])
def test_each_reuse_call_of_a_step_is_compared(spoilt):
    f, g = (off_in_a_replay(0.1 * (index == spoilt)) for index in range(2))
    with WARNS():
        train(lambda a, b: (b, a + reuse(f, b) + reuse(g, b)), lambda b, y: (y - reuse(f, b) - reuse(g, b), b))


class Scaled(InvertibleModule):
    def __init__(self, error):
        super().__init__()
        self.error, self.gain = error, nn.Parameter(torch.ones(()))

    def function(self, a, b):
        return a * self.gain, b * self.gain

    def inverse(self, a, b):
        return a * (1 + self.error) / self.gain, b / self.gain


@pytest.mark.parametrize("position", range(3))
def test_a_layer_among_built_in_couplings_gets_the_blame_for_its_own_error(position):
    layers = [AdditiveCoupling(mlp(8), mlp(8)) for _ in range(2)]
    layers.insert(position, Scaled(0.1))
    chain = InvertibleSequential(Scaled(0), *layers)
    with pytest.warns(InversionWarning, match=rf"Scaled \(layer {position + 1}\)"):
        sum(chain(torch.randn(16, 8), torch.randn(16, 8))).sum().backward()
