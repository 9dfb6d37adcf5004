"""Rebuilds a step's inputs from its outputs, and checks them (rules 5 and 7)."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

from torch import Tensor

from .. import private
from ..basics.layout import Layout, fills_storage, why_not_rebuild
from ..basics.settings import Undo, keep_backward_on_this_thread
from ..basics.trees import map_leaves, spread, tensors_in
from ..checks import verify
from ..checks.fingerprint import Fingerprint
from ..errors import SKIP_INVERSE, InversionError, describe
from ..steps.reuse_calls import ReuseCall, call_plainly, key_of, take_match
from ..steps.step import Step
from .rerun import rerun

Pairs = list[tuple[Fingerprint, Fingerprint]]  # forward's and a replay's
_differing_sample = attrgetter("differing_sample")


def rebuild(step: Step, outputs: Sequence[Any], fill: bool, judge: verify.Judge) -> Sequence[Any]:
    """Returns the inputs, with None for those that the step holds. With `fill`, `reuse` calls fill their slots."""
    pairs: Pairs = []
    results = invert(step, outputs, fill, pairs if step.run.options.check else None)
    step.is_rounded = not step.bijection.is_lossless or step.reads_rounded_values()
    inputs = _arrange_inputs(step, results, outputs) if step.layouts else results
    if step.expected:
        _check_inputs(step, inputs, results, outputs, judge)
    for expected, actual in pairs:
        judge.compare(step, "what the inverse passed to `reuse`", expected, actual, verify.REUSE)
    if step.dropped or judge.checks:
        return hand_over(step, inputs, judge)
    step.inputs = inputs
    return inputs


def hand_over(step: Step, inputs: Sequence[Any], judge: verify.Judge) -> Sequence[Any]:
    """Puts the inputs where the step before will look for its outputs."""
    if judge.checks:
        judge.judge(may_wait=False)
    if not step.dropped:
        step.inputs = inputs
        return inputs
    inputs = list(inputs)
    for index, link in step.dropped.items():
        if (stream := link()) is not None:
            inputs[index], stream.is_rounded = stream.put(inputs[index], judge), step.is_rounded
    return inputs


def invert(step: Step, outputs: Sequence[Any], fill: bool, pairs: Pairs | None) -> Sequence[Any]:
    """The inverse's results. `pairs` collects the fingerprints of what it passes to `reuse`."""
    undo: Undo = []
    inverse = step.bijection.inverse if step.after_call is None else functools.partial(_inverse_after_call, step, undo)
    context = step.fresh_constants()[1] if step.constants else {}
    calls, may_rerun = step.reuses.copy(), fill and step.has_gaps
    if step.bijection.is_trusted:
        if len(calls) == 1:
            step.on_reuse = functools.partial(calls[0].repeat, fill, may_rerun)
        else:
            step.on_reuse = lambda *request: calls.pop().repeat(fill, may_rerun, *request)
        results = step.replay(inverse, outputs, context, has_grad=False, fill=False, undo=undo)
        return results if type(results) is list else spread(results)

    given = outputs if step.later is not None else tensors_in(outputs)
    versions = private.versions(given)
    made: list[tuple[ReuseCall, list[Tensor], list[int]]] = []  # each call, with its tensors and their versions

    def on_reuse(fn: Any, args: Any, kwargs: Any) -> Any:
        key, tensors = key_of(fn, args, kwargs, context)
        if (call := take_match(calls, key, tensors, outputs)) is None:
            return call_plainly(step, fn, args, kwargs)
        if pairs is not None:
            pairs.extend(call.pairs(tensors, outputs))
        if call.is_ambiguous:
            result = call.repeat(fill=False, may_rerun=False, fn=fn, args=args, kwargs=kwargs, tensors=tensors)
        else:
            result = call.repeat(fill, may_rerun, fn, args, kwargs, tensors)
        parts = [result, *tensors] if type(result) is Tensor else [*tensors_in(result), *tensors]
        made.append((call, parts, private.versions(parts)))
        return result.detach() if type(result) is Tensor else map_leaves(Tensor.detach, result)

    if (log := step.bijection.log) is None:
        step.on_reuse = on_reuse
    elif may_rerun:
        step.on_reuse, step.outcomes = functools.partial(log.collect, step), {}
    if step.run.devices and step.run.is_on_cpu:  # Forward cannot tell whether the inverse takes gradients.
        keep_backward_on_this_thread(undo)
    results = spread(step.replay(inverse, outputs, context, has_grad=False, fill=False, undo=undo))
    if private.versions(given) != versions:
        raise InversionError(
            f"{describe(step.layer)}: the inverse changed its argument in place, and that is the layer's output. "
            "Use out-of-place operations in the inverse."
        )
    if len(results) != len(step.layouts):
        raise InversionError(
            f"{describe(step.layer)}: the inverse returned {len(results)} values for {len(step.layouts)} "
            "positional arguments. Return one for each, and pass what is not to be rebuilt by keyword."
        )
    for call, parts, before in made:
        if private.versions(parts) != before:  # The inverse went on in place, so the call is made once more.
            call.is_filled, call.outcome = False, None
    return results


