"""The library's error and warning, and the names that they give to layers."""

import contextlib
import gc
from itertools import compress
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from . import private

LAST_RESORT = (
    "`invtorch.disabled()` around forward always works, and so does `checkpoint=False` on all layers or their chain, "
    "or `remove()` on a conversion."
)
SKIP_INVERSE = "set `keep_input=True` (for `scan`, pass None as the inverse)"
_descriptions = WeakIdKeyDictionary()  # by layer


class InversionError(RuntimeError):
    """Backward cannot recover what forward saw. The message names the cause and the fix."""


class InversionWarning(UserWarning):
    """Training goes on, but with less accuracy or more memory than was asked for."""


def public_name(layer: Any) -> str:
    """The name of a function, or of the first class of a layer that users know."""
    layer = getattr(layer, "func", layer) if not isinstance(layer, nn.Module) else layer
    if hasattr(layer, "__qualname__"):
        return layer.__qualname__
    names = [kind.__name__ for kind in type(layer).__mro__ if not _is_private(kind)]
    return names[0]


def _is_private(kind: type) -> bool:
    return kind.__module__.startswith("invtorch.") and (kind.__name__.startswith("_") or kind.__name__ == "Composite")


def describe(layer: Any) -> str:
    """The layer's name, and its path in the model. It takes a moment, so it is for reports only."""
    return _with_path(layer, _locate(layer)[1])


def describe_once(layer: Any) -> str:
    """What `describe` gave the first time, for a warning that every step may repeat."""
    if not isinstance(layer, nn.Module):  # Only a module has a path to search for.
        return describe(layer)
    if layer not in _descriptions:
        _descriptions[layer] = describe(layer)
    return _descriptions[layer]


def describe_with_cause(layer: Any) -> tuple[str, str | None]:
    """What `describe` gives, and the likely cause of drift if a layer of that model knows one (`_likely_cause`)."""
    model, path = _locate(layer)
    for other, module in model.named_modules() if isinstance(model, nn.Module) else ():
        if hasattr(type(module), "_likely_cause") and (cause := module._likely_cause()):
            return _with_path(layer, path), f"The likely cause is {_with_path(module, other)}: {cause}"
    return _with_path(layer, path), None


def _with_path(layer: Any, path: str) -> str:
    return f"{public_name(layer)} (layer {path})" if path else public_name(layer)


def _locate(layer: Any) -> tuple[Any, str]:
    """The largest model that holds `layer`, and the path to it. A module does not know its parents, so it searches."""
    model, size, path = layer, 0, ""
    if isinstance(layer, nn.Module):
        objects = gc.get_objects()
        kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, nn.Module)}
        modules = list(filter(private.is_built, compress(objects, map(kinds.__contains__, map(type, objects)))))
        held = {id(child) for module in modules for child in private.children(module).values()}
        for root in modules:
            with contextlib.suppress(TypeError):  # from a module that cannot be hashed, which no trainable model has
                paths = {id(module): name for name, module in root.named_modules()} if id(root) not in held else {}
                if id(layer) in paths and len(paths) > size:
                    model, size, path = root, len(paths), paths[id(layer)]
    return model, path


def modified(layer: Any, what: str, may_be_cache: bool = False) -> InversionError:
    return InversionError(
        f"{describe(layer)}: {what} was modified by an inplace operation after the forward pass, and its old "
        "values are needed. Use the out-of-place operation (for example `y = y + z`, or `inplace=False`), change "
        "a clone, or make the change after backward."
        + " If it is a cache that grows, fill it before training, with one call on the longest input."
        * may_be_cache
    )


def refuse_backward(layer: Any, outputs: list[Tensor], why: str) -> None:
    """Makes backward raise at `outputs`, whose values are right but whose gradients would not be."""

    def refuse(gradient: Tensor) -> None:
        raise InversionError(f"{describe(layer)} {why}")

    for output in outputs:
        if output.grad_fn is not None:
            output.register_hook(refuse)


class _Combined(InversionError):
    """The first base of an error that is also of a user's class. That class must not get to handle the message."""

    __init__, __str__ = Exception.__init__, Exception.__str__

    def __reduce__(self) -> tuple[Any, ...]:
        return InversionError, self.args


def failed_replay(layer: Any, error: Exception, suspects: str) -> InversionError:
    """Explains an exception from the user's code. The result is of its class too, so handlers still catch it."""
    if isinstance(error, AttributeError) and isinstance(error.obj, Tensor):
        suspects += "If you set that attribute yourself, pass its value by keyword: a replay gets copies of tensors. "
    message = (
        f"{describe(layer)} raised {type(error).__name__} when backward replayed it: {error}. {suspects}If the "
        f"inverse raised it, fix the inverse or {SKIP_INVERSE}. If the layer reads a context that has ended or a "
        "cache that has grown since forward, pass the values by keyword, or call backward inside that context. On an "
        "accelerator, backward sees a context only under `torch.autograd.set_multithreading_enabled(False)`. "
        f"{LAST_RESORT}"
    )
    try:
        combined = type("InversionError", (_Combined, type(error)), {"__module__": __name__})(message)
    except TypeError:  # some classes cannot be combined
        return InversionError(message)
    vars(combined).update(vars(error))
    return combined
