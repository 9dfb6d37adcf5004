"""Every private PyTorch name that the library uses. Each has a test, most of them in `tests/test_private.py`.

A name that a later PyTorch lacks disables only what needs it. Without one that every replay needs, layers run as
plain autograd, and say so.
"""

import contextlib
import functools
import inspect
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter, itemgetter
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

_C: Any = torch._C
F = TypeVar("F", bound=Callable[..., Any])

MISSING: list[str] = []  # of the names that every replay needs


def _find(path: str, otherwise: Any) -> Any:
    try:
        return attrgetter(path)(torch)
    except AttributeError:
        return otherwise


def _need(path: str, placeholder: Any = None) -> Any:
    if (found := _find(path, placeholder)) is placeholder:
        MISSING.append(f"`torch.{path}`")
    return found


# For containers other than the plain ones. Without it, they count as leaves.
map_any_tree = _find("utils._pytree.tree_map_only", lambda kind, fn, tree: tree)

# Modules

MODULE_INTERNALS = frozenset(vars(nn.Module()))
COMPILED_CALL = "_compiled_call_impl"  # the attribute that `Module.compile` sets
_GLOBAL_PRE_HOOKS, _GLOBAL_HOOKS, _GLOBAL_HOOKS_WITH_KWARGS, _GLOBAL_BACKWARD_PRE_HOOKS, _GLOBAL_BACKWARD_HOOKS = (
    _find(f"nn.modules.module._global_{name}", OrderedDict())
    for name in (
        "forward_pre_hooks",
        "forward_hooks",
        "forward_hooks_with_kwargs",
        "backward_pre_hooks",
        "backward_hooks",
    )
)
_PRE_HOOK_KEYS = dict.keys(_GLOBAL_PRE_HOOKS)  # Unlike an `OrderedDict`'s, no thread can interrupt their listing.
_MODULE_CALL = nn.Module.__call__
_IS_FREE_THREADED = not getattr(sys, "_is_gil_enabled", lambda: True)()


# The dicts in a module's `__dict__` that its forward pass reads
registries_in = itemgetter("_parameters", "_buffers", "_modules", "_forward_pre_hooks", "_forward_hooks")
hook_options_in = itemgetter(
    "_forward_hooks_with_kwargs", "_forward_hooks_always_called", "_forward_pre_hooks_with_kwargs"
)


def children(module: nn.Module) -> dict[str, Any]:
    """Unlike `Module.children`, it lists a child once for each of its names."""
    return module._modules


def weight_dtype(module: nn.Module) -> torch.dtype | None:
    """That of its first floating-point parameter. A `DataParallel` replica lists none, and keeps copies elsewhere."""
    for part in module.modules():
        copies = getattr(part, "_former_parameters", None)
        for weight in copies.values() if copies else part.parameters(recurse=False):
            if weight.is_floating_point():
                return weight.dtype
    return None


def is_built(module: nn.Module) -> bool:
    """Whether `Module.__init__` has run."""
    return "_modules" in vars(module)


def is_bare_call(module: nn.Module) -> bool:
    """Whether calling `module` does nothing but run the `forward` of its class: no hook, patch or compiler sees it."""
    own = module.__dict__
    if own["_forward_pre_hooks"] or own["_forward_hooks"] or own["_backward_pre_hooks"] or own["_backward_hooks"]:
        return False
    if _GLOBAL_HOOKS or _GLOBAL_BACKWARD_HOOKS or _GLOBAL_BACKWARD_PRE_HOOKS:
        return False
    if _GLOBAL_PRE_HOOKS and max([-1, *_PRE_HOOK_KEYS]) >= 0:
        return False
    return type(module).__call__ is _MODULE_CALL and "forward" not in own and own.get(COMPILED_CALL) is None


def runs_code_before_forward(module: nn.Module) -> bool:
    """Whether a call of `module` passes a pre-hook of its own, or a `forward` that is set on the instance."""
    return "forward" in vars(module) or bool(module._forward_pre_hooks)


def has_any_hook(namespaces: Iterable[dict[str, Any]], parameters: Iterable[Any]) -> bool:
    """Whether one of `parameters`, or a module whose `__dict__` is among `namespaces`, has a hook of any kind."""
    names = [name for name in MODULE_INTERNALS if name.endswith("_hooks")]
    if any(each._backward_hooks or each._post_accumulate_grad_hooks for each in parameters):
        return True
    return any(namespace.get(name) for namespace in namespaces for name in names)


