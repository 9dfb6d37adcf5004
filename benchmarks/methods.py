"""Each way to train a stack of additive couplings, built on the same subnetworks."""

import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import invtorch

Pairs = list[tuple[nn.Module, nn.Module]]
PEERS = ("memcnn", "revtorch", "revlib")


def is_missing(method: str) -> bool:
    return method in PEERS and importlib.util.find_spec(method) is None


class Plain(nn.Module):
    def __init__(self, pairs: Pairs, dim: int, call: Callable[..., Tensor] = lambda f, x: f(x)) -> None:
        super().__init__()
        self.pairs, self.dim, self.call = nn.ModuleList(map(nn.ModuleList, pairs)), dim, call

    def forward(self, x: Tensor) -> Tensor:
        a, b = x.chunk(2, self.dim)
        for f, g in self.pairs:
            a = a + self.call(f, b)
            b = b + self.call(g, a)
        return torch.cat([a, b], self.dim)


def checkpointed(pairs: Pairs, dim: int) -> nn.Module:
    return Plain(pairs, dim, lambda f, x: checkpoint(f, x, use_reentrant=False))


def with_memcnn(pairs: Pairs, dim: int) -> nn.Module:
    import memcnn

    couplings = [memcnn.AdditiveCoupling(f, g, split_dim=dim) for f, g in pairs]
    return nn.Sequential(*(memcnn.InvertibleModuleWrapper(each, keep_input=each is couplings[0]) for each in couplings))


def with_revtorch(pairs: Pairs, dim: int) -> nn.Module:
    import revtorch

    return revtorch.ReversibleSequence(nn.ModuleList(revtorch.ReversibleBlock(f, g, dim) for f, g in pairs))


def with_revlib(pairs: Pairs, dim: int) -> nn.Module:
    import revlib

    return revlib.ReversibleSequential(*(each for pair in pairs for each in pair), split_dim=dim)


def with_invtorch(pairs: Pairs, dim: int, exact: bool = False, **options: Any) -> nn.Module:
    couplings = (invtorch.nn.AdditiveCoupling(f, g, dim=dim, exact=exact) for f, g in pairs)
    return invtorch.InvertibleSequential(*couplings, **options)


METHODS: dict[str, Callable[[Pairs, int], nn.Module]] = {
    "plain": Plain,
    "checkpoint": checkpointed,
    "memcnn": with_memcnn,
    "revtorch": with_revtorch,
    "revlib": with_revlib,
    "invtorch": with_invtorch,
}
