"""Flows of FrEIA, zuko, normflows and nflows, before and after `convert.flow`."""

import argparse
import copy
import gc
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import FrEIA.framework as Ff
import FrEIA.modules as Fm
import nflows.distributions
import nflows.flows
import nflows.transforms as nt
import normflows as nf
import numpy
import torch
import zuko
from nflows.nn.nets import ResidualNet
from torch import Tensor, nn

from invtorch import convert
from invtorch._meter import peak_bytes, seconds

from .measure import gradient, relative_error
from .report import print_header, print_row


class Size(NamedTuple):
    features: int = 16
    hidden: int = 128
    batch: int = 512
    device: torch.device | None = None  # None for the default


def mlp(inputs: int, outputs: int, hidden: int) -> nn.Module:
    net = nn.Sequential(
        nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU(), nn.Linear(hidden, outputs)
    )
    with torch.no_grad():  # near the identity, or 32 layers overflow
        net[-1].weight *= 0.1
        net[-1].bias *= 0.1
    return net


def freia_sequence(depth: int, size: Size) -> nn.Module:
    model = Ff.SequenceINN(size.features)
    for _ in range(depth):
        model.append(Fm.AllInOneBlock, subnet_constructor=lambda a, b: mlp(a, b, size.hidden))
    return model


def freia_graph(depth: int, size: Size) -> nn.Module:
    nodes = [Ff.InputNode(size.features)]
    for index in range(depth):
        options = {"subnet_constructor": lambda a, b: mlp(a, b, size.hidden)}
        nodes.append(Ff.Node(nodes[-1], Fm.GLOWCouplingBlock, options))
        nodes.append(Ff.Node(nodes[-1], Fm.PermuteRandom, {"seed": index}))
    return Ff.GraphINN([*nodes, Ff.OutputNode(nodes[-1])])


def zuko_flow(kind: Any, **options: Any) -> Callable[[int, Size], nn.Module]:
    return lambda depth, size: kind(size.features, transforms=depth, hidden_features=[size.hidden] * 2, **options)


def normflows_flow(layers: Callable[[int, Size], list[nn.Module]]) -> Callable[[int, Size], nn.Module]:
    return lambda depth, size: nf.NormalizingFlow(
        nf.distributions.DiagGaussian(size.features), [each for index in range(depth) for each in layers(index, size)]
    )


def nflows_flow(layers: Callable[[int, Size], list[nn.Module]]) -> Callable[[int, Size], nn.Module]:
    return lambda depth, size: nflows.flows.Flow(
        nt.CompositeTransform([each for index in range(depth) for each in layers(index, size)]),
        nflows.distributions.StandardNormal([size.features]),
    )


def nflows_coupling(kind: Any, **options: Any) -> Callable[[int, Size], nn.Module]:
    def layers(index: int, size: Size) -> list[nn.Module]:
        mask = (torch.arange(size.features) + index) % 2
        return [kind(mask, lambda a, b: ResidualNet(a, b, size.hidden, num_blocks=1), **options)]

    return nflows_flow(layers)


