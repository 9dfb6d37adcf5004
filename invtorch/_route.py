"""One call of a layer, on its way through the layers inside it."""

from collections.abc import Set
from typing import Any

import torch
from torch import Tensor

from . import _engine


def zero_log_det(like: Tensor) -> Tensor:
    return (like.real if like.is_complex() else like).new_zeros(like.shape[:1])


class Route:
    """Carries a call's value from layer to layer. Each layer takes it, and adds its steps to one run of the engine."""

    updated: Set[int] = frozenset()  # the streams that exact couplings have updated since they split their input

    def __init__(self, recorder: _engine.Recorder, inputs: tuple[Any, ...], wants_log_det: bool, reverse: bool) -> None:
        self.recorder, self.wants_log_det, self.reverse = recorder, wants_log_det, reverse
        self.value: Any = None  # what the last layer returned
        self.args = inputs  # the same, as the arguments of the next
        self.log_det: Tensor | None = None  # the sum so far; None stands for zeros
        # Couplings that follow each other split their input once and join it once. Until then, `args` are its parts.
        self.split_by: Any = None  # the last of those couplings

    def step(self, bijection: _engine.Bijection, context: dict[str, Any]) -> None:
        result = self.recorder.step(bijection, self.args, context)
        if bijection.has_side_output or type(result) is not tuple:
            self.advance(result, bijection.has_side_output)
        else:
            self.value = self.args = result

    def advance(self, value: Any, has_log_det: bool = False) -> None:
        if has_log_det:
            value, log_det = value
            self.log_det = log_det if self.log_det is None else self.log_det + log_det
        self.value, self.args = value, value if type(value) is tuple else _engine.spread(value)

    def join(self) -> None:
        if self.split_by is not None:
            self.step(_Join(self.split_by, self.args), {})
            self.split_by = None

    def narrow(self, dtypes: list[torch.dtype]) -> None:
        """Joins the streams, and gives them back the `dtypes` that they had before exact couplings widened them."""
        if self.split_by is None and len(_engine.tensors_in(self.value)) > len(dtypes):
            return  # A coupling's own `forward` has returned more, and nothing tells which tensors are the streams.
        # Parts are cast before they are joined, or their wide gradients would be views that hold each other.
        remaining = iter(dtypes if self.split_by is None else [dtypes[0]] * len(self.args))
        self.advance(_engine.map_leaves(lambda tensor: tensor.to(next(remaining)), self.value))
        self.join()

    def finish(self, inputs: tuple[Any, ...]) -> Any:
        """What the call with `inputs` returns."""
        self.join()
        if self.wants_log_det and self.log_det is None:
            self.log_det = zero_log_det(inputs[0])
        return (self.value, self.log_det) if self.wants_log_det else self.value


class _Join(_engine.Bijection):
    is_lossless = is_trusted = True

    def __init__(self, coupling: Any, parts: tuple[Tensor, ...]) -> None:
        self.layer = coupling
        self.dim = coupling.dim
        self.sizes, self.dtypes = [part.size(self.dim) for part in parts], [part.dtype for part in parts]

    def function(self, *parts: Tensor) -> Tensor:
        return torch.cat(parts, self.dim)

    def inverse(self, joined: Tensor) -> list[Tensor]:
        parts = zip(joined.split(self.sizes, self.dim), self.dtypes, strict=True)
        return [part.to(dtype, copy=True) for part, dtype in parts]  # a view would keep all of `joined` in memory
