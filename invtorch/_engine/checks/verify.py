"""Decides whether a replay was close enough, and says what to do if it was not (rule 7)."""

from __future__ import annotations

import itertools
import math
import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ..errors import LAST_RESORT, InversionError, InversionWarning, describe_once, describe_with_cause
from ..scope import Options
from .fingerprint import Fingerprint, Summary, fetch
from .sample import SMALLEST, Sample

# The relative errors above which backward warns, in full precision and in reduced precision
STREAM_LIMIT, REDUCED_STREAM_LIMIT = 1e-4, 1e-2
REDUCED_ACTIVATION_LIMIT = 1e-1  # In full precision, an activation's limit is 100 times a stream's.
RAISE_ABOVE = 0.25
RAISE_ABOVE_IF_SUSPECT = 0.01
FAR_OFF = 0.05  # An input that is this far off, against its own size, is looked into however small it is.

_ROUNDING = (
    "If rounding has piled up, as it does where the streams grow or shrink from layer to layer, give a "
    "`tolerance` such as 1e-5 (1e-2 in 16 bits) to the `scan`, or to the outermost `Glow` or `InvertibleSequential`. "
    "Call any other model through `InvertibleSequential(model, tolerance=1e-5)`, with its input by position. Or set "
    "`keep_input=True` on some layers, or, if the streams are above 0.01, use additive couplings with `exact=True`."
)
INVERSE = (
    f"If the inverse is wrong, fix the inverse (`check_inverse` tests it). {_ROUNDING} If a subnetwork draws random "
    "numbers or updates a frozen parameter, mark it with `reuse` in both directions. If the inverse iterates over one "
    "with spectral norm, put that loop under `parametrize.cached()`."
)
MEANING_OF_REUSE = (
    "`reuse` marks a call that `function` and `inverse` make on the same values: make any other directly."
)
REUSE = f"{MEANING_OF_REUSE} {INVERSE}"
_STATE = (
    "If the layer makes a discrete choice that rounding can flip, or draws random numbers that are not PyTorch's, "
    "wrap that in `remember`. A replay cannot restore a write through `.data` or NumPy, a hook's variables, an "
    "attribute that only a helper function reads, or a global, a context or a cache that a subnetwork reads: pass the "
    "value by keyword, or change it after backward. If another thread draws random numbers meanwhile, give it a "
    "`torch.Generator` of its own. If code reads BatchNorm's statistics in training, name `running_mean` in a method "
    "of the module around it."
)
INVERSE_OR_STATE = f"{INVERSE} {_STATE}"
IN_LOOP = f"{REUSE} {_STATE}"
UNTRACKED = f"{_STATE} {_ROUNDING} {LAST_RESORT}"
ANOTHER_PATH = (
    "Code that runs in only one of the two, as under `replaying()` or in a debugger, has to use detached tensors. "
    f"{_STATE} If the layer gets a tensor as an argument and also holds it, attention no longer finds that "
    f"`key is value`: pass it as an argument in both places. {_ROUNDING} {LAST_RESORT}"
)
BELOW_AUTOGRAD = (
    "cannot be replayed, since a tensor that it saved was asked for inside `__torch_dispatch__`, where autograd "
    "records nothing. If a selective checkpoint is around the layer, give that `respect_saved_tensors_hooks=False`."
)
COMPILED = (
    "The layer has compiled code, and Dynamo may have run another graph than in forward, or none. "
    "`TORCH_LOGS=recompiles` shows why. Compile with `dynamic=False`, raise Dynamo's `recompile_limit`, "
    "and do not reset the compiler before backward. A device's own thread may not see the new limit, so on one, "
    "call backward under `torch.autograd.set_multithreading_enabled(False)`. "
)
HOOKS = (
    "The layer has hooks. A replay runs them again, even those that were removed since, with their variables as they "
    "are now, and an inverse runs them with gradients off outside `reuse`. Have a hook skip its effects while "
    "`invtorch.replaying()` is true, or run forward under `invtorch.disabled()`. "
)
GRADIENT_OF_REUSE = (
    "If the layer takes the gradient of what `reuse` returns, move `autograd.grad` into the function that it gives to "
    "`reuse`. "
)
BUILT_IN = f"The error may come from a later layer of the chain. {_ROUNDING} {_STATE} {LAST_RESORT}"
_REDUCED = "In 16 bits, rounding is the likely cause. An `InvertibleSequential` of `exact=True` couplings has none."
_NOT_FINITE = (
    "It has an inf or a NaN. If the layer means to put one in its output, as a mask does, set `invertible=False` on it."
)
_NOT_DETERMINISTIC = (
    "`exact=True` and converted blocks need code that gives the same bits for the same input, and this is not "
    "deterministic. Draw random numbers from PyTorch, and try `torch.use_deterministic_algorithms(True)`. "
    "`torch.backends.cudnn.benchmark` picks kernels anew on each thread, so switch it off, or call backward under "
    "`torch.autograd.set_multithreading_enabled(False)`. A fused optimizer's step before backward has this effect too."
)
_OVERFLOWED = (
    "forward left an inf or a NaN in its stream, and no input can be rebuilt from that. So gradients may be NaN where "
    "plain autograd's are not, and the layers before it go unchecked. If the value is meant, as in a mask, set "
    "`invertible=False` on the layer, or give the chain a `tolerance`."
)
_UNCHECKED = (
    "had an inf or a NaN in forward, so it cannot be checked. Its values and the gradients may be wrong. Remove the "
    "overflow, or if the value is meant, set `keep_input=True` on the layer."
)
RANKS_MAY_PART = (
    "Under a `tolerance`, each rank decides by its own data whether to run layers again, and these communicate with "
    "other ranks (sharded weights, or SyncBatchNorm). If the ranks decide differently, backward hangs or raises. Set "
    "`tolerance=None`, or shard only the chain or the loop as a whole, and normalise within a rank."
)

