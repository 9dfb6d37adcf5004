"""Hooks that a replay registers. One whose handle is wound back has to go too, or it would stay for good (rule 6)."""

from itertools import chain
from typing import Any

from torch.utils.hooks import RemovableHandle

from ..basics.settings import Undo
from ..basics.trees import LONG
from .places import Prefix
from .search import Search


def undo_hooks(state: Search, first: int, undo: Undo) -> None:
    """Makes `undo` end by removing the hooks from number `first` on, if it has taken their handles out of `state`."""

    def remove_lost(handles: set[RemovableHandle]) -> None:
        for handle in handles - _handles_in(state):
            handle.remove()

    undo.insert(0, (remove_lost, {each for each in _handles_in(state) if each.id >= first}))


def _handles_in(state: Search) -> set[RemovableHandle]:
    values = [*state.dicts, *state.lists, *[place.read() for place, _ in state.places]]
    items = [*chain.from_iterable(map(_items_of, values))]
    inner = [each for each in map(_items_of, items) if len(each) <= LONG]  # such as a new list of handles
    return {each for each in chain(values, items, *inner) if type(each) is RemovableHandle}


def _items_of(value: Any) -> Any:
    if type(value) is Prefix:
        return value.items[: value.length]
    return value.values() if type(value) is dict else value if type(value) in (list, tuple) else ()
