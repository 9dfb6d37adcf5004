"""An additive half-step that its inverse undoes bit for bit. `docs/exact.md` has the method."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from .. import _engine
from ._coupling import Half

_STEPS_PER_UNIT = {torch.float32: 2.0**16, torch.float64: 2.0**40}


def add(stream: Tensor, step: Tensor, reverse: bool) -> Tensor:
    return stream - step if reverse else stream + step


def _largest(tensor: Tensor) -> float:
    return torch.linalg.vector_norm(tensor.detach(), math.inf).item()


def _snap(tensor: Tensor) -> Tensor:
    """Rounds to the grid, in place and unseen by autograd, so that the gradient passes straight through."""
    steps = _STEPS_PER_UNIT[tensor.dtype]
    tensor.detach().mul_(steps).round_().mul_(1 / steps)
    return tensor


def _evaluate(subnetwork: Any, stream: Tensor, /, **context: Any) -> Tensor:
    """Gives the same bits whether or not it is checkpointed, and whatever the stream's strides and dtype."""
    for parameter in subnetwork.parameters() if isinstance(subnetwork, nn.Module) else ():
        if parameter.is_floating_point():
            stream = stream.to(parameter.dtype)
            break
    stream, kind = stream.contiguous(), stream.device.type
    if not torch.is_autocast_enabled(kind):
        return subnetwork(stream, **context)
    # With the cache, a shared weight's gradients would be summed in low precision.
    with torch.autocast(kind, torch.get_autocast_dtype(kind), cache_enabled=False):
        return subnetwork(stream, **context)


class ExactHalf(Half):
    """On the grid and within its range, sums are exact. The few other elements are remembered."""

    is_lossless = checks_bits = True
    lost: tuple[Tensor | None, Tensor] | None = None  # flat indices (None for all) and values

    def _step(self, stream: Tensor, output: Tensor) -> Tensor:
        return _snap(output.to(torch.promote_types(stream.dtype, torch.float32), copy=True))

    def update(self, stream: Tensor, other: Tensor, context: dict[str, Any]) -> tuple[Tensor, None]:
        if not stream.is_floating_point():
            raise TypeError(f"`exact=True` needs real floating-point streams, not {stream.dtype}.")
        output = _engine.reuse(_evaluate, self.subnetwork, other, **context)
        if not isinstance(output, Tensor) or output.shape != stream.shape:
            raise self.wrong_shape(output, stream.shape, stream, other)
        step = self._step(stream, output)
        updated = _snap(add(stream, step, self.reverse))
        if self.is_dropped:
            self._remember_lost(stream.detach(), step.detach(), updated.detach(), output)
        return updated, None

    def _remember_lost(self, stream: Tensor, step: Tensor, updated: Tensor, output: Tensor) -> None:
        rebuilt = add(updated, step, not self.reverse).to(stream.dtype)
        if torch.equal(rebuilt, stream):
            return
        if not math.isfinite(_largest(updated)) and math.isfinite(_largest(stream) + _largest(output)):
            raise _engine.InversionError(
                f"An activation of {max(_largest(stream), _largest(output)):.3g} is beyond the range "
                "of `exact=True`. Scale the subnetwork's output down, or use float64."
            )
        indices = (rebuilt != stream).flatten().nonzero().squeeze(1)
        is_dense = len(indices) * (indices.itemsize + stream.itemsize) > stream.nbytes
        self.lost = (None, stream.clone()) if is_dense else (indices, stream.take(indices))

    def undo(self, stream: Tensor, other: Tensor, context: dict[str, Any]) -> Tensor:
        output = _engine.reuse(_evaluate, self.subnetwork, other, **context)
        rebuilt = add(stream, self._step(stream, output), not self.reverse)
        if self.lost is None:
            return rebuilt
        indices, values = self.lost
        if indices is None:
            return values
        rebuilt[torch.unravel_index(indices, rebuilt.shape)] = values.to(rebuilt.dtype)
        return rebuilt
