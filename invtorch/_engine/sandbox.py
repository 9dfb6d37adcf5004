"""Trial runs that leave a model as it was."""

import contextlib
import copy
import functools
from collections.abc import Iterator
from typing import Any

from torch import nn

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
    clone = functools.partial(copy.deepcopy, memo=memo)
    try:
        for _, tensor, index in reach.tensors:
            if index is not None and type(tensor) is not Freed and tensor.is_leaf:
                reach.spaces[index][reach.keys[index]] = clone(tensor)
        yield
    finally:
        ambient.rewind()
        for namespace, key, value in reach.bindings:
            is_tally = type(value) is int and namespace.get("training", None) is None  # and no module's
            if namespace.get(key, MISSING) is not value and not is_tally:
                namespace[key] = value
        for namespace, size in reach.sizes:
            for key in list(namespace)[size:] if "training" in namespace else ():
                del namespace[key]
