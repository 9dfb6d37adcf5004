"""One residual block, as a step that its inverse undoes bit for bit. `docs/pretrained.md` has the method.

The streams are the `total` of all updates so far, and the `lag`: the part of that which the next block does not see.
With `g = 2**-bits`,

    x = total - lag,   f = block(x) - x,   total' = total + f,   lag' = g (lag + f)

Both lie on a grid, where sums are exact. The product with `g` is a shift, and the bits that fall out are stored. So
the inverse knows `lag + f`, and finds `x = total' - (lag + f)`, then `f`, and then both streams.

If the model has changed the hidden state in place since the block before, that `edit` is stored, and is added to
both `x` and `total'`. On a device, the block is queued before the host knows whether the edit is all zeros.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .. import _engine
from .._grid import STEPS_PER_UNIT, put_back, snap
from ._lost import Lost, settle_earlier
from ._packing import pack, unpack
from ._patch import main_result


def _evaluate(block: nn.Module, forward: Callable[..., Any], x: Tensor, args: Any, /, **kwargs: Any) -> Any:
    """Calls the block on a copy of `x`, which it may change in place. `block` lets the engine find its state."""
    return forward(x.clone(), *args, **kwargs)


def _low_bits(stream: Tensor, count: int) -> Tensor:
    """The last `count` bits of each element's number of steps on the grid, as bytes.

    The integer overflows only for elements so large that the step stores them whole, and then any bits will do.
    """
    steps = (stream * STEPS_PER_UNIT[stream.dtype]).to(torch.int32 if stream.itemsize == 4 else torch.int64)
    return steps.to(torch.uint8) & (2**count - 1)


class MomentumStep(_engine.Bijection):
    """One call of one block. Its side output is what the block returned."""

    has_side_output = is_trusted = is_lossless = checks_bits = True

    shifted_out: list[Tensor] | None = None
    lost: Lost | None = None
    left_plain_because: str | None = None
    _any_edit: _engine.Reading | None = None  # until the host has read it

    def __init__(self, block: nn.Module, forward: Any, dtype: torch.dtype, bits: int, may_invert: bool) -> None:
        """`forward` takes the hidden state first, in `dtype`."""
        self.layer, self.forward, self.dtype, self.bits, self.may_invert = block, forward, dtype, bits, may_invert
        self.edit: Tensor | None = None  # It may be all zeros, until that has been read.

    def expect_edit(self, edit: Tensor) -> None:
        """Takes the model's change to the hidden state. Only values show a change that was made through `.data`."""
        self.edit = edit
        if self.may_invert:
            self._any_edit = _engine.Reading(edit.any())
            if self._any_edit.is_free:
                self._drop_edit_if_zero()

    def _drop_edit_if_zero(self) -> None:
        if self._any_edit is not None and not self._any_edit.value():
            self.edit = None
        self._any_edit = None

    def _update(self, x: Tensor, args: Any, kwargs: Any) -> tuple[Tensor, Any]:
        """Calls the block. Returns `f`, and what the block returned."""
        wide, x = x.dtype, x.to(self.dtype)
        x = x if self.edit is None else x + self.edit
        result = _engine.reuse(_evaluate, self.layer, self.forward, x, args, **kwargs)
        y = main_result(result)
        if not (isinstance(y, Tensor) and y.shape == x.shape and y.is_floating_point()):
            found = f"{y.dtype} of shape {tuple(y.shape)}" if isinstance(y, Tensor) else f"a {type(y).__name__}"
            raise ValueError(
                f"{type(self.layer).__name__} was given a hidden state of shape {tuple(x.shape)}, and returned "
                f"{found}. A residual block returns the shape that it gets, alone or first in a tuple. Call `remove()` "
                "on the handle, and convert only the slices that keep their shape, as in `residual(blocks[2:6])`, or "
                "the list of blocks inside each stage. Blocks that return the hidden state in a later place cannot be "
                "converted: use checkpointing."
            )
        return snap(y - x if y.dtype is x.dtype is torch.bfloat16 else y.to(wide) - x.to(wide)), result

    def function(self, total: Tensor, lag: Tensor, *, args: Any, kwargs: Any) -> Any:
        f, result = self._update(total - lag, args, kwargs)
        is_stored = self.may_invert and not _engine.replaying()
        if is_stored:  # The device now has this block to work on, so the host can wait for what came before.
            _engine.refuse_capture(total, "A converted block", "Call `remove()` on the handle")
            self._drop_edit_if_zero()
            settle_earlier(total)
        unseen, new_total = f + lag, f + total  # With `f` first, they are laid out as the block's result is.
        sums = [unseen, new_total]
        del f
        if self.edit is not None:
            new_total = new_total + snap(self.edit.to(total.dtype, copy=True))
            sums.append(new_total)
        low_bits = _low_bits(unseen.detach(), self.bits)
        if is_stored:
            self.shifted_out, self.lost = pack(low_bits, self.bits), Lost((total, lag), sums)
        # This overwrites `unseen`, so it has to come after `Lost` has read that.
        new_lag = unseen.sub_(low_bits, alpha=1 / STEPS_PER_UNIT[unseen.dtype]).mul_(2.0**-self.bits)
        return (new_total, new_lag), result

    def inverse(self, new_total: Tensor, new_lag: Tensor, *, args: Any, kwargs: Any) -> list[Tensor]:
        assert self.shifted_out is not None and self.lost is not None
        low_bits = unpack(self.shifted_out, self.bits, new_lag.shape)
        unseen = (new_lag * 2**self.bits).add_(low_bits, alpha=1 / STEPS_PER_UNIT[new_lag.dtype])
        if self.edit is not None:
            new_total = new_total - snap(self.edit.to(new_total.dtype, copy=True))
        x = new_total - unseen
        if (picked := self.lost.settle()) is not None:
            indices, (old_total, old_lag) = picked
            x = put_back(x, indices, old_total - old_lag)
        f = self._update(x, args, kwargs)[0]
        total, lag = new_total - f, unseen.sub_(f)
        if picked is not None:
            total, lag = put_back(total, indices, old_total), put_back(lag, indices, old_lag)
        return [total, lag]

    def note_left_plain(self, reason: str) -> None:
        self.left_plain_because = reason

    def stored(self) -> dict[str, Any]:
        reasons, lost = _engine.reasons, self.lost and self.lost.settle()
        return {reasons.LOST: lost, reasons.SHIFTED_OUT: self.shifted_out, reasons.EDITED: self.edit}
