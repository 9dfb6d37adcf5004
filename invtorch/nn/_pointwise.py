"""Layers that act at each position and learn nothing."""

import math

import torch
from torch import Tensor, nn

from .._module import InvertibleModule
from .._route import zero_log_det
from ._base import require_channels, require_positive, sum_per_sample
from ._state import Device, HoldsPermutation


class Permute(HoldsPermutation, InvertibleModule):
    """`y[:, i] = x[:, order[i]]`, for a random `order` that is drawn once and kept in `state_dict`.

    Shapes: `(N, channels, *)` to the same. `dtype` has no effect, since the layer holds only integers. `options`
    are those of `InvertibleModule`.

    Kingma and Dhariwal, "Glow" (2018), arXiv:1807.03039, compare it with `Conv1x1`.

    >>> Permute(4).check_inverse(torch.randn(2, 4))
    True
    """

    _permutation_name = "order"

    def __init__(
        self, channels: int, *, device: Device = None, dtype: torch.dtype | None = None, **options: bool
    ) -> None:
        super().__init__(**options)
        (self.channels,) = require_positive(self, channels=channels)
        self.register_buffer("order", torch.randperm(self.channels, device=device))

    @property
    def order(self) -> Tensor:
        """A copy of the permutation. Assign to this attribute to change it."""
        return self._read_permutation()

    def reset_parameters(self) -> None:
        """Draws a new order."""
        self._write_permutation(torch.randperm(self.channels, device=self._stored_permutation().device))

    def function(self, x: Tensor) -> Tensor:
        require_channels(self, x, self.channels)
        return x.index_select(1, self.order)

    def inverse(self, y: Tensor) -> Tensor:
        require_channels(self, y, self.channels)
        return y.index_select(1, self._read_inverse_permutation())

    def log_det(self, x: Tensor) -> Tensor:
        return zero_log_det(x)

    def extra_repr(self) -> str:
        return str(self.channels)


class LeakyReLU(InvertibleModule):
    """`y = x` where `x > 0`, and `negative_slope * x` elsewhere.

    Shapes: any, to the same. The inverse multiplies rounding errors by `1 / negative_slope`, so a deep chain
    wants a slope near 1. `options` are those of `InvertibleModule`.

    Maas et al., "Rectifier Nonlinearities Improve Neural Network Acoustic Models" (2013).

    >>> LeakyReLU(0.5).inverse(torch.tensor([-1.0, 1.0]))
    tensor([-2.,  1.])
    """

    def __init__(self, negative_slope: float = 0.01, **options: bool) -> None:
        super().__init__(**options)
        if not 0 < negative_slope < math.inf:
            raise ValueError(f"LeakyReLU has an inverse only for a negative_slope above 0, not {negative_slope}.")
        self.negative_slope = float(negative_slope)

    def function(self, x: Tensor) -> Tensor:
        return nn.functional.leaky_relu(x, self.negative_slope)

    def inverse(self, y: Tensor) -> Tensor:
        return nn.functional.leaky_relu(y, 1 / self.negative_slope)

    def log_det(self, x: Tensor) -> Tensor:
        return sum_per_sample((x <= 0).to(x.dtype)) * math.log(self.negative_slope)

    def extra_repr(self) -> str:
        return str(self.negative_slope)
