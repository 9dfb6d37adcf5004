"""Every private PyTorch name that the library uses. `tests/test_private.py` has a test for each."""

import contextlib
import sys
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from operator import attrgetter
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

_C: Any = torch._C
F = TypeVar("F", bound=Callable[..., Any])

# Containers


def map_leaves(fn: Callable[[Any], Any], tree: Any, kind: Any = Tensor) -> Any:
    """Copies nested containers, with `fn` applied to each leaf of type `kind`."""
    container = type(tree)
    if container is tuple or container is list:  # pytree takes several times as long over these
        return container([fn(item) if type(item) is kind else map_leaves(fn, item, kind) for item in tree])
    if container is dict:
        return {key: map_leaves(fn, item, kind) for key, item in tree.items()} if tree else {}
    if isinstance(tree, kind):
        return fn(tree)
    if isinstance(tree, tuple) and hasattr(tree, "_fields"):  # its constructor may inspect the leaves
        return tuple.__new__(container, map_leaves(fn, tuple(tree), kind))
    is_container = isinstance(tree, (tuple, list, dict)) and container is not torch.Size
    return tree_map_only(kind, fn, tree) if is_container else tree


def tensors_in(tree: Any) -> list[Tensor]:
    if type(tree) is Tensor:
        return [tree]
    found: list[Tensor] = []
    map_leaves(found.append, tree)
    return found


# Modules

MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training"}


class _Scripted(MutableMapping[str, Any]):
    """TorchScript's registries have only part of a dict's methods."""

    def __init__(self, registry: Any) -> None:
        self.registry = registry

    def __getitem__(self, key: str) -> Any:
        return dict(self.registry.items())[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self.registry[key] = value

    def __delitem__(self, key: str) -> None:
        raise NotImplementedError

    def __iter__(self) -> Iterator[str]:
        return iter(self.registry.keys())

    def __len__(self) -> int:
        return len(self.registry.keys())


def registries(module: nn.Module) -> tuple[Any, Any, Any]:
    found = module._parameters, module._buffers, module._modules
    return found if isinstance(found[0], dict) else (_Scripted(found[0]), _Scripted(found[1]), _Scripted(found[2]))


def forward_hooks(module: nn.Module) -> dict[str, dict[int, Any]]:
    """The attributes that say which hooks run in forward, if any do."""
    if not (module._forward_hooks or module._forward_pre_hooks):
        return {}
    return {key: value for key, value in vars(module).items() if key in MODULE_INTERNALS and "_forward_" in key}


def children(module: nn.Module) -> dict[str, Any]:
    """Unlike `Module.children`, it lists a child once for each of its names."""
    return module._modules


def has_hooks(module: nn.Module) -> bool:
    """Whether a hook sees the arguments or results of `module`."""
    own = module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks
    return any(own) or bool(nn.modules.module._global_forward_pre_hooks or nn.modules.module._global_forward_hooks)


def uncompiled(module: Any) -> Any:
    return module._orig_mod if "_orig_mod" in getattr(module, "_modules", ()) else module


# Autograd

backward_id: Callable[[], int] = _C._current_graph_task_id  # -1 outside backward
graph_is_retained: Callable[[], bool] = _C._autograd._get_current_graph_task_keep_graph
after_backward: Callable[[Callable[[], None]], None] = torch.autograd.Variable._execution_engine.queue_callback
push_saving_hooks = _C._autograd._push_saved_tensors_default_hooks  # `saved_tensors_hooks`, at half the cost
pop_saving_hooks = _C._autograd._pop_saved_tensors_default_hooks
set_grad_enabled: Callable[[bool], None] = _C._set_grad_enabled  # the public one is a class
without_subclasses = _C.DisableTorchFunctionSubclass
set_compiler: Callable[[Any], Any] = _C._dynamo.eval_frame.set_eval_frame  # returns the one before


# What `torch.backends.cuda.flash_sdp_enabled` and its like wrap, for every call reads them all. They pick the
# attention kernel on every device.
ATTENTION_SWITCHES = [
    (getattr(_C, f"_get_{kernel}_sdp_enabled"), getattr(_C, f"_set_sdp_use_{kernel}"))
    for kernel in ("flash", "mem_efficient", "cudnn", "math")
]


def is_exporting() -> bool:
    """Older Dynamos trace the public function as True. Their flag tells the truth."""
    return torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)


