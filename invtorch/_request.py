"""Tells a layer how to run when it has to be called as a module, so that its hooks fire."""

from __future__ import annotations

import functools
import threading
from typing import Any

from torch import nn

from . import _engine

_NOT_TOLD = (
    "cannot run in reverse: its `forward` has been replaced, as `make_graphed_callables` does, by one that does not "
    "call the original on this thread. Restore it with `del layer.forward`. For a graph of the other direction, first "
    "capture `layer.reversed()`."
)
_REENTRANT = (
    "ran in reverse inside an `autograd.Function`, such as a reentrant checkpoint, which would recompute it in the "
    "other direction. Remove the checkpoint around its `forward`, or give that `use_reentrant=False`."
)


class Request:
    """Tells a layer its direction, and whether it is in a chain. It waits on this thread until `forward` takes it.

    An override of `__call__`, a pre-hook, or a function that has replaced `forward` on the instance may call that any
    number of times. If the layer has one, `forward` puts a request to `reverse` back when it is done.
    """

    def __init__(self, layer: nn.Module, reverse: bool, in_chain: bool) -> None:
        self.layer, self.reverse, self.in_chain = layer, reverse, in_chain
        self.checkpoints = _engine.LaterCheckpoints() if reverse else None
        self.was_taken, self.stays = False, reverse and _engine.runs_code_before_forward(layer)

    def call(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        outer, waiting.request, checkpoints = waiting.request, self, self.checkpoints
        try:
            result = module(*args, **kwargs)
        finally:
            waiting.request = outer
            self.checkpoints = None  # A checkpoint calls this again in backward, and then none needs decorating.
        if self.reverse and not self.was_taken and not _was_skipped(args, result):
            raise _engine.InversionError(f"{_engine.describe(self.layer)} {_NOT_TOLD}")
        if checkpoints is not None and checkpoints.has_reentrant:
            _engine.refuse_backward(self.layer, _engine.tensors_in(result), _REENTRANT)
        return result

    def take(self) -> tuple[bool, bool]:
        """Returns `reverse` and `in_chain`."""
        waiting.request, self.was_taken = None, True
        if self.checkpoints is not None:
            # PyTorch's composable `checkpoint` begins in a hook, and in backward calls the layer again by itself.
            self.checkpoints.decorate(lambda module: functools.partial(self.call, module), "reversed")
        return self.reverse, self.in_chain


def _was_skipped(args: Any, result: Any) -> bool:
    """Whether the call has returned its inputs, which is right in both directions."""
    pairs = list(zip(_engine.tensors_in(args), _engine.tensors_in(result), strict=False))
    return bool(pairs) and all(x is y or (x.device == y.device and x.is_set_to(y)) for x, y in pairs)


class _Waiting(threading.local):
    def __init__(self) -> None:
        self.request: Request | None = None


waiting = _Waiting()
