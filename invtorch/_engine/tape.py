"""The tensors that autograd saves during a call, in the order it saves them (rules 1 to 3)."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from torch import Tensor

from . import private
from .backward import Pass
from .cell import Cell, Layout, View, storage_id
from .errors import InversionError, Label, modified
from .sample import Sample, can_sample
from .verify import RERUN

if TYPE_CHECKING:
    from .frame import Frame

_SAVED = "a tensor that backward needs"
_SAMPLES = 4  # per tape


class Slot:
    """What the graph holds in place of a saved tensor: the tensor, a view of a cell, or for now nothing."""

    frame: Frame | None = None
    view: View | None = None
    signature: Any = None  # of a dropped tensor
    is_activation = False

    def __init__(self, tensor: Tensor, label: Label) -> None:
        self.tensor: Tensor | None = tensor
        self.version, self.label = private.saved_version(tensor), label

    def shed(self, frame: Frame, cell: Cell | None) -> bool:
        """Lets go of the tensor, which may lie in `cell`, unless `unpack` has a change to report."""
        tensor = self.tensor
        assert tensor is not None
        if private.saved_version(tensor) != self.version:
            return False
        if cell is not None and cell.holds(tensor):
            self.view = View(cell, cell.layout if cell.layout.describes(tensor) else Layout(tensor))
        else:
            self.signature = _signature(tensor)
        self.frame, self.tensor = frame, None
        return True

    @private.never_compiled
    def unpack(self) -> Tensor:
        if self.view is not None:
            cell = self.view.cell
            if cell.frame is not None and cell.peek() is None:
                with Pass.current() as current:
                    current.replay(cell.frame, fill=cell.frame is self.frame)
            return self.view.read(self.label, _SAVED)
        tensor = self.tensor
        if tensor is None:
            assert self.frame is not None
            with Pass.current() as current:
                current.replay(self.frame, fill=True)
                tensor = self.tensor
            assert tensor is not None
        if private.saved_version(tensor) != self.version:
            raise modified(self.label, _SAVED)
        return tensor


def _signature(tensor: Tensor) -> Any:
    return None if tensor.is_nested else tensor.shape, tensor.dtype


@private.never_compiled
def _append(saved: list[Tensor], tensor: Tensor) -> int:
    saved.append(tensor)
    return len(saved) - 1


class Tape:
    """Holds its slots weakly, so that each goes when autograd is done with it."""

    samples: tuple[tuple[weakref.ref[Slot], Sample], ...] = ()

    def __init__(self, label: Label) -> None:
        self.label = label
        self.count = 0
        self.slots: dict[int, weakref.ref[Slot]] = {}  # by position, apart from those of parameters

    def live(self) -> list[Slot]:
        return [slot for link in self.slots.values() if (slot := link()) is not None]

    def has_gaps(self) -> bool:
        for link in self.slots.values():
            if (slot := link()) is not None and slot.tensor is None and slot.view is None:
                return True
        return False

    def shed(self, frame: Frame, cells: dict[Any, Cell], held: set[int | None]) -> list[Slot]:
        """Returns the slots that let go of their tensors, and samples the last few, which depend on the rest."""
        emptied: list[Slot] = []
        sampled: dict[int, Tensor] = {}  # by storage, which it holds so that no id comes twice
        for link in reversed(self.slots.values()):
            if (slot := link()) is None or (tensor := slot.tensor) is None:
                continue
            if (storage := storage_id(tensor)) in held or not slot.shed(frame, cells.get(storage)):
                continue
            emptied.append(slot)
            is_wanted = frame.check and len(self.samples) < _SAMPLES and slot.view is None and storage not in sampled
            if is_wanted and storage and can_sample(tensor, slot.is_activation):
                self.samples += ((link, Sample(tensor)),)
                sampled[storage] = tensor
        return emptied

    def compare(self) -> Iterator[tuple[Sample, Sample]]:
        """Forward's samples, and those of the replay that has just filled the slots."""
        for link, sample in self.samples:
            if (slot := link()) and slot.tensor is not None and slot.tensor.stride() == sample.stride:
                yield sample, Sample(slot.tensor)

    def clear(self) -> None:
        for slot in self.live():
            if slot.signature is not None:
                slot.tensor = None

    def record(self, call: Callable[[], Any]) -> Any:
        private.push_saving_hooks(self._pack, Slot.unpack)
        try:
            return call()
        finally:
            private.pop_saving_hooks()

    @private.never_compiled
    def _pack(self, tensor: Tensor) -> Slot:
        self.count += 1
        if private.is_parameter(tensor):
            return Slot(tensor, self.label)
        slot = Slot(tensor.detach(), self.label)
        slot.is_activation = tensor.requires_grad
        self.slots[self.count - 1] = weakref.ref(slot)
        return slot

    def replay(self, call: Callable[[], Any], fill: bool) -> Any:
        """Makes the call again. With `fill`, what it saves goes into the dropped slots."""
        saved: list[Tensor] = []
        private.push_saving_hooks(functools.partial(_append, saved), functools.partial(self._look_up, saved))
        try:
            result = call()
            if fill:
                self._fill(saved)
            return result
        finally:
            private.pop_saving_hooks()
            saved.clear()  # or it would keep the replay's graph alive, and the graph would keep it

    def _look_up(self, saved: list[Tensor], index: int) -> Tensor:
        if not saved:
            raise InversionError(
                f"{self.label}: this backward starts from a tensor that the layer's recomputation made, which a "
                "hook or the layer itself stored over forward's. Take what you need from there before backward."
            )
        return saved[index]

    def _fill(self, saved: list[Tensor]) -> None:
        if len(saved) != self.count:
            raise self.diverged(f"{len(saved)} tensors", self.count)
        for position, link in self.slots.items():
            slot, tensor = link(), saved[position]
            if slot is not None and slot.signature is not None:
                if _signature(tensor) != slot.signature:
                    raise self.diverged(_signature(tensor), slot.signature)
                slot.tensor, slot.version = tensor.detach(), private.saved_version(tensor)

    def diverged(self, found: Any, expected: Any) -> InversionError:
        return InversionError(
            f"{self.label} took another path when it was replayed: it saved {found} for backward, where "
            f"forward saved {expected}. If it branches on its input's values, rounding can do that: set "
            f"`keep_input=True`. Otherwise: {RERUN}"
        )
