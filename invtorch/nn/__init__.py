"""Invertible layers. Channels are dimension 1."""

from ._actnorm import ActNorm
from ._additive import AdditiveCoupling
from ._affine import AffineCoupling
from ._glow import Glow
from ._group import GroupCoupling
from ._hint import HINTCoupling
from ._linear import Conv1x1, InvertibleLinear
from ._pointwise import LeakyReLU, Permute
from ._reshape import Concat, Haar, Split, Squeeze
from ._unet import UNet

__all__ = [
    "ActNorm",
    "AdditiveCoupling",
    "AffineCoupling",
    "Concat",
    "Conv1x1",
    "Glow",
    "GroupCoupling",
    "HINTCoupling",
    "Haar",
    "InvertibleLinear",
    "LeakyReLU",
    "Permute",
    "Split",
    "Squeeze",
    "UNet",
]
