"""Measures invtorch beside plain autograd, checkpointing and the peers that are installed."""

import argparse
import itertools
import platform
import warnings
from pathlib import Path

import torch

from . import accuracy, report
from .measure import measure, show_progress
from .methods import METHODS
from .overhead import overhead, python_calls
from .workloads import WORKLOADS, deep

PARTS = [*WORKLOADS, "tiny", "depth", "accuracy"]


def run(part: str, options: argparse.Namespace) -> str:
    torch.manual_seed(0)
    if part == "accuracy":
        cases = itertools.product(("float32", "bf16 autocast", "bf16 weights"), (24, 96, 500))
        rows = [[kind, str(depth), *accuracy.errors(kind, depth, options.device)] for kind, depth in cases]
        title = "Relative error of the first subnetwork's gradient: MLP couplings, streams of 32"
        return report.table(title, ["precision", "blocks", *accuracy.METHODS], rows)
    elif part == "tiny":
        case = overhead()
        calls = {name: python_calls(step) for name, step in case.steps.items() if step is not None}
        return report.host_work(case, measure(case, options.rounds, options.device), calls)
    elif part == "depth":
        depths = {depth: measure(deep(depth), options.rounds, options.device) for depth in options.depths}
        report.plot_depth(depths, options.out / "memory-depth.png")
        return report.by_depth(list(METHODS), depths)
    else:
        case = WORKLOADS[part]()
        results = measure(case, options.rounds, options.device)
        if part == "transformer":
            report.plot_tradeoff(case.title, results, options.out / "time-memory.png")
        return report.comparison(case, results)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="parts to run (default: all)")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=21, help="timed steps per method (default: %(default)s)")
    parser.add_argument("--depths", type=int, nargs="+", default=[4, 16, 100, 1000])
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"), help="(default: %(default)s)")
    options = parser.parse_args()
    if options.rounds < 2:
        parser.error("--rounds must be 2 or more, to have a spread")
    options.out.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(options.threads)
    if options.device.type != "cpu":
        torch.set_default_device(options.device)
    warnings.filterwarnings("ignore", module="memcnn|revlib|revtorch")  # they use deprecated parts of PyTorch
    sections = [f"PyTorch {torch.__version__}, {options.device}, {platform.machine()}, {options.threads} thread(s)\n"]
    print(sections[0])
    for part in options.only:
        sections.append(run(part, options))
        show_progress("")
        print(f"\r{sections[-1]}", flush=True)
        (options.out / "results.md").write_text("\n".join(sections))
    print(f"The tables and plots are in {options.out}.")


if __name__ == "__main__":
    main()
