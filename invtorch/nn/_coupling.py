"""What couplings share: two streams, and half-steps that each update one from the other."""

import operator
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _context, _engine
from .._module import Composite
from .._route import Route
from ._base import sum_per_sample
from ._state import Device, HoldsSubnetworks

Subnetwork = Callable[..., Tensor]


class Half(_engine.Bijection):
    """One call of one half-step. It is a step of its own, so one subnetwork's activations live at a time.

    It takes the two streams or their concatenation, and returns the streams.
    """

    is_trusted = True

    def __init__(self, layer: Any, target: int, subnetwork: Any, inputs: tuple[Tensor, ...], route: Route) -> None:
        self.layer, self.target, self.reverse = layer, target, route.reverse
        self.subnetwork = subnetwork
        self.dim = layer.dim  # as it is now, for the replay too
        self.is_joined = len(inputs) == 1
        replaced = inputs[0 if self.is_joined else target]
        self.dtype = replaced.dtype
        self.is_dropped = (self.is_joined or self.is_lossless) and route.recorder.may_drop(replaced)  # if it matters

    def update(self, stream: Tensor, other: Tensor, context: dict[str, Any]) -> tuple[Tensor, Any]:
        """The new stream, and the log-derivative of each element if there is one."""
        raise NotImplementedError

    def undo(self, stream: Tensor, other: Tensor, context: dict[str, Any]) -> Tensor:
        raise NotImplementedError

    def function(self, /, *inputs: Tensor, **context: Any) -> Any:
        streams = list(inputs[0].chunk(2, self.dim) if self.is_joined else inputs)
        target, other = self.target, 1 - self.target
        if self.is_joined and self.is_dropped:
            streams[other] = streams[other].clone()  # a view would keep all of the input in memory
        try:
            streams[target], log_derivative = self.update(streams[target], streams[other], context)
        except (RuntimeError, IndexError) as error:
            self.add_shapes(error, streams[target], streams[other])
            raise
        return (tuple(streams), sum_per_sample(log_derivative)) if self.has_side_output else tuple(streams)

    def inverse(self, /, *outputs: Tensor, **context: Any) -> Any:
        streams = list(outputs)
        stream = self.undo(streams[self.target], streams[1 - self.target], context)
        streams[self.target] = stream if stream.dtype == self.dtype else stream.to(self.dtype)
        return torch.cat(streams, self.dim) if self.is_joined else streams

    def note_left_plain(self, reason: str) -> None:
        if reason is _engine.reasons.CHANGED_ARGUMENT:
            warnings.warn(
                f"{type(self.layer).__name__}: a subnetwork changes its input in place, as a leading "
                "`ReLU(inplace=True)` does. So the layer saves no memory. If that overwrites a stream, it is not "
                "invertible either, and with `exact=True` it may compute something else under `no_grad`. Use "
                "`inplace=False`.",
                _engine.InversionWarning,
                stacklevel=2,
            )

    def add_shapes(self, error: Exception, stream: Tensor, other: Tensor) -> None:
        """A subnetwork that was built for the whole width fails inside PyTorch, whose message knows of no split."""
        if type(error) in (RuntimeError, IndexError) and not _engine.replaying():
            error.args = (f"{error}\n{type(self.layer).__name__}: {self.what_it_gets(stream, other)}",)

    def what_it_gets(self, stream: Tensor, other: Tensor) -> str:
        return (
            f"`{'fg'[self.target]}` gets one of the two streams, of shape {tuple(other.shape)}, to update the one of "
            f"shape {tuple(stream.shape)}."
        )

    def wrong_shape(self, output: Any, expected: tuple[int, ...], stream: Tensor, other: Tensor) -> ValueError:
        found = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
        is_tuple, is_uneven = isinstance(output, (tuple, list)), not self.is_joined and stream.shape != other.shape
        return ValueError(
            f"{type(self.layer).__name__}: given a stream of shape {tuple(other.shape)}, `{'fg'[self.target]}` must "
            f"return shape {tuple(expected)} to update the one of shape {tuple(stream.shape)}, but it returned {found}."
            + (" To pass an auxiliary loss out, append it to a list that the subnetwork takes by keyword." * is_tuple)
            + (" If the layer's second argument is a condition, pass it by keyword." * is_uneven)
        )


class Coupling(HoldsSubnetworks, Composite):
    """`f` updates the first stream from the second, then `g` the second from the first."""

    exact = False
    _is_coupling = True
    _half: type[Half]
    _exact_half: type[Half]

    def __init__(
        self,
        f: Subnetwork,
        g: Subnetwork | None,
        dim: int,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
        **options: bool,
    ) -> None:
        super().__init__(**options)
        if not callable(f) or not (g is None or callable(g)):
            raise TypeError(
                f"{type(self).__name__} takes subnetworks, but `f` is a {type(f).__name__} and `g` a "
                f"{type(g).__name__}."
            )
        self.f, self.g, self.dim = f, g, operator.index(dim)
        self._move(device, dtype)

    def _takes_parts(self, coupling: Any, count: int) -> bool:
        return coupling.dim == self.dim and count == 2 and self._is_stock()

    def _parts(self) -> list[Any]:
        return [self.f] if self.g is None else [self.f, self.g]

    def _add_parts(self, route: Route, context: dict[str, Any]) -> None:
        if context:
            _context.refuse_unused(self, context)
        if route.split_by is None:
            self._require_streams(route.args)
        is_split, kind = (
            route.split_by is not None or len(route.args) == 1,
            self._exact_half if self.exact else self._half,
        )
        halves = [(0, self.f), (1, g)] if (g := self.g) is not None else [(0, self.f)]
        for target, subnetwork in reversed(halves) if route.reverse else halves:
            route.step(
                kind(self, target, subnetwork, route.args, route), context and _context.select(subnetwork, context)
            )
        route.split_by = self if is_split else None

    def _require_streams(self, inputs: tuple[Any, ...]) -> None:
        if len(inputs) not in (1, 2) or not all(isinstance(each, Tensor) for each in inputs):
            found = ", ".join(type(each).__name__ for each in inputs)
            raise TypeError(
                f"{type(self).__name__} takes one tensor or two streams, but got ({found}). Pass context by keyword."
            )
        if len(inputs) == 1 and not (-inputs[0].ndim <= self.dim < inputs[0].ndim and inputs[0].size(self.dim) > 1):
            raise ValueError(
                f"{type(self).__name__} splits its input in two along dimension {self.dim}, but the input has "
                f"shape {tuple(inputs[0].shape)}."
            )

    def extra_repr(self) -> str:
        return f"dim={self.dim}" + (", exact=True" if self.exact else "")
