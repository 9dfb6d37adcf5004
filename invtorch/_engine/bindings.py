"""The part of a snapshot that is names and their values (rule 6).

A replay gets forward's value for every name, and what it assigns is undone. Flags and counters are the
exception: like any Python side effect they act on a replay too, and they make its check stricter.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from .errors import InversionError, Label
from .reach import MISSING, Reach

_FEW = 16  # a counter goes up once for each subnetwork that shares it; a position or a length goes up by more


class Bindings:
    counters: Sequence[str] = ()  # a sentence on each number that the call counted up
    switches: Sequence[str] = ()  # a sentence on each flag that differed in the latest replay
    set_a_flag = False

    def __init__(self, reach: Reach) -> None:
        self.entries, self.sizes, self.lists, self.hooks = reach.bindings, reach.sizes, reach.lists, reach.hooks
        self.assigned: list[int] = []  # the entries that the call itself changed

    def replace(self, index: int, value: Any) -> None:
        """With `MISSING`, a replay sees the name as it is by then."""
        self.entries[index] = (*self.entries[index][:2], value)

    def close(self) -> None:
        entries = self.entries
        self.assigned = [index for index, (space, key, old) in enumerate(entries) if space.get(key, MISSING) is not old]
        for space, key, old in [entries[index] for index in self.assigned]:
            new = space.get(key, MISSING)
            if type(old) is type(new) is bool:
                self.set_a_flag = True
            elif type(old) is type(new) is int and 0 < new - old <= _FEW:
                self.counters = [*self.counters, f"A replay counts `{key}` up again: if it matters, make it a buffer."]
            else:
                continue
            for index in self.assigned:  # what was assigned beside it has to stay in step with it
                if entries[index][0] is space:
                    self.replace(index, MISSING)
        for space, size in self.sizes:
            if len(space) > size:
                entries += [(space, key, MISSING) for key in list(space)[size:]]
        entries += self.hooks

    def replay(self, label: Label, call: Callable[[], Any]) -> Any:
        now = [space.get(key, MISSING) for space, key, _ in self.entries]
        tails = [(items, _hide_tensors(items, size), len(items)) for items, size in self.lists.values()]
        self.switches = ()
        try:
            for (space, key, old), new in zip(self.entries, now, strict=True):
                if old is not new and old is not MISSING and new is not MISSING:
                    self._put_back(label, space, key, old, new)
            return call()
        finally:
            for index, after in enumerate([space.get(key, MISSING) for space, key, _ in self.entries]):
                if after is not (new := now[index]) and new is not MISSING:
                    space, key, old = self.entries[index]
                    space[key] = self._restored(index, old, new, after)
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

    def _restored(self, index: int, old: Any, new: Any, after: Any) -> Any:
        """The value of a name that was `old` in forward, `new` before a replay and `after` at its end."""
        if type(new) not in (int, bool) or type(after) is not type(new) or self.entries[index][1] == "training":
            return new
        if old is MISSING or type(new) is bool:
            return after
        return new if index in self.assigned or type(old) is not int else new + after - old


def _has_graph(item: Any) -> bool:
    return isinstance(item, Tensor) and item.grad_fn is not None


def _hide_tensors(items: list[Any], size: int) -> list[Any]:
    """Takes out what has been appended since forward, if it is a record of tensors."""
    tail = items[size:]
    if not any(isinstance(item, Tensor) for item in tail):
        return []
    del items[size:]
    return tail
