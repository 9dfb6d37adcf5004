"""What the user's code can ask about its own replay."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch import nn

from .backward.passes import unpack
from .basics.trees import map_leaves
from .compiling.compiler import outside_graph
from .scope import disabled, is_inside_step, state
from .snapshots.snapshot import Snapshot
from .steps.calls import Call, RandomStates
from .steps.reuse_calls import identify

P = ParamSpec("P")
R = TypeVar("R")


def replaying() -> bool:
    """True while backward is running your code again, so that it can skip logging or appending to a cache.

    What you skip must save nothing for backward, so compute it from detached tensors, or under `no_grad`.

    >>> import invtorch
    >>> seen = []
    >>> def function(x):
    ...     seen.append(replaying())
    ...     return (2 * x).sinh()
    >>> y = invtorch.invertible_checkpoint(function, lambda y: y.asinh() / 2, torch.ones(1, requires_grad=True))
    >>> y.backward()
    >>> seen
    [False, True]
    """
    return state.call is not None and state.call.is_replay


class _Memory(NamedTuple):
    key: Any
    module: nn.Module | None  # whose code that is
    result: Any
    random: RandomStates  # the generators that the function drew from, as it left them


def remember(fn: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
    """Calls `fn` in forward and keeps the result. A replay gets that result, without the call.

    It is for small decisions that need no gradient and that a replay might make differently: an expert's indices,
    a hash, a draw from Python's `random`. Calls of one function or module get their results back in forward's order,
    within each `reuse` call. Outside an invertible layer it is a plain call.

    >>> import random, invtorch
    >>> gain = lambda: remember(random.uniform, 1, 2)
    >>> x = torch.ones(1, requires_grad=True)
    >>> y = invtorch.invertible_checkpoint(lambda x: x * gain(), lambda y: y / gain(), x)
    >>> y.backward()
    >>> torch.equal(x.grad, y)
    True
    """
    if state.call is not None and torch.compiler.is_dynamo_compiling():
        return outside_graph(remember, fn, *args, **kwargs)
    if not is_inside_step():
        return fn(*args, **kwargs)
    call, (key, module) = state.call, identify(fn)
    if replaying():
        found = [memory for memory in call.to_recall if memory.key == key]
        if not found:  # only the inverse makes this call
            return fn(*args, **kwargs)
        memory = next((each for each in found if each.module is module), found[0])
        call.to_recall = [each for each in call.to_recall if each is not memory]
        for (_, put), after in memory.random:
            put(after)
        return _copy_of(memory.result)
    # What `fn` saves stays out of the step's slots, because no replay will save it.
    own = Call(call.layer, [], snapshot=Snapshot(()), generators=call.generators)
    try:
        with disabled():
            result = own.record(fn, args, kwargs, functools.partial(unpack, own, own.layer), None)
    finally:
        own.keep_slots()
    random = [(generator, generator[0]()) for generator, _ in own.random_before]
    call.memories = [*call.memories, _Memory(key, module, _copy_of(result), random)]
    return result


def _copy_of(result: Any) -> Any:
    """Copies its tensors and NumPy arrays. The code may change them in place, and each replay needs the old values."""
    if (numpy := sys.modules.get("numpy")) is not None:
        result = map_leaves(lambda array: array.copy("K"), result, numpy.ndarray)
    return map_leaves(lambda tensor: tensor.detach().clone().requires_grad_(tensor.requires_grad), result)