def never_compiled(function: F) -> F:
    """For hooks that autograd may call while Dynamo is on. `torch.compiler.disable` would import Dynamo."""
    frames = _C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def hooks_are_refused() -> bool:
    """`torch.func` bans them, and forward-mode autograd saves tensors that a replay would not."""
    is_transformed = _C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
    return is_transformed or not _C._autograd._saved_tensors_hooks_is_enabled()


@contextlib.contextmanager
def outside_transforms() -> Iterator[None]:
    """Suspends `torch.func`, and its ban on saved-tensor hooks."""
    ban = _C._autograd._saved_tensors_hooks_get_disabled_error_message()
    _C._autograd._saved_tensors_hooks_enable()
    try:
        with _C._DisableFuncTorch(), _C._ExcludeDispatchKeyGuard(_C.DispatchKeySet(_C.DispatchKey.FuncTorchVmapMode)):
            yield
    finally:
        if ban is not None:
            _C._autograd._saved_tensors_hooks_disable(ban)


def without_autocast(fn: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    if not (_C._is_any_autocast_enabled() or tensor.is_mps):
        return fn(tensor)
    with _C._DisableAutocast():
        return fn(tensor)


saved_version = attrgetter("_version")  # quicker, for a tensor that autograd has agreed to save


def version(tensor: Tensor) -> int:
    """How often `tensor` was changed in place. Inference tensors do not count."""
    try:
        return tensor._version
    except RuntimeError:
        return 0


def versions(tensors: Sequence[Tensor]) -> tuple[int, ...]:
    try:
        return tuple(map(saved_version, tensors))
    except RuntimeError:
        return tuple(map(version, tensors))


def is_cut_off(tensor: Tensor) -> bool:
    """Whether `tensor` is a view made under `no_grad`, which says it needs a gradient but has no edge for one."""
    return tensor.is_leaf and tensor._base is not None and tensor._base.requires_grad


def is_parameter(tensor: Tensor) -> bool:
    """Whether `tensor` is a parameter or a view of one."""
    return type(tensor) is nn.Parameter or type(tensor._base) is nn.Parameter


def allocations(profile: Any) -> list[int]:
    """The bytes of each allocation (and, negative, each release) that a profiler saw on the CPU, in order."""
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return [event.nbytes() for event in events if event.device_type() == torch.autograd.DeviceType.CPU]


# Ownership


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
    """The counts differ between versions of PyTorch and Python, so take them from known cases."""
    samples = [torch.empty(1, device="cpu", requires_grad=leaf) for leaf in (False, True)]
    samples.append(torch.empty(1, device="cpu").view(1))
    aliases = [sample.detach() for sample in samples]
    counts = [_holders(sample) for sample in samples]
    aliases += [sample.detach() for sample in samples]
    if any(_holders(sample) in counts for sample in samples):
        raise RuntimeError("The counts do not notice another holder.")
    return counts


# A trap in the dispatcher. `torch.tensor(x)`, `y.backward(x)`, `vmap` and TorchScript read a tensor without
# asking its Python class. They all pass the dispatcher, which routes by the tensor's keys. `Tensor.data`
# copies keys, and PyTorch ships no kernel for this one.

_TRAP = "TESTING_ONLY_GenericWrapper"


class _Decoy(Tensor):
    __torch_function__ = _C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> Any:
        return NotImplemented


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
    _SOLE_OWNERS = _calibrate()
    _TRAP_KEYS = _C.DispatchKeySet(_C._parse_dispatch_key(_TRAP))
    _library = torch.library.Library("_", "IMPL")
    set_data(torch.empty(1, device="cpu"), decoy(torch.empty(1, device="cpu")))
    CAN_FREE = True
except (AttributeError, RuntimeError, TypeError):  # a PyTorch without one of these: resize no storage
    CAN_FREE = False
