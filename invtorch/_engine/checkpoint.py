"""The engine's entry points."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn

from .compiling.compiler import must_leave_graph, outside_graph
from .forward.recorder import Recorder
from .scope import is_recording, scope, state
from .steps.run import Bijection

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

    >>> import torch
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
    owner = getattr(function, "__self__", None)
    bijection = Bijection(function, inverse, owner if isinstance(owner, nn.Module) else function)
    bijection.replays_random = preserve_rng_state
    return checkpoint(Recorder(is_recording(layer=bijection.layer)), bijection, args, context, keep_input, check)


def checkpoint(
    recorder: Recorder,
    bijection: Bijection,
    args: tuple[Any, ...],
    context: dict[str, Any],
    keep_input: bool,
    check: bool,
) -> Any:
    """Records a run of one step, and returns the function's result."""
    if recorder.is_recording and state.options.check and not check:
        with scope(check=False):
            return checkpoint(recorder, bijection, args, context, keep_input, check)
    if keep_input:
        recorder.keep(args)
    result = recorder.step(bijection, args, context)
    recorder.end_run()
    return result
