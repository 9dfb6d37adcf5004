"""Orders the replays of one backward pass, and keeps one frame's worth of them in memory (rule 4)."""

from __future__ import annotations

import weakref
from operator import attrgetter
from typing import TYPE_CHECKING, ClassVar

from . import private
from .verify import Check, Judge

if TYPE_CHECKING:
    from .frame import Frame


class Pass(Judge):
    """One backward pass, or one read of a freed tensor outside any."""

    _running: ClassVar[weakref.WeakValueDictionary[int, Pass]] = weakref.WeakValueDictionary()

    def __init__(self, in_backward: bool) -> None:
        self.in_backward = in_backward
        self.is_last = in_backward and not private.graph_is_retained()
        self.latest: Frame | None = None
        self.checks: list[Check] = []

    @staticmethod
    def current() -> Pass:
        number = private.backward_id()
        if number < 0:
            return Pass(in_backward=False)
        current = Pass._running.get(number)
        if current is None:
            current = Pass._running[number] = Pass(in_backward=True)
            private.after_backward(current._finish)  # which also keeps it alive
        return current

    def __enter__(self) -> Pass:
        return self

    def __exit__(self, *exception: object) -> None:
        if not self.in_backward:
            self._finish()

    def replay(self, frame: Frame, fill: bool) -> None:
        """Rebuilds the inputs of `frame` and, with `fill`, its slots. Later frames go first, if need be."""
        self._forget()
        if found := frame.needs():
            self._rebuild(found)
        self.latest = frame
        frame.replay(self, fill)

    def _rebuild(self, found: set[Frame]) -> None:
        unvisited = list(found)
        while unvisited:
            needed = unvisited.pop().needs() - found
            found |= needed
            unvisited += needed
        for later in sorted(found, key=attrgetter("number"), reverse=True):
            self.latest = later
            later.replay(self, fill=False)
            self._forget()

    def verify(self, now: bool) -> None:
        """Judges the checks so far, unless that would wait for a device and can be put off."""
        if now or all(check.actual.is_ready for check in self.checks):
            checks, self.checks = self.checks, []
            self.judge(checks)

    def _forget(self) -> None:
        if self.latest is not None:
            self.latest.forget()
            self.latest = None

    def _finish(self) -> None:
        self._forget()
        self.verify(now=True)
