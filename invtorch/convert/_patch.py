"""Changes how modules are called, in place, and changes it back.

A patch is an attribute of one module, which hides a method of its class. So the class, the `state_dict` and the hooks
stay as they were, and the patch is copied and pickled with the module. Stored models name `Patch`, its state, and
`replicate`.
"""

from __future__ import annotations

import copy
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import MethodType
from typing import Any

import torch
from torch import nn

from .. import _engine


class Patch:
    """Once applied, `module.name(*args, **kwargs)` gives `call(module, original, args, kwargs)`.

    `original` is the method as it was. With gradients off, that is called instead. `call` has to be picklable, and
    should not hold the module: the patch holds it weakly, so that `del model` frees the weights at once.
    """

    # Without a `__dict__`, the engine does not take what `call` holds for the module's state, to be replayed.
    __slots__ = ("call", "hidden", "link", "name")

    def __init__(self, module: nn.Module, call: Callable[..., Any], name: str = "forward") -> None:
        self.link, self.name = weakref.ref(module), name
        self.call: Callable[..., Any] | None = call  # None once it is removed
        self.hidden = vars(module).get(name)  # another library's patch

    @property
    def module(self) -> nn.Module:
        if (module := self.link()) is None:
            raise ReferenceError(
                f"This converted `{self.name}` has outlived its module. Keep the module, and copy it with "
                "`copy.deepcopy`, since a shallow copy still calls the module that it was made from."
            )
        return module

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The original method. `inspect.signature` looks for it under this name."""
        module = self.module
        return MethodType(getattr(type(module), self.name), module) if self.hidden is None else self.hidden

    def call_original(self, args: Any, kwargs: dict[str, Any]) -> Any:
        """Calls `__wrapped__` without making that method, where `torch.compile` would break its graph."""
        if self.hidden is not None:
            return self.hidden(*args, **kwargs)
        module = self.module
        return getattr(type(module), self.name)(module, *args, **kwargs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.call is None or not torch.is_grad_enabled():
            return self.call_original(args, kwargs)
        if _engine.must_leave_graph():
            return _engine.outside_graph(self.call, self.module, self.__wrapped__, args, kwargs)
        return self.call(self.module, self.__wrapped__, args, kwargs)

    def remove(self) -> None:
        """Takes the patch off. If another library has wrapped it since, it stays in place and only passes calls on."""
        self.call = None
        if (module := self.link()) is not None and vars(module).get(self.name) is self:
            if self.hidden is None:
                del vars(module)[self.name]
            else:
                vars(module)[self.name] = self.hidden
        if module is not None and not any(isinstance(each, Patch) and each.call for each in vars(module).values()):
            vars(module).pop(_engine.REPLICATE, None)

    def follow_replicas(self) -> None:
        """Makes the module pass its patches on to the replicas that `nn.DataParallel` makes of it."""
        if self.call is not None:
            vars(self.module).setdefault(_engine.REPLICATE, functools.partial(replicate, self))

    def __getstate__(self) -> dict[str, Any]:
        return {"module": self.module, "name": self.name, "call": self.call, "hidden": self.hidden}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.link = weakref.ref(state["module"])
        self.name, self.call, self.hidden = state["name"], state["call"], state["hidden"]
        self.follow_replicas()  # in case the model was stored without that


def replicate(patch: Patch) -> nn.Module:
    """A replica of the patch's module, with patches of its own. The module's would use the module's weights."""
    module = patch.module
    replica = getattr(type(module), _engine.REPLICATE)(module)
    attributes = vars(replica)
    attributes.pop(_engine.REPLICATE, None)
    for name, value in vars(module).items():
        if isinstance(value, Patch):
            attributes[name] = own = copy.copy(value)
            own.link = weakref.ref(replica)
            own.follow_replicas()
    return replica


class Handle:
    """What a conversion returns. It prints what was converted, and `remove()` undoes that."""

    def __init__(self, patches: Sequence[Patch], summary: str) -> None:
        self._patches, self._summary = list(patches), summary

    def remove(self) -> None:
        """Restores the model. A second call does nothing, and a copy of the model stays converted."""
        while self._patches:
            self._patches[-1].remove()
            self._patches.pop()

    def __repr__(self) -> str:
        return self._summary if any(each.call for each in self._patches) else "A conversion that has been removed"


def remove(model: nn.Module) -> None:
    """Undoes every conversion in `model`. It serves for a copy or a loaded model, which has no handle.

    Pass the whole of what was converted. A method that you have wrapped since is found only through `functools.wraps`.

    >>> from invtorch import convert
    >>> blocks = nn.Sequential(*(nn.TransformerEncoderLayer(16, 2, 32, norm_first=True) for _ in range(2)))
    >>> handle = convert.residual(blocks)
    >>> twin = copy.deepcopy(blocks)
    >>> remove(twin)
    >>> convert.residual(twin, bits=8)
    2 residual blocks, reversible with 8 bits per element and block
    """
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"`remove` takes the nn.Module that holds the converted layers, not a {type(model).__name__}. A handle has "
            "a `remove()` of its own."
        )
    # A shallow copy has the patches of the module that it was made from, and that one stays converted.
    for patch in [each for module in model.modules() for each in _live_patches(module) if each.link() is module]:
        patch.remove()


def apply(model: nn.Module, patches: Sequence[Patch], summary: str) -> Handle:
    """Applies all of `patches` to the modules of `model`, or none. It raises if any module is converted already."""
    for path, module in model.named_modules():
        if any(type(each) is Patch for each in _live_patches(module)):  # A subclass only serves such a patch.
            raise ValueError(
                f"{_name(module, path)} is already converted, and a model can be converted only once. A copy of a "
                "converted model is converted too. To convert it anew, first call `remove()` on the earlier handle, "
                "or `invtorch.convert.remove(model)`, which needs none. To convert another part of the model, pass "
                "only that part."
            )
    patched = {id(patch.module) for patch in patches}
    for path, module in model.named_modules():
        if id(module) in patched and isinstance(module, torch.jit.ScriptModule):
            raise TypeError(
                f"{_name(module, path)} is TorchScript, whose calls cannot be changed. Convert the model that it was "
                "made from."
            )
    handle = Handle(patches, summary)
    try:
        for patch in patches:
            vars(patch.module)[patch.name] = patch
            patch.follow_replicas()
    except BaseException:  # Ctrl-C
        handle.remove()
        raise
    return handle


def main_result(result: Any) -> Any:
    """What a converted module has returned, without a log-determinant or whatever else follows it."""
    return result[0] if isinstance(result, (tuple, list)) and result else result


def _live_patches(module: nn.Module) -> Iterator[Patch]:
    """Those in force. Another library may have moved one to another name, or wrapped it as `functools.wraps` does."""
    for value in vars(module).values():
        while callable(value):
            if isinstance(value, Patch) and value.call is not None:
                yield value
            value = value.hidden if isinstance(value, Patch) else getattr(value, "__dict__", {}).get("__wrapped__")


def _name(module: nn.Module, path: str) -> str:
    return f"{type(module).__name__} (at `{path}`)" if path else type(module).__name__
