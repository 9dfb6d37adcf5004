"""Under a tolerance, inputs that the inverse gets wrong are recomputed from earlier ones (rule 8).

Backward tries each step's inverse. If that has drifted, `n` steps after the last exact input, it runs forward again
from the nearest exact input. On the way it keeps the inputs of every `2n/3`-th step, so that the inverses that follow
reach one of those before they drift.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..basics.trees import map_leaves, spread, tensors_in
from ..checks import verify
from ..checks.fingerprint import Fingerprint, fetch
from ..errors import describe
from ..steps.step import Step
from ..steps.stretch import LONGEST
from .inversion import hand_over
from .rerun import fill_slots, recompute
from .trial import BLAMELESS, Trial

_TF32 = (
    " If the inverse is right, the likely cause is TF32, which rounds to about 1e-3. To switch it off, set "
    '`torch.backends.cudnn.allow_tf32 = False` and `torch.set_float32_matmul_precision("highest")`.'
)
_16_BITS = (
    " If the inverse is right, the likely cause is rounding in 16 bits, which needs a `tolerance` of about 1e-2 or "
    "more, or a state in float32."
)
_OVER_A_STRETCH = (
    f". That is after a stretch of up to {LONGEST} steps, over which even a right inverse may magnify rounding as much"
)


class _Failure(NamedTuple):
    """An inverse that failed although its outputs were exact."""

    layer: Any
    how: str
    has_reuses: bool
    observer: verify.Observer | None


class Mender:
    """What one backward pass has learnt about its inverses, and the inputs that it has recomputed."""

    def __init__(self) -> None:
        self.recomputed: dict[Step, Sequence[Any]] = {}
        self.ready: dict[Step, Sequence[Any]] = {}  # the inputs of steps that have passed their trial early
        self.reach = 0  # how many inverses have run since the last exact input
        self.most_kept = 0.0  # the most inputs that one recomputation may keep
        self.successes: Counter[verify.Gauge] = Counter()
        self.failures: dict[verify.Gauge, list[_Failure]] = {}

    def rewind(self, step: Step, outputs: Sequence[Any], fill: bool, judge: verify.Judge) -> bool:
        """Rebuilds or recomputes the inputs, and fills the slots. False if no exact input is left to start from."""
        if (inputs := self.recomputed.pop(step, None)) is None:
            self.reach += 1
            if (failure := self._try_inverse(step, outputs, fill)) is None:
                self.successes[step.run.gauge] += 1
                return True
            if fill:
                step.empty()
            if (inputs := self._from_exact_inputs(step)) is None:
                return False
            has_overflowed = any(each.overflowed for each in step.run.ends if each)  # which no inverse can undo
            if self.reach == 1 and not (step.bijection.is_foreign or has_overflowed or failure == BLAMELESS):
                failures = self.failures.setdefault(step.run.gauge, [])
                if step.bijection.log is not None and "relative error" in failure:  # drift, and not an exception
                    failure += _OVER_A_STRETCH
                failures.append(_Failure(step.layer, failure, step.has_reuses(), step.run.options.observer))
        self.reach = 0
        _accept(step, inputs, judge)
        if fill:
            fill_slots(step, inputs, outputs, judge)
        return True

    def _try_inverse(self, step: Step, outputs: Sequence[Any], fill: bool) -> str | None:
        """Rebuilds the inputs through the inverse. Returns what went wrong, if anything did."""
        if fill and step in self.ready:
            step.inputs, step.is_filled = self.ready.pop(step), True
            return None
        self._drop_ready()
        trial = Trial(step, outputs, fill)
        if fill and trial.checks and trial.fault is None:
            self._try_ahead(trial)
        return trial.verdict()

    def _try_ahead(self, first: Trial) -> None:
        """Tries the next steps of a loop now, so that they share the wait for the device's verdict on `first`."""
        trials, passed = [first], {}
        try:
            for step in self._steps_before(first.step):
                self.ready[step] = ()
                trials.append(Trial(step, trials[-1].inputs, True))
                if trials[-1].fault is not None:
                    break
            fetch([summary for trial in trials for summary in trial.summaries()])
            for trial in itertools.takewhile(lambda each: each.verdict() is None, trials):
                passed[trial.step] = trial.inputs
        finally:
            for step in list(self.ready):
                step.inputs, step.is_filled = None, False  # until backward comes to it
                if step in passed:
                    self.ready[step] = passed[step]
                else:
                    del self.ready[step]
                    step.empty()

    def _steps_before(self, step: Step) -> Iterator[Step]:
        """The steps to try ahead: as many as a stretch has, but no more than have passed, as a failure wastes them."""
        pace = step.bijection.pace
        room = pace.fitting - 1 if pace is not None and step.bijection.log is None else 0
        for _ in range(min(room, self.successes[step.run.gauge])):
            earlier = step.earlier() if step.earlier is not None else None
            if earlier is None or earlier.later is not step or earlier in self.recomputed or earlier.is_filled:
                return
            if earlier.dropped or not earlier.inverts or earlier.bijection.log is not None:
                return
            yield (step := earlier)

    def _drop_ready(self) -> None:
        while self.ready:
            self.ready.popitem()[0].empty()

    def _from_exact_inputs(self, target: Step) -> Sequence[Any] | None:
        """Recomputes the inputs of `target` from the nearest exact ones before it, if any are left."""
        path = [target]
        while path[-1] not in self.recomputed and (link := path[-1].earlier) is not None:
            if (earlier := link()) is None or earlier.is_released:
                return None
            path.append(earlier)
        # Keep at most twice the square root of the depth, however soon the inverses drift.
        self.most_kept = max(self.most_kept, 2 * math.sqrt(len(path)))
        gap = max(2 * self.reach // 3, math.ceil(len(path) / self.most_kept))
        step = path.pop()
        inputs = self.recomputed[step] if step in self.recomputed else _inputs_from(step, ())
        while path:
            result, step = map_leaves(Tensor.detach, recompute(step, inputs)), path.pop()
            inputs = _inputs_from(step, result)
            if path and len(path) % gap == 0 and step.inverts:
                self.recomputed[step] = inputs
        return inputs

    def warn(self) -> None:
        self.recomputed.clear()
        self._drop_ready()
        for gauge, failures in self.failures.items():
            if len(failures) <= self.successes[gauge]:
                continue
            layer, failure, has_reuses, observer = failures[0]
            if observer is not None:
                observer.gave_up(layer, gauge.is_reduced())
            elif verify.is_news(gauge, math.inf, "no use"):
                hint = _16_BITS if gauge.has_16_bits() else _TF32 if gauge.rounds_products else ""
                hint += f" {verify.MEANING_OF_REUSE}" * has_reuses
                verify.warn(
                    f"{describe(layer)}: the inverse is of no use. Straight from exact outputs, {failure}. Backward "
                    "recomputed instead, so the gradients are right, but that takes longer and more memory. Fix the "
                    f"inverse, raise `tolerance` if the error is one that you can accept, or give `scan` "
                    f"`inverse=None`.{hint}"
                )


def _inputs_from(step: Step, result: Any) -> Sequence[Any]:
    """The inputs of `step`, given what the step before it returned."""
    if step.positions is None:
        return spread(result)
    outputs = tensors_in(result)
    made = {index: outputs[position] for index, position in step.positions.items()}
    held = {index: stream.read(step.layer, "an input") for index, stream in step.held.items() if index not in made}
    return [made.get(index, held.get(index)) for index in range(len(step.layouts))]


def _accept(step: Step, inputs: Sequence[Any], judge: verify.Judge) -> None:
    """Puts recomputed inputs where the inverse's would have gone."""
    for index, expected in step.expected.items():
        judge.compare(step, f"input {index}, recomputed,", expected, Fingerprint(inputs[index]), verify.UNTRACKED)
    for index, stream in step.held.items():
        if stream.is_rounded and step.positions and index in step.positions:  # handed on, and rebuilt by a later run
            stream.put(inputs[index], judge)
    step.is_rounded = False
    hand_over(step, inputs, judge)
