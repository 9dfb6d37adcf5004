"""Trial runs that leave a model as it was."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from . import private
from .ambient import Ambient
from .freed import Freed
from .reach import MISSING, Reach


@contextlib.contextmanager
def sandbox(*roots: Any) -> Iterator[None]:
    """Runs a block on copies of the parameters and buffers that `roots` reach, then puts the modules back."""
    reach = Reach(roots, {})
    tensors = [tensor for _, tensor, _ in reach.tensors] + private.tensors_in(roots)
    if any(map(nn.parameter.is_lazy, tensors)):
        raise ValueError("A trial run cannot leave a lazy module as it was. Call the model once, to initialise it.")
    ambient = Ambient({tensor.device for tensor in tensors}, reach.generators)
    memo: dict[int, Any] = {}
    copies: dict[int, Tensor] = {}
    reached = [(tensor, index) for _, tensor, index in reach.tensors if type(tensor) is not Freed]
    # A tensor in a list has no name to bind a copy to.
    grads = [(tensor, tensor.grad) for tensor, index in reached if index is None and tensor.is_leaf]
    try:
        for tensor, index in reached:
            if index is not None:
                if id(tensor) not in copies:  # a copy of an activation ends the graph there
                    original = tensor if tensor.is_leaf else tensor.detach().requires_grad_()
                    copies[id(tensor)] = copy.deepcopy(original, memo)
                reach.spaces[index][reach.keys[index]] = copies[id(tensor)]
        for tensor, _ in grads:
            tensor.grad = None
        yield
    finally:
        ambient.rewind()
        for tensor, grad in grads:
            tensor.grad = grad
        for namespace, key, value in reach.bindings:
            is_tally = type(value) is int and namespace.get("training", None) is None  # and no module's
            if namespace.get(key, MISSING) is not value and not is_tally:
                namespace[key] = value
        for namespace, size in reach.sizes:
            for key in list(namespace)[size:] if "training" in namespace else ():
                del namespace[key]
