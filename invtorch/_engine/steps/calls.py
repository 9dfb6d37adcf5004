"""A call of the user's code that can be made again, just as it was made in forward (rule 6)."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress
from operator import itemgetter, ne
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from .. import private
from ..basics import accelerator, reasons
from ..basics.settings import Settings, Switch, Undo, call, keep_backward_on_this_thread, roll_back
from ..errors import InversionError, describe, modified
from ..scope import state
from ..snapshots.handles import undo_hooks
from ..snapshots.snapshot import Snapshot
from .rebinding import append_as_autograd, has_rebound, note_verdict, pack_as_autograd
from .tape import Tape

R = TypeVar("R")
RandomStates = Sequence[tuple[Switch, bytes]]
_first = itemgetter(0)


@dataclass(eq=False, repr=False, slots=True)
class Call(Tape):
    """A step's function, or one of its `reuse` calls. Without a snapshot, it depends on its arguments alone."""

    snapshot: Snapshot | None = None
    conditions: Sequence[Any] = ()  # of the tensors that the snapshot watches
    settings: Settings | None = None  # None if they are the run's
    generators: Sequence[Switch] = ()  # whose random numbers are to be drawn again
    random_before: RandomStates = ()  # those of them that it drew from, as they were before
    has_grad: bool = True  # whether gradients were on
    random_after: list[bytes] | None = None  # the states of `generators` after the call, until the run has taken note
    takes_gradients: bool = False  # whether the code unpacks saved tensors itself
    rebinds: bool = False  # whether it gives a saved result new data
    changed_state: bool = False  # True if it may have changed something in its snapshot
    memories: Sequence[Any] = ()  # what `remember` keeps
    is_replay: bool = False  # True from its first replay on
    # While its code runs
    on_reuse: Callable[[Any, Any, Any], Any] | None = None  # serves the `reuse` calls that the code makes
    saver: Any = None  # what its saved-tensor hook is bound to: the call itself in forward, and a list in a replay
    to_recall: Sequence[Any] = ()  # in a replay, the memories that have not been handed out

    # Forward

    def record_bare(self, code: Callable[..., R], args: Any, kwargs: Any, unpack: Any, pack: Any = None) -> R:
        """Makes the call, and only collects what it saves."""
        outer, self.has_grad, self.saver = state.call, torch.is_grad_enabled(), self
        try:
            private.push_saving_hooks(pack or self.pack, unpack)
            state.call = self
            return code(*args, **kwargs)
        finally:
            state.call, self.saver, self.on_reuse = outer, None, None
            private.pop_saving_hooks()

    def record(self, code: Callable[..., R], args: Any, kwargs: Any, unpack: Any, before: list[bytes] | None) -> R:
        """Makes the call, and notes what it saw. `before` are the states of its generators, if they are known."""
        snapshot: Any = self.snapshot
        self.conditions = list(map(private.condition, snapshot.watched))
        if before is None:
            before = list(map(call, map(_first, self.generators)))
        if snapshot.has_user_code or state.is_watching:
            result = self._record_user_code(code, args, kwargs, unpack)
            snapshot = self.snapshot
        else:
            result = self.record_bare(code, args, kwargs, unpack)
        self.random_after = after = list(map(call, map(_first, self.generators)))
        if after != before:  # the state of the CPU's takes 5 KB, so it is kept only if it is needed
            self.random_before = list(compress(zip(self.generators, before, strict=True), map(ne, before, after)))
        if list(map(private.saved_version, snapshot.watched)) != list(map(_first, self.conditions)):
            self.not_replayable_because = self._what_changed(snapshot)
        if snapshot.has_user_code and (snapshot.places or not snapshot.is_current()):
            self.changed_state = True
            if snapshot.has_new_flag():  # It may have set the weights, through `.data`.
                self.not_replayable_because = reasons.SWITCHED_FLAG
        if not snapshot.is_shared:
            self._close(snapshot)
        return result

    def _what_changed(self, snapshot: Snapshot) -> str:
        pairs = zip(snapshot.watched, map(_first, self.conditions), strict=False)
        is_sparse = all(tensor.is_sparse for tensor, version in pairs if private.saved_version(tensor) != version)
        return reasons.CHANGED_SPARSE if is_sparse else reasons.CHANGED_WEIGHT

    def _record_user_code(self, code: Callable[..., R], args: Any, kwargs: Any, unpack: Any) -> R:
        """Makes a call of the user's code. It watches for modules that the search has missed, and curbs TorchScript."""
        snapshot: Any = self.snapshot
        was_watching, optimises = state.is_watching, snapshot.has_user_code and private.may_optimise_scripts()
        # Compiled code is not watched, or Dynamo would compile it once with the hook and once without.
        is_watched = snapshot.has_user_code and not (snapshot.has_compiled_code or state.options.compiler)
        try:  # Ctrl-C can strike after any call, which is why each is undone in a `finally` of its own.
            state.is_watching = is_watched
            if optimises:
                private.may_optimise_scripts(False)
            if is_watched is not was_watching:
                private.watch_module_calls(_on_module_call, is_watched)
            record = self._record_closely if snapshot.untested else self.record_bare
            return record(code, args, kwargs, unpack)
        finally:
            state.is_watching = was_watching
            try:
                if optimises:
                    private.may_optimise_scripts(True)
            finally:
                if is_watched is not was_watching:
                    private.watch_module_calls(_on_module_call, was_watching)

    def _record_closely(self, code: Callable[..., R], args: Any, kwargs: Any, unpack: Any) -> R:
        """Makes a call, and finds out whether it `rebinds`."""
        results: list[Any] = []
        try:
            result = self.record_bare(code, args, kwargs, unpack, functools.partial(pack_as_autograd, self, results))
        finally:
            self.rebinds = has_rebound(results)
        note_verdict(self.snapshot, self.rebinds)  # type: ignore[arg-type]
        return result

    def _close(self, snapshot: Snapshot) -> None:
        snapshot.close()
        self.note_new_tensors()
        if snapshot.has_lost_values:
            self.not_replayable_because = reasons.CHANGED_WEIGHT
        if snapshot.has_lazy_module:
            self.not_replayable_because = reasons.LAZY
        if any(map(accelerator.has_hidden_random_state, filter(None, map(call, snapshot.recurrents)))):
            self.not_replayable_because = reasons.RECURRENT_DROPOUT
        if snapshot.has_cuda_graph:  # Out of its turn, it may overwrite the results of graphs that share its memory.
            self.not_replayable_because = reasons.GRAPHED

    def note_new_tensors(self) -> None:
        """Notes the conditions of the tensors that the snapshot has come to watch since the call began."""
        new = self.snapshot.watched[len(self.conditions) :]  # type: ignore[union-attr]
        self.conditions = [*self.conditions, *map(private.condition, new)]

    # Backward

    def replay(self, code: Callable[..., R], args: Any, kwargs: Any, has_grad: bool, fill: bool, undo: Undo) -> R:
        """Runs `code` in place of the call. With `fill`, what it saves goes into the slots.

        It puts back what the call saw in forward, and at the end rolls back `undo`, which `code` may add to.
        """
        outer, had_grad, snapshot = state.call, torch.is_grad_enabled(), self.snapshot
        saved: list[Tensor] = []
        self.saver = saved
        # Only code that takes gradients itself unpacks what it has saved, and needs positions to do so.
        pack = functools.partial(append_saved, saved) if self.takes_gradients or not has_grad else saved.append
        pack = functools.partial(append_as_autograd, saved) if self.rebinds else pack
        look_up = functools.partial(look_up_saved, saved, self.layer)
        try:
            private.push_saving_hooks(pack, look_up)
            if self.takes_gradients:
                keep_backward_on_this_thread(undo)
            if self.settings is not None:
                self.settings.apply(undo)
            if snapshot is not None:
                if list(map(private.condition, snapshot.watched)) != self.conditions:
                    self._put_tensors_back(snapshot, undo)
                if snapshot.has_user_code or snapshot.places or snapshot.statistics or not snapshot.is_current():
                    snapshot.apply(undo, self.layer, bool(self.generators))
                if snapshot.has_user_code and private.may_optimise_scripts():
                    undo.append((private.may_optimise_scripts, True))  # first, in case of Ctrl-C
                    private.may_optimise_scripts(False)
            for (get, put), old in self.random_before:
                undo.append((put, get()))
                put(old)
            self.is_replay, self.to_recall, state.call = True, self.memories, self
            private.set_grad_enabled(has_grad)
            first_hook = RemovableHandle.next_id
            result = code(*args, **kwargs)
            if self.changed_state and snapshot is not None and RemovableHandle.next_id > first_hook:
                undo_hooks(snapshot, first_hook, undo)
            if fill:
                self.fill_gaps(saved, result)
            return result
        finally:
            state.call, self.saver, self.on_reuse = outer, None, None
            try:
                private.pop_saving_hooks()
                saved.clear()  # or it would keep the replay's graph alive, and the graph would keep it
                if undo:
                    roll_back(undo)
            finally:
                if undo:  # once more, in case Ctrl-C has interrupted it
                    roll_back(undo)
                private.set_grad_enabled(had_grad)

    def _put_tensors_back(self, snapshot: Snapshot, undo: Undo) -> None:
        """Undoes `requires_grad_` and `to` for the replay. A change of values cannot be undone."""
        for tensor, (version, requires_grad, dtype, device) in zip(snapshot.watched, self.conditions, strict=True):
            if private.saved_version(tensor) != version:
                what = f"{snapshot.name_of(tensor)}, which the layer uses,"
                raise modified(self.layer, what, may_be_cache=not (requires_grad or private.is_parameter(tensor)))
            if (tensor.dtype, tensor.device) != (dtype, device):
                undo.append((functools.partial(setattr, tensor, "data"), tensor.data))
                tensor.data = tensor.data.to(device, dtype)
            if tensor.requires_grad is not requires_grad:
                undo.append((tensor.requires_grad_, tensor.requires_grad))
                tensor.requires_grad_(requires_grad)


@private.never_compiled
def append_saved(saved: list[Tensor], tensor: Tensor) -> int:
    saved.append(tensor)
    return len(saved) - 1


@private.never_compiled
def look_up_saved(saved: list[Tensor], layer: Any, position: int | None) -> Tensor:
    if position is None or not saved:
        raise InversionError(
            f"{describe(layer)}: this backward starts from a tensor that the layer's recomputation made, which a "
            "hook or the layer itself stored over forward's. Store nothing while `invtorch.replaying()` is true."
        )
    return saved[position]


def _on_module_call(module: nn.Module, args: Any) -> None:
    """Adds a module that the search did not find to the snapshot, just before it runs."""
    if torch.compiler.is_dynamo_compiling():
        return
    if not state.is_watching:  # The hook is another thread's, or Ctrl-C has left it behind.
        private.watch_module_calls(_on_module_call, False)
        return
    running = state.call
    if not running.is_replay and running.snapshot and id(module) not in running.snapshot.module_ids:
        running.snapshot = running.snapshot.unshared()
        running.snapshot.add((module,))
        running.note_new_tensors()
