"""Rebuilds freed tensors before an optimizer moves the weights that their inverses need (rule 3)."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .. import private
from ..backward.passes import later_steps
from ..steps.step import NUMBERS, Step
from .freed import Vacancy, vacancies

_ATTEMPTS = 3  # A failure may pass, as when memory has run out. But a tensor that is lost would slow every step.


def _identities(tensors: Iterable[Tensor]) -> set[int]:
    """The ids of the tensors and of their storages, by which an alias is known."""
    found = set()
    for tensor in tensors:
        found.add(id(tensor))
        try:
            found.add(id(tensor.untyped_storage() if type(tensor) in (Tensor, nn.Parameter) else tensor))
        except NotImplementedError:  # A sparse tensor has no storage, nor has one that `torch.func` left behind.
            continue
    return found


class _Readers:
    """The steps that read each weight, of all those that the `waiting` tensors may need.

    A backward pass may step an optimizer for each weight. They share one of these, since a search for each would make
    the time grow with the square of the depth.
    """

    def __init__(self, waiting: list[weakref.ref[Vacancy]]) -> None:
        self.backward_id, self.number = private.backward_id(), next(NUMBERS)
        self.steps: dict[int, list[weakref.ref[Step]]] = {}
        unvisited: list[Any] = list(map(_rebuilder, waiting))
        seen = {None}
        while unvisited:  # `later_steps` would give only those that are needed at this moment.
            if (step := unvisited.pop()) not in seen:
                seen.add(step)
                unvisited += step.later, *[stream.rebuilder for stream in step.sources]
                for identity in _identities(step.reads()):
                    self.steps.setdefault(identity, []).append(weakref.ref(step))

    def is_current(self) -> bool:
        """Whether it is the same backward pass, and no new step has taken a number since."""
        before, self.number = self.number, next(NUMBERS)
        return self.backward_id == private.backward_id() and self.number == before + 1

    def may_read(self, weights: set[int]) -> bool:
        steps = [link() for identity in weights for link in self.steps.get(identity, ())]
        return any(step is not None and not step.is_released for step in steps)


_readers: _Readers | None = None  # of the latest backward pass that has stepped an optimizer


@private.never_compiled
def _rebuild_before(optimizer: Any) -> None:
    """Rebuilds the freed tensors that depend on the optimizer's weights, while those are still as in forward."""
    global _readers
    waiting = [link for link in vacancies.copy() if _rebuilder(link) is not None]
    if not waiting:
        return
    weights = _identities(each for group in optimizer.param_groups for each in group["params"])
    if private.backward_id() >= 0:
        _readers = readers = _readers if _readers and _readers.is_current() else _Readers(waiting)
        if not readers.may_read(weights):
            return
    for link in waiting:
        _rebuild_if_it_reads(link, weights)


def _rebuilder(link: weakref.ref[Vacancy]) -> Step | None:
    """None if the tensor is gone, or has been rebuilt."""
    stream = None if (vacancy := link()) is None else vacancy.stream
    return None if stream is None else stream.rebuilder


def _rebuild_if_it_reads(link: weakref.ref[Vacancy], weights: set[int]) -> None:
    vacancy, first = link(), _rebuilder(link)  # The rebuilding of an earlier tensor may have refilled this one.
    if vacancy is None or first is None:
        return
    try:
        if any(weights & _identities(step.reads()) for step in (first, *later_steps(first))):
            vacancy.rebuild()
    except Exception:  # not this optimizer's fault: a read of the tensor will raise
        vacancy.failures += 1
        if vacancy.failures >= _ATTEMPTS:
            vacancies.discard(link)


def _before_step(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if torch.compiler.is_dynamo_compiling() and not vacancies:
        return None
    _rebuild_before(optimizer)

    def guarded(closure: Any) -> Any:
        """The optimizer moves the weights after each call of its closure, which may free more."""

        @functools.wraps(closure)
        def call(*args: Any, **kwargs: Any) -> Any:
            loss = closure(*args, **kwargs)
            _rebuild_before(optimizer)
            return loss

        return call

    if callable(kwargs.get("closure")):
        return args, {**kwargs, "closure": guarded(kwargs["closure"])}
    return ((args[0], guarded(args[1]), *args[2:]), kwargs) if len(args) > 1 and callable(args[1]) else None


register_optimizer_step_pre_hook(_before_step)