# The error of the latest warning, by the first layer of a run and then by kind, so that no kind silences another
_warned = WeakIdKeyDictionary()

_overflows_in_float16 = itertools.count()  # in this process. It gives 0 first, so the first one is silent.


class Observer(Protocol):
    """Is told what the steps do. Reconstruction errors go to it, and are neither warned of nor raised."""

    def ran(self, bijection: Any, recomputed: int) -> None: ...  # in bytes

    def ran_inside(self, layer: Any, outer: Any) -> None: ...  # a step of `outer`, and so as plain autograd

    def kept(self, layer: Any, reason: str, tensors: Sequence[Any]) -> None: ...

    def returned(self, layer: Any, tensors: Sequence[Any], streams: Sequence[Any]) -> None: ...  # at a run's end

    def rebuilt(self, layer: Any, error: float, is_off: bool) -> None: ...  # `is_off`: it would be reported

    def gave_up(self, layer: Any, is_reduced: bool) -> None: ...  # on its inverse, under a tolerance


class Gauge:
    """The scale and the precision that a run's errors are measured against. Runs that feed each other share one."""

    sharers: weakref.WeakSet[Gauge] | None = None  # all that have its lock, once there are several
    is_collective = False  # whether a replay of one of its steps may communicate with other ranks
    first_layer: weakref.ref[Any] | None = None  # weakly, since the graph holds this after backward too

    def __init__(self) -> None:
        self.lock = threading.RLock()  # for replays of its runs, which a read on another thread may also ask for
        self.dtypes: set[torch.dtype] = set()  # of its streams, of its activations and of autocast
        self.rounds_products = False  # as TF32 does
        self.fingerprints: list[Fingerprint] = []  # of the streams that `scale` has not counted yet
        self._scale = 0.0

    def share_lock(self, other: Gauge) -> None:
        """Gives two gauges one lock. A run has taken streams from both, so a replay of either may replay that run."""
        # The smaller group joins the larger, so that a long graph is not gone through at each of its steps.
        guest, host = sorted((self, other), key=lambda gauge: len(gauge.sharers or ()))
        host.sharers = host.sharers or weakref.WeakSet([host])
        for each in guest.sharers or [guest]:
            each.lock, each.sharers = host.lock, host.sharers
            host.sharers.add(each)

    def scale(self) -> float:
        """The typical size of an element of the largest stream."""
        sizes = [each.magnitude() for each in self.fingerprints]
        self._scale, self.fingerprints = max([self._scale, *filter(math.isfinite, sizes)]), []
        return self._scale

    def has_16_bits(self) -> bool:
        return torch.float16 in self.dtypes or torch.bfloat16 in self.dtypes

    def is_reduced(self) -> bool:
        return self.rounds_products or self.has_16_bits()


