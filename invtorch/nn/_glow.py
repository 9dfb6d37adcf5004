"""The multiscale Glow."""

from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn

from .._module import Composite, pass_through
from .._route import Route
from .._sequential import InvertibleSequential
from ._actnorm import ActNorm
from ._affine import AffineCoupling
from ._base import require_positive
from ._glow_step import _Step
from ._linear import Conv1x1
from ._reshape import Concat, Split, Squeeze

_CONVOLUTIONS = {1: nn.Conv1d, 2: nn.Conv2d, 3: nn.Conv3d}


class _Subnetwork(nn.Sequential):
    """Starts at zero, so that its coupling starts as the identity."""

    def __init__(self, in_channels: int, hidden: int, out_channels: int, dims: int) -> None:
        conv = _CONVOLUTIONS[dims]
        last = conv(hidden, out_channels, 3, padding=1)
        for parameter in last.parameters():
            nn.init.zeros_(parameter)
        first, middle = conv(in_channels, hidden, 3, padding=1), conv(hidden, hidden, 1)
        super().__init__(first, nn.ReLU(inplace=True), middle, nn.ReLU(inplace=True), last)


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


def _level(channels: int, levels: int, steps: int, hidden: int, cond_channels: int, dims: int) -> OrderedDict[str, Any]:
    """The layers of a level, which hold the coarser levels. Their names are the keys of `state_dict`."""
    channels *= 2**dims
    half, subnetwork = channels // 2, _ConditionalSubnetwork if cond_channels else _Subnetwork
    layers: OrderedDict[str, Any] = OrderedDict(squeeze=Squeeze())
    for step in range(steps):
        coupling = AffineCoupling(subnetwork(half + cond_channels, hidden, channels, dims))
        layers[f"step{step}"] = _Step(ActNorm(channels), Conv1x1(channels), coupling)
    if levels > 1:
        coarser = InvertibleSequential(_level(half, levels - 1, steps, hidden, cond_channels, dims), keep_input=False)
        layers.update(split=Split(half), coarser=_OnFirst(coarser), concat=Concat(half))
    layers["unsqueeze"] = Squeeze().reversed()
    return layers


class Glow(InvertibleSequential):
    """Each level is `Squeeze`, then `steps` times `ActNorm`, `Conv1x1` and `AffineCoupling`.

    Half of a level's channels go on to the next level. The latents are then unsqueezed back into place.

    Shapes: `(N, channels, *sizes)` to the same, with `dims` sizes that are multiples of `2**levels`. With
    `cond_channels`, every call takes `cond=`: a vector `(N, cond_channels)`, or a signal with that many
    channels, which is resized for each level. `hidden` is the width of the subnetworks. `keep_input` and
    `budget` are those of `InvertibleSequential`.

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
    ) -> None:
        require_positive(self, channels=channels, levels=levels, steps=steps, hidden=hidden)
        if dims not in _CONVOLUTIONS or cond_channels < 0:
            raise ValueError(f"Glow needs dims of 1, 2 or 3 and cond_channels >= 0, not {dims} and {cond_channels}.")
        layers = _level(channels, levels, steps, hidden, cond_channels, dims)
        super().__init__(layers, keep_input=keep_input, budget=budget)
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
