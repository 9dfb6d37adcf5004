"""Measures several ways of taking the same training step."""

import random
import statistics
import sys
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from invtorch._meter import peak_bytes, seconds

from .capture import Captured
from .waits import host_waits

Step = Callable[[], None]


@dataclass
class Case:
    """The steps all train the parameters of `weights`. The first is plain autograd."""

    title: str
    weights: nn.Module
    steps: dict[str, Step | None]  # None: not installed
    compare_gradients: bool = True
    pace: float = 1  # multiplies the number of rounds, for steps that are long or short


@dataclass
class Result:
    peak: int
    error: float | None
    waits: int | None = None  # of the host for the device, in one step
    times: list[float] = field(default_factory=list)  # one per round

    def ratio(self, other: "Result") -> tuple[float, float, float]:
        """The quartiles of the ratios of times from the same round."""
        low, median, high = statistics.quantiles([a / b for a, b in zip(self.times, other.times, strict=True)])
        return low, median, high


def gradient(weights: nn.Module, step: Step) -> Tensor:
    weights.zero_grad()
    step()
    return torch.cat([each.grad.flatten().float() for each in weights.parameters() if each.grad is not None])


def relative_error(actual: Tensor, expected: Tensor) -> float:
    return float((actual - expected).norm() / expected.norm())


def show_progress(text: str) -> None:
    print(f"\r{text:<70}", end="", file=sys.stderr, flush=True)


def measure(case: Case, rounds: int, device: torch.device, count_waits: bool = False) -> dict[str, Result]:
    steps = {name: step for name, step in case.steps.items() if step is not None}
    expected = gradient(case.weights, steps["plain"]) if case.compare_gradients else None
    results = {}
    for name, step in steps.items():
        show_progress(f"{case.title}: memory of {name}")
        if expected is None:
            step()  # so that the parameters' gradients exist
            error = None
        else:
            error = relative_error(gradient(case.weights, step), expected)
        peak = step.peak if isinstance(step, Captured) else peak_bytes(step, device)
        results[name] = Result(peak, error, host_waits(step, device) if count_waits else None)
    order, rounds = random.Random(0), max(int(rounds * case.pace), 2)
    for done in range(rounds):
        show_progress(f"{case.title}: round {done + 1} of {rounds}")
        for name in order.sample(list(steps), len(steps)):
            results[name].times.append(seconds(steps[name], device))
    return results
