"""The library's error and warning, and the names that they give to layers."""

import gc
from typing import Any

from torch import nn

from . import private


class InversionError(RuntimeError):
    """Backward cannot recover what forward saw. The message names the cause and the fix."""


class InversionWarning(UserWarning):
    """Training goes on, but with less accuracy or more memory than was asked for."""


def public_name(layer: Any) -> str:
    """The name of a function, or of the first class of a layer that users know."""
    layer = getattr(layer, "func", layer) if not isinstance(layer, nn.Module) else layer
    if hasattr(layer, "__qualname__"):
        return layer.__qualname__
    is_private = (
        kind.__name__.startswith("_") and kind.__module__.startswith("invtorch.") for kind in type(layer).mro()
    )
    return next(kind.__name__ for kind, hidden in zip(type(layer).mro(), is_private, strict=True) if not hidden)


def describe(layer: Any) -> str:
    """The layer's name, and its path in the model. It takes a moment, so it is for reports only."""
    path = _path_to(layer) if isinstance(layer, nn.Module) else ""
    return f"{public_name(layer)} (layer {path})" if path else public_name(layer)


def _path_to(layer: nn.Module) -> str:
    """A module does not know its parents, so this looks through all modules for the largest that holds it."""
    modules = [each for each in gc.get_objects() if issubclass(type(each), nn.Module) and private.is_built(each)]
    held = {id(child) for module in modules for child in private.children(module).values()}
    size, path = 0, ""
    for root in modules:
        if id(root) not in held:
            paths = {id(module): name for name, module in root.named_modules()}
            if id(layer) in paths and len(paths) > size:
                size, path = len(paths), paths[id(layer)]
    return path


def modified(layer: Any, what: str) -> InversionError:
    return InversionError(
        f"{describe(layer)}: {what} was modified by an inplace operation after the forward pass, and its old "
        "values are needed. Use the out-of-place operation (for example `y = y + z`, or `inplace=False`), change "
        "a clone, or make the change after backward."
    )


def failed_replay(layer: Any, error: Exception) -> InversionError:
    """Explains an exception from the user's code. The result is of its class too, so handlers still catch it."""
    message = (
        f"{describe(layer)} raised {type(error).__name__} when backward replayed it: {error}. If the inverse raised "
        "it, fix the inverse or set `keep_input=True`. If the layer reads a context that has ended or a cache that "
        "has grown since forward, pass the values by keyword, or call backward inside that context."
    )
    try:
        return type("InversionError", (InversionError, type(error)), {"__module__": __name__})(message)
    except TypeError:  # some classes cannot be combined
        return InversionError(message)
