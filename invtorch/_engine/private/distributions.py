"""What a `Transform` of `torch.distributions` caches: its inverse, and its last result."""

from typing import Any

from torch.distributions import Transform


def forget_inverse(transform: Transform) -> list[Any]:
    """Makes `transform` drop the `inv` that it has cached, and returns all else that it holds."""
    if type(transform).inv is Transform.inv:  # An inverse overrides that, and needs its link.
        transform._inv = None
    return [each for name, each in vars(transform).items() if name != "_inv"]


def has_cache(transform: Transform) -> bool:
    """Whether `transform` or a part of it remembers its last result, which it then knows by identity."""
    parts, seen = [transform], set()
    for part in parts:
        if isinstance(part, (list, tuple)):
            parts += part
        elif isinstance(part, Transform) and id(part) not in seen:  # A transform and its inverse hold each other.
            if vars(part).get("_cache_size"):
                return True
            seen.add(id(part))
            parts += vars(part).values()
    return False