COUPLING = {
    "FrEIA `SequenceINN`, `AllInOneBlock`": freia_sequence,
    "FrEIA `GraphINN`, `GLOWCouplingBlock`": freia_graph,
    "zuko `RealNVP`": zuko_flow(zuko.flows.RealNVP),
    "zuko spline coupling": zuko_flow(
        zuko.flows.RealNVP, univariate=zuko.transforms.MonotonicRQSTransform, shapes=[(8,), (8,), (7,)]
    ),
    "normflows `AffineCouplingBlock`": normflows_flow(
        lambda _, size: [
            nf.flows.AffineCouplingBlock(mlp(size.features // 2, size.features, size.hidden)),
            nf.flows.Permute(size.features, "swap"),
        ]
    ),
    "normflows spline coupling": normflows_flow(
        lambda index, size: [
            nf.flows.CoupledRationalQuadraticSpline(size.features, 1, size.hidden, reverse_mask=index % 2 == 1)
        ]
    ),
    "nflows affine coupling": nflows_coupling(nt.AffineCouplingTransform),
    "nflows spline coupling": nflows_coupling(
        nt.PiecewiseRationalQuadraticCouplingTransform, tails="linear", tail_bound=3
    ),
}
AUTOREGRESSIVE = {
    "zuko `MAF`": zuko_flow(zuko.flows.MAF),
    "zuko `NSF`": zuko_flow(zuko.flows.NSF),
    "normflows autoregressive spline": normflows_flow(
        lambda _, size: [nf.flows.AutoregressiveRationalQuadraticSpline(size.features, 1, size.hidden)]
    ),
    "nflows MAF": nflows_flow(
        lambda _, size: [
            nt.MaskedAffineAutoregressiveTransform(size.features, size.hidden, num_blocks=1),
            nt.ReversePermutation(size.features),
        ]
    ),
}
FLOWS = COUPLING | AUTOREGRESSIVE


def loss(model: Any, x: Tensor) -> Tensor:
    """The negative log-likelihood, as each library has its users compute it."""
    if isinstance(model, Fm.InvertibleModule):
        z, log_det = model(x)
        return (z.square().sum(1) / 2 - log_det).mean()
    if isinstance(model, nf.NormalizingFlow):
        return model.forward_kld(x)
    return -(model() if isinstance(model, zuko.flows.Flow) else model).log_prob(x).mean()


class Pair:
    """One flow, as it was built and converted. `gain` multiplies the weights, which makes splines steep."""

    def __init__(self, name: str, depth: int, size: Size, gain: float = 1) -> None:
        torch.manual_seed(0)
        numpy.random.seed(0)
        with torch.device("cpu"):  # the only place where some of the libraries can build a model
            plain, x = FLOWS[name](depth, size), torch.randn(size.batch, size.features)
        device = size.device or torch.get_default_device()
        self.plain, self.x = plain.to(device), x.to(device)
        with torch.no_grad():
            for parameter in self.plain.parameters():
                parameter *= gain if parameter.requires_grad else 1
        self.converted = copy.deepcopy(self.plain)
        convert.flow(self.converted)

    def step(self, model: nn.Module) -> None:
        loss(model, self.x).backward()

    def error(self) -> float:
        actual, expected = (gradient(each, lambda: self.step(each)) for each in (self.converted, self.plain))  # noqa: B023
        return relative_error(actual, expected)

    def peak(self, model: nn.Module) -> float:
        """In MiB, beyond the weights and their gradients. With the collector off, a reference cycle would show."""
        self.step(model)
        gc.disable()
        try:
            return peak_bytes(lambda: self.step(model), self.x.device) / 2**20
        finally:
            gc.enable()

    def evaluations(self) -> float:
        """Of each subnetwork in a step of the converted flow, on average, against the original's."""
        counts = []
        for model in (self.converted, self.plain):
            with mock.patch("torch.nn.functional.linear", wraps=nn.functional.linear) as linear:
                self.step(model)
            counts.append(linear.call_count)
        return counts[0] / counts[1]

    def time(self, rounds: int) -> float:
        """Of the converted flow against the original: the median over interleaved rounds."""

        def time_of(model: nn.Module) -> float:
            return seconds(lambda: self.step(model), self.x.device)

        return statistics.median(time_of(self.converted) / time_of(self.plain) for _ in range(rounds))


def memory(size: Size) -> None:
    for flows, depth in ((COUPLING, 32), (AUTOREGRESSIVE, 16)):
        print_header(
            f"{depth} layers", "plain MiB", "converted", "/ plain", "/ 8 layers", "evaluations", "gradient error"
        )
        for name in flows:
            deep, shallow = Pair(name, depth, size), Pair(name, 8, size)
            before, after = deep.peak(deep.plain), deep.peak(deep.converted)
            ratios = f"{after / before:.3f}", f"{after / shallow.peak(shallow.converted):.2f}"
            print_row(
                name, f"{before:.1f}", f"{after:.2f}", *ratios, f"{deep.evaluations():.2f}", f"{deep.error():.0e}"
            )


def shallow(size: Size) -> None:
    print_header("peak / plain", "1 layer", "2", "3", "4")
    for name in FLOWS:
        pairs = [Pair(name, depth, size) for depth in (1, 2, 3, 4)]
        print_row(name, *[f"{each.peak(each.converted) / each.peak(each.plain):.2f}" for each in pairs])


def steep(size: Size) -> None:
    print_header("32 layers", "weights times", "peak / plain", "evaluations", "gradient error")
    for name in [each for each in COUPLING if "spline" in each]:
        for gain in (2, 3):
            pair = Pair(name, 32, size, gain)
            ratio = pair.peak(pair.converted) / pair.peak(pair.plain)
            print_row(name, str(gain), f"{ratio:.3f}", f"{pair.evaluations():.2f}", f"{pair.error():.0e}")


def times(size: Size) -> None:
    print_header("16 layers", "time / plain")
    for name in FLOWS:
        print_row(name, f"{Pair(name, 16, size).time(rounds=7):.2f}")


def main() -> None:
    tables = {"memory": memory, "shallow": shallow, "steep": steep, "time": times}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.flows", description=__doc__)
    parser.add_argument("tables", nargs="*", help=f"any of {', '.join(tables)} (default: all)")
    parser.add_argument("--device", type=torch.device, default="cpu")
    for name in "features", "hidden", "batch":
        parser.add_argument(f"--{name}", type=int, default=getattr(Size(), name), help="(default: %(default)s)")
    options = parser.parse_args()
    if unknown := set(options.tables) - tables.keys():
        parser.error(f"no table is called {unknown.pop()}: choose from {', '.join(tables)}")
    torch.set_num_threads(1)
    for table in options.tables or tables:
        tables[table](Size(options.features, options.hidden, options.batch, options.device))


if __name__ == "__main__":
    main()
