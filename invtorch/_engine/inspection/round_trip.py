"""Runs a function and then its inverse, as a training step would."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backward.inversion import invert
from ..basics.layout import Layout
from ..forward.recording import Recording
from ..scope import state
from ..steps.run import Bijection, Run
from .sandbox import copy_tensors, sandbox


class RoundTrip(NamedTuple):
    rebuilt: Sequence[Any]
    draws_outside_reuse: bool = False  # random numbers, which the inverse may then draw in another order


def round_trip(bijection: Bijection, args: tuple[Any, ...], context: dict[str, Any]) -> RoundTrip:
    """What backward would rebuild for `args`. It changes no input, buffer or random stream."""
    roots = bijection.layer, bijection.function, bijection.inverse, args, context
    with sandbox(*roots), torch.inference_mode(False), torch.no_grad():
        for _ in range(2):  # a first call may initialise the layer
            inputs, keywords = copy_tensors(torch.clone, (args, context))
            layouts = [Layout(each) if isinstance(each, Tensor) else None for each in inputs]
            recording = Recording(bijection, Run(state.options, inputs, None), inputs, keywords, layouts)
            if recording.step.not_replayable_because is None:
                break
        recording.note_reuse_arguments()
        rebuilt = invert(recording.step, recording.outputs, fill=False, pairs=None)
        return RoundTrip(rebuilt, recording.step.draws_outside_reuse())
