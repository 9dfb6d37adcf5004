"""Measures what invertible training saves and costs on one model, and says what to do."""

from __future__ import annotations

import math
import statistics
import textwrap
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from . import _advice, _engine, _meter
from ._module import Composite, InvertibleModule
from ._observer import LayerReport, Observer
from ._probe import Step
from ._sequential import InvertibleSequential

_MODES: dict[str, dict[str, bool]] = {
    "plain": {"is_disabled": True},
    "checkpoint": {"invertible": False},
    "invertible": {},
}
_TIMED_STEPS = 3


@dataclass(repr=False)
class Diagnosis:
    """The result of `diagnose`. It prints as a table, the layers and the advice; `summary()` is the table alone."""

    peak_bytes: dict[str, int] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)
    gradient_errors: dict[str, float] = field(default_factory=dict)
    layers: dict[str, LayerReport] = field(default_factory=dict)
    advice: list[str] = field(default_factory=list)

    @property
    def gradient_error(self) -> float:
        """The relative distance between the invertible mode's gradients and plain autograd's."""
        return self.gradient_errors["invertible"]

    def summary(self) -> str:
        rows = [
            f"{mode:<12}{peak / 2**20:>10.2f}{self.seconds[mode] * 1000:>10.1f}{self.gradient_errors[mode]:>16.1e}"
            for mode, peak in self.peak_bytes.items()
        ]
        return "\n".join([f"{'mode':<12}{'peak MiB':>10}{'step ms':>10}{'gradient error':>16}", *rows])

    def __repr__(self) -> str:
        width = max(map(len, ["layer", *self.layers]))
        rows = [
            f"{name:<{width}}  {'-' if each.error is None else f'{each.error:.1e}':>20}  {each.kept or ''}".rstrip()
            for name, each in self.layers.items()
        ]
        header = f"{'layer':<{width}}  reconstruction error  input kept because"
        layers = "\n".join([header, *rows]) if rows else "No layer was checkpointed."
        return "\n\n".join([self.summary(), layers, *(textwrap.fill(each, 100) for each in self.advice)])


def _length(tensors: Iterable[Tensor]) -> float:
    return math.hypot(*(float(each.norm()) for each in tensors))


def _distance(expected: dict[int, Tensor], actual: dict[int, Tensor]) -> float:
    differences = (
        each - expected[key] if key in actual and key in expected else each for key, each in (expected | actual).items()
    )
    return _length(differences) / (_length(expected.values()) or 1.0)


def diagnose(
    model: Callable[..., Any], *inputs: Any, loss: Callable[[Any], Tensor] | None = None, **context: Any
) -> Diagnosis:
    """Measures one training step as plain autograd, with ordinary checkpointing, and as `model` is set up.

    `model` is a module, or a function such as one that calls `scan`. The result says what holds the peak, what would
    free the inputs that were kept, and whether another method would serve better.

    Memory is the allocator's peak over forward and backward, beyond the parameters, their gradients and the
    inputs. `loss` maps the model's output to a scalar. The default is its mean square, and for the gradient error
    a sum with random weights. A wrong inverse shows in the result and does not raise. The model, its gradients,
    the inputs and the random stream stay as they were, at the price of a temporary copy of the parameters.

    >>> import torch
    >>> from torch import nn
    >>> from invtorch import InvertibleSequential
    >>> from invtorch.nn import AdditiveCoupling
    >>> net = InvertibleSequential(*(AdditiveCoupling(nn.Linear(8, 8), nn.Linear(8, 8)) for _ in range(16)))
    >>> result = diagnose(net, torch.randn(256, 16))
    >>> result.peak_bytes["invertible"] < result.peak_bytes["plain"] / 3
    True
    """
    if not callable(model):
        raise TypeError(f"diagnose takes an nn.Module or a function, and its inputs, not a {type(model).__name__}.")
    step, result = Step(model, inputs, context, loss), Diagnosis()
    with step.apart(is_disabled=True):
        expected = step.gradients()
    for mode, options in _MODES.items():
        observer = Observer(step.modules)  # Only the last mode's is read. The others keep a wrong inverse from raising.
        with step.apart(observer=observer, **options):
            gradients = step.gradients()
            result.peak_bytes[mode] = step.measure(_meter.peak_bytes)
            times = [step.measure(_meter.seconds) for _ in range(_TIMED_STEPS)]
        result.seconds[mode] = statistics.median(times)
        result.gradient_errors[mode] = _distance(expected, gradients)
    result.layers = observer.reports
    for _, layer in step.modules:
        if isinstance(layer, InvertibleModule) and not layer.checkpoint:
            result.layers[observer.name(layer)] = LayerReport(kept=_engine.reasons.NO_CHECKPOINT)
    as_it_is = _advice.Trial("", 0, result.gradient_error, observer.complaint, result.gradient_errors["plain"])
    result.advice = _advise(step, result, as_it_is)
    return result


