"""`check_module` finds planted faults, names the law, and shrinks the input."""

import itertools

import pytest
import torch
from helpers import mlp
from hypothesis import Phase, settings
from torch import nn

from invtorch import InvertibleLinear, InvertibleModule, InvertibleSequential, replaying, reuse
from invtorch.nn import Conv1x1
from invtorch.testing import check_module


class Sinh(InvertibleModule):
    """A sound layer, with a place for a fault in each of its results."""

    def __init__(self, spoil_inverse=lambda x: x, spoil_log_det=lambda log_det, x: log_det):
        super().__init__()
        self.scale = nn.Parameter(torch.rand(4) + 1.5)
        self.spoil_inverse, self.spoil_log_det = spoil_inverse, spoil_log_det

    def function(self, x):
        return x.sinh() * self.scale

    def inverse(self, y):
        return self.spoil_inverse((y / self.scale).asinh())

    def log_det(self, x):
        return self.spoil_log_det((x.cosh() * self.scale).log().sum(1), x)


class AddsTwice(InvertibleModule):
    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(4))

    def function(self, x):
        return x + self.shift

    def inverse(self, y):
        return y + self.shift


class RedrawsDropout(InvertibleModule):
    def __init__(self):
        super().__init__()
        self.f, self.g = mlp(2, nn.Dropout()), mlp(2, nn.Dropout())

    def function(self, x):
        a, b = x.chunk(2, 1)
        a = a + self.f(b)
        return torch.cat([a, b + self.g(a)], 1)

    def inverse(self, y):
        a, b = y.chunk(2, 1)
        b = b - self.g(a)
        return torch.cat([a - self.f(b), b], 1)


class GradientDrifts(InvertibleModule):
    """Its values never change, but what it saves for backward differs on every call."""

    def __init__(self):
        super().__init__()
        self.calls = itertools.count(1)

    def function(self, x):
        return x + (x - x.detach()) * torch.full_like(x, next(self.calls)).sin()

    def inverse(self, y):
        return y.clone()


class ReusesWrongValues(InvertibleModule):
    """An even subnetwork hides the wrong sign from the round trip, but not from backward."""

    def function(self, x):
        a, b = x.chunk(2, 1)
        return torch.cat([a + reuse(torch.cos, b * 1), b], 1)

    def inverse(self, y):
        a, b = y.chunk(2, 1)
        return torch.cat([a - reuse(torch.cos, -b), b], 1)


class ReversedKeepsSign(Sinh):
    def inverse_and_log_det(self, y):
        x = self.inverse(y)
        return x, self.log_det(x)


class FusedDiffers(Sinh):
    def function_and_log_det(self, x):
        return self.function(x) + 1, self.log_det(x)


class Mixes(InvertibleModule):
    """Its matrix starts orthogonal, so the transpose is the inverse and the log-determinant is 0, until it trains."""

    def __init__(self, invert=torch.inverse, sign=1):
        super().__init__()
        self.weight, self.invert, self.sign = nn.Parameter(nn.init.orthogonal_(torch.empty(4, 4))), invert, sign

    def function(self, x):
        return x @ self.weight

    def inverse(self, y):
        return y @ self.invert(self.weight)

    def log_det(self, x):
        return self.sign * self.weight.slogdet().logabsdet.expand(len(x))


class ReplaysOtherwise(InvertibleModule):
    def __init__(self, width):
        super().__init__()
        self.first, self.second = nn.Linear(width, width), nn.Linear(width, width)

    def function(self, a, b):
        return a, b + self.second(self.first(a).tanh() * (2 if replaying() else 1))

    def inverse(self, a, b):
        return a, b - self.second(self.first(a).tanh())


def wrong_where(condition):
    return Sinh(lambda x: x + 0.5 * condition(x))


def wrong_log_det(spoil):
    return Sinh(spoil_log_det=spoil)


FAULTS = {
    "round-trip": {
        "lost sign": lambda: Sinh(torch.abs),
        "clamped": lambda: Sinh(lambda x: x.clamp(max=9)),
        "narrow band": lambda: wrong_where(lambda x: (x > 3.2) & (x < 3.6)),
        "at zero": lambda: wrong_where(lambda x: x == 0),
        "NaN at zero": lambda: Sinh(lambda x: x * x / x),
        "at one": lambda: wrong_where(lambda x: (x - 1).abs() < 1e-5),
        "at upper bound": lambda: wrong_where(lambda x: x > 10 - 1e-5),
        "at lower bound": lambda: wrong_where(lambda x: x < 1e-5 - 10),
        "batch of 1": lambda: wrong_where(lambda x: len(x) == 1),
        "batch of 3": lambda: wrong_where(lambda x: len(x) == 3),
        "batch of 8": lambda: wrong_where(lambda x: len(x) == 8),
        "samples swapped": lambda: Sinh(lambda x: x.flip(0)),
        "slightly scaled": lambda: Sinh(lambda x: x * 1.001),
        "through half": lambda: Sinh(lambda x: x.half().to(x.dtype)),
        "squeezed": lambda: Sinh(torch.squeeze),
        "widened": lambda: Sinh(torch.Tensor.double),
        "raises": lambda: Sinh(lambda x: x.view(-1, 8).view(-1, 4)),
        "hidden by zeros": AddsTwice,
        "hidden by an orthogonal start": lambda: Mixes(invert=torch.t),
        "dropout redrawn": RedrawsDropout,
        "inside a chain": lambda: InvertibleSequential(Conv1x1(4), Sinh(lambda x: x.clamp(min=-5))),
    },
    "gradient": {"drifts": GradientDrifts, "reuses wrong values": ReusesWrongValues},
    "log-determinant": {
        "negated": lambda: wrong_log_det(lambda log_det, x: -log_det),
        "constant missing": lambda: wrong_log_det(lambda log_det, x: log_det - 0.01),
        "batch mean": lambda: wrong_log_det(lambda log_det, x: log_det.mean().expand(len(x))),
        "not per sample": lambda: wrong_log_det(lambda log_det, x: log_det.sum()),
        "part of the range": lambda: wrong_log_det(lambda log_det, x: log_det + (x < -8).any(1)),
        "only at zero": lambda: wrong_log_det(lambda log_det, x: log_det + (x == 0).any(1)),
        "reversed keeps sign": ReversedKeepsSign,
        "fused differs": FusedDiffers,
        "hidden by an orthogonal start": lambda: Mixes(sign=-1),
    },
}


