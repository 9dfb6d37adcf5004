"""Looks up a private name that this PyTorch may lack."""

from operator import attrgetter
from typing import Any

import torch

_C: Any = torch._C

MISSING: list[str] = []  # of the names that every replay needs


def find(path: str, otherwise: Any) -> Any:
    try:
        return attrgetter(path)(torch)
    except AttributeError:
        return otherwise


def need(path: str, placeholder: Any = None) -> Any:
    """Like `find`, for a name that every replay needs."""
    if (found := find(path, placeholder)) is placeholder:
        MISSING.append(f"`torch.{path}`")
    return found
