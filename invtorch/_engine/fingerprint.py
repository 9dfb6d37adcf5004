"""A few numbers that tell how far a tensor is from one that is gone (rule 7).

They are a random linear projection, so the distance between two fingerprints estimates the distance between
the tensors, wherever in them the difference lies.
"""

from __future__ import annotations

import functools
import math
import operator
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


def _signs(rows: int, columns: int) -> Tensor:
    generator = torch.Generator().manual_seed(columns)
    matrix = torch.randn(rows, columns, generator=generator, dtype=torch.float32, device="cpu").sign()
    matrix[::2, -1:], matrix[1::2, -1:] = 1, -1  # what `_project` adds to the last row must not cancel it
    # A constant error is common, so give it its expected length exactly.
    return matrix + (max(columns, 1) ** -0.5 - matrix.mean(1, keepdim=True))


@functools.lru_cache(maxsize=64)
def _projections(size: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor | None, Tensor]:
    """The matrices that multiply `size` elements from the left, if they are many, and from the right."""
    if size <= _ROWS * _COLUMNS:
        return None, _signs(_SIZE, size).T.contiguous().to(device, dtype)
    left, right = _signs(_ROWS, size // _COLUMNS), _signs(_SIZE // 2, _COLUMNS).T.contiguous()
    return left.to(device, dtype), right.to(device, dtype)


def _project(dense: Tensor) -> Tensor:
    """It follows large operations, so the cost lies in how many kinds of operation it has to page in."""
    size = dense.numel()
    left, right = _projections(size, dense.dtype, dense.device)
    if left is None:
        return dense.as_strided((1, size), (size, 1)).mm(right)
    rows = dense.as_strided((size // _COLUMNS, _COLUMNS), (_COLUMNS, 1))
    end = dense.as_strided((_COLUMNS,), (1,), dense.storage_offset() + size - _COLUMNS)  # has what `rows` leaves out
    return end.addmm(left, rows).mm(right)


def _checksum(dense: Tensor) -> Tensor:
    """Wrapping sums of a hash of each element, as small integers. The hash of -0.0 is that of 0.0."""
    bits = dense.view(torch.int32 if dense.itemsize == 4 else torch.int64)
    hashes = (bits >> 8).mul_(bits)
    return hashes.view(-1, math.gcd(bits.numel(), _SIZE)).sum(0, dtype=bits.dtype).view(torch.int16)


class Fingerprint:
    """With `exact`, it also tells whether a single bit differs."""

    pending: Tensor | None = None  # the numbers, while they are on a device
    is_ready = False
    overflowed = False  # whether the tensor is known to have had an inf or a NaN
    checksum: list[float] | None = None

    def __init__(self, tensor: Tensor, exact: bool = False) -> None:
        dense = tensor if tensor.is_contiguous() else in_memory_order(tensor).contiguous()
        if dense.dtype not in (torch.float32, torch.float64):
            dense = (torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense).float()
        numbers = private.without_autocast(_project, dense)
        self.exact, self.size, self.count = exact, dense.numel(), numbers.numel()
        self.is_precise = tensor.itemsize > 2
        if exact:
            numbers = torch.cat([numbers.view(-1), _checksum(dense).to(numbers.dtype)])[None]
        if reads_are_free(numbers):
            self.take(functools.reduce(operator.iadd, numbers.tolist()))
        else:
            self.pending = numbers.view(-1)

    def take(self, numbers: list[float]) -> None:
        if self.exact:
            numbers, self.checksum = numbers[: self.count], numbers[self.count :]
        self.numbers, self.length = numbers, math.hypot(*numbers)
        self.pending, self.is_ready, self.overflowed = None, True, not math.isfinite(self.length)

    def error(self, other: Fingerprint) -> float:
        """The size of `other - self` relative to `self`, or per element if `self` was all zeros."""
        error = math.dist(self.numbers, other.numbers) / (self.length or math.sqrt(self.count * self.size) or 1)
        return error if math.isfinite(error) else math.inf

    def differs_in_bits(self, other: Fingerprint) -> bool:
        return self.exact and other.exact and self.checksum != other.checksum


def fetch(fingerprints: Iterable[Fingerprint]) -> None:
    """Makes `fingerprints` ready, with one wait for the device."""
    waiting = {each: each.pending for each in fingerprints if each.pending is not None}
    if waiting:
        parts = list(waiting.values())
        joined = torch.cat([part.to(parts[0].device) for part in parts]).cpu()
        for each, numbers in zip(waiting, joined.split([len(part) for part in parts]), strict=True):
            each.take(numbers.tolist())