def watch_module_calls(hook: Callable[..., None], is_on: bool) -> None:
    """Adds or removes a global forward pre-hook for this thread. Its key is negative, unlike that of a user's hook.

    A module call iterates over the hooks' `items`, and raises if another thread changes them meanwhile. The garbage
    collector can let that thread in between two hooks. So while there are several, or no GIL, `items` gives a copy.
    """
    key = -threading.get_ident()
    if is_on:
        if _GLOBAL_PRE_HOOKS or _IS_FREE_THREADED:
            _GLOBAL_PRE_HOOKS.__dict__["items"] = _copy_of_pre_hooks
        _GLOBAL_PRE_HOOKS[key] = hook
    else:
        _GLOBAL_PRE_HOOKS.pop(key, None)
        if not (_GLOBAL_PRE_HOOKS or _IS_FREE_THREADED):
            _GLOBAL_PRE_HOOKS.__dict__.pop("items", None)


def _copy_of_pre_hooks() -> Iterable[tuple[int, Any]]:
    return _GLOBAL_PRE_HOOKS.copy().items()


def is_fsdp_class(kind: type) -> bool:
    return hasattr(kind, "_get_fsdp_state")


def is_inside_fsdp_unit(module: Any) -> bool:
    """Whether the `forward` of a sharded module is running. One that is sharded in a group cannot tell."""
    unit = module._get_fsdp_state()
    phase = getattr(getattr(unit, "_training_state", None), "name", None)
    return phase == "FORWARD" and len(getattr(unit, "_modules", ())) == 1


def is_compiled_class(kind: type) -> bool:
    return kind.__module__ == "torch._dynamo.eval_frame" or is_compiled_function(getattr(kind, "forward", None))


def is_compiled_function(function: Any) -> bool:
    return hasattr(function, "_torchdynamo_orig_callable")


def undo_script_optimisation(scripted: Any) -> None:
    """Makes a TorchScript module or function forget its optimised code, if it has any."""
    with contextlib.suppress(RuntimeError, AttributeError):  # it has no such code, or no `forward`
        scripted.get_debug_state()
        getattr(scripted, "forward", scripted)._debug_flush_compilation_cache()


def uncompiled(module: Any) -> Any:
    return module._orig_mod if "_orig_mod" in getattr(module, "_modules", ()) else module


# Autograd

backward_id: Callable[[], int] = _need("_C._current_graph_task_id")  # -1 outside backward
graph_is_retained: Callable[[], bool] = _find("_C._autograd._get_current_graph_task_keep_graph", lambda: True)
after_backward: Callable[[Callable[[], None]], None] = _need("autograd.Variable._execution_engine.queue_callback")
push_saving_hooks = _need("_C._autograd._push_saved_tensors_default_hooks")  # `saved_tensors_hooks`, at half the cost
pop_saving_hooks = _need("_C._autograd._pop_saved_tensors_default_hooks")
_top_saving_hooks = _find("_C._autograd._top_saved_tensors_default_hooks", lambda _: None)
set_grad_enabled: Callable[[bool], Any] = _find("_C._set_grad_enabled", torch.set_grad_enabled)  # which is a class
set_compiler: Callable[[Any], Any] = _find("_C._dynamo.eval_frame.set_eval_frame", lambda _: None)  # returns the last

# Whether TorchScript may optimise code on this thread. Given a new setting, it returns the one before.
may_optimise_scripts: Callable[..., bool] = _find("_C._get_graph_executor_optimize", lambda *_: False)
is_tracing: Callable[[], bool] = _find("_C._is_tracing", lambda: False)


def saver() -> Any:
    """The object that the innermost saved-tensor hook is bound to, or the hook itself. None if there is no hook."""
    if (hooks := _top_saving_hooks(True)) is None:
        return None
    pack = hooks[0]
    return pack.args[0] if type(pack) is functools.partial and pack.args else getattr(pack, "__self__", pack)


def savers_above(outer: Any) -> list[Any]:
    """Of the hooks that have been pushed since `saver` returned `outer`. Only the innermost can be looked at."""
    savers, popped = [], []
    try:
        while (top := saver()) is not outer and top is not None:
            savers.append(top)
            popped.append(_top_saving_hooks(True))
            pop_saving_hooks()
    finally:
        for hooks in reversed(popped):
            push_saving_hooks(*hooks)
    return savers


