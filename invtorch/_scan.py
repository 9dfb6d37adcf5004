"""A loop whose activation memory does not grow with its length."""

from __future__ import annotations

import math
import operator
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from . import _engine
from ._outline import Outline


def scan(
    function: Callable[..., tuple[Any, Any]],
    inverse: Callable[..., Any] | None,
    state: Any,
    xs: Any = None,
    *,
    steps: int | None = None,
    tolerance: float | None = 1e-4,
    **context: Any,
) -> tuple[Any, Any]:
    """Runs `state, y = function(state, x, **context)` for each `x` in `xs`, and returns the last state and the `y`s.

    Backward rebuilds each state from the next. Where that drifts, it recomputes from an earlier state and goes on.

    Args:
        function: One step. Its `y` is a tensor, a tree of them or None.
        inverse: Called as `inverse(state, x, **context)`, it returns the state before. With None, backward always
            recomputes, from about the square root of the length in kept states.
        state: A tensor or a tree of them, whose structure and shapes stay the same. The caller's is kept.
        xs: A tensor or a tree of them, taken along dimension 0. Without it, `x` is None.
        steps: The length, if there is no `xs`.
        tolerance: The error that each tensor of a rebuilt state may have, relative to its largest size in the
            loop. With None, drift is only reported.
        context: Given to both directions. Tensors in it receive gradients.

    >>> rate = torch.tensor(0.5, requires_grad=True)
    >>> last, ys = scan(lambda h, x: (h + rate * x, h), lambda h, x: h - rate * x, torch.zeros(()), torch.ones(4))
    >>> ys.detach()
    tensor([0.0000, 0.5000, 1.0000, 1.5000])
    >>> torch.autograd.grad(last, rate)
    (tensor(4.),)
    """
    if not callable(function) or not (inverse is None or callable(inverse)):
        raise TypeError(
            "scan takes a function, its inverse or None, and then the state, but its first two arguments are a "
            f"{type(function).__name__} and a {type(inverse).__name__}."
        )
    if _engine.must_leave_graph():
        return _engine.outside_graph(scan, function, inverse, state, xs, steps=steps, tolerance=tolerance, **context)
    _engine.require_tolerance(tolerance)
    length, loop = _length(xs, steps), _Loop(function, inverse, state)
    if length == 0:
        return state, None
    recorder = _engine.Recorder(_engine.is_recording(layer=function))
    try:
        with _engine.scope(**({} if inverse is None or tolerance is None else {"tolerance": tolerance})):
            result = loop.run(recorder, state, xs, length, context)
    except BaseException:
        recorder.abandon()
        raise
    recorder.end_run()
    return result


def _length(xs: Any, steps: Any) -> int:
    leaves = [] if xs is None else [each for each in Outline(xs, "`xs`").leaves(xs) if each is not None]
    if not all(isinstance(each, Tensor) and each.ndim for each in leaves):
        raise TypeError("scan takes `xs` along dimension 0, so each leaf must be a tensor that has that dimension.")
    if len(_engine.tensors_in(xs)) != len(leaves):
        raise TypeError("scan cannot slice your own subclass of dict, list or tuple. Convert `xs`, as with `dict(xs)`.")
    lengths = [len(each) for each in leaves]
    if len(set(lengths)) > 1:
        raise ValueError(f"The leaves of `xs` must have one length along dimension 0, but they have {lengths}.")
    if steps is None:
        if not lengths:
            raise ValueError("scan needs to know how long to run. Pass `xs`, or `steps`.")
        return lengths[0]
    if isinstance(steps, bool) or not hasattr(steps, "__index__") or steps < 0:
        raise ValueError(f"`steps` must be a whole number, 0 or more, not {steps!r}.")
    if lengths and lengths[0] != steps:
        raise ValueError(f"`steps` is {steps}, but `xs` has length {lengths[0]}. Pass only `xs`, or slice it.")
    return operator.index(steps)


class _Loop:
    """What the stretches of one call have in common. The graph holds this, so a tensor in it would make a cycle."""

    def __init__(self, function: Any, inverse: Any, state: Any) -> None:
        self.function, self.inverse = function, inverse
        self.state = Outline(state, "the state")
        self.y: Outline | None = None
        self.pace = _engine.Pace()
        self.plain_stretches = 0  # for a reason that the user can remove

    def run(self, recorder: _engine.Recorder, state: Any, xs: Any, length: int, context: Any) -> tuple[Any, Any]:
        args = self.state.leaves(state)
        ys: list[Any] = []
        for xs_part, turns in self._stretches(xs, length, recorder.is_recording):
            if not ys or self.inverse is None:
                recorder.keep(args, _engine.reasons.START_OF_SCAN)
            args, stacked = recorder.step(_Stretch(self, turns), args, {"xs": xs_part, **context})
            ys.append(stacked)
        assert self.y is not None
        return self.state.fill(args), self.y.fill(_join(torch.cat, ys))

    def _stretches(self, xs: Any, length: int, is_recording: bool) -> Iterator[tuple[Any, int]]:
        """The part of `xs` for each stretch, and its length."""
        if self.inverse is None or not is_recording:
            yield from _split(xs, _sizes(length, math.isqrt(length - 1) + 1))
            return
        # The first turn shows what pace the others can take.
        for part, size in _split(xs, [1, length - 1] if length > 1 else [1]):
            for group, count in _split(part, _sizes(size, self.pace.group())):
                yield from _split(group, _sizes(count, self.pace.turns))