class Check(NamedTuple):
    """A comparison that did not pass the quick test, and waits for a judge."""

    layer: Any
    gauge: Gauge
    options: Options  # of the run
    what: str
    expected: Any  # a `Fingerprint` or a `Sample`
    actual: Any
    sources: Sequence[Fingerprint]  # of the outputs that `actual` was rebuilt from
    suspect: str  # a cause other than rounding that the step knows of, if any
    advice: str
    is_in_loop: bool
    uses_run_scale: bool = True

    def error_by_own_size(self) -> float:
        """The error against the input's own size, which later streams may dwarf, or `SMALLEST` if that is larger.

        It is 0 for an input of zeros, which has no size, and in a loop, whose state often starts near zero.
        """
        return 0 if self.is_in_loop or not self.expected.length else self.expected.error(self.actual, SMALLEST)


class _Finding(NamedTuple):
    check: Check
    error: float
    is_by_own_size: bool


class Judge:
    """Judges the checks of one backward pass. It raises at once, and warns at the end, once for each run."""

    passes_below = STREAM_LIMIT  # without a closer look

    def __init__(self) -> None:
        self.checks: list[Check] = []
        self.overflowed = False  # forward did, so no step before that one can be rebuilt
        self.failures: dict[Gauge, str] = {}  # the message for each run that is too far off
        self.to_raise: str | None = None  # the first of those, until it is raised
        self._waiting: list[tuple[Gauge, Callable[[], None]]] = []  # for the verdict on `checks`
        self._findings: dict[Gauge, list[_Finding]] = {}
        self._unchecked: Check | None = None  # of an input that overflowed, although the outputs did not

    def compare(self, step: Any, what: str, expected: Summary, actual: Summary, advice: str) -> None:
        """Notes a comparison that the replay of `step` calls for, unless it plainly passes."""
        run = step.run
        if run.options.observer is None and expected.agrees_with(actual, self.passes_below):
            return
        is_unmarked = step.random_before and step.inverts and step.draws_outside_reuse()
        suspect = "The layer drew random numbers outside `reuse`." if is_unmarked else ""
        sources = [*filter(None, run.ends)] if step.inverts else ()
        is_in_loop = step.bijection.pace is not None
        check = Check(step.layer, run.gauge, run.options, what, expected, actual, sources, suspect, advice, is_in_loop)
        self.checks.append(check)

    def is_excused_by_scale(self, check: Check, actual: Fingerprint) -> bool:
        """Whether `check` is about `actual`, which is far off for its own size but not for that of the run."""
        if check.actual is not actual or actual.pending is not None or not check.expected.error(actual) > FAR_OFF:
            return False
        return check.expected.error(actual, check.gauge.scale()) <= RAISE_ABOVE

    def when_passed(self, gauge: Gauge, action: Callable[[], None]) -> None:
        """Takes `action` once the checks so far are judged, unless its run fails one or forward overflowed."""
        if self.checks:
            self._waiting.append((gauge, action))
        elif not (self.overflowed or gauge in self.failures):
            action()

    def summaries(self) -> list[Summary]:
        """All that has to be read to judge the checks so far."""
        streams = [each for gauge in {check.gauge for check in self.checks} for each in gauge.fingerprints]
        return [*streams, *(each for check in self.checks for each in (check.expected, check.actual, *check.sources))]

    def judge(self, may_wait: bool) -> None:
        """Judges the checks so far, and raises if one fails. Without `may_wait`, it skips that if it would wait."""
        if not may_wait and self.checks[-1].actual.pending is not None:
            return
        self.settle()
        message, self.to_raise = self.to_raise, None
        if message is not None:
            raise InversionError(message)

    def settle(self) -> None:
        """Judges the checks so far, and leaves the raising to `judge`. After Ctrl-C, a second call finishes the job."""
        fetch(self.summaries())
        for check in self.checks:
            self.decide(check)
        self.checks = []
        while self._waiting:
            self.when_passed(*self._waiting[0])
            del self._waiting[0]

    def decide(self, check: Check) -> None:
        if not self.overflowed and check.options.tolerance is None and any(each.overflowed for each in check.sources):
            self.overflowed = True
            # In float16, `GradScaler` skips a step that overflows. If that comes again, it may skip every step.
            is_float16 = torch.float16 in check.gauge.dtypes
            if check.options.observer is None and (not is_float16 or next(_overflows_in_float16)):
                warn(f"{describe_once(check.layer)}: {_OVERFLOWED}")
        if self.overflowed:
            return
        if type(check.expected) is Fingerprint and check.expected.overflowed:
            is_rebuilt_input = check.sources and check.advice is not REUSE and check.options.tolerance is None
            if is_rebuilt_input and check.options.observer is None:
                self._unchecked = check
            return
        is_reduced, is_activation = check.gauge.is_reduced(), isinstance(check.expected, Sample)
        is_by_own_size = False
        # `error` decides whether to warn. `certain`, the part that rounding cannot explain, decides whether to raise.
        if is_activation:
            if check.expected.agrees_with(check.actual, limit := activation_limit(check.gauge, STREAM_LIMIT)):
                return
            error = check.expected.error(check.actual)
            # Rounding alone can throw one far off in reduced precision, or where a loop starts at rest.
            certain = 0 if is_reduced else check.expected.error(check.actual, with_early=False)
            is_off = error > limit
        else:
            scale = check.gauge.scale() if check.uses_run_scale else 0
            error = certain = check.expected.error(check.actual, scale)
            is_off = error > (REDUCED_STREAM_LIMIT if is_reduced else self.passes_below) or _differs_in_bits(check)
            passes_at_any_size = error * scale <= SMALLEST * STREAM_LIMIT  # as most do, which spares a second look
            if not (is_off or passes_at_any_size):
                error = check.error_by_own_size()
                is_off = is_by_own_size = error > activation_limit(check.gauge, STREAM_LIMIT)
                check = check._replace(what=f"{check.what} measured against its own size,")
        if check.options.observer is not None:
            if check.sources and not is_activation:
                check.options.observer.rebuilt(check.layer, check.expected.error(check.actual), is_off)
        elif is_off:
            if certain > (RAISE_ABOVE_IF_SUSPECT if check.suspect else RAISE_ABOVE):
                if check.gauge not in self.failures:  # The others follow from it, and a message is slow to make.
                    self.failures[check.gauge] = _message(check, error)
                self.to_raise = self.to_raise or self.failures[check.gauge]
            else:
                self._findings.setdefault(check.gauge, []).append(_Finding(check, error, is_by_own_size))

    def warn(self) -> None:
        findings, self._findings = self._findings, {}
        unchecked, self._unchecked = self._unchecked, None
        if unchecked is not None:
            warn(f"{describe_once(unchecked.layer)}: {unchecked.what} {_UNCHECKED}")
        for gauge, found in findings.items():
            check, error, is_by_own_size = _worst([each for each in found if not each.is_by_own_size] or found)
            if is_news(gauge, error, "own size" if is_by_own_size else "run"):
                warn(_message(check, error))


