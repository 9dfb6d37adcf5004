"""Fills the slots that the inverse has left empty, if need be by calling the function again (rule 5)."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch

from ..basics.settings import Undo, roll_back
from ..basics.trees import tensors_in
from ..checks import verify
from ..checks.fingerprint import Fingerprint
from ..scope import is_inside_step, state
from ..steps.pairing import Pairing
from ..steps.reuse_calls import are_alike, call_plainly, key_of
from ..steps.step import Step
from ..steps.tape import Diverged


def fill_slots(step: Step, inputs: Sequence[Any], outputs: Sequence[Any], judge: verify.Judge) -> None:
    has_gaps, has_differences = step.has_gaps, False
    for call in step.reuses:
        has_gaps = has_gaps or (call.has_gaps and not call.is_filled)
        has_differences = has_differences or call.differing_sample is not None
    if has_gaps or step.views:
        inputs = list(inputs)
        for index, stream in step.held.items():
            inputs[index] = stream.read(step.layer, "an input")
        step.fill_views([*inputs, *outputs])
        if has_gaps:
            _check_outputs(step, rerun(step, inputs, fill=True), judge)
    for each in (*step.reuses, step) if has_gaps or has_differences else ():
        if each.sample is not None and each.differing_sample is not None:
            judge.compare(step, "a tensor recomputed for backward", each.sample, each.differing_sample, _advice(step))
    if judge.checks:
        judge.judge(may_wait=False)
    step.is_filled = True


def recompute(step: Step, inputs: Sequence[Any]) -> Any:
    """The outputs of `step`, computed again in the settings of its run. It fills no slots, and works in forward too."""
    undo: Undo = [(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())]
    options = state.options
    try:
        torch.set_autocast_cache_enabled(False)
        step.run.settings.apply(undo)
        state.options = step.run.options
        return rerun(step, inputs, fill=False)
    finally:
        state.options = options
        roll_back(undo)


def rerun(step: Step, inputs: Sequence[Any], fill: bool) -> Any:
    """Calls the function again, and returns its outputs. A `reuse` call that the inverse has made is skipped."""
    others, context = step.fresh_constants() if step.constants else ((), {})
    leaves: dict[Any, Any] = {}  # one for each layout
    args = [
        leaves.setdefault(layout, layout.leaf(inputs[index])) if layout else others[index]
        for index, layout in enumerate(step.layouts)
    ]
    bijection, calls = step.bijection, iter(step.reuses)
    if bijection.log is not None:
        outputs = _rerun_stretch(step, args, context, fill)
        # A second try makes every `reuse` call itself, so it cannot mix them up.
        return rerun(step, inputs, fill) if outputs is None else outputs
    undo: Undo = []

    def on_reuse(fn: Any, args: Any, kwargs: Any) -> Any:
        if not (bijection.is_trusted or is_inside_step()):
            return call_plainly(step, fn, args, kwargs)
        if (call := next(calls, None)) is None:
            raise Diverged("the tensors of one more `reuse` call", "none")
        if call.outcome is None:
            key, tensors = (None, None) if bijection.is_trusted else key_of(fn, args, kwargs, context)
            if key is not None and key[1:] != call.key[1:] and not are_alike([*key[1:]], [*call.key[1:]]):
                raise Diverged("the tensors of another `reuse` call", "those of its own")
            call.repeat(fill, True, fn, args, kwargs, tensors)
        assert call.outcome is not None
        outcome, call.outcome = call.outcome, None
        return outcome.take(undo)

    step.on_reuse = on_reuse
    result = step.replay(bijection.function, args, context, step.has_grad, fill, undo)
    if next(calls, None) is not None:
        raise Diverged("nothing", "the tensors of one more `reuse` call")
    return result[0] if bijection.has_side_output else result


def _rerun_stretch(step: Step, args: Any, context: dict[str, Any], fill: bool) -> Any:
    """Runs a stretch again. If its `reuse` calls were mixed up, it drops what the inverse left, and returns None."""
    most = verify.REDUCED_STREAM_LIMIT if step.run.gauge.has_16_bits() else verify.STREAM_LIMIT
    pairing, limit = Pairing(), min(step.run.options.tolerance or verify.STREAM_LIMIT, most)
    step.on_reuse = functools.partial(step.bijection.log.recall, step, itertools.count(), pairing)
    try:
        outputs, _ = step.replay(step.bijection.function, args, context, step.has_grad, fill, [])
        if pairing.holds(limit):
            return outputs
    except Exception:
        if pairing.holds(limit):
            raise
    step.empty()
    return None


def _check_outputs(step: Step, result: Any, judge: verify.Judge) -> None:
    """Compares a rerun's outputs with forward's, where no other check covers the step.

    That is so for a run of one step that kept its inputs, and for the turns inside a stretch.
    """
    if step.bijection.log is None and (step.inverts or step.later is not None or step.inputs is not None):
        return
    outputs = tensors_in(result)
    ends = step.run.ends if step.later is None else map(step.later.expected.get, range(len(outputs)))
    is_exact = step.bijection.checks_bits and not step.reads_rounded_values()
    for output, expected in zip(outputs, ends, strict=False):
        if expected and (actual := Fingerprint(output.detach(), is_exact)).count == expected.count:
            judge.compare(step, "the recomputed output", expected, actual, _advice(step))


def _advice(step: Step) -> str:
    return verify.IN_LOOP if step.inverts and step.bijection.log is not None else verify.UNTRACKED
