"""Several turns of a loop as one step, so that they share its snapshot, its fingerprints and its check.

The inverse of a stretch goes through the turns backwards, with the modules and generators as they were before the
first. So turns can share a step only while they are *steady*: they change no state and draw no random numbers.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import private, reasons
from .calls import append_saved, look_up_saved
from .layout import Layout
from .reuse import call_plainly, key_of, with_leaves
from .scope import is_inside_step
from .step import Step
from .trees import map_leaves

LONGEST = 16  # turns. Drift within a stretch cannot be mended, so a longer one would be of no use in a damped loop.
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

    def group(self) -> int:
        """For how many turns to plan at once: a whole number of stretches."""
        return LONGEST - LONGEST % self.turns

    def observe(self, step: Step, inputs: Sequence[Tensor]) -> None:
        calls = step, *step.reuses
        if not self.fitting:
            tensors = [*inputs, *(slot[0] for call in calls for slot in call.slots if slot)]
            size = sum(each.numel() * each.itemsize for each in tensors)
            room = _ROOM if step.run.is_on_cpu else _ROOM_ON_ACCELERATOR
            self.fitting = min(max(room // max(size, 1), 1), LONGEST)
        if any(call.random or call.memories or (call.snapshot and call.snapshot.has_changed()) for call in calls):
            if step.bijection.log is not None:
                step.not_replayable_because = reasons.UNSTEADY
            self.has_faltered, self.turns = self.has_faltered or step.bijection.log is not None, 1
        elif step.bijection.log is None and not self.has_faltered:
            self.snapshot, self.generators = step.snapshot, step.generators
            self.snapshot.is_shared, self.turns = True, self.fitting


class _Kind(NamedTuple):
    key: Any
    forms: list[Any]  # of the tensors among the arguments
    has_grad: bool
    layouts: list[Layout]


class _Outcome(NamedTuple):
    result: Any
    saved: list[Tensor]
    versions: list[int]  # of the tensors in `result`


class ReuseLog:
    """Serves the `reuse` calls of a stretch. Since those are steady, it needs to note only the kind of each.

    What they save lies in the step's own slots. The inverse's calls, which come last first, keep what they save and
    return, and the function's second run takes that in place of making them again.
    """

    __slots__ = ("calls", "pace")

    def __init__(self, pace: Pace) -> None:
        self.pace = pace
        self.calls: list[_Kind] = []

    def note(self, step: Step, fn: Any, args: Any, kwargs: Any) -> Any:
        """In forward."""
        if is_inside_step():
            key, tensors = key_of(fn, args, kwargs, {})
            wanted = key, list(map(_form, tensors)), torch.is_grad_enabled()
            kinds = self.pace.kinds
            if (kind := next((each for each in kinds if each[:3] == wanted), None)) is None:
                kinds[:] = (kind := _Kind(*wanted, list(map(Layout, tensors)))), *kinds[: 4 * LONGEST]
            self.calls.append(kind)
        return call_plainly(step, fn, args, kwargs)

    def collect(self, step: Step, fn: Any, args: Any, kwargs: Any) -> Any:
        """In the inverse."""
        key, tensors = key_of(fn, args, kwargs, {})
        for position in reversed(range(len(self.calls))):
            if position not in step.outcomes and (kind := self.calls[position]).key == key:
                break
        else:
            return call_plainly(step, fn, args, kwargs)
        args, kwargs = with_leaves(args, kwargs, tensors, kind.layouts)
        saved: list[Tensor] = []
        had_grad = torch.is_grad_enabled()
        try:
            private.push_saving_hooks(
                functools.partial(append_saved, saved), functools.partial(look_up_saved, saved, step.layer)
            )
            private.set_grad_enabled(kind.has_grad)
            result = call_plainly(step, fn, args, kwargs)
            # A tensor that held its graph would be held by it, through `saved`.
            saved[:] = map(Tensor.detach, saved)
        except BaseException:
            saved.clear()
            raise
        finally:
            private.pop_saving_hooks()
            private.set_grad_enabled(had_grad)
        step.outcomes[position] = _Outcome(result, saved, _versions(result))
        return map_leaves(Tensor.detach, result)

    def recall(self, step: Step, positions: Any, fn: Any, args: Any, kwargs: Any) -> Any:
        """In the function's second run. `positions` counts its calls."""
        outcome = step.outcomes.pop(next(positions), None) if step.outcomes and is_inside_step() else None
        if outcome is None or outcome.versions != _versions(outcome.result):  # the inverse may have changed it
            return call_plainly(step, fn, args, kwargs)
        step.saver += outcome.saved
        return outcome.result


def _form(tensor: Tensor) -> Any:
    return tensor.requires_grad, tensor.dtype, tensor.is_contiguous() or tensor.stride()


def _versions(result: Any) -> list[int]:
    versions: list[int] = []
    map_leaves(lambda tensor: versions.append(private.version(tensor)), result)
    return versions
