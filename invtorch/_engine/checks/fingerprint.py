"""A few numbers that tell how far a tensor is from one that is gone (rule 7)."""

from __future__ import annotations

import collections
import functools
import itertools
import math
from array import array
from collections.abc import Iterable, Sequence
from operator import attrgetter, mod
from typing import Any

import torch
from torch import Tensor

from .. import private
from ..basics.layout import in_memory_order

_SIZE = 32
_ROWS, _COLUMNS = 4, 251  # A large tensor is first folded to this shape. A prime width spreads each channel out.
_SUMS = 61  # the width that a tensor is folded to for a checksum, also a prime
_HUGE, _MORE_COLUMNS = 2**22, 16381  # A narrow fold of so many elements would leave most of a GPU idle.

reads_are_free = attrgetter("is_cpu")  # whether Python can read a tensor without waiting for a device


class Summary:
    """Numbers that stand for a tensor. On an accelerator they stay `pending` there, until `fetch` reads them."""

    __slots__ = ("numbers", "pending")

    numbers: Sequence[float]
    pending: tuple[Tensor, ...] | None  # the numbers, in parts that may differ in dtype

    def take(self, numbers: list[float]) -> None:
        """Gets the numbers that were pending."""
        raise NotImplementedError

    def agrees_with(self, other: Any, limit: float) -> bool:
        """A quick test that nearly every replay passes. What fails it, or is still pending, goes to `verify`."""
        raise NotImplementedError


def fetch(summaries: Iterable[Summary]) -> None:
    """Reads all that are pending, with one wait for the device."""
    waiting = {each: each.pending for each in summaries if each.pending is not None}
    if not waiting:
        return
    # Parts of one kind are joined first. Given several dtypes, `cat` on CUDA would launch a copy for every part.
    kinds: dict[tuple[torch.dtype, torch.device], list[Tensor]] = collections.defaultdict(list)
    for part in itertools.chain(*waiting.values()):
        kinds[part.dtype, part.device].append(part)
    _, device = next(iter(kinds))
    places, start = {}, 0
    for part in itertools.chain(*kinds.values()):  # before the wait, while the device still has work
        places[id(part)] = slice(start, start := start + part.numel())
    with private.without_autocast():
        joined = [torch.cat(parts).to(device) for parts in kinds.values()]
        numbers = (torch.cat(joined) if len(joined) > 1 else joined[0]).cpu().tolist()
    for each, pending in waiting.items():
        found = []
        for part in pending:
            found += numbers[places[id(part)]]
        each.take(found)


class Fingerprint(Summary):
    """A fixed random projection of a whole tensor.

    The distance between two fingerprints estimates the distance between the tensors, wherever in them the
    difference lies. With `exact`, a checksum also tells whether a single bit differs.
    """

    __slots__ = ("checksum", "count", "is_exact", "length", "size")

    def __init__(self, tensor: Tensor, exact: bool = False) -> None:
        dense = tensor if tensor.is_contiguous() else in_memory_order(tensor).contiguous()
        if dense.dtype is not torch.float32 and dense.dtype is not torch.float64:
            dense = (torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense).float()
        if private.is_any_autocast_enabled() or dense.is_mps:
            with private.without_autocast():
                numbers = _project(dense)
        else:
            numbers = _project(dense)
        self.is_exact, self.size, self.count = exact, dense.numel(), numbers.numel()
        if reads_are_free(numbers):
            self.take(numbers.tolist() + _checksum(dense).tolist() if exact else numbers.tolist())
        else:
            self.pending = (numbers, _checksum(dense)) if exact else (numbers,)

    def take(self, numbers: list[float]) -> None:
        if self.is_exact:
            numbers, self.checksum = numbers[: self.count], array("f", numbers[self.count :])
        self.numbers, self.length, self.pending = array("d", numbers), math.hypot(*numbers), None

    @property
    def overflowed(self) -> bool:
        """Whether the tensor is known to have had an inf or a NaN."""
        return self.pending is None and not math.isfinite(self.length)

    def magnitude(self) -> float:
        """The root mean square of the tensor's elements."""
        return self.length / (math.sqrt(self.count * self.size) or 1)

    def error(self, other: Fingerprint, scale: float = 0) -> float:
        """The size of `other - self`, relative to `self` or to elements of size `scale`, whichever is larger."""
        distance = math.dist(self.numbers, other.numbers) / (math.sqrt(self.count * self.size) or 1)
        error = distance / (max(self.magnitude(), scale) or 1)
        return error if math.isfinite(error) else math.inf

    def agrees_with(self, other: Any, limit: float) -> bool:
        is_close = other.pending is None and math.dist(self.numbers, other.numbers) <= limit * self.length
        return is_close and not (other.is_exact and self.differs_in_bits(other))

    def differs_in_bits(self, other: Fingerprint) -> bool:
        if not (self.is_exact and other.is_exact) or self.checksum == other.checksum:
            return False
        return _without_top_bits(self.checksum, self.size) != _without_top_bits(other.checksum, other.size)


