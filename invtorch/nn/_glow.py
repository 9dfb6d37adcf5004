"""The multiscale Glow."""

import operator
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn

from .._engine import children
from .._module import Composite, pass_through
from .._route import Route
from .._sequential import InvertibleSequential
from ._actnorm import ActNorm
from ._affine import AffineCoupling
from ._base import require_positive
from ._glow_step import _Step
from ._linear import Conv1x1
from ._reshape import Concat, Split, Squeeze
from ._state import Device, HoldsSubnetworks


def _zero(module: nn.Module) -> None:
    for parameter in module.parameters():
        nn.init.zeros_(parameter)


class _StartsAtZero(nn.Module):
    """Makes a convolution zero whenever it is reset, even if the modules around it are not reset afterwards."""

    def reset_parameters(self) -> None:
        # Drawing the usual weights first uses up as many random numbers as a plain convolution does.
        super().reset_parameters()  # type: ignore[misc]
        _zero(self)


class _ZeroConv1d(_StartsAtZero, nn.Conv1d):
    pass


class _ZeroConv2d(_StartsAtZero, nn.Conv2d):
    pass


class _ZeroConv3d(_StartsAtZero, nn.Conv3d):
    pass


_CONVOLUTIONS = {1: nn.Conv1d, 2: nn.Conv2d, 3: nn.Conv3d}
_ZERO_CONVOLUTIONS = {1: _ZeroConv1d, 2: _ZeroConv2d, 3: _ZeroConv3d}


class _Subnetwork(nn.Sequential):
    """Starts at zero, so that its coupling starts as the identity."""

    def __init__(self, in_channels: int, hidden: int, out_channels: int, dims: int, **factory: Any) -> None:
        conv = _CONVOLUTIONS[dims]
        last = _ZERO_CONVOLUTIONS[dims](hidden, out_channels, 3, padding=1, **factory)
        first, middle = conv(in_channels, hidden, 3, padding=1, **factory), conv(hidden, hidden, 1, **factory)
        super().__init__(first, nn.ReLU(inplace=True), middle, nn.ReLU(inplace=True), last)

    def __getitem__(self, index: Any) -> Any:
        """A slice is a plain `nn.Sequential`. PyTorch would build it with this class's constructor."""
        if isinstance(index, slice):
            return nn.Sequential(OrderedDict(children(self)))[index]
        return super().__getitem__(index)

    def reset_parameters(self) -> None:
        """Zeroes the last layer, which in a pickled model may be a plain convolution."""
        _zero(self[-1])


class _ConditionalSubnetwork(_Subnetwork):
    def forward(self, x: Tensor, cond: Tensor) -> Tensor:  # type: ignore[override]
        if cond.ndim == 2:
            cond = cond.view(*cond.shape, *[1] * (x.ndim - 2)).expand(-1, -1, *x.shape[2:])
        else:
            cond = nn.functional.interpolate(cond, x.shape[2:], mode="area")
        return super().forward(torch.cat([x, cond], 1))


class _OnFirst(Composite):
    """Applies `layer` to the first of two tensors."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def _parts(self) -> list[Any]:
        return [self.layer]

    def _add_parts(self, route: Route, context: dict[str, Any]) -> None:
        first, second = route.args
        route.advance(first)
        pass_through(self.layer, route, context, in_chain=False)
        route.advance((route.value, second))


def _level(
    channels: int, levels: int, steps: int, hidden: int, cond_channels: int, dims: int, **factory: Any
) -> OrderedDict[str, Any]:
    """The layers of a level, which hold the coarser levels. Their names are the keys of `state_dict`.

    `factory` holds the `device` and the `dtype`.
    """
    channels *= 2**dims
    half, subnetwork = channels // 2, _ConditionalSubnetwork if cond_channels else _Subnetwork
    layers: OrderedDict[str, Any] = OrderedDict(squeeze=Squeeze())
    for step in range(steps):
        coupling = AffineCoupling(subnetwork(half + cond_channels, hidden, channels, dims, **factory))
        layers[f"step{step}"] = _Step(ActNorm(channels, **factory), Conv1x1(channels, **factory), coupling)
    if levels > 1:
        rest = _level(half, levels - 1, steps, hidden, cond_channels, dims, **factory)
        coarser = InvertibleSequential(rest, keep_input=False)
        layers.update(split=Split(half), coarser=_OnFirst(coarser), concat=Concat(half))
    layers["unsqueeze"] = Squeeze().reversed()
    return layers


class Glow(HoldsSubnetworks, InvertibleSequential):
    """Each level is `Squeeze`, then `steps` times `ActNorm`, `Conv1x1` and `AffineCoupling`.

    Half of a level's channels go on to the next level. The latents are then unsqueezed back into place.

    Shapes: `(N, channels, *sizes)` to the same, with `dims` sizes that are multiples of `2**levels`. With
    `cond_channels`, every call takes `cond=`: a vector `(N, cond_channels)`, or a signal with that many
    channels, which is resized for each level. `hidden` is the width of the subnetworks. `keep_input`,
    `budget` and `tolerance` are those of `InvertibleSequential`.

    Kingma and Dhariwal, "Glow" (2018), arXiv:1807.03039.

    >>> flow = Glow(3, levels=2, steps=2, hidden=16)
    >>> z, logdet = flow(torch.randn(4, 3, 8, 8), logdet=True)
    >>> flow.reversed()(z).shape
    torch.Size([4, 3, 8, 8])
    """

    def __init__(
        self,
        channels: int,
        levels: int,
        steps: int,
        hidden: int,
        *,
        cond_channels: int = 0,
        dims: int = 2,
        keep_input: bool = True,
        budget: float = 0,
        tolerance: float | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        channels, levels, steps, hidden = require_positive(
            self, channels=channels, levels=levels, steps=steps, hidden=hidden
        )
        cond_channels, dims = operator.index(cond_channels), operator.index(dims)
        if dims not in _CONVOLUTIONS or cond_channels < 0:
            raise ValueError(f"Glow needs dims of 1, 2 or 3 and cond_channels >= 0, not {dims} and {cond_channels}.")
        layers = _level(channels, levels, steps, hidden, cond_channels, dims, device=device, dtype=dtype)
        super().__init__(layers, keep_input=keep_input, budget=budget, tolerance=tolerance)
        self.channels, self.levels, self.cond_channels, self.dims = channels, levels, cond_channels, dims

    def _add_parts(self, route: Route, context: dict[str, Any]) -> None:
        x, cond = route.args[0], context.get("cond")
        if x.ndim != self.dims + 2 or x.size(1) != self.channels or any(n % 2**self.levels for n in x.shape[2:]):
            raise ValueError(
                f"This Glow takes (N, {self.channels}, *sizes) with {self.dims} sizes that are multiples of "
                f"{2**self.levels}, but the input has shape {tuple(x.shape)}."
            )
        if self.cond_channels and cond is None:
            raise TypeError(f"This Glow is conditional: pass `cond=`, with {self.cond_channels} channels.")
        expected = (x.size(0), self.cond_channels)
        if self.cond_channels and cond is not None and (cond.ndim not in (2, x.ndim) or cond.shape[:2] != expected):
            raise ValueError(
                f"`cond` must have shape {expected}, or that followed by {self.dims} sizes, not {tuple(cond.shape)}."
            )
        super()._add_parts(route, context)
