"""Finds out, in the first training step, whether a flow takes less memory converted."""

from __future__ import annotations

from typing import Any

from .._engine import Savings


class Ledger:
    """The layers of a flow share one. Stored models name this class, and a copy starts afresh."""

    # Without a `__dict__`, the engine does not take it for state to be replayed.
    __slots__ = ("calls", "first", "gain", "largest", "layers", "pays")

    def __init__(self, layers: int) -> None:
        self.layers = layers
        self.pays: bool | None = None  # None until it is known
        self._clear()

    def __reduce__(self) -> Any:
        return Ledger, (self.layers,)

    def _clear(self) -> None:
        self.first: Savings | None = None
        self.calls = self.gain = self.largest = 0

    def enter(self, savings: Savings, input_bytes: int) -> None:
        """Counts one call's savings. One that keeps its inputs pays for them, and for outputs of the same size."""
        self.calls += 1
        if savings.awaits_backward():
            self.first = self.first or savings
            self.gain += savings.freed() - 2 * input_bytes * savings.keeps_inputs()
            self.largest = max(self.largest, savings.while_running())

    def settle(self) -> None:
        """Decides whether the conversion `pays`, once the step is over. It says no only after a whole pass."""
        if self.first is None:
            if self.calls >= self.layers:  # A whole pass has needed no gradient.
                self._clear()
        elif not self.first.awaits_backward():
            if self.gain > self.largest or self.calls >= self.layers:
                self.pays = self.gain > self.largest
            self._clear()
