"""Measures what is gained by making a step of a call, for callers that could leave it plain instead."""

from __future__ import annotations

import sys
import weakref
from typing import Any

from ..basics.layout import is_plain
from ..scope import state


def note_plain_call(layer: Any, reason: str) -> None:
    """Tells `diagnose` of a call that the caller leaves plain."""
    if (observer := state.options.observer) is not None:
        observer.kept(layer, reason, [])


class Savings:
    """The bytes that one step frees. Make it at the end of the step's function, and read it once the run has ended."""

    def __init__(self) -> None:
        step = state.call
        self.step = weakref.ref(step)
        self.is_typical = state.options.invertible  # or it keeps inputs that another call would drop
        self.sizes: dict[weakref.ref[Any], int] = {}  # of the storages that the call has saved
        self.in_graph: set[weakref.ref[Any]] = set()  # those of them that plain autograd would still hold
        (only_listed,) = map(sys.getrefcount, [[]])
        for call in (step, *step.reuses):
            # Code that takes gradients itself frees parts of its graph. Then only the call's list holds their slots.
            is_held = [count > only_listed for count in map(sys.getrefcount, call.slots)]
            for slot, held in zip(call.slots, is_held, strict=True):
                if slot and is_plain(slot[0]):
                    link = weakref.ref(storage := slot[0].untyped_storage())
                    self.sizes[link] = storage.nbytes()
                    if held:
                        self.in_graph.add(link)

    def freed(self) -> int:
        """What plain autograd would hold until backward, and the step does not."""
        return sum(self.sizes[link] for link in self.in_graph if link() is None)

    def while_running(self) -> int:
        """What the step holds while it runs or is replayed."""
        return sum(size for link, size in self.sizes.items() if link() is None)

    def keeps_inputs(self) -> bool:
        return (step := self.step()) is not None and bool(step.held)

    def awaits_backward(self) -> bool:
        return (step := self.step()) is not None and not step.is_released
