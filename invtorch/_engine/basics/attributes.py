"""Python attributes of tensors, such as the lengths in a `CausalBias`, which `detach` and `clone` leave behind.

A copy gets them only if all are public constants. A list or a tensor would be state that no snapshot restores, and
could lead back to the graph, which would then never be freed. To copy just some could part a cache from its key.
"""

from enum import Enum
from numbers import Number
from typing import Any

import torch
from torch import Tensor

_CONSTANTS = Number, str, Enum, torch.dtype, torch.device, type(None)


def constants_of(tensor: Tensor, also: Any = ()) -> dict[str, Any]:
    """`also` is a class whose objects the caller can copy."""
    attributes = vars(tensor).copy()
    can_copy = all(
        not name.startswith("_") and (_is_constant(each) or isinstance(each, also)) for name, each in attributes.items()
    )
    return attributes if can_copy else {}


def _is_constant(value: Any) -> bool:
    return all(map(_is_constant, value)) if isinstance(value, tuple) else isinstance(value, _CONSTANTS)


def with_attributes(copy: Tensor, original: Tensor) -> Tensor:
    """Gives `copy` the attributes of `original`, if they are constants, and returns it."""
    if original.__dict__:
        vars(copy).update(constants_of(original))
    return copy
