"""Orders the replays of one backward pass, and keeps one step's worth of them in memory (rule 4)."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from operator import attrgetter
from typing import Any, Protocol

from torch import Tensor

from . import private
from .verify import Judge


class Replayable(Protocol):
    """What a pass needs of a `Step`."""

    number: int  # later steps have higher numbers
    is_filled: bool

    def needs(self) -> Sequence[Replayable]: ...

    def rewind(self, current: Pass, fill: bool) -> None: ...

    def empty(self) -> None: ...

    def reads(self) -> list[Tensor]: ...


class Pass(Judge):
    """One backward pass, or one read of a freed tensor outside any."""

    filled: Replayable | None = None  # the step whose slots are full, while the graph is retained
    settings: Any = None  # a run's, if they have been found to be in force in this pass anyway

    def __init__(self, in_backward: bool) -> None:
        super().__init__()
        self.in_backward = in_backward
        self.is_last = in_backward and not private.graph_is_retained()  # no other pass can come the same way

    def finish(self) -> None:
        if self.filled is not None:
            self.filled.empty()
            self.filled = None
        if self.checks:
            self.judge(may_wait=True)
        self.warn()


_passes: dict[int, weakref.ref[Pass]] = {}  # those that are under way, by autograd's number for them


@private.never_compiled
def replay(step: Replayable, fill: bool, gradients: Any = None) -> None:
    """Rebuilds the inputs of `step` and, with `fill`, its slots. Later steps go first, if need be.

    It also serves as a hook on the graph, which is why it takes `gradients`.
    """
    if fill and step.is_filled:
        return
    number = private.backward_id()
    if (link := _passes.get(number)) is None or (current := link()) is None:
        current = Pass(in_backward=number >= 0)
        if current.in_backward:
            _passes[number] = weakref.ref(current, lambda _: _passes.pop(number, None))
            private.after_backward(current.finish)  # which also keeps it alive
    if current.filled is not None and fill:
        current.filled.empty()
    if step.needs():
        for later in later_steps(step):
            later.rewind(current, fill=False)
    step.rewind(current, fill)
    if not current.in_backward:
        current.finish()
    elif fill and not current.is_last:
        current.filled = step


def later_steps(step: Replayable) -> list[Replayable]:
    """The steps that have to be replayed before `step` can be, last first."""
    found: set[Replayable] = set()
    unvisited = [step]
    while unvisited:
        needed = set(unvisited.pop().needs()) - found
        found |= needed
        unvisited += needed
    return sorted(found, key=attrgetter("number"), reverse=True)
