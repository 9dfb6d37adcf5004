"""The elements of a converted block's streams that are too large for exact sums, and so are stored."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import _engine
from .._grid import RANGE, Picked, count_of, pick


class Lost:
    """It holds the whole streams until it is settled, since only the device knows how many elements there are."""

    picked: Picked | None = None

    def __init__(self, streams: Sequence[Tensor], sums: Sequence[Tensor]) -> None:
        """`streams` are a step's inputs, and `sums` all that it has added up."""
        largest = functools.reduce(torch.hypot, map(Tensor.detach, sums))  # or a little more, in fewer operations
        is_lost = (largest < 0.99 * RANGE[largest.dtype]).logical_not_()  # NaN too. The margin is for `hypot`.
        self._count = _engine.Reading(count_of(is_lost))
        self._unsettled: tuple[Tensor, list[Tensor]] | None = is_lost, [each.detach() for each in streams]
        if self._count.is_free:
            self.settle()

    def settle(self) -> Picked | None:
        if (unsettled := self._unsettled) is not None:
            with self._count.in_its_queue():
                self.picked = pick(*unsettled, self._count.value())
            self._unsettled = None
        return self.picked
