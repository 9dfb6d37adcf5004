"""Python attributes of tensors, such as the lengths in a `CausalBias`, which `detach` and `clone` leave behind.

A copy gets only the public ones that cannot change. A list or a tensor would be state that no snapshot restores, and
could lead back to the graph, which would then never be freed.
"""

from enum import Enum
from typing import Any

import torch
from torch import Tensor

_CONSTANTS = int, float, str, Enum, torch.dtype, torch.device, type(None)


def constants_of(tensor: Tensor) -> dict[str, Any]:
    return {name: value for name, value in vars(tensor).items() if not name.startswith("_") and _is_constant(value)}


def _is_constant(value: Any) -> bool:
    return all(map(_is_constant, value)) if isinstance(value, tuple) else isinstance(value, _CONSTANTS)


def with_attributes(copy: Tensor, original: Tensor) -> Tensor:
    """Gives `copy` the constant attributes of `original`, and returns it."""
    if original.__dict__:
        vars(copy).update(constants_of(original))
    return copy
