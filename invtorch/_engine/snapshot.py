"""What a call saw in forward, to be put back while it is replayed (rule 6).

Whole numbers and booleans are the exception. They are mostly counters and switches, so they are left alone,
and a change in one only makes the reconstruction check stricter.
"""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from . import private
from .ambient import Ambient
from .cell import storage_id
from .errors import InversionError, Label, modified
from .fingerprint import reads_are_free
from .freed import Freed
from .reach import MISSING, Reach

_SMALL = 4096  # elements
_is_constant = WeakIdKeyDictionary()  # large buffers that have been through a call in training mode


class Snapshot:
    """Taken before a call, and closed after it."""

    one_off: str | None = None  # why the call cannot be replayed
    after: Sequence[tuple[int, Tensor]] = ()  # bindings, and the values that the call left in them
    suspects: Sequence[str] = ()  # what the latest replay found changed, and left so

    def __init__(self, roots: Iterable[Any], keywords: dict[str, Any], devices: set[torch.device], rng: bool) -> None:
        # The engine has views of the call's own tensors.
        roots = [root for root in (*roots, *keywords.values()) if not isinstance(root, Tensor)]
        reach = Reach(roots, keywords)
        self.bindings, self.attributes, self.buffers = reach.bindings, reach.attributes, reach.buffers
        self.versions: list[tuple[Any, Tensor, int, bool]] = []  # name, tensor, version, `requires_grad`
        self.copies: list[tuple[int, Tensor, Tensor]] = []  # binding, tensor and its old values
        self.storages: set[int | None] = set()  # that stay in memory whatever the frame does
        for name, tensor, index in reach.tensors:
            if type(tensor) is nn.Parameter:
                self.versions.append((name, tensor, private.version(tensor), tensor.requires_grad))
            elif nn.parameter.is_lazy(tensor):
                self.one_off = "the call initialised a lazy module"
            elif type(tensor) is not Freed:
                self._watch(name, tensor, index)
        devices = devices.union([entry[1].device for entry in self.versions if not entry[1].is_cpu])
        self.ambient = Ambient(devices, reach.generators if rng else None)

    def _watch(self, name: Any, tensor: Tensor, index: int | None) -> None:
        alias, storage = tensor.detach(), storage_id(tensor)  # the alias stops later frames from freeing it
        may_change = tensor.numel() <= _SMALL or (index in self.buffers and not _is_constant.get(tensor))
        if index is not None and storage is None and isinstance(tensor, nn.Parameter):
            self.bindings[index] = (*self.bindings[index][:2], MISSING)  # sharded: its owner swaps it
        elif index is not None and tensor.grad_fn is not None:  # a frame must not hold a graph
            self.bindings[index] = (*self.bindings[index][:2], alias.requires_grad_())
        elif index is not None and storage is not None and not tensor.requires_grad and may_change:
            self.copies.append((index, tensor, alias.clone()))
        self.storages.add(storage)
        self.versions.append((name, alias, private.version(tensor), alias.requires_grad))

    def close(self, outer: Snapshot | None = None) -> None:
        """Keeps only the copies of what the call changed. A replay of `outer` may `skip` the call."""
        self.ambient.close(skippable=outer is not None)
        moved = {storage_id(each) for _, each, old, _ in self.versions if private.version(each) != old}
        if self.copies or moved:
            self._close_tensors(moved)
        if outer is not None:
            self.after = [(index, tensor.clone()) for index, tensor, _ in self.copies]
            outer.bindings += [(*self.bindings[index][:2], MISSING) for index, _ in self.after]
        for index, (namespace, key, old) in enumerate(self.bindings):
            if type(old) in (int, bool) and namespace.get(key, MISSING) is not old:
                self.bindings[index] = (namespace, key, MISSING)
                if type(old) is bool and moved:
                    self.one_off = "the call initialised the layer"
        for namespace, size in self.attributes:
            if len(namespace) > size:
                self.bindings += [(namespace, key, MISSING) for key in list(namespace)[size:]]

    def _close_tensors(self, moved: set[int | None]) -> None:
        copies, self.copies = self.copies, []
        for index, tensor, old in copies:
            is_small = tensor.numel() <= _SMALL
            # A small copy is cheaper than a wait for the device, and outlasts a later call in training mode.
            stays = is_small and not (reads_are_free(tensor) and self.buffers.get(index, True))
            # Compare values too, for BatchNorm and `.data` leave the version alone.
            if stays or storage_id(tensor) in moved or not torch.equal(tensor, old):
                self.copies.append((index, tensor, old))
            elif not is_small and self.buffers[index]:
                _is_constant.setdefault(tensor, True)
        copied = {storage_id(tensor) for _, tensor, _ in self.copies}
        if moved - copied:
            self.one_off = "the call changed a parameter, or a large tensor, in place"
            for _, _, value in self.bindings:
                if type(value) is Tensor and storage_id(value) in moved:
                    _is_constant[value] = False
        self.versions = [entry for entry in self.versions if storage_id(entry[1]) not in copied]

    def replay(self, label: Label, call: Callable[[], Any]) -> Any:
        toggled = []
        for name, tensor, version, requires_grad in self.versions:
            if tensor.requires_grad is not requires_grad:
                toggled.append((tensor, requires_grad))
            if private.version(tensor) != version:
                raise modified(label, f"`{name}`, which the layer uses,")
        now = [namespace.get(key, MISSING) for namespace, key, _ in self.bindings]
        try:
            for tensor, flag in toggled:
                tensor.requires_grad_(flag)
            self.suspects = ()
            for (namespace, key, old), new in zip(self.bindings, now, strict=True):
                if old is not new and old is not MISSING and new is not MISSING:
                    self._put_back(label, namespace, key, old, new)
            if self.copies:
                self._assign(self.copies)
            return self.ambient.replay(call)
        finally:
            for tensor, flag in toggled:
                tensor.requires_grad_(not flag)
            for (namespace, key, _), new in zip(self.bindings, now, strict=True):
                if namespace.get(key, MISSING) is not new and new is not MISSING and not _counts(key, new):
                    namespace[key] = new

    def _put_back(self, label: Label, namespace: Any, key: Any, old: Any, new: Any) -> None:
        if _counts(key, old) and _counts(key, new):
            if old != new:
                self.suspects = [
                    *self.suspects,
                    f"`{key}` was {old} in forward and is {new} now: change it after backward.",
                ]
        elif type(old) is nn.Parameter and old.numel() and not old.untyped_storage().nbytes():
            raise InversionError(
                f"{label}: `{key}` is sharded at the moment, so the layer's input cannot be rebuilt outside its "
                "own backward. Set `keep_input=True` on the layer, or shard its subnetworks instead."
            )
        else:
            namespace[key] = old

    def _assign(self, copies: Iterable[tuple[int, Tensor, Tensor]]) -> None:
        """Binds fresh copies, one per tensor however many names it has."""
        fresh: dict[int, Tensor] = {}
        for index, tensor, values in copies:
            namespace, key, _ = self.bindings[index]
            namespace[key] = fresh.setdefault(id(tensor), values.clone())

    def skip(self) -> None:
        """Within a replay, has the effects of the call without making it."""
        self.ambient.skip()
        self._assign((index, self.bindings[index][2], values) for index, values in self.after)


def _counts(key: Any, value: Any) -> bool:
    return type(value) in (int, bool) and key != "training"


@contextlib.contextmanager
def sandbox(*roots: Any) -> Iterator[None]:
    """Runs a block on copies of the parameters and buffers that `roots` reach, then undoes all it did."""
    reach = Reach(roots, {})
    tensors = [tensor for _, tensor, _ in reach.tensors] + private.tensors_in(roots)
    if any(map(nn.parameter.is_lazy, tensors)):
        raise ValueError("A trial run cannot leave a lazy module as it was. Call the model once, to initialise it.")
    ambient = Ambient({tensor.device for tensor in tensors}, reach.generators)
    memo: dict[int, Any] = {}
    clone = functools.partial(copy.deepcopy, memo=memo)
    try:
        for _, tensor, index in reach.tensors:
            if index is not None and type(tensor) is not Freed and tensor.is_leaf:
                namespace, key, _ = reach.bindings[index]
                namespace[key] = clone(tensor)
        yield
    finally:
        ambient.rewind()
        for namespace, key, value in reach.bindings:
            if namespace.get(key, MISSING) is not value:
                namespace[key] = value
        for namespace, size in reach.attributes:
            for key in list(namespace)[size:]:
                del namespace[key]
