"""`reuse`: calls that the inverse repeats, and so recomputes for backward (rule 5)."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

from .compiling.compiler import call_compiled
from .scope import state

P = ParamSpec("P")
R = TypeVar("R")


def reuse(fn: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
    """Calls `fn`, and marks the call as one that `function` and `inverse` both make on the same values.

    Backward then evaluates it once instead of twice, with the random numbers that it drew in forward.
    Give the same `fn` in both directions: a module or a method, not a new lambda each time.

    >>> import torch, invtorch
    >>> f = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout())
    >>> a, b = invtorch.invertible_checkpoint(
    ...     lambda a, b: (b, a + reuse(f, b)),
    ...     lambda b, y: (y - reuse(f, b), b),
    ...     torch.randn(2, 4), torch.randn(2, 4),
    ... )
    >>> b.sum().backward()
    """
    if torch.compiler.is_dynamo_compiling():
        return fn(*args, **kwargs)
    if (call := state.call) is not None and call.on_reuse is not None:
        return call.on_reuse(fn, args, kwargs)
    return call_compiled(compiler, fn, args, kwargs) if (compiler := state.options.compiler) else fn(*args, **kwargs)
