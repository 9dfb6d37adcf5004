"""A few numbers that tell how far a tensor is from one that is gone (rule 7).

They are a random linear projection, so the distance between two fingerprints estimates the distance between
the tensors, wherever in them the difference lies.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable

import torch
from torch import Tensor

from . import private
from .cell import in_memory_order

_SIZE = 32
_ROWS, _COLUMNS = 4, 251  # a large tensor is first folded to this shape; a prime spreads each channel out


def reads_are_free(tensor: Tensor) -> bool:
    """Whether Python can read `tensor` without waiting for a device."""
    return tensor.is_cpu


@functools.lru_cache(maxsize=64)
def _projection(rows: int, columns: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(columns)
    matrix = torch.randn(rows, columns, generator=generator, dtype=torch.float32, device="cpu").sign()
    # A constant error is common, so give it its expected length exactly.
    matrix += max(columns, 1) ** -0.5 - matrix.mean(1, keepdim=True)
    return matrix.to(device, dtype)


def _project(flat: Tensor) -> Tensor:
    size, kind = flat.numel(), (flat.dtype, flat.device)
    if size > _ROWS * _COLUMNS:
        length, rest = divmod(size, _COLUMNS)
        body, tail = flat.split_with_sizes([size - rest, rest])
        flat = torch.mm(_projection(_ROWS, length, *kind), body.view(length, _COLUMNS)).view(-1)
        flat.narrow(0, 0, rest).add_(tail)
    return torch.mv(_projection(_SIZE, flat.numel(), *kind), flat)


def _checksum(flat: Tensor) -> Tensor:
    """Wrapping sums of a hash of each element, as small integers. The hash of -0.0 is that of 0.0."""
    bits = flat.view(torch.int32 if flat.itemsize == 4 else torch.int64)
    hashes = (bits >> 8).mul_(bits)
    return hashes.view(-1, math.gcd(bits.numel(), _SIZE)).sum(0, dtype=bits.dtype).view(torch.int16)


class Fingerprint:
    """With `exact`, it also tells whether a single bit differs."""

    pending: Tensor | None = None  # the numbers, while they are on a device
    is_ready = False
    overflowed = False  # whether the tensor is known to have had an inf or a NaN

    def __init__(self, tensor: Tensor, exact: bool = False) -> None:
        flat = in_memory_order(tensor).ravel()
        if flat.dtype not in (torch.float32, torch.float64):
            flat = torch.view_as_real(flat).ravel().float() if flat.is_complex() else flat.float()
        numbers = private.without_autocast(_project, flat)
        if exact:
            numbers = torch.cat([numbers, _checksum(flat.contiguous()).to(numbers.dtype)])
        self.exact, self.size, self.is_precise = exact, flat.numel(), tensor.itemsize > 2
        if reads_are_free(numbers):
            self.take(numbers)
        else:
            self.pending = numbers

    def take(self, numbers: Tensor) -> None:
        self.numbers: list[float] = numbers.tolist()
        self.pending, self.is_ready, self.overflowed = None, True, not math.isfinite(sum(self.numbers))

    def error(self, other: Fingerprint) -> float:
        """The size of `other - self` relative to `self`, or per element if `self` was all zeros."""
        mine, theirs = self.numbers[:_SIZE], other.numbers[:_SIZE]
        gain = _SIZE * (_ROWS if self.size > _ROWS * _COLUMNS else 1)
        error = math.dist(mine, theirs) / (math.hypot(*mine) or math.sqrt(gain * self.size) or 1)
        return error if math.isfinite(error) else math.inf

    def differs_in_bits(self, other: Fingerprint) -> bool:
        return self.exact and other.exact and self.numbers[_SIZE:] != other.numbers[_SIZE:]


def fetch(fingerprints: Iterable[Fingerprint]) -> None:
    """Makes `fingerprints` ready, with one wait for the device."""
    waiting = {each: each.pending for each in fingerprints if each.pending is not None}
    if waiting:
        parts = list(waiting.values())
        joined = torch.cat([part.to(parts[0].device) for part in parts]).cpu()
        for each, numbers in zip(waiting, joined.split([len(part) for part in parts]), strict=True):
            each.take(numbers)
