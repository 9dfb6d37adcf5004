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
from .report import table
from .wave import Wave
from .workloads import mlp, step_of


def resident_peak() -> int:
    """Of this process, in KiB. `getrusage` would start from the peak of the process that spawned it."""
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


def in_new_process(function: Callable[..., Any], *args: Any) -> Any:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, args)


def growth(warm_up: Callable[[], Any], step: Callable[[], Any]) -> tuple[float, float]:
    """How far `step` raises the peak in MiB, and its seconds. `warm_up` is a small step that loads the same code."""
    torch.set_num_threads(1)
    warm_up()
    before, start = resident_peak(), time.thread_time()
    step()
    seconds = time.thread_time() - start
    return (resident_peak() - before) / 1024, seconds


def chain(method: str, blocks: int) -> tuple[float, float]:
    """Additive couplings, on streams of 2 MiB."""
    model = METHODS[method]([(mlp(32), mlp(32)) for _ in range(blocks)], 1)
    return growth(*(step_of(model, torch.randn(batch, 64, requires_grad=True)) for batch in (2, 16_384)))


def wave(method: str, steps: int, size: int = 128, warm_up_steps: int = 3) -> tuple[float, float]:
    short, long = Wave(size, warm_up_steps), Wave(size, steps)
    return growth(lambda: short.gradient(method), lambda: long.gradient(method))


def print_table(title: str, measure: Callable[..., Any], methods: list[str], lengths: tuple[int, ...]) -> None:
    rows = ([name, *(f"{in_new_process(measure, name, each)[0]:.0f}" for each in lengths)] for name in methods)
    print(table(f"Growth of the peak of resident memory, in MiB, by {title}", [title, *map(str, lengths)], rows))


def main() -> None:
    print_table("blocks", chain, [name for name in METHODS if not is_missing(name)], (16, 128))
    print_table("steps", wave, ["plain autograd", "square-root checkpointing", "scan"], (250, 2000))
    # On so small a grid, autograd's nodes are all there is.
    for method, steps in itertools.product(("square-root checkpointing", "scan"), (2_000, 20_000)):
        mib, seconds = in_new_process(wave, method, steps, 16, 100)
        print(
            f"{method}, 16 x 16, {steps} steps: {1024 * mib / steps:.1f} KiB and {1000 * seconds / steps:.2f} ms each"
        )


if __name__ == "__main__":
    main()
