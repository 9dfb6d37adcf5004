"""Several turns of a loop as one step, so that they share its snapshot, its fingerprints and its check.

The inverse of a stretch goes through the turns backwards, with the modules and generators as they were before the
first. So in a loop with an inverse, turns can share a step only while they are *steady*: they change no state and draw
no random numbers.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import private
from ..basics import reasons
from ..basics.attributes import with_attributes
from ..basics.layout import Layout, is_plain
from ..basics.trees import map_leaves, tensors_in
from ..checks.fingerprint import Fingerprint, fetch
from ..scope import is_inside_step
from ..snapshots.places import ABSENT
from .calls import append_saved, look_up_saved
from .pairing import Pairing
from .reuse_calls import call_plainly, key_of, with_leaves
from .step import Step

LONGEST = 20  # The most turns in a stretch. More would be faster, but drift within a stretch cannot be mended.
# The bytes that the turns of a stretch may save for backward. On an accelerator, each step costs a wait.
_ROOM, _ROOM_ON_ACCELERATOR = 8 * 2**20, 256 * 2**20


class Pace:
    """Watches the steps of one loop in forward, and says how many turns the next may have."""

    def __init__(self) -> None:
        self.turns = 1
        self.fitting = 0  # how many turns' activations fit the room, once that is known
        self.has_faltered = False  # the loop was steady, and then was not
        self.snapshot: Any = None  # that of a steady step, which holds for the stretches after it
        self.generators: Any = ()
        self.kinds: list[_Kind] = []  # of the `reuse` calls so far, which the logs share
        self.states: list[dict[int, Fingerprint]] = []  # of the steps' inputs, until `scales` has counted them
        self.scales: dict[int, float] = {}
        self.has_attributes = False  # whether an argument of `reuse` may have Python attributes to copy

    def group(self) -> int:
        """The number of turns to plan at once, which is a whole number of stretches."""
        return LONGEST - LONGEST % self.turns

    def observe(self, step: Step, inputs: Sequence[Tensor]) -> None:
        calls = step, *step.reuses
        self.states.append(step.expected)  # which is about to be filled
        if not self.fitting:
            tensors = [*inputs, *(slot[0] for call in calls for slot in call.slots if slot)]
            size = sum(each.numel() * each.itemsize for each in tensors)
            room = _ROOM if step.run.is_on_cpu else _ROOM_ON_ACCELERATOR
            self.fitting = min(max(room // max(size, 1), 1), LONGEST)
        # Nothing tracks an attribute that the step has added, until the next turn's snapshot finds it.
        is_untracked = any(new.read() is not ABSENT for call in calls if call.snapshot for new in call.snapshot.absent)
        if is_untracked or any(
            call.random_before or call.memories or call.rebinds or (call.snapshot and call.snapshot.has_changed())
            for call in calls
        ):
            if is_untracked or step.bijection.log is not None:
                step.not_replayable_because = reasons.UNSTEADY
            self.has_faltered, self.turns = self.has_faltered or step.bijection.log is not None, 1
        elif step.bijection.log is None and not self.has_faltered:
            self.snapshot, self.generators = step.snapshot, step.generators
            self.snapshot.is_shared, self.turns = True, self.fitting

    def scale_of(self, step: Step, position: int) -> float:
        """The largest size of one of the step's inputs: at the start of any step, or at the end of this one's run."""
        fetch(each for state in self.states for each in state.values())
        while self.states:
            for at, each in self.states.pop().items():
                self.scales[at] = max(self.scales.get(at, 0), _size(each))
        # Unlike the inputs, `ends` leaves out the parts that are no tensors.
        end = step.run.ends[sum(map(bool, step.layouts[:position]))] if step.run.ends else None
        return max(self.scales.get(position, 0), _size(end))

    def add_kind(self, wanted: tuple[Any, list[Any], bool], tensors: Sequence[Tensor]) -> _Kind:
        kind = _Kind(*wanted, list(map(Layout, tensors)))
        for layout in kind.layouts:  # They will serve other tensors too, each of which has its own attributes.
            layout.attributes = {}
        self.has_attributes |= any(map(vars, tensors)) or not all(map(is_plain, tensors))
        self.kinds = [kind, *self.kinds[: 4 * LONGEST]]
        return kind


class _Kind(NamedTuple):
    key: Any
    forms: list[Any]  # of the tensors among the arguments
    has_grad: bool
    layouts: list[Layout]


class ReuseLog:
    """Serves the `reuse` calls of a stretch. Since those are steady, it needs to note only the kind of each.

    What they save lies in the step's own slots. The inverse's calls, which come last first, keep what they save and
    return, and the function's second run takes that in place of making them again.

    *Twins* are calls in one turn that have the same key. The inverse may make those in any order, and if it only sums
    their results, no check would notice that they were mixed up. So the second run compares their arguments.
    """

    __slots__ = ("calls", "has_twins", "keys_of_turn", "pace")

    def __init__(self, pace: Pace) -> None:
        self.pace = pace
        self.calls: list[_Kind] = []
        self.keys_of_turn: list[Any] = []  # the loop clears it after each turn
        self.has_twins = False

    def note(self, step: Step, fn: Any, args: Any, kwargs: Any) -> Any:
        """Serves a `reuse` call in forward, and notes its kind."""
        if is_inside_step():
            key, tensors = key_of(fn, args, kwargs, {})
            wanted = key, list(map(_form, tensors)), torch.is_grad_enabled()
            for kind in self.pace.kinds:
                if kind[:3] == wanted:
                    break
            else:
                kind = self.pace.add_kind(wanted, tensors)
            if key in self.keys_of_turn:
                self.has_twins = True
            self.keys_of_turn.append(key)
            self.calls.append(kind)
        return call_plainly(step, fn, args, kwargs)

    def collect(self, step: Step, fn: Any, args: Any, kwargs: Any) -> Any:
        """Serves a `reuse` call of the inverse, and keeps what it saves and returns."""
        key, tensors = key_of(fn, args, kwargs, {})
        for position in reversed(range(len(self.calls))):
            if position not in step.outcomes and (kind := self.calls[position]).key == key:
                break
        else:
            return call_plainly(step, fn, args, kwargs)
        given = (args, kwargs) if self.has_twins else None
        args, kwargs = with_leaves(args, kwargs, tensors, kind.layouts)
        if self.pace.has_attributes:
            for leaf, tensor in zip(key_of(fn, args, kwargs, {})[1], tensors, strict=True):
                with_attributes(leaf, tensor)
        saved: list[Tensor] = []
        pack = functools.partial(append_saved, saved) if step.takes_gradients else saved.append
        had_grad, saver = torch.is_grad_enabled(), step.saver
        try:
            step.saver = saved  # by which an invertible layer in `fn` knows that it is inside a step
            private.push_saving_hooks(pack, functools.partial(look_up_saved, saved, step.layer))
            private.set_grad_enabled(kind.has_grad)
            result = call_plainly(step, fn, args, kwargs)
            parts = [result, *saved] if type(result) is Tensor else tensors_in(result) + saved
            step.outcomes[position] = result, saved.copy(), parts, private.versions(parts), given
        finally:
            step.saver = saver
            private.pop_saving_hooks()
            private.set_grad_enabled(had_grad)
            # The graph holds this list, so no tensor in it may hold the graph.
            saved[:] = map(Tensor.detach, saved) if step.takes_gradients else ()
        return result.detach() if type(result) is Tensor else map_leaves(Tensor.detach, result)

    def recall(self, step: Step, positions: Any, pairing: Pairing, fn: Any, args: Any, kwargs: Any) -> Any:
        """Serves a `reuse` call of the function's second run from what `collect` kept. `positions` counts the calls."""
        if step.outcomes and is_inside_step() and (outcome := step.outcomes.pop(next(positions), None)):
            result, saved, parts, versions, given = outcome
            is_intact = private.versions(parts) == versions  # The inverse may have changed them.
            if is_intact and (given is None or pairing.may_be_same((args, kwargs), given)):
                step.saver += saved
                return result
        return call_plainly(step, fn, args, kwargs)


def _size(fingerprint: Fingerprint | None) -> float:
    return 0 if fingerprint is None or fingerprint.overflowed else fingerprint.magnitude()


def _form(tensor: Tensor) -> Any:
    try:
        return tensor.requires_grad, tensor.dtype, tensor.is_contiguous() or tensor.stride()
    except RuntimeError:  # a sparse or a nested tensor, which has no strides
        return tensor.requires_grad, tensor.dtype, tensor.layout