_has_forward_mode = _find("_C._is_fwd_grad_enabled", lambda: True)


def is_inside_function() -> bool:
    """Whether the `forward` of an `autograd.Function` is running. Unlike `no_grad`, it switches off both modes."""
    return not (_has_forward_mode() or torch.is_grad_enabled() or torch.is_inference_mode_enabled())


def decorate_recomputation(pack: Any, decorator: Callable[[Any], Any], purpose: str) -> None:
    """If `pack` is the hook of a `torch.utils.checkpoint`, wraps what that calls in backward, once for each purpose."""
    if getattr(pack, "__module__", None) == "torch.utils.checkpoint" and inspect.isfunction(pack):
        frame = inspect.getclosurevars(pack).nonlocals.get("frame")
        if hasattr(frame, "recompute_fn") and purpose not in vars(pack):
            frame.recompute_fn, vars(pack)[purpose] = decorator(frame.recompute_fn), True  # type: ignore[union-attr]


def _mode_stack(*names: str) -> list[Any]:
    """Functions for its length, an item, a pop and a push. If one is missing, a replay leaves the stack as it is."""
    found = [_find(f"_C.{name}", None) for name in names]
    return found if all(found) else [lambda: 0, None, None, None]


_count_functions, _function_at, _pop_function, _push_function = _mode_stack(
    "_len_torch_function_stack", "_get_function_stack_at", "_pop_torch_function_stack", "_push_on_torch_function_stack"
)
_count_dispatches, _dispatch_at, _pop_dispatch, _push_dispatch = _mode_stack(
    "_len_torch_dispatch_stack", "_get_dispatch_stack_at", "_pop_torch_dispatch_stack", "_push_on_torch_dispatch_stack"
)


def _get_modes() -> tuple[Any, ...]:
    """Torch-function modes (the default device is one), dispatch modes, global forward hooks and annotations."""
    functions, dispatches = _count_functions(), _count_dispatches()
    has_hooks = _GLOBAL_HOOKS or (_GLOBAL_PRE_HOOKS and max([-1, *_PRE_HOOK_KEYS]) >= 0)
    if not (functions or dispatches or has_hooks or _ANNOTATIONS in _fx.current_meta):
        return ()
    return (
        list(map(_function_at, range(functions))),
        list(map(_dispatch_at, range(dispatches))),
        [{key: hook for key, hook in hooks.copy().items() if key >= 0} for hooks in _GLOBAL_FORWARD_HOOKS],
        dict(_fx.current_meta.get(_ANNOTATIONS, {})),
    )


def _set_modes(modes: tuple[Any, ...]) -> None:
    functions, dispatches, hooks, annotations = modes or ([], [], [{}] * len(_GLOBAL_FORWARD_HOOKS), {})
    while _count_functions():
        _pop_function()
    while _count_dispatches():
        _pop_dispatch(None)
    for mode in functions:
        _push_function(mode)
    for mode in dispatches:
        _push_dispatch(mode)
    for registry, wanted in zip(_GLOBAL_FORWARD_HOOKS, hooks, strict=True):
        for key in [key for key in registry.copy() if key >= 0]:
            del registry[key]
        registry.update(wanted)
    _fx.current_meta.pop(_ANNOTATIONS, None)
    if annotations:
        _fx.current_meta[_ANNOTATIONS] = dict(annotations)


_GLOBAL_FORWARD_HOOKS = _GLOBAL_PRE_HOOKS, _GLOBAL_HOOKS, _GLOBAL_HOOKS_WITH_KWARGS

# Where `torch.fx.traceback.annotate` and a region's memory budget leave their annotations. Dynamo guards on those.
_ANNOTATIONS = "custom"
_fx = torch.fx.traceback if _find("fx.traceback.current_meta", None) is not None else SimpleNamespace(current_meta={})

_get_precision = _find("_C._get_fp32_precision_getter", None)
_BACKENDS, _OPERATIONS = ("cuda",) * 3 + ("mkldnn",) * 3, ("matmul", "conv", "rnn") * 2


def _get_precisions() -> list[str]:
    """Of float32 products, convolutions and recurrent layers, such as "tf32"."""
    return list(map(_get_precision, _BACKENDS, _OPERATIONS))


