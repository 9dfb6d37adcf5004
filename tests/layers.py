"""Every layer and its variants, with the shapes of sample inputs.

`python -m tests.layers` saves a fixture for each case that has none. Never replace one: it stands for the
checkpoints that users have saved.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import nn

from invtorch import InvertibleModule, InvertibleSequential, reuse
from invtorch.nn import (
    ActNorm,
    AdditiveCoupling,
    AffineCoupling,
    Concat,
    Conv1x1,
    Glow,
    GroupCoupling,
    Haar,
    HINTCoupling,
    InvertibleLinear,
    LeakyReLU,
    Permute,
    Split,
    Squeeze,
    UNet,
)

FIXTURES = Path(__file__).parent / "fixtures" / "layers"


def dense(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 3), nn.Tanh(), nn.Linear(3, outputs))


def conv(inputs, outputs, dims=2):
    kind = getattr(nn, f"Conv{dims}d")
    return nn.Sequential(kind(inputs, 2, 3, padding=1), nn.Tanh(), kind(2, outputs, 1))


class Conditioned(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.net = dense(inputs + 2, outputs)

    def forward(self, x, cond):
        return self.net(torch.cat([x, cond], 1))


class Sinh(InvertibleModule):
    """A user's layer that supplies `log_det`."""

    def __init__(self):
        super().__init__()
        self.log_scale = nn.Parameter(torch.zeros(()))

    def function(self, x):
        return x.sinh() * self.log_scale.exp()

    def inverse(self, y):
        return (y / self.log_scale.exp()).asinh()

    def log_det(self, x):
        return (x.cosh().log() + self.log_scale).flatten(1).sum(1)


class Gate(InvertibleModule):
    """A user's layer that supplies `function_and_log_det`, but not its twin."""

    def __init__(self):
        super().__init__()
        self.net = dense(2, 2)

    def function_and_log_det(self, a, b):
        s = reuse(self.net, b).to(a.dtype)
        return (a * s.exp(), b), s.sum(1)

    def function(self, a, b):
        return self.function_and_log_det(a, b)[0]

    def inverse(self, a, b):
        return a / reuse(self.net, b).to(a.dtype).exp(), b


@dataclass
class Case:
    build: Callable
    shapes: list  # of one sample of each input
    context: dict = field(default_factory=dict)  # likewise
    is_square: bool = True

    def draw(self, batch=2, dtype=torch.float64):
        """Inputs and context."""
        inputs = tuple(torch.randn(batch, *shape, dtype=dtype) for shape in self.shapes)
        return inputs, {key: torch.randn(batch, *shape, dtype=dtype) for key, shape in self.context.items()}

    def trained(self, dtype=torch.float64):
        """A layer that has seen a batch, and whose parameters have all moved."""
        layer = self.build().to(dtype)
        inputs, context = self.draw(8, dtype)
        with torch.no_grad():
            layer(*(0.5 + 1.5 * x for x in inputs), **context)
            for parameter in layer.parameters():
                parameter += 0.1 * torch.randn_like(parameter)
        return layer


def image_chain():
    return InvertibleSequential(
        Haar(),
        ActNorm(4),
        Conv1x1(4, orthogonal=True),
        AffineCoupling(conv(2, 4)),
        AdditiveCoupling(conv(2, 2), conv(2, 2)),
        LeakyReLU(0.5),
        Squeeze().reversed(),
    )


def conditional_chain():
    inner = InvertibleSequential(Permute(4), HINTCoupling(4, Conditioned), Sinh())
    streams = [Split(2), Gate(), AffineCoupling(Conditioned(2, 4), dense(2, 4)), Concat(2)]
    return InvertibleSequential(InvertibleLinear(4, 4), inner.reversed(), *streams)