class _Stretch(_engine.Bijection):
    """Some turns of the loop, on the leaves of the state. Its side output has the leaves of their `y`s."""

    has_side_output = True
    has_run = False

    def __init__(self, loop: _Loop, turns: int) -> None:
        owner = getattr(loop.function, "__self__", None)
        self.loop, self.turns, self.layer = loop, turns, owner if isinstance(owner, nn.Module) else loop.function
        self.code = loop.function, loop.inverse
        if loop.inverse is None:
            self.inverse = None  # type: ignore[assignment]
        else:
            self.pace = loop.pace
        self.log = _engine.ReuseLog(loop.pace) if turns > 1 else None

    def note_left_plain(self, reason: str) -> None:
        """Warns the second time in a loop. The first may be to initialise."""
        if fix := _engine.reasons.FIXES[reason]:
            self.loop.plain_stretches += 1
            if self.loop.plain_stretches == 2:
                name = _engine.public_name(self.layer)
                message = f"The scan of {name} keeps its activations, as plain autograd does, since {reason}. {fix}"
                warnings.warn(message, _engine.InversionWarning, stacklevel=2)

    def function(self, /, *leaves: Any, xs: Any, **context: Any) -> Any:
        loop, ys = self.loop, []
        state = loop.state.fill(leaves)
        if self.has_run:  # A replay needs no `y`s, since copying them saves nothing for backward.
            for x in _unbind(xs, self.turns):
                state, _ = loop.function(state, x, **context)
            return loop.state.leaves(state), None
        self.has_run = True
        for x in _unbind(xs, self.turns):
            result = loop.function(state, x, **context)
            if not isinstance(result, (tuple, list)) or len(result) != 2:
                raise TypeError(
                    f"The function of a scan must return a pair, `(state, y)`, but it returned {_describe(result)}. "
                    "If there is nothing to record, return `(state, None)`."
                )
            state, y = result
            if self.log is not None:
                self.log.keys_of_turn.clear()
            leaves = loop.state.leaves(state)
            loop.y = loop.y or Outline(y, "`y`")
            ys.append([each if each is None else _copy(each) for each in loop.y.leaves(y)])
        return leaves, _join(torch.stack, ys)

    def inverse(self, /, *leaves: Any, xs: Any, **context: Any) -> Any:
        loop = self.loop
        state = loop.state.fill(leaves)
        for x in reversed(_unbind(xs, self.turns)):
            state = loop.inverse(state, x, **context)
            try:
                leaves = loop.state.leaves(state)
            except ValueError as error:
                raise _engine.InversionError(f"The inverse of a scan must return the state alone. {error}") from None
        return leaves


def _describe(result: Any) -> str:
    return f"{len(result)} values" if isinstance(result, (tuple, list)) else f"a {type(result).__name__}"


def _copy(leaf: Any) -> Tensor:
    return leaf.clone() if isinstance(leaf, Tensor) else torch.tensor(leaf)


def _join(join: Callable[[Any], Tensor], rows: list[Any]) -> list[Tensor | None]:
    return [None if column[0] is None else join(column) for column in zip(*rows, strict=True)]


def _transpose(tree: Any, cut: Callable[[Tensor], Any], count: int) -> list[Any]:
    """Cuts each tensor into `count` pieces, and returns a tree for each.

    Autograd joins the pieces' gradients once. A slice for each would get a gradient of the full size.
    """
    if isinstance(tree, Tensor):
        return list(cut(tree))
    pieces = {id(tensor): cut(tensor) for tensor in _engine.tensors_in(tree)}
    return [_engine.map_leaves(lambda tensor: pieces[id(tensor)][at], tree) for at in range(count)]  # noqa: B023


def _unbind(xs: Any, length: int) -> list[Any]:
    return _transpose(xs, torch.unbind, length)


def _sizes(length: int, most: int) -> list[int]:
    return [min(most, length - start) for start in range(0, length, most)]


def _split(xs: Any, sizes: list[int]) -> list[tuple[Any, int]]:
    parts = _transpose(xs, lambda tensor: tensor.split(sizes), len(sizes)) if len(sizes) > 1 else [xs]
    return list(zip(parts, sizes, strict=True))
