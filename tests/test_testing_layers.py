"""`check_module` passes sound layers: every one in `invtorch.nn`, and others that invite a false alarm."""

import pytest
import torch
from helpers import mlp
from hypothesis import settings
from torch import nn

import invtorch
from invtorch import InvertibleModule, InvertibleSequential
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
from invtorch.testing import check_module

VECTOR, IMAGE = (None, 4), (None, 1, 2, 4)


def scale_and_shift(*middle):
    return nn.Sequential(nn.Linear(2, 8), *middle, nn.Linear(8, 4))


class Tanh(InvertibleModule):
    """In float32 it rounds to 1 from 9 up."""

    def function(self, x):
        return x.tanh()

    def inverse(self, y):
        return y.atanh()

    def log_det(self, x):
        return -2 * x.cosh().log().sum(1)


class SignedLog(InvertibleModule):
    """Its slope at 0 is 1, where autograd says 0."""

    def function(self, x):
        return x.sign() * x.abs().log1p()

    def inverse(self, y):
        return y.sign() * y.abs().expm1()

    def log_det(self, x):
        return -x.abs().log1p().sum(1)


class Bisected(InvertibleModule):
    """Its inverse has no derivative."""

    def function(self, x):
        return x + x.sin() / 2

    def inverse(self, y):
        x = y.detach()
        for step in range(24):
            x = x - (self.function(x) - y.detach()).sign() / 2 ** (step + 1)
        return x

    def log_det(self, x):
        return (1 + x.cos() / 2).log().sum(1)


class IllConditioned(nn.Module):
    """A plain module, whose matrix is neither a parameter nor a buffer."""

    def __init__(self):
        super().__init__()
        self.matrix = 1 / (torch.arange(4) + torch.arange(4)[:, None] + 1)

    def forward(self, x):
        return x @ self.matrix

    def inverse(self, y):
        return y @ self.matrix.inverse()

    def log_det(self, x):
        return self.matrix.logdet().expand(len(x))


class OnlyFloat32(InvertibleModule):
    def function(self, x):
        return x.float() / 3 + 1

    def inverse(self, y):
        return (y.float() - 1) * 3


class Standardize(InvertibleModule):
    """It sets itself from its first batch, and a constant batch would ruin it."""

    def __init__(self):
        super().__init__()
        self.std = None

    def function(self, x):
        self.std = x.detach().std(0) if self.std is None else self.std
        return x / self.std

    def inverse(self, y):
        return y * self.std


LIBRARY = {
    "ActNorm": lambda: (ActNorm(2), (None, 2, None)),
    "AdditiveCoupling": lambda: (AdditiveCoupling(mlp(2), mlp(2)), VECTOR),
    "AdditiveCoupling exact": lambda: (AdditiveCoupling(mlp(2), mlp(2), exact=True), VECTOR),
    "AdditiveCoupling streams": lambda: (AdditiveCoupling(mlp(2), mlp(2)), (None, 2), (None, 2)),
    "AffineCoupling": lambda: (AffineCoupling(scale_and_shift(nn.ReLU()), scale_and_shift(nn.ReLU())), VECTOR),
    "Concat": lambda: (Concat(1), (None, 1), (None, 3)),
    "Conv1x1": lambda: (Conv1x1(3), (None, 3, None, None)),
    "Conv1x1 orthogonal": lambda: (Conv1x1(4, orthogonal=True), VECTOR),
    "Glow": lambda: (Glow(1, levels=2, steps=1, hidden=4), (None, 1, 4, 4)),
    "GroupCoupling": lambda: (GroupCoupling(mlp(2), mlp(2), mlp(2)), (None, 6)),
    "HINTCoupling": lambda: (HINTCoupling(4, nn.Linear), VECTOR),
    "Haar": lambda: (Haar(), IMAGE),
    "InvertibleLinear": lambda: (InvertibleLinear(4, 4), VECTOR),
    "InvertibleLinear tall": lambda: (InvertibleLinear(4, 6), VECTOR),
    "LeakyReLU": lambda: (LeakyReLU(), VECTOR),
    "Permute": lambda: (Permute(4), VECTOR),
    "Split": lambda: (Split(1), VECTOR),
    "Squeeze": lambda: (Squeeze(), IMAGE),
    "UNet": lambda: (UNet(2, 2, 1, lambda i, o: nn.Conv1d(i, o, 1), dims=1), (None, 2, 3)),
}
AWKWARD = {
    "dropout": lambda: (AffineCoupling(scale_and_shift(nn.Dropout()), scale_and_shift(nn.Dropout())), VECTOR),
    "BatchNorm": lambda: (AffineCoupling(*(scale_and_shift(nn.BatchNorm1d(8)) for _ in "fg")), VECTOR),
    "kinks in a chain": lambda: (InvertibleSequential(LeakyReLU(), Conv1x1(4), LeakyReLU(), ActNorm(4)), VECTOR),
    "reversed": lambda: (InvertibleSequential(ActNorm(4), LeakyReLU(0.5)).reversed(), VECTOR),
    "float64": lambda: (Conv1x1(4).double(), VECTOR),
    "bfloat16": lambda: (AdditiveCoupling(mlp(2)).bfloat16(), VECTOR),
    "saturating": lambda: (Tanh(), VECTOR),
    "no derivative at 0": lambda: (SignedLog(), VECTOR),
    "bisected": lambda: (Bisected(), VECTOR),
    "ill-conditioned": lambda: (IllConditioned(), VECTOR),
    "only float32": lambda: (OnlyFloat32(), VECTOR),
    "set by its first batch": lambda: (Standardize(), VECTOR),
}
SOUND = LIBRARY | AWKWARD


def test_no_layer_is_left_out():
    assert {type(build()[0]).__name__ for build in LIBRARY.values()} == set(invtorch.nn.__all__)


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_layer_passes(name):
    check_module(*SOUND[name](), settings=settings(max_examples=8))
