"""What a call saw in forward, to be put back while it is replayed (rule 6).

There is one rule: a replay sees the modules as forward saw them, and leaves them as it found them.

Tensors are too large to copy wholesale. Buffers and short vectors, which calls are apt to change, are copied.
Parameters and other tensors are only watched, and a change in place before backward is an error. Frozen parameters
that a module writes through `.data` count as buffers.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable, Sequence, Set
from itertools import chain
from operator import is_
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from .. import private
from ..basics import accelerator, reasons
from ..basics.layout import Emptied, alias_of, are_equal, is_plain, memory_of, pin
from ..basics.settings import Undo
from ..basics.trees import LONG, map_leaves
from ..checks import fingerprint
from ..errors import InversionError, describe
from .frozen import Frozen, Probe, frozen_among, give_verdicts
from .places import Contents, Data, GeneratorState, Prefix, write_dict
from .resting import Resting
from .search import Search
from .verdicts import NEVER_REBINDS, WRITTEN

_SHORT = 4096  # elements
_MUTABLE = list, dict, set
_NORMALISATIONS = nn.BatchNorm1d.__module__, nn.InstanceNorm1d.__module__  # the files that have them all
# For buffers on an accelerator, where each comparison would be a wait. By their owner, then by name and mode.
_is_constant = WeakIdKeyDictionary()


class _Copy(NamedTuple):
    """A tensor that a replay must not change. Each replay gets a clone of its old values instead."""

    tensor: Tensor
    name: Any
    version: int
    values: Tensor
    owner: Any  # the module whose buffer it is, or else the tensor itself
    is_training: bool = False


class Snapshot(Search):
    """The state that a search has found, with its values.

    It is filled before a call and during it, and closed after it. One that `is_shared` is never changed.
    """

    is_shared = False
    share: Callable[[], None] | None = None  # puts a copy in the cache, once the call has passed its test for rebinding
    has_served = False  # whether a later call has found it in the cache
    owner: weakref.ref[nn.Module]  # It is never read. Its callback takes a shared snapshot out of the cache.
    is_sharded = False  # whether FSDP swaps some of its parameters in and out
    swapped: Set[int] = frozenset()  # the ids of those
    weight_views: Sequence[Tensor] = ()  # of parameters. The older FSDP gives a module those in place of its own.
    has_lazy_module = False
    has_written = False  # whether some frozen parameter counts as a buffer
    has_lost_values = False  # whether the call has written a frozen parameter that had no copy
    lacks_verdict = False  # whether a probe has to wait for a call that is not captured
    probes: Sequence[Probe] = ()  # until it is closed
    resting: Sequence[Resting] = ()
    statistics: Sequence[dict[str, Any]] = ()  # the buffers of normalisation layers in training, which only write them
    # The modules whose buffers it has copied, until it is closed
    in_evaluation: Sequence[nn.Module] = ()  # If the call leaves their buffers alone, later calls need no copies.
    in_training: Sequence[Any] = ()  # Each call needs copies of its own.

    def __init__(self, roots: Iterable[Any]) -> None:
        super().__init__()
        self.saved: list[dict[Any, Any]] = []  # a copy of each of the `dicts`
        self._sizes: list[int] = []  # that they had
        self._views: list[Iterable[Any]] = []  # of the values and the keys of those that held something
        self._items: list[Any] = []  # all that these views showed, in a row
        self.saved_lists: list[list[Any]] = []
        self.stand_ins: dict[int, tuple[Tensor, Any]] = {}  # what a replay sees of other tensors, and their names
        self.copies: dict[int, _Copy] = {}  # both by the id of the original
        self.written: dict[Any, Tensor] = {}  # frozen parameters that count as buffers, by memory, until it is closed
        self.add(roots)

    # Forward

    def unshared(self) -> Snapshot:
        return self.copy() if self.is_shared else self

    def copy(self) -> Snapshot:
        own = Snapshot.__new__(Snapshot)
        fields = {name: value.copy() if type(value) in _MUTABLE else value for name, value in vars(self).items()}
        vars(own).update(fields, is_shared=False)
        return own

    def add(self, roots: Iterable[Any]) -> None:
        for root in roots:
            self.visit(root)
        if self.untested and (not self.has_user_code or all(map(NEVER_REBINDS.get, map(id, self.untested)))):
            self.untested = []
        new = self.dicts[len(self.saved) :]
        self.saved += map(dict.copy, new)
        self._sizes += map(len, new)
        filled = list(filter(None, new))
        views = [*map(dict.values, filled), *[each for each in filled if id(each) not in self.fixed_keys]]
        self._views += views
        self._items += chain.from_iterable(views)
        self.saved_lists += map(list.copy, self.lists[len(self.saved_lists) :])

    def freeze(self, tree: Any) -> tuple[Any, dict[int, Tensor]]:
        """A copy of a tree of arguments, with one watched alias for each tensor, and those aliases by its id."""
        aliases: dict[int, Tensor] = {}

        def frozen(tensor: Tensor) -> Tensor:
            if id(tensor) not in aliases:
                aliases[id(tensor)] = self._watch(tensor, alias_of(tensor), "a context tensor")
            return aliases[id(tensor)]

        return map_leaves(frozen, tree, limit=LONG), aliases

    def frozen_parameters(self, module: nn.Module, parameters: dict[str, Any]) -> None:
        """Copies those that the module is known to write. Until that is known, it copies the small ones.

        It copies a large one only if the code names `data`, or each frozen model would take twice its memory.
        """
        with private.without_dispatch_modes():  # A selective checkpoint counts on the same operations in each call.
            frozen = frozen_among(parameters)
            if (written := WRITTEN.get((id(module), module.training))) is not None:
                for name in written & frozen.keys():
                    self._keep_values(Frozen.of(frozen[name]), name, module)
            elif accelerator.is_capturing():
                self.lacks_verdict = True
            else:
                is_suspect = self.may_write_data(module)
                likely = [name for name, each in frozen.items() if is_suspect or each.numel() <= _SHORT]
                self.probes = [*self.probes, Probe(module, frozen, likely)]

    def _keep_values(self, old: Frozen, name: str, module: nn.Module) -> None:
        """Gives a replay the very same parameter, with a clone of the old values. Those that were tied share one."""
        first, self.has_written = self.written.setdefault(old.memory, old.parameter), True
        self.copies[id(first)] = _Copy(first, name, private.version(first), old.values, module, module.training)
        self.places.append((Data(old.parameter), first))

    def odd_parameters(self, parameters: dict[str, Any]) -> None:
        distributed = [each for each in parameters.values() if hasattr(each, "device_mesh")]
        # FSDP swaps in only parameters, so any other tensor is the caller's, as under `functional_call`.
        if distributed and all(isinstance(each, nn.Parameter) for each in distributed):
            self.sharded_parameters(parameters)
        else:
            self.is_collective |= bool(distributed)
            contents = {name: self.visit(each, name, can_rebind=False) for name, each in parameters.items()}
            self.places.append((Contents(parameters), contents))

    def sharded_parameters(self, parameters: dict[str, Any]) -> None:
        """Watches sharded parameters, but does not put them back in a replay, since FSDP swaps them in and out."""
        found = [each for each in parameters.values() if each is not None]
        self.is_sharded = self.is_collective = True
        self.watched += found
        self.swapped = self.swapped | set(map(id, found))

    def buffers(self, module: nn.Module, buffers: dict[str, Any]) -> None:
        if module.training and _is_normalisation(module) and not self.may_use_statistics(module):
            self.statistics = [*self.statistics, buffers]
            return self.dicts.append(buffers)
        if (resting := Resting.of(module, buffers)) is None:
            if module.training:
                self.in_training = [*self.in_training, module]
            else:
                self.in_evaluation = [*self.in_evaluation, module]
            return super().buffers(module, buffers)
        self.resting = [*self.resting, resting]
        self.dicts.append(buffers)
        self.watched += resting.large
        return None

    def buffer(self, tensor: Tensor, name: str, module: nn.Module) -> Tensor:
        if id(tensor) in self.copies or tensor.requires_grad or not is_plain(tensor):
            return self.tensor(tensor, name, can_rebind=True)
        self.copies[id(tensor)] = _Copy(tensor, name, private.version(tensor), tensor.clone(), module, module.training)
        return tensor

    def tensor(self, tensor: Tensor, name: Any, can_rebind: bool) -> Tensor:
        if isinstance(tensor, Emptied) or (can_rebind and id(tensor) in self.copies):
            return tensor
        if id(tensor) in self.stand_ins:
            return self.stand_ins[id(tensor)][0]
        if nn.parameter.is_lazy(tensor):
            self.has_lazy_module = True
            return tensor
        if isinstance(tensor, nn.Parameter):
            return self._watch(tensor, tensor, name)
        if tensor.requires_grad:  # the graph holds this snapshot, so this must not hold the graph
            return self._watch(tensor, alias_of(tensor), name)
        if can_rebind and is_plain(tensor) and _is_short_vector(tensor):
            self.copies[id(tensor)] = _Copy(tensor, name, private.version(tensor), tensor.clone(), tensor)
        else:
            self._watch(tensor, tensor.detach(), name)  # the alias stops a later run from freeing it
            self.stand_ins[id(tensor)] = tensor, name
        return tensor

    def _watch(self, tensor: Tensor, alias: Tensor, name: Any) -> Tensor:
        self.seen[id(tensor)], self.stand_ins[id(tensor)] = tensor, (alias, name)
        if isinstance(private.base(tensor), nn.Parameter) and is_plain(alias):
            self.weight_views = [*self.weight_views, alias]
        if not alias.is_inference():  # which has no version
            self.watched.append(alias)
        return alias

    def close(self) -> None:
        """Keeps only the copies that a replay needs."""
        if self.probes:
            self._end_probes()
        for module in self.in_evaluation:
            self._let_rest(module)
        for each in list(self.copies.values()):
            # A copy of every mask and table would make memory grow with depth. From here on, they are watched.
            if not _is_short_vector(each.tensor) and _is_unchanged(each):
                del self.copies[id(each.tensor)]
                self._watch(each.tensor, each.tensor, each.name)
                pin(each.tensor, reasons.BUFFER)
                if self._may_have_written(each):  # so a replay gets a clone to write to
                    self.copies[id(each.tensor)] = each._replace(values=each.tensor)
        self.seen, self.arguments, self.in_evaluation, self.in_training = {}, (), (), ()
        self.untested, self.share, self.written = [], None, {}

    def _may_have_written(self, copy: _Copy) -> bool:
        """Whether the call may have written the memory of a tensor that seems unchanged.

        A parameter may have got equal values in new memory. On a device, only the first call was compared.
        """
        if type(copy.tensor) is nn.Parameter and self.written.get(memory_of(copy.tensor)) is not copy.tensor:
            return True
        return copy.is_training and self.has_user_code and not fingerprint.reads_are_free(copy.tensor)

    def _end_probes(self) -> None:
        with private.without_dispatch_modes():
            give_verdicts(self.probes)
        for probe in self.probes:
            for name in probe.written():
                if name in probe.copies:
                    self._keep_values(probe.copies[name], name, probe.module)
                else:
                    self.has_lost_values = True
        self.probes = ()

    def _let_rest(self, module: nn.Module) -> None:
        """Spares later calls the copies of the module's buffers, if this one has left them alone."""
        buffers = private.registries_in(vars(module))[1]
        copies = {name: self.copies.get(id(each)) for name, each in buffers.items() if each is not None}
        is_known = _is_normalisation(module) and not self.may_use_statistics(module)  # which spares a device's wait
        if all(each and not each.tensor.is_inference() and _is_unchanged(each, is_known) for each in copies.values()):
            short = {name: each.values for name, each in copies.items() if each and _is_short_vector(each.tensor)}
            Resting(buffers, short).remember(module)

    def has_new_flag(self) -> bool:
        """Whether the call has switched a flag, as code does that runs only once."""
        pairs = [(place.container, old) for place, old in self.places if type(place) is Contents and type(old) is dict]
        if not self.is_current():
            pairs += zip(self.dicts, self.saved, strict=True)
        return any(
            type(value) is bool and value is not old.get(key, False)
            for now, old in pairs
            if len(now) <= LONG
            for key, value in now.items()
        )

    def has_changed(self) -> bool:
        """Whether the call has left any state other than it found it."""
        if self.statistics or not all(map(_is_unchanged, self.copies.values())):
            return True
        same = (type(place) is Data or self._is_same(place.read(), old) for place, old in self.places)
        return not (self.is_current() and all(same))

    def _is_same(self, now: Any, old: Any) -> bool:
        if now is old or (id(now) in self.stand_ins and self.stand_ins[id(now)][0] is old):
            return True
        if type(now) is type(old) is Prefix:
            return now.items is old.items and now.length == old.length
        if type(now) is not type(old) or type(now) not in (tuple, list, dict) or len(now) != len(old):
            return False
        now, old = (now.values(), old.values()) if type(now) is dict else (now, old)
        return all(map(is_ if len(now) > LONG else self._is_same, now, old))

    def after_call(self) -> Snapshot:
        """What the call has left for its inverse to read: the modules that have one, and any frozen parameters."""
        left = Snapshot(())
        left.seen = dict.fromkeys(self.module_ids)  # so that the search does not go on to the other modules
        for link in self.invertibles:
            if (module := link()) is not None:
                left.module(module)
        left.add(())
        left.close()
        for place, first in self.places if self.has_written else ():
            if type(place) is Data and (old := self.copies.get(id(first))) and old.values is not first:
                with private.without_dispatch_modes():
                    left._keep_values(Frozen.of(place.owner), old.name, old.owner)
        left.written = {}
        return left

    def tensors(self) -> list[Tensor]:
        registries = *self.statistics, *(each.buffers for each in self.resting)
        buffers = [tensor for each in registries for tensor in each.values() if tensor is not None]
        return [*self.watched, *buffers, *[each.tensor for each in self.copies.values()]]

    # Backward

    def is_current(self) -> bool:
        """Whether the containers still hold the very same objects. It does no Python work for each dict.

        `gc.get_referents` would be a little quicker, but it skips keys, and on Python 3.13.1 all of a `__dict__`.
        """
        if list(map(len, self.dicts)) != self._sizes:
            return False
        if not all(map(is_, chain.from_iterable(self._views), self._items)):
            return False
        if self.lists and not all(map(_are_same, self.lists, self.saved_lists)):
            return False
        return not (self.resting and any(map(Resting.has_changed, self.resting)))

    def apply(self, undo: Undo, layer: Any, with_generators: bool) -> None:
        if self.weight_views and not self.is_sharded:  # or the replay itself gathers the weights
            self._require_memory(self.weight_views, layer)
        if self.is_current():
            if self.has_user_code:  # PyTorch's modules change nothing but their buffers
                undo.append((self._write, (self.saved, self.saved_lists)))
        else:
            self._require_memory([each for each in self.watched if type(each) is nn.Parameter], layer)
            undo.append((self._write, (list(map(dict.copy, self.dicts)), list(map(list.copy, self.lists)))))
            self._write((self.saved, self.saved_lists))
            for resting in self.resting:
                resting.put_back()
        for buffers in self.statistics:
            undo.append((buffers.update, buffers.copy()))
            buffers.update({name: each.clone() for name, each in buffers.items() if each is not None})
        if self.places:
            clones = {key: each.values.clone() for key, each in self.copies.items()}
            for place, value in self.places:
                if with_generators or type(place) is not GeneratorState:
                    undo.append((place.write, place.read()))
                    place.write(
                        _with_clones(value, clones) if type(place) is Contents else clones.get(id(value), value)
                    )
        for items, is_modules in self.function_lists:
            undo.append((functools.partial(_remove_appended, items, is_modules), len(items)))

    def _write(self, contents: tuple[list[dict[Any, Any]], list[list[Any]]]) -> None:
        if contents[0] is not self.saved or not self.is_current():
            for container, wanted in zip(self.dicts, contents[0], strict=True):
                if container or wanted:
                    write_dict(container, wanted)
            for items, old in zip(self.lists, contents[1], strict=True):
                items[:] = old

    def _require_memory(self, weights: Sequence[Tensor], layer: Any) -> None:
        """Raises if FSDP has taken away a weight's memory, since to compute with that weight would crash."""
        for each in weights:
            is_dense = each.layout is torch.strided
            if is_dense and each.numel() and not each.untyped_storage().nbytes() and id(each) not in self.swapped:
                raise InversionError(
                    f"{describe(layer)}: {self.name_of(each)} is sharded at the moment, so the layer's input cannot "
                    "be rebuilt outside its own backward. Set `keep_input=True` on the layer, or apply `fully_shard` "
                    "to its subnetworks. A `tolerance` runs earlier layers again, so under one, shard the chain as a "
                    "whole."
                )

    def name_of(self, tensor: Tensor) -> str:
        names = [name for each, name in self.stand_ins.values() if each is tensor or _are_aliases(each, tensor)]
        names += [name for contents in self.saved for name, each in contents.items() if each is tensor]
        name = str(next(filter(None, names), "a tensor"))
        return name if " " in name else f"`{name}`"


