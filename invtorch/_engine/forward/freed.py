"""Frees the storage of a tensor that the caller still holds, and keeps it safe to touch (rule 3)."""

from __future__ import annotations

import contextlib
import functools
import weakref
from typing import Any

import torch
from torch import Tensor

from .. import private
from ..backward.passes import current_pass, replay
from ..basics import accelerator, reasons
from ..basics.layout import Emptied
from ..basics.trees import map_leaves, tensors_in
from ..checks.verify import Judge
from ..errors import InversionError
from ..steps.stream import Stream

_PROPERTIES = "shape ndim dtype device layout is_cpu is_cuda requires_grad is_leaf grad grad_fn output_nr retains_grad"
_METHODS = (
    "size dim numel stride storage_offset element_size is_contiguous is_floating_point is_complex storage "
    "register_hook retain_grad __len__"
)
_NEEDS_NO_DATA = {getattr(Tensor, name).__get__ for name in _PROPERTIES.split()}
_NEEDS_NO_DATA |= {getattr(Tensor, name) for name in _METHODS.split()}

vacancies: set[weakref.ref[Vacancy]] = set()  # those that an optimizer has to look out for


def why_not_free(tensor: Tensor) -> str | None:
    """The reason to leave the storage of `tensor` alone, if any. The caller must hold one detached alias of it."""
    storage = tensor.untyped_storage()
    if not private.CAN_FREE:
        return reasons.CANNOT_FREE
    if hasattr(storage, "invtorch_rebuilt"):
        return reasons.REBUILT_BEFORE
    if hasattr(storage, "invtorch_pinned"):
        return storage.invtorch_pinned
    if private.has_known_address(tensor):
        return reasons.PINNED
    if not storage.resizable() or (tensor.is_cpu and storage.is_shared()):
        return reasons.SHARED
    if not private.is_sole_owner(tensor):
        return reasons.HELD
    return None


class Vacancy:
    """An emptied storage. The freed tensor holds this, and so the step that can refill it.

    Ctrl-C can strike between any two lines here, and a debugger can read the tensor there. So the guards go up before
    the storage is emptied, and come down only after it is full again.
    """

    judge: Judge | None = None  # the judge whose verdict the refill is waiting for
    failures = 0  # of optimizers to rebuild it

    def __init__(self, tensor: Tensor, data: Tensor, stream: Stream) -> None:
        """`data` is a detached alias of `tensor`."""
        self.stream: Stream | None = stream  # None once there is nothing more to wait for
        self.tensor, self.data = weakref.ref(tensor), data
        self.storage, self.nbytes = data.untyped_storage(), data.nbytes
        self.aliases = (data, base) if type(base := private.base(tensor)) is Tensor else (data,)
        self.gauge = stream.rebuilder.run.gauge
        stream.vacancy = weakref.ref(self, vacancies.discard)
        vacancies.add(stream.vacancy)
        self.queue = accelerator.current_queue(data)  # forward's
        try:
            decoy = private.decoy(tensor)
            decoy.untyped_storage().invtorch_vacancy = self  # type: ignore[attr-defined]
            if self.queue is not None:  # The memory may be another stream's, which would use it again at once.
                data.record_stream(self.queue)
            for alias in self.aliases:
                alias.__class__ = _Hollow
            with private.without_trap():
                tensor.data, tensor.__class__ = decoy, Freed  # in one line, since neither guard works by itself
            self.storage.resize_(0 if type(tensor) is Freed else self.nbytes)  # A read may have taken them down again.
        except (RuntimeError, TypeError):  # Apple's MPS cannot resize a storage, and some backends take no decoy.
            self.stream = stream.vacancy = None
            self._show_aliases()
            self.restore(tensor)

    def offer(self, values: Tensor, judge: Judge) -> None:
        """Refills the tensor once the checks so far have passed. To judge them now could mean waiting for a device."""
        judge.when_passed(self.gauge, functools.partial(_refill_if_wanted, weakref.ref(self), values))
        if self.stream is not None:
            self.judge, self.stream = judge, None

    def refill(self, values: Tensor) -> None:
        if self.stream is None and self.judge is None:  # It is full, but Ctrl-C made the judge ask again.
            return
        self.storage.resize_(self.nbytes)
        self.storage.invtorch_rebuilt = True  # type: ignore[attr-defined]
        self._show_aliases()
        self.data.data.copy_(values)  # through `.data`, which leaves the version alone
        if self.queue is not None and (queue := accelerator.current_queue(values)) != self.queue:
            self.queue.wait_stream(queue)  # The caller goes on in forward's stream.
            self.data.record_stream(self.queue)
        self.stream = self.judge = None
        if (tensor := self.tensor()) is not None:
            self.restore(tensor)

    def _show_aliases(self) -> None:
        for alias in self.aliases:
            alias.__class__ = Tensor

    def restore(self, tensor: Tensor) -> None:
        if type(tensor) is Freed:
            tensor.__class__ = Tensor  # type: ignore[assignment]
        private.set_data(tensor, self.data)

    @private.never_compiled
    def rebuild(self) -> None:
        try:
            if self.stream is not None:
                self._replay()
            if self.judge is not None:  # A backward pass on a device leaves its verdict for its end.
                self.judge.settle()
            if self.judge is not None and self.gauge in self.judge.failures:
                raise InversionError(self.judge.failures[self.gauge])
        except InversionError as error:
            raise InversionError(
                "This tensor was freed by an invertible layer, and cannot be rebuilt. To keep an input, set "
                f"`keep_input=True`, or evaluate under `torch.no_grad()`. The cause: {error}"
            ) from None
        if self.judge is not None:
            raise InversionError(
                "This tensor was freed by an invertible layer, and cannot be rebuilt because the forward pass "
                "overflowed to inf or NaN. To read it after such a step, set `keep_input=True` on the layer."
            )

    def _replay(self) -> None:
        with (current := current_pass()).lock, self.gauge.lock:
            if (stream := self.stream) is not None:  # Otherwise another thread has been quicker.
                if self.queue is not None:
                    accelerator.current_queue(self.data).wait_stream(self.queue)
                replay(stream.rebuilder, fill=False, current=current)
                stream.forget()  # the caller may now change the tensor, or drop it