CASES = {
    "actnorm": Case(lambda: ActNorm(3), [(3, 2, 2)]),
    "actnorm_vector": Case(lambda: ActNorm(3), [(3,)]),
    "actnorm_1d": Case(lambda: ActNorm(2), [(2, 3)]),
    "actnorm_3d": Case(lambda: ActNorm(2), [(2, 2, 1, 3)]),
    "additive": Case(lambda: AdditiveCoupling(conv(1, 1), conv(1, 1)), [(2, 2, 3)]),
    "additive_half": Case(lambda: AdditiveCoupling(dense(2, 2)), [(4,)]),
    "additive_odd": Case(lambda: AdditiveCoupling(conv(1, 2, 1), conv(2, 1, 1)), [(3, 3)]),
    "additive_streams": Case(lambda: AdditiveCoupling(dense(3, 2), dense(2, 3)), [(2,), (3,)]),
    "affine": Case(lambda: AffineCoupling(conv(1, 2), conv(1, 2)), [(2, 2, 3)]),
    "affine_3d": Case(lambda: AffineCoupling(conv(1, 2, 3)), [(2, 2, 1, 2)]),
    "affine_odd": Case(lambda: AffineCoupling(conv(1, 4, 1), conv(2, 2, 1), clamp=0.5), [(3, 3)]),
    "affine_streams": Case(lambda: AffineCoupling(dense(3, 4), dense(2, 6)), [(2,), (3,)]),
    "affine_last_dim": Case(lambda: AffineCoupling(dense(2, 4), dense(2, 4), dim=-1), [(3, 4)]),
    "affine_conditional": Case(lambda: AffineCoupling(Conditioned(2, 4), dense(2, 4)), [(4,)], {"cond": (2,)}),
    "concat": Case(lambda: Concat(2), [(2, 3), (1, 3)]),
    "conv1x1": Case(lambda: Conv1x1(5), [(5, 2, 2)]),
    "conv1x1_vector": Case(lambda: Conv1x1(4), [(4,)]),
    "conv1x1_3d": Case(lambda: Conv1x1(3), [(3, 2, 1, 2)]),
    "conv1x1_orthogonal": Case(lambda: Conv1x1(4, orthogonal=True), [(4, 3)]),
    "glow": Case(lambda: Glow(1, 2, 2, 2), [(1, 4, 4)]),
    "glow_1d": Case(lambda: Glow(3, 2, 1, 3, dims=1), [(3, 8)]),
    "glow_3d": Case(lambda: Glow(1, 1, 1, 2, dims=3), [(1, 2, 4, 2)]),
    "glow_labelled": Case(lambda: Glow(1, 2, 1, 3, cond_channels=2), [(1, 4, 4)], {"cond": (2,)}),
    "glow_guided": Case(lambda: Glow(1, 2, 1, 3, cond_channels=1), [(1, 4, 4)], {"cond": (1, 4, 4)}),
    "haar": Case(Haar, [(2, 2, 4)]),
    "haar_1d": Case(Haar, [(2, 6)]),
    "haar_3d": Case(Haar, [(1, 2, 4, 2)]),
    "hint": Case(lambda: HINTCoupling(4, conv), [(4, 2, 2)]),
    "hint_odd": Case(lambda: HINTCoupling(5, dense), [(5,)]),
    "hint_shallow": Case(lambda: HINTCoupling(7, lambda i, o: conv(i, o, 1), depth=2, clamp=1.0), [(7, 2)]),
    "hint_conditional": Case(lambda: HINTCoupling(3, Conditioned), [(3,)], {"cond": (2,)}),
    "leaky_relu": Case(LeakyReLU, [(2, 3, 2)]),
    "leaky_relu_steep": Case(lambda: LeakyReLU(3), [(5,)]),
    "linear": Case(lambda: InvertibleLinear(4, 4), [(3, 4)]),
    "linear_no_bias": Case(lambda: InvertibleLinear(3, 3, bias=False), [(3,)]),
    "linear_tall": Case(lambda: InvertibleLinear(3, 5), [(3,)], is_square=False),
    "permute": Case(lambda: Permute(7), [(7, 2)]),
    "permute_vector": Case(lambda: Permute(7), [(7,)]),
    "split": Case(lambda: Split(1), [(3, 2, 2)]),
    "split_last_dim": Case(lambda: Split(3, dim=-1), [(2, 4)]),
    "squeeze": Case(Squeeze, [(2, 2, 4)]),
    "squeeze_1d": Case(Squeeze, [(2, 6)]),
    "squeeze_3d": Case(Squeeze, [(1, 2, 4, 2)]),
    "group": Case(lambda: GroupCoupling(dense(2, 2), Conditioned(2, 2), dense(2, 2)), [(6,)], {"cond": (2,)}),
    "group_streams": Case(lambda: GroupCoupling(dense(2, 2), dense(2, 2), dim=-1), [(3, 2), (3, 2)]),
    "unet": Case(lambda: UNet(2, 2, 1), [(2, 3, 2)]),
    "unet_1d": Case(lambda: UNet(3, 3, 1, lambda i, o: conv(i, o, 1), dims=1), [(3, 7)]),
    "chain": Case(image_chain, [(1, 4, 4)]),
    "chain_conditional": Case(conditional_chain, [(4,)], {"cond": (2,)}),
    "user_log_det": Case(Sinh, [(2, 3)]),
    "user_function_and_log_det": Case(Gate, [(2,), (2,)]),
}


def save_missing_fixtures():
    FIXTURES.mkdir(parents=True, exist_ok=True)
    for name, case in CASES.items():
        path = FIXTURES / f"{name}.pt"
        if not path.exists():
            torch.manual_seed(1)
            layer, (inputs, context) = case.trained().requires_grad_(False), case.draw()
            outputs = layer(*inputs, **context)
            torch.save({"state": layer.state_dict(), "inputs": inputs, "context": context, "outputs": outputs}, path)


if __name__ == "__main__":
    save_missing_fixtures()
