"""The models and inputs that are measured."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import invtorch
from invtorch._meter import peak_bytes

from .measure import Case, Step
from .methods import METHODS, Pairs, is_missing, with_invtorch


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(width), nn.MultiheadAttention(width, 4, batch_first=True)

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm(x)
        return self.attention(x, x, x, need_weights=False)[0]


def feed_forward(width: int) -> nn.Sequential:
    return nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))


def residual(channels: int, norm: Any = nn.BatchNorm2d, conv: Any = nn.Conv2d) -> nn.Sequential:
    def half() -> list[nn.Module]:
        return [norm(channels), nn.ReLU(), conv(channels, channels, 3, padding=1, bias=False)]

    return nn.Sequential(*half(), *half())


def mlp(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width))


def step_of(model: nn.Module, x: Tensor, forward: Any = contextlib.nullcontext) -> Step:
    def step() -> None:
        with forward():
            loss = model(x).float().square().mean()
        loss.backward()

    return step


def couplings(
    title: str, pairs: Pairs, x: Tensor, dim: int, forward: Any = contextlib.nullcontext, pace: float = 1
) -> Case:
    x.requires_grad_()  # or MemCNN, RevTorch and revlib train nothing
    steps = {
        name: None if is_missing(name) else step_of(make(pairs, dim), x, forward) for name, make in METHODS.items()
    }
    return Case(title, nn.ModuleList(map(nn.ModuleList, pairs)), steps, pace=pace)


def transformer(width: int, with_options: bool = False) -> Case:
    pairs, x = [(Attention(width), feed_forward(width)) for _ in range(6)], torch.randn(8, 128, 2 * width)
    case = couplings(f"Transformer: 6 blocks, streams of {width}, batch 8 x 128", pairs, x, 2)
    if not with_options:
        return case
    case.steps["invtorch, exact"] = step_of(with_invtorch(pairs, 2, exact=True), x)
    plain = step_of(METHODS["plain"](pairs, 2), x)
    plain()
    everything = peak_bytes(plain, x.device)
    for share in (0.25, 0.5, 0.75, 1):
        case.steps[f"invtorch, budget {share:.0%}"] = step_of(with_invtorch(pairs, 2, budget=share * everything), x)
    return case


def revnet(channels: int) -> Case:
    pairs = [(residual(channels), residual(channels)) for _ in range(6)]
    x = torch.randn(8, 2 * channels, 32, 32)
    return couplings(f"RevNet: 6 blocks, streams of {channels} channels, batch 8 x 32 x 32", pairs, x, 1)


def deep(depth: int) -> Case:
    pairs = [(feed_forward(32), feed_forward(32)) for _ in range(depth)]
    return couplings(f"{depth} blocks", pairs, torch.randn(256, 64), 1, pace=1 / 4)


def scaling() -> Case:
    """Two depths in the same rounds, since the machine's speed drifts between runs."""
    shallow, case = deep(100).steps, deep(1000)

    def ten_times(step: Any) -> None:
        for _ in range(10):
            step()

    steps = {name: case.steps[name] for name in ("plain", "invtorch")}
    steps |= {f"{name}, 100 blocks": functools.partial(ten_times, shallow[name]) for name in steps}
    return Case("One step of 1,000 blocks against ten of 100", case.weights, steps, compare_gradients=False, pace=1 / 4)


def glow(hidden: int, steps: int = 32, batch: int = 16, size: int = 32) -> Case:
    flow, x = invtorch.nn.Glow(3, levels=3, steps=steps, hidden=hidden), torch.rand(batch, 3, size, size)
    flow(x)  # sets each ActNorm
    for parameter in flow.parameters():  # the couplings start as the identity
        parameter.data += 1e-3 * torch.randn_like(parameter)

    def step(**options: bool) -> None:
        for name, value in options.items():
            setattr(flow, name, value)
        z, logdet = flow(x, logdet=True)
        ((z.square().sum() / 2 - logdet.sum()) / x.numel()).backward()

    methods: dict[str, Step | None] = {
        "plain": functools.partial(step, checkpoint=False),
        "checkpoint": functools.partial(step, checkpoint=True, invertible=False),
        "invtorch": functools.partial(step, invertible=True),
    }
    title = f"Glow: 3 levels of {steps} steps, {hidden} hidden channels, batch {batch} x 3 x {size} x {size}"
    return Case(title, flow, methods, pace=1 / 4)


class FreeInverse(nn.Linear):
    """Its inverse is wrong, and costs nothing, so that only the library's own work shows."""

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)

    def inverse(self, y: Tensor) -> Tensor:
        return y


def free_inverse(width: int) -> Case:
    layers = nn.Sequential(*(FreeInverse(width, width) for _ in range(16)))
    x = torch.randn(256, width, requires_grad=True)

    def with_memcnn() -> nn.Module:
        import memcnn

        return nn.Sequential(*(memcnn.InvertibleModuleWrapper(each, keep_input=each is layers[0]) for each in layers))

    ours = invtorch.InvertibleSequential(*(invtorch.InvertibleWrapper(each, check=False) for each in layers))
    steps = {
        "plain": step_of(layers, x),
        "memcnn": None if is_missing("memcnn") else step_of(with_memcnn(), x),
        "invtorch": step_of(ours, x),
    }
    return Case(
        f"x + linear(x) with a free inverse: 16 layers of {width}, batch 256", layers, steps, compare_gradients=False
    )


WORKLOADS: dict[str, Callable[[], Case]] = {
    "transformer": functools.partial(transformer, 256, with_options=True),
    "narrow-transformer": functools.partial(transformer, 128),
    "revnet": functools.partial(revnet, 64),
    "narrow-revnet": functools.partial(revnet, 32),
    "glow": functools.partial(glow, 512),
    "narrow-glow": functools.partial(glow, 128),
    "free-inverse": functools.partial(free_inverse, 1024),
    "narrow-free-inverse": functools.partial(free_inverse, 512),
    "scaling": scaling,
}
