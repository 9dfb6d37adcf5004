"""Leaves the latest steps as plain autograd, as far as a number of bytes allows (rule 2)."""

from __future__ import annotations

from collections import Counter, deque

from ..basics import reasons
from .edge import OpenRun
from .recording import Sizes


class _Tally:
    """The total size of storages, each counted once however many steps hold it."""

    def __init__(self) -> None:
        self.holders: Counter[int] = Counter()
        self.total = 0

    def missing(self, sizes: Sizes) -> int:
        return sum(size for storage, size in sizes.items() if not self.holders[storage])

    def add(self, sizes: Sizes) -> int:
        growth = self.missing(sizes)
        self.total += growth
        self.holders.update(sizes.keys())
        return growth

    def remove(self, sizes: Sizes) -> None:
        self.holders.subtract(sizes.keys())
        self.total -= self.missing(sizes)


class Budget:
    """Runs of one step wait here with all their tensors. The oldest are dropped when the total exceeds `limit`.

    While a step waits it also holds its arguments, in case it is dropped, and plain autograd may not hold those.
    So once the rest of the chain looks sure to fit, the waiting steps are settled as plain autograd.
    """

    def __init__(self, limit: float) -> None:
        self.limit = limit
        self.progress = 1.0  # the share of the chain that will have run after the current layer
        self._waiting: deque[tuple[OpenRun, Sizes, Sizes]] = deque()  # with saved tensors and arguments
        self._held, self._saved = _Tally(), _Tally()  # everything, and the saved tensors among it
        self._saved_so_far = 0  # in bytes, whether they have been dropped since or not
        self._has_just_dropped = False  # whether the step before the oldest waiting one was dropped

    def admit(self, run: OpenRun) -> None:
        saved, arguments = run.last.sizes(run.kept_tensors())
        self._waiting.append((run, saved, arguments))
        self._saved_so_far += (latest := self._saved.add(saved))
        self._held.add(saved)
        self._held.add(arguments)
        to_come = self._saved_so_far * (1 / self.progress - 1)
        while self._waiting and self._held.total > self.limit:
            oldest, saved, arguments = self._waiting[0]
            # A dropped step is rebuilt from the next one's arguments, so those have to stay. The estimate also
            # leaves room for one more step like the latest, since a layer may have two.
            boundary, margin = (arguments, latest) if self._has_just_dropped else ({}, 0)
            if self._saved.total + self._saved.missing(boundary) + to_come + margin <= self.limit:
                self._saved.add(boundary)
                self._held.add(boundary)
                self.settle()
            else:
                self._waiting.popleft()
                self._saved.remove(saved)
                self._held.remove(saved)
                self._held.remove(arguments)
                self._has_just_dropped = True
                oldest.last.drop()
                oldest.drop_inputs()

    def settle(self) -> None:
        """Leaves the steps that wait now as plain autograd, for good."""
        while self._waiting:
            run, _, arguments = self._waiting.popleft()
            self._held.remove(arguments)
            run.last.leave_as_plain(reasons.FITS_BUDGET)
        self._has_just_dropped = False
