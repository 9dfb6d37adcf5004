"""Finds the layers of another library's normalizing flow, and converts each."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import nn

from .. import _engine
from ._layer import Layer, Subnetwork, as_it_is
from ._libraries import FrEIA, Nflows, Normflows
from ._patch import Handle, Patch, apply
from ._zuko import Zuko

_ADAPTERS = FrEIA, Zuko, Normflows, Nflows


def flow(model: nn.Module) -> Handle:
    """Makes a normalizing flow of FrEIA, zuko, normflows or nflows train in less memory, through its own methods.

    A layer whose inverse costs about one forward pass becomes invertible: backward rebuilds its input from its output.
    Where that is off by more than 1e-5 (1e-10 in float64), raises or gives NaN, backward recomputes the input from an
    earlier one. Any other layer (autoregressive, iterative or unknown) is checkpointed, and keeps only its input.

    Args:
        model: The flow, or any module that holds it. It is changed in place.

    Returns:
        A handle that prints which layers are which, and whose `remove()` restores the model.

    >>> import zuko
    >>> model = zuko.flows.RealNVP(features=4, transforms=8)
    >>> flow(model)
    8 invertible layers: 8 GeneralCouplingTransform
    >>> model().log_prob(torch.randn(16, 4)).mean().backward()
    """
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"`flow` takes the nn.Module that holds a flow's layers, not a {type(model).__name__}. In zuko, that is "
            "the flow itself, and not the distribution that a call of it returns."
        )
    if not (found := list(_layers_in(model))):
        raise TypeError(
            f"`flow` found no layer of FrEIA, zuko, normflows or nflows in this {type(model).__name__}, and knows no "
            "other library's. Wrap each layer that has an inverse in `invtorch.InvertibleWrapper`, or call it through "
            "`invtorch.invertible_checkpoint`. The layers of `invtorch.nn` need no conversion."
        )
    if sum(_has_weights(each.module) for each in found) < 2:  # Backward needs all of one layer's activations anyway.
        summary = "Left as it is: a flow needs two layers with weights to save any memory"
        return apply(model, [Patch(found[0].module, as_it_is)], summary)
    layers = Counter(found)
    outermost = [each for each in (found[0], found[-1]) if layers[each] == 1]  # not one that recurs inside the flow
    patches = [
        Patch(each.module, each.adapter(method, each.inverts, each in outermost), method)
        for each in layers
        for method in each.adapter.methods
    ]
    subnetworks = dict.fromkeys(part for each in layers if each.inverts for part in _subnetworks_of(each.module))
    return apply(model, [*patches, *map(Subnetwork, subnetworks)], _summary(list(layers)))


class _Found(NamedTuple):
    module: nn.Module
    adapter: type[Layer]
    inverts: bool


def _adapter_for(module: nn.Module) -> type[Layer] | None:
    return next((each for each in _ADAPTERS if each.base in each.names_of(type(module))), None)


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _layers_in(module: nn.Module) -> Iterator[_Found]:
    """The libraries' containers are layers too. They are told by what they hold: the layers that have the weights."""
    if (adapter := _adapter_for(module)) is not None and adapter.has_cheap_inverse(module):
        yield _Found(module, adapter, True)
        return
    inner = [each for child in _engine.children(module).values() if child is not None for each in _layers_in(child)]
    if adapter is None or any(_has_weights(each.module) or not _has_weights(module) for each in inner):
        yield from inner
    else:
        yield _Found(module, adapter, False)


def _subnetworks_of(layer: nn.Module) -> Iterator[nn.Module]:
    """Both directions of an invertible layer call these on the same values. TorchScript cannot be patched."""
    for child in layer.children():
        if _adapter_for(child) is not None or type(child).forward is nn.Module.forward:
            yield from _subnetworks_of(child)
        elif _has_weights(child) and not isinstance(child, torch.jit.ScriptModule):
            yield child


def _summary(layers: list[_Found]) -> str:
    lines = []
    for inverts, word in ((True, "invertible"), (False, "checkpointed")):
        counts = Counter(type(each.module).__name__ for each in layers if each.inverts is inverts)
        if total := counts.total():
            kinds = ", ".join(f"{count} {name}" for name, count in counts.items())
            lines.append(f"{total} {word} layer{'s' * (total > 1)}: {kinds}")
    return "\n".join(lines)
