"""Models of the sizes that people train, which need a GPU."""

import copy
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import invtorch

from .capture import Captured
from .measure import Case, Step
from .methods import Pairs, with_invtorch
from .workloads import couplings, feed_forward, glow, residual, step_of

HEAD_WIDTH = 64


class InBf16(nn.Sequential):
    """The peers do not restore autocast in backward. With it inside the subnetwork, all do the same work."""

    def forward(self, x: Tensor) -> Tensor:
        if x.is_meta:
            return super().forward(x)
        with torch.autocast(x.device.type, torch.bfloat16, cache_enabled=False):
            return super().forward(x)


class SelfAttention(nn.Module):
    def __init__(self, width: int, is_causal: bool) -> None:
        super().__init__()
        self.project, self.merge, self.is_causal = nn.Linear(width, 3 * width), nn.Linear(width, width), is_causal

    def forward(self, x: Tensor) -> Tensor:
        heads = [part.unflatten(2, (-1, HEAD_WIDTH)).transpose(1, 2) for part in self.project(x).chunk(3, 2)]
        mixed = nn.functional.scaled_dot_product_attention(*heads, is_causal=self.is_causal)
        return self.merge(mixed.transpose(1, 2).flatten(2))


def _with_capture(case: Case) -> Case:
    if next(case.weights.parameters()).is_cuda:
        case.steps["invtorch, captured"] = Captured(case.steps["invtorch"], case.weights)
    return case


def _with_variants(title: str, pairs: Pairs, x: Tensor, dim: int) -> Case:
    case = couplings(title, pairs, x, dim)
    unchecked = with_invtorch(pairs, dim)
    unchecked.check = False
    case.steps["invtorch, unchecked"] = step_of(unchecked, x)
    case.steps["invtorch, exact"] = step_of(with_invtorch(pairs, dim, exact=True), x)
    return case


def transformer(width: int, blocks: int, batch: int, tokens: int, is_causal: bool, compiled: bool = False) -> Case:
    def subnetwork(*layers: nn.Module) -> nn.Module:
        net = InBf16(*layers)
        if compiled:
            net.compile()
        return net

    if compiled:  # The methods need more than eight graphs between them. Those beyond the limit would run in Python.
        torch._dynamo.config.recompile_limit, torch._dynamo.config.fail_on_recompile_limit_hit = 64, True
    pairs = [
        (subnetwork(nn.LayerNorm(width), SelfAttention(width, is_causal)), subnetwork(*feed_forward(width)))
        for _ in range(blocks)
    ]
    kind = ("GPT" if is_causal else "ViT") + ", compiled" * compiled
    title = f"{kind}: {blocks} blocks, streams of {width}, batch {batch} x {tokens}, bf16 autocast"
    case = _with_variants(title, pairs, torch.randn(batch, tokens, 2 * width), 2)
    return case if compiled else _with_capture(case)


def revnet(channels: int, blocks: int, batch: int, size: int) -> Case:
    pairs = [(residual(channels), residual(channels)) for _ in range(blocks)]
    title = f"RevNet: {blocks} blocks, streams of {channels} channels, batch {batch} x {size} x {size}"
    return _with_capture(_with_variants(title, pairs, torch.randn(batch, 2 * channels, size, size), 1))


def flow(hidden: int, steps: int, batch: int, size: int) -> Case:
    return _with_capture(glow(hidden, steps, batch, size))


def volumes(channels: int, blocks: int, batch: int, size: int) -> Case:
    subnetwork = lambda: InBf16(*residual(channels, nn.BatchNorm3d, nn.Conv3d))  # noqa: E731
    pairs = [(subnetwork(), subnetwork()) for _ in range(blocks)]
    title = (
        f"3-D convolutions: {blocks} blocks, streams of {channels} channels, batch {batch} x {size}^3, bf16 autocast"
    )
    return _with_variants(title, pairs, torch.randn(batch, 2 * channels, size, size, size), 1)


