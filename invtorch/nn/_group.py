"""The additive coupling of any number of groups."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import _context
from .._module import Composite
from .._route import Route
from ._additive import _AdditiveHalf
from ._coupling import Half, Subnetwork
from ._exact import ExactHalf
from ._state import Device, HoldsSubnetworks


class _GroupStep(Half):
    """Updates one group. It takes the groups or their concatenation, and returns the groups."""

    def __init__(self, layer: Any, target: int, subnetwork: Any, count: int, route: Route) -> None:
        self.count = count
        super().__init__(layer, target, subnetwork, route.args, route)

    def _source(self, groups: Sequence[Tensor]) -> Tensor:
        """What the subnetwork reads."""
        return groups[self.target - 1] if self.target else sum(groups[2:], groups[1])

    def function(self, /, *inputs: Tensor, **context: Any) -> Any:
        groups = list(inputs[0].chunk(self.count, self.dim) if self.is_joined else inputs)
        if self.is_joined and self.is_dropped:  # a view would keep all of the input in memory
            groups = [group if index == self.target else group.clone() for index, group in enumerate(groups)]
        try:
            groups[self.target], _ = self.update(groups[self.target], self._source(groups), context)
        except (RuntimeError, IndexError) as error:
            self.add_shapes(error, groups[self.target], groups[self.target - 1])
            raise
        return tuple(groups)

    def inverse(self, /, *outputs: Tensor, **context: Any) -> Any:
        groups = list(outputs)
        groups[self.target] = self.undo(groups[self.target], self._source(groups), context).to(self.dtype)
        return torch.cat(groups, self.dim) if self.is_joined else groups

    def what_it_gets(self, stream: Tensor, other: Tensor) -> str:
        return (
            f"each of the {self.count} groups has shape {tuple(stream.shape)}, so subnetwork {self.target} must take "
            f"that shape and return it. The input is split along `dim={self.dim}`."
        )

    def wrong_shape(self, output: Any, expected: tuple[int, ...], stream: Tensor, other: Tensor) -> ValueError:
        found = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
        return ValueError(
            f"{type(self.layer).__name__}: each of the {self.count} groups has shape {tuple(expected)}, so subnetwork "
            f"{self.target} must return that shape, but it returned {found}."
        )


class _AdditiveStep(_GroupStep, _AdditiveHalf):
    pass


class _ExactStep(_GroupStep, ExactHalf):
    pass


class _Function(nn.Module):
    """Holds the place of a subnetwork that is no module."""

    def __init__(self, function: Subnetwork) -> None:
        super().__init__()
        self.function = function

    def extra_repr(self) -> str:
        return getattr(self.function, "__name__", "")


class GroupCoupling(HoldsSubnetworks, Composite):
    """`y_i = x_i + f_i(y_{i-1})` for the groups `x_1 .. x_n`, where `y_0 = x_2 + .. + x_n`.

    Shapes: one tensor, split along `dim` into equal groups, one for each subnetwork; or the groups themselves.
    It returns the same form. Each subnetwork returns the shape that it gets. A graph is context:
    `layer(x, edge_index=edge_index)`.

    It equals `GroupAddRev` of PyTorch Geometric, and loads its `state_dict`: the subnetworks are in `convs`.
    `exact` is as in `AdditiveCoupling`. `device` and `dtype` move the subnetworks. `options` are those of
    `InvertibleModule`.

    Li et al., "Training Graph Neural Networks with 1000 Layers" (2021), arXiv:2106.07476.

    >>> layer = GroupCoupling(*(nn.Linear(4, 4) for _ in range(3)))
    >>> layer(torch.randn(5, 12)).shape
    torch.Size([5, 12])
    """

    _is_coupling = _can_be_exact = True

    def __init__(
        self,
        *subnetworks: Subnetwork,
        dim: int = 1,
        exact: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
        **options: bool,
    ) -> None:
        super().__init__(**options)
        for index, each in enumerate(subnetworks):
            if not callable(each) or isinstance(each, nn.ModuleList):
                raise TypeError(
                    f"{type(self).__name__} takes one subnetwork for each group, but argument {index} is a "
                    f"{type(each).__name__}. Unpack a list, and pass options by keyword: "
                    f"`{type(self).__name__}(*subnetworks, dim=1)`."
                )
        if len(subnetworks) < 2:
            raise ValueError(
                f"{type(self).__name__} needs 2 subnetworks or more, one for each group, not {len(subnetworks)}: a "
                "group is updated from the others."
            )
        self.convs = nn.ModuleList(each if isinstance(each, nn.Module) else _Function(each) for each in subnetworks)
        self.dim, self.exact = operator.index(dim), exact
        self._move(device, dtype)

    def _parts(self) -> list[Any]:
        return [each.function if type(each) is _Function else each for each in self.convs]

    def _takes_parts(self, coupling: Any, count: int) -> bool:
        is_alike = isinstance(coupling, GroupCoupling) and coupling.dim == self.dim  # others may split unevenly
        return is_alike and count == len(self.convs) and self._is_stock()

    def _add_parts(self, route: Route, context: dict[str, Any]) -> None:
        _context.refuse_unused(self, context)
        subnetworks = list(enumerate(self._parts()))
        count, is_split = len(subnetworks), route.split_by is not None or len(route.args) == 1
        self._require_groups(route.args, count)
        kind = _ExactStep if self.exact else _AdditiveStep
        for target, subnetwork in subnetworks[::-1] if route.reverse else subnetworks:
            route.step(kind(self, target, subnetwork, count, route), _context.select(subnetwork, context))
        route.split_by = self if is_split else None

    def _require_groups(self, inputs: tuple[Any, ...], count: int) -> None:
        name = type(self).__name__
        are_alike = all(isinstance(each, Tensor) and each.shape == inputs[0].shape for each in inputs)
        if len(inputs) not in (1, count) or not are_alike:
            found = ", ".join(str(tuple(x.shape)) if isinstance(x, Tensor) else type(x).__name__ for x in inputs)
            raise TypeError(
                f"{name} takes one tensor, or {count} groups of one shape, but got {found or 'nothing'}. Pass context "
                "by keyword, as in `layer(x, edge_index=edge_index)`."
            )
        if len(inputs) == count:
            return
        shape = tuple(inputs[0].shape)
        if not -len(shape) <= self.dim < len(shape):
            raise ValueError(
                f"{name} splits its input along dimension {self.dim}, so it needs "
                f"{max(self.dim + 1, -self.dim)} dimensions or more, but the input has shape {shape}."
            )
        if (size := shape[self.dim]) % count or not size:
            below = size - size % count
            sizes = f"{below} or {below + count}" if below else str(count)
            counts = " or ".join([str(each) for each in range(2, size + 1) if size % each == 0][:4])
            raise ValueError(
                f"{name} splits dimension {self.dim} into {count} equal groups, one for each subnetwork, but the input "
                f"has shape {shape}. Use a size of {sizes} there" + (f", or {counts} subnetworks." if counts else ".")
            )

    def extra_repr(self) -> str:
        return f"dim={self.dim}" + (", exact=True" if self.exact else "")
