"""Measures what invertible training saves and costs on one model."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from . import _engine, _meter
from ._compare import fresh_leaf
from ._module import InvertibleModule

_MODES: dict[str, dict[str, bool]] = {
    "plain": {"is_disabled": True},
    "checkpoint": {"invertible": False},
    "invertible": {},
}
_TIMED_STEPS = 3


@dataclass
class LayerReport:
    error: float | None = None  # the largest relative error of a rebuilt input
    kept: str | None = None  # why an input was kept


@dataclass(repr=False)
class Diagnosis:
    """The result of `diagnose`. It prints as a table; `summary()` is the table without the layers."""

    peak_bytes: dict[str, int] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)
    gradient_errors: dict[str, float] = field(default_factory=dict)
    layers: dict[str, LayerReport] = field(default_factory=dict)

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
        return "\n".join([self.summary(), "", *([header, *rows] if rows else ["No layer was checkpointed."])])


class _Observer:
    def __init__(self, model: nn.Module, reports: dict[str, LayerReport]) -> None:
        self.names = {id(module): name for name, module in model.named_modules()}
        self.reports = reports

    def _report(self, layer: Any) -> LayerReport:
        kind = _engine.public_name(layer)
        return self.reports.setdefault(f"{self.names.get(id(layer), '')} {kind}".strip(), LayerReport())

    def ran(self, layer: Any, kept: str | None) -> None:
        report = self._report(layer)
        report.kept = report.kept or kept

    def rebuilt(self, layer: Any, error: float) -> None:
        report = self._report(layer)
        report.error = max(report.error or 0.0, error)


def _mean_square(output: Any) -> Tensor:
    terms = [each.abs().float().square().mean() for each in _engine.tensors_in(output) if each.requires_grad]
    if not terms:
        raise ValueError("No output of the model needs a gradient, so there is no training step to measure.")
    return torch.stack(terms).sum()


def _distance(expected: list[Tensor], actual: list[Tensor]) -> float:
    difference = math.hypot(*(float((a - b).norm()) for a, b in zip(actual, expected, strict=True)))
    return difference / (math.hypot(*(float(each.norm()) for each in expected)) or 1.0)


def diagnose(model: nn.Module, *inputs: Any, loss: Callable[[Any], Tensor] | None = None, **context: Any) -> Diagnosis:
    """Measures one training step as plain autograd, with ordinary checkpointing, and as `model` is set up.

    Memory is the allocator's peak over forward and backward, beyond the parameters, their gradients and the
    inputs. `loss` maps the model's output to a scalar; the default is its mean square. A wrong inverse shows
    in the result and does not raise. The model, its gradients, the inputs and the random stream stay as they
    were, at the price of a temporary copy of the parameters.

    >>> from invtorch import InvertibleSequential
    >>> from invtorch.nn import AdditiveCoupling
    >>> net = InvertibleSequential(*(AdditiveCoupling(nn.Linear(8, 8), nn.Linear(8, 8)) for _ in range(16)))
    >>> result = diagnose(net, torch.randn(256, 16))
    >>> result.peak_bytes["invertible"] < result.peak_bytes["plain"] / 3
    True
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"diagnose takes an nn.Module and its inputs, not a {type(model).__name__}.")
    tensors = [*_engine.tensors_in((inputs, context)), *model.parameters()]
    device = next((each.device for each in tensors if not each.is_cpu), torch.device("cpu"))
    result = Diagnosis()
    observer = _Observer(model, result.layers)
    for layer in model.modules():
        if isinstance(layer, InvertibleModule) and not layer.checkpoint:
            observer.ran(layer, "`checkpoint=False`")
    expected: list[Tensor] | None = None
    for mode, options in _MODES.items():
        with _engine.sandbox(model, loss, inputs, context), torch.enable_grad():
            step = _Step(model, inputs, context, loss or _mean_square)
            # Only the last mode is reported on, but no mode may raise for a reconstruction error.
            with _engine.scope(observer=_Observer(model, {}) if options else observer, **options):
                gradients = step.gradients()
                result.peak_bytes[mode] = _meter.peak_bytes(step.prepare(), device)
                times = [_meter.seconds(step.prepare(), device) for _ in range(_TIMED_STEPS)]
        expected = gradients if expected is None else expected
        result.seconds[mode] = statistics.median(times)
        result.gradient_errors[mode] = _distance(expected, gradients)
    return result


class _Step:
    """Forward and backward, on copies of the inputs."""

    def __init__(self, model: nn.Module, inputs: Any, context: Any, loss: Callable[[Any], Tensor]) -> None:
        self.model, self.arguments, self.loss = model, (inputs, context), loss
        self.leaves: list[Tensor] = []
        model.zero_grad()

    def prepare(self) -> Callable[[], None]:
        inputs, context = _engine.map_leaves(fresh_leaf, self.arguments)
        self.leaves = _engine.tensors_in((inputs, context))

        def step() -> None:
            value = self.loss(self.model(*inputs, **context))
            with torch.autocast(value.device.type, enabled=False):
                value.backward()

        return step

    def gradients(self) -> list[Tensor]:
        self.prepare()()
        grads = [each.grad for each in (*self.model.parameters(), *self.leaves) if each.grad is not None]
        return [each.to("cpu", torch.promote_types(each.dtype, torch.float32), copy=True) for each in grads]
