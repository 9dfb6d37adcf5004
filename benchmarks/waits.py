"""Counts the times that the host waits for the device."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from invtorch._engine.checks import fingerprint

# Operations that give Python a value, size their result by the data, check for errors, or copy a list to the device
_WAITING = {
    *("_local_scalar_dense", "equal", "is_nonzero", "allclose"),
    *("nonzero", "masked_select", "_unique2", "unique_dim", "unique_consecutive", "bincount", "repeat_interleave"),
    *("_linalg_check_errors", "_linalg_svd", "linalg_pinv", "linalg_lstsq", "_linalg_eigh", "linalg_eig"),
    "lift_fresh",
}


class _Operations(TorchDispatchMode):
    def __init__(self, waits: list[str]) -> None:
        super().__init__()
        self.waits = waits

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operator.overloadpacket.__name__
        indices = args[1] if name in ("index", "index_put", "index_put_") else ()
        if name in _WAITING or any(each is not None and each.dtype is torch.bool for each in indices):
            self.waits.append(name)
        return operator(*args, **(kwargs or {}))


@contextlib.contextmanager
def imitated_device() -> Iterator[list[str]]:
    """Has the engine treat the CPU as an accelerator, and lists the operations that would wait for one."""
    waits: list[str] = []
    on_host: list[Tensor] = []
    tolist = Tensor.tolist

    def spy_on_cpu(tensor: Tensor) -> Tensor:
        waits.append("cpu")
        on_host.append(tensor.clone())
        return on_host[-1]

    def spy_on_tolist(tensor: Tensor) -> Any:
        if not any(each.untyped_storage() is tensor.untyped_storage() for each in on_host):
            waits.append("tolist")
        return tolist(tensor)

    with (
        mock.patch.object(fingerprint, "reads_are_free", lambda tensor: False),
        mock.patch.multiple(Tensor, cpu=spy_on_cpu, tolist=spy_on_tolist),
        _Operations(waits),
    ):
        yield waits


def host_waits(step: Callable[[], Any], device: torch.device) -> int | None:
    """In one step. CUDA reports them, the CPU imitates a device, and for any other the number is unknown."""
    if device.type == "cpu":
        with imitated_device() as waits:
            step()  # the first step on a device may look at more
            waits.clear()
            step()
        return len(waits)
    if device.type != "cuda":
        return None
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode(before)
    return sum("called a synchronizing" in str(each.message) for each in caught)
