"""An additive half-step that its inverse undoes bit for bit. `docs/exact.md` has the method."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from .. import _engine
from .._engine import Asking, Deferral, read, refuse_capture, weight_dtype
from .._grid import RANGE, STEPS_PER_UNIT, Picked, count_of, pick, put_back, snap
from .._route import Route
from ._coupling import Half

_ITS_DTYPE = (
    "With `exact=True`, a module gets its stream in the dtype of its first parameter, and a function may get float32. "
    "If it needs another dtype, cast the stream inside it."
)


def add(stream: Tensor, step: Tensor, reverse: bool) -> Tensor:
    return stream - step if reverse else stream + step


def _largest(tensor: Tensor) -> float:
    return torch.linalg.vector_norm(tensor.detach(), math.inf).item()


def _can_stay_narrow(output: Tensor, stream: Tensor) -> bool:
    """Whether `output` can be rounded without widening. bfloat16 has the range, but a CPU would copy it to add it."""
    return output.dtype is torch.bfloat16 and stream.dtype is torch.float32 and not output.is_cpu


def _add_rounded(stream: Tensor, output: Tensor, reverse: bool, out: Tensor | None = None) -> Tensor:
    """`add(stream, snap(output), reverse)` in fewer operations and tensors, outside autograd.

    The result may be written to `out`, unless `output` has to be widened.
    """
    steps = STEPS_PER_UNIT[stream.dtype]
    if output.dtype is stream.dtype:
        scaled = out = torch.mul(output, steps, out=out)
    elif _can_stay_narrow(output, stream):
        scaled = output * steps
    else:
        scaled = out = output.to(stream.dtype).mul_(steps)
    return torch.add(stream, scaled.round_(), alpha=(-1 if reverse else 1) / steps, out=out)


def _evaluate(subnetwork: Any, stream: Tensor, /, **context: Any) -> Tensor:
    """Gives the same bits whether or not it is checkpointed, and whatever the stream's strides and dtype."""
    if isinstance(subnetwork, nn.Module):
        stream = stream.to(weight_dtype(subnetwork) or stream.dtype)
    stream, kind = stream.contiguous(), stream.device.type
    if kind == "meta" or not torch.is_autocast_enabled(kind):
        return subnetwork(stream, **context)
    # With the cache, a shared weight's gradients would be summed in low precision.
    with torch.autocast(kind, torch.get_autocast_dtype(kind), cache_enabled=False):
        return subnetwork(stream, **context)