class _Hollow(Tensor):
    """The class of the other tensors in an emptied storage, which a debugger or `gc.get_objects()` can reach.

    An operation that needs their data finds no elements.
    """

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def readable(tensor: Tensor) -> Tensor:
            return tensor if func in _NEEDS_NO_DATA or tensor.untyped_storage().nbytes() else tensor.new_empty(0)

        with private.without_subclasses():
            return func(*map_leaves(readable, args, cls), **map_leaves(readable, kwargs or {}, cls))


def _refill_if_wanted(link: weakref.ref[Vacancy], values: Tensor) -> None:
    """Refills a vacancy that still exists. A strong link would be a cycle, since a vacancy holds its judge."""
    if (vacancy := link()) is not None:
        vacancy.refill(values)


def _vacancy_of(tensor: Tensor) -> Vacancy | None:
    with private.without_subclasses(), contextlib.suppress(NotImplementedError):  # some have no storage
        return getattr(tensor.untyped_storage(), "invtorch_vacancy", None)
    return None


def bring_back(tree: Any) -> None:
    """Rebuilds the freed tensors in `tree`."""
    for tensor in tensors_in(tree):
        vacancy = _vacancy_of(tensor)
        if vacancy is not None:
            with private.outside_transforms():
                vacancy.rebuild()
                vacancy.restore(tensor)  # it may be a shallow copy of the freed tensor


class Freed(Emptied):
    """The class of a tensor while its storage is empty. Any use of its data rebuilds it first."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.untyped_storage:
            return _vacancy_of(args[0]).storage  # type: ignore[union-attr]
        if func is torch.autograd.grad and not kwargs.get("materialize_grads"):
            args = (args[0], map_leaves(_edge, args[1], Freed))
        elif func in _NEEDS_NO_DATA and not private.is_tracing():
            with private.without_subclasses():
                return func(*args, **kwargs)
        bring_back((args, kwargs))
        return func(*args, **kwargs)

    def as_subclass(self, cls: Any) -> Any:
        """PyTorch does not pass this one to `__torch_function__`."""
        bring_back(self)
        return Tensor.as_subclass(self, cls)


def _edge(tensor: Tensor) -> Any:
    """Stands in for a freed input of `autograd.grad`, which is about to rebuild it anyway."""
    if not tensor.requires_grad:
        return tensor
    with private.without_subclasses(), private.without_trap():  # a leaf's edge is found through a view
        return torch.autograd.graph.get_gradient_edge(tensor)


@private.on_trap
def _trapped(operator: Any, *args: Any, **kwargs: Any) -> Any:
    bring_back((args, kwargs))
    return operator(*args, **kwargs)
