"""A tensor's version and base, containers of tensors, and the memory that they took."""

import contextlib
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from .lookup import find

# For containers other than the plain ones. Without it, they count as leaves.
map_any_tree = find("utils._pytree.tree_map_only", lambda kind, fn, tree: tree)
without_subclasses = find("_C.DisableTorchFunctionSubclass", None)
is_profiling: Callable[[], bool] = find("autograd._profiler_enabled", lambda: False)

saved_version = attrgetter("_version")  # quicker, for a tensor that autograd has agreed to save


def version(tensor: Tensor) -> int:
    """How often `tensor` was changed in place. Inference tensors do not count."""
    try:
        return tensor._version
    except RuntimeError:
        return 0


def versions(tensors: Sequence[Tensor]) -> list[int]:
    try:
        return list(map(saved_version, tensors))
    except RuntimeError:
        return list(map(version, tensors))


signature = attrgetter("shape", "dtype", "_version")  # tells whether a replay has saved what forward did
condition = attrgetter("_version", "requires_grad", "dtype", "device")  # what a replay needs of a weight
base = attrgetter("_base")  # of a view, and otherwise None


def root(tensor: Any) -> Any:
    """The tensor that `tensor` is a view of, or else itself."""
    return tensor if tensor is None or tensor._base is None else tensor._base


def is_cut_off(tensor: Tensor) -> bool:
    """Whether `tensor` is a view made under `no_grad`, which says it needs a gradient but has no edge for one."""
    if not (tensor.is_leaf and tensor._base is not None and tensor._base.requires_grad):
        return False
    # `requires_grad_` may have given it an edge since.
    with torch.enable_grad(), (without_subclasses or contextlib.nullcontext)():
        can_view = tensor.layout is torch.strided and not tensor.is_nested
        node = (tensor.view_as(tensor) if can_view else tensor.clone()).grad_fn
    return node is None or node.next_functions[0][0] is None


def is_parameter(tensor: Tensor) -> bool:
    """Whether `tensor` is a parameter or a view of one."""
    return type(tensor) is nn.Parameter or type(tensor._base) is nn.Parameter


def inner_tensors(tensor: Any) -> list[Tensor]:
    """The tensors that a subclass wraps, as a DTensor does its shard. Any other tensor has none."""
    with contextlib.suppress(AttributeError, NotImplementedError):  # A base class may only declare the method.
        parts = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
        return [each for each in parts if isinstance(each, Tensor)]
    return []


def with_ragged_size(jagged: Any, shape: Sequence[Any]) -> Tensor:
    """The same jagged tensor, whose ragged size has the name that it has in `shape`, if it has one there.

    That name, such as `j1`, belongs to the very object that holds the offsets. A replay has another such object, and
    backward refuses to combine two names.
    """
    with contextlib.suppress(AttributeError, IndexError):
        names, meta = jagged.__tensor_flatten__()
        parts = {name: getattr(jagged, name).detach() for name in names}
        if isinstance(size := shape[jagged._ragged_idx], torch.SymInt):
            sizes = find("nested._internal.nested_tensor._tensor_symint_registry", {})  # loaded on first use
            sizes[parts.get("_lengths", parts["_offsets"])] = size
            return jagged.__tensor_unflatten__(parts, meta, None, None)
    return jagged


def allocations(profile: Any) -> list[int]:
    """The bytes of each allocation (and, negative, each release) that a profiler saw on the CPU, in order."""
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return [event.nbytes() for event in events if event.device_type() == torch.autograd.DeviceType.CPU]
