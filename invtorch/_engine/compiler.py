"""Under `torch.compile`, steps run in Python and their `reuse` calls are compiled one by one.

A replay has to save the same tensors as forward did, so it runs the same compiled code, although backward
is outside the `torch.compile` call.
"""

from collections.abc import Callable
from typing import Any

import torch

from . import private
from .layout import fills_storage, is_plain
from .scope import state


def must_leave_graph() -> bool:
    """Whether Dynamo is tracing a call that would be a step."""
    if not (torch.compiler.is_dynamo_compiling() and torch.is_grad_enabled()):
        return False
    return not state.options.is_disabled and state.call is None and not private.is_exporting()


def outside_graph(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    from .graph_break import invtorch_needs_fullgraph_false_or_compile_only_the_subnetworks as leave

    return leave(fn, args, kwargs)


def _subnetwork(fn: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Dynamo starts only at code outside PyTorch, which `nn.Sequential` is not."""
    torch.empty(0)  # If it ever found no operation here, as for `nn.Identity`, it would compile no subnetwork again.
    return fn(*args, **kwargs)


def call_compiled(compiler: Any, fn: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Makes a `reuse` call under `compiler`. If that is None, `fn` holds compiled code of its own.

    Dynamo picks a graph by the tensor that an argument is a view of, too, and a replay has no such tensor. So the
    code gets a copy of each slice, in forward and in the replay alike.
    """
    given = [each.clone() if torch.is_grad_enabled() and _is_slice(each) else each for each in args]
    copies = [(arg, copy, private.version(copy)) for arg, copy in zip(args, given, strict=True) if copy is not arg]
    if compiler:
        before = private.set_compiler(compiler)
        try:
            result = _subnetwork(fn, given, kwargs)
        finally:
            private.set_compiler(before)
    else:
        result = fn(*given, **kwargs)
    for arg, copy, version in copies:
        if private.version(copy) != version:  # The code has changed its argument in place.
            arg.copy_(copy)
    return result


def _is_slice(arg: Any) -> bool:
    return is_plain(arg) and (private.base(arg) is not None or not fills_storage(arg))
