"""Keeps a built-in layer's shortcuts from passing over what a subclass has overridden."""

from typing import Any

from torch import Tensor

from ._engine import spread

_METHODS = "function", "inverse", "log_det", "function_and_log_det", "inverse_and_log_det"


def _function_and_log_det(self: Any, *inputs: Any, **context: Any) -> tuple[Any, Tensor]:
    return self.function(*inputs, **context), self.log_det(*inputs, **context)


def _inverse_and_log_det(self: Any, *outputs: Any, **context: Any) -> tuple[Any, Tensor]:
    inputs = self.inverse(*outputs, **context)
    return inputs, -self.function_and_log_det(*spread(inputs), **context)[1]


def follow_overrides(subclass: Any, base: type) -> set[str]:
    """`base` computes its map and its log-determinant together. `subclass` will call its own methods for them.

    Returns the names of the methods that it has overridden.
    """
    overridden = {name for name in _METHODS if getattr(subclass, name) is not getattr(base, name)}
    if overridden & {"function", "log_det"} and "function_and_log_det" not in overridden:
        subclass.function_and_log_det = _function_and_log_det
    if overridden and "inverse_and_log_det" not in overridden:
        subclass.inverse_and_log_det = _inverse_and_log_det
    return overridden
