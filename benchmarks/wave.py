"""A 2-D wave with a source and a few receivers: `scan` beside plain autograd and square-root checkpointing.

Usage: python -m benchmarks.wave
"""

import gc
import itertools
import math
import statistics
import time
import tracemalloc
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import conv2d
from torch.utils.checkpoint import checkpoint

import invtorch
from invtorch._meter import peak_bytes

from .report import print_header, print_row

State = tuple[Tensor, Tensor]
STENCIL = torch.tensor([[[[0.0, 1, 0], [1, -4, 1], [0, 1, 0]]]])
EVALUATIONS = itertools.count()


def laplacian(field: Tensor) -> Tensor:
    next(EVALUATIONS)
    return conv2d(field, STENCIL.to(field.device), padding=1)


class Wave:
    """Leapfrog steps from rest. With `damping`, a layer at the boundary absorbs that share of the field per step."""

    def __init__(self, size: int, steps: int, damping: float = 0) -> None:
        self.speed = torch.full((1, 1, size, size), 0.2, requires_grad=True)  # squared, in cells per step
        self.source = torch.zeros(1, 1, size, size)
        self.source[..., size // 2, size // 3] = 1
        depth = (1 - torch.minimum(torch.arange(size), torch.arange(size).flip(0)) / (size // 8)).clamp(min=0)
        self.keep = 1 - damping * torch.maximum(depth[:, None], depth) ** 2 if damping else None
        phase = (torch.arange(steps) - 30) / 8
        self.pulse = (1 - 2 * phase**2) * (-(phase**2)).exp()
        self.rest, self.row, self.spacing = torch.zeros(1, 1, size, size), size // 4, size // 8

    def step(self, state: State, x: Tensor) -> tuple[State, Tensor]:
        before, now = state
        after = 2 * now - before + self.speed * invtorch.reuse(laplacian, now) + x * self.source
        after = after if self.keep is None else after * self.keep
        return (now, after), after[0, 0, self.row, :: self.spacing]

    def back(self, state: State, x: Tensor) -> State:
        now, after = state
        after = after if self.keep is None else after / self.keep
        return 2 * now - after + self.speed * invtorch.reuse(laplacian, now) + x * self.source, now

    def loop(self, state: State, xs: Tensor) -> tuple[State, Tensor]:
        ys = []
        for x in xs:
            state, y = self.step(state, x)
            ys.append(y.clone())
        return state, torch.stack(ys)

    def traces(self, method: str) -> Tensor:
        state = self.rest, self.rest.clone()
        if method == "plain autograd":
            return self.loop(state, self.pulse)[1]
        if method == "square-root checkpointing":
            parts = []
            for xs in self.pulse.split(math.isqrt(len(self.pulse))):
                state, ys = checkpoint(self.loop, state, xs, use_reentrant=False)
                parts.append(ys)
            return torch.cat(parts)
        return invtorch.scan(self.step, self.back if method == "scan" else None, state, self.pulse)[1]

    def gradient(self, method: str) -> Tensor:
        return torch.autograd.grad(self.traces(method).square().sum(), self.speed)[0]


METHODS = "plain autograd", "square-root checkpointing", "scan", "scan, inverse=None"


def count_evaluations(run: Callable[[], Any]) -> int:
    before = next(EVALUATIONS)
    run()
    return next(EVALUATIONS) - before - 1


def python_bytes(wave: Wave) -> int:
    """Of the objects that are alive between forward and backward."""
    gc.collect()
    tracemalloc.start()
    traces = wave.traces("scan")
    gc.collect()
    size = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    del traces
    return size


def table(wave: Wave, rounds: int) -> None:
    times: dict[str, list[float]] = {method: [] for method in METHODS}
    for _ in range(rounds):
        for method in METHODS:
            start = time.thread_time()
            wave.gradient(method)
            times[method].append(time.thread_time() - start)
    expected, steps = wave.gradient(METHODS[0]), len(wave.pulse)
    print_header("", "peak MiB", "time", "evaluations per step", "gradient error")
    for method in METHODS:
        run = lambda: wave.gradient(method)  # noqa: B023, E731
        ratio = statistics.median(a / b for a, b in zip(times[method], times[METHODS[1]], strict=True))
        peak, error = peak_bytes(run, torch.device("cpu")) / 2**20, (run() - expected).norm() / expected.norm()
        print_row(method, f"{peak:.1f}", f"{ratio:.2f}", f"{count_evaluations(run) / steps:.2f}", f"{error:.0e}")


def main(size: int = 128, steps: int = 600, rounds: int = 31) -> None:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # the front of the wave is full of them, and they would decide the time
    for title, damping in (("Undamped", 0), ("Absorbing boundary", 0.2)):
        print(f"\n{title}, {size} x {size}, {steps} steps")
        table(Wave(size, steps, damping), rounds)
    growth = python_bytes(Wave(size, 2 * steps)) - python_bytes(Wave(size, steps))
    print(f"\nPython objects for each step of `scan`: {growth / steps:.0f} bytes")


if __name__ == "__main__":
    main()
