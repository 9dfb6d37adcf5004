"""Layers that move values between dimensions or tensors. They all preserve volume."""

import operator
from typing import Any

import torch
from torch import Tensor

from .._module import InvertibleModule
from .._route import zero_log_det
from ._base import require_positive


class _VolumePreserving(InvertibleModule):
    def log_det(self, *inputs: Tensor) -> Tensor:
        return zero_log_det(inputs[0])


class _Downsampling(_VolumePreserving):
    """Views a signal as blocks of 2 along each axis: `(N, C, 2, ..., 2, *halved sizes)`."""

    def _mix(self, blocks: Tensor, axes: int) -> Tensor:
        """An involution within each block."""
        return blocks

    def function(self, x: Tensor) -> Tensor:
        axes = x.ndim - 2
        if axes < 1 or any(size % 2 for size in x.shape[2:]):
            raise ValueError(
                f"{type(self).__name__} takes (N, C, *sizes) with one size or more, all even, but the input has "
                f"shape {tuple(x.shape)}."
            )
        pairs = x.reshape(*x.shape[:2], *(each for size in x.shape[2:] for each in (size // 2, 2)))
        blocks = pairs.permute(0, 1, *range(3, pairs.ndim, 2), *range(2, pairs.ndim, 2))
        return self._mix(blocks, axes).flatten(1, axes + 1)

    def inverse(self, y: Tensor) -> Tensor:
        axes = y.ndim - 2
        if axes < 1 or y.size(1) % 2**axes:
            raise ValueError(
                f"The inverse of {type(self).__name__} takes (N, C, *sizes) with one size or more, and C a "
                f"multiple of 2 per size, but the input has shape {tuple(y.shape)}."
            )
        blocks = self._mix(y.reshape(y.size(0), y.size(1) // 2**axes, *[2] * axes, *y.shape[2:]), axes)
        pairs = blocks.permute(0, 1, *(each for axis in range(2, axes + 2) for each in (axis + axes, axis)))
        return pairs.reshape(*blocks.shape[:2], *(2 * size for size in y.shape[2:]))


class Squeeze(_Downsampling):
    """`y[:, 4c + 2i + j, h, w] = x[:, c, 2h + i, 2w + j]`, and likewise for 1-D and 3-D signals.

    Shapes: `(N, C, H, W)` to `(N, 4C, H/2, W/2)`. It takes the options of `InvertibleModule`.

    Dinh et al., "Density estimation using Real NVP" (2017), arXiv:1605.08803.

    >>> Squeeze()(torch.randn(2, 3, 8, 8)).shape
    torch.Size([2, 12, 4, 4])
    """


class Haar(_Downsampling):
    """`Squeeze`, with each pair `(a, b)` along each axis replaced by `(a + b, a - b) / sqrt(2)`.

    Shapes: as `Squeeze`. The first of each channel's new channels is its scaled average. It takes the options
    of `InvertibleModule`.

    Ardizzone et al., "Guided Image Generation with Conditional Invertible Neural Networks" (2019),
    arXiv:1907.02392.

    >>> Haar()(torch.ones(1, 1, 2, 2)).flatten()
    tensor([2., 0., 0., 0.])
    """

    def _mix(self, blocks: Tensor, axes: int) -> Tensor:
        blocks = blocks if blocks.is_floating_point() else blocks * 1.0  # Sums of bytes would wrap around.
        for dim in range(2, axes + 2):
            first, second = blocks.unbind(dim)
            blocks = torch.stack([first + second, first - second], dim)
        return blocks * 2 ** (-axes / 2)


class _Cut(_VolumePreserving):
    def __init__(self, size: int, dim: int = 1, **options: bool) -> None:
        super().__init__(**options)
        (self.size,) = require_positive(self, size=size)
        self.dim = operator.index(dim)

    def _split(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if x.size(self.dim) <= self.size:
            raise ValueError(
                f"{type(self).__name__} cannot cut {self.size} from dimension {self.dim} of shape "
                f"{tuple(x.shape)} and leave a second part."
            )
        first, second = x.split([self.size, x.size(self.dim) - self.size], self.dim)
        return first.clone(), second.clone()  # views would keep all of `x` in memory

    def _concat(self, first: Tensor, second: Tensor) -> Tensor:
        if first.size(self.dim) != self.size or second.size(self.dim) == 0:
            raise ValueError(
                f"{type(self).__name__} joins a part of size {self.size} in dimension {self.dim} to one of size 1 "
                f"or more, but got shapes {tuple(first.shape)} and {tuple(second.shape)}."
            )
        return torch.cat([first, second], self.dim)

    def extra_repr(self) -> str:
        return f"{self.size}, dim={self.dim}"


class Split(_Cut):
    """`(x[:, :size], x[:, size:])`, along `dim`.

    Shapes: one tensor to two. `options` are those of `InvertibleModule`.

    Dinh et al., "Density estimation using Real NVP" (2017), arXiv:1605.08803, use it to factor out latents.

    >>> [part.shape for part in Split(1)(torch.randn(2, 3))]
    [torch.Size([2, 1]), torch.Size([2, 2])]
    """

    function: Any = _Cut._split
    inverse: Any = _Cut._concat


class Concat(_Cut):
    """`cat([x1, x2], dim)`, where `x1` has `size` in that dimension. It is `Split` the other way.

    Shapes: two tensors to one. `options` are those of `InvertibleModule`.

    Dinh et al., "Density estimation using Real NVP" (2017), arXiv:1605.08803, use it to gather latents.

    >>> Concat(1)(torch.randn(2, 1), torch.randn(2, 2)).shape
    torch.Size([2, 3])
    """

    function: Any = _Cut._concat
    inverse: Any = _Cut._split
