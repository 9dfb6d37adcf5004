"""The library's error and warning, and the names they give to layers."""

from typing import Any, NamedTuple


class InversionError(RuntimeError):
    """Backward cannot recover what forward saw. The message names the cause and the fix."""


class InversionWarning(UserWarning):
    """Training goes on, but with less accuracy or more memory than was asked for."""


class Label(NamedTuple):
    """A layer or function, and its place in the chains around it. Prints as a name."""

    layer: Any
    place: tuple[int, ...] = ()

    def __str__(self) -> str:
        layer = getattr(self.layer, "func", self.layer)
        name = getattr(layer, "__qualname__", type(layer).__name__)
        return f"{name} (layer {'.'.join(map(str, self.place))})" if self.place else name


def modified(label: Label, what: str) -> InversionError:
    return InversionError(
        f"{label}: {what} was modified by an inplace operation after the forward pass, and its old values "
        "are needed. Use the out-of-place operation (for example `y = y + z`, or `inplace=False`), change a "
        "clone, or make the change after backward."
    )
