"""Collects what the engine tells `diagnose` about each layer."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

from torch import Tensor, nn

from . import _engine
from ._module import InvertibleModule

_PLAIN_METHODS = "function", "inverse", "log_det", "function_and_log_det", "inverse_and_log_det"
_FEW = 2  # Up to this many left-over outputs get no advice, since a model of a few stages has them by design.


@dataclass
class LayerReport:
    error: float | None = None  # the largest relative error of a rebuilt input
    kept: str | None = None  # why an input was kept


class Observer:
    """Collects what the engine says about each layer. With a `census`, it counts bytes too."""

    def __init__(self, modules: Sequence[tuple[str, nn.Module]], census: _engine.Census | None = None) -> None:
        self.paths, self.census = {id(module): path for path, module in modules}, census
        self.reports: dict[str, LayerReport] = {}
        self.complaint = ""  # what backward would report
        self.useless_inverse = ""  # the layer whose inverse it has given up on, unless 16 bits or TF32 explain that
        self.recomputed: Counter[str] = Counter()
        self.has_exact_couplings = False
        self.stretches: dict[str, bool] = {}  # whether each loop of several turns to a step has an inverse
        self.nested: dict[str, dict[str, Any]] = {}  # the layers that ran inside each layer's steps, by their names
        self.kept_bytes: Counter[str] = Counter()
        self.avoidable = 0  # bytes kept for a reason that has a fix, even if plain autograd saves them too
        self._avoidable = _engine.Census(census.given if census else ())
        self.outside: Counter[str] = Counter()
        self.direct: Counter[str] = Counter()  # what `function` and the like save if they are called directly
        self.stored: Counter[str] = Counter()  # by the reason
        self.left_over: Counter[str] = Counter()  # the bytes of outputs that no later layer has dropped
        self.unexplained = 0  # the bytes that forward leaves allocated, beyond all these and its result
        self._bijections: list[_engine.Bijection] = []

    def name(self, layer: Any) -> str:
        return f"{self.paths.get(id(layer), '')} {_engine.public_name(layer)}".strip()

    def _report(self, layer: Any) -> LayerReport:
        return self.reports.setdefault(self.name(layer), LayerReport())

    def ran(self, bijection: _engine.Bijection, recomputed: int) -> None:
        self._report(bijection.layer)
        self.recomputed |= Counter({self.name(bijection.layer): recomputed})
        self.has_exact_couplings |= getattr(bijection.layer, "exact", None) is True
        if bijection.log is not None:
            self.stretches[self.name(bijection.layer)] = bijection.pace is not None
        if self.census is not None:
            self._bijections.append(bijection)

    def ran_inside(self, layer: Any, outer: Any) -> None:
        if layer is not outer:
            self.nested.setdefault(self.name(outer), {})[self.name(layer)] = layer
            self.reports.setdefault(self.name(layer), LayerReport(kept=_engine.reasons.NESTED))

    def kept(self, layer: Any, reason: str, tensors: Sequence[Tensor]) -> None:
        report = self._report(layer)
        report.kept = report.kept or reason
        if self.census is not None:
            self.kept_bytes[self.name(layer)] += sum(map(self.census.count, tensors))
            if _engine.reasons.FIXES[reason]:
                self.avoidable += sum(map(self._avoidable.count, tensors))

    def returned(self, layer: Any, tensors: Sequence[Tensor], streams: Sequence[Any]) -> None:
        if self.census is not None:
            _engine.mark_outputs(self.name(layer), tensors, streams)

    def saved_outside(self, size: int) -> None:
        """Charges it to the module that is running. Hooks would tell that too, but they end a run."""
        if _engine.backward_id() != -1:
            self.outside["a gradient taken with `create_graph=True`"] += size
            return
        # To read this frame's own `f_locals` would make a cycle, which would hold all the callers' tensors.
        frame = inspect.currentframe().f_back  # type: ignore[union-attr]
        if (method := self._called_directly(frame)) is not None:
            self.direct[method] += size
            return
        while frame is not None and id(frame.f_locals.get("self")) not in self.paths:
            frame = frame.f_back
        self.outside["the loss, or a function" if frame is None else self.name(frame.f_locals["self"])] += size

    def _called_directly(self, frame: FrameType | None) -> str | None:
        """The method of an invertible layer that is running, unless that is `forward`."""
        outermost = None
        while frame is not None:
            if frame.f_code is InvertibleModule.forward.__code__:
                return None
            if frame.f_code.co_name in _PLAIN_METHODS and isinstance(frame.f_locals.get("self"), InvertibleModule):
                outermost = f"`{frame.f_code.co_name}` of {self.name(frame.f_locals['self'])}"
            frame = frame.f_back
        return outermost

    def saved_within(self, name: str) -> Counter[str]:
        """The part of `outside` that the layer of that name and its subnetworks saved."""
        path = name.rpartition(" ")[0]
        prefixes = (f"{path} ", f"{path}.") if path else ""
        return Counter({each: size for each, size in self.outside.items() if each.startswith(prefixes)})

    def count_the_rest(self, result: Any, allocated: int) -> None:
        """Completes the census, after a forward that has returned `result` and has left `allocated` bytes."""
        assert self.census is not None
        count = self.census.count
        while self._bijections:  # On a device, a step learns only at the end of its run what it has to store.
            for reason, tensors in self._bijections.pop().stored().items():
                self.stored[reason] += sum(map(count, _engine.tensors_in(tensors)))
        tensors = _engine.tensors_in(result)
        returned = sum(map(count, tensors))
        sizes = [(name, count(each), is_followed) for name, each, is_followed in _engine.left_over(tensors)]
        breaks = [(name, size) for name, size, is_followed in sizes if size and is_followed]
        for name, size in breaks if len(breaks) > _FEW else ():
            self.left_over[name] += size
        named = self.kept_bytes.total() + self.outside.total() + self.direct.total() + self.stored.total()
        self.unexplained = allocated - named - returned - sum(size for _, size, _ in sizes)

    def rebuilt(self, layer: Any, error: float, is_off: bool) -> None:
        if is_off and not self.complaint:
            self.complaint = "drift"
        report = self._report(layer)
        report.error = max(report.error or 0.0, error)

    def gave_up(self, layer: Any, is_reduced: bool) -> None:
        self.useless_inverse = "" if is_reduced else self.name(layer)
        self.complaint = f"that the inverse of {self.name(layer)} is of no use within the `tolerance`"
