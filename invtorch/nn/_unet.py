"""The invertible U-Net."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .. import _context
from .._module import Composite, pass_through
from .._route import Route, zero_log_det
from ._additive import AdditiveCoupling
from ._base import require_positive
from ._glow import _CONVOLUTIONS, _ZERO_CONVOLUTIONS
from ._move import cut, join, move
from ._reshape import Squeeze
from ._state import Device, HoldsSubnetworks

_SQUEEZE = Squeeze()  # It does no arithmetic, so exact streams stay on their grid. `Haar` would take them off it.
_NARROWEST = 8  # hidden channels


def _subnetwork(in_channels: int, out_channels: int, dims: int, **factory: Any) -> nn.Module:
    """The default subnetwork. It starts at zero, ignores the batch size, and has no kink that rounding could flip."""
    hidden = max(in_channels, out_channels, _NARROWEST)
    return nn.Sequential(
        _CONVOLUTIONS[dims](in_channels, hidden, 3, padding=1, **factory),
        nn.GroupNorm(1, hidden, **factory),
        nn.SiLU(),
        _ZERO_CONVOLUTIONS[dims](hidden, out_channels, 3, padding=1, **factory),
    )


def _fold(x: Tensor, odd: list[int]) -> tuple[Tensor, ...]:
    """The two streams of the next level, and then the last row along each of the `odd` dimensions."""
    rows = []
    for dim in odd:
        x, row = x.split([x.size(dim) - 1, 1], dim)
        rows.append(row.clone())
    return *cut(_SQUEEZE.function(x), 2, 1), *rows


def _unfold(first: Tensor, second: Tensor, *rows: Tensor, odd: list[int]) -> Tensor:
    x = _SQUEEZE.inverse(torch.cat([first, second], 1))
    for dim, row in zip(odd[::-1], rows[::-1], strict=True):
        x = torch.cat([x, row], dim)
    return x


def _float32_halves(x: Tensor) -> tuple[Tensor, ...]:
    return tuple([half.float() for half in x.chunk(2, 1)])


class UNet(HoldsSubnetworks, Composite):
    """`U(x) = up([skip, unfold(V(fold(rest)))])`, where `[skip, rest] = down(x)` and `V` has one level fewer.

    `down` and `up` are `steps` additive couplings each, and the coarsest level is just `up(down(x))`. `skip` is
    the first half of the channels, or the larger one. `fold` is `Squeeze`, so a level has `2**dims / 2` times
    the channels of the one above. The last row of an odd size goes with the skip.

    Shapes: `(N, channels, *sizes)` to the same, with `dims` sizes of at least `2**(levels - 1)`.
    `subnet(in_channels, out_channels)` builds each subnetwork. The default is a convolution of width 3,
    `GroupNorm`, `SiLU` and another such convolution, which starts at zero: a new U-Net is the identity.

    The couplings are `down[level][step]` and `up[level][step]`, where level 0 is the finest. `exact` is theirs.
    `device` and `dtype` move the subnetworks. `keep_input` is that of `InvertibleSequential`, and `options` are
    the others of `InvertibleModule`.

    Etmann et al., "iUNets: Fully invertible U-Nets with Learnable Up- and Downsampling" (2020), arXiv:2005.05220.

    >>> net = UNet(4, levels=3, steps=2, dims=3)
    >>> net(torch.randn(1, 4, 9, 12, 7)).shape
    torch.Size([1, 4, 9, 12, 7])
    """

    dim = 1  # along which a route joins the streams

    def __init__(
        self,
        channels: int,
        levels: int,
        steps: int,
        subnet: Callable[[int, int], nn.Module] | None = None,
        *,
        dims: int = 2,
        exact: bool = False,
        keep_input: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        **options: bool,
    ) -> None:
        super().__init__(keep_input=keep_input, **options)
        if dims not in _CONVOLUTIONS:
            raise ValueError(f"{type(self).__name__} needs `dims` of 1, 2 or 3, not {dims!r}.")
        channels, levels, steps, dims = require_positive(self, channels=channels, levels=levels, steps=steps, dims=dims)
        if channels < 2:
            raise ValueError(
                f"{type(self).__name__} needs 2 channels or more to split, not {channels}. Widen the input with an "
                f"ordinary layer first, such as `nn.Conv{dims}d(1, 16, 3, padding=1)`."
            )
        if isinstance(subnet, nn.Module) or not (subnet is None or callable(subnet)):
            raise TypeError(
                f"{type(self).__name__} calls `subnet(in_channels, out_channels)` to build each subnetwork, since "
                f"their widths differ. Pass a function or a class, not a {type(subnet).__name__}."
            )
        self.channels, self.levels, self.steps, self.dims = channels, levels, steps, dims
        build = subnet or partial(_subnetwork, dims=dims, device=device, dtype=dtype)
        self.down, self.up = nn.ModuleList(), nn.ModuleList()
        for _ in range(levels):
            skip, rest = channels - channels // 2, channels // 2
            for side in (self.down, self.up):
                couplings = (AdditiveCoupling(build(rest, skip), build(skip, rest), exact=exact) for _ in range(steps))
                side.append(nn.ModuleList(couplings))
            channels = rest * 2**dims
        self._move(device, dtype)

    @property
    def exact(self) -> bool:
        """Whether its couplings are exact. Setting it sets theirs."""
        return any(getattr(layer, "exact", False) for layer in self._parts())

    @exact.setter
    def exact(self, value: bool) -> None:
        for layer in self._parts():
            if isinstance(layer, AdditiveCoupling):
                layer.exact = value

    def _parts(self) -> list[Any]:
        sides: Any = self.down, self.up
        return [layer for side in sides for level in side for layer in level]

    def _keeps_input(self, in_chain: bool) -> bool:
        return self.keep_input and not in_chain  # a chain around it has no more use for the input

    def _add_parts(self, route: Route, context: dict[str, Any]) -> None:
        _context.refuse_unused(self, context)
        self._require_input(route.args)
        if route.wants_log_det and route.log_det is None:
            route.log_det = zero_log_det(route.args[0])  # now, while the input is not yet freed
        dtype = route.args[0].dtype
        down, up = (self.up, self.down) if route.reverse else (self.down, self.up)
        if dtype in (torch.bfloat16, torch.float16) and all(getattr(each, "exact", False) for each in self._parts()):
            self._widen(route)
        skips = []
        for level in range(self.levels):
            if level:
                skips.append(self._descend(route))
            _pass_through_all(down[level], route, context)
        for level in reversed(range(self.levels)):
            _pass_through_all(up[level], route, context)
            if level:
                self._ascend(route, *skips.pop())
        if self.exact:
            route.narrow([dtype])
        route.join()

    def _widen(self, route: Route) -> None:
        """Starts from a copy. Nearly all 16-bit numbers lie on the grid, so backward can rebuild it in full."""
        if route.recorder.may_drop(route.args[0]):
            move(route, self, _float32_halves, partial(join, dim=1))
        else:  # A step would hold the input until backward. This way it goes as soon as the caller lets go of it.
            route.advance(_float32_halves(route.args[0]))
        route.split_by = self

    def _descend(self, route: Route) -> tuple[Tensor, list[Tensor], list[int]]:
        """Folds the second stream. Returns the first, the rows that are left over, and their dimensions."""
        self._split(route)
        skip, odd = route.args[0], [dim for dim in range(2, 2 + self.dims) if route.args[0].size(dim) % 2]
        route.advance(route.args[1])
        move(route, self, partial(_fold, odd=odd), partial(_unfold, odd=odd))
        rows = list(route.args[2:])
        route.advance(route.args[:2])
        return skip, rows, odd

    def _ascend(self, route: Route, skip: Tensor, rows: list[Tensor], odd: list[int]) -> None:
        self._split(route)
        route.advance((*route.args, *rows))
        move(route, self, partial(_unfold, odd=odd), partial(_fold, odd=odd))
        route.advance((skip, route.value))

    def _split(self, route: Route) -> None:
        """Makes sure that `route` carries the two halves of the channels.

        A layer with a hook leaves them joined, and one that the user has put in may have cut other parts.
        """
        if route.split_by is not None and (route.split_by.dim != self.dim or len(route.args) != 2):
            route.join()
        if route.split_by is None:
            move(route, self, partial(cut, count=2, dim=1), partial(join, dim=1))
            route.split_by = self

    def _require_input(self, inputs: tuple[Any, ...]) -> None:
        name = type(self).__name__
        if len(inputs) != 1 or not isinstance(x := inputs[0], Tensor):
            found = ", ".join(type(each).__name__ for each in inputs)
            raise TypeError(f"{name} takes one tensor, but got ({found}). Pass context by keyword.")
        shape, smallest = tuple(x.shape), 2 ** (self.levels - 1)
        if x.ndim != self.dims + 2:
            fixes = ["add a batch dimension with `x[None]`"] * (x.ndim == self.dims + 1)
            fixes += [f"build it with `dims={x.ndim - 2}`"] * (x.ndim - 2 in _CONVOLUTIONS)
            raise ValueError(
                f"This {name} has `dims={self.dims}`, so it takes {self.dims + 2} dimensions, (N, {self.channels}, "
                f"{', '.join('DHW'[-self.dims :])}), but the input has shape {shape}."
                + (f" To fix that, {', or '.join(fixes)}." if fixes else "")
            )
        if shape[1] != self.channels:
            raise ValueError(
                f"This {name} was built for {self.channels} channels in dimension 1, but the input has shape {shape}. "
                f"Put an ordinary layer in front, such as `nn.Conv{self.dims}d({shape[1]}, {self.channels}, 1)`."
            )
        if any(size < smallest for size in shape[2:]):
            most = int(min(shape[2:])).bit_length()
            raise ValueError(
                f"This {name} has {self.levels} levels, each half the size of the one above, so it needs sizes of "
                f"{smallest} or more, but the input has shape {shape}. Pad the input"
                + (f", or build it with `levels={most}` or fewer." if most else ".")
            )

    def extra_repr(self) -> str:
        sizes = f"{self.channels}, levels={self.levels}, steps={self.steps}, dims={self.dims}"
        return sizes + (", exact=True" if self.exact else "")


def _pass_through_all(layers: Any, route: Route, context: dict[str, Any]) -> None:
    for layer in list(layers)[::-1] if route.reverse else layers:
        pass_through(layer, route, context and _context.select(layer, context), in_chain=True)
