"""Decides whether a replay was close enough, and says what to do if it was not (rule 7)."""

from __future__ import annotations

import contextlib
import math
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .errors import InversionError, InversionWarning, Label
from .fingerprint import Fingerprint, fetch
from .sample import Sample

if TYPE_CHECKING:
    from .cell import Layout

WARN_ABOVE, RAISE_ABOVE = 0.01, 0.25
STRICT = 0.001  # warns, in 32 bits or more, where there is a reason to think that an error is not rounding
GAIN = 10  # a sample may be this many times as far off as any input was, for no cause of its own

INVERSE = (
    "If the inverse is wrong, fix the inverse (`check_inverse` tests it). If rounding has piled up, set "
    "`keep_input=True` on some layers, or use `AdditiveCoupling(..., exact=True)`. If the layer draws random "
    "numbers, mark its random subnetworks with `reuse` in both directions."
)
REUSE = (
    "`reuse` marks a call that `function` and `inverse` make on the same values: make any other call "
    f"directly. {INVERSE}"
)
RERUN = (
    "The layer depends on something that changed after forward. Pass that as context, change it after "
    "backward, or set `checkpoint=False` on the layer."
)
UNTRACKED = (
    "The layer depends on something that a replay cannot restore: random numbers that are not PyTorch's, a "
    "write through `.data` or NumPy, or a global or deeply nested setting. Draw the numbers from PyTorch, pass "
    "the value as context, or change it after backward. If the layer only magnifies rounding, use "
    "`AdditiveCoupling(..., exact=True)`. `checkpoint=False` on the layer works in every case."
)
EXACT = (
    "`exact=True` needs subnetworks that give the same bits for the same input, and one of these is not "
    "deterministic. Draw random numbers from PyTorch, and try `torch.use_deterministic_algorithms(True)`."
)

_warned = WeakIdKeyDictionary()


class Observer(Protocol):
    """Is told what the frames do. Reconstruction errors go to it, and are neither warned of nor raised."""

    def ran(self, layer: Any, kept: str | None) -> None: ...

    def rebuilt(self, layer: Any, error: float) -> None: ...


class Check(NamedTuple):
    label: Label
    what: str
    expected: Fingerprint
    actual: Fingerprint
    sources: Sequence[Fingerprint]  # of what `actual` was computed from
    advice: str
    warn_above: float
    raise_above: float
    observer: Observer | None


def sample_check(label: Label, expected: Sample, actual: Sample, is_precise: bool) -> Check:
    limits = (WARN_ABOVE, RAISE_ABOVE) if is_precise else (10 * WARN_ABOVE, math.inf)
    return Check(label, "a tensor recomputed for backward", expected, actual, (), UNTRACKED, *limits, None)


def is_close(expected: Fingerprint, actual: Fingerprint, limit: float) -> bool:
    return expected.error(actual) <= limit and not expected.differs_in_bits(actual)


class Judge:
    """Warns of or raises for the checks of one backward pass."""

    overflowed = False  # forward did, and nothing before that can be rebuilt
    drift = 0.0  # the largest error so far, other than a sample's

    def judge(self, checks: Sequence[Check]) -> None:
        fetch(each for check in checks for each in (check.expected, check.actual, *check.sources))
        for check in checks:
            self.overflowed = self.overflowed or any(source.overflowed for source in check.sources)
            if not (self.overflowed or check.expected.overflowed):
                self._judge(check, check.expected.error(check.actual))

    def _judge(self, check: Check, error: float) -> None:
        if not isinstance(check.expected, Sample):
            self.drift = max(self.drift, error)
        elif error <= GAIN * self.drift:
            return
        if check.observer is not None:
            if check.sources:  # a rerun rebuilds no input
                check.observer.rebuilt(check.label.layer, error)
        elif not is_close(check.expected, check.actual, check.warn_above):
            _complain(check, error)


def _complain(check: Check, error: float) -> None:
    message = (
        f"{check.label}: {check.what} differs from forward's, with a relative error of {error:.3g} ({error:.1%}), "
        f"so gradients are off too. {check.advice}"
    )
    if error > check.raise_above:
        raise InversionError(message)
    with contextlib.suppress(TypeError):  # a few built-in callables take no weak reference
        if check.label.layer in _warned:
            return
        _warned[check.label.layer] = True
    warnings.warn(message, InversionWarning, stacklevel=2)


def conform(label: Label, index: int, rebuilt: Any, layout: Layout, cast: bool) -> Tensor:
    """Makes sure that the inverse returned the right kind of tensor. Autocast may have changed its dtype."""
    if isinstance(rebuilt, Tensor):
        rebuilt = rebuilt.to(layout.dtype) if cast else rebuilt
        if rebuilt.shape == layout.shape and rebuilt.dtype == layout.dtype:
            return rebuilt
        found = f"shape {tuple(rebuilt.shape)} and dtype {rebuilt.dtype}"
    else:
        found = f"a {type(rebuilt).__name__}"
    raise InversionError(
        f"{label}: input {index} had shape {tuple(layout.shape)} and dtype {layout.dtype}, but the inverse "
        f"returned {found} for it. Fix the inverse, or set `keep_input=True`."
    )
