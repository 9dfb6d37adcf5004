"""Spares a call the search for its state, if an earlier call has found it and nothing has changed since (rule 6)."""

from __future__ import annotations

import atexit
import functools
import gc
import weakref
from collections.abc import Sequence
from typing import Any

from torch import nn

from .. import private
from .mentions import adds_nothing, referent
from .search import forget_classes
from .snapshot import Snapshot
from .verdicts import NEVER_REBINDS

_latest: dict[int, Snapshot] = {}  # by the id of a module, for as long as it lives
_collections = 0  # that the garbage collector has begun since the last full one


def snapshot_of(module: nn.Module) -> Snapshot:
    """Calls of a module that has not changed skip the search. Unless it has buffers to copy, they share a snapshot."""
    if (shared := _latest.get(id(module))) is not None and shared.is_current():
        shared.has_served = True
        return _with_new_copies(shared, module) if shared.in_training else shared
    if type(module) in weakref.ProxyTypes:
        return snapshot_of(referent(module))
    _forget_snapshot(id(module))
    snapshot = Snapshot((module,))
    may_fall_back = snapshot.recurrents or snapshot.has_lazy_module or snapshot.has_cuda_graph
    is_special = snapshot.has_hooks or snapshot.is_sharded or snapshot.probes or snapshot.lacks_verdict or may_fall_back
    has_other_places = len(snapshot.places) > len(snapshot.in_training)  # than the buffers of those modules
    if not (is_special or snapshot.stand_ins or has_other_places):
        shared = _without_copies(snapshot, module) if snapshot.in_training else snapshot
        shared = shared.copy() if shared.untested else shared  # Only this call is to be tested for rebinding.
        shared.seen, shared.is_shared, shared.untested = dict.fromkeys(shared.seen), True, []
        shared.owner = weakref.ref(module, functools.partial(_latest.pop, id(module)))
        if snapshot.untested:
            snapshot.share = functools.partial(_latest.__setitem__, id(module), shared)
        else:
            _latest[id(module)] = shared
    return snapshot


def _forget_snapshot(module_id: int) -> None:
    """Makes the module's next call search again.

    The change may have switched on code that rebinds, so that call is tested for it. A module that changes before
    every call would always be tested, so this holds only if its snapshot has served two calls.
    """
    if (shared := _latest.pop(module_id, None)) is not None and shared.has_served:
        passed = filter(NEVER_REBINDS.get, shared.module_ids)
        NEVER_REBINDS.update(dict.fromkeys(passed, None))


def _without_copies(snapshot: Snapshot, root: nn.Module) -> Snapshot:
    """A snapshot for the cache, without copies of buffers. None stands for `root`, which it must not keep alive."""
    shared = snapshot.copy()
    shared.places, shared.copies, shared.may_lead_to_model = [], {}, True  # Even a buffer may lead back to the model.
    shared.in_training = [None if each is root else each for each in snapshot.in_training]
    return shared


def _with_new_copies(shared: Snapshot, root: nn.Module) -> Snapshot:
    snapshot = shared.copy()
    snapshot.in_training = []
    for each in shared.in_training:
        module = root if each is None else each
        snapshot.buffers(module, private.registries_in(vars(module))[1])
    return snapshot


def _forget_modules(phase: str, info: dict[str, int]) -> None:
    """Before a full garbage collection, drops the cached snapshots that may lead back to their model, as a hook can.

    The collector of Python 3.14.0 works only in small steps, so a thousand of those count as a full collection.
    """
    global _collections
    _collections += phase == "start"
    if phase == "start" and (info["generation"] == 2 or _collections >= 1000):
        _collections = 0
        forget_classes()
        for key, snapshot in list(_latest.items()):
            if (
                not snapshot.is_current()
                or snapshot.may_lead_to_model
                or private.has_any_hook(snapshot.dicts, snapshot.watched)
            ):
                _forget_snapshot(key)


gc.callbacks.append(_forget_modules)
atexit.register(gc.callbacks.remove, _forget_modules)  # before Python clears the globals that it reads


def snapshot_with(module: nn.Module | None, code: Sequence[Any], arguments: Sequence[Any]) -> Snapshot:
    """A snapshot of `module`, and of whatever else the functions in `code` and their `arguments` lead to."""
    snapshot = Snapshot(()) if module is None else snapshot_of(module)
    for root in (*code, *arguments):
        if not adds_nothing(root, module):
            snapshot = snapshot.unshared()
            snapshot.arguments = arguments
            snapshot.add((root,))
    return snapshot
