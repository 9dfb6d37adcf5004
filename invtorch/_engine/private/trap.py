"""A trap in the dispatcher, which guards a freed tensor.

`torch.tensor(x)`, `y.backward(x)`, `vmap` and TorchScript read a tensor without asking its Python class. They all pass
the dispatcher, which routes by the tensor's keys. `Tensor.data` copies keys, and PyTorch ships no kernel for this one.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .lookup import _C, find
from .ownership import CAN_COUNT_HOLDERS
from .tensors import without_subclasses
from .transforms import outside_transforms

_TRAP = "TESTING_ONLY_GenericWrapper"


class _Decoy(Tensor):
    __torch_function__ = find("_C._disabled_torch_function_impl", None)

    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> Any:
        return NotImplemented

    def __repr__(self) -> str:  # type: ignore[override]
        return "<decoy>"  # A debugger that printed its values would spring the trap.


def decoy(like: Tensor) -> Tensor:
    """A tensor laid out as `like`, with no data. Any operator given it goes to the `on_trap` handler."""
    result = Tensor._make_wrapper_subclass(
        _Decoy,
        like.shape,
        like.stride(),
        dtype=like.dtype,
        device=like.device,
        _extra_dispatch_keys=_TRAP_KEYS,
        storage_size=0,
    )
    _C._set_throw_on_mutable_data_ptr(result)  # for code that takes the raw pointer
    return result


def without_trap() -> Any:
    return _C._ExcludeDispatchKeyGuard(_TRAP_KEYS)


def set_data(tensor: Tensor, data: Tensor) -> None:
    """Gives `tensor` the storage and keys of `data`. Its version and its place in the graph stay."""
    with without_trap():
        tensor.data = data


def on_trap(handler: Callable[..., Any]) -> None:
    if CAN_FREE:
        _library.fallback(handler, _TRAP)


try:
    _TRAP_KEYS = _C.DispatchKeySet(_C._parse_dispatch_key(_TRAP))
    _library = torch.library.Library("_", "IMPL")
    set_data(torch.empty(1, device="cpu"), decoy(torch.empty(1, device="cpu")))
    with outside_transforms(), without_subclasses():
        _C._set_tracing_state, _C._autograd._saved_tensors_hooks_disable  # noqa: B018
    CAN_FREE = CAN_COUNT_HOLDERS and _Decoy.__torch_function__ is not None
except (AttributeError, RuntimeError, TypeError):  # a PyTorch without one of these: resize no storage
    CAN_FREE = False
