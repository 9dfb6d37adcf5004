"""Frees the storage of a tensor that the caller still holds, and keeps it safe to touch (rule 5)."""

from __future__ import annotations

import contextlib
import functools
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from . import private
from .backward import Pass
from .cell import Cell
from .errors import InversionError

_PROPERTIES = "shape ndim dtype device layout is_cpu is_cuda requires_grad is_leaf grad grad_fn output_nr"
_METHODS = (
    "size dim numel stride storage_offset element_size is_contiguous is_floating_point is_complex storage "
    "register_hook retain_grad __len__"
)
_NEEDS_NO_DATA = {getattr(Tensor, name).__get__ for name in _PROPERTIES.split()}
_NEEDS_NO_DATA |= {getattr(Tensor, name) for name in _METHODS.split()}

_vacancies: weakref.WeakValueDictionary[int, Vacancy] = weakref.WeakValueDictionary()


def why_not_free(tensor: Tensor) -> str | None:
    storage = tensor.untyped_storage()
    if not private.CAN_FREE:
        return "this version of PyTorch cannot tell who holds its storage"
    if hasattr(storage, "invtorch_rebuilt"):
        return "it was rebuilt once, and rounding must not pile up"
    if not storage.resizable() or (tensor.is_cpu and storage.is_shared()):
        return "its memory is shared with NumPy or another process"
    if not private.is_sole_owner(tensor):
        return "another tensor or operation holds its storage"
    return None


class Vacancy:
    """An emptied storage. The freed tensor holds this, and so the frame that can refill it."""

    def __init__(self, tensor: Tensor, cell: Cell) -> None:
        self.cell: Cell | None = cell
        self.tensor, self.data = weakref.ref(tensor), tensor.detach()
        decoy = private.decoy(tensor)
        decoy.untyped_storage().invtorch_vacancy = self  # type: ignore[attr-defined]
        private.set_data(tensor, decoy)
        tensor.__class__ = Freed
        self.data.untyped_storage().resize_(0)
        cell.vacancy = weakref.ref(self)
        _vacancies[id(self)] = self
        _watch_optimizers()

    def refill(self, values: Tensor | None) -> None:
        """None: the values are lost, which a read will report."""
        self.cell = None
        if values is None:
            return
        storage = self.data.untyped_storage()
        storage.resize_(self.data.nbytes)
        storage.invtorch_rebuilt = True  # type: ignore[attr-defined]
        self.data.data.copy_(values)  # through `.data`, which leaves the version alone
        tensor = self.tensor()
        if tensor is not None:
            tensor.__class__ = Tensor
            private.set_data(tensor, self.data)

    @private.never_compiled
    def rebuild(self) -> None:
        if self.cell is not None:
            assert self.cell.frame is not None
            try:
                with private.outside_transforms(), torch.inference_mode(False), Pass.current() as current:
                    current.replay(self.cell.frame, fill=False)
            except InversionError as error:
                raise InversionError(
                    "This tensor was freed by an invertible layer, and cannot be rebuilt. To keep an input, set "
                    f"`keep_input=True`, or evaluate under `torch.no_grad()`. The cause: {error}"
                ) from None
        if not self.data.untyped_storage().nbytes():
            raise InversionError(
                "This tensor was freed by an invertible layer, and cannot be rebuilt because the forward pass "
                "overflowed to inf or NaN. To read it after such a step, set `keep_input=True` on the layer."
            )


def _vacancy_of(tensor: Tensor) -> Vacancy | None:
    with private.without_subclasses(), contextlib.suppress(NotImplementedError):  # some have no storage
        return getattr(tensor.untyped_storage(), "invtorch_vacancy", None)
    return None


def _rebuild_all(tree: Any) -> None:
    for tensor in private.tensors_in(tree):
        vacancy = _vacancy_of(tensor)
        if vacancy is not None:
            vacancy.rebuild()
            private.set_data(tensor, vacancy.data)  # it may be a shallow copy of the freed tensor


class Freed(Tensor):
    """The class of a tensor while its storage is empty. Any use of its data rebuilds it first."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.untyped_storage:
            return _vacancy_of(args[0]).data.untyped_storage()  # type: ignore[union-attr]
        if func is torch.autograd.grad and not kwargs.get("materialize_grads"):
            args = (args[0], private.map_leaves(_edge, args[1], Freed))
        elif func in _NEEDS_NO_DATA:
            with private.without_subclasses():
                return func(*args, **kwargs)
        _rebuild_all((args, kwargs))
        return func(*args, **kwargs)


def _edge(tensor: Tensor) -> Any:
    """Stands in for a freed input of `autograd.grad`, which is about to rebuild it anyway."""
    if not tensor.requires_grad:
        return tensor
    with private.without_subclasses(), private.without_trap():  # a leaf's edge is found through a view
        return torch.autograd.graph.get_gradient_edge(tensor)


@private.on_trap
def _trapped(operator: Any, *args: Any, **kwargs: Any) -> Any:
    _rebuild_all((args, kwargs))
    return operator(*args, **kwargs)


def _before_step(*_: Any) -> None:
    """Rebuilds what is still freed while the weights are those of forward."""
    for vacancy in list(_vacancies.values()):
        with contextlib.suppress(Exception):  # not this optimizer's fault: a read of the tensor will raise
            vacancy.rebuild()


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)
