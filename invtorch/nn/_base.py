"""Shape checks and sums that several layers share."""

import math

from torch import Tensor, nn


def require_positive(layer: nn.Module, **sizes: int) -> None:
    for name, size in sizes.items():
        if not isinstance(size, int) or size < 1:
            raise ValueError(f"{type(layer).__name__} needs `{name}` to be a whole number from 1, not {size!r}.")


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
    """To float32 at least: 16 bits are too few for long sums, and LAPACK has no routines for them."""
    return values if values.itemsize >= 4 and values.is_floating_point() else values.float()


def sum_per_sample(values: Tensor) -> Tensor:
    return widen(values).flatten(1).sum(1) if values.ndim > 1 else widen(values)


def at_each_position(log_det: Tensor, x: Tensor, channels: int) -> Tensor:
    """Per sample, for a map of `channels` numbers that is applied all over `x`."""
    return (widen(log_det) * (math.prod(x.shape[1:]) // channels)).expand(x.size(0)).contiguous()
