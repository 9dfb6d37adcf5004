"""The places where state can lie. Each can be read, and written back."""

from __future__ import annotations

import weakref
from operator import is_
from types import CellType
from typing import Any, NamedTuple, Protocol

import torch

from .. import private

ABSENT: Any = object()  # the value of a name that is not bound


class Place(Protocol):
    def read(self) -> Any: ...

    def write(self, value: Any) -> None: ...


class Cell:
    """A variable of a closure."""

    def __init__(self, cell: CellType) -> None:
        self.cell = cell

    def read(self) -> Any:
        try:
            return self.cell.cell_contents
        except ValueError:
            return ABSENT

    def write(self, value: Any) -> None:
        if value is ABSENT:
            del self.cell.cell_contents
        else:
            self.cell.cell_contents = value


class Entry:
    """One key of a dict, such as a global or an attribute."""

    def __init__(self, namespace: Any, key: Any) -> None:
        self.namespace, self.key = namespace, key

    def read(self) -> Any:
        return self.namespace.get(self.key, ABSENT)

    def write(self, value: Any) -> None:
        if value is ABSENT:
            self.namespace.pop(self.key, None)
        else:
            self.namespace[self.key] = value


class Attribute:
    """An attribute that lies in no dict, as those of a TorchScript module do."""

    def __init__(self, owner: Any, name: str) -> None:
        self.owner, self.name = owner, name

    def read(self) -> Any:
        return getattr(self.owner, self.name)

    def write(self, value: Any) -> None:
        setattr(self.owner, self.name, value)


class Data(Attribute):
    """The `data` of a parameter. Each read gives a new object, so only the values can tell whether it has changed."""

    def __init__(self, parameter: Any) -> None:
        super().__init__(parameter, "data")


class Contents:
    """All that a dict, list, set or deque holds. Its value is a shallow copy, as a plain dict or list."""

    def __init__(self, container: Any) -> None:
        self.container = container

    def read(self) -> Any:
        return dict(self.container) if isinstance(self.container, dict) else list(self.container)

    def write(self, value: Any) -> None:
        container = self.container
        if isinstance(container, dict):
            write_dict(container, value)
        elif isinstance(container, list):
            list.__setitem__(container, slice(None), value)
        elif len(container) != len(value) or not all(map(is_, container, value)):  # or a set might change its order
            container.clear()
            (container.update if isinstance(container, set) else container.extend)(value)


class _Items(list[Any]):
    """Unlike a plain list, it can be held weakly."""


_copies: weakref.WeakValueDictionary[int, _Items] = weakref.WeakValueDictionary()  # by the id of the list


class Prefix(NamedTuple):
    items: _Items
    length: int


class Log:
    """A long list. While it only grows, its values share one copy, so that they take no memory each."""

    def __init__(self, items: list[Any]) -> None:
        self.items = items

    def read(self) -> Prefix:
        copy = _copies.get(id(self.items))
        if copy is None or not all(map(is_, copy, self.items)):
            copy = _copies[id(self.items)] = _Items()
        copy += self.items[len(copy) :]
        return Prefix(copy, len(self.items))

    def write(self, value: Prefix) -> None:
        self.items[:] = value.items[: value.length]


def write_dict(container: dict[Any, Any], contents: dict[Any, Any]) -> None:
    """Makes `container` equal to `contents`, in order. It never empties it, since it may be a module's `__dict__`."""
    for key, item in contents.items():
        if dict.get(container, key, ABSENT) is not item:  # some subclasses refuse every write
            container[key] = item
    if list(container) != list(contents):
        for key in container.keys() - contents.keys():
            del container[key]
        for key in contents if list(container) != list(contents) else ():
            container[key] = container.pop(key)


class ScriptCode:
    """Discards TorchScript's optimised code, which would save other tensors than the first calls did."""

    def __init__(self, scripted: Any) -> None:
        self.scripted = scripted
        self.write(None)

    def read(self) -> None:
        return None

    def write(self, value: None) -> None:
        private.undo_script_optimisation(self.scripted)


class GeneratorState:
    """The state of a random generator of the user's own."""

    def __init__(self, generator: torch.Generator) -> None:
        self.generator = generator

    def read(self) -> Any:
        return self.generator.get_state()

    def write(self, value: Any) -> None:
        self.generator.set_state(value)
