"""Finds out what a subclass overrides, and tells its author about overrides that a built-in layer passes over."""

import warnings
from collections.abc import Iterable

from ._engine import InversionWarning


def depth_of(kind: type, *names: str) -> int:
    """How many classes up from `kind` the latest definition of one of these methods lies."""
    return next(depth for depth, base in enumerate(kind.__mro__) if any(name in vars(base) for name in names))


def warn_if_skipped(subclass: type, names: Iterable[str], fix: str) -> None:
    """Warns if `subclass` overrides one of `names`, which `logdet=True` skips since it has both results at once.

    To call an override instead would evaluate the subnetworks twice, with other dropout masks each time.
    """
    if skipped := [f"`{name}`" for name in names if name in vars(subclass)]:
        warnings.warn(
            f"{subclass.__name__} overrides {' and '.join(skipped)}, which `logdet=True` does not call for this kind "
            f"of layer. If that is meant to change the result, {fix}.",
            InversionWarning,
            stacklevel=3,
        )
