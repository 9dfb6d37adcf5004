"""A few elements of a saved tensor, which show a wrong replay whose result is too small to (rule 7)."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from . import fingerprint
from .cell import is_dense
from .fingerprint import Fingerprint

_SIZE = 32
_SMALL = 0.1  # smaller elements are measured against this, for they may be nothing but rounding


def can_sample(tensor: Tensor, needs_grad: bool) -> bool:
    """True for dense activations and masks. Other saved tensors may be scratch space that was never written."""
    is_defined = tensor.is_floating_point() if needs_grad else tensor.dtype is torch.bool
    return is_defined and tensor.numel() > 0 and is_dense(tensor)


class Sample(Fingerprint):
    """Unlike a projection, it costs the same at any size."""

    exact = False

    def __init__(self, tensor: Tensor) -> None:
        size, self.stride = tensor.numel(), tensor.stride()
        self.is_precise = tensor.itemsize > 2 or tensor.dtype is torch.bool
        step = (size // _SIZE - 1) | 1 if size > _SIZE else 1  # odd, so that it meets many channels
        numbers = tensor.as_strided((min(size, _SIZE),), (step,))
        if fingerprint.reads_are_free(numbers):
            self.take(numbers.tolist())
        else:
            self.pending = numbers.to(numbers.dtype if tensor.itemsize > 2 else torch.float32, copy=True)

    def is_plainly(self, other: Sample) -> bool:
        """A quick test that nearly every replay passes."""
        return other.is_ready and math.dist(self.numbers, other.numbers) <= self.length / 1000

    def error(self, other: Fingerprint) -> float:
        """It leaves out the worst eighth, since rounding can put a few elements across a kink or a threshold."""
        if other.overflowed:
            return math.inf
        distances = sorted(abs(mine - theirs) for mine, theirs in zip(self.numbers, other.numbers, strict=True))
        kept = distances[: len(distances) - len(distances) // 8]
        return math.hypot(*kept) / max(self.length, _SMALL * math.sqrt(len(distances)))
