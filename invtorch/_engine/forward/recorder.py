"""Records steps one after another, and makes a run of those that feed each other (rule 3)."""

from __future__ import annotations

import math
import weakref
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor

from ..basics import reasons
from ..basics.layout import Layout, why_not_rebuild
from ..basics.trees import tensors_in
from ..checks.fingerprint import Fingerprint
from ..scope import state
from ..steps.run import Bijection
from ..steps.stream import Stream
from .edge import OpenRun, publish, published, take
from .freed import bring_back
from .recording import Recording

_needs_grad = attrgetter("requires_grad")


class Recorder:
    """Call `step` for each step, and `end_run` before any other code gets the results.

    A run also ends where a step keeps its inputs, or gets others than the last one's outputs. Unless the recorder
    `is_recording`, each step is a plain call, and Dynamo can trace all of it.
    """

    def __init__(self, is_recording: bool, even_without_grad: bool = False) -> None:
        """With `even_without_grad`, a step drops its inputs although backward will never ask for them."""
        self.is_recording, self.even_without_grad = is_recording, even_without_grad
        self.open: OpenRun | None = None
        self.kept: list[Stream] = []  # the kept streams, held here so that the next run can still find them

    def step(self, bijection: Bijection, args: tuple[Any, ...], context: dict[str, Any]) -> Any:
        """Returns `bijection.function(*args, **context)`."""
        if not self.is_recording:
            if torch.jit.is_tracing():  # or the trace would differ from the next, which `jit.trace` compares it with
                bring_back(args)
            return bijection.function(*args, **context)
        options, open_run, layouts = state.options, self.open, None
        if open_run is not None:
            outputs = open_run.last.outputs
            is_fed = args is outputs or (len(args) == len(outputs) and all(map(is_, args, outputs)))
            goes_on = is_fed and options == open_run.options
            is_unchecked = bijection.is_trusted and open_run.last.bijection.is_trusted and not bijection.checks_bits
            if goes_on and (not is_unchecked or options.observer or options.tolerance is not None):
                layouts = _layouts_if_all_can_be_rebuilt(args)
                goes_on = layouts is not None
            if not goes_on:
                self.end_run()
                open_run = None
        if is_first := open_run is None:
            if options.is_disabled or (args and getattr(args[0], "is_meta", False)):
                return bijection.function(*args, **context)
            open_run = OpenRun(bijection, args, options)
            layouts = open_run.layouts
        assert open_run is not None
        recording = Recording(bijection, open_run.run, args, context, layouts)
        result, step = recording.result, recording.step
        reason = step.not_replayable_because
        if is_first and not (self.even_without_grad or any(map(_needs_grad, returned := tensors_in(result)))):
            reason = reasons.NO_GRADIENT if returned else reasons.HIDDEN_OUTPUTS
        if reason:
            recording.leave_as_plain(reason)
            self.end_run(is_stale=reason is reasons.CHANGED_ARGUMENT)
            bijection.note_left_plain(reason)
            return result
        if is_first:
            open_run.begin(recording)
        else:
            open_run.last.step.later, open_run.last.step.result = step, None
            if layouts is not None:
                _take_fingerprints(recording, open_run)
                step.earlier = None if options.tolerance is None else weakref.ref(open_run.last.step)
        if step.slots or layouts is not None:
            recording.prepare()
        open_run.last = recording
        if options.budget is not None:
            open_run.end()
            options.budget.admit(open_run)
            return result
        recording.drop()
        step.result = recording.outputs  # until the run goes on or ends, in case backward starts before that
        self.open = open_run
        if is_first and not open_run.can_go_on():
            self.end_run()
        return result

    def end_run(self, is_stale: bool = False) -> None:
        if (open_run := self.open) is not None:
            self.open = None
            open_run.end(is_stale)
            open_run.drop_inputs()
            self.kept += [stream for stream in open_run.outputs if stream.is_kept]

    def abandon(self) -> None:
        """Ends the run after an exception, and leaves the caller's tensors alone."""
        if (open_run := self.open) is not None:
            self.open = None
            open_run.end()

    def keep(self, tree: Any, reason: str = reasons.KEEP_INPUT) -> None:
        """No run will drop the tensors in `tree`."""
        if self.is_recording:
            self.end_run()
            for tensor in tensors_in(tree):
                self.kept.append(stream := take(tensor, None))
                stream.keep(reason)
                publish(tensor, stream)

    def may_drop(self, tensor: Tensor) -> bool:
        """Whether the options let the next step drop `tensor`."""
        if not self.is_recording or state.options.is_disabled or not state.options.invertible:
            return False
        if (stream := published(tensor)) is None or not stream.is_kept:
            return True
        # Inside a run, even a view of a kept tensor is dropped.
        return self.open is not None and any(each is tensor for each in self.open.last.outputs)


def _layouts_if_all_can_be_rebuilt(args: tuple[Any, ...]) -> list[Layout] | None:
    """A tensor that is given twice has one layout, and so is one object in a replay too."""
    layouts = []
    by_id: dict[int, Layout] = {}
    for arg in args:
        if why_not_rebuild(arg):
            return None
        layouts.append(by_id.setdefault(id(arg), Layout(arg)))
    return layouts


def _take_fingerprints(recording: Recording, open_run: OpenRun) -> None:
    """Fingerprints the inputs of a step inside a run."""
    step, handed_on = recording.step, recording.note_handed_on()
    options = step.run.options
    if options.observer is not None:
        options.observer.ran(step.bijection, recording.recomputed_bytes())
    if options.check:
        for index, arg in enumerate(recording.args):
            if index not in handed_on:
                step.expected[index] = fingerprint = Fingerprint(arg.detach(), step.bijection.checks_bits)
                step.run.gauge.fingerprints.append(fingerprint)
                open_run.overflowed |= fingerprint.pending is None and not math.isfinite(fingerprint.length)
