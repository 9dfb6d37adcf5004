"""The part of a snapshot that is names and their values (rule 6).

A replay gets forward's value for every name, and what it assigns is undone. Flags and counters are the
exception: like any Python side effect they act on a replay too, and they make its check stricter.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from .errors import InversionError, Label
from .reach import MISSING, Reach

_FEW = 16  # a counter goes up once for each subnetwork that shares it; a position or a length goes up by more
_DEFAULTS = itertools.repeat(MISSING)


class Bindings:
    counters: Sequence[str] = ()  # a sentence on each number that the call counted up
    switches: Sequence[str] = ()  # a sentence on each flag that differed in the latest replay
    set_a_flag = False

    def __init__(self, reach: Reach) -> None:
        self.spaces, self.keys, self.values = reach.spaces, reach.keys, reach.values
        self.lists = tuple(reach.lists.values())
        self.assigned: Sequence[int] = ()  # the names that the call itself changed

    def add(self, space: Any, key: Any, value: Any = MISSING) -> None:
        """A replay sees a name whose value is `MISSING` as it is by then."""
        self.spaces.append(space)
        self.keys.append(key)
        self.values.append(value)

    def _read(self) -> list[Any]:
        try:
            return list(map(dict.get, self.spaces, self.keys, _DEFAULTS))
        except TypeError:  # a namespace is no dict
            return [space.get(key, MISSING) for space, key in zip(self.spaces, self.keys, strict=True)]

    def close(self, reach: Reach) -> None:
        now, before = self._read(), self.values.copy()
        self.assigned = _differences(before, now)
        for index in self.assigned:
            key, old, new = self.keys[index], before[index], now[index]
            if type(old) is type(new) is bool:
                self.set_a_flag = True
            elif type(old) is type(new) is int and 0 < new - old <= _FEW:
                self.counters = [*self.counters, f"A replay counts `{key}` up again: if it matters, make it a buffer."]
            else:
                continue
            for other in self.assigned:  # what was assigned beside it has to stay in step with it
                if self.spaces[other] is self.spaces[index]:
                    self.values[other] = MISSING
        for space, size in reach.sizes:
            for key in list(space)[size:] if len(space) > size else ():
                self.add(space, key)
        for hook in reach.hooks:
            self.add(*hook)

    def replay(self, label: Label, call: Callable[[], Any]) -> Any:
        now = self._read()
        tails = [(items, _hide_tensors(items, size), len(items)) for items, size in self.lists] if self.lists else ()
        self.switches = ()
        try:
            for index in _differences(self.values, now):
                if self.values[index] is not MISSING and now[index] is not MISSING:
                    self._put_back(label, self.spaces[index], self.keys[index], self.values[index], now[index])
            return call()
        finally:
            after = self._read()
            for index in _differences(now, after):
                if now[index] is not MISSING:
                    self.spaces[index][self.keys[index]] = self._restored(index, now[index], after[index])
            for items, hidden, size in tails:
                items[size:] = hidden + [item for item in items[size:] if not _has_graph(item)]

    def _put_back(self, label: Label, space: Any, key: Any, old: Any, new: Any) -> None:
        if type(old) is type(new) is bool and key != "training":
            self.switches = [*self.switches, f"`{key}` was {old} in forward and is {new} now: set it after backward."]
        elif type(old) is nn.Parameter and old.numel() and not old.untyped_storage().nbytes():
            raise InversionError(
                f"{label}: `{key}` is sharded at the moment, so the layer's input cannot be rebuilt outside its "
                "own backward. Set `keep_input=True` on the layer, or shard its subnetworks instead."
            )
        else:
            space[key] = old

    def _restored(self, index: int, new: Any, after: Any) -> Any:
        """The value of a name that was `new` before a replay and `after` at its end."""
        old = self.values[index]
        if type(new) not in (int, bool) or type(after) is not type(new) or self.keys[index] == "training":
            return new
        if old is MISSING or type(new) is bool:
            return after
        return new if index in self.assigned or type(old) is not int else new + after - old


def _differences(one: list[Any], other: list[Any]) -> Sequence[int]:
    is_same = all(map(operator.is_, one, other))
    return () if is_same else [index for index, value in enumerate(one) if value is not other[index]]


def _has_graph(item: Any) -> bool:
    return isinstance(item, Tensor) and item.grad_fn is not None


def _hide_tensors(items: list[Any], size: int) -> list[Any]:
    """Takes out what has been appended since forward, if it is a record of tensors."""
    tail = items[size:]
    if not any(isinstance(item, Tensor) for item in tail):
        return []
    del items[size:]
    return tail
