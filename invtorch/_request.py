"""Tells a layer how to run when it has to be called as a module, so that its hooks fire."""

from __future__ import annotations

import functools
import threading
from operator import is_
from typing import Any

import torch
from torch import nn

from . import _engine


class Request:
    """It waits on this thread during `call`, for the layer's `forward` to take it.

    A hook, or a function that has replaced `forward` on the instance, may call that any number of times. So `forward`
    puts a request to `reverse` back when it is done.
    """

    def __init__(self, layer: nn.Module, reverse: bool, in_chain: bool) -> None:
        self.layer, self.reverse, self.in_chain = layer, reverse, in_chain
        self.checkpoint = _engine.NextCheckpoint() if reverse else None
        self.was_taken = self.had_grad = False

    def call(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        outer, waiting.request = waiting.request, self
        try:
            result = module(*args, **kwargs)
        finally:
            waiting.request, self.checkpoint = outer, None
        if self.reverse and not (self.was_taken and (self.had_grad or not torch.is_grad_enabled())):
            self._refuse_the_wrong_direction(args, result)
        return result

    def take(self) -> tuple[bool, bool]:
        """Returns `reverse` and `in_chain`."""
        waiting.request = None
        self.was_taken, self.had_grad = True, self.had_grad or torch.is_grad_enabled()
        if self.checkpoint is not None:
            # PyTorch's composable `checkpoint` begins in a hook, and in backward calls the layer again by itself.
            self.checkpoint.decorate(lambda module: functools.partial(self.call, module), "reversed")
        return self.reverse, self.in_chain

    def _refuse_the_wrong_direction(self, args: Any, result: Any) -> None:
        outputs = _engine.tensors_in(result)
        if outputs and all(map(is_, outputs, _engine.tensors_in(args))):
            return  # The layer was skipped, which is right in both directions.
        if not self.was_taken:
            raise _engine.InversionError(
                f"{_engine.describe(self.layer)} cannot run in reverse: its `forward` has been replaced, as "
                "`make_graphed_callables` does, by one that does not call the original on this thread. Restore it with "
                "`del layer.forward`. For a graph of the other direction, first capture `layer.reversed()`."
            )
        _engine.refuse_backward(
            self.layer,
            outputs,
            "ran in reverse with gradients off, and a reentrant checkpoint would recompute it in the other direction. "
            "Remove the checkpoint around its `forward`, or give that `use_reentrant=False`.",
        )


class _Waiting(threading.local):
    def __init__(self) -> None:
        self.request: Request | None = None


waiting = _Waiting()
