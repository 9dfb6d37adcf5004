"""What a module holds, which hooks see its calls, and whether FSDP shards it."""

import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable
from operator import itemgetter
from typing import Any

import torch
from torch import nn

from .lookup import find

REPLICATE = "_replicate_for_data_parallel"  # the method that makes a shallow copy of a module for another device
MODULE_INTERNALS = frozenset([*vars(nn.Module()), REPLICATE])
COMPILED_CALL = "_compiled_call_impl"  # the attribute that `Module.compile` sets
GLOBAL_PRE_HOOKS, GLOBAL_HOOKS, _GLOBAL_HOOKS_WITH_KWARGS, _GLOBAL_BACKWARD_PRE_HOOKS, _GLOBAL_BACKWARD_HOOKS = (
    find(f"nn.modules.module._global_{name}", OrderedDict())
    for name in (
        "forward_pre_hooks",
        "forward_hooks",
        "forward_hooks_with_kwargs",
        "backward_pre_hooks",
        "backward_hooks",
    )
)
GLOBAL_FORWARD_HOOKS = GLOBAL_PRE_HOOKS, GLOBAL_HOOKS, _GLOBAL_HOOKS_WITH_KWARGS
PRE_HOOK_KEYS = dict.keys(GLOBAL_PRE_HOOKS)  # Unlike an `OrderedDict`'s, no thread can interrupt their listing.
_MODULE_CALL = nn.Module.__call__
_IS_FREE_THREADED = not getattr(sys, "_is_gil_enabled", lambda: True)()


# The dicts in a module's `__dict__` that its forward pass reads
registries_in = itemgetter("_parameters", "_buffers", "_modules", "_forward_pre_hooks", "_forward_hooks")
hook_options_in = itemgetter(
    "_forward_hooks_with_kwargs", "_forward_hooks_always_called", "_forward_pre_hooks_with_kwargs"
)


def children(module: nn.Module) -> dict[str, Any]:
    """The submodules by name. Unlike `Module.children`, it lists a child once for each of its names."""
    return module._modules


def weight_dtype(module: nn.Module) -> torch.dtype | None:
    """The dtype of its first floating-point parameter. A `DataParallel` replica keeps its parameters elsewhere."""
    for part in module.modules():
        copies = getattr(part, "_former_parameters", None)
        for weight in copies.values() if copies else part.parameters(recurse=False):
            if weight.is_floating_point():
                return weight.dtype
    return None


def is_built(module: nn.Module) -> bool:
    """Whether `Module.__init__` has run."""
    return "_modules" in vars(module)


class KeepsBufferDtype(nn.Module):
    """A module with one buffer that moves with it but is never cast. `Module.type` casts even integers."""

    def _uncast_buffer(self) -> str:
        """The buffer's name. A module need not have that buffer."""
        raise NotImplementedError

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        before = self._buffers.get(name := self._uncast_buffer())
        super()._apply(*args, **kwargs)
        after = self._buffers.get(name)
        if before is not None and after is not None and after.dtype != before.dtype:
            setattr(self, name, before.to(after.device))
        return self


def is_bare_call(module: nn.Module) -> bool:
    """Whether calling `module` does nothing but run the `forward` of its class: no hook, patch or compiler sees it."""
    own = module.__dict__
    if own["_forward_pre_hooks"] or own["_forward_hooks"] or own["_backward_pre_hooks"] or own["_backward_hooks"]:
        return False
    if GLOBAL_HOOKS or _GLOBAL_BACKWARD_HOOKS or _GLOBAL_BACKWARD_PRE_HOOKS:
        return False
    if GLOBAL_PRE_HOOKS and max([-1, *PRE_HOOK_KEYS]) >= 0:
        return False
    return type(module).__call__ is _MODULE_CALL and "forward" not in own and own.get(COMPILED_CALL) is None


def runs_code_before_forward(module: nn.Module) -> bool:
    """Whether a call of `module` passes a `__call__` or a pre-hook of its own, or a `forward` set on the instance."""
    return type(module).__call__ is not _MODULE_CALL or bool(module._forward_pre_hooks) or "forward" in vars(module)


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
        if GLOBAL_PRE_HOOKS or _IS_FREE_THREADED:
            GLOBAL_PRE_HOOKS.__dict__["items"] = _copy_of_pre_hooks
        GLOBAL_PRE_HOOKS[key] = hook
    else:
        GLOBAL_PRE_HOOKS.pop(key, None)
        if not (GLOBAL_PRE_HOOKS or _IS_FREE_THREADED):
            GLOBAL_PRE_HOOKS.__dict__.pop("items", None)


def _copy_of_pre_hooks() -> Iterable[tuple[int, Any]]:
    return GLOBAL_PRE_HOOKS.copy().items()


def is_fsdp_class(kind: type) -> bool:
    return hasattr(kind, "_get_fsdp_state")


def is_inside_fsdp_unit(module: Any) -> bool:
    """Whether the `forward` of a sharded module is running. One that is sharded in a group cannot tell."""
    unit = module._get_fsdp_state()
    phase = getattr(getattr(unit, "_training_state", None), "name", None)
    return phase == "FORWARD" and len(getattr(unit, "_modules", ())) == 1
