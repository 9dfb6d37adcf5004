"""A chain of layers."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

from torch import nn

from . import _context, _engine
from ._module import Composite, InvertibleModule, call_layer, has_stock_forward, spread, zero_log_det
from ._streams import Relay


class InvertibleSequential(Composite):
    """A chain of layers that keeps the caller's input and frees all that follows.

    It is indexed and sliced like `nn.Sequential`, and has the same `state_dict`. Ordinary modules may sit in
    it: it then trains, but has no inverse. Clearing `invertible`, `checkpoint` or `check` on the chain does so
    for every layer in it.

    Args:
        layers: The layers, or one `OrderedDict` of them.
        keep_input: Keep the caller's input, exactly as it is. It has no effect on a layer of another chain.
        budget: The bytes of activations that it may keep, for its last layers, to skip recomputing them.

    >>> import torch
    >>> from invtorch.nn import AdditiveCoupling
    >>> net = InvertibleSequential(*(AdditiveCoupling(nn.Linear(4, 4), nn.Linear(4, 4)) for _ in range(3)))
    >>> x = torch.randn(2, 8)
    >>> torch.allclose(net.inverse(net(x)), x, atol=1e-5)
    True
    """

    def __init__(self, *layers: Any, keep_input: bool = True, budget: float = 0) -> None:
        super().__init__(keep_input=keep_input)
        self.budget = budget
        is_named = len(layers) == 1 and isinstance(layers[0], OrderedDict)
        for name, layer in layers[0].items() if is_named else enumerate(layers):
            self._add(str(name), layer)

    @property
    def budget(self) -> float:
        return self._budget

    @budget.setter
    def budget(self, value: float) -> None:
        if isinstance(value, bool) or not isinstance(value, (int, float)):
            raise TypeError(f"budget is a number of bytes, such as 2**30, not {value!r}.")
        if not value >= 0:
            raise ValueError(f"budget is a number of bytes, 0 or more, not {value!r}.")
        self._budget = value

    def _add(self, name: str, layer: Any) -> None:
        if not isinstance(layer, nn.Module):
            raise TypeError(
                f"InvertibleSequential takes modules, but layer {name} is a {type(layer).__name__}. To pass a "
                "list of layers, unpack it: `InvertibleSequential(*layers)`."
            )
        self.add_module(name, layer)

    def append(self, layer: nn.Module) -> InvertibleSequential:
        number = len(self)
        while hasattr(self, str(number)):  # a slice keeps its layers' names
            number += 1
        self._add(str(number), layer)
        return self

    def __len__(self) -> int:
        return len(_engine.children(self))

    def __iter__(self) -> Iterator[Any]:
        return iter(_engine.children(self).values())

    def __getitem__(self, index: int | slice) -> Any:
        if not isinstance(index, slice):
            return self._parts()[index]
        layers = OrderedDict(list(_engine.children(self).items())[index])
        part = InvertibleSequential(layers, keep_input=self.keep_input, budget=self.budget)
        part.invertible, part.checkpoint, part.check = self.invertible, self.checkpoint, self.check
        part.training = self.training
        return part

    def __setitem__(self, index: int, layer: nn.Module) -> None:
        self._add(list(_engine.children(self))[index], layer)

    def _parts(self) -> list[Any]:
        return list(_engine.children(self).values())

    def _steps(self, inputs: tuple[Any, ...], context: dict[str, Any], logdet: bool, reverse: bool) -> Any:
        _context.refuse_unused(self, context)
        if logdet or reverse:
            self._refuse_ordinary("log-determinant" if logdet else "inverse")
        layers = list(enumerate(self._parts()))
        budget = _engine.Budget(self.budget) if self.budget and _engine.is_recording() else None
        total = zero_log_det(inputs[0]) if logdet else None
        relay = Relay(inputs[0] if len(inputs) == 1 else inputs)
        for done, (index, layer) in enumerate(layers[::-1] if reverse else layers, 1):
            if budget is not None:
                budget.progress = done / len(layers)
            with _engine.scope(index=index, **({} if budget is None else {"budget": budget})):
                keywords = {**_context.select(layer, context), **relay.prepare(layer)}
                if isinstance(layer, InvertibleSequential) and has_stock_forward(layer):
                    keywords["_owned"] = True
                relay.value = call_layer(layer, spread(relay.value), keywords, logdet, reverse)
                if logdet:
                    relay.value, total = relay.value[0], total + relay.value[1]
                if done == len(layers):
                    relay.prepare(None)
        if budget is not None:
            budget.keep_waiting()
        return (relay.value, total) if logdet else relay.value

    def _refuse_ordinary(self, what: str) -> None:
        for index, layer in enumerate(self._parts()):
            if not isinstance(_engine.uncompiled(layer), InvertibleModule):
                raise _engine.InversionError(
                    f"This chain has no {what}: its layer {index}, a {type(layer).__name__}, is not an "
                    "InvertibleModule. Take a slice without it, or wrap it in `InvertibleWrapper`."
                )