def _inverse_after_call(step: Step, undo: Undo, /, *outputs: Any, **context: Any) -> Any:
    assert step.after_call is not None
    step.after_call.apply(undo, step.layer, with_generators=False)
    return step.bijection.inverse(*outputs, **context)


def _arrange_inputs(step: Step, results: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
    """Lays the inputs out as they were in forward."""
    inputs: list[Any] = []
    for index, layout in enumerate(step.layouts):
        if layout is None or index in step.held:
            inputs.append(None)
        elif layout.stride is None:  # a subnetwork has turned a stream into a tensor subclass
            inputs.append(results[index])
        elif index in step.handed_on:
            inputs.append(layout.arrange(outputs[step.handed_on[index]]))
        else:
            inputs.append(_checked_input(step, index, layout, results[index]))
    return inputs


def _checked_input(step: Step, index: int, layout: Layout, rebuilt: Any) -> Tensor:
    """Makes sure that the inverse returned the right kind of tensor. Autocast may have changed its dtype."""
    if not isinstance(rebuilt, Tensor):
        found = f"a {type(rebuilt).__name__}"
    elif rebuilt.shape != layout.shape or (rebuilt.dtype is not layout.dtype and not step.run.settings.autocast):
        found = f"shape {tuple(rebuilt.shape)} and dtype {rebuilt.dtype}"
    else:
        rebuilt = rebuilt.detach() if rebuilt.requires_grad else rebuilt
        is_alike = rebuilt.dtype is layout.dtype and rebuilt.stride() == layout.stride
        if is_alike and fills_storage(rebuilt) and not (rebuilt.is_conj() or rebuilt.is_neg()):
            return rebuilt
        return layout.copy_of(rebuilt)
    raise InversionError(
        f"{describe(step.layer)}: input {index} had shape {tuple(layout.shape)} and dtype {layout.dtype}, but the "
        f"inverse returned {found} for it. Fix the inverse, or {SKIP_INVERSE}."
    )


def _check_inputs(step: Step, inputs: Sequence[Any], results: Sequence[Any], outputs: Any, judge: verify.Judge) -> None:
    advice = verify.BUILT_IN if step.bijection.is_trusted else verify.INVERSE
    if advice is verify.INVERSE and any(map(_differing_sample, step.reuses)):
        advice = verify.INVERSE_OR_STATE  # A `reuse` call has replayed differently too.
    for index, expected in step.expected.items():
        actual = Fingerprint(inputs[index], step.bijection.checks_bits and not step.is_rounded)
        if expected.pending is not None and actual.pending is None:
            raise InversionError(
                f"{describe(step.layer)}: input {index} was on {expected.pending[0].device}, but the inverse returned "
                "a tensor on the CPU for it. Move the result back in the inverse."
            )
        judge.compare(step, f"input {index}, rebuilt by the inverse,", expected, actual, advice)
        if judge.checks and not step.bijection.is_trusted and judge.is_excused_by_scale(judge.checks[-1], actual):
            judge.checks[-1] = judge.checks[-1]._replace(uses_run_scale=_leads_to_outputs(step, inputs, outputs))
    # If all the checked inputs were only handed on, they do not test this step. So check the kept inputs instead.
    if step.held and step.bijection.is_trusted and step.expected.keys() <= step.handed_on.keys():
        for index, stream in step.held.items():
            if why_not_rebuild(kept := stream.read(step.layer, "an input")) is None:
                expected, actual = Fingerprint(kept.contiguous()), Fingerprint(results[index].contiguous())
                judge.compare(step, f"input {index}, rebuilt by the inverse,", expected, actual, advice)


def _leads_to_outputs(step: Step, inputs: Sequence[Any], outputs: Sequence[Any]) -> bool:
    """Whether the function gives its outputs from the rebuilt inputs. If so, rounding is to blame, not the inverse."""
    inputs = [step.held[at].read(step.layer, "an input") if at in step.held else each for at, each in enumerate(inputs)]
    pairs = zip(tensors_in(outputs), tensors_in(rerun(step, inputs, fill=False)), strict=False)
    return all(
        (again.detach() - output).norm() <= verify.FAR_OFF * output.norm()
        for output, again in pairs
        if why_not_rebuild(output) is None
    )
