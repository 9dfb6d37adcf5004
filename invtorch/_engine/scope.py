"""What is in force on this thread."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable
from contextlib import ContextDecorator
from numbers import Real
from typing import Any, NamedTuple

import torch

from . import private
from .errors import InversionWarning


class Options(NamedTuple):
    is_disabled: bool = False  # every layer runs as plain autograd
    invertible: bool = True  # a step may drop its inputs
    check: bool = True  # replays are compared with forward
    tolerance: float | None = None  # an input that is rebuilt less well than this is recomputed
    budget: Any = None  # the `Budget` of the chain that is running
    observer: Any = None  # the `Observer` of `diagnose`
    compiler: Any = None  # what compiles `reuse` calls, under `torch.compile`


class State(threading.local):
    def __init__(self) -> None:
        self.options = Options()
        self.call: Any = None  # the `Call` whose code is running
        self.saver_when_disabled: Any = None  # the saved-tensor hook that was in force when `disabled()` began
        self.is_watching = False  # whether modules are being added to its snapshot as they are called


state = State()
_warnings_given: set[str] = set()


class scope(ContextDecorator):
    """Changes some of the options for a block."""

    outer: tuple[Options, ...] = ()  # the options to go back to, for each time that it has been entered

    def __init__(self, **changes: Any) -> None:
        self.changes = changes

    def _recreate_cm(self) -> scope:
        return scope(**self.changes)

    def __enter__(self) -> None:
        if not torch.compiler.is_dynamo_compiling():
            self.outer += (before := state.options,)
            state.options = before._replace(**self.changes)
            if state.options.is_disabled and not before.is_disabled:
                state.saver_when_disabled = private.saver()

    def __exit__(self, *exception: object) -> None:
        if not torch.compiler.is_dynamo_compiling():
            state.options, self.outer = self.outer[-1], self.outer[:-1]
            if not state.options.is_disabled:
                state.saver_when_disabled = None


def disabled() -> scope:
    """A context manager under which every invertible layer and checkpoint runs as plain autograd."""
    return scope(is_disabled=True)


def require_tolerance(tolerance: Any) -> None:
    if tolerance is not None and (isinstance(tolerance, bool) or not isinstance(tolerance, Real)):
        raise TypeError(f"`tolerance` is a relative error, such as 1e-4, or None, not {tolerance!r}.")
    if tolerance is not None and not float(tolerance) >= 0:
        raise ValueError(f"`tolerance` is a relative error, 0 or more, not {tolerance!r}.")


def is_inside_step() -> bool:
    """Whether what runs now belongs to a step, and will be replayed with it.

    Code under someone else's saved-tensor hooks does not: `torch.utils.checkpoint` runs it again by itself.
    """
    if state.call is None:
        return False
    return not torch.is_grad_enabled() or (saver := private.saver()) is None or saver is state.call.saver


class LaterCheckpoints:
    """Each `torch.utils.checkpoint` that begins between the making of this object and `decorate`."""

    has_reentrant = False  # whether one may be of the older kind, which cannot be decorated

    def __init__(self) -> None:
        self.outer_saver = None if torch.compiler.is_compiling() else private.saver()
        self.began_in_function = not torch.compiler.is_compiling() and private.is_inside_function()

    def decorate(self, decorator: Callable[[Any], Any], purpose: str) -> None:
        """Wraps the functions that they will call in backward."""
        if not torch.compiler.is_compiling():
            self.has_reentrant |= private.is_inside_function() and not self.began_in_function
            for saver in private.savers_above(self.outer_saver):
                private.decorate_recomputation(saver, decorator, purpose)


def warn_once(message: str) -> None:
    if message not in _warnings_given:
        _warnings_given.add(message)
        warnings.warn(message, InversionWarning, stacklevel=3)


def is_recording(without_grad: bool = False, layer: Any = None) -> bool:
    """Whether a run that starts now saves memory. If not, its steps are plain calls. `layer` is for `diagnose`."""
    if torch.compiler.is_compiling() or not (torch.is_grad_enabled() or without_grad):
        return False
    if state.options.is_disabled:
        # A `torch.utils.checkpoint` that began under `disabled()` recomputes later, or on a device's thread.
        if (saver := private.saver()) is not state.saver_when_disabled:
            private.decorate_recomputation(saver, disabled(), "disabled")
        return False
    if state.call is not None and is_inside_step():
        if state.options.observer is not None and layer is not None and not state.call.is_replay:
            state.options.observer.ran_inside(layer, state.call.layer)
        return False
    if private.MISSING:
        warn_once(
            f"This version of PyTorch lacks {', '.join(private.MISSING)}, so invertible layers run as plain autograd "
            "and save no memory. Upgrade invtorch, or install a PyTorch that its manual lists."
        )
        return False
    if private.hooks_are_refused():
        warn_once(
            "Inside torch.func transforms and forward-mode autograd, invertible layers run as plain autograd "
            "and save no memory. Wrap the call in `invtorch.disabled()` to say that you expect this."
        )
        return False
    return not private.is_tracing() and not torch.is_inference_mode_enabled()
