"""The `reuse` calls of a step: how the inverse's are matched with forward's, and made again (rule 5)."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import repeat
from numbers import Number
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..basics import accelerator
from ..basics.layout import Layout
from ..basics.settings import Switch, Undo
from ..basics.trees import LONG, map_leaves
from ..checks.fingerprint import Fingerprint, fetch
from ..compiling.compiler import call_compiled
from ..scope import state
from ..snapshots.places import Contents
from .calls import Call

# The arguments that count as the same if they are equal. `Number` takes in NumPy's, and is the slowest to test for.
BY_VALUE = int, float, str, slice, torch.device, MethodType, Number


def call_plainly(step: Call, fn: Any, args: Any, kwargs: Any) -> Any:
    """Makes a `reuse` call that matches none. The `reuse` calls inside it belong to it."""
    on_reuse, step.on_reuse = step.on_reuse, None
    try:
        if (compiler := state.options.compiler) or (step.snapshot is not None and step.snapshot.has_compiled_code):
            return call_compiled(compiler, fn, args, kwargs)
        return fn(*args, **kwargs)
    finally:
        step.on_reuse = on_reuse


def key_of(fn: Any, args: Any, kwargs: Any, context: dict[str, Any]) -> tuple[Any, Sequence[Tensor]]:
    """What the inverse's call has to have in common with the function's, and the tensors among the arguments."""
    if len(args) == 1 and not kwargs and isinstance(args[0], Tensor) and not args[0].is_nested:
        return (fn, args[0].shape), args
    tensors: list[Tensor] = []
    # A list in the context goes by its name, since the calls may append to it.
    names = {id(value): name for name, value in context.items() if type(value) is list}
    args, kwargs = (
        [names.get(id(each), each) for each in args],
        {key: names.get(id(each), each) for key, each in kwargs.items()},
    )
    return (fn, _outline(args, tensors), _outline(kwargs, tensors)), tensors


def _outline(value: Any, tensors: list[Tensor]) -> Any:
    """Collects the tensors in `value`, and returns the rest in a form that can be compared."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return None if value.is_nested else value.shape
    if isinstance(value, (tuple, list)):
        return list(map(_outline, value, repeat(tensors))) if len(value) <= LONG else None
    if isinstance(value, dict):
        return {key: _outline(value[key], tensors) for key in sorted(value, key=str)} if value else {}
    if value is None or isinstance(value, nn.Module) or not isinstance(value, BY_VALUE):
        return id(value), value
    return value


def identify(fn: Any) -> tuple[Any, nn.Module | None]:
    """A key for `fn` that holds in a replay, and the module that it belongs to.

    A lambda, a partial or a method of an activation is a new object in each replay, but its code is not.
    """
    while isinstance(fn, functools.partial):
        fn = fn.func
    key = getattr(fn, "__code__", None) or getattr(fn, "__qualname__", None) or type(fn)
    owner = getattr(fn, "__self__", fn)
    return key, owner if isinstance(owner, nn.Module) else None


def are_alike(one: Any, other: Any) -> bool:
    """Whether two outlines are equal but for objects, such as lambdas, which the code may make anew in each call."""
    if type(one) is type(other) is tuple:
        return identify(one[1]) == identify(other[1])
    if type(one) is type(other) is list:
        return len(one) == len(other) and all(map(are_alike, one, other))
    if type(one) is type(other) is dict:
        return one.keys() == other.keys() and all(are_alike(one[name], other[name]) for name in one)
    if type(one) is type(other) is MethodType:
        return identify(one) == identify(other)
    return one == other or (one != one and other != other)  # NaN


def with_leaves(args: Any, kwargs: Any, tensors: Any, layouts: Sequence[Layout]) -> tuple[Any, Any]:
    """The arguments for a replay, with `tensors` laid out as in forward. By default, those are the positional ones."""
    if tensors is args:
        return tuple(map(Layout.leaf, layouts, args)), kwargs
    tensors = [each for each in args if isinstance(each, Tensor)] if tensors is None else tensors
    made: dict[Layout, Tensor] = {}
    leaves = {id(x): made.setdefault(layout, layout.leaf(x)) for x, layout in zip(tensors, layouts, strict=True)}
    return map_leaves(lambda each: leaves.get(id(each), each), (args, kwargs), limit=LONG)


class Identity(NamedTuple):
    """All that is expected of an argument that has no fingerprint, such as a sparse one."""

    tensor: Tensor | None  # what a replay sees of it, if it lasts


