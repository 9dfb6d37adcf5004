"""Measures a 3-D `UNet` beside the same network under plain autograd and checkpointing."""

import argparse
import copy
import functools
import platform
import warnings
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import invtorch
from invtorch._meter import peak_bytes
from invtorch.nn import Squeeze, UNet

from . import report
from .measure import Case, Result, gradient, measure, relative_error, show_progress
from .workloads import step_of


class Plain(nn.Module):
    """The network of `net`, without the engine. `call` evaluates a subnetwork."""

    def __init__(self, net: UNet, call: Callable[..., Tensor] = lambda f, x: f(x)) -> None:
        super().__init__()
        self.net, self.call, self.squeeze = net, call, Squeeze()

    def couple(self, couplings: nn.ModuleList, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        for each in couplings:
            a = a + self.call(each.f, b)
            b = b + self.call(each.g, a)
        return a, b

    def forward(self, x: Tensor, level: int = 0) -> Tensor:
        skip, rest = self.couple(self.net.down[level], *x.chunk(2, 1))
        if level + 1 < self.net.levels:
            even = (..., *(slice(size - size % 2) for size in x.shape[2:]))
            coarse = self.squeeze.inverse(self.forward(self.squeeze.function(rest[even]), level + 1))
            if coarse.shape == rest.shape:
                rest = coarse
            else:
                rest = rest.clone()
                rest[even] = coarse
        return torch.cat(self.couple(self.net.up[level], skip, rest), 1)


def case(channels: int, levels: int, steps: int, sizes: list[int], autocast: bool = False) -> Case:
    net, x = UNet(channels, levels, steps, dims=len(sizes)), torch.randn(2, channels, *sizes, requires_grad=True)
    for parameter in net.parameters():  # the couplings start as the identity
        parameter.data += 1e-2 * torch.randn_like(parameter)
    exact = copy.deepcopy(net, {id(parameter): parameter for parameter in net.parameters()})
    exact.exact = True
    models = {
        "plain": Plain(net),
        "checkpoint": Plain(net, functools.partial(checkpoint, use_reentrant=False)),
        "invtorch": net,
        "invtorch, exact": exact,
    }
    forward = functools.partial(torch.autocast, x.device.type, torch.bfloat16, enabled=autocast)
    title = f"U-Net: {levels} levels of {steps} steps, batch {' x '.join(map(str, x.shape))}"
    methods = {name: step_of(model, x, forward) for name, model in models.items()}
    return Case(title + ", bf16 autocast" * autocast, net, {**methods})


def compare(case: Case, rounds: int, device: torch.device) -> dict[str, Result]:
    results, exact = measure(case, rounds, device), case.steps["invtorch, exact"]
    assert exact is not None
    with invtorch.disabled():  # the exact model rounds its streams, so it is its own reference
        expected = gradient(case.weights, exact)
    results["invtorch, exact"].error = relative_error(gradient(case.weights, exact), expected)
    return results


# What may follow a first convolution under autocast. `relu` saves its result, so the U-Net cannot let go of that.
STEMS = {"float32": Tensor.float, "16 bits": lambda x: x, "16 bits, after a ReLU": torch.relu}


def peaks_behind_a_stem(stem: str, channels: int, levels: int, steps: int, sizes: list[int]) -> list[int]:
    """Of a segmentation model under bf16 autocast, with ordinary couplings and with exact ones."""
    convolution = getattr(nn, f"Conv{len(sizes)}d")
    first, last = convolution(1, channels, 3, padding=1), convolution(channels, 3, 1)
    net = UNet(channels, levels, steps, dims=len(sizes))
    x, labels = torch.randn(2, 1, *sizes), torch.randint(3, (2, *sizes))

    def step() -> None:
        with torch.autocast(x.device.type, torch.bfloat16):
            loss = nn.functional.cross_entropy(last(net(STEMS[stem](first(x)))), labels)
        loss.backward()

    peaks = []
    for exact in (False, True):
        net.exact = exact
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", invtorch.InversionWarning)  # ordinary couplings drift in 16 bits
            step()  # so that the parameters' gradients exist
            peaks.append(peak_bytes(step, x.device))
    return peaks


def print_stems(levels: int, steps: int, sizes: list[int]) -> None:
    print(f"Peak MiB with ordinary and with exact couplings, by the U-Net's input: {levels} levels of {steps} steps")
    report.print_header("channels", *STEMS)
    for channels in (4, 8, 16, 32):
        pairs = [peaks_behind_a_stem(stem, channels, levels, steps, sizes) for stem in STEMS]
        report.print_row(channels, *(f"{a / report.MIB:.1f}, {b / report.MIB:.1f} ({b / a:.2f})" for a, b in pairs))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.unet", description=__doc__)
    parser.add_argument("--steps", type=int, nargs="+", default=[2, 6], help="per level (default: %(default)s)")
    parser.add_argument("--channels", type=int, default=8, help="(default: %(default)s)")
    parser.add_argument("--levels", type=int, default=3, help="(default: %(default)s)")
    parser.add_argument("--size", type=int, nargs="+", default=[32, 32, 32], help="1 to 3 (default: %(default)s)")
    parser.add_argument("--autocast", action="store_true", help="run the subnetworks in bfloat16")
    parser.add_argument("--stems", action="store_true", help="only what `exact=True` takes behind a convolution")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5, help="timed steps per method (default: %(default)s)")
    options = parser.parse_args()
    if options.rounds < 2:
        parser.error("--rounds must be 2 or more, to have a spread")
    torch.set_num_threads(options.threads)
    print(f"PyTorch {torch.__version__}, {options.device}, {platform.machine()}, {options.threads} thread(s)\n")
    if options.stems:
        with options.device:
            return print_stems(options.levels, options.steps[0], options.size)
    for steps in options.steps:
        torch.manual_seed(0)
        with options.device:  # only meanwhile, since a default device slows down every call
            each = case(options.channels, options.levels, steps, options.size, options.autocast)
        table = report.comparison(each, compare(each, options.rounds, options.device))
        show_progress("")
        print(f"\r{table}", flush=True)


if __name__ == "__main__":
    main()
