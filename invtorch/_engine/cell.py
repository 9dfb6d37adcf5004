"""How frames refer to tensors whose data comes and goes (rules 3 and 4)."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from . import private
from .errors import Label, modified

if TYPE_CHECKING:
    from .fingerprint import Fingerprint
    from .frame import Frame
    from .freed import Vacancy


def storage_id(tensor: Tensor) -> int | None:
    """Identifies a living storage. None unless shape, strides and dtype say all there is to `tensor`."""
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout is not torch.strided:
        return None
    if tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg():
        return None
    return id(tensor.untyped_storage())


class Layout:
    """Where a tensor lies in its storage. `stride` is None for a tensor with no `storage_id`."""

    __slots__ = ("dtype", "is_cut_off", "is_whole", "offset", "requires_grad", "shape", "storage", "stride")

    def __init__(self, tensor: Tensor) -> None:
        self.dtype, self.requires_grad = tensor.dtype, tensor.requires_grad
        self.storage, self.is_cut_off = storage_id(tensor), private.is_cut_off(tensor)
        self.stride, self.is_whole = None, False
        if self.storage is not None:
            self.shape, self.stride, self.offset = tensor.shape, tensor.stride(), tensor.storage_offset()
            self.is_whole = fills_storage(tensor)

    def describes(self, tensor: Tensor) -> bool:
        return (tensor.shape, tensor.stride(), tensor.storage_offset()) == (self.shape, self.stride, self.offset)

    def arrange(self, tensor: Tensor) -> Tensor:
        """`tensor` with these strides, for kernels and what they save depend on strides."""
        if self.stride is None or tensor.stride() == self.stride:
            return tensor
        if 0 in self.stride:
            return tensor.contiguous()
        return tensor.new_empty_strided(self.shape, self.stride).copy_(tensor)


def fills_storage(tensor: Tensor) -> bool:
    """Whether `tensor` has each element of its storage exactly once."""
    return tensor.nbytes == tensor.untyped_storage().nbytes() > 0 and is_dense(tensor)


def is_dense(tensor: Tensor) -> bool:
    return tensor.is_contiguous() or in_memory_order(tensor).is_contiguous()


def in_memory_order(tensor: Tensor) -> Tensor:
    if 0 in tensor.stride():
        return tensor
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))


class Cell:
    """The contents of one storage. Once released, it holds the frame that can rebuild them instead."""

    frame: Frame | None = None
    vacancy: weakref.ref[Vacancy] | None = None
    fingerprint: Fingerprint | None = None
    last_use = -1  # the number of the latest frame that took it as an input

    def __init__(self, tensor: Tensor, layout: Layout) -> None:
        self.version, self.dtype = private.version(tensor), layout.dtype
        self.fill(tensor, layout)

    def fill(self, tensor: Tensor, layout: Layout) -> None:
        self.value: Tensor | None = tensor.detach()  # detached, so that no frame holds the graph
        self.original, self.layout, self.frame = weakref.ref(tensor), layout, None

    @staticmethod
    def of_storage(tensor: Tensor) -> Cell | None:
        """The cell that frames share for the storage of `tensor`."""
        if type(tensor) is not Tensor or tensor.layout is not torch.strided:
            return None
        link = getattr(tensor.untyped_storage(), "invtorch_cell", None)
        return link and link()

    def holds(self, tensor: Tensor) -> bool:
        """Whether `tensor`, which lies in this cell's storage, can be made again as a view of the contents."""
        return tensor.dtype == self.dtype and private.version(tensor) == self.version

    def layout_of(self, tensor: Tensor) -> Layout:
        is_known = self.original() is tensor and tensor.requires_grad == self.layout.requires_grad
        return self.layout if is_known else Layout(tensor)

    def peek(self) -> Tensor | None:
        """The contents, if they are here or the released tensor lives on intact."""
        if self.value is not None:
            return self.value
        original = self.original()
        return original.detach() if original is not None and Cell.of_storage(original) is self else None

    def put(self, rebuilt: Tensor, is_sound: bool) -> Tensor:
        """Takes what the inverse made, and returns the contents: the original's, if it lives on."""
        vacancy = self.vacancy() if self.vacancy else None
        if vacancy is not None:
            vacancy.refill(rebuilt if is_sound else None)
        self.vacancy = None
        self.value = self.peek()
        if self.value is None:
            self.value, self.version = rebuilt, private.version(rebuilt)
        return self.value if private.version(self.value) == self.version else rebuilt

    def forget(self) -> None:
        if self.frame is not None:
            self.value = None


def layout_of(tensor: Tensor) -> Layout:
    cell = Cell.of_storage(tensor)
    return cell.layout_of(tensor) if cell is not None and cell.holds(tensor) else Layout(tensor)


class View:
    """A tensor, as a place in a cell. A shared cell may be released by a later frame; any other stays."""

    __slots__ = ("cell", "layout")

    def __init__(self, cell: Cell, layout: Layout) -> None:
        self.cell, self.layout = cell, layout

    @staticmethod
    def of(tensor: Tensor, shared: bool = False) -> View:
        if type(tensor) is not Tensor:
            tensor.detach()  # brings back a freed tensor
        cell = Cell.of_storage(tensor)
        cell = cell if cell is not None and cell.holds(tensor) else None
        layout = Layout(tensor) if cell is None else cell.layout_of(tensor)
        if not shared or layout.storage is None:
            return View(Cell(tensor, layout), layout)
        if cell is None:
            cell = Cell(tensor, layout)
            tensor.untyped_storage().invtorch_cell = weakref.ref(cell)  # type: ignore[attr-defined]
        elif cell.frame is not None:
            cell.fill(tensor, layout)
        return View(cell, layout)

    def read(self, label: Label, what: str) -> Tensor:
        """The tensor, for the engine's eyes only. The cell must have its contents."""
        cell, layout = self.cell, self.layout
        value = cell.peek()
        assert value is not None
        if private.version(value) != cell.version:
            raise modified(label, what)
        if layout is cell.layout or layout.stride is None:
            return value
        return value.as_strided(layout.shape, layout.stride, layout.offset)

    def is_stale(self) -> bool:
        value = self.cell.peek()
        return value is None or private.version(value) != self.cell.version


def like_forward(tensor: Tensor, layout: Layout) -> Tensor:
    """A leaf that needs a gradient if forward's tensor did, for that decides what autograd saves."""
    tensor = tensor.detach()
    if layout.requires_grad:
        tensor.requires_grad = True
        if layout.is_cut_off:
            with torch.no_grad():
                return tensor.view_as(tensor)
    return tensor


def resolve(tree: Any, label: Label, what: str) -> Any:
    """Turns the views in `tree` into tensors, as forward saw them."""
    return private.map_leaves(lambda view: like_forward(view.read(label, what), view.layout), tree, View)