def _are_same(items: list[Any], others: list[Any]) -> bool:
    return len(items) == len(others) and all(map(is_, items, others))


def _are_aliases(one: Tensor, other: Tensor) -> bool:
    return is_plain(one) and is_plain(other) and memory_of(one) == memory_of(other)


def _is_normalisation(module: nn.Module) -> bool:
    """Whether it is one of PyTorch's, which in training only write their buffers, and in evaluation only read them."""
    forward = module.forward  # which may have been replaced, on the class or on the instance
    return getattr(forward, "__module__", None) in _NORMALISATIONS and not hasattr(forward, "__wrapped__")


def _is_short_vector(tensor: Tensor) -> bool:
    """Whether a copy for each call hardly shows in memory, as for running statistics, a counter or a temperature."""
    return tensor.ndim < 2 and tensor.numel() <= _SHORT


def _is_unchanged(buffer: _Copy, trusts_version: bool = False) -> bool:
    """Whether the buffer still equals its copy.

    A write through `.data` keeps the version, so it compares the values too. On a device, only the first call does.
    """
    if private.version(buffer.tensor) != buffer.version:
        return False
    if trusts_version:
        return True
    if fingerprint.reads_are_free(buffer.tensor):
        return are_equal(buffer.tensor, buffer.values)
    verdicts, key = _is_constant.setdefault(buffer.owner, {}), (buffer.name, buffer.is_training)
    if key not in verdicts:
        if accelerator.is_capturing():
            return False
        verdicts[key] = buffer.tensor.is_meta or are_equal(buffer.tensor, buffer.values)
    return verdicts[key]


def _with_clones(contents: Any, clones: dict[int, Tensor]) -> Any:
    if not clones:
        return contents
    items = contents.values() if isinstance(contents, dict) else contents
    replaced = map(clones.get, map(id, items), items)
    return dict(zip(contents, replaced, strict=True)) if isinstance(contents, dict) else list(replaced)


def _remove_appended(items: list[Any], is_modules: bool, length: int) -> None:
    """Removes what a replay has appended to a module's list. From any other, it removes only the replay's graph."""
    appended = [] if is_modules else items[length:]
    items[length:] = [item for item in appended if not isinstance(item, Tensor) or item.is_leaf]
