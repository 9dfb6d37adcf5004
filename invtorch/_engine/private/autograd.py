"""The state of autograd: the backward pass that is under way, grad mode and the saved-tensor hooks."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from .lookup import find, need

backward_id: Callable[[], int] = need("_C._current_graph_task_id")  # -1 outside backward
graph_is_retained: Callable[[], bool] = find("_C._autograd._get_current_graph_task_keep_graph", lambda: True)
after_backward: Callable[[Callable[[], None]], None] = need("autograd.Variable._execution_engine.queue_callback")
push_saving_hooks = need("_C._autograd._push_saved_tensors_default_hooks")  # `saved_tensors_hooks`, at half the cost
pop_saving_hooks = need("_C._autograd._pop_saved_tensors_default_hooks")
_top_saving_hooks = find("_C._autograd._top_saved_tensors_default_hooks", lambda _: None)
set_grad_enabled: Callable[[bool], Any] = find("_C._set_grad_enabled", torch.set_grad_enabled)  # which is a class
without_autograd = find("_C._AutoDispatchBelowADInplaceOrView", torch.no_grad)  # which would still track views
_has_forward_mode = find("_C._is_fwd_grad_enabled", lambda: True)
_next_node_number = find("_C._autograd._get_sequence_nr", None)
_is_excluded = find("_C._dispatch_tls_is_dispatch_key_excluded", None)
_AUTOGRAD_KEY = find("_C.DispatchKey.AutogradFunctionality", None)


def is_newest_result(tensor: torch.Tensor) -> bool:
    """In a saved-tensor hook, whether `tensor` is a result of the operation that saves it, and not an input."""
    node: Any = tensor.grad_fn
    return node is not None and _next_node_number is not None and node._sequence_nr() + 1 == _next_node_number()


def is_inside_function() -> bool:
    """Whether the `forward` of an `autograd.Function` is running. Unlike `no_grad`, it switches off both modes."""
    return not (_has_forward_mode() or torch.is_grad_enabled() or torch.is_inference_mode_enabled())


def is_below_autograd() -> bool:
    """Whether operations pass autograd by, whatever the grad mode, as they do inside `__torch_dispatch__`."""
    return _is_excluded is not None and _AUTOGRAD_KEY is not None and _is_excluded(_AUTOGRAD_KEY)


def saver() -> Any:
    """The object that the innermost saved-tensor hook is bound to, or the hook itself. None if there is no hook."""
    if (hooks := _top_saving_hooks(True)) is None:
        return None
    pack = hooks[0]
    return pack.args[0] if type(pack) is functools.partial and pack.args else getattr(pack, "__self__", pack)


def savers_above(outer: Any) -> list[Any]:
    """Lists the `saver` of each hook that has been pushed since `saver` returned `outer`.

    PyTorch shows only the innermost hook, so this pops them one by one and then pushes them back.
    """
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


def decorate_recomputation(pack: Any, decorator: Callable[[Any], Any], purpose: str) -> None:
    """If `pack` is the hook of a `torch.utils.checkpoint`, wraps what that calls in backward, once for each purpose."""
    if getattr(pack, "__module__", None) == "torch.utils.checkpoint" and inspect.isfunction(pack):
        frame = inspect.getclosurevars(pack).nonlocals.get("frame")
        if hasattr(frame, "recompute_fn") and purpose not in vars(pack):
            frame.recompute_fn, vars(pack)[purpose] = decorator(frame.recompute_fn), True  # type: ignore[union-attr]
