"""Whether the inverse of a stretch passed `reuse` the same arguments as the function does (rule 5)."""

import math
from typing import Any

import torch
from torch import Tensor

from .. import private
from ..basics import accelerator
from ..basics.layout import is_plain
from .reuse_calls import BY_VALUE

_WIDE = torch.float32, torch.float64, torch.complex64, torch.complex128


class Pairing:
    """Collects comparisons while the function runs again, so that they share one wait for a device."""

    def __init__(self) -> None:
        self.norms: list[Tensor] = []  # for each pair of tensors: of their difference, and of the first

    def may_be_same(self, one: Any, other: Any) -> bool:
        """False if two trees of arguments differ, or cannot be compared. `holds` has the verdict on their tensors."""
        if one is other:
            return True
        if isinstance(one, Tensor):
            return is_plain(one) and is_plain(other) and self._compare(one.detach(), other.detach())
        if isinstance(one, (tuple, list)) and isinstance(other, (tuple, list)):
            return len(one) == len(other) and all(map(self.may_be_same, one, other))
        if isinstance(one, dict) and isinstance(other, dict):
            return one.keys() == other.keys() and all(self.may_be_same(one[key], other[key]) for key in one)
        return type(one) is type(other) and isinstance(one, BY_VALUE) and one == other

    def _compare(self, one: Tensor, other: Tensor) -> bool:
        if (one.shape, one.dtype, one.device) != (other.shape, other.dtype, other.device) or accelerator.is_capturing():
            return False
        if one.dtype in _WIDE:
            self.norms += torch.dist(one, other), torch.linalg.vector_norm(one)
        elif one.is_floating_point():
            return self._compare(one.float(), other.float())
        else:  # Indices and masks have to be equal.
            self.norms += (one != other).any().float(), torch.zeros((), device=one.device)
        return True

    def holds(self, limit: float) -> bool:
        """Whether each pair of tensors is within `limit`, against its own size."""
        if not self.norms:
            return True
        device = next((each.device for each in self.norms if not each.is_cpu), "cpu")
        with private.without_autocast():
            norms = torch.stack([each.to(device) for each in self.norms]).cpu().tolist()
        return all(gap <= limit * size < math.inf for gap, size in zip(norms[::2], norms[1::2], strict=True))
