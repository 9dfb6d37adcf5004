"""`reuse`: calls that the inverse repeats, and so recomputes for backward (rule 3)."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from . import private
from .cell import Cell, View, layout_of, like_forward
from .compiler import invoke
from .errors import Label
from .fingerprint import Fingerprint, fetch
from .scope import state
from .snapshot import Snapshot
from .tape import Tape

P = ParamSpec("P")
R = TypeVar("R")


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
        return handler(Request(fn, args, kwargs))
    finally:
        state.reuse = handler


def _outline(value: Any, tensors: list[Tensor]) -> Any:
    """Equal for arguments that differ in nothing but the values of their tensors, which it collects."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return None if value.is_nested else value.shape
    if isinstance(value, (tuple, list)):
        return [_outline(item, tensors) for item in value]
    if isinstance(value, dict):
        return [(key, _outline(item, tensors)) for key, item in value.items()]
    return value if isinstance(value, (int, float, str, slice, torch.device)) else (id(value), value)


class Request:
    """The arguments of `reuse`."""

    def __init__(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.fn, self.args, self.kwargs = fn, args, kwargs
        self.tensors: list[Tensor] = []
        keywords = kwargs and _outline(sorted(kwargs.items()), self.tensors)
        self.outline = fn, keywords, _outline(args, self.tensors)

    def make(self, tensors: list[Tensor] | None = None) -> Any:
        """Makes the call, perhaps with other tensors in place of its own."""
        args, kwargs = self.args, self.kwargs
        if tensors is not None:
            others = {id(own): tensors[index] for index, own in enumerate(self.tensors)}
            args = private.map_leaves(lambda own: others[id(own)], args)
            kwargs = kwargs and private.map_leaves(lambda own: others[id(own)], kwargs)
        return invoke(state.compiler, self.fn, args, kwargs)


class Call:
    """One `reuse` call of a frame."""

    result: Any = None  # of the inverse's call, for the rerun
    versions: tuple[int, ...] | None = None  # of the tensors in `result`, if there is one

    def __init__(self, label: Label, request: Request, devices: set[torch.device], rng: bool, trust: bool) -> None:
        """With `trust`, the inverse is known to pass the same values, and to leave the result alone."""
        self.label, self.tape, self.outline, self.trust = label, Tape(label), request.outline, trust
        views = () if trust else list(map(View.of, request.tensors))
        self.layouts = list(map(layout_of, request.tensors)) if trust else [view.layout for view in views]
        self.arguments: list[View | Fingerprint] = [*views]
        self.snapshot = Snapshot((request.fn, *request.args), request.kwargs, devices, rng)

    def shed(self, outputs: dict[Any, Cell], held: set[int | None]) -> None:
        """Lets go of the arguments. One that lies in an output needs no fingerprint."""
        for index, view in enumerate(self.arguments):
            assert isinstance(view, View) and view.cell.value is not None
            storage, tensor = view.layout.storage, view.cell.value
            if storage in outputs and outputs[storage].holds(tensor):
                view.cell = outputs[storage]
            elif storage is not None and storage not in held:
                self.arguments[index] = Fingerprint(tensor)

    def compare(self, request: Request) -> list[tuple[Fingerprint, Fingerprint]]:
        """Forward's and the inverse's fingerprints, for each argument that is not plainly the same."""
        pairs = []
        for tensor, expected, layout in zip(request.tensors, self.arguments, self.layouts, strict=not self.trust):
            if isinstance(expected, View):
                value = expected.read(self.label, "an argument of `reuse`")
                if layout.stride is None or value.is_set_to(tensor):
                    continue
                expected = Fingerprint(value)
            pairs.append((expected, Fingerprint(layout.arrange(tensor.detach()))))
        return pairs

    def replay(self, request: Request, fill: bool) -> Any:
        tensors = [
            like_forward(layout.arrange(tensor if tensor.dtype == layout.dtype else tensor.to(layout.dtype)), layout)
            for tensor, layout in zip(request.tensors, self.layouts, strict=True)
        ]
        return self.snapshot.replay(self.label, lambda: self.tape.replay(lambda: request.make(tensors), fill))

    def remember(self, result: Any) -> Any:
        """Returns what the inverse gets."""
        self.result, self.versions = result, () if self.trust else private.versions(private.tensors_in(result))
        return result if self.trust else private.map_leaves(Tensor.detach, result)

    def forget_if_changed(self) -> None:
        """An inverse may work in place on the result, which then serves neither a slot nor the rerun."""
        if self.versions and self.versions != private.versions(private.tensors_in(self.result)):
            self.result = self.versions = None
            self.tape.clear()


def take_match(calls: list[Call], request: Request) -> Call | None:
    """Removes and returns the one of `calls` that the inverse is repeating."""
    candidates = [call for call in reversed(calls) if call.outline == request.outline]
    if not candidates:
        return None

    def distance(call: Call) -> float:
        pairs = call.compare(request)
        fetch(each for pair in pairs for each in pair)
        return sum(expected.error(actual) for expected, actual in pairs)

    match = min(candidates, key=distance) if len(candidates) > 1 else candidates[0]
    calls.remove(match)
    return match
