"""The tensors that autograd saves during a call, in the order in which it saves them (rules 1 and 2)."""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass
from itertools import compress, count
from operator import itemgetter, ne
from typing import Any

import torch
from torch import Tensor, nn

from .. import private
from ..basics import reasons
from ..basics.layout import Layout, fills_storage, is_plain
from ..checks.sample import Sample
from ..errors import modified
from ..private import base, saved_version, signature
from .run import Run

# What the graph holds in place of a saved tensor: `[tensor, version]`, or `[]` while the tensor is dropped.
# Hooks switch off autograd's own check for changes in place, so the engine makes it, with the version.
Slot = list[Any]
_SAMPLED = 5  # tensors for each call
_NEGLIGIBLE = 1e-4  # a distance between samples that always passes
_first, _second, _third = itemgetter(0), itemgetter(1), itemgetter(2)


class Diverged(Exception):
    """A replay saved other tensors than forward did. The arguments say what each saved."""


class _Linkable:
    __slots__ = ("__weakref__",)


@dataclass(eq=False, repr=False, slots=True)
class Tape(_Linkable):
    """The slots of one call. Each is known by its position, which is the same in forward and in a replay."""

    layer: Any  # for reports
    slots: list[Slot]
    signatures: Sequence[Any] = ()  # the shape, dtype and version of each saved tensor
    has_gaps: bool = False  # whether some slots can be filled only by making the call again
    views: Sequence[tuple[Slot, int, Any]] = ()  # slots that lie in an input or output: which one, and where in it
    sample: Sample | None = None  # of the last activations and of the result, which counts as one more position
    differing_sample: Sample | None = None  # the latest replay's sample, if that may differ from forward's
    not_replayable_because: str | None = None

    # Forward

    @private.never_compiled
    def pack(self, tensor: Tensor) -> Slot:
        slot = [tensor, saved_version(tensor)]
        self.slots.append(slot)
        return slot

    def seal(self, result: Any, known: Sequence[Any], run: Run, is_stretch: bool = False) -> None:
        """Notes what a replay will be compared with. Tensors that lie in one of `known` are checked elsewhere."""
        tensors = list(map(_first, self.slots))
        try:
            signatures = list(map(signature, tensors))
        except RuntimeError:
            signatures = _signatures_of_nested(tensors)
        if list(map(_third, signatures)) != list(map(_second, self.slots)):
            self.not_replayable_because = reasons.CHANGED_SAVED
        if signatures != run.signatures:  # most calls are like the one before, and share its list
            run.signatures = signatures
            run.gauge.dtypes.update(map(_second, signatures))
        self.signatures, self.has_gaps = run.signatures, bool(tensors)
        if not run.takes_samples:
            return
        if type(result) is Tensor:
            tensors.append(result)
        seen, chosen = {*map(id, known), *map(id, map(base, known))}, []
        for position in reversed(range(len(tensors))):  # The last activations depend on all the others.
            tensor = tensors[position]
            root = tensor if (root := base(tensor)) is None else root
            if type(root) is Tensor and id(root) not in seen and (tensor.requires_grad or tensor.dtype is torch.bool):
                seen.add(id(root))
                chosen.append(position)
                if len(chosen) == _SAMPLED:
                    break
        early = _first_activations(tensors, known) if is_stretch else []
        self.sample = Sample(tensors, chosen + early, early=len(early))

    def exempt_slots(self, lasting: Container[int], streams: Sequence[Any]) -> None:
        """Finds the slots that need no replay of the call, and puts blanks that nobody reads in their positions.

        A parameter stays in its slot, and so does a tensor whose id is in `lasting`. A slot that lies in one of
        `streams` will be filled from that.
        """
        self.has_gaps = False
        for position, slot in enumerate(self.slots):
            root = private.root(slot[0])
            if type(root) is nn.Parameter or id(root) in lasting:
                _leave_graph(slot)
            elif place := _find(slot[0], streams):
                self.views = [*self.views, (slot, *place)]
            else:
                self.has_gaps = True
                continue
            self.slots[position] = []

    def keep_slots(self) -> None:
        """Leaves every slot full, as plain autograd would."""
        for slot in (*self.slots, *map(_first, self.views)):
            if slot:
                _leave_graph(slot)
        self.slots, self.views = [], ()

    # Backward

    def fill_gaps(self, tensors: list[Tensor], result: Any) -> None:
        """Fills the slots with what a replay has saved, and compares that with forward's."""
        try:
            signatures = list(map(signature, tensors))
        except RuntimeError:
            signatures = _signatures_of_nested(tensors)
        if signatures != self.signatures:
            self._reconcile(signatures, tensors)
        for slot, tensor, (_, _, version) in zip(self.slots, tensors, signatures):  # noqa: B905
            slot[:] = tensor, version
        if (sample := self.sample) is not None:
            again = Sample([*tensors, result], sample.positions, is_packed=False)
            is_alike = again.patterns == sample.patterns and again.pending is None
            agrees = is_alike and math.dist(sample.numbers, again.numbers) <= _NEGLIGIBLE
            self.differing_sample = None if agrees else again

    def _reconcile(self, signatures: list[Any], tensors: list[Tensor]) -> None:
        """Raises unless the differences between a replay's signatures and forward's are harmless.

        Versions may differ, since a replay runs on rebuilt inputs and on copies, but a parameter's may not.

        The name of a ragged size may differ, and such a tensor is replaced in both lists. DeepSpeed empties a parameter
        as soon as its module has returned, so an empty one may have any shape.
        """
        if len(signatures) != len(self.signatures):
            raise Diverged(f"{len(signatures)} tensors", len(self.signatures))
        for position in compress(count(), map(ne, signatures, self.signatures)):
            tensor, now, then = tensors[position], signatures[position], self.signatures[position]
            if (0,) in (now[0], then[0]) and now[1:] == then[1:] and isinstance(tensor, nn.Parameter):
                continue
            if tensor.layout is torch.jagged:
                tensors[position] = private.with_ragged_size(tensor, then[0])
                signatures[position] = now = signature(tensors[position])
            if now[:2] != then[:2]:
                raise Diverged(now[:2], then[:2])
            if private.is_parameter(tensor):
                raise modified(self.layer, "a parameter that backward needs")

    def fill_views(self, streams: Sequence[Any]) -> None:
        for slot, index, place in self.views:
            tensor = streams[index] if place is None else place[0].arrange(streams[index]).as_strided(*place[1:])
            slot[:] = tensor, private.version(tensor)


