"""What a call saw in forward, to be put back while it is replayed (rule 6)."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from . import private
from .ambient import Ambient
from .bindings import Bindings
from .cell import storage_id
from .errors import Label, modified
from .fingerprint import reads_are_free
from .freed import Freed
from .reach import MISSING, Reach

_SMALL = 4096  # elements
_needs_grad = attrgetter("requires_grad")
_is_constant = WeakIdKeyDictionary()  # large buffers that have been through a call in training mode


class Snapshot:
    """Taken before a call, and closed after it."""

    one_off: str | None = None  # why the call cannot be replayed
    after: Sequence[tuple[int, Tensor, Tensor]] = ()  # like `copies`, with the values that the call left

    def __init__(self, roots: Iterable[Any], keywords: dict[str, Any], devices: set[torch.device], rng: bool) -> None:
        # The engine has views of the call's own tensors.
        roots = [root for root in (*roots, *keywords.values()) if not isinstance(root, Tensor)]
        self._reach = reach = Reach(roots, keywords)
        self.bindings = Bindings(reach)
        self.copies: list[tuple[int, Tensor, Tensor]] = []  # binding, tensor and its old values
        self.storages: set[int | None] = set()  # that stay in memory whatever the frame does
        names, tensors = [], []  # that must not change
        for name, tensor, index in reach.tensors:
            if type(tensor) is not nn.Parameter:
                if nn.parameter.is_lazy(tensor):
                    self.one_off = "the call initialised a lazy module"
                    continue
                if type(tensor) is Freed:
                    continue
                tensor = self._watch(tensor, index)
            names.append(name)
            tensors.append(tensor)
        self.names, self.tensors = tuple(names), tuple(tensors)
        self.versions, self.need_grad = private.versions(self.tensors), tuple(map(_needs_grad, self.tensors))
        devices = devices.union([tensor.device for tensor in self.tensors if not tensor.is_cpu])
        self.ambient = Ambient(devices, reach.generators if rng else None)

    def _watch(self, tensor: Tensor, index: int | None) -> Tensor:
        alias, storage = tensor.detach(), storage_id(tensor)  # the alias stops later frames from freeing it
        may_change = tensor.numel() <= _SMALL or (index in self._reach.buffers and not _is_constant.get(tensor))
        if index is not None and storage is None and isinstance(tensor, nn.Parameter):
            self.bindings.values[index] = MISSING  # sharded: its owner swaps it
        elif index is not None and tensor.grad_fn is not None:  # a frame must not hold a graph
            self.bindings.values[index] = alias.requires_grad_()
        elif index is not None and storage is not None and not tensor.requires_grad and may_change:
            self.copies.append((index, tensor, alias.clone()))
        self.storages.add(storage)
        return alias

    def close(self, outer: Snapshot | None = None) -> None:
        """Keeps only the copies of what the call changed. A replay of `outer` may `skip` the call."""
        self.ambient.close(skippable=outer is not None)
        moved = {storage_id(self.tensors[index]) for index in self._changed()}
        if self.copies or moved:
            self._close_tensors(moved)
        if outer is not None:
            self.after = [(index, tensor, tensor.clone()) for index, tensor, _ in self.copies]
            for index, _, _ in self.after:
                outer.bindings.add(self.bindings.spaces[index], self.bindings.keys[index])
        self.bindings.close(self._reach)
        if self.bindings.set_a_flag and (moved or not self._reach.buffers.keys().isdisjoint(self.bindings.assigned)):
            self.one_off = "the call initialised the layer"
        del self._reach

    def _changed(self) -> list[int]:
        now = private.versions(self.tensors)
        return [] if now == self.versions else [at for at, old in enumerate(self.versions) if now[at] != old]

    def _close_tensors(self, moved: set[int | None]) -> None:
        copies, self.copies = self.copies, []
        for index, tensor, old in copies:
            is_small = tensor.numel() <= _SMALL
            # A later call may change statistics that this one did not. And a copy is cheaper than a wait.
            stays = is_small and (tensor.ndim < 2 or not reads_are_free(tensor))
            # Compare values too, for BatchNorm and `.data` leave the version alone.
            if stays or storage_id(tensor) in moved or not torch.equal(tensor, old):
                self.copies.append((index, tensor, old))
            elif not is_small and self._reach.buffers[index]:
                _is_constant.setdefault(tensor, True)
        copied = {storage_id(tensor) for _, tensor, _ in self.copies}
        if moved - copied:
            self.one_off = "the call changed a parameter, or a large tensor, in place"
            for value in self.bindings.values:
                if type(value) is Tensor and storage_id(value) in moved:
                    _is_constant[value] = False
        watched = [storage_id(tensor) not in copied for tensor in self.tensors]
        columns: Any = self.names, self.tensors, self.versions, self.need_grad
        self.names, self.tensors, self.versions, self.need_grad = (tuple(compress(each, watched)) for each in columns)

    def replay(self, label: Label, call: Callable[[], Any]) -> Any:
        if changed := self._changed():
            raise modified(label, f"`{self.names[changed[0]]}`, which the layer uses,")
        toggled = []
        if tuple(map(_needs_grad, self.tensors)) != self.need_grad:
            pairs = zip(self.tensors, self.need_grad, strict=True)
            toggled = [(tensor, flag) for tensor, flag in pairs if tensor.requires_grad is not flag]

        def replay() -> Any:
            if self.copies:
                self._assign(self.copies)
            return self.ambient.replay(call)

        try:
            for tensor, flag in toggled:
                tensor.requires_grad_(flag)
            return self.bindings.replay(label, replay)
        finally:
            for tensor, flag in toggled:
                tensor.requires_grad_(not flag)

    def _assign(self, copies: Iterable[tuple[int, Tensor, Tensor]]) -> None:
        """Binds fresh copies, one per tensor however many names it has."""
        fresh: dict[int, Tensor] = {}
        for index, tensor, values in copies:
            self.bindings.spaces[index][self.bindings.keys[index]] = fresh.setdefault(id(tensor), values.clone())

    def skip(self) -> None:
        """Within a replay, has the effects of the call without making it."""
        self.ambient.skip()
        self._assign(self.after)
