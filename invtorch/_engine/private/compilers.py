"""Dynamo, its CUDA graphs, export and TorchScript."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch

from .lookup import _C, find

F = TypeVar("F", bound=Callable[..., Any])

set_compiler: Callable[[Any], Any] = find("_C._dynamo.eval_frame.set_eval_frame", lambda _: None)  # returns the last

# Whether TorchScript may optimise code on this thread. Given a new setting, it returns the one before.
may_optimise_scripts: Callable[..., bool] = find("_C._get_graph_executor_optimize", lambda *_: False)


def is_compiled_class(kind: type) -> bool:
    return kind.__module__ == "torch._dynamo.eval_frame" or is_compiled_function(getattr(kind, "forward", None))


def is_compiled_function(function: Any) -> bool:
    return hasattr(function, "_torchdynamo_orig_callable")


def undo_script_optimisation(scripted: Any) -> None:
    """Makes a TorchScript module or function forget its optimised code, if it has any."""
    with contextlib.suppress(RuntimeError, AttributeError):  # it has no such code, or no `forward`
        scripted.get_debug_state()
        getattr(scripted, "forward", scripted)._debug_flush_compilation_cache()


def uncompiled(module: Any) -> Any:
    return module._orig_mod if "_orig_mod" in getattr(module, "_modules", ()) else module


def is_exporting() -> bool:
    """Whether `torch.export` is tracing. Older Dynamos always say yes to the public function, so ask the flag too."""
    return torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)


def in_compiled_autograd() -> bool:
    """Whether it is capturing a backward pass, or running what it has captured."""
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return getattr(module, "compiled_autograd_enabled", False) or getattr(module, "in_compiled_autograd_region", False)


def never_compiled(function: F) -> F:
    """Keeps Dynamo out of a hook that autograd calls. `torch.compiler.disable` would do so too, but imports Dynamo."""
    with contextlib.suppress(AttributeError):
        frames = _C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


# The CUDA graphs of `torch.compile(mode="reduce-overhead")`, which PyTorch calls trees

TREES, _IS_PENDING = "tree_manager_containers", "running_forwards_with_pending_backwards"
thread_has, _thread_value = find("_C._is_key_in_tls", lambda key: False), find("_C._get_obj_in_tls", lambda key: {})


def graph_trees() -> Sequence[Any]:
    """The manager of these graphs on each device, for this thread or for the one whose backward it serves."""
    if not thread_has(TREES):
        return ()
    managers = [getattr(each, "tree_manager", None) for each in _thread_value(TREES).values()]
    names = _IS_PENDING, "update_generation", "user_invoked_mark_step"
    return [each for each in managers if all(hasattr(each, name) for name in names)]


@contextlib.contextmanager
def same_iteration(trees: Any) -> Iterator[None]:
    """Makes the compiled calls in a block count as part of the current training step.

    Once backward has begun, `trees` would take such a call for the start of the next step, and overwrite gradients.
    """
    was_pending = getattr(trees, _IS_PENDING)
    try:
        setattr(trees, _IS_PENDING, True)
        yield
    finally:
        setattr(trees, _IS_PENDING, was_pending)
        if not trees.user_invoked_mark_step():  # Otherwise it counts the user's marks, and not calls.
            trees.update_generation()  # so that the calls in the block do not count later either
