"""Steps that only move values between tensors, and so are undone bit for bit."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _engine
from .._route import Route


class _Move(_engine.Bijection):
    is_lossless = is_trusted = True

    def __init__(
        self, layer: Any, there: Callable[..., Any], back: Callable[..., Any], inputs: tuple[Tensor, ...]
    ) -> None:
        self.layer, self.function, self.back = layer, there, back
        self.dtypes = [each.dtype for each in inputs]  # joining tensors may promote some of them

    def inverse(self, *outputs: Tensor) -> list[Tensor]:
        inputs = _engine.spread(self.back(*outputs))
        return [each.to(dtype) for each, dtype in zip(inputs, self.dtypes, strict=True)]


def move(route: Route, layer: Any, there: Callable[..., Any], back: Callable[..., Any]) -> None:
    """Adds the step `there`, which `back` undoes. Both return new tensors. Reports name `layer`."""
    route.step(_Move(layer, there, back, route.args), {})


def cut(x: Tensor, count: int, dim: int) -> tuple[Tensor, ...]:
    """`x` in `count` parts. They are copies, for views would keep all of `x` in memory."""
    return tuple([part.clone() for part in x.chunk(count, dim)])


def join(*parts: Tensor, dim: int) -> Tensor:
    return torch.cat(parts, dim)
