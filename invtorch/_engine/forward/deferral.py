"""Lets a row of steps ask the device about their results with one wait for all of them."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence
from operator import is_
from typing import Any

import torch
from torch import Tensor

from .. import private
from ..backward.rerun import recompute
from ..basics import accelerator
from ..basics.trees import map_leaves, spread
from ..checks import fingerprint
from ..scope import state
from ..steps.run import Bijection
from ..steps.step import Step
from .recorder import Recorder


class Asking(Bijection):
    """A step that needs to know a few numbers about its result before it can be inverted."""

    questions: Sequence[Tensor] = ()  # scalars that its function has left on the device

    def take_answers(self, answers: list[float]) -> bool:
        """Returns whether the function has to run once more, on the same inputs."""
        raise NotImplementedError


def read(scalars: Sequence[Tensor]) -> list[float]:
    """Reads the values of `scalars`, with one wait for the device."""
    if fingerprint.reads_are_free(scalars[0]):
        return [each.tolist() for each in scalars]  # type: ignore[misc]
    refuse_capture(scalars[0])
    return torch.stack([each.to(scalars[0].device) for each in scalars]).cpu().tolist()


def refuse_capture(tensor: Tensor, what: str = "`exact=True`", fix: str = "Set `exact=False`") -> None:
    """Raises if a read from `tensor` would fall inside the capture of a CUDA graph."""
    if not fingerprint.reads_are_free(tensor):
        accelerator.refuse_capture(what, fix)


class Deferral:
    """Stands in for a `Recorder`, and answers its `Asking` steps before any other code gets their results.

    Until then it holds the inputs of the first of them, in case some have to run again. A recorder that meets no
    such step has no stand-in, and pays nothing for it.
    """

    def __init__(self, recorder: Recorder) -> None:
        self.recorder, self.is_recording, self.may_drop = recorder, recorder.is_recording, recorder.may_drop
        self._row: list[Step] = []  # the steps that wait for answers, each fed by the one before
        self._inputs: Any = ()  # of the first
        self._outputs: Any = ()  # of the last
        self._asker: Step | None = None
        self._marked: dict[int, tuple[weakref.ref[Tensor], int]] = {}

    # For the steps

    def can_wait(self, tensor: Tensor) -> bool:
        """Whether a read of `tensor` can be put off. It cannot under a budget, where each step is a run of its own."""
        return not fingerprint.reads_are_free(tensor) and state.options.budget is None

    def ask_later(self) -> None:
        """Notes that the step whose function is running has left `questions`."""
        self._asker = state.call
        if not self._row:  # An alias keeps the caller's tensor from being freed before the answers come.
            self._inputs = [each.detach() for each in self._inputs]

    def mark(self, tensor: Tensor) -> None:
        self._marked[id(tensor)] = weakref.ref(tensor), private.version(tensor)

    def take_mark(self, tensor: Tensor) -> bool:
        """Whether an earlier step has marked `tensor`, and nothing has changed it since."""
        link, version = self._marked.pop(id(tensor), (None, None))
        return link is not None and link() is tensor and private.version(tensor) == version

    # A recorder's methods

    def step(self, bijection: Bijection, args: tuple[Any, ...], context: dict[str, Any]) -> Any:
        may_ask = isinstance(bijection, Asking) and self.can_wait(args[0])
        if self._row and not (may_ask and self._continues_row(args)):
            self._answer()
        if not may_ask:
            return self.recorder.step(bijection, args, context)
        self._inputs = self._inputs if self._row else args
        result = self.recorder.step(bijection, args, context)
        asker, self._asker = self._asker, None
        if asker is None or asker.is_released:  # it will not be inverted
            self._answer()
        else:
            self._row.append(asker)
            self._outputs = spread(result)
        return result

    def end_run(self) -> None:
        self._finish()
        self.recorder.end_run()

    def keep(self, *args: Any, **kwargs: Any) -> None:
        self._finish()
        self.recorder.keep(*args, **kwargs)

    def abandon(self) -> None:
        self._row, self._inputs, self._outputs = [], (), ()
        self.recorder.abandon()

    def _continues_row(self, args: tuple[Any, ...]) -> bool:
        is_fed = len(args) == len(self._outputs) and all(map(is_, args, self._outputs))
        return is_fed and state.options == self._row[-1].run.options

    def _finish(self) -> None:
        self._marked.clear()
        self._answer()

    def _answer(self) -> None:
        row, inputs = self._row, self._inputs
        self._row, self._inputs, self._outputs = [], (), ()
        askers = [step.bijection for step in row if step.bijection is not None and step.bijection.questions]
        if not askers:
            return
        answers = iter(read([each for asker in askers for each in asker.questions]))
        unsure = [each for each in askers if each.take_answers([*itertools.islice(answers, len(each.questions))])]
        if unsure:
            for step in row[: [step.bijection for step in row].index(unsure[-1]) + 1]:
                inputs = spread(map_leaves(Tensor.detach, recompute(step, inputs)))