@dataclass(eq=False, repr=False, slots=True)
class ReuseCall(Call):
    layouts: Sequence[Layout] = ()  # of the tensors among its arguments
    key: Any = None  # by which the inverse's call is matched
    # For each of those tensors: its fingerprint, its position among the step's outputs, or itself if it lasts
    expected: Sequence[Fingerprint | int | Tensor | Identity] = ()
    has_effects: bool = True  # False if the rest of the function reads nothing that it can change
    is_filled: bool = False  # by the replay that is under way
    outcome: _Outcome | None = None  # of the inverse's call, if the function may run again
    is_ambiguous: bool = False  # The inverse may mistake it for another call, so the function has to fill its slots.

    def note_repeats(self, tensors: Sequence[Tensor]) -> None:
        """Notes which arguments are one tensor. Given two in a replay, Dynamo would compile another graph."""
        by_id = dict(zip(map(id, tensors), self.layouts, strict=True))
        self.layouts = [by_id[id(each)] for each in tensors]

    def repeat(self, fill: bool, may_rerun: bool, fn: Any, args: Any, kwargs: Any, tensors: Any = None) -> Any:
        """Makes the call again."""
        if len(args) == len(self.layouts) == 1 and isinstance(args[0], Tensor):
            args = (self.layouts[0].leaf(args[0]),)
        else:
            args, kwargs = with_leaves(args, kwargs, tensors, self.layouts)
        if (compiler := state.options.compiler) or self.snapshot.has_compiled_code:  # type: ignore[union-attr]
            fn, args, kwargs = call_compiled, (compiler, fn, args, kwargs), {}
        if may_rerun:
            fn, args = self._call_and_keep_outcome, (fn, *args)
        result = self.replay(fn, args, kwargs, self.has_grad, fill, [])
        self.is_filled = fill
        return result

    def _call_and_keep_outcome(self, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.outcome = _Outcome(self, result := fn(*args, **kwargs))
        return result

    def pairs(self, tensors: Sequence[Tensor], outputs: Sequence[Any]) -> list[tuple[Fingerprint, Fingerprint]]:
        """Forward's and the inverse's fingerprints, for each argument that is not the very same."""
        pairs = []
        for tensor, expected, layout in zip(tensors, self.expected, self.layouts, strict=False):
            expected = outputs[expected] if type(expected) is int else expected
            if expected is not tensor and type(expected) is not Identity:
                if not isinstance(expected, Fingerprint):
                    expected = Fingerprint(layout.arrange(expected.detach()))  # type: ignore[union-attr]
                pairs.append((expected, Fingerprint(layout.arrange(tensor.detach()))))
        return pairs


class _Outcome:
    """The result of a call and its effects on modules and generators, so that a rerun need not make it again."""

    def __init__(self, call: ReuseCall, result: Any) -> None:
        assert call.snapshot is not None
        self.result = result
        self.effects: list[Any] = []
        if call.has_effects:
            containers = (*filter(None, call.snapshot.dicts), *call.snapshot.lists) if call.changed_state else ()
            places = [*map(Contents, containers), *[place for place, _ in call.snapshot.places]]
            switches: list[Switch] = [(place.read, place.write) for place in places]
            switches += [generator for generator, _ in call.random_before]
            self.effects = [(get, put, get()) for get, put in switches]

    def take(self, undo: Undo) -> Any:
        for get, put, value in self.effects:
            undo.append((put, get()))
            put(value)
        return self.result


def take_match(calls: list[ReuseCall], key: Any, tensors: Sequence[Tensor], outputs: Sequence[Any]) -> ReuseCall | None:
    """Removes and returns the one of `calls` that the inverse is repeating."""
    if len(calls) == 1:
        return calls.pop() if calls[0].key == key else None

    def distance(call: ReuseCall, pairs: list[tuple[Fingerprint, Fingerprint]]) -> tuple[float, int]:
        others = [type(one) is Identity and one.tensor is not x for one, x in zip(call.expected, tensors, strict=False)]
        return sum(expected.error(actual) for expected, actual in pairs), sum(others)  # which breaks a tie

    if not (candidates := [call for call in reversed(calls) if call.key == key]):
        return None
    if len(candidates) > 1:
        accelerator.refuse_capture("A layer with two `reuse` calls of one function", "Split it in two")
        all_pairs = [call.pairs(tensors, outputs) for call in candidates]
        fetch(each for pairs in all_pairs for pair in pairs for each in pair)
        least = min(distances := list(map(distance, candidates, all_pairs)))
        candidates = [call for call, each in zip(candidates, distances, strict=True) if each == least]
        for call in candidates:
            call.is_ambiguous |= len(candidates) > 1
    calls.remove(candidates[0])
    return candidates[0]