class ExactHalf(Half, Asking):
    """An exact half-step. Sums on the grid and within its range are exact, and the few other elements are stored.

    Which elements those are is known only on the device, so there the step leaves questions for the end of its run.
    """

    is_lossless = checks_bits = True
    count = 2  # of the streams
    lost: Picked | None = None
    is_unsure = False  # whether it still has to find out what is lost
    deferral: Deferral | None = None  # until the function has run
    limit: float  # If the new stream exceeds this in size, the step has to look for lost elements one by one.
    suspect: tuple[Tensor, list[Tensor]] | None = None  # until the answers come: where a stream is lost, and the stream

    def __init__(self, layer: Any, target: int, subnetwork: Any, inputs: tuple[Tensor, ...], route: Route) -> None:
        super().__init__(layer, target, subnetwork, inputs, route)
        route.updated = {target} if self.is_joined else {target, *route.updated}
        self.may_read_a_part = len(route.updated) < self.count  # of the input, which no step has updated
        if route.recorder.is_recording and not inputs[0].is_meta:
            recorder: Any = route.recorder if isinstance(route.recorder, Deferral) else Deferral(route.recorder)
            self.deferral = route.recorder = recorder
            self.is_unsure = self.is_dropped

    def update(self, stream: Tensor, other: Tensor, context: dict[str, Any]) -> tuple[Tensor, None]:
        if not stream.is_floating_point():
            raise TypeError(f"`exact=True` needs real floating-point streams, not {stream.dtype}.")
        if self.may_read_a_part:
            # A part of the input is a slice or a copy, depending on whether that is dropped. With a node of its own,
            # the gradients of the subnetwork's reads are summed in the same order in both cases.
            other = other.view_as(other)
        output = _engine.reuse(_evaluate, self.subnetwork, other, **context)
        if not isinstance(output, Tensor) or output.shape != stream.shape:
            raise self.wrong_shape(output, stream.shape, stream, other)
        deferral, self.deferral = self.deferral, None
        if deferral is None or not (type(stream) is type(output) is Tensor and stream.numel()):
            self.is_unsure &= not stream.is_nested  # which is never dropped
            return self._update_any(stream, output, None), None
        if deferral.take_mark(stream) and self.is_unsure:
            updated = self._update_on_grid(stream, output, deferral)
        else:
            updated = self._update_any(stream, output, deferral)
        deferral.mark(updated)  # as being on the grid
        return updated, None

    def add_shapes(self, error: Exception, stream: Tensor, other: Tensor) -> None:
        super().add_shapes(error, stream, other)
        if type(error) is RuntimeError and "type" in str(error) and not _engine.replaying():
            error.args = (f"{error} {_ITS_DTYPE}",)

    def _update_on_grid(self, stream: Tensor, output: Tensor, deferral: Deferral) -> Tensor:
        """The sum needs no rounding, and nothing is lost if it is within range."""
        if output.dtype is stream.dtype or _can_stay_narrow(output, stream):
            updated = add(stream, output, self.reverse)  # for its gradient
            _add_rounded(stream.detach(), output.detach(), self.reverse, out=updated.detach())
        else:  # the widened output becomes the sum, which spares a tensor
            step = snap(torch.empty_like(stream).copy_(output))
            updated = (step.neg_() if self.reverse else step).add_(stream)
        self.questions, self.limit = updated.detach().aminmax(), RANGE[updated.dtype]
        if deferral.can_wait(stream):
            deferral.ask_later()
        elif self.take_answers(read(self.questions)):
            return self._update_any(stream, output, None)
        return updated

    def _update_any(self, stream: Tensor, output: Tensor, deferral: Deferral | None) -> Tensor:
        wide = torch.promote_types(stream.dtype, torch.float32)
        updated = snap(add(stream, snap(output.to(wide, copy=True)), self.reverse))
        if self.is_unsure and deferral is not None and deferral.can_wait(stream):
            is_lost = self._is_lost(stream.detach(), output.detach(), updated.detach())
            self.suspect, self.limit = (is_lost, [stream.detach()]), math.inf
            self.questions = (*updated.detach().aminmax(), count_of(is_lost))
            deferral.ask_later()
        elif self.is_unsure:
            self._remember_lost(stream.detach(), output.detach(), updated.detach())
        return updated

    def take_answers(self, answers: list[float]) -> bool:
        suspect, self.suspect, self.questions = self.suspect, None, ()
        self.is_unsure = not -self.limit < answers[0] <= answers[1] < self.limit
        if suspect is not None and not self.is_unsure:
            self.lost = pick(*suspect, int(answers[2]))
        return self.is_unsure

    def _is_lost(self, stream: Tensor, output: Tensor, updated: Tensor) -> Tensor:
        return _add_rounded(updated, output, not self.reverse).to(stream.dtype) != stream

    def _remember_lost(self, stream: Tensor, output: Tensor, updated: Tensor) -> None:
        refuse_capture(stream)
        is_lost, self.is_unsure = self._is_lost(stream, output, updated), False
        count = int(count_of(is_lost))
        if count and not math.isfinite(_largest(updated)) and math.isfinite(_largest(stream) + _largest(output)):
            raise _engine.InversionError(
                f"An activation of {max(_largest(stream), _largest(output)):.3g} is beyond the range "
                "of `exact=True`. Scale the subnetwork's output down, or use float64."
            )
        self.lost = pick(is_lost, [stream], count)

    def stored(self) -> dict[str, Any]:
        return {_engine.reasons.LOST: self.lost}

    def undo(self, stream: Tensor, other: Tensor, context: dict[str, Any]) -> Tensor:
        if self.questions and self.take_answers(read(self.questions)):
            raise _engine.InversionError(
                f"{type(self.layer).__name__}: backward began before its run of exact couplings had ended, and an "
                f"activation is beyond {self.limit:g}. Take the gradient after the chain has returned."
            )
        output = _engine.reuse(_evaluate, self.subnetwork, other, **context)
        if self.lost is None:
            return _add_rounded(stream, output, not self.reverse)
        indices, (values,) = self.lost
        return values if indices is None else put_back(_add_rounded(stream, output, not self.reverse), indices, values)
