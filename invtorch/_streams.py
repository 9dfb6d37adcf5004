"""The two streams of a coupling, and how a chain hands them from one coupling to the next."""

from typing import Any

import torch
from torch import Tensor, nn

from . import _engine


def join(first: Tensor, second: Tensor, dim: int, layer: nn.Module) -> Tensor:
    """Concatenates two streams that nobody else holds."""
    sizes, dtypes = [first.size(dim), second.size(dim)], (first.dtype, second.dtype)

    def function(first: Tensor, second: Tensor) -> Tensor:
        return torch.cat([first, second], dim)

    def inverse(joined: Tensor) -> list[Tensor]:
        return [part.to(dtype) for part, dtype in zip(joined.split(sizes, dim), dtypes, strict=True)]

    options = _engine.Options(layer, stateless=True, internal=True)
    return _engine.checkpoint(function, inverse, (first, second), {}, options)


class Relay:
    """The value between two layers of a chain.

    A run of couplings splits its input once and joins it once. A run of exact couplings may widen its
    streams, which get their dtype back at its end.
    """

    def __init__(self, value: Any) -> None:
        self.value = value
        self._coupling: Any = None  # whose streams `value` holds, in place of their concatenation
        self._dtypes: list[torch.dtype] = []  # from before the run of exact couplings

    def prepare(self, layer: Any) -> dict[str, bool]:
        """Brings `value` into the form for `layer`, or for the caller. Returns keywords for the layer."""
        is_coupling = layer is not None and hasattr(layer, "_takes_streams")
        takes_streams, is_exact = is_coupling and layer._takes_streams(), is_coupling and layer.exact
        continues = takes_streams and self._coupling is not None and self._coupling.dim == layer.dim
        if self._coupling is not None and not (continues and (is_exact or not self._dtypes)):
            self.value = join(self.value[0], self.value[1], self._coupling.dim, self._coupling)
            self._coupling = None
        if is_exact and not self._dtypes:
            self._dtypes = [tensor.dtype for tensor in _engine.tensors_in(self.value)]
        elif self._dtypes and not is_exact:
            dtypes, self._dtypes = iter(self._dtypes), []
            self.value = _engine.map_leaves(lambda tensor: tensor.to(next(dtypes)), self.value)
        is_in_place = not is_coupling and layer is not None and getattr(layer, "inplace", False)
        if is_in_place and torch.is_grad_enabled():  # the layer before needs its output
            self.value = _engine.map_leaves(torch.clone, self.value)
        if takes_streams and (self._coupling is not None or isinstance(self.value, Tensor)):
            self._coupling = layer
            return {"_streams": True}
        return {}
