"""Tries the inverse of a step under a tolerance, and reports nothing to the user (rule 8)."""

from __future__ import annotations

from bdb import BdbQuit
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..checks import verify
from ..checks.fingerprint import Fingerprint
from ..checks.sample import Sample
from ..errors import InversionError
from ..steps.step import Step
from .inversion import rebuild
from .rerun import fill_slots

_FOR_OWN_SIZE = 10  # Measured against its own size, an input may be off by this many times the tolerance.

# This fault does not count towards calling an inverse useless. Where a loop starts at rest, the rounding of its later
# states causes it, however good the inverse.
BLAMELESS = "the start of a stretch has drifted"


class Drifted(Exception):
    """A trial's inputs are too far from forward's. The argument says what was off."""


class Trial(verify.Judge):
    """Making one rebuilds the step's inputs and, with `fill`, its slots. Only the `verdict` waits for a device."""

    inputs: Sequence[Any] = ()
    fault: str | None = None  # what is known to have gone wrong

    def __init__(self, step: Step, outputs: Sequence[Any], fill: bool) -> None:
        super().__init__()
        self.step = step
        self.tolerance = self.passes_below = step.run.options.tolerance or 0.0
        try:
            step.bijection.is_on_trial = True
            self.inputs = rebuild(step, outputs, fill, self)
            if fill:
                fill_slots(step, self.inputs, outputs, self)
        except (InversionError, torch.OutOfMemoryError, BdbQuit):
            raise
        except Exception as error:  # If it is the function's own, the recomputation raises it again.
            self.fault = str(error) if isinstance(error, Drifted) else f"it raised {type(error).__name__}: {error}"
        finally:
            step.bijection.is_on_trial = False

    def verdict(self) -> str | None:
        """What went wrong, if anything did."""
        if self.fault is None and self.checks:
            try:
                self.judge(may_wait=True)
            except Drifted as error:
                self.fault = str(error)
        return self.fault

    def is_excused_by_scale(self, check: verify.Check, actual: Fingerprint) -> bool:
        return False  # There is no need to ask why it is off.

    def when_passed(self, gauge: verify.Gauge, action: Callable[[], None]) -> None:
        """Asks for the verdict first. A freed tensor that was left waiting on a failed check could not be mended."""
        if self.checks:
            self.judge(may_wait=True)
        super().when_passed(gauge, action)

    def decide(self, check: verify.Check) -> None:
        if isinstance(check.expected, Sample):
            error, limit = check.expected.error(check.actual), verify.activation_limit(check.gauge, self.tolerance)
            if error > limit >= check.expected.error(check.actual, with_early=False):
                raise Drifted(BLAMELESS)
        else:
            error, limit = check.expected.error(check.actual, self._scale(check)), self.tolerance
            if error <= limit:
                error, limit = check.error_by_own_size(), _FOR_OWN_SIZE * self.tolerance
        if error > limit:
            raise Drifted(f"{check.what} had a relative error of {error:.3g}")
        if check.options.observer is not None:
            super().decide(check)

    def _scale(self, check: verify.Check) -> float:
        """The size to measure an error against. Each part of a loop's state has its own, as one may dwarf the rest."""
        step, pace = self.step, self.step.bijection.pace
        scale = 0 if step.bijection.is_foreign else check.gauge.scale()
        for index, expected in step.expected.items() if pace is not None else ():
            if expected is check.expected:
                return pace.scale_of(step, index) or scale
        return scale
