"""Measures invtorch beside plain autograd, checkpointing and the peers that are installed."""

import argparse
import itertools
import platform
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from . import accuracy, report
from .full_size import FULL_SIZE
from .measure import Case, measure, show_progress
from .methods import METHODS
from .overhead import overhead, python_calls
from .workloads import WORKLOADS, deep

ANYWHERE = ["tiny", "depth", "accuracy"]


def build(make: Callable[[], Case], device: torch.device) -> Case:
    """The device is the default only meanwhile, since a default device slows down every call."""
    with device:
        return make()


def run(part: str, options: argparse.Namespace) -> str:
    torch.manual_seed(0)
    if part == "accuracy":
        kinds = itertools.product(("float32", "bf16 autocast", "bf16 weights"), (24, 96, 500))
        rows = [[kind, str(depth), *accuracy.errors(kind, depth, options.device)] for kind, depth in kinds]
        title = "Relative error of the first subnetwork's gradient: MLP couplings, streams of 32"
        return report.table(title, ["precision", "blocks", *accuracy.METHODS], rows)
    elif part == "tiny":
        case = build(overhead, options.device)
        calls = {name: python_calls(step) for name, step in case.steps.items() if step is not None}
        return report.host_work(case, measure(case, options.rounds, options.device), calls)
    elif part == "depth":
        cases = ((depth, build(partial(deep, depth), options.device)) for depth in options.depths)
        depths = {depth: measure(case, options.rounds, options.device) for depth, case in cases}
        report.plot_depth(depths, options.out / "memory-depth.png")
        return report.by_depth(list(METHODS), depths)
    else:
        case = build({**WORKLOADS, **FULL_SIZE}[part], options.device)
        results = measure(case, options.rounds, options.device, options.waits or options.device.type == "cuda")
        if part == "transformer":
            report.plot_tradeoff(case.title, results, options.out / "time-memory.png")
        return report.comparison(case, results)


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*WORKLOADS, *FULL_SIZE, *ANYWHERE], help="parts to run")
    parser.add_argument("--device", type=torch.device, default="cpu", help="on CUDA, it runs the full-size models")
    parser.add_argument("--waits", action="store_true", help="on the CPU, count what would make a GPU's host wait")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=21, help="timed steps per method (default: %(default)s)")
    parser.add_argument("--depths", type=int, nargs="+", default=[4, 16, 100, 1000])
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"), help="(default: %(default)s)")
    options = parser.parse_args(arguments)
    if options.rounds < 2:
        parser.error("--rounds must be 2 or more, to have a spread")
    try:
        torch.ones(1, device=options.device).item()
    except (AssertionError, RuntimeError) as error:
        parser.error(f"cannot use --device {options.device}: {str(error).splitlines()[0]}")
    options.only = options.only or default_parts(options.device)
    return options


def default_parts(device: torch.device) -> list[str]:
    """On CUDA the tiny layers go first, since lone layers free no input once a graph has been captured."""
    return [*ANYWHERE, *FULL_SIZE] if device.type == "cuda" else [*WORKLOADS, *ANYWHERE]


def main(arguments: list[str] | None = None) -> None:
    options = parse(arguments)
    options.out.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(options.threads)
    warnings.filterwarnings("ignore", module="memcnn|revlib|revtorch")  # they use deprecated parts of PyTorch
    device = torch.cuda.get_device_name(options.device) if options.device.type == "cuda" else options.device
    sections = [f"PyTorch {torch.__version__}, {device}, {platform.machine()}, {options.threads} thread(s)\n"]
    print(sections[0])
    for part in options.only:
        try:
            sections.append(run(part, options))
        except torch.OutOfMemoryError:
            sections.append(f"### {part}\n\nSkipped: a method ran out of memory on this device.\n")
        except ModuleNotFoundError as error:
            sections.append(f"### {part}\n\nSkipped: {error.name} is not installed.\n")
        show_progress("")
        print(f"\r{sections[-1]}", flush=True)
        (options.out / "results.md").write_text("\n".join(sections))
    print(f"The tables and plots are in {options.out}.")


if __name__ == "__main__":
    main()
