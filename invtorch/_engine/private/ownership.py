"""Whether anything else holds a tensor's storage, or knows its address."""

import sys
from typing import Any

import torch
from torch import Tensor

from .compilers import TREES, graph_trees, thread_has
from .lookup import _C, find

_allocator_owns = find("_C._has_Standard_Deleter", lambda storage: True)
_ARRAY_LIBRARIES = "cupy", "numba.cuda"

# PyTorch announces each capture of a CUDA graph from 2.14 on. Before that, most captures leave a default stream behind.
has_captured = False


def _note_capture(graph: Any) -> None:
    global has_captured
    has_captured = True


find("cuda.graphs.register_graph_capture_start_hook", lambda hook: None)(_note_capture)


def has_known_address(tensor: Tensor) -> bool:
    """Whether something that holds no reference to the tensor's storage may know where that is."""
    if hasattr(tensor, "_dynamo_static_input_type"):  # the mark of `torch.compile`, for its CUDA graphs
        return True
    if has_captured or getattr(torch.cuda.graph, "default_capture_stream", None) is not None:
        return True  # A capture marks nothing, so its graph may know any tensor.
    if not tensor.is_cuda:
        return False
    if not _allocator_owns(tensor.untyped_storage()._cdata):  # as when it was sent to another process
        return True
    if thread_has(TREES) and graph_trees():  # They mark no output. The first test spares a Python call.
        return True
    # CuPy and Numba can take the address of a leaf. Unlike NumPy, they leave no mark on its storage.
    return tensor.is_leaf and not sys.modules.keys().isdisjoint(_ARRAY_LIBRARIES)


def _holders(tensor: Tensor) -> tuple[Any, ...]:
    """Reference counts of `tensor`, of its storage and of the base that it views."""
    base, storage, is_leaf = tensor._base, tensor.untyped_storage(), tensor.requires_grad and tensor.is_leaf
    # A leaf's gradient accumulator counts as a holder, so make sure that there is one.
    _edge = torch.autograd.graph.get_gradient_edge(tensor) if is_leaf and base is None else None
    return (
        is_leaf,
        tensor._use_count(),  # type: ignore[attr-defined]
        _C._storage_Use_Count(storage._cdata),
        base is not None and (base._use_count(), sys.getrefcount(base)),  # type: ignore[attr-defined]
    )


def is_sole_owner(tensor: Tensor) -> bool:
    """Whether `tensor`, and one detached alias of it, are all that can reach its storage."""
    return _holders(tensor) in _SOLE_OWNERS


@torch.inference_mode(False)
def _calibrate() -> list[tuple[Any, ...]]:
    """Counts the holders of tensors that nothing else holds, since the counts vary with PyTorch and Python."""
    samples = [torch.empty(1, device="cpu", requires_grad=leaf) for leaf in (False, True)]
    samples.append(torch.empty(1, device="cpu").view(1))
    aliases = [sample.detach() for sample in samples]
    counts = [_holders(sample) for sample in samples]
    aliases += [sample.detach() for sample in samples]
    if any(_holders(sample) in counts for sample in samples):
        raise RuntimeError("The counts do not notice another holder.")
    return counts


try:
    _SOLE_OWNERS = _calibrate()
except (AttributeError, RuntimeError, TypeError):
    _SOLE_OWNERS = []
CAN_COUNT_HOLDERS = bool(_SOLE_OWNERS)
