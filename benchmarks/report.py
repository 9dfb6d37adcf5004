"""Tables and plots."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from .measure import Case, Result

MIB = 2**20
Results = dict[str, Result]


def table(title: str, header: list[str], rows: Iterable[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join([f"### {title}", "", *(f"| {' | '.join(line)} |" for line in lines), ""])


def print_row(*cells: Any) -> None:
    """For a table that takes long to measure."""
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*cells: str) -> None:
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))


def comparison(case: Case, results: Results) -> str:
    has_waits = results["plain"].waits is not None

    def row(name: str) -> list[str]:
        if name not in results:
            return [name, "skipped: not installed", "", "", "", *[""] * has_waits]
        result = results[name]
        times = ["{1:.2f} ({0:.2f}-{2:.2f})".format(*result.ratio(results["plain"]))]
        times += ["{1:.2f} ({0:.2f}-{2:.2f})".format(*results["invtorch"].ratio(result))]
        peak, error = result.peak / MIB, "" if result.error is None else f"{result.error:.1g}"
        return [name, *times, f"{peak:.3g}" if peak < 100 else f"{peak:.0f}", error, *[str(result.waits)] * has_waits]

    header = ["method", "time / plain's", "invtorch's time / this", "peak MiB", "gradient error"]
    header += ["host waits"] * has_waits
    return table(case.title, header, map(row, case.steps))


def host_work(case: Case, results: Results, calls: dict[str, float]) -> str:
    references = [name for name in ("plain", "revtorch", "checkpoint") if name in results]

    def row(name: str) -> list[str]:
        if name not in results:
            return [name, "skipped: not installed", *[""] * len(references), ""]
        ratios = [f"{results[name].ratio(results[each])[1]:.2f}" for each in references]
        return [name, f"{calls[name]:.0f}", *ratios, f"{results[name].peak / 1024:.1f}"]

    header = ["method", "Python calls per subnetwork", *(f"time / {name}'s" for name in references), "peak KiB"]
    return table(case.title, header, map(row, case.steps))


def by_depth(names: list[str], depths: dict[int, Results]) -> str:
    def cell(depth: int, name: str) -> str:
        result = depths[depth].get(name)
        if result is None:
            return "skipped"
        return f"{result.peak / MIB:.4g} / {sorted(result.times)[len(result.times) // 2] / depth * 1000:.2f}"

    rows = ([name, *(cell(depth, name) for depth in depths)] for name in names)
    return table(
        "Depth: peak MiB / ms per block. Feed-forward blocks, streams of 32, batch 256",
        ["blocks", *map(str, depths)],
        rows,
    )


def _axes(**labels: str) -> Any:
    from matplotlib.figure import Figure

    axes = Figure(figsize=(6.4, 3.8), layout="constrained").add_subplot(**labels)
    axes.grid(alpha=0.3)
    return axes


def plot_depth(depths: dict[int, Results], path: Path) -> None:
    axes = _axes(xlabel="blocks", ylabel="peak activation memory (MiB)", xscale="log", yscale="log")
    for name in next(iter(depths.values())):
        peaks = [results[name].peak / MIB for results in depths.values()]
        axes.plot(list(depths), peaks, marker="o", label=name, linewidth=3 if name == "invtorch" else 1.2)
    axes.legend()
    axes.figure.savefig(path, dpi=120)


def plot_tradeoff(title: str, results: Results, path: Path) -> None:
    axes = _axes(xlabel="peak activation memory (MiB)", ylabel="step time / plain autograd's", xscale="log")
    points = {name: (each.peak / MIB, each.ratio(results["plain"])[1]) for name, each in results.items()}
    dial = [points.pop(name) for name in results if name == "invtorch" or "budget" in name]
    for name, point in points.items():
        axes.plot(*point, "s", label=name)
    axes.plot(*zip(*dial, strict=True), "k-o", label="invtorch, budget 0 to 100%")
    axes.set_title(title, fontsize="medium")
    axes.legend()
    axes.figure.savefig(path, dpi=120)
