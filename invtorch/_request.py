"""Tells a layer how to run when it has to be called as a module, so that its hooks fire."""

from __future__ import annotations

import functools
import threading
from typing import Any

from torch import nn

from . import _engine


class Request:
    """It waits on this thread, from `call` until the layer's `forward` takes it."""

    def __init__(self, layer: nn.Module, reverse: bool, in_chain: bool) -> None:
        self.layer, self.reverse, self.in_chain = layer, reverse, in_chain
        self.checkpoint = _engine.NextCheckpoint() if reverse else None

    def call(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        outer, waiting.request = waiting.request, self
        try:
            return module(*args, **kwargs)
        finally:
            waiting.request = outer

    def take(self) -> tuple[bool, bool]:
        """Returns `reverse` and `in_chain`."""
        waiting.request = None
        if (checkpoint := self.checkpoint) is not None:
            # PyTorch's composable `checkpoint` begins in a hook, and in backward calls the layer again by itself.
            self.checkpoint = None
            checkpoint.decorate(lambda module: functools.partial(self.call, module), "reversed")
        return self.reverse, self.in_chain


class _Waiting(threading.local):
    def __init__(self) -> None:
        self.request: Request | None = None


waiting = _Waiting()
