"""Under `torch.compile`, steps run in Python and their `reuse` calls are compiled one by one.

A replay has to save the same tensors as forward did, so it runs the same compiled code, although backward
is outside the `torch.compile` call.
"""

from collections.abc import Callable
from typing import Any

import torch

from . import private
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
    return fn(*args, **kwargs)  # Dynamo starts only at code outside PyTorch, which `nn.Sequential` is not


def invoke(compiler: Any, fn: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    if not compiler:
        return fn(*args, **kwargs)
    before = private.set_compiler(compiler)
    try:
        return _subnetwork(fn, args, kwargs)
    finally:
        private.set_compiler(before)
