"""Whether the inverse of a stretch passed `reuse` the same arguments as the function does (rule 5)."""

from typing import Any

import torch

from . import accelerator
from .fingerprint import Fingerprint, fetch
from .layout import is_plain


class Pairing:
    """Collects comparisons while the function runs again, so that they share one wait for a device."""

    def __init__(self) -> None:
        self.pairs: list[tuple[Fingerprint, Fingerprint]] = []

    def may_be_same(self, one: Any, other: Any) -> bool:
        """False if two trees of arguments differ, or cannot be compared. `holds` has the verdict on their tensors."""
        if one is other:
            return True
        if isinstance(one, (tuple, list)) and isinstance(other, (tuple, list)):
            return len(one) == len(other) and all(map(self.may_be_same, one, other))
        if isinstance(one, dict) and isinstance(other, dict):
            return one.keys() == other.keys() and all(self.may_be_same(one[key], other[key]) for key in one)
        if is_plain(one) and is_plain(other) and one.shape == other.shape:
            if accelerator.is_capturing():
                return False
            self.pairs.append((Fingerprint(one.detach().contiguous()), Fingerprint(other.detach().contiguous())))
            return True
        return type(one) is type(other) and isinstance(one, (int, float, str, slice, torch.device)) and one == other

    def holds(self, limit: float) -> bool:
        fetch(each for pair in self.pairs for each in pair)
        return all(one.count == other.count and one.agrees_with(other, limit) for one, other in self.pairs)
