"""The link between a `Transform` of `torch.distributions` and its inverse."""

from typing import Any

from torch.distributions import Transform


def forget_inverse(transform: Transform) -> list[Any]:
    """Makes `transform` drop the `inv` that it has cached, and returns all else that it holds."""
    if type(transform).inv is Transform.inv:  # An inverse overrides that, and needs its link.
        transform._inv = None
    return [each for name, each in vars(transform).items() if name != "_inv"]
