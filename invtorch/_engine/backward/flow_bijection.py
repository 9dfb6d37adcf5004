"""Further checks, under a tolerance, for the layers of other libraries' flows (rule 8)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..basics.trees import tensors_in
from ..checks.fingerprint import Fingerprint, fetch
from ..scope import state
from ..steps.run import Bijection
from .trial import Drifted


class FlowBijection(Bijection):
    """A layer of another library's flow. Its user cannot fix the inverse, so it is checked more closely, and silently.

    Inputs are judged by their own size, since flows rescale them. And a spline's gradient can be far off where its
    input as a whole is within the tolerance: a few elements lie where it is steep, or have slipped into another bin.
    The first shows in the log-determinant, and the second in the indices and masks that the function saves.
    """

    has_side_output = is_foreign = True
    expected: Sequence[Fingerprint] = ()

    def witness(self, inputs: Sequence[Tensor], log_det: Any) -> None:
        """Fingerprints indices, masks and `log_det` in forward, and compares them in a trial. Call it last."""
        step = state.call
        if step.is_replay and not self.is_on_trial:
            return
        saved = step.saver if step.is_replay else [slot[0] for slot in step.slots]
        choices = [each for each in saved if not (each.is_floating_point() or each.is_complex())]
        actual = [Fingerprint(each.detach()) for each in (*choices, *tensors_in(log_det))]
        if not step.is_replay:
            self.expected = actual
            return
        fetch([*self.expected, *actual])
        tolerance, size = step.run.options.tolerance, sum(map(Tensor.numel, inputs))
        for index, (then, now) in enumerate(zip(self.expected, actual, strict=True)):
            if index < len(choices):  # At a tolerance of 1e-5, one in a million may differ.
                what, limit = "an index or a mask", 100 * tolerance
            else:  # Each sample's log-determinant is a sum over its elements, and is rounded as a whole.
                what = "the log-determinant"
                limit = tolerance * (2 * math.sqrt(size / now.size) + then.magnitude() / 10)
            if then.error(now, 1) * max(then.magnitude(), 1) > limit:
                raise Drifted(f"{what} was off")
