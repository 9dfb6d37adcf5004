"""The global switches that a replay has to find as forward did: modes, precisions and choices of kernel."""

import contextlib
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

import torch

from .lookup import _C, find, need
from .modules import GLOBAL_FORWARD_HOOKS, GLOBAL_HOOKS, GLOBAL_PRE_HOOKS, PRE_HOOK_KEYS

is_any_autocast_enabled: Callable[[], bool] = find("_C._is_any_autocast_enabled", lambda: True)  # not MPS's
without_autocast = need("_C._DisableAutocast")
without_dispatch_modes = find("_C._DisableTorchDispatch", contextlib.nullcontext)


def _mode_stack(*names: str) -> list[Any]:
    """Finds a mode stack's functions for length, item, pop and push. If one is missing, the stack counts as empty."""
    found = [find(f"_C.{name}", None) for name in names]
    return found if all(found) else [lambda: 0, None, None, None]


_count_functions, _function_at, _pop_function, _push_function = _mode_stack(
    "_len_torch_function_stack", "_get_function_stack_at", "_pop_torch_function_stack", "_push_on_torch_function_stack"
)
_count_dispatches, _dispatch_at, _pop_dispatch, _push_dispatch = _mode_stack(
    "_len_torch_dispatch_stack", "_get_dispatch_stack_at", "_pop_torch_dispatch_stack", "_push_on_torch_dispatch_stack"
)


def get_modes() -> tuple[Any, ...]:
    """Torch-function modes (the default device is one), dispatch modes, global forward hooks and annotations."""
    functions, dispatches = _count_functions(), _count_dispatches()
    has_hooks = GLOBAL_HOOKS or (GLOBAL_PRE_HOOKS and max([-1, *PRE_HOOK_KEYS]) >= 0)
    if not (functions or dispatches or has_hooks or _ANNOTATIONS in _fx.current_meta):
        return ()
    return (
        list(map(_function_at, range(functions))),
        list(map(_dispatch_at, range(dispatches))),
        [{key: hook for key, hook in hooks.copy().items() if key >= 0} for hooks in GLOBAL_FORWARD_HOOKS],
        dict(_fx.current_meta.get(_ANNOTATIONS, {})),
    )


def set_modes(modes: tuple[Any, ...]) -> None:
    functions, dispatches, hooks, annotations = modes or ([], [], [{}] * len(GLOBAL_FORWARD_HOOKS), {})
    while _count_functions():
        _pop_function()
    while _count_dispatches():
        _pop_dispatch(None)
    for mode in functions:
        _push_function(mode)
    for mode in dispatches:
        _push_dispatch(mode)
    for registry, wanted in zip(GLOBAL_FORWARD_HOOKS, hooks, strict=True):
        for key in [key for key in registry.copy() if key >= 0]:
            del registry[key]
        registry.update(wanted)
    _fx.current_meta.pop(_ANNOTATIONS, None)
    if annotations:
        _fx.current_meta[_ANNOTATIONS] = dict(annotations)


# Where `torch.fx.traceback.annotate` and a region's memory budget leave their annotations. Dynamo guards on those.
_ANNOTATIONS = "custom"
_fx = torch.fx.traceback if find("fx.traceback.current_meta", None) is not None else SimpleNamespace(current_meta={})

_get_precision = find("_C._get_fp32_precision_getter", None)
_BACKENDS, _OPERATIONS = ("cuda",) * 3 + ("mkldnn",) * 3, ("matmul", "conv", "rnn") * 2


def _get_precisions() -> list[str]:
    """The precisions, such as "tf32", of float32 products, convolutions and recurrent layers."""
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
    found = [(find(f"_C._get_{get}", None), find(f"_C._set_{put}", None)) for get, put in names]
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
    (get_modes, set_modes),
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
