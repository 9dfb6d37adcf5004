"""The memory that a training step takes from the operating system, on Linux.

Beside the tensors, that counts autograd's nodes and the freed blocks that the C library cannot use again.

Usage: python -m benchmarks.resident
"""

import itertools
import multiprocessing
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from .methods import METHODS, is_missing
from .wave import Wave
from .workloads import mlp, step_of


def resident_peak() -> int:
    """Of this process, in KiB. `getrusage` would start from the peak of the process that spawned it."""
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


def in_new_process(function: Callable[..., Any], *args: Any) -> Any:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, args)


def growth(warm_up: Callable[[], Any], step: Callable[[], Any]) -> float:
    """How far `step` raises the peak, in MiB. `warm_up` is a small step that loads the same code."""
    torch.set_num_threads(1)
    warm_up()
    before = resident_peak()
    step()
    return (resident_peak() - before) / 1024


def chain(method: str, blocks: int) -> float:
    """Additive couplings, on streams of 2 MiB."""
    model = METHODS[method]([(mlp(32), mlp(32)) for _ in range(blocks)], 1)
    return growth(*(step_of(model, torch.randn(batch, 64, requires_grad=True)) for batch in (2, 16_384)))


def wave(method: str, steps: int) -> float:
    short, long = Wave(128, 3), Wave(128, steps)
    return growth(lambda: short.gradient(method), lambda: long.gradient(method))


def long_loop(method: str, steps: int) -> tuple[float, float]:
    """The memory in KiB and the time in ms for each step, on a grid so small that autograd's nodes are all there is."""
    torch.set_num_threads(1)
    Wave(16, 100).gradient(method)
    long, before, start = Wave(16, steps), resident_peak(), time.thread_time()
    long.gradient(method)
    seconds = time.thread_time() - start
    return (resident_peak() - before) / steps, 1000 * seconds / steps


def table(title: str, measure: Callable[[str, int], float], methods: list[str], lengths: tuple[int, ...]) -> None:
    print(f"\n| {title} | {' | '.join(map(str, lengths))} |\n|{'---|' * (len(lengths) + 1)}")
    for method in methods:
        print(f"| {method} | {' | '.join(f'{in_new_process(measure, method, each):.0f}' for each in lengths)} |")


def main() -> None:
    print("Growth of the peak of resident memory, in MiB")
    table("blocks", chain, [name for name in METHODS if not is_missing(name)], (16, 128))
    table("steps", wave, ["plain autograd", "square-root checkpointing", "scan"], (250, 2000))
    print()
    for method, steps in itertools.product(("square-root checkpointing", "scan"), (2_000, 20_000)):
        memory, milliseconds = in_new_process(long_loop, method, steps)
        print(f"{method}, 16 x 16, {steps} steps: {memory:.1f} KiB and {milliseconds:.2f} ms each")


if __name__ == "__main__":
    main()
