"""The interface of RevTorch 0.2.4: `import invtorch.compat.revtorch as rv`."""

from collections.abc import Iterable
from operator import attrgetter
from typing import Any

from torch import Tensor, nn

from .._module import InvertibleModule
from .._sequential import InvertibleSequential
from ..nn import AdditiveCoupling

__all__ = ["ReversibleBlock", "ReversibleSequence"]


def _alias(name: str) -> Any:
    return property(attrgetter(name))


class ReversibleBlock(AdditiveCoupling):
    """`y1 = x1 + f_block(x2)`, then `y2 = x2 + g_block(y1)`, on the two halves of `split_along_dim`.

    `fix_random_seed` has no effect: random numbers are always replayed.
    """

    f, g, dim = _alias("f_block"), _alias("g_block"), _alias("split_along_dim")

    def __init__(
        self, f_block: nn.Module, g_block: nn.Module, split_along_dim: int = 1, fix_random_seed: bool = False
    ) -> None:
        InvertibleModule.__init__(self)  # the coupling's own would register the subnetworks as `f` and `g`
        self.f_block, self.g_block = f_block, g_block
        self.split_along_dim, self.fix_random_seed = split_along_dim, fix_random_seed

    def _keeps_input(self, in_chain: bool) -> bool:
        return self.keep_input or not in_chain  # outside a sequence, the input is the caller's

    # Stored models have this attribute under its private name.
    keep_input = property(attrgetter("_keep_input"), lambda self, value: setattr(self, "_keep_input", value))


class ReversibleSequence(nn.Module):
    """Runs its blocks in order. It keeps the caller's input and frees all that follows.

    `eagerly_discard_variables` has no effect: `retain_graph` decides whether backward can run again.

    >>> import torch
    >>> blocks = nn.ModuleList(ReversibleBlock(nn.Linear(3, 3), nn.Linear(3, 3)) for _ in range(4))
    >>> ReversibleSequence(blocks)(torch.randn(5, 6)).sum().backward()
    """

    def __init__(self, reversible_blocks: Iterable[nn.Module], eagerly_discard_variables: bool = True) -> None:
        super().__init__()
        is_registered = isinstance(reversible_blocks, nn.ModuleList)
        self.reversible_blocks = reversible_blocks if is_registered else nn.ModuleList(reversible_blocks)
        self.eagerly_discard_variables = eagerly_discard_variables
        for index, block in enumerate(self.reversible_blocks):
            name = f"block {index}, a {type(block).__name__},"
            if not isinstance(block, ReversibleBlock):
                raise TypeError(
                    f"ReversibleSequence: {name} is not a ReversibleBlock. `invtorch.InvertibleSequential` takes "
                    "any module."
                )
            if hasattr(block, "backward_pass"):
                raise TypeError(
                    f"ReversibleSequence: {name} has a `backward_pass`, which would never be called. Remove it "
                    "and `forward`, and write the block's map as `function` and `inverse`."
                )

    def forward(self, x: Tensor) -> Tensor:
        return InvertibleSequential(*self.reversible_blocks)(x)
