"""The affine coupling."""

import math
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._engine import reuse
from .._route import Route
from ._coupling import Coupling, Half, Subnetwork
from ._state import Device

_SPLITS_BATCH = (
    "a log-determinant has one value for each sample along dimension 0, but this layer splits that dimension, so its "
    "values belong to no sample. Split another one, and give a lone sample a batch of one, as in `x[None]`."
)


class Affine(NamedTuple):
    """The map that a subnetwork's output stands for."""

    log_scale: Tensor
    scale: Tensor
    shift: Tensor

    @staticmethod
    def of(output: Tensor, dtype: torch.dtype, dim: int, clamp: float) -> "Affine":
        raw, shift = output.chunk(2, dim)
        raw = raw if raw.dtype == dtype else raw.to(torch.promote_types(raw.dtype, dtype))
        log_scale = torch.tanh((raw if raw.itemsize > 2 else raw.float()) / clamp) * clamp
        return Affine(log_scale, log_scale.exp(), shift)

    def apply(self, stream: Tensor, reverse: bool) -> Tensor:
        scale, shift = self.scale, self.shift
        if scale.dtype != stream.dtype:
            scale = scale.to(torch.promote_types(shift.dtype, stream.dtype))
        return (stream - shift) / scale if reverse else stream * scale + shift

    def log_derivative(self, reverse: bool) -> Tensor:
        return -self.log_scale if reverse else self.log_scale


def _evaluate(subnetwork: Any, other: Tensor, shape: Any, dim: int, clamp: float, /, **context: Any) -> Any:
    """All that the two directions have in common. An output of the wrong shape is returned as it is."""
    output = subnetwork(other, **context)
    is_right = isinstance(output, Tensor) and output.shape == shape
    return Affine.of(output, other.dtype, dim, clamp) if is_right else output


class AffineHalf(Half):
    def __init__(self, layer: Any, target: int, subnetwork: Any, inputs: tuple[Tensor, ...], route: Route) -> None:
        super().__init__(layer, target, subnetwork, inputs, route)
        self.clamp, self.has_side_output = layer.clamp, route.wants_log_det
        is_along_batch = self.has_side_output and self.dim <= 0 and self.dim in (0, -inputs[0].ndim)
        if is_along_batch and (self.is_joined or route.split_by is not None) and not torch.compiler.is_compiling():
            warnings.warn(f"{type(layer).__name__}: {_SPLITS_BATCH}", stacklevel=2)

    def _affine(self, stream: Tensor, other: Tensor, context: dict[str, Any]) -> Affine:
        shape = list(stream.shape)
        shape[self.dim] *= 2
        result = reuse(_evaluate, self.subnetwork, other, tuple(shape), self.dim, self.clamp, **context)
        if not isinstance(result, Affine):
            raise self.wrong_shape(result, tuple(shape), stream, other)
        return result

    def update(self, stream: Tensor, other: Tensor, context: dict[str, Any]) -> tuple[Tensor, Tensor]:
        affine = self._affine(stream, other, context)
        return affine.apply(stream, self.reverse), affine.log_derivative(self.reverse)

    def undo(self, stream: Tensor, other: Tensor, context: dict[str, Any]) -> Tensor:
        return self._affine(stream, other, context).apply(stream, not self.reverse)


def require_clamp(clamp: float) -> float:
    if not 0 < clamp < math.inf:
        raise ValueError(f"`clamp` bounds the log-scale, so it must be positive and finite, not {clamp!r}.")
    return float(clamp)


class AffineCoupling(Coupling):
    """`y1 = x1 * exp(s) + t` with `(r, t) = f(x2)` and `s = clamp * tanh(r / clamp)`; then `y2` from `g(y1)`.

    Shapes: one tensor, split along `dim` with the larger half first, or the two streams. It returns the same
    form. Each subnetwork returns twice the channels of the stream that it updates, log-scale first. Without
    `g`, `y2 = x2`. `device` and `dtype` move the subnetworks. `options` are those of `InvertibleModule`.

    Dinh et al., "Density estimation using Real NVP" (2017), arXiv:1605.08803.

    >>> layer = AffineCoupling(torch.nn.Linear(3, 6))
    >>> y, logdet = layer(torch.randn(5, 6), logdet=True)
    >>> y.shape, logdet.shape
    (torch.Size([5, 6]), torch.Size([5]))
    """

    _half = _exact_half = AffineHalf

    def __init__(
        self,
        f: Subnetwork,
        g: Subnetwork | None = None,
        *,
        dim: int = 1,
        clamp: float = 2.0,
        device: Device = None,
        dtype: torch.dtype | None = None,
        **options: bool,
    ) -> None:
        super().__init__(f, g, dim, device=device, dtype=dtype, **options)
        self.clamp = require_clamp(clamp)