def failure(layer, phases=(Phase.generate, Phase.shrink)):
    with pytest.raises(AssertionError) as caught:
        check_module(layer, (None, 4), settings=settings(phases=phases))
    assert caught.type is AssertionError
    return caught.value


def test_the_layer_without_a_fault_passes():
    check_module(Sinh(), (None, 4))


@pytest.mark.parametrize(("law", "fault"), [(law, fault) for law in FAULTS for fault in FAULTS[law]])
def test_a_fault_is_caught_under_its_law(law, fault):
    assert f"breaks the {law} law" in str(failure(FAULTS[law][fault](), [Phase.generate]))


class CachesItsInverse(Mixes):
    cached = None

    def function(self, x):
        if self.cached is None and not self.training:
            self.cached = self.weight.detach().inverse()
        return super().function(x)

    def inverse(self, y):
        return super().inverse(y) if self.training else y @ self.cached


class KinkInFloat32(InvertibleModule):
    def function(self, x):
        return nn.functional.leaky_relu(x.float() - 1, 0.5).to(x.dtype)

    def inverse(self, y):
        return nn.functional.leaky_relu(y, 2.0) + 1

    def log_det(self, x):
        return torch.where(x < 1, 0.5, 1.0).log().sum(1).to(x.dtype)


SOUND = {
    "Householder": lambda: nn.utils.parametrizations.orthogonal(InvertibleLinear(4, 6)),
    "cache in evaluation": lambda: CachesItsInverse().eval(),
    "kink behind a cast": KinkInFloat32,
}


@pytest.mark.parametrize("name", SOUND)
def test_what_only_looks_like_a_fault_passes(name):
    check_module(SOUND[name](), (None, 4))


def test_a_frozen_parameter_is_not_moved():
    check_module(Mixes(), (None, 4))
    check_module(Mixes(invert=torch.t).requires_grad_(False), (None, 4))


@pytest.mark.parametrize(("width", "dtype"), [(32, torch.float32), (4, torch.bfloat16)])
def test_a_smooth_layer_is_not_excused_as_a_kink(width, dtype):
    layer, quickly = ReplaysOtherwise(width).to(dtype), settings(phases=[Phase.generate])
    with pytest.raises(AssertionError, match=r"breaks the gradient law.*`second\.weight`"):
        check_module(layer, (None, width), (None, width), settings=quickly)


def test_rounding_is_not_blamed_for_a_fault_in_16_bits():
    assert "differs from its Jacobian" in str(failure(wrong_log_det(lambda log_det, x: -log_det).bfloat16()))


def test_the_input_is_shrunk():
    printed = str(failure(Sinh(torch.abs))).splitlines()[-1]
    x = eval(printed, {"tensor": torch.tensor})
    assert sorted(x.flatten().tolist()) == [-1, 0, 0, 0]


def test_the_batch_size_that_fails_is_shown():
    assert "input 0, of shape (3, 4)" in str(failure(wrong_where(lambda x: len(x) == 3)))


def test_moved_parameters_are_mentioned_only_when_needed():
    assert "have moved" in str(failure(AddsTwice()))
    assert "have moved" not in str(failure(InvertibleSequential(AddsTwice(), Sinh(torch.abs))))


def test_the_layers_own_exception_is_the_cause():
    assert isinstance(failure(FAULTS["round-trip"]["raises"]()).__cause__, RuntimeError)


class Log(InvertibleModule):
    def function(self, x):
        return x.log()

    def inverse(self, y):
        return y.exp()


def test_a_failed_round_trip_names_causes_other_than_the_inverse():
    with pytest.raises(AssertionError, match="draws random numbers outside `reuse`"):
        RedrawsDropout().check_inverse(torch.randn(8, 4))
    with pytest.raises(AssertionError, match=r"outside the function's domain.*`min_value`"):
        Log().check_inverse(-torch.ones(2, 4))
    check_module(Log(), (2, 4), min_value=0.5)
