"""Activation normalisation."""

from typing import Any

import torch
from torch import Tensor, nn

from .._module import InvertibleModule
from .._route import Route
from ._base import at_each_position, per_channel, require_channels, require_positive, widen
from ._state import Device

# A first batch is suspect if it has fewer values per channel than this, and gives a scale beyond this factor.
# The scales multiply along a chain, so a deep Glow can drift when none of them is much larger.
_FEW_VALUES = 16
_EXTREME_SCALE = 5


class ActNorm(InvertibleModule):
    """`y = (x - mean) / std * exp(log_scale) + shift`, per channel.

    `mean` and `std` are set once, so that the first batch in training mode comes out with mean 0 and variance
    1, whichever way it passes. A channel that varies by less than 1e-6 is not scaled, and a batch that is empty or
    not finite does not count. Under `torch.distributed` it is the batch of all ranks, so every rank has to make the
    call. `log_scale` and `shift` are learned, and start at 0. `reset_parameters` makes it wait for a first batch again.

    Shapes: `(N, channels, *)` to the same. `options` are those of `InvertibleModule`.

    Kingma and Dhariwal, "Glow" (2018), arXiv:1807.03039.

    >>> y = ActNorm(3)(5 + 2 * torch.randn(64, 3, 8))
    >>> round(y.std().item(), 2)
    1.0
    """

    mean: Tensor
    std: Tensor
    initialized: Tensor  # It is floating-point so that it can be averaged, and any value above 0 means yes.
    _values_seen = 0  # This counts the values per channel in the first batch, and is 0 if that is unknown.

    def __init__(
        self, channels: int, *, device: Device = None, dtype: torch.dtype | None = None, **options: bool
    ) -> None:
        super().__init__(**options)
        (self.channels,) = require_positive(self, channels=channels)
        zeros = torch.zeros(self.channels, device=device, dtype=dtype)
        self.log_scale = nn.Parameter(zeros.clone())
        self.shift = nn.Parameter(zeros.clone())
        # Buffers, since a write to a sharded parameter in forward would be lost.
        self.register_buffer("mean", zeros)
        self.register_buffer("std", torch.ones_like(zeros))
        self.register_buffer("initialized", zeros.new_zeros(()))
        self._has_looked = False  # spares every later call a wait for the device
        self.register_load_state_dict_post_hook(_look_again)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Makes the layer the identity, and has it wait for a first batch again."""
        for tensor in (self.log_scale, self.shift, self.mean, self.initialized):
            tensor.zero_()
        self.std.fill_(1)
        self._has_looked, self._values_seen = False, 0

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _make_flag_floating_point(self)

    def _is_initialized(self) -> Tensor:
        return self.initialized.real > 0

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
        if is_compiling or not self._is_initialized():
            mean, std, count = _statistics(x, self.mean.is_complex())
            mean, std = (-mean / std, 1 / std) if reverse else (mean, std)
            is_first = ~self._is_initialized() & (mean + std).isfinite().all()
            self.mean.copy_(torch.where(is_first, mean, self.mean))
            self.std.copy_(torch.where(is_first, std, self.std))
            self.initialized.masked_fill_(is_first, 1)
            if not is_compiling and is_first:
                self._values_seen = int(count)
        self._has_looked = x.numel() > 0 if is_compiling else bool(self._is_initialized())

    def _likely_cause(self) -> str | None:
        """Explains a drifting reconstruction, if a first batch that was too small may be to blame."""
        if not 0 < self._values_seen < _FEW_VALUES:
            return None
        factor = widen(self.std).abs().log().abs().max().exp().item()
        if factor < _EXTREME_SCALE:
            return None
        return (
            f"An ActNorm was set from a first batch with only {self._values_seen} values per channel, and scales a "
            f"channel by a factor of {factor:.0f}. Call `reset_parameters()` on it, or on the Glow that holds it, "
            "and pass a larger first batch."
        )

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
        return (self.log_scale - self.std.log()).sum().real

    def log_det(self, x: Tensor) -> Tensor:
        return at_each_position(self._log_det(), x, self.channels)

    def extra_repr(self) -> str:
        return str(self.channels)


def _look_again(layer: Any, incompatible_keys: Any) -> None:
    layer._has_looked, layer._values_seen = False, 0
    _make_flag_floating_point(layer)


def _make_flag_floating_point(layer: ActNorm) -> None:
    """Converts a boolean flag, which a pickle may hold, or a state_dict that is loaded with `assign=True`."""
    if layer.initialized.dtype == torch.bool:
        layer.initialized = layer.initialized.to(layer.mean.dtype)


def _statistics(x: Tensor, has_complex_mean: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The mean and the standard deviation of each channel, and the number of values that each comes from."""
    values = widen(x).transpose(0, 1).flatten(1)

    def average(values: Tensor) -> tuple[Tensor, Tensor]:
        sums = torch.cat([values.sum(1), values.new_full((1,), values.size(1))])
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            torch.distributed.all_reduce(sums)
        return sums[:-1] / sums[-1], sums[-1]

    mean, _ = average(values if has_complex_mean else values.real)
    variance, count = average((values - mean[:, None]).abs().square())
    std = variance.sqrt()
    is_constant = std < 1e-6 + 8 * torch.finfo(std.dtype).eps * mean.abs()  # but for the rounding of `mean`
    return mean, torch.where(is_constant, 1, std), count
