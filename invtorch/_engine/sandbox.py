"""Trial runs that leave a model as it was."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .freed import Freed
from .places import Contents
from .search import Search
from .settings import Undo, generators, roll_back
from .trees import tensors_in


class _Replacing(Search):
    """Finds all that `roots` hold, and notes a replacement for each tensor that has a name to bind one to."""

    follows_names = False

    def __init__(self, roots: tuple[Any, ...], replace: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.replace = replace
        self.replacements: dict[int, Tensor] = {}  # by id, so that tied weights stay tied
        self.found: list[tuple[Any, Tensor, bool]] = []  # name, tensor and whether it is replaced
        for root in roots:
            self.visit(root, "a tensor", can_rebind=False)
        for container in self.dicts:
            contents = {
                key: self.tensor(each, key, True) if isinstance(each, Tensor) else each
                for key, each in container.items()
            }
            self.places.append((Contents(container), contents))
        self.places += [(Contents(items), items.copy()) for items in self.lists]

    def tensor(self, tensor: Tensor, name: Any, can_rebind: bool) -> Tensor:
        if type(tensor) is Freed:
            return tensor
        self.found.append((name, tensor, can_rebind))
        if can_rebind and id(tensor) not in self.replacements:
            self.replacements[id(tensor)] = self.replace(tensor)
        return self.replacements[id(tensor)] if can_rebind else tensor


def held_tensors(*roots: Any) -> list[tuple[Any, Tensor, bool]]:
    """The name of each tensor that `roots` hold, the tensor, and whether a sandbox would replace it."""
    return _Replacing(roots, lambda tensor: tensor).found


def _duplicate(tensor: Tensor) -> Tensor:
    if nn.parameter.is_lazy(tensor):
        raise ValueError("A trial run cannot leave a lazy module as it was. Call the model once, to initialise it.")
    if tensor.layout is not torch.strided:  # some sparse layouts have no deep copy
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)
    return copy.deepcopy(tensor if tensor.is_leaf else tensor.detach().requires_grad_())  # the graph ends there


@contextlib.contextmanager
def sandbox(*roots: Any, replace: Callable[[Tensor], Tensor] = _duplicate) -> Iterator[None]:
    """Runs a block on copies of the modules' state and tensors, and then rewinds the random generators."""
    search = _Replacing(roots, replace)
    tensors = [tensor for _, tensor, _ in search.found] + tensors_in(roots)
    undo: Undo = []
    try:
        for get, put in generators(frozenset(tensor.device for tensor in tensors if not tensor.is_cpu)):
            undo.append((put, get()))
        for place, value in search.places:
            undo.append((place.write, place.read()))
            place.write(value)
        for _, tensor, is_replaced in search.found:
            if tensor.is_leaf and not is_replaced:  # such as one in a tuple
                undo.append((lambda grad, tensor=tensor: setattr(tensor, "grad", grad), tensor.grad))  # type: ignore[misc]
                tensor.grad = None
        yield
    finally:
        roll_back(undo)
