"""A step of Glow as one function, which has few operations besides its subnetwork to repeat in backward."""

import math
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor

from .. import _context, _engine
from .._route import Route
from .._sequential import InvertibleSequential
from ._actnorm import ActNorm
from ._affine import AffineCoupling, AffineHalf
from ._base import sum_per_sample, widen
from ._linear import Conv1x1, invert, under_autocast_as, without_autocast, without_tf32

_METHODS = "forward", "function", "inverse", "log_det", "function_and_log_det", "inverse_and_log_det"
_DEFAULTS = True, True, True  # of `invertible`, `checkpoint` and `check`


class _Step(InvertibleSequential):
    """One step of `Glow`.

    Its three layers are fused, unless one is replaced or patched, has a hook or its own options, or is uninitialised.
    Nor are they for a coupling with a `g`, or an input that is complex or has to be promoted.
    """

    def __init__(self, norm: ActNorm, mix: Conv1x1, coupling: AffineCoupling) -> None:
        super().__init__(OrderedDict(norm=norm, mix=mix, coupling=coupling), keep_input=False)

    def _can_fuse(self, x: Any) -> bool:
        layers = self._parts()
        if [type(layer) for layer in layers] != [ActNorm, Conv1x1, AffineCoupling]:
            return False
        norm, mix, coupling = layers
        if norm._is_due() or coupling.g is not None or coupling.dim != 1 or (std := norm.std).requires_grad:
            return False
        options = self._invertible, self._checkpoint, self.check
        for layer in layers:
            if layer.keep_input or (layer._invertible, layer._checkpoint, layer.check) not in (options, _DEFAULTS):
                return False
        fits = isinstance(x, Tensor) and x.ndim > 2 and x.size(1) == norm.channels == mix.channels
        fits = fits and x.is_floating_point() and (x.dtype is std.dtype or _can_stay_in_its_dtype(x, mix))
        is_patched = any(name in layer.__dict__ for layer in layers for name in _METHODS)  # older Dynamos lack `vars`
        return fits and not is_patched and all(map(_engine.is_bare_call, layers))

    def _add_parts(self, route: Route, context: dict[str, Any]) -> None:
        if len(route.args) != 1 or not self._can_fuse(route.args[0]):
            return super()._add_parts(route, context)
        _context.refuse_unused(self, context)
        return route.step(_Fused(self, route), context)


def _can_stay_in_its_dtype(x: Tensor, mix: Conv1x1) -> bool:
    """Whether the subnetwork takes `x` as it is, although `ActNorm`'s statistics have another dtype, as under FSDP."""
    return x.dtype is _engine.weight_dtype(mix) or (not x.is_meta and torch.is_autocast_enabled(x.device.type))


def _fold(norm: ActNorm, mix: Conv1x1) -> tuple[Tensor, Tensor]:
    """The matrix and the bias of the map that the two layers apply at each position."""
    scale, shift = norm._scale_and_shift()
    with without_autocast(scale):
        matrix = mix._matrix(inverse=False)
        return matrix * scale, matrix.mm(shift.to(matrix.dtype)[:, None])


class _Fused(_engine.Bijection):
    """One call of a step."""

    is_trusted = True
    has_run = False

    def __init__(self, step: _Step, route: Route) -> None:
        self.norm, self.mix, coupling = step._parts()
        self.half = AffineHalf(coupling, 0, coupling.f, route.args * 2, route)
        self.layer, self.has_side_output, self.reverse = step, route.wants_log_det, route.reverse

    def _apply(self, x: Tensor, inverse: bool) -> Tensor:
        """Applies `norm` and `mix` as one matrix, or their inverse."""
        with _engine.scope(compiler=None):  # it would take the subnetworks' places in Dynamo's cache
            matrix, bias = _engine.reuse(_fold, self.norm, self.mix)
        x = under_autocast_as(x, self.norm.shift)
        with without_autocast(x):
            flat = without_tf32(x).flatten(2)
            matrix, bias = invert(matrix) if inverse else matrix, bias.to(flat.dtype)
            matrices = matrix.to(flat.dtype).expand(x.size(0), -1, -1)
            return (matrices.bmm(flat - bias) if inverse else bias.baddbmm(matrices, flat)).view(x.shape).to(x.dtype)

    def function(self, x: Tensor, /, **context: Any) -> Any:
        if not self.reverse:
            x = self._apply(x, inverse=False)
        first, second = x.chunk(2, 1)
        first, log_derivative = self.half.update(first, second, context)
        y = torch.cat([first, second], 1)
        if self.reverse:
            y = self._apply(y, inverse=True)
        if not self.has_side_output:
            return y
        if self.has_run:  # The log-determinant saves nothing for backward, so a replay has no use for it.
            return y, None
        self.has_run, positions = True, math.prod(y.shape[2:])
        log_det = widen(self.norm._log_det() + self.mix._log_det())
        return y, sum_per_sample(log_derivative).add(log_det, alpha=-positions if self.reverse else positions)

    def inverse(self, y: Tensor, /, **context: Any) -> Tensor:
        if self.reverse:
            y = self._apply(y, inverse=False)
        first, second = y.chunk(2, 1)
        x = torch.cat([self.half.undo(first, second, context), second], 1)
        return x if self.reverse else self._apply(x, inverse=True)