def _first_activations(tensors: list[Tensor], known: Sequence[Any]) -> list[int]:
    """The positions of a stretch's first activations, which have drifted most.

    A part of the loop's state counts too, since the rest of the state may dwarf it.
    """
    seen, positions = set(map(id, known)), []
    for position, tensor in enumerate(tensors):
        if id(tensor) not in seen and tensor.requires_grad and not private.root(tensor).is_leaf:
            seen.add(id(tensor))
            positions.append(position)
            if len(positions) == _SAMPLED:
                break
    return positions


def _signatures_of_nested(tensors: list[Tensor]) -> list[Any]:
    """The signatures of tensors among which is a strided nested one, which raises if it is asked for its shape."""
    return [
        (() if each.is_nested and each.layout is torch.strided else each.shape, each.dtype, private.version(each))
        for each in tensors
    ]


def _leave_graph(slot: Slot) -> None:
    """Detaches the tensor in a slot. The graph holds the slot, so a slot that held the graph would never be freed."""
    if not slot[0].is_leaf:
        slot[0] = slot[0].detach()


def _find(tensor: Tensor, streams: Sequence[Any]) -> tuple[int, Any] | None:
    """The index of the stream that a saved tensor lies in, if any, and its place there (None for the whole stream)."""
    for index, stream in enumerate(streams):
        if stream is tensor:
            return index, None
        is_view = isinstance(stream, Tensor) and private.root(stream) is private.root(tensor)
        if is_view and stream.dtype is tensor.dtype and is_plain(tensor) and is_plain(stream) and fills_storage(stream):
            return index, (Layout(stream), tensor.shape, tensor.stride(), tensor.storage_offset())
    return None
