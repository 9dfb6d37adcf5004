"""The structure and the shapes of a tree of tensors, which other trees have to match."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from numbers import Number
from typing import Any

import torch
from torch import Tensor


class Outline:
    """The structure of a tree of tuples, lists and dicts, whose leaves are tensors, numbers and None."""

    def __init__(self, tree: Any, name: str) -> None:
        """`name` is what errors call the tree."""
        self.name, self.kind = name, type(tree)
        # What the constructor takes before the items
        self.leading_args = (tree.default_factory,) if self.kind.__init__ is defaultdict.__init__ else ()
        self.parts: dict[Any, Outline] | None = None
        self.leaf: Any = None
        if isinstance(tree, (tuple, list, dict)):
            items = tree.items() if isinstance(tree, dict) else enumerate(tree)
            self.parts = {key: Outline(part, f"item {key!r} of {name}") for key, part in items}
        elif tree is None or isinstance(tree, (Tensor, Number)):
            self.leaf = _form(tree)
        else:
            raise TypeError(
                f"scan takes tensors in tuples, lists and dicts, but {name} is a {type(tree).__name__}. Convert "
                "it to one of those, or if it stays the same in all steps, pass it by keyword."
            )

    def leaves(self, tree: Any) -> tuple[Any, ...]:
        """The leaves of `tree`, in this outline's order."""
        if self.parts is None:
            if _form(tree) != self.leaf:
                raise self._changed(self.leaf, tree)
            return (tree,)
        if issubclass(self.kind, dict):
            if not isinstance(tree, dict) or tree.keys() != self.parts.keys():
                raise self._changed(f"a dict of {list(self.parts)}", tree)
        elif not isinstance(tree, (tuple, list)) or len(tree) != len(self.parts):
            raise self._changed(f"{len(self.parts)} items", tree)
        leaves: tuple[Any, ...] = ()
        for key, part in self.parts.items():
            item = tree[key]  # Nearly always a tensor that fits, and this runs at every step of a loop.
            leaves += (item,) if type(item) is Tensor and item.shape == part.leaf else part.leaves(item)
        return leaves

    def fill(self, leaves: Sequence[Any]) -> Any:
        """The tree that has these leaves."""
        return self._take(iter(leaves))

    def _take(self, leaves: Iterator[Any]) -> Any:
        if self.parts is None:
            return next(leaves)
        parts = [part._take(leaves) for part in self.parts.values()]
        items = dict(zip(self.parts, parts, strict=True)) if issubclass(self.kind, dict) else parts
        if self.kind in (tuple, list, dict):
            return self.kind(items)
        is_named_tuple = type(items) is list and hasattr(self.kind, "_fields")
        return self.kind(*parts) if is_named_tuple else self._make_subclass(items)

    def _make_subclass(self, items: Any) -> Any:
        """A subclass's constructor may take other arguments than its base's, so this checks what it has made."""
        assert self.parts is not None
        try:
            tree = self.kind(*self.leading_args, items)
            if all(_form(tree[key]) == _form(items[key]) for key in self.parts):
                return tree
        except (TypeError, LookupError, AttributeError):
            pass
        raise TypeError(
            f"scan has to rebuild {self.name} from its items, but `{self.kind.__name__}(items)` does not give them "
            "back. Use a named tuple, or a plain tuple, list or dict."
        )

    def _changed(self, before: Any, now: Any) -> ValueError:
        return ValueError(
            f"The structure and the shapes must stay the same from step to step of a scan, but {self.name} went "
            f"from {_in_words(before)} to {_in_words(_form(now))}."
        )


def _form(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape
    if isinstance(value, (tuple, list, dict)):
        return f"a dict of {list(value)}" if isinstance(value, dict) else f"{len(value)} items"
    return "None" if value is None else "a number" if isinstance(value, Number) else f"a {type(value).__name__}"


def _in_words(form: Any) -> str:
    return f"a tensor of shape {tuple(form)}" if isinstance(form, torch.Size) else form
