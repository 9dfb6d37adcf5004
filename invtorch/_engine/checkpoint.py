"""The engine's entry points."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from . import private
from .compiler import must_leave_graph, outside_graph
from .frame import Options
from .recording import Recording
from .sandbox import sandbox
from .scope import is_recording, scope, state

R = TypeVar("R")


def invertible_checkpoint(
    function: Callable[..., R],
    inverse: Callable[..., Any],
    *args: Any,
    keep_input: bool = False,
    preserve_rng_state: bool = True,
    check: bool = True,
    **context: Any,
) -> R:
    """Returns `function(*args, **context)`, and frees its inputs and activations until backward needs them.

    With gradients off, or when no output needs one, this is a plain call.

    Args:
        function: What to run.
        inverse: Called as `inverse(*outputs, **context)`. It returns one value per positional argument, and
            need not be differentiable.
        args: The storage of each tensor is resized to 0, unless something else holds it. Backward, or any
            other use of the tensor, refills it from `inverse`.
        keep_input: Keep `args`, and recompute from them as ordinary checkpointing does.
        preserve_rng_state: Replay the random numbers that `function` drew.
        check: Compare each rebuilt input with a fingerprint of the original.
        context: Given to both directions, and never freed. Tensors in it receive gradients.

    >>> x = torch.randn(8, requires_grad=True)
    >>> y = invertible_checkpoint(torch.sinh, torch.asinh, x)
    >>> x.untyped_storage().nbytes()
    0
    >>> y.sum().backward()
    >>> torch.allclose(x.grad, torch.cosh(x))
    True
    """
    if not callable(function) or not (callable(inverse) or keep_input):
        raise TypeError(
            "invertible_checkpoint takes a function, its inverse and then the inputs, but its first two "
            f"arguments are a {type(function).__name__} and a {type(inverse).__name__}."
        )
    if must_leave_graph():
        flags = {"keep_input": keep_input, "preserve_rng_state": preserve_rng_state, "check": check}
        return outside_graph(invertible_checkpoint, function, inverse, *args, **flags, **context)
    if not is_recording():
        return function(*args, **context)
    with scope(keep=args if keep_input else (), check=check and state.check):
        return checkpoint(function, inverse, args, context, Options(rng=preserve_rng_state))


def checkpoint(
    function: Callable[..., R], inverse: Any, args: tuple[Any, ...], context: dict[str, Any], options: Options
) -> R:
    """`invertible_checkpoint` for layers."""
    if not is_recording(options.always) or (args and getattr(args[0], "is_meta", False)):
        return function(*args, **context)
    recording = Recording(function, inverse, options)
    result = recording.run(args, context)
    if not (recording.needs_grad or options.always):
        recording.report("no output needs a gradient")
    elif state.budget is None:
        recording.shed()
    else:
        state.budget.admit(recording)
    return result


def round_trip(
    function: Callable[..., Any], inverse: Any, args: tuple[Any, ...], context: dict[str, Any], options: Options
) -> tuple[Any, ...]:
    """What backward would rebuild for `args`. It changes no input, buffer or random stream."""
    roots = options.layer, function, inverse, args, context
    with sandbox(*roots), torch.inference_mode(False), torch.no_grad(), scope(invertible=True):
        for _ in range(2):  # a first call may initialise the layer
            recording = Recording(function, inverse, options)
            recording.run(*private.map_leaves(torch.clone, (args, context)))
            if recording.why_not_replayable() is None:
                break
        return recording.frame.invert(fill=False, pairs=None)
