"""Tells the author of a subclass about overrides that a built-in layer passes over."""

import warnings
from collections.abc import Iterable

from ._engine import InversionWarning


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
