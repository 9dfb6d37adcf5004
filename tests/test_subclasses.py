"""What a user's subclass of a built-in layer overrides takes effect, whichever way the layer is called."""

import pytest
import torch
from helpers import engine_runs
from torch import nn

from invtorch import InvertibleModule, InvertibleSequential
from invtorch.nn import AdditiveCoupling, AffineCoupling, HINTCoupling


def affine(kind=AffineCoupling):
    return kind(nn.Linear(2, 4), nn.Linear(2, 4))


LAYERS = {
    AffineCoupling: affine,
    HINTCoupling: lambda kind: kind(4, nn.Linear),
    InvertibleSequential: lambda kind: kind(affine(), affine()),
}


def own_log_det(base):
    class Own(base):
        def log_det(self, x):
            return super().log_det(x) + x.sin().sum(1)

    return Own


def own_pair(base):
    class Own(base):
        def function_and_log_det(self, x):
            y, log_det = super().function_and_log_det(x)
            return y, log_det + x.sin().sum(1)

    return Own


def twins(base, kind):
    """A chain around a layer of `kind`, and the same one around a layer of `base`."""
    chains = []
    for each in kind, base:
        torch.manual_seed(0)
        chains.append(InvertibleSequential(affine(), LAYERS[base](each), affine()).double())
    return chains


def written_out(chain, x, reverse, extra=lambda x: 0, flip=False):
    total = 0
    for index in (2, 1, 0) if reverse else (0, 1, 2):
        layer, is_own = chain[index], index == 1
        if reverse:
            x, term = layer.inverse_and_log_det(x.flip(1) if flip and is_own else x)
            total = total + term - (extra(x) if is_own else 0)
        else:
            y, term = layer.function_and_log_det(x)
            x, total = y.flip(1) if flip and is_own else y, total + term + (extra(x) if is_own else 0)
    return x, total


def assert_like(chain, oracle, reverse, **changes):
    def outcome(model, y, log_det):
        return y, log_det, torch.autograd.grad(y.sin().sum() + log_det.sum(), [x, *model.parameters()])

    x = torch.randn(5, 4, dtype=torch.float64, requires_grad=True)
    with engine_runs():
        actual = outcome(chain, *(chain.reversed() if reverse else chain)(x, logdet=True))
    torch.testing.assert_close(actual, outcome(oracle, *written_out(oracle, x, reverse, **changes)))


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("derive", [own_log_det, own_pair])
@pytest.mark.parametrize("base", LAYERS)
def test_a_log_determinant_of_its_own(base, derive, reverse):
    assert_like(*twins(base, derive(base)), reverse, extra=lambda x: x.sin().sum(1))


@pytest.mark.parametrize("reverse", [False, True])
def test_a_map_of_its_own_holds_with_a_log_determinant_too(reverse):
    class Flipped(HINTCoupling):
        def function(self, x):
            return super().function(x).flip(1)

        def inverse(self, y):
            return super().inverse(y.flip(1))

    assert_like(*twins(HINTCoupling, Flipped), reverse, flip=True)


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
