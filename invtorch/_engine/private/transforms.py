"""`torch.func`, vmap, forward-mode autograd and `torch.jit.trace`: how to tell them, and how to step outside."""

import contextlib
from collections.abc import Callable, Iterator

import torch

from .lookup import _C, find
from .switches import get_modes, set_modes

is_tracing: Callable[[], bool] = find("_C._is_tracing", lambda: False)
_is_transformed = find("_C._are_functorch_transforms_active", lambda: False)
_hooks_are_allowed = find("_C._autograd._saved_tensors_hooks_is_enabled", lambda: True)


def hooks_are_refused() -> bool:
    """`torch.func` bans them, and forward-mode autograd saves tensors that a replay would not."""
    return (
        _is_transformed() or getattr(torch.autograd.forward_ad, "_current_level", -1) >= 0 or not _hooks_are_allowed()
    )


_is_key_included = find("_C._dispatch_tls_is_dispatch_key_included", lambda key: False)


def is_batched() -> bool:
    """Whether this runs inside `torch.func`, or inside the older vmap of `is_grads_batched` and `vectorize`."""
    return _is_transformed() or _is_key_included("VmapMode")


@contextlib.contextmanager
def outside_transforms() -> Iterator[None]:
    """Suspends vmap, `torch.func`, its ban on saved-tensor hooks, `torch.jit.trace`, and modes such as export's."""
    modes = get_modes()
    if (trace := _C._get_tracing_state()) is not None:
        _C._set_tracing_state(None)
    ban = _C._autograd._saved_tensors_hooks_get_disabled_error_message()
    _C._autograd._saved_tensors_hooks_enable()
    try:
        if modes:
            set_modes(())
        vmaps = _C.DispatchKeySet(_C.DispatchKey.FuncTorchVmapMode) | _C.DispatchKeySet("VmapMode")
        with _C._DisableFuncTorch(), _C._ExcludeDispatchKeyGuard(vmaps):
            yield
    finally:
        if modes:
            set_modes(modes)
        if trace is not None:
            _C._set_tracing_state(trace)
        if ban is not None:
            _C._autograd._saved_tensors_hooks_disable(ban)
