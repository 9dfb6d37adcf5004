"""Finds the layers of another library's normalizing flow, and converts each."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import nn

from .. import _engine
from ._layer import Layer, Subnetwork, unchanged
from ._ledger import Ledger
from ._libraries import FrEIA, Nflows, Normflows
from ._patch import Handle, Patch, apply
from ._zuko import Zuko

_ADAPTERS = FrEIA, Zuko, Normflows, Nflows
_INVERTIBLE, _CHECKPOINTED, _UNCHANGED = "invertible", "checkpointed", "unchanged"


def flow(model: nn.Module) -> Handle:
    """Makes a normalizing flow of FrEIA, zuko, normflows or nflows train in less memory, through its own methods.

    A layer whose inverse costs about one forward pass becomes invertible: backward rebuilds its input from its output.
    Where that is off by more than 1e-5 (1e-10 in float64), raises or gives NaN, backward recomputes the input from an
    earlier one. Any other layer (autoregressive, iterative or unknown) is checkpointed, and keeps only its input.
    Layers are left unchanged where that would take more memory than they do, and so is the whole flow if the first
    training step shows that.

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
            "`invtorch.invertible_checkpoint`. If it returns `(y, logdet)`, hold it in an `InvertibleModule` instead, "
            "whose `function` and `inverse` return only the values, and whose `function_and_log_det` returns the pair. "
            "The layers of `invtorch.nn` need no conversion."
        )
    if _is_too_shallow(found):
        found = [each._replace(fate=_UNCHANGED) for each in found]
    return apply(model, _patches(found), _summary(found))


class _Found(NamedTuple):
    module: nn.Module
    adapter: type[Layer]
    fate: str


def _adapter_for(module: nn.Module) -> type[Layer] | None:
    return next((each for each in _ADAPTERS if each.base in each.names_of(type(module))), None)


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _layers_in(module: nn.Module) -> Iterator[_Found]:
    """Yields each layer and its fate. A container has a layer's class too, but its inner layers have the weights."""
    if (adapter := _adapter_for(module)) is not None and adapter.has_cheap_inverse(module):
        yield _Found(module, adapter, _INVERTIBLE)
        return
    inner = [each for child in _engine.children(module).values() if child is not None for each in _layers_in(child)]
    if adapter is None or any(_has_weights(each.module) or not _has_weights(module) for each in inner):
        yield from inner
    else:
        is_frugal = not adapter.frugal.isdisjoint(adapter.names_of(type(module)))
        yield _Found(module, adapter, _UNCHANGED if is_frugal else _CHECKPOINTED)


def _subnetworks_of(layer: nn.Module) -> Iterator[nn.Module]:
    """The modules that both directions of a layer call on the same values. TorchScript cannot be patched."""
    for child in layer.children():
        if isinstance(child, torch.jit.ScriptModule):
            continue
        if _adapter_for(child) is not None or type(child).forward is nn.Module.forward:  # a layer, or a list
            yield from _subnetworks_of(child)
        elif _has_weights(child):
            yield child


def _is_too_shallow(found: list[_Found]) -> bool:
    """Whether the flow has too few layers to gain from a conversion.

    Backward needs all of one layer's activations anyway, and a few layers without subnetworks save less than they cost.
    """
    weighted = [each.module for each in found if each.fate != _UNCHANGED and _has_weights(each.module)]
    with_subnetworks = [layer for layer in weighted if list(_subnetworks_of(layer))]
    return len(with_subnetworks) < 2 and len(weighted) < 8


def _patches(found: list[_Found]) -> list[Patch]:
    patches: list[Patch] = []
    subnetworks: list[nn.Module] = []
    ledger = Ledger(sum(each.fate != _UNCHANGED for each in found))
    for each, count in Counter(found).items():
        if each.fate == _UNCHANGED:
            patches.append(Patch(each.module, unchanged))
            continue
        inverts, is_outermost = each.fate == _INVERTIBLE, count == 1 and each in (found[0], found[-1])
        for method in each.adapter.methods:
            patches.append(Patch(each.module, each.adapter(method, inverts, is_outermost, ledger), method))
        subnetworks += _subnetworks_of(each.module) if inverts else ()
    return [*patches, *map(Subnetwork, dict.fromkeys(subnetworks))]


def _summary(found: list[_Found]) -> str:
    lines = []
    for fate in (_INVERTIBLE, _CHECKPOINTED, _UNCHANGED):
        counts = Counter(type(each.module).__name__ for each in dict.fromkeys(found) if each.fate == fate)
        if total := counts.total():
            reason = ", where a conversion would save no memory" * (fate == _UNCHANGED)
            kinds = ", ".join(f"{count} {name}" for name, count in counts.items())
            lines.append(f"{total} {fate} layer{'s' * (total > 1)}{reason}: {kinds}")
    return "\n".join(lines)