def llama(width: int, blocks: int, batch: int, tokens: int) -> Case:
    """Random weights and no head. `invtorch` is `convert.residual`, whose gradient is that of another function."""
    import transformers

    heads = width // HEAD_WIDTH
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": heads, "vocab_size": 256}
    model = transformers.LlamaModel(transformers.LlamaConfig(num_hidden_layers=blocks, use_cache=False, **sizes))
    model, ids = model.bfloat16(), torch.randint(256, (batch, tokens))
    checkpointed, converted = (copy.deepcopy(model, {id(each): each for each in model.parameters()}) for _ in range(2))
    checkpointed.gradient_checkpointing_enable()
    invtorch.convert.residual(converted.layers)
    models = {"plain": model, "checkpoint": checkpointed, "invtorch": converted}
    steps = {name: step_of(lambda x, net=net: net(x)[0], ids) for name, net in models.items()}
    title = f"Llama, converted: {blocks} blocks of {width}, batch {batch} x {tokens}, bf16 weights"
    return Case(title, model, {**steps}, compare_gradients=False)


class Wave(invtorch.InvertibleModule):
    """A leapfrog step of the wave equation, in a medium that is learned."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.medium = nn.Parameter(torch.full((size, size), 0.2))
        self.register_buffer("laplacian", torch.tensor([[[[0.0, 1, 0], [1, -4, 1], [0, 1, 0]]]]))

    def acceleration(self, field: Tensor) -> Tensor:
        return self.medium * nn.functional.conv2d(field, self.laplacian, padding=1)

    def function(self, past: Tensor, now: Tensor) -> tuple[Tensor, Tensor]:
        return now, 2 * now + invtorch.reuse(self.acceleration, now) - past

    def inverse(self, now: Tensor, future: Tensor) -> tuple[Tensor, Tensor]:
        return 2 * now + invtorch.reuse(self.acceleration, now) - future, now


def wave(steps: int, segment: int, batch: int, size: int) -> Case:
    """`checkpoint` keeps one state for each `segment` steps."""
    layer, start = Wave(size), nn.functional.avg_pool2d(torch.randn(batch, 1, size, size), 5, stride=1, padding=2)

    def advance(count: int, *fields: Tensor) -> tuple[Tensor, ...]:
        for _ in range(count):
            fields = layer.function(*fields)
        return fields

    def in_segments(*fields: Tensor) -> tuple[Tensor, ...]:
        for _ in range(steps // segment):
            fields = checkpoint(advance, segment, *fields, use_reentrant=False)
        return fields

    def step(solve: Callable[..., tuple[Tensor, ...]]) -> Step:
        return step_of(lambda field: solve(field.clone(), field.clone())[1], start)

    def scanned(*fields: Tensor) -> tuple[Tensor, ...]:
        there, back = lambda state, _: (layer.function(*state), None), lambda state, _: layer.inverse(*state)
        return invtorch.scan(there, back, fields, steps=steps)[0]

    chain = invtorch.InvertibleSequential(*[layer] * steps, keep_input=False)
    methods = {"plain": step(partial(advance, steps)), "checkpoint": step(in_segments), "invtorch": step(chain)}
    methods["invtorch, scan"] = step(scanned)
    return Case(f"Wave equation: {steps} steps, batch {batch} x {size} x {size}", layer, methods)


FULL_SIZE: dict[str, partial[Case]] = {
    "vit-s": partial(transformer, width=384, blocks=12, batch=128, tokens=197, is_causal=False),
    "vit-b": partial(transformer, width=768, blocks=12, batch=128, tokens=197, is_causal=False),
    "gpt-1k": partial(transformer, width=1024, blocks=24, batch=8, tokens=1024, is_causal=True),
    "gpt-32k": partial(transformer, width=1024, blocks=12, batch=1, tokens=32768, is_causal=True),
    "vit-b-compiled": partial(transformer, width=768, blocks=12, batch=128, tokens=197, is_causal=False, compiled=True),
    "llama": partial(llama, width=2048, blocks=32, batch=4, tokens=2048),
    "revnet-110": partial(revnet, channels=16, blocks=27, batch=100, size=32),
    "conv-3d": partial(volumes, channels=32, blocks=6, batch=2, size=96),
    "glow-32": partial(flow, hidden=512, steps=32, batch=64, size=32),
    "glow-128": partial(flow, hidden=512, steps=32, batch=16, size=128),
    "wave": partial(wave, steps=300, segment=25, batch=8, size=512),
}
