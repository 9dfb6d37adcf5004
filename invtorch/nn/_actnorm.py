"""Activation normalisation."""

from typing import Any

import torch
from torch import Tensor, nn

from .._module import InvertibleModule
from .._route import Route
from ._base import at_each_position, per_channel, require_channels, require_positive, widen


class ActNorm(InvertibleModule):
    """`y = (x - mean) / std * exp(log_scale) + shift`, per channel.

    `mean` and `std` are set once, so that the first batch in training mode comes out with mean 0 and variance
    1, whichever way it passes. A constant channel is not scaled, and a batch that is empty or not finite does
    not count. Under `torch.distributed` it is the batch of all ranks, so every rank has to make the call.
    `log_scale` and `shift` are learned, and start at 0.

    Shapes: `(N, channels, *)` to the same. `options` are those of `InvertibleModule`.

    Kingma and Dhariwal, "Glow" (2018), arXiv:1807.03039.

    >>> y = ActNorm(3)(5 + 2 * torch.randn(64, 3, 8))
    >>> round(y.std().item(), 2)
    1.0
    """

    mean: Tensor
    std: Tensor
    initialized: Tensor

    def __init__(self, channels: int, **options: bool) -> None:
        super().__init__(**options)
        require_positive(self, channels=channels)
        self.channels = channels
        self.log_scale = nn.Parameter(torch.zeros(channels))
        self.shift = nn.Parameter(torch.zeros(channels))
        # Buffers, since a write to a sharded parameter in forward would be lost.
        self.register_buffer("mean", torch.zeros(channels))
        self.register_buffer("std", torch.ones(channels))
        self.register_buffer("initialized", torch.tensor(False))
        self._has_looked = False  # spares every later call a wait for the device
        self.register_load_state_dict_post_hook(_look_again)

    def _is_due(self) -> bool:
        return self.training and not self._has_looked

    def _add_steps(self, route: Route, context: dict[str, Any]) -> None:
        if self._is_due():
            self._initialize(route.args[0].detach(), route.reverse)
        super()._add_steps(route, context)

    def _initialize(self, x: Tensor, reverse: bool) -> None:
        require_channels(self, x, self.channels)
        if x.is_meta:
            return
        is_compiling = torch.compiler.is_compiling()  # a graph cannot branch on the flag, so `where` chooses
        if is_compiling or not self.initialized:
            mean, std = _statistics(x)
            mean, std = (-mean / std, 1 / std) if reverse else (mean, std)
            is_first = ~self.initialized & (mean + std).isfinite().all()
            self.mean.copy_(torch.where(is_first, mean, self.mean))
            self.std.copy_(torch.where(is_first, std, self.std))
            self.initialized.logical_or_(is_first)
        self._has_looked = x.numel() > 0 if is_compiling else bool(self.initialized)

    def _scale_and_shift(self) -> tuple[Tensor, Tensor]:
        scale = self.log_scale.exp() / self.std
        return scale, self.shift - self.mean * scale

    def _shaped_for(self, x: Tensor) -> list[Tensor]:
        require_channels(self, x, self.channels)
        return [per_channel(each, x) for each in self._scale_and_shift()]

    def function(self, x: Tensor) -> Tensor:
        scale, shift = self._shaped_for(x)
        return torch.addcmul(shift, x, scale)

    def inverse(self, y: Tensor) -> Tensor:
        scale, shift = self._shaped_for(y)
        return (y - shift) / scale

    def _log_det(self) -> Tensor:
        return (self.log_scale - self.std.log()).sum()

    def log_det(self, x: Tensor) -> Tensor:
        return at_each_position(self._log_det(), x, self.channels)

    def extra_repr(self) -> str:
        return str(self.channels)


def _look_again(layer: Any, incompatible_keys: Any) -> None:
    layer._has_looked = False


def _statistics(x: Tensor) -> tuple[Tensor, Tensor]:
    values = widen(x).transpose(0, 1).flatten(1)

    def average(values: Tensor) -> Tensor:
        sums = torch.cat([values.sum(1), values.new_full((1,), values.size(1))])
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            torch.distributed.all_reduce(sums)
        return sums[:-1] / sums[-1]

    mean = average(values)
    std = average((values - mean[:, None]).square()).sqrt()
    is_constant = std < 1e-6 + 8 * torch.finfo(std.dtype).eps * mean.abs()  # but for the rounding of `mean`
    return mean, torch.where(is_constant, 1, std)
