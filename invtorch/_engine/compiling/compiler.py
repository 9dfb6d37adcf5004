"""Under `torch.compile`, steps run in Python and their `reuse` calls are compiled one by one.

A replay has to save the same tensors as forward did, so it runs the same compiled code, although backward
is outside the `torch.compile` call.
"""

from collections.abc import Callable
from typing import Any

import torch

from .. import private
from ..checks import verify
from ..scope import state, warn_once
from .proxies import Proxies


def must_leave_graph() -> bool:
    """Whether Dynamo is tracing a call that would be a step."""
    if not (torch.compiler.is_dynamo_compiling() and torch.is_grad_enabled()):
        return False
    return not state.options.is_disabled and state.call is None and not private.is_exporting()


def outside_graph(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    from .graph_break import invtorch_needs_fullgraph_false_or_compile_only_the_subnetworks as leave

    return leave(fn, args, kwargs)


def warn_of_compiled_autograd() -> None:
    fix = "Set `compiled_autograd = False` in Dynamo's config, or run forward under `invtorch.disabled()`."
    warn_once(f"Compiled autograd holds on to what invertible layers recompute, so they save no memory. {fix}")
    if torch.is_grad_enabled():  # as it is in backward under `create_graph=True`
        verify.warn(
            "Compiled autograd cuts recomputed tensors out of the graph that `create_graph=True` makes, so second "
            f"derivatives through invertible layers raise or are wrong. {fix}"
        )


def _subnetwork(fn: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Gives Dynamo a frame to start at. It starts only at code outside PyTorch, which `nn.Sequential` is not."""
    torch.empty(0)  # If it ever found no operation here, as for `nn.Identity`, it would compile no subnetwork again.
    return fn(*args, **kwargs)


def call_compiled(compiler: Any, fn: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Makes a `reuse` call under `compiler`. If that is None, `fn` holds compiled code of its own."""
    proxies = Proxies()
    if state.call is not None and torch.is_grad_enabled():
        args, kwargs = proxies.for_arguments(args, kwargs)
    if compiler:
        before = private.set_compiler(compiler)
        try:
            result = _subnetwork(fn, args, kwargs)
        finally:
            private.set_compiler(before)
    else:
        result = fn(*args, **kwargs)
    proxies.pass_on_changes()
    return result
