"""Measures `GroupCoupling` beside plain autograd, checkpointing and PyTorch Geometric's `GroupAddRev`."""

import argparse
import functools
import importlib.util
import platform
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from invtorch import InvertibleSequential
from invtorch.nn import GroupCoupling

from . import report
from .measure import Case, Step, measure, show_progress


class Block(nn.Module):
    def __init__(self, conv: nn.Module, width: int, dropout: float) -> None:
        super().__init__()
        self.before, self.conv = nn.Sequential(nn.LayerNorm(width), nn.GELU(), nn.Dropout(dropout)), conv

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        return self.conv(self.before(x), edge_index)


def case(depth: int, groups: int, dropout: float, nodes: int = 4000, width: int = 128) -> Case:
    from torch_geometric.nn import GroupAddRev, SAGEConv

    def block() -> Block:
        return Block(SAGEConv(width // groups, width // groups), width // groups, dropout)

    net = InvertibleSequential(*(GroupCoupling(*(block() for _ in range(groups))) for _ in range(depth)))
    features, edge_index = torch.randn(nodes, width, requires_grad=True), torch.randint(nodes, (2, 5 * nodes))
    theirs = [GroupAddRev(layer.convs) for layer in net]

    def plain(x: Tensor, call: Callable[..., Tensor] = lambda f, *args: f(*args)) -> Tensor:
        parts = list(x.chunk(groups, 1))
        for layer in net:
            y = sum(parts[2:], parts[1])
            for index, f in enumerate(layer.convs):
                parts[index] = y = parts[index] + call(f, y, edge_index)
        return torch.cat(parts, 1)

    def step_of(model: Callable[[Tensor], Tensor]) -> Step:
        def step() -> None:
            torch.manual_seed(0)  # so that all methods drop the same elements
            model(features.clone()).square().mean().backward()  # `GroupAddRev` frees its input

        return step

    steps: dict[str, Step | None] = {
        "plain": step_of(plain),
        "checkpoint": step_of(functools.partial(plain, call=functools.partial(checkpoint, use_reentrant=False))),
        "GroupAddRev": step_of(lambda x: functools.reduce(lambda x, layer: layer(x, edge_index), theirs, x)),
        "invtorch": step_of(functools.partial(net, edge_index=edge_index)),
    }
    title = f"Graph: {depth} layers of {groups} groups, {nodes} nodes x {width}, dropout {dropout:g}"
    return Case(title, net, steps)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.graph", description=__doc__)
    parser.add_argument("--depths", type=int, nargs="+", default=[4, 16], help="(default: %(default)s)")
    parser.add_argument("--groups", type=int, choices=[2, 4, 8], default=2, help="(default: %(default)s)")
    parser.add_argument("--dropout", type=float, default=0.1, help="(default: %(default)s)")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=9, help="timed steps per method (default: %(default)s)")
    options = parser.parse_args()
    if options.rounds < 2:
        parser.error("--rounds must be 2 or more, to have a spread")
    if importlib.util.find_spec("torch_geometric") is None:
        parser.error("this needs PyTorch Geometric: pip install torch-geometric")
    torch.set_num_threads(options.threads)
    print(f"PyTorch {torch.__version__}, {options.device}, {platform.machine()}, {options.threads} thread(s)\n")
    for depth in options.depths:
        torch.manual_seed(0)
        with options.device:  # only meanwhile, since a default device slows down every call
            each = case(depth, options.groups, options.dropout)
        table = report.comparison(each, measure(each, options.rounds, options.device))
        show_progress("")
        print(f"\r{table}", flush=True)


if __name__ == "__main__":
    main()
