"""Leaves the latest frames as plain autograd, as far as a number of bytes allows (rule 2)."""

from __future__ import annotations

from collections import Counter, deque
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .recording import Recording

Sizes = dict[int | None, int]  # bytes, by storage


class _Tally:
    """The total size of storages, each counted once however many frames hold it."""

    def __init__(self) -> None:
        self.holders: Counter[int | None] = Counter()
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
    """Frames wait here, whole. The oldest are shed when they exceed `limit`; those left at the end never are.

    A waiting frame also holds what it would need for shedding, which plain autograd may not hold. So once the
    rest of the chain looks sure to fit without that, the frames stop waiting.
    """

    def __init__(self, limit: float) -> None:
        self.limit = limit
        self.progress = 1.0  # the share of the chain that will have run after the current layer
        self._waiting: deque[tuple[Recording, Sizes, Sizes]] = deque()
        self._held, self._saved = _Tally(), _Tally()  # everything, and the saved tensors among it
        self._seen = 0  # bytes that were saved, shed or not
        self._follows_shed = False  # of the oldest waiting frame

    def admit(self, recording: Recording) -> None:
        saved, extra = recording.sizes()
        self._waiting.append((recording, saved, extra))
        self._seen += (latest := self._saved.add(saved))
        self._held.add(saved)
        self._held.add(extra)
        to_come = self._seen * (1 / self.progress - 1)
        while self._waiting and self._held.total > self.limit:
            oldest, saved, extra = self._waiting[0]
            # A shed frame needs the next one's inputs, and the current layer may have another frame.
            boundary, margin = (extra, latest) if self._follows_shed else ({}, 0)
            if self._saved.total + self._saved.missing(boundary) + to_come + margin <= self.limit:
                self._saved.add(boundary)
                self._held.add(boundary)
                self.keep_waiting()
            else:
                self._waiting.popleft()
                self._saved.remove(saved)
                self._held.remove(saved)
                self._held.remove(extra)
                self._follows_shed = True
                oldest.shed()

    def keep_waiting(self) -> None:
        """Leaves the frames that wait now as plain autograd, for good."""
        while self._waiting:
            recording, _, extra = self._waiting.popleft()
            self._held.remove(extra)
            recording.report("it fits the budget")
        self._follows_shed = False
