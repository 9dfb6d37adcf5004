"""A chain of layers."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import nn

from . import _context, _engine
from ._module import Composite, InvertibleModule, pass_through
from ._route import Route, zero_log_det


class InvertibleSequential(Composite):
    """A chain of layers that keeps the caller's input and frees all that follows.

    It is indexed and sliced like `nn.Sequential`, and has the same `state_dict`. Ordinary modules may sit in
    it: it then trains, but has no inverse. Clearing `invertible`, `checkpoint` or `check` on the chain does so
    for every layer in it.

    Args:
        layers: The layers, or one `OrderedDict` of them.
        keep_input: Keep the caller's input, exactly as it is. It is ignored if this chain is a layer of another.
        budget: The bytes of activations that it may keep, for its last layers, to skip recomputing them.
        tolerance: The error that a rebuilt input may have, relative to the chain's largest stream. Beyond it,
            backward recomputes the input from an earlier one, so the chain's own is kept, unless it comes from
            another chain with a tolerance.

    >>> import torch
    >>> from invtorch.nn import AdditiveCoupling
    >>> net = InvertibleSequential(*(AdditiveCoupling(nn.Linear(4, 4), nn.Linear(4, 4)) for _ in range(3)))
    >>> x = torch.randn(2, 8)
    >>> torch.allclose(net.inverse(net(x)), x, atol=1e-5)
    True
    """

    def __init__(
        self, *layers: Any, keep_input: bool = True, budget: float = 0, tolerance: float | None = None
    ) -> None:
        super().__init__(keep_input=keep_input)
        self.budget, self.tolerance = budget, tolerance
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

    @property
    def tolerance(self) -> float | None:
        # A chain that was stored before this option existed has no `_tolerance`, and may use the name for anything.
        if "tolerance" in self.__dict__:
            return cast(Any, self.__dict__["tolerance"])
        if "_tolerance" in self.__dict__:
            return self._tolerance
        try:
            return cast(Any, nn.Module.__getattr__(self, "tolerance"))  # a buffer, a parameter or a layer
        except AttributeError:
            return None

    @tolerance.setter
    def tolerance(self, value: float | None) -> None:
        _engine.require_tolerance(value)
        self.__dict__.pop("tolerance", None)
        self._tolerance = value

    def _tolerance_in_force(self) -> float | None:
        """None, if a stored chain has something under that name that the option would refuse."""
        try:
            _engine.require_tolerance(self.tolerance)
        except (TypeError, ValueError):
            return None
        return self.tolerance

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
        part.tolerance = self._tolerance_in_force()
        part.invertible, part.checkpoint, part.check = self.invertible, self.checkpoint, self.check
        part.training = self.training
        return part

    def __setitem__(self, index: int, layer: nn.Module) -> None:
        self._add(list(_engine.children(self))[index], layer)

    def _parts(self) -> list[Any]:
        return list(_engine.children(self).values())

    def _keeps_input(self, in_chain: bool) -> bool:
        return self.keep_input and not in_chain  # a chain around this one has no more use for the input

    def _add_parts(self, route: Route, context: dict[str, Any]) -> None:
        _context.refuse_unused(self, context)
        if route.wants_log_det or route.reverse:
            self._refuse_ordinary("log-determinant" if route.wants_log_det else "inverse")
        route.advance(route.args[0] if len(route.args) == 1 else route.args)
        if route.wants_log_det and route.log_det is None:
            route.log_det = zero_log_det(route.args[0])
        if not (route.recorder.is_recording and (self.budget or self.tolerance is not None)):
            return self._add_layers(route, context, None)
        budget = _engine.Budget(self.budget) if self.budget else None
        options = {"budget": budget, "tolerance": self._tolerance_in_force()}
        try:
            with _engine.scope(**{name: value for name, value in options.items() if value is not None}):
                return self._add_layers(route, context, budget)
        finally:
            if budget is not None:
                budget.settle()

    def _add_layers(self, route: Route, context: dict[str, Any], budget: _engine.Budget | None) -> None:
        layers = self._parts()
        dtypes: list[torch.dtype] = []  # from before a row of exact couplings, which may widen their streams
        for done, layer in enumerate(layers[::-1] if route.reverse else layers, 1):
            if budget is not None:
                budget.progress = done / len(layers)
            is_invertible = isinstance(layer, InvertibleModule)
            if is_invertible and layer._is_coupling and layer.exact:
                dtypes = dtypes or [tensor.dtype for tensor in _engine.tensors_in(route.value)]
            elif dtypes:
                route.narrow(dtypes)
                dtypes = []
            if not is_invertible and getattr(layer, "inplace", False) and torch.is_grad_enabled():
                route.join()
                route.advance(_engine.map_leaves(torch.clone, route.value))  # the layer before needs its output
            pass_through(layer, route, context and _context.select(layer, context), in_chain=True)
        if dtypes:
            route.narrow(dtypes)
        route.join()

    def _refuse_ordinary(self, what: str) -> None:
        for index, layer in enumerate(self._parts()):
            if not isinstance(_engine.uncompiled(layer), InvertibleModule):
                raise _engine.InversionError(
                    f"This chain has no {what}: its layer {index}, a {type(layer).__name__}, is not an "
                    "InvertibleModule. Take a slice without it, or give it an `inverse` method and wrap it in "
                    "`InvertibleWrapper`."
                )