def _advise(step: Step, result: Diagnosis, as_it_is: _advice.Trial) -> list[str]:
    counts = step.take_census()
    # The census is of a second step. What only the first kept, as it initialised a layer, needs no advice.
    unchecked = {name: each for name, each in result.layers.items() if each.kept is _engine.reasons.NO_CHECKPOINT}
    reports = (counts.reports | unchecked).items()
    reasons = {name: each.kept for name, each in reports if each.kept and each.kept is not _engine.reasons.NESTED}
    sizes, switched_off = counts.kept_bytes.copy(), Counter[str]()
    for name, reason in reasons.items():
        if reason is _engine.reasons.NO_CHECKPOINT:
            saved = counts.saved_within(name)
            sizes[name] = saved.total()
            switched_off |= saved  # a union, since a chain includes its layers
        elif reason is _engine.reasons.GAINS_NOTHING:
            sizes[name] = counts.saved_within(name).total()
    stored = counts.stored[_engine.reasons.LOST] + counts.stored[_engine.reasons.EDITED]
    avoidable = counts.avoidable + stored + switched_off.total()
    avoidable += counts.left_over.total() + counts.direct.total()
    for name, number in counts.recomputed.most_common(1):  # A composite layer would make several steps of that one.
        avoidable += number * any(isinstance(each, Composite) for each in counts.nested.get(name, {}).values())
    advice = [_advice.about_the_peak(result.peak_bytes["invertible"], counts)]
    advice += _advice.about_kept_inputs(reasons, sizes)
    if math.isnan(as_it_is.noise):
        return [*advice, _advice.NOT_FINITE]
    advice += _advice.about_noise(as_it_is.noise)
    if not (result.layers or counts.reports or counts.direct):
        return [*advice, _advice.NO_LAYER]
    if as_it_is.is_sound() and {each.kept for each in counts.reports.values()} == {_engine.reasons.NO_CHEAP_INVERSE}:
        return [*advice, _advice.about_a_flow_without_inverses(result.peak_bytes)]
    trials, untried = ([], []) if as_it_is.is_sound() else _try_remedies(step, as_it_is.noise)
    return [*advice, *untried, _advice.about_the_method(result.peak_bytes, avoidable, as_it_is, trials)]


def _try_remedies(step: Step, noise: float) -> tuple[list[_advice.Trial], list[str]]:
    """The trials, and a paragraph for each that the model refuses."""
    modules: list[Any] = [each for _, each in step.modules]
    couplings = [each for each in modules if getattr(each, "_can_be_exact", False)]

    def measure(remedy: str, exact: list[Any], **options: Any) -> _advice.Trial:
        found, observer = [], Observer(step.modules)
        for mode in {"is_disabled": True}, options:
            with step.apart(observer=observer, **mode):
                for layer in exact:
                    layer.exact = True  # for this block only
                found.append(step.gradients())
                peak = step.measure(_meter.peak_bytes) if mode is options else 0
        useless_inverse = "" if exact else observer.useless_inverse
        return _advice.Trial(remedy, peak, _distance(*found), observer.complaint, noise, useless_inverse)

    has_layers = any(isinstance(each, InvertibleModule) for each in modules)
    needs_chain = has_layers and not any(isinstance(each, InvertibleSequential) for each in modules)
    where = "a new `InvertibleSequential` around the layers" if needs_chain else "an `InvertibleSequential` or a `scan`"
    trials = [measure(f"`tolerance=1e-5` on {where}", [], tolerance=1e-5)]
    if not all(layer.exact for layer in couplings):
        try:
            trials.append(measure("`exact=True` on the additive couplings", couplings))
        except (RuntimeError, TypeError) as error:
            return trials, [_advice.about_refused_exactness(error)]
    return trials, []
