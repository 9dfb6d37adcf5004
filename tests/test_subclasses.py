"""What a user's subclass of a built-in layer overrides takes effect, or is reported."""

import math

import pytest
import torch
from blocks import doubled
from helpers import engine_runs
from torch import nn

from invtorch import InversionWarning, InvertibleModule, InvertibleSequential
from invtorch.nn import ActNorm, AdditiveCoupling, AffineCoupling, Glow, GroupCoupling, HINTCoupling


def subclass(base, *names):
    return type("Own", (base,), {name: lambda self, x: x for name in names})


@pytest.mark.parametrize("name", ["log_det", "function_and_log_det", "inverse_and_log_det"])
@pytest.mark.parametrize("base", [AffineCoupling, InvertibleSequential, Glow])
def test_a_log_determinant_that_would_be_passed_over_is_reported(base, name):
    with pytest.warns(InversionWarning, match=f"Own overrides `{name}`.*a layer of its own"):
        own = subclass(base, name)
    subclass(own)  # only once
    subclass(base, name, "function", "inverse")  # A map of its own takes no shortcut.


def test_a_recursive_coupling_with_a_map_of_its_own_is_told_what_else_to_override():
    with pytest.warns(InversionWarning, match="`function` and `inverse`.*override `function_and_log_det`"):
        subclass(HINTCoupling, "function", "inverse")
    subclass(HINTCoupling, "function", "inverse", "function_and_log_det", "inverse_and_log_det")


class Gated(nn.Linear):
    def forward(self, x, gate):
        return super().forward(x) * gate


class Scaled(InvertibleModule):
    def forward(self, x, gate=1, **options):
        return super().forward(x * gate, **options)

    def function(self, x):
        return x.sinh()

    def inverse(self, y):
        return y.asinh()


def test_a_chain_hands_on_a_keyword_that_only_forward_names():
    net, x = InvertibleSequential(AdditiveCoupling(f := Gated(2, 2)), Scaled()), torch.randn(5, 4, requires_grad=True)
    with engine_runs():
        actual = torch.autograd.grad(net(x, gate=0.5).sum(), x)
    expected = (torch.cat([x[:, :2] + f(x[:, 2:], 0.5), x[:, 2:]], 1) / 2).sinh()
    torch.testing.assert_close(actual, torch.autograd.grad(expected.sum(), x))


def test_the_other_direction_bypasses_that_keyword_and_no_other():
    net, y = InvertibleSequential(AdditiveCoupling(f := Gated(2, 2)), Scaled()), torch.randn(5, 4)
    first, second = y.asinh().chunk(2, 1)
    torch.testing.assert_close(net.reversed()(y, gate=0.5), torch.cat([first - f(second, 0.5), second], 1))
    with pytest.raises(TypeError, match="gait"):
        Scaled().reversed()(y, gait=0.5)


def test_a_second_stream_of_forward_is_no_keyword():
    class Two(AdditiveCoupling):
        def forward(self, x, gate):
            return super().forward(x, gate)

    a, b, f, g = torch.randn(5, 2), torch.randn(5, 2), Gated(2, 2), nn.Linear(2, 2)
    actual = InvertibleSequential(AdditiveCoupling(f), Two(g))(a, b, gate=0.5)
    torch.testing.assert_close(actual, (a + f(b, 0.5) + g(b), b))


@pytest.mark.parametrize("base", [AdditiveCoupling, GroupCoupling])
def test_a_map_of_its_own_gets_the_whole_output_of_a_built_in_coupling(base):
    first, (f, g) = base(nn.Linear(2, 2), nn.Linear(2, 2)), (nn.Linear(2, 2), nn.Linear(2, 2))
    x = torch.randn(5, 4, requires_grad=True)
    with engine_runs():
        actual = torch.autograd.grad(InvertibleSequential(first, doubled(base)(f, g))(x).sin().sum(), x)
    expected = 2 * base(f, g).function(first.function(x))
    torch.testing.assert_close(actual, torch.autograd.grad(expected.sin().sum(), x))


@pytest.mark.parametrize("reverse", [False, True])
def test_a_map_of_its_own_needs_a_log_determinant_of_its_own(reverse):
    class Measured(doubled(AdditiveCoupling)):
        def log_det(self, x):
            return x.new_full(x.shape[:1], 4 * math.log(2))

    def call(kind):
        layer = kind(nn.Linear(2, 2))
        return (layer.reversed() if reverse else layer)(torch.randn(5, 4), logdet=True)[1]

    with pytest.raises(NotImplementedError, match="Doubled has no log-determinant"):
        call(doubled(AdditiveCoupling))
    torch.testing.assert_close(call(Measured), torch.full((5,), math.log(1 / 16 if reverse else 16)))


def test_a_chain_goes_through_a_call_of_its_own():
    class Called(AdditiveCoupling):
        def __call__(self, x):
            return 2 * super().__call__(x)

    layer, x = Called(nn.Linear(2, 2)), torch.randn(5, 4)
    torch.testing.assert_close(InvertibleSequential(layer)(x), 2 * layer.function(x))


def test_a_keyword_that_forward_requires_is_refused_with_the_fix():
    class Required(Scaled):
        def forward(self, x, *, gate):
            return super().forward(x, gate)

    with pytest.raises(TypeError, match="give it a default"):
        InvertibleSequential(Required())(torch.randn(5, 4), gate=0.5)


def test_a_log_determinant_from_before_the_map_was_changed_again_is_refused():
    with pytest.raises(NotImplementedError, match="has no log-determinant"):
        doubled(DoubledCoupling)(nn.Linear(2, 4))(torch.randn(5, 4), logdet=True)


def test_the_other_direction_does_not_run_a_function_whose_log_det_still_holds():
    class Sharing(ActNorm):
        def function_and_log_det(self, x):
            raise AssertionError

    layer, y = Sharing(4).eval(), torch.randn(5, 4)
    torch.testing.assert_close(layer.reversed()(y, logdet=True)[1], -layer.log_det(y))


class DoubledNorm(doubled(ActNorm)):
    """The `log_det` that it inherits is no longer its own."""

    def function_and_log_det(self, x):
        return self.function(x), super().log_det(x) + 4 * math.log(2)


class DoubledCoupling(doubled(AffineCoupling)):
    def log_det(self, x):
        return super().log_det(x) + 4 * math.log(2)


@pytest.mark.parametrize("build", [lambda: DoubledNorm(4), lambda: DoubledCoupling(nn.Linear(2, 4))])
def test_a_log_determinant_that_builds_on_the_parents_holds_in_both_directions(build):
    layer, x = build().double(), torch.randn(5, 4, dtype=torch.float64)
    y, there = layer(x.clone(), logdet=True)
    jacobians = [torch.autograd.functional.jacobian(lambda row: layer.function(row[None])[0], row) for row in x]
    expected = torch.stack(jacobians).slogdet().logabsdet
    torch.testing.assert_close([there, layer.reversed()(y, logdet=True)[1]], [expected, -expected])
