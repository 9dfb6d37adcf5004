"""The recursive coupling."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .. import _context
from .._engine import reuse
from .._module import InvertibleModule
from .._overrides import warn_if_skipped
from ._affine import Affine, require_clamp
from ._base import require_channels, require_positive, sum_per_sample
from ._state import Device, HoldsSubnetworks


class HINTCoupling(HoldsSubnetworks, InvertibleModule):
    """`H(x) = [H(x1), H(x2) * exp(s) + t]`, where `(s, t)` come from a subnetwork of `x1`.

    The recursion halves the channels, larger half first, until one is left or after `depth` levels. In full,
    the Jacobian is a dense triangle. Each log-scale is softly bounded as in `AffineCoupling`. A channel is
    scaled once per level, so `clamp` bounds the sum: a split with `L` levels to go takes `clamp / L`, and
    leaves the rest to its halves.

    Shapes: `(N, channels, *)` to the same. `subnet(in_channels, out_channels)` builds each subnetwork.
    `device` and `dtype` move the subnetworks. `options` are those of `InvertibleModule`.

    Kruse et al., "HINT: Hierarchical Invertible Neural Transport for Density Estimation and Bayesian Inference"
    (2021), arXiv:1905.10687.

    >>> layer = HINTCoupling(8, nn.Linear)
    >>> layer.check_inverse(torch.randn(5, 8))
    True
    """

    def __init__(
        self,
        channels: int,
        subnet: Callable[[int, int], nn.Module],
        *,
        depth: int | None = None,
        clamp: float = 2.0,
        device: Device = None,
        dtype: torch.dtype | None = None,
        **options: bool,
    ) -> None:
        super().__init__(**options)
        channels, depth = require_positive(self, channels=channels, depth=channels if depth is None else depth)
        if channels < 2:
            raise ValueError(f"HINTCoupling needs 2 channels or more to split, not {channels}.")
        self.channels, self.clamp = channels, require_clamp(clamp)
        self.sizes = [channels - channels // 2, channels // 2]
        self.subnet = subnet(self.sizes[0], 2 * self.sizes[1])
        self.depth = min(depth, (channels - 1).bit_length())
        rest: dict[str, Any] = {"depth": self.depth - 1, "clamp": clamp - clamp / self.depth}
        self.first, self.second = (
            HINTCoupling(size, subnet, **rest) if size > 1 and self.depth > 1 else None for size in self.sizes
        )
        self._move(device, dtype)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.function_and_log_det is HINTCoupling.function_and_log_det:
            fix = "override `function_and_log_det` and `inverse_and_log_det` too"
            warn_if_skipped(cls, ("function", "inverse", "log_det"), fix)

    def _keywords(self) -> _context.Keywords:
        return _context.union_of(each for each in (self.subnet, self.first, self.second) if each is not None)

    def _couple(self, x1: Tensor, x2: Tensor, context: dict[str, Any], reverse: bool) -> tuple[Tensor, Tensor]:
        output = reuse(self.subnet, x1.contiguous(), **_context.select(self.subnet, context))
        expected = (x2.size(0), 2 * x2.size(1), *x2.shape[2:])
        if not isinstance(output, Tensor) or output.shape != expected:
            found = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
            raise ValueError(
                f"HINTCoupling: given shape {tuple(x1.shape)}, a subnetwork must return shape {expected}, but it "
                f"returned {found}."
            )
        affine = Affine.of(output, x2.dtype, 1, self.clamp / self.depth)
        return affine.apply(x2, reverse), sum_per_sample(affine.log_derivative(reverse))

    def _map(self, x: Tensor, context: dict[str, Any], reverse: bool) -> tuple[Tensor, Tensor]:
        x1, x2 = x.split(self.sizes, 1)
        y1, first = _descend(self.first, x1, context, reverse)
        if reverse:
            x2, own = self._couple(y1, x2, context, reverse)
            y2, second = _descend(self.second, x2, context, reverse)
        else:
            x2, second = _descend(self.second, x2, context, reverse)
            y2, own = self._couple(x1, x2, context, reverse)
        return torch.cat([y1, y2], 1), own + first + second

    def _checked(self, x: Tensor, context: dict[str, Any], reverse: bool) -> tuple[Tensor, Tensor]:
        require_channels(self, x, self.channels)
        _context.refuse_unused(self, context)
        return self._map(x, context, reverse)

    def function_and_log_det(self, x: Tensor, **context: Any) -> tuple[Tensor, Tensor]:
        return self._checked(x, context, reverse=False)

    def inverse_and_log_det(self, y: Tensor, **context: Any) -> tuple[Tensor, Tensor]:
        return self._checked(y, context, reverse=True)

    def function(self, x: Tensor, **context: Any) -> Tensor:
        return self._checked(x, context, reverse=False)[0]

    def inverse(self, y: Tensor, **context: Any) -> Tensor:
        return self._checked(y, context, reverse=True)[0]

    def log_det(self, x: Tensor, **context: Any) -> Tensor:
        return self._checked(x, context, reverse=False)[1]

    def extra_repr(self) -> str:
        return f"{self.channels}, depth={self.depth}, clamp={self.clamp:g}"


def _descend(part: HINTCoupling | None, x: Tensor, context: dict[str, Any], reverse: bool) -> tuple[Tensor, Any]:
    return (x, 0) if part is None else part._map(x, context, reverse)
