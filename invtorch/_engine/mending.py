"""Under a tolerance, inputs that the inverse gets wrong are recomputed from earlier ones (rule 8).

Backward tries each step's inverse. If that has drifted, `n` steps after the last exact input, it runs forward again
from the nearest exact input. On the way it keeps the inputs of every `2n/3`-th step, so that the inverses that follow
reach one of those before they drift.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import verify
from .errors import InversionError, describe
from .fingerprint import Fingerprint
from .inversion import hand_over, rebuild
from .rerun import fill_slots, rerun
from .sample import Sample
from .scope import state
from .settings import Undo, roll_back
from .step import Step
from .trees import map_leaves, spread, tensors_in


class Drifted(Exception):
    """Its argument says by how much."""


class _Trial(verify.Judge):
    """Judges one step against the tolerance, and reports nothing to the user."""

    def __init__(self, tolerance: float, uses_run_scale: bool) -> None:
        super().__init__()
        self.tolerance = self.passes_below = tolerance
        self.uses_run_scale = uses_run_scale

    def is_excused_by_scale(self, check: verify.Check, actual: Fingerprint) -> bool:
        return False  # There is no need to ask why it is off.

    def when_passed(self, action: Callable[[], None]) -> None:
        """It asks for the verdict now, since a tensor that waited for a failed one could not be mended."""
        if self.checks:
            self.judge(may_wait=True)
        super().when_passed(action)

    def decide(self, check: verify.Check) -> None:
        if isinstance(check.expected, Sample):
            error, limit = check.expected.error(check.actual), verify.activation_limit(check.gauge, self.tolerance)
        else:
            scale = check.gauge.scale() if self.uses_run_scale else 0
            error, limit = check.expected.error(check.actual, scale), self.tolerance
        if error > limit:
            raise Drifted(f"{check.what} had a relative error of {error:.3g}")
        if check.observer is not None:
            super().decide(check)


class Mender:
    """What one backward pass has learnt about its inverses, and the inputs that it has recomputed."""

    def __init__(self) -> None:
        self.kept: dict[Step, Sequence[Any]] = {}
        self.reach = 0  # how many inverses have run since the last exact input
        self.most_kept = 0.0  # by one recomputation
        self.successes: Counter[verify.Gauge] = Counter()
        self.failures: dict[verify.Gauge, list[tuple[Any, str]]] = {}  # straight from exact outputs: the layer, and how

    def rewind(self, step: Step, outputs: Sequence[Any], fill: bool, judge: verify.Judge) -> bool:
        """Does what `rebuild` and `fill_slots` do. It returns False if there is no exact input left to start from."""
        if (inputs := self.kept.pop(step, None)) is None:
            self.reach += 1
            if (failure := _try_inverse(step, outputs, fill, judge)) is None:
                self.successes[step.run.gauge] += 1
                return True
            if fill:
                step.empty()
            if (inputs := self._recompute(step)) is None:
                return False
            if self.reach == 1 and step.bijection.warns_if_useless:
                self.failures.setdefault(step.run.gauge, []).append((step.layer, failure))
        self.reach = 0
        _accept(step, inputs, judge)
        if fill:
            fill_slots(step, inputs, outputs, judge)
        return True

    def _recompute(self, target: Step) -> Sequence[Any] | None:
        path = [target]
        while path[-1] not in self.kept and (link := path[-1].earlier) is not None:
            if (earlier := link()) is None or earlier.is_released:
                return None
            path.append(earlier)
        # However short the reach, a few times the square root of the depth is enough to keep.
        self.most_kept = max(self.most_kept, 2 * math.sqrt(len(path)))
        gap = max(2 * self.reach // 3, math.ceil(len(path) / self.most_kept))
        step = path.pop()
        inputs = self.kept[step] if step in self.kept else _inputs_from(step, ())
        while path:
            result, step = _run_again(step, inputs), path.pop()
            inputs = _inputs_from(step, result)
            if path and len(path) % gap == 0 and step.inverts:
                self.kept[step] = inputs
        return inputs

    def warn(self) -> None:
        self.kept.clear()
        for gauge, failures in self.failures.items():
            if len(failures) > self.successes[gauge] and verify.is_news(gauge, math.inf):
                layer, failure = failures[0]
                verify.warn(
                    f"{describe(layer)}: the inverse is of no use. Straight from exact outputs, {failure}. Backward "
                    "recomputed instead, so the gradients are right, but that takes longer and more memory. Fix the "
                    "inverse, raise `tolerance`, or give `scan` `inverse=None`."
                )


def _try_inverse(step: Step, outputs: Sequence[Any], fill: bool, judge: verify.Judge) -> str | None:
    """Returns what went wrong, if anything did."""
    bijection = step.bijection
    trial = _Trial(step.run.options.tolerance or 0.0, bijection.uses_run_scale)
    trial.overflowed = judge.overflowed
    try:
        bijection.is_on_trial = True
        inputs = rebuild(step, outputs, fill, trial)
        if fill:
            fill_slots(step, inputs, outputs, trial)
        if trial.checks:
            trial.judge(may_wait=True)
    except (InversionError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # If it is the function's own, the recomputation raises it again.
        return str(error) if isinstance(error, Drifted) else f"it raised {type(error).__name__}: {error}"
    finally:
        bijection.is_on_trial = False
    judge.overflowed = trial.overflowed
    return None


def _inputs_from(step: Step, result: Any) -> Sequence[Any]:
    """The inputs of `step`, given what the step before it returned."""
    if step.positions is None:
        return spread(result)
    outputs = tensors_in(result)
    made = {index: outputs[position] for index, position in step.positions.items()}
    held = {index: stream.read(step.layer, "an input") for index, stream in step.held.items() if index not in made}
    return [made.get(index, held.get(index)) for index in range(len(step.layouts))]


def _run_again(step: Step, inputs: Sequence[Any]) -> Any:
    undo: Undo = []
    options = state.options
    try:
        step.run.settings.apply(undo)
        state.options = step.run.options
        return map_leaves(Tensor.detach, rerun(step, inputs, fill=False))
    finally:
        state.options = options
        roll_back(undo)


def _accept(step: Step, inputs: Sequence[Any], judge: verify.Judge) -> None:
    """Puts recomputed inputs where the inverse's would have gone."""
    for index, expected in step.expected.items():
        judge.compare(step, f"input {index}, recomputed,", expected, Fingerprint(inputs[index]), verify.UNTRACKED)
    for index, stream in step.held.items():
        if (
            stream.is_rounded and step.positions and index in step.positions
        ):  # it was handed on, and a later run made it
            stream.put(inputs[index], judge)
    step.is_rounded = False
    hand_over(step, inputs, judge)
