"""Draws tensors, and the arguments of a layer."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from hypothesis import strategies as st
from torch import Tensor

from .. import _engine

Shape = Sequence[int | None]

MAX_BATCH, _MAX_SIZE = 8, 4  # for `None` in dimension 0, and in any other
_POOL = 64  # values drawn for one tensor; a larger one repeats them
_EXAMPLE: st.SearchStrategy[dict[str, Any]] = st.shared(st.builds(dict))  # one dict for all draws of an example


def tensors(
    shape: Shape, dtype: torch.dtype = torch.float32, min_value: float = -10, max_value: float = 10
) -> st.SearchStrategy[Tensor]:
    """A strategy for finite tensors. It often draws zeros, whole numbers and the bounds, and shrinks towards 0.

    `None` in `shape` is a size from 1 to 8 in dimension 0, and from 1 to 4 elsewhere.

    >>> from hypothesis import find
    >>> find(tensors((None, 2)), lambda x: len(x) > 1)
    tensor([[0., 0.],
            [0., 0.]])
    """
    if not _is_shape(shape):
        raise TypeError(f"A shape is a tuple of sizes and `None`, such as (None, 4), not {shape!r}.")
    if not isinstance(dtype, torch.dtype) or dtype.is_complex:
        raise TypeError(f"`dtype` must be a floating-point, integer or boolean dtype, not {dtype!r}.")
    return _tensors(tuple(shape), dtype, *_bounds(dtype, min_value, max_value))


def _is_shape(value: Any) -> bool:
    return isinstance(value, (tuple, list)) and all(n is None or (type(n) is int and n >= 0) for n in value)


def _bounds(dtype: torch.dtype, min_value: float, max_value: float) -> tuple[Any, Any]:
    """The least and the greatest value of `dtype` in the range."""
    if not -math.inf < min_value <= max_value < math.inf:
        raise ValueError(f"The range must be finite, with min_value <= max_value, not {min_value} to {max_value}.")
    if dtype.is_floating_point:
        wanted = torch.tensor([min_value, max_value], dtype=torch.float64, device="cpu")
        nearest, inward = wanted.to(dtype), wanted.new_tensor([math.inf, -math.inf])
        is_outside = (wanted - nearest) * inward > 0
        low, high = torch.where(is_outside, nearest.nextafter(inward.to(dtype)), nearest).tolist()
    else:
        least, greatest = (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        low, high = max(math.ceil(min_value), least), min(math.floor(max_value), greatest)
    if low > high:
        raise ValueError(f"{dtype} has no value from {min_value} to {max_value}.")
    return low, high


@st.composite
def _tensors(draw: st.DrawFn, shape: Shape, dtype: torch.dtype, low: Any, high: Any) -> Tensor:
    tied = draw(_EXAMPLE).get("sizes", {})
    for dim, size in enumerate(shape):
        if size is None and dim not in tied:
            tied[dim] = draw(st.integers(1, _MAX_SIZE if dim else MAX_BATCH))
    sizes = [tied[dim] if size is None else size for dim, size in enumerate(shape)]
    count, margin = math.prod(sizes), high / 16 - low / 16  # what falls in the margin lands on a bound
    element = st.floats(low - margin, high + margin) if dtype.is_floating_point else st.integers(low, high)
    values = [draw(element) for _ in range(min(count, _POOL))]
    if dtype.is_floating_point and (digits := draw(st.sampled_from([0, 1, None]))) is not None:
        values = [round(value, digits) for value in values]
    pool = torch.tensor([min(max(value, low), high) for value in values], dtype=dtype)
    if count > _POOL:
        repeats = torch.randint(_POOL, (count - _POOL,), generator=torch.Generator().manual_seed(0), device="cpu")
        pool = torch.cat([pool, pool[repeats]])
    return pool.reshape(sizes).clone()


def arguments(
    shapes: Sequence[Any], context: Mapping[str, Any], like: Tensor | None, min_value: float, max_value: float
) -> Callable[[int | None], st.SearchStrategy[tuple[tuple[Any, ...], dict[str, Any]]]]:
    """Given a batch size, or None for any, a strategy for the inputs and context of a layer that holds `like`.

    Every `None` in the same dimension is the same size.
    """
    dtype = torch.get_default_dtype() if like is None else like.dtype

    def adopt(tensor: Tensor) -> Tensor:
        tensor = tensor.detach() if like is None else tensor.detach().to(like.device)
        return tensor.requires_grad_(tensor.is_floating_point() or tensor.is_complex())

    def drawn(spec: Any) -> st.SearchStrategy[Any]:
        strategy = spec if isinstance(spec, st.SearchStrategy) else tensors(spec, dtype, min_value, max_value)
        return strategy.map(lambda value: _engine.copy_tensors(adopt, value))

    def is_drawn(spec: Any) -> bool:
        return isinstance(spec, st.SearchStrategy) or (_is_shape(spec) and None in spec)

    inputs = [drawn(spec) for spec in shapes]
    keywords = {name: drawn(spec) for name, spec in context.items() if is_drawn(spec)}

    @st.composite
    def example(draw: st.DrawFn, batch: int | None) -> tuple[tuple[Any, ...], dict[str, Any]]:
        draw(_EXAMPLE)["sizes"] = {} if batch is None else {0: batch}
        return tuple(map(draw, inputs)), {**context, **{name: draw(each) for name, each in keywords.items()}}

    return example
