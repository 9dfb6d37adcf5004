"""The host's work for each subnetwork, on layers too small to matter. On a GPU, this decides the step time."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import invtorch

from .measure import Case, Step
from .methods import METHODS, PEERS, is_missing, with_invtorch
from .workloads import mlp, step_of

SUBNETWORKS = 32


class Half(invtorch.InvertibleModule):
    """Half of a coupling, as a user writes it."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def function(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        return b, a + invtorch.reuse(self.net, b)

    def inverse(self, b: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        return y - invtorch.reuse(self.net, b), b


def overhead(with_peers: bool = True) -> Case:
    nets = [mlp(16) for _ in range(SUBNETWORKS)]
    pairs, halves = list(zip(nets[::2], nets[1::2], strict=True)), [Half(net) for net in nets]
    chain = invtorch.InvertibleSequential(*halves)

    def one_by_one(call: Callable[..., Any]) -> Any:
        def model(x: Tensor) -> Tensor:
            streams = x.chunk(2, 1)
            for half in halves:
                streams = call(half, *streams)
            return torch.cat(streams, 1)

        return model

    models = {
        name: None if is_missing(name) or (name in PEERS and not with_peers) else make(pairs, 1)
        for name, make in METHODS.items()
    }
    models["invtorch, exact"] = with_invtorch(pairs, 1, exact=True)
    models["own layers in a chain"] = lambda x: torch.cat(chain(*x.chunk(2, 1)), 1)
    models["own layers, alone"] = one_by_one(lambda half, a, b: half(a, b))
    models["bare functions"] = one_by_one(
        lambda half, a, b: invtorch.invertible_checkpoint(half.function, half.inverse, a, b)
    )
    x = torch.randn(16, 32, requires_grad=True)
    steps = {name: None if model is None else step_of(model, x) for name, model in models.items()}
    title = f"Tiny layers: {SUBNETWORKS // 2} blocks, streams of 16, batch 16"
    return Case(title, nn.ModuleList(nets), steps, compare_gradients=False, pace=10)


def python_calls(step: Step) -> float:
    """For each subnetwork, in a step after the first. Unlike a time, it is the same in every run.

    It takes the lesser of two steps, since one layer in 251 makes eight more calls, for the engine's `brake`.
    """
    step()
    return min(_calls_in(step), _calls_in(step)) / SUBNETWORKS


def _calls_in(step: Step) -> int:
    events: list[str] = []
    with torch.autograd.set_multithreading_enabled(False):  # A profiler sees only its own thread.
        sys.setprofile(lambda frame, event, argument: events.append(event))
        try:
            step()
        finally:
            sys.setprofile(None)
    return events.count("call")
