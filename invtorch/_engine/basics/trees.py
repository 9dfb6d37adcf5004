"""Tensors in nested tuples, lists and dicts."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import private

# A container with more items than this is a log or a data set. To search it on every call would make training
# slower and slower, so the engine only takes a shallow copy.
LONG = 64


def map_leaves(fn: Callable[[Any], Any], tree: Any, kind: Any = Tensor, limit: int = sys.maxsize) -> Any:
    """Copies `tree`, with `fn` applied to each leaf of type `kind` that is not in a list longer than `limit`."""
    container = type(tree)
    if container is tuple or container is list:  # PyTorch's own function takes several times as long over these
        if len(tree) > limit:
            return container(tree)
        return container([fn(item) if type(item) is kind else map_leaves(fn, item, kind, limit) for item in tree])
    if container is dict:
        return {key: map_leaves(fn, item, kind, limit) for key, item in tree.items()} if tree else {}
    if isinstance(tree, kind):
        return fn(tree)
    if isinstance(tree, tuple) and hasattr(tree, "_fields"):  # its constructor may inspect the leaves
        return tuple.__new__(container, map_leaves(fn, tuple(tree), kind, limit))
    is_container = isinstance(tree, (tuple, list, dict)) and container is not torch.Size
    return private.map_any_tree(kind, fn, tree) if is_container else tree


def tensors_in(tree: Any) -> list[Tensor]:
    if type(tree) is Tensor:
        return [tree]
    found: list[Tensor] = []
    map_leaves(found.append, tree)
    return found


def other_leaves(tree: Any) -> list[Any]:
    """The leaves that are not tensors, leaving out those of long containers."""
    found: list[Any] = []
    for item in tree.values() if type(tree) is dict else tree:
        if type(item) in (tuple, list, dict):
            found += other_leaves(item) if 0 < len(item) <= LONG else ()
        elif not isinstance(item, Tensor):
            found.append(item)
    return found


def spread(outputs: Any) -> tuple[Any, ...]:
    """A function's outputs, as the positional arguments of the next function or of its inverse."""
    return tuple(outputs) if isinstance(outputs, (tuple, list)) else (outputs,)
