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

    def add(self, sizes: Sizes) -> None:
        self.total += sum(size for storage, size in sizes.items() if not self.holders[storage])
        self.holders.update(sizes.keys())

    def remove(self, sizes: Sizes) -> None:
        self.holders.subtract(sizes.keys())
        self.total -= sum(size for storage, size in sizes.items() if not self.holders[storage])


class Budget:
    """Frames wait here, whole. The oldest is shed when they exceed `limit`; those left at the end never are."""

    def __init__(self, limit: float) -> None:
        self.limit = limit
        self.progress = 1.0  # the share of the chain that will have run after the current layer
        self._waiting: deque[tuple[Recording, Sizes, Sizes]] = deque()
        self._held = _Tally()
        self._saved: _Tally | None = _Tally()  # what plain autograd would hold, until a frame is shed

    def keep_waiting(self) -> None:
        """Leaves the frames that wait now as plain autograd, for good."""
        while self._waiting:
            recording, _, inputs = self._waiting.popleft()
            self._held.remove(inputs)
            recording.report("it fits the budget")

    def admit(self, recording: Recording) -> None:
        saved, inputs = recording.sizes()
        self._waiting.append((recording, saved, inputs))
        self._held.add(saved)
        self._held.add(inputs)
        if self._saved is not None:
            self._saved.add(saved)
            # A waiting frame also holds its inputs. If all will fit without them, it need not wait.
            if self._held.total > self.limit >= self._saved.total / self.progress:
                self.keep_waiting()
        while self._waiting and self._held.total > self.limit:
            oldest, saved, inputs = self._waiting.popleft()
            self._held.remove(saved)
            self._held.remove(inputs)
            self._saved = None
            oldest.shed()
