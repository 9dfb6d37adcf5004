"""A few elements of a call's last activations, which its replay has to reproduce (rule 7).

A subnetwork that adds little to its stream could replay wrongly and still give the input back. Its activations show
that. Only activations and masks are sampled, since other tensors may be scratch space that was never written.
"""

from __future__ import annotations

import ctypes
import functools
import math
import struct
import sys
from array import array
from collections.abc import Callable, Sequence
from itertools import starmap
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..basics.layout import is_dense_form
from ..private import without_autocast, without_autograd
from . import fingerprint

_ELEMENTS = 32  # for each tensor
SMALLEST = 0.1  # Smaller elements are measured against this, for they may be nothing but rounding.
_form = attrgetter("__class__", "layout", "shape", "dtype")
_number, _device = attrgetter("number"), attrgetter("device")

# On the CPU, `struct` reads a few elements in a fraction of the time that PyTorch's operations take.
_MEMORY = memoryview((ctypes.c_char * sys.maxsize).from_address(0))
_CODES = {torch.float32: "f", torch.float64: "d", torch.bool: "?"}


class _Pattern(NamedTuple):
    """Which elements of a tensor's memory are taken."""

    number: int
    step: int
    stride: tuple[int, ...]
    unpack: Callable[[Any, int], Sequence[float]] | None


@functools.lru_cache(maxsize=4096)
def _pattern(form: tuple[Any, Any, torch.Size, torch.dtype], stride: tuple[int, ...]) -> _Pattern | None:
    kind, layout, shape, dtype = form
    is_real = dtype is torch.bool or (dtype.is_floating_point and dtype.itemsize > 1)
    if not (kind is Tensor and layout is torch.strided and is_real and shape.numel()):
        return None
    spacing = min((each for each, size in zip(stride, shape, strict=True) if size > 1), default=1)  # as in a column
    if not (spacing and is_dense_form(shape, tuple(each / spacing for each in stride))):
        return None
    number = min(shape.numel(), _ELEMENTS)
    step = spacing * ((shape.numel() // number - 1) | 1)  # odd, so that it meets many channels
    gap = f"{(step - 1) * dtype.itemsize}x"
    unpack = struct.Struct(gap.join(_CODES[dtype] * number)).unpack_from if dtype in _CODES else None
    return _Pattern(number, step, stride, unpack)


class Sample(fingerprint.Summary):
    """A few elements of each tensor at some positions in a list. An accelerator gathers them all in one operation."""

    __slots__ = ("early", "patterns", "positions")

    def __init__(self, tensors: Sequence[Tensor], positions: list[int], is_packed: bool = True, early: int = 0) -> None:
        """A sample that has to last until backward `is_packed`, which takes time and saves memory.

        The last `early` positions are from the start of a stretch.
        """
        patterns: list[_Pattern | None] = []
        numbers: list[float] = []
        on_device: list[tuple[Tensor, tuple[int], tuple[int]]] = []  # the arguments of `as_strided`
        for position in positions:
            tensor = tensors[position]
            try:
                pattern = _pattern(_form(tensor), tensor.stride())
            except (RuntimeError, AttributeError):  # It has no strides, or a replay has returned no tensor.
                pattern = None
            if pattern is None:
                pass
            elif not fingerprint.reads_are_free(tensor):
                on_device.append((tensor, (pattern.number,), (pattern.step,)))
            elif pattern.unpack and (address := tensor.data_ptr()):
                numbers += pattern.unpack(_MEMORY, address)
            else:
                numbers += tensor.detach().as_strided((pattern.number,), (pattern.step,)).tolist()
            patterns.append(pattern)
        self.positions, self.patterns, self.early, self.pending = positions, patterns, early, None
        self.numbers = array("f", numbers) if is_packed else numbers
        if on_device:
            with without_autograd(), without_autocast():
                views = list(starmap(Tensor.as_strided, on_device))
                if numbers or len({*map(_device, views)}) > 1:
                    views = self._leave_out_other_devices(views, [tensors[position] for position in positions])
                self.pending = (torch.cat(views),)

    def _leave_out_other_devices(self, views: list[Tensor], tensors: list[Tensor]) -> list[Tensor]:
        device = views[0].device
        self.patterns = [each if x.device == device else None for each, x in zip(self.patterns, tensors, strict=True)]
        return [view for view in views if view.device == device]

    def take(self, numbers: list[float]) -> None:
        self.numbers, self.pending = array("f", numbers), None

    def agrees_with(self, other: Any, limit: float) -> bool:
        """A quick test. It passes only if `error` would be within `limit` with all the distance in one tensor."""
        if not (self.pending is other.pending is None and self.patterns == other.patterns):
            return False
        fewest = min(map(_number, filter(None, self.patterns)), default=0)
        return math.dist(self.numbers, other.numbers) <= limit * SMALLEST * math.sqrt(fewest)

    def error(self, other: Sample, with_early: bool = True) -> float:
        """The relative error of the worst tensor, among those that have the same layout in both samples."""
        patterns = self.patterns if with_early else self.patterns[: len(self.patterns) - self.early]
        pairs = zip(self._parts(), other._parts(), patterns, other.patterns, strict=False)
        errors = [_error(mine, theirs) for mine, theirs, one, two in pairs if one and two and one[:3] == two[:3]]
        return max(errors, default=0)

    def _parts(self) -> list[Sequence[float]]:
        parts, start = [], 0
        for pattern in self.patterns:
            parts.append(self.numbers[start : (start := start + (pattern.number if pattern else 0))])
        return parts


def _error(expected: Sequence[float], actual: Sequence[float]) -> float:
    """The relative error without the worst eighth, since rounding can put a few elements across a kink."""
    length = max(math.hypot(*expected), SMALLEST * math.sqrt(len(expected)))
    if not math.isfinite(length):
        return 0
    if not math.isfinite(math.hypot(*actual)):
        return math.inf
    distances = sorted(map(abs, map(float.__sub__, expected, actual)))
    return math.hypot(*distances[: len(distances) - len(distances) // 8]) / length
