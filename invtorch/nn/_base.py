"""Shape checks and sums that several layers share."""

import math
from numbers import Integral

import torch
from torch import Tensor, nn


def require_positive(layer: nn.Module, **sizes: int) -> list[int]:
    """Checks the sizes, which may be NumPy integers, and returns them as Python integers."""
    for name, size in sizes.items():
        if not isinstance(size, (int, Integral)) or size < 1:
            raise ValueError(f"{type(layer).__name__} needs `{name}` to be a whole number from 1, not {size!r}.")
    return [int(size) for size in sizes.values()]


def require_channels(layer: nn.Module, x: Tensor, channels: int) -> None:
    if x.ndim < 2 or x.size(1) != channels:
        raise ValueError(
            f"{type(layer).__name__} was built for {channels} channels in dimension 1, but its input has shape "
            f"{tuple(x.shape)}."
        )


def per_channel(vector: Tensor, x: Tensor) -> Tensor:
    """`vector`, shaped to broadcast along the channels of `x`."""
    return vector.view(-1, *[1] * (x.ndim - 2))


def widen(values: Tensor) -> Tensor:
    """Casts to float32 at least: 16 bits are too few for long sums, and LAPACK has no routines for them."""
    if values.itemsize >= 4 and values.is_floating_point():
        return values
    return values.to(torch.promote_types(values.dtype, torch.float32))


def sum_per_sample(values: Tensor) -> Tensor:
    """The log-determinant of each sample, from the log-derivative of each element."""
    if values.itemsize < 4 or not values.is_floating_point():
        # A complex factor scales both the real and the imaginary part by its absolute value.
        values = 2 * widen(values).real if values.is_complex() else widen(values)
    return values.flatten(1).sum(1) if values.ndim > 1 else values


def at_each_position(log_det: Tensor, x: Tensor, channels: int) -> Tensor:
    """The log-determinant per sample, for a map of `channels` numbers that is applied all over `x`.

    A complex number is two real ones, so the log-determinant of a complex input counts twice.
    """
    repeats = math.prod(x.shape[1:]) // channels * (2 if x.is_complex() else 1)
    return (widen(log_det) * repeats).expand(x.size(0)).contiguous()
