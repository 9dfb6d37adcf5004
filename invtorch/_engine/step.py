"""What is left of a call after forward (rule 4)."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

from torch import Tensor

from .calls import Call
from .fingerprint import Fingerprint
from .reuse import ReuseCall
from .run import Bijection, Run
from .snapshot import Snapshot
from .stream import Stream
from .trees import LONG, map_leaves

_numbers = itertools.count()
_NONE: Mapping[int, Any] = MappingProxyType({})


class Step(Call):
    """A `Recording` fills it in. The graph holds it, through the hooks that unpack its slots."""

    after_call: Snapshot | None = None  # what the function stored for the inverse to read
    constants: Any = None  # the positional arguments that are no tensors, and the context; or None for neither
    layouts: Sequence[Any] = ()  # of the inputs, if the step needs them just as they were
    handed_on: Mapping[int, int] = _NONE  # for each input that it returns, the position among the outputs
    expected: Mapping[int, Fingerprint] = _NONE  # of the inputs that are checked, by position
    inverts = True  # False if it has all its inputs
    is_filled = True  # whether its slots have their tensors
    is_released = False

    # Inside a run, a step finds its outputs in the next step, which has rebuilt them as its inputs.
    later: Step | None = None
    inputs: Sequence[Any] | None = None
    is_rounded = False  # whether those differ from forward's by rounding

    # Under a tolerance, a step can recompute its inputs from those of the step that made them.
    earlier: weakref.ref[Step] | None = None
    positions: Mapping[int, int] | None = None  # at the edge of a run: which of that step's outputs each input is
    outcomes: Any = None  # of the inverse's `reuse` calls, if the step has a `ReuseLog`

    # The first step of a run has a stream for each input, by position.
    held: Mapping[int, Stream] = _NONE
    dropped: Mapping[int, weakref.ref[Stream]] = _NONE  # These hold the step, so it holds them weakly.

    # The last step has a stream for each output.
    result: Any = None  # what the function returned, with the streams in place of the tensors
    products: Sequence[Stream] = ()  # those that the run made, which no earlier run needs
    sources: Sequence[Stream] = ()  # all the streams that a replay reads, at either end

    def __init__(self, bijection: Bijection, run: Run) -> None:
        self.bijection: Any = bijection
        self.layer, self.run, self.number = bijection.layer, run, next(_numbers)
        self.slots = []
        self.reuses: list[ReuseCall] = []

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

    def reads_rounded_values(self) -> bool:
        return (self.later is not None and self.later.is_rounded) or any(each.is_rounded for each in self.sources)

    def fresh_constants(self) -> Any:
        """Each replay gets lists and dicts of its own, which it may change."""
        return map_leaves(lambda each: each, self.constants, limit=LONG)

    def empty(self) -> None:
        """Drops the saved tensors."""
        self.is_filled, self.outcomes = self.is_released, None
        for call in self.reuses:
            call.is_filled, call.outcome = False, None
            for slot in call.slots:
                slot.clear()
        for slot in self.slots:
            slot.clear()
        for slot, _, _ in self.views:
            slot.clear()

    def release(self) -> None:
        """No replay can be needed again. The inputs stay as they are, and the graph frees each slot after its use."""
        for link in self.dropped.values():
            if (stream := link()) is not None:
                stream.rebuilder = None
        if self.later is not None and self.later.is_released:
            self.later.inputs = None
        for call in self.reuses:  # The graph holds these as well, through the hooks that pack their slots.
            call.slots, call.snapshot, call.outcome = [], None, None
            call.random = call.memories = call.samples = call.expected = ()
        self.bijection = self.snapshot = self.after_call = self.constants = self.later = self.result = None
        self.slots, self.reuses = [], []
        self.random = self.memories = self.views = self.sources = self.products = ()
        self.held = self.dropped = _NONE
        self.inverts, self.is_filled, self.is_released = False, True, True
