"""The fixed-point grid on which sums are exact. `docs/exact.md` has the method."""

import torch
from torch import Tensor

# bfloat16 has the range of float32, so it can be rounded to that grid as it is.
STEPS_PER_UNIT = {torch.bfloat16: 2.0**16, torch.float32: 2.0**16, torch.float64: 2.0**40}
RANGE = {torch.float32: 2.0**8, torch.float64: 2.0**13}  # below which the mantissa holds every point of the grid


def snap(tensor: Tensor) -> Tensor:
    """Rounds to the grid, in place and unseen by autograd, so that the gradient passes straight through."""
    steps = STEPS_PER_UNIT[tensor.dtype]
    tensor.detach().mul_(steps).round_().mul_(1 / steps)
    return tensor


def put_back(tensor: Tensor, indices: Tensor | None, values: Tensor) -> Tensor:
    """`tensor` with stored `values` at the flat `indices`, or everywhere for None. It may be changed in place.

    `Tensor.put_` is refused by deterministic algorithms, and `unravel_index` would wait for the device.
    """
    if indices is None:
        return tensor.copy_(values)
    return tensor.flatten().scatter_(0, indices, values.to(tensor.dtype)).view(tensor.shape)
