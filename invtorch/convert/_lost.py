"""The elements of a converted block's streams that are too large for exact sums, and so are stored."""

from __future__ import annotations

import collections
import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _engine
from .._grid import RANGE, Picked, count_of, pick

# Listed by the device's queue, since only work in the same queue is sure to be ordered after theirs.
# Each block empties the list of its queue, so none grows.
_unsettled: dict[Any, list[weakref.ref[Lost]]] = collections.defaultdict(list)


def _are_within_range(sums: Sequence[Tensor]) -> Tensor:
    """Where all of `sums` are within the grid's range. `hypot` bounds two at once; the margin covers its rounding."""
    return functools.reduce(torch.hypot, sums) < 0.99 * RANGE[sums[0].dtype]


class Lost:
    """The elements that one step has to store. It holds the whole streams until the device has said how many.

    `settle` reads that count. On the CPU it runs at once. On a device the next block calls it, the last block calls
    its own, and backward calls any that are left.
    """

    _picked: Picked | None = None

    def __init__(self, streams: Sequence[Tensor], sums: Sequence[Tensor]) -> None:
        """`streams` are a step's inputs, and `sums` all that it has added up from them.

        A sum within the grid's range is exact, however large its terms, so a subtraction gives either term back.
        """
        is_lost = _are_within_range([each.detach() for each in sums]).logical_not_()  # so NaN is lost too
        self._count = _engine.Reading(count_of(is_lost))
        self._held: tuple[Tensor, list[Tensor]] | None = is_lost, [each.detach() for each in streams]
        if self._count.is_free:
            self.settle()
        else:
            _unsettled[_engine.current_queue(is_lost)].append(weakref.ref(self))

    def settle(self) -> Picked | None:
        """Waits for the count, unless it has before, and returns the elements."""
        if (held := self._held) is not None:
            self._picked, self._held = pick(*held, self._count.value()), None
        return self._picked


def settle_earlier(like: Tensor) -> None:
    """Settles all that were made in the queue that operations on `like` go to now."""
    for link in _unsettled.pop(_engine.current_queue(like), ()):
        if (lost := link()) is not None:
            lost.settle()
