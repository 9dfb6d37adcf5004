"""The options in force on this thread."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable
from contextlib import ContextDecorator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from . import private
from .cell import storage_id
from .errors import InversionWarning

if TYPE_CHECKING:
    from .budget import Budget
    from .verify import Observer


class State(threading.local):
    def __init__(self) -> None:
        self.checkpoint = True  # False: plain autograd
        self.invertible = True
        self.check = True
        self.kept: frozenset[int | None] = frozenset()  # storages that no frame may release
        self.place: tuple[int, ...] = ()
        self.budget: Budget | None = None
        self.observer: Observer | None = None
        self.reuse: Callable[..., Any] | None = None  # what `reuse` does, while a frame runs
        self.compiler: Any = None  # what compiles `reuse` calls, under `torch.compile`


state = State()
_refusal_was_reported = False


class scope(ContextDecorator):
    """Sets fields of `state` for a block. `keep` adds tensors to `kept`, and `index` a step to `place`."""

    def __init__(self, keep: Any = (), index: int | None = None, **options: Any) -> None:
        self.keep, self.index, self.options = keep, index, options

    def _recreate_cm(self) -> scope:
        return scope(self.keep, self.index, **self.options)

    def __enter__(self) -> None:
        if torch.compiler.is_dynamo_compiling():
            return
        fields = vars(state)
        self.before = fields.copy()
        if self.keep and is_recording(without_grad=True):
            fields["kept"] = state.kept.union(storage_id(x.detach()) for x in private.tensors_in(self.keep))
        if self.index is not None:
            fields["place"] += (self.index,)
        fields.update(self.options)

    def __exit__(self, *exception: object) -> None:
        if not torch.compiler.is_dynamo_compiling():
            vars(state).update(self.before)


def inside_frame(call: Callable[[], Any], reuse: Callable[..., Any], compiler: Any) -> Any:
    """Runs a frame's function or inverse. Checkpoints inside it are plain calls, and so belong to it."""
    before = state.checkpoint, state.reuse, state.compiler
    state.checkpoint, state.reuse, state.compiler = False, reuse, compiler
    try:
        return call()
    finally:
        state.checkpoint, state.reuse, state.compiler = before


def disabled() -> scope:
    """A context manager under which every invertible layer and checkpoint runs as plain autograd."""
    return scope(checkpoint=False)


def is_recording(without_grad: bool = False) -> bool:
    """Whether a checkpoint made now would get a frame."""
    global _refusal_was_reported
    if torch.compiler.is_compiling() or not (torch.is_grad_enabled() or without_grad) or not state.checkpoint:
        return False
    if private.hooks_are_refused():
        if not _refusal_was_reported:
            _refusal_was_reported = True
            warnings.warn(
                "Inside torch.func transforms and forward-mode autograd, invertible layers run as plain autograd "
                "and save no memory. Wrap the call in `invtorch.disabled()` to say that you expect this.",
                InversionWarning,
                stacklevel=2,
            )
        return False
    return not torch.jit.is_tracing() and not torch.is_inference_mode_enabled()


def releases(tensor: Tensor) -> bool:
    """Whether the options let a checkpoint made now release `tensor`."""
    return is_recording() and state.invertible and storage_id(tensor) not in state.kept