def _set_precisions(wanted: list[str]) -> None:
    """PyTorch has two interfaces for these, and raises where they disagree. So the older one is set as well."""
    before = _get_precisions()
    if (before[0], before[3]) != (wanted[0], wanted[3]):
        level = "highest" if wanted[0] != "tf32" else "medium" if wanted[3] == "bf16" else "high"
        torch.set_float32_matmul_precision(level)
    if before[1:3] != wanted[1:3]:
        torch.backends.cudnn.allow_tf32 = wanted[1] == "tf32"
    for backend, operation, was, then in zip(_BACKENDS, _OPERATIONS, before, wanted, strict=True):
        if not was == then == _get_precision(backend, operation):
            # "none" inherits. Where that gives the right value, a later `torch.backends.fp32_precision` still counts.
            _C._set_fp32_precision_setter(backend, operation, "none")
            if _get_precision(backend, operation) != then:
                _C._set_fp32_precision_setter(backend, operation, then)


def _switches(names: Iterable[tuple[str, str]]) -> list[Any]:
    found = [(_find(f"_C._get_{get}", None), _find(f"_C._set_{put}", None)) for get, put in names]
    return [pair for pair in found if all(pair)]


_FLAGS = "mkldnn_enabled", "cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic"
_OLDER_PRECISIONS = "float32_matmul_precision", "cudnn_allow_tf32"
_has_precisions = _get_precision and hasattr(_C, "_set_fp32_precision_setter")

# Getters and setters. The first four are what `torch.backends.cuda.flash_sdp_enabled` and its like wrap, and they
# pick the attention kernel on every device. Their order of priority is left out: CUDA may reorder it at its first
# attention call, so an order that was read before that call would give the replay another kernel than forward had.
SWITCHES = [
    *_switches(
        (f"{kernel}_sdp_enabled", f"sdp_use_{kernel}") for kernel in ("flash", "mem_efficient", "cudnn", "math")
    ),
    *_switches((name, name) for name in _FLAGS),
    *(
        [(_get_precisions, _set_precisions)]
        if _has_precisions
        else _switches((name, name) for name in _OLDER_PRECISIONS)
    ),
    (_get_modes, _set_modes),
]


def rounds_products(devices: Iterable[torch.device]) -> bool:
    """Whether float32 products or convolutions may run in TF32, or in less, on the CPU or on one of `devices`."""
    has_cuda = any(device.type == "cuda" for device in devices)
    try:
        return torch.get_float32_matmul_precision() != "highest" or (has_cuda and torch.backends.cudnn.allow_tf32)
    except RuntimeError:  # these refuse to answer once `fp32_precision` has been set
        if not _has_precisions:
            return True
        found = zip(_BACKENDS, _get_precisions(), strict=True)
        return any(each not in ("ieee", "none") for backend, each in found if has_cuda or backend != "cuda")


def is_exporting() -> bool:
    """Older Dynamos trace the public function as True. Their flag tells the truth."""
    return torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)


def in_compiled_autograd() -> bool:
    """Whether it is capturing a backward pass, or running what it has captured."""
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return getattr(module, "compiled_autograd_enabled", False) or getattr(module, "in_compiled_autograd_region", False)


def never_compiled(function: F) -> F:
    """For hooks that autograd may call while Dynamo is on. `torch.compiler.disable` would import Dynamo."""
    with contextlib.suppress(AttributeError):
        frames = _C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


_is_transformed = _find("_C._are_functorch_transforms_active", lambda: False)
_hooks_are_allowed = _find("_C._autograd._saved_tensors_hooks_is_enabled", lambda: True)


def hooks_are_refused() -> bool:
    """`torch.func` bans them, and forward-mode autograd saves tensors that a replay would not."""
    return (
        _is_transformed() or getattr(torch.autograd.forward_ad, "_current_level", -1) >= 0 or not _hooks_are_allowed()
    )


_is_key_included = _find("_C._dispatch_tls_is_dispatch_key_included", lambda key: False)


def is_batched() -> bool:
    """Whether this runs inside `torch.func`, or inside the older vmap of `is_grads_batched` and `vectorize`."""
    return _is_transformed() or _is_key_included("VmapMode")


