"""`reuse`: calls that the inverse repeats, and so recomputes for backward (rule 3)."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from . import private
from .cell import Cell, View, like_forward
from .compiler import invoke
from .errors import Label
from .fingerprint import Fingerprint, fetch
from .scope import state
from .snapshot import Snapshot
from .tape import Tape

P = ParamSpec("P")
R = TypeVar("R")
_ARGUMENT = "an argument of `reuse`"


def reuse(fn: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
    """Calls `fn`, and marks the call as one that `function` and `inverse` both make on the same values.

    Backward then evaluates it once instead of twice, with the random numbers that it drew in forward.
    Give the same `fn` in both directions: a module or a method, not a new lambda each time.

    >>> import torch, invtorch
    >>> f = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout())
    >>> a, b = invtorch.invertible_checkpoint(
    ...     lambda a, b: (b, a + reuse(f, b)),
    ...     lambda b, y: (y - reuse(f, b), b),
    ...     torch.randn(2, 4), torch.randn(2, 4),
    ... )
    >>> b.sum().backward()
    """
    if torch.compiler.is_compiling():
        return fn(*args, **kwargs)
    handler = state.reuse
    if handler is None:
        return invoke(state.compiler, fn, args, kwargs)
    state.reuse = None  # calls inside this one belong to it
    try:
        return handler(fn, args, kwargs)
    finally:
        state.reuse = handler


def _outline(fn: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Equal for two calls that differ in nothing but the values of their tensors."""

    def outline(value: Any) -> Any:
        if isinstance(value, Tensor):
            return None if value.is_nested else value.shape
        if isinstance(value, (tuple, list)):
            return [outline(item) for item in value]
        if isinstance(value, dict):
            return {key: outline(item) for key, item in value.items()}
        return value if isinstance(value, (int, float, str, slice)) else (id(value), value)

    return fn, outline(args), outline(kwargs)


def _in_order(args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return args, dict(sorted(kwargs.items()))


class Call:
    """One `reuse` call of a frame."""

    def __init__(
        self, label: Label, fn: Any, args: Any, kwargs: dict[str, Any], devices: set[torch.device], rng: bool
    ) -> None:
        self.label, self.tape = label, Tape(label)
        self.outline = _outline(fn, args, kwargs)
        tensors = private.tensors_in(_in_order(args, kwargs))
        views = [View(tensor) for tensor in tensors]
        self.layouts = [view.layout for view in views]
        self.arguments: list[View | Fingerprint] = [*views]
        self.snapshot = Snapshot((fn, *args), kwargs, devices.union(each.device for each in tensors), rng)
        self.result: Any = None  # of the inverse's call, for the rerun
        self.versions: list[int] | None = None  # of the tensors in `result`, if there is one

    def record(self, fn: Any, args: Any, kwargs: dict[str, Any], outer: Snapshot | None) -> Any:
        result = self.tape.record(lambda: invoke(state.compiler, fn, args, kwargs))
        self.snapshot.close(outer)
        return result

    def is_stale(self) -> bool:
        return any(isinstance(each, View) and each.is_stale() for each in self.arguments)

    def shed(self, outputs: dict[Any, Cell], held: set[int | None]) -> None:
        """Lets go of the arguments. One that lies in an output needs no fingerprint."""
        for index, view in enumerate(self.arguments):
            assert isinstance(view, View) and view.cell.value is not None
            storage, tensor = view.layout.storage, view.cell.value
            if storage in outputs and outputs[storage].holds(tensor):
                view.cell = outputs[storage]
            elif storage is not None and storage not in held:
                self.arguments[index] = Fingerprint(tensor)

    def compare(self, args: Any, kwargs: dict[str, Any]) -> list[tuple[Fingerprint, Fingerprint]]:
        """Forward's and the inverse's fingerprints, for each argument that is not plainly the same."""
        pairs = []
        tensors = private.tensors_in(_in_order(args, kwargs))
        for tensor, expected, layout in zip(tensors, self.arguments, self.layouts, strict=True):
            if isinstance(expected, View):
                value = expected.get(self.label, _ARGUMENT)
                if layout.stride is None or (value.data_ptr(), value.stride()) == (
                    tensor.data_ptr(),
                    tensor.stride(),
                ):
                    continue
                expected = Fingerprint(value)
            pairs.append((expected, Fingerprint(layout.arrange(tensor.detach()))))
        return pairs

    def replay(self, fn: Any, args: Any, kwargs: dict[str, Any], fill: bool) -> Any:
        layouts = iter(self.layouts)

        def prepare(tensor: Tensor) -> Tensor:
            layout = next(layouts)
            return like_forward(layout.arrange(tensor.detach()).to(layout.dtype), layout)

        args, ordered = private.map_leaves(prepare, _in_order(args, kwargs))
        kwargs = {key: ordered[key] for key in kwargs}
        return self.snapshot.replay(
            self.label, lambda: self.tape.replay(lambda: invoke(state.compiler, fn, args, kwargs), fill)
        )

    def remember(self, result: Any) -> None:
        self.result, self.versions = result, [private.version(each) for each in private.tensors_in(result)]

    def forget_if_changed(self) -> None:
        """An inverse may work in place on the result, which then serves neither a slot nor the rerun."""
        if self.versions not in (None, [private.version(each) for each in private.tensors_in(self.result)]):
            self.result = self.versions = None
            self.tape.clear()


def take_match(calls: list[Call], fn: Any, args: Any, kwargs: dict[str, Any]) -> Call | None:
    """Removes and returns the one of `calls` that the inverse is repeating."""
    outline = _outline(fn, args, kwargs)
    candidates = [call for call in reversed(calls) if call.outline == outline]
    if not candidates:
        return None

    def distance(call: Call) -> float:
        pairs = call.compare(args, kwargs)
        fetch(each for pair in pairs for each in pair)
        return sum(expected.error(actual) for expected, actual in pairs)

    match = min(candidates, key=distance) if len(candidates) > 1 else candidates[0]
    calls.remove(match)
    return match
