"""What is left of a call after forward (rule 4)."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ..basics.trees import LONG, map_leaves
from ..checks.fingerprint import Fingerprint
from ..snapshots.snapshot import Snapshot
from .calls import Call
from .reuse_calls import ReuseCall
from .stream import Stream

NUMBERS = itertools.count()  # `forward.optimizers` takes some too, to find out whether a step has been made


@dataclass(eq=False, repr=False, slots=True)
class Step(Call):
    """One call of a function that has an inverse.

    A `Recording` fills it in. The graph holds it, through the hooks that unpack its slots.
    """

    bijection: Any = None
    run: Any = None  # its `Run`
    number: int = field(default_factory=NUMBERS.__next__)  # later steps have larger ones
    reuses: list[ReuseCall] = field(default_factory=list)
    after_call: Snapshot | None = None  # what the function stored for the inverse to read
    constants: Any = None  # the positional arguments that are no tensors, and the context; or None for neither
    layouts: Sequence[Any] = ()  # of each input (None if it is no tensor); empty if no replay needs them
    handed_on: dict[int, int] = field(default_factory=dict)  # the position of each input that is also an output
    expected: dict[int, Fingerprint] = field(default_factory=dict)  # of the inputs that are checked, by position
    inverts: bool = True  # whether backward runs the inverse, which it need not if the step holds every input
    is_filled: bool = True  # whether backward can use its slots without a replay
    is_released: bool = False  # Once `release` has run, it cannot be replayed.

    # Inside a run, a step finds its outputs in the next step, which has rebuilt them as its inputs.
    later: Step | None = None
    inputs: Sequence[Any] | None = None
    is_rounded: bool = False  # whether those differ from forward's by rounding

    # Under a tolerance, a step can recompute its inputs from those of the step that made them.
    earlier: weakref.ref[Step] | None = None
    positions: dict[int, int] | None = None  # at the edge of a run: which of that step's outputs each input is
    outcomes: Any = None  # of the inverse's `reuse` calls, if the step has a `ReuseLog`

    # The first step of a run has a stream for each input, by position.
    held: dict[int, Stream] = field(default_factory=dict)
    dropped: dict[int, weakref.ref[Stream]] = field(default_factory=dict)  # weakly, since these hold the step

    # The last step has a stream for each output.
    result: Any = None  # what the function returned; once the run has ended, with streams in place of the tensors
    products: Sequence[Stream] = ()  # the outputs that the run made itself; a replay drops them afterwards
    sources: Sequence[Stream] = ()  # all the streams that a replay reads, at either end

    def needs(self) -> list[Step]:
        """The later steps that have dropped something that this one reads."""
        found = [self.later] if self.later is not None and self.later.inputs is None else []
        for stream in self.sources:
            if stream.value is None and not stream.is_here():
                found.append(stream.rebuilder)
        return found

    def reads(self) -> list[Tensor]:
        """The weights and other lasting tensors that a replay is known to use."""
        return [tensor for call in (self, *self.reuses) if call.snapshot for tensor in call.snapshot.tensors()]

    def has_reuses(self) -> bool:
        log = None if self.bijection is None else self.bijection.log
        return bool(self.reuses if log is None else log.calls)

    def draws_outside_reuse(self) -> bool:
        """Whether it drew random numbers, and none of them in a `reuse` call."""
        return bool(self.random_before) and not any(call.random_before for call in self.reuses)

    def reads_rounded_values(self) -> bool:
        return (self.later is not None and self.later.is_rounded) or any(each.is_rounded for each in self.sources)

    def fresh_constants(self) -> Any:
        """A copy of `constants` for one replay, with lists and dicts of its own that it may change."""
        return map_leaves(lambda each: each, self.constants, limit=LONG)

    def empty(self) -> None:
        """Drops the saved tensors."""
        self.is_filled = self.is_released  # A released step has let go of its slots, which stay full.
        self.outcomes = None
        for call in self.reuses:
            call.is_filled, call.outcome = False, None
            for slot in call.slots:
                slot.clear()
        for slot in self.slots:
            slot.clear()
        for slot, _, _ in self.views:
            slot.clear()

    def forget_inputs(self) -> None:
        """Drops the inputs again, if it can rebuild them."""
        if self.inverts:
            self.inputs = None
            for link in self.dropped.values():
                if (stream := link()) is not None:
                    stream.forget()

    def release(self) -> None:
        """Lets go of all that a replay needs, once no other can follow. The inputs and the full slots stay."""
        for link in self.dropped.values():
            if (stream := link()) is not None:
                stream.rebuilder = None
        if self.later is not None and self.later.is_released:
            self.later.inputs = None
        for call in self.reuses:  # The graph holds these as well, through the hooks that pack their slots.
            call.slots, call.snapshot, call.outcome = [], None, None
            call.random_before = call.memories = call.expected = call.layouts = ()
            call.sample = None
        self.bijection = self.snapshot = self.after_call = self.constants = self.later = self.result = None
        self.layer = None  # or a layer that holds a tensor of the graph would never be collected
        self.slots, self.reuses = [], []
        self.random_before = self.memories = self.views = self.sources = self.products = self.layouts = ()
        self.held, self.dropped = {}, {}
        self.inverts, self.is_filled, self.is_released = False, True, True