def activation_limit(gauge: Gauge, stream_limit: float) -> float:
    return max(100 * stream_limit, REDUCED_ACTIVATION_LIMIT if gauge.is_reduced() else 0)


def is_news(gauge: Gauge, error: float, kind: str) -> bool:
    """Whether the run is due a warning: the first of its `kind`, or one whose error has grown tenfold."""
    if (layer := gauge.first_layer and gauge.first_layer()) is not None:
        earlier = _warned.setdefault(layer, {})
        if error <= 10 * earlier.get(kind, -1):
            return False
        earlier[kind] = error
    return True


def warn(message: str) -> None:
    warnings.warn(message, InversionWarning, stacklevel=3)


def _differs_in_bits(check: Check) -> bool:
    return isinstance(check.expected, Fingerprint) and check.expected.differs_in_bits(check.actual)


def _worst(findings: list[_Finding]) -> _Finding:
    """Picks the layer to name. An error passes on to all earlier layers, so that is the one that added the most."""
    if _differs_in_bits(findings[0].check):
        return findings[0]
    # Streams and activations are measured differently. The kind that went wrong first is nearer the cause.
    findings = [each for each in findings if type(each.check.expected) is type(findings[0].check.expected)]
    worst, most_added, largest = findings[0], 0.0, 0.0
    for finding in findings:
        if finding.error - largest > most_added:
            worst, most_added = finding, finding.error - largest
        largest = max(largest, finding.error)
    return worst._replace(error=largest)


def _message(check: Check, error: float) -> str:
    name, cause = describe_with_cause(check.layer)
    likeliest = _REDUCED if check.gauge.has_16_bits() else ""
    advice = [_NOT_FINITE * math.isinf(error), check.suspect or likeliest, check.advice]
    if _differs_in_bits(check):
        advice = [_NOT_DETERMINISTIC, _STATE, LAST_RESORT]
    elif cause:
        advice = [cause, "If that does not help, look for another cause.", *advice]
    verb = "may be" if isinstance(check.expected, Sample) and check.expected.early else "are"
    return (
        f"{name}: {check.what} differs from forward's, with a relative error of up to {error:.3g} "
        f"({error:.{1 if error > 0.01 else 3}%}), so gradients {verb} off too. {' '.join(filter(None, advice))}"
    )