@contextlib.contextmanager
def outside_transforms() -> Iterator[None]:
    """Suspends vmap, `torch.func`, its ban on saved-tensor hooks, `torch.jit.trace`, and modes such as export's."""
    modes = _get_modes()
    if (trace := _C._get_tracing_state()) is not None:
        _C._set_tracing_state(None)
    ban = _C._autograd._saved_tensors_hooks_get_disabled_error_message()
    _C._autograd._saved_tensors_hooks_enable()
    try:
        if modes:
            _set_modes(())
        vmaps = _C.DispatchKeySet(_C.DispatchKey.FuncTorchVmapMode) | _C.DispatchKeySet("VmapMode")
        with _C._DisableFuncTorch(), _C._ExcludeDispatchKeyGuard(vmaps):
            yield
    finally:
        if modes:
            _set_modes(modes)
        if trace is not None:
            _C._set_tracing_state(trace)
        if ban is not None:
            _C._autograd._saved_tensors_hooks_disable(ban)


is_any_autocast_enabled: Callable[[], bool] = _find("_C._is_any_autocast_enabled", lambda: True)  # not MPS's
without_autocast = _need("_C._DisableAutocast")
without_autograd = _find("_C._AutoDispatchBelowADInplaceOrView", torch.no_grad)  # which would still track views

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


def with_ragged_size(jagged: Any, shape: Sequence[Any]) -> Tensor:
    """The same jagged tensor, whose ragged size has the name that it has in `shape`, if it has one there.

    That name, such as `j1`, belongs to the very object that holds the offsets. A replay has another such object, and
    backward refuses to combine two names.
    """
    with contextlib.suppress(AttributeError, IndexError):
        names, meta = jagged.__tensor_flatten__()
        parts = {name: getattr(jagged, name).detach() for name in names}
        if isinstance(size := shape[jagged._ragged_idx], torch.SymInt):
            sizes = _find("nested._internal.nested_tensor._tensor_symint_registry", {})  # loaded on first use
            sizes[parts.get("_lengths", parts["_offsets"])] = size
            return jagged.__tensor_unflatten__(parts, meta, None, None)
    return jagged


def allocations(profile: Any) -> list[int]:
    """The bytes of each allocation (and, negative, each release) that a profiler saw on the CPU, in order."""
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return [event.nbytes() for event in events if event.device_type() == torch.autograd.DeviceType.CPU]


# The CUDA graphs of `torch.compile(mode="reduce-overhead")`, which PyTorch calls trees

_TREES, _IS_PENDING = "tree_manager_containers", "running_forwards_with_pending_backwards"
_thread_has, _thread_value = _find("_C._is_key_in_tls", lambda key: False), _find("_C._get_obj_in_tls", lambda key: {})


def graph_trees() -> Sequence[Any]:
    """What runs them on each device, for this thread or for the one whose backward it serves."""
    if not _thread_has(_TREES):
        return ()
    managers = [getattr(each, "tree_manager", None) for each in _thread_value(_TREES).values()]
    names = _IS_PENDING, "update_generation", "user_invoked_mark_step"
    return [each for each in managers if all(hasattr(each, name) for name in names)]


@contextlib.contextmanager
def same_iteration(trees: Any) -> Iterator[None]:
    """Once backward has begun, `trees` would take a compiled call for the next iteration, and overwrite gradients."""
    was_pending = getattr(trees, _IS_PENDING)
    try:
        setattr(trees, _IS_PENDING, True)
        yield
    finally:
        setattr(trees, _IS_PENDING, was_pending)
        if not trees.user_invoked_mark_step():  # Otherwise it counts the user's marks, and not calls.
            trees.update_generation()  # so that the calls in the block do not count later either


# Ownership

without_subclasses = _find("_C.DisableTorchFunctionSubclass", None)
_allocator_owns = _find("_C._has_Standard_Deleter", lambda storage: True)
_ARRAY_LIBRARIES = "cupy", "numba.cuda"

# PyTorch announces each capture of a CUDA graph from 2.14 on. Before that, most captures leave a default stream behind.
has_captured = False


def _note_capture(graph: Any) -> None:
    global has_captured
    has_captured = True


_find("cuda.graphs.register_graph_capture_start_hook", lambda hook: None)(_note_capture)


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
    if _thread_has(_TREES) and graph_trees():  # They mark no output. The first test spares a Python call.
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
    __torch_function__ = _find("_C._disabled_torch_function_impl", None)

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
    with outside_transforms(), without_subclasses():
        _C._set_tracing_state, _C._autograd._saved_tensors_hooks_disable  # noqa: B018
    CAN_FREE = _Decoy.__torch_function__ is not None
except (AttributeError, RuntimeError, TypeError):  # a PyTorch without one of these: resize no storage
    CAN_FREE = False
