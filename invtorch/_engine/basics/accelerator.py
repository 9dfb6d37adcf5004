"""What an accelerator has that the CPU does not: streams, graph capture and cuDNN."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InversionError, describe
from .settings import Switch

_NO_DEVICES: frozenset[torch.device] = frozenset()
WITH_QUEUES = {"cuda", "xpu"}  # the kinds of device that have several


@functools.cache
def _backend() -> tuple[str, Any] | None:
    """The kind of accelerator that PyTorch was built for and its module, if that can tell whether it is in use."""
    if (device := torch.accelerator.current_accelerator()) is None:
        return None
    module = torch.get_device_module(device)
    return (device.type, module) if hasattr(module, "is_initialized") else None


def devices_in_use() -> frozenset[torch.device]:
    """The current device, if the process has begun to use it. To ask does not start it."""
    if (backend := _backend()) is None:
        return _NO_DEVICES
    kind, module = backend
    is_in_use = module.is_initialized() and module.is_available()
    return frozenset([torch.device(kind, module.current_device())]) if is_in_use else _NO_DEVICES


def is_capturing() -> bool:
    """Whether operations are going into a CUDA graph. Then nothing can be read from the device."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def refuse_capture(what: str, fix: str) -> None:
    if is_capturing():
        raise InversionError(
            f"{what} has to read from the device, so it cannot be captured in a CUDA graph. {fix}, or run the step "
            "without capture."
        )


def random_offset(generators: Sequence[Switch]) -> int:
    """How far the graph that is being captured has advanced the generators of devices. Each graph counts from 0."""
    return sum(int.from_bytes(get()[-8:], "little") for get, _ in generators[1:])  # a state is a seed and an offset


def require_same_graph(layer: Any, generators: Sequence[Switch], offset: int) -> None:
    """Refuses a replay in another CUDA graph than its forward, which left the generators at `offset`.

    An offset stands for the same random numbers only within one graph.
    """
    if random_offset(generators) < offset:
        raise InversionError(
            f"{describe(layer)} drew random numbers in one CUDA graph, and backward cannot draw them again in another. "
            "Capture forward and backward in one `torch.cuda.graph`, and not with `make_graphed_callables`."
        )


def current_queue(tensor: Tensor) -> Any:
    """The queue that operations on `tensor` go to now, or None if its device has only one."""
    return torch.accelerator.current_stream(tensor.device) if tensor.device.type in WITH_QUEUES else None


def has_hidden_random_state(module: nn.RNNBase) -> bool:
    """Whether cuDNN draws the layer's dropout. It does so from a state of its own, which cannot be put back."""
    if not (module.training and module.dropout and module.num_layers > 1):
        return False
    return any(map(torch.backends.cudnn.is_acceptable, module.parameters()))
