"""A training step that leaves its model as it was, and what the engine tells about it."""

from __future__ import annotations

import contextlib
import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from . import _engine
from ._compare import fresh_leaf


@dataclass
class LayerReport:
    error: float | None = None  # the largest relative error of a rebuilt input
    kept: str | None = None  # why an input was kept


class Observer:
    """Collects what the engine tells of each layer. With a `census`, it counts bytes too."""

    def __init__(self, model: Any, reports: dict[str, LayerReport], census: _engine.Census | None = None) -> None:
        self.paths = {id(module): path for path, module in modules_of(model)}
        self.reports, self.census = reports, census
        self.drifts = False  # whether backward would report that
        self.recomputed: Counter[str] = Counter()
        self.kept_bytes: Counter[str] = Counter()
        self.outside: Counter[str] = Counter()

    def _name(self, layer: Any) -> str:
        return f"{self.paths.get(id(layer), '')} {_engine.public_name(layer)}".strip()

    def _report(self, layer: Any) -> LayerReport:
        return self.reports.setdefault(self._name(layer), LayerReport())

    def ran(self, layer: Any, recomputed: int) -> None:
        self._report(layer)
        self.recomputed |= Counter({self._name(layer): recomputed})

    def kept(self, layer: Any, reason: str, tensors: Sequence[Tensor]) -> None:
        report = self._report(layer)
        report.kept = report.kept or reason
        if self.census is not None:
            self.kept_bytes[self._name(layer)] += sum(map(self.census.count, tensors))

    def saved_outside(self, size: int) -> None:
        """Charges it to the module that is running. Hooks would tell that too, but they end a run."""
        frame = inspect.currentframe()
        while frame is not None and id(frame.f_locals.get("self")) not in self.paths:
            frame = frame.f_back
        self.outside["the loss, or a function" if frame is None else self._name(frame.f_locals["self"])] += size

    def rebuilt(self, layer: Any, error: float, is_off: bool) -> None:
        self.drifts |= is_off
        report = self._report(layer)
        report.error = max(report.error or 0.0, error)


def modules_of(model: Any) -> list[tuple[str, nn.Module]]:
    """With their paths. Those of a function are the modules that its variables name."""
    if isinstance(owner := getattr(model, "__self__", model), nn.Module):
        return list(owner.named_modules())
    found = inspect.getclosurevars(model) if inspect.isfunction(model) else None
    variables = {**found.globals, **found.nonlocals} if found else {}
    roots = {name: each for name, each in variables.items() if isinstance(each, nn.Module)}
    return [pair for name, root in roots.items() for pair in root.named_modules(prefix=name)]


class Step:
    """Forward and backward, on copies of the inputs."""

    def __init__(self, model: Any, inputs: Any, context: Any, loss: Callable[[Any], Tensor]) -> None:
        self.model, self.arguments, self.loss = model, (inputs, context), loss
        tensors = [*_engine.tensors_in(self.arguments), *self.weights()]
        self.device = next((each.device for each in tensors if not each.is_cpu), torch.device("cpu"))
        self.leaves: list[Tensor] = []

    def weights(self) -> list[Tensor]:
        if isinstance(self.model, nn.Module):
            return list(self.model.parameters())
        held = {id(each): each for _, each, _ in _engine.held_tensors(self.model) if each.is_leaf}
        return list(held.values())

    @contextlib.contextmanager
    def apart(self, **options: Any) -> Iterator[None]:
        """A block that runs with the engine's `options`, and leaves the model as it was."""
        with _engine.sandbox(self.model, self.loss, *self.arguments), torch.enable_grad(), _engine.scope(**options):
            for weight in self.weights():
                weight.grad = None
            yield

    def prepare(self) -> Callable[[], None]:
        inputs, context = self._fresh_arguments()

        def step() -> None:
            value = self.loss(self.model(*inputs, **context))
            with torch.autocast(value.device.type, enabled=False):
                value.backward()

        return step

    def _fresh_arguments(self) -> Any:
        arguments = _engine.map_leaves(fresh_leaf, self.arguments)
        self.leaves = _engine.tensors_in(arguments)
        return arguments

    def gradients(self) -> list[Tensor]:
        self.prepare()()
        grads = [each.grad for each in (*self.weights(), *self.leaves) if each.grad is not None]
        return [each.to("cpu", torch.promote_types(each.dtype, torch.float32), copy=True) for each in grads]

    def take_census(self) -> Observer:
        """Of a second forward pass, since the first may initialise a layer."""
        with self.apart(observer=Observer(self.model, {})):
            self.prepare()()
            inputs, context = self._fresh_arguments()
            census = _engine.Census([*self.leaves, *(each for _, each, _ in _engine.held_tensors(self.model))])
            observer = Observer(self.model, {}, census)
            with _engine.scope(observer=observer), census.of_plain_autograd(observer.saved_outside):
                self.loss(self.model(*inputs, **context))
        return observer