@functools.cache
def _signs(rows: int, columns: int, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(columns)
    matrix = torch.randn(rows, columns, generator=generator, dtype=torch.float32, device="cpu").sign()
    # `_project` adds the tensor's end to every row, which would cancel a last column that was all -1.
    matrix[::2, -1:], matrix[1::2, -1:] = 1, -1
    return matrix.to(device, torch.int8)


def _random_matrix(rows: int, columns: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A fixed matrix of random signs, with each row shifted a little.

    A wide one is cut from that of the next power of two, so that batches of varying size need few copies to a device.
    """
    width = columns if columns <= _COLUMNS else 2 ** columns.bit_length()
    matrix = _signs(rows, width, device)[:, width - columns :].to(dtype)
    # A constant error is common, so each row is shifted to give it exactly its expected length.
    return matrix + (max(columns, 1) ** -0.5 - matrix.mean(1, keepdim=True))


@functools.lru_cache(maxsize=64)
def _projections(size: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor | None]:
    """The matrices that multiply `size` elements from the left and, if they are many, from the right."""
    if size <= _ROWS * _COLUMNS:
        return _random_matrix(_SIZE, size, dtype, device), None
    columns = _COLUMNS if size < _HUGE or device.type == "cpu" else _MORE_COLUMNS
    return _random_matrix(_ROWS, size // columns, dtype, device), _right_projection(columns, dtype, device)


@functools.cache
def _right_projection(columns: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return _random_matrix(_SIZE // 2, columns, dtype, device).T.contiguous()


def _project(dense: Tensor) -> Tensor:
    size = dense.numel()
    left, right = _projections(size, dense.dtype, dense.device)
    if right is None:
        return left.mv(dense.ravel())
    columns = right.size(0)
    rows = dense.as_strided((size // columns, columns), (columns, 1))
    end = dense.as_strided((columns,), (1,), dense.storage_offset() + size - columns)  # has what `rows` leaves out
    return end.addmm(left, rows).mm(right).ravel()


def _checksum_shape(size: int) -> tuple[int, int]:
    """The number and the length of rows that begin `_SUMS` elements apart. They overlap, so as to leave nothing out."""
    return (size // _SUMS, _SUMS + size % _SUMS) if size >= _SUMS else (1, size)


def _checksum(dense: Tensor) -> Tensor:
    """Wrapping sums of the elements' bits, cut into integers that are small enough to pass as floats.

    Two errors can cancel only if they are equal and opposite, and lie a multiple of `_SUMS` apart.
    """
    bits = dense.view(torch.int32 if dense.itemsize == 4 else torch.int64)
    return bits.as_strided(_checksum_shape(bits.numel()), (_SUMS, 1)).sum(0, dtype=bits.dtype).view(torch.int16)


def _without_top_bits(checksum: Sequence[float], size: int) -> list[float]:
    """Subtraction may give 0.0 for -0.0. That changes only the top bit of a sum, so that bit is left out."""
    parts = len(checksum) // (_checksum_shape(size)[1] or 1)
    return list(map(mod, checksum, itertools.cycle([2**16] * (parts - 1) + [2**15])))
