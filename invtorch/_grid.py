"""The fixed-point grid on which sums are exact. `docs/exact.md` has the method."""

from collections.abc import Sequence

import torch
from torch import Tensor

# Streams are float32 or float64. An update in bfloat16 has float32's exponents, so it can be rounded as it is.
STEPS_PER_UNIT = {torch.bfloat16: 2.0**16, torch.float32: 2.0**16, torch.float64: 2.0**40}
RANGE = {torch.float32: 2.0**8, torch.float64: 2.0**13}  # below which the mantissa holds every point of the grid
_COUNTABLE = 2**24  # A larger count may have been rounded.

Picked = tuple[Tensor | None, list[Tensor]]  # flat indices (None for all), and the values of each stream there


def snap(tensor: Tensor) -> Tensor:
    """Rounds to the grid, in place and unseen by autograd, so that the gradient passes straight through."""
    steps = STEPS_PER_UNIT[tensor.dtype]
    tensor.detach().mul_(steps).round_().mul_(1 / steps)
    return tensor


def count_of(mask: Tensor) -> Tensor:
    return mask.sum(dtype=torch.float32)  # By default, it would first make a copy of 8 bytes for each element.


def pick(mask: Tensor, streams: Sequence[Tensor], count: int) -> Picked | None:
    """The `count` elements of each stream where `mask` holds, or all of them if that takes less memory."""
    itemsize = sum(each.itemsize for each in streams)
    if count >= _COUNTABLE or count * (torch.int64.itemsize + itemsize) > mask.numel() * itemsize:
        return None, [each.clone() for each in streams]
    if not count:
        return None
    indices = mask.flatten().to(torch.uint8).topk(count, sorted=False).indices  # `nonzero` would wait for the device
    return indices, [each.flatten().index_select(0, indices) for each in streams]


def put_back(tensor: Tensor, indices: Tensor | None, values: Tensor) -> Tensor:
    """`tensor` with stored `values` at the flat `indices`, or everywhere for None. It may be changed in place.

    `Tensor.put_` is refused by deterministic algorithms, and `unravel_index` would wait for the device.
    """
    if indices is None:
        return tensor.copy_(values)
    return tensor.flatten().scatter_(0, indices, values.to(tensor.dtype)).view(tensor.shape)
