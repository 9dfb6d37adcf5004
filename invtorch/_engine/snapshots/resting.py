"""The buffers of a module in evaluation mode, which calls leave alone and so need not copy each time (rule 6)."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from .. import private
from ..basics import reasons
from ..basics.layout import pin

_known = WeakIdKeyDictionary()  # by module


class Resting:
    """A module's buffers, copied once. A replay reads the buffers themselves, or the copies if one has changed.

    BatchNorm changes its statistics without moving their versions, but its counter gives it away. That is why a
    module's buffers rest together.
    """

    def __init__(self, buffers: dict[str, Any], copies: dict[str, Tensor]) -> None:
        """`copies` leaves out the large buffers. Those are only watched, like weights."""
        self.buffers, self.copies = buffers, copies
        self.tensors = [each for each in buffers.values() if each is not None]
        self.large = [each for name, each in buffers.items() if each is not None and name not in copies]
        self.conditions = list(map(private.condition, self.tensors))

    def remember(self, module: nn.Module) -> None:
        # `swap_tensors` refuses a tensor that has a weak reference. So each is known by its id and its storage.
        links = [(id(each), weakref.ref(each.untyped_storage())) for each in self.tensors]
        _known[module] = links, self.conditions, self.copies
        for each in self.tensors:
            pin(each, reasons.BUFFER)

    @staticmethod
    def of(module: nn.Module, buffers: dict[str, Any]) -> Resting | None:
        """The module's resting buffers, or None unless an earlier call has left these very tensors as they are now."""
        if module.training or module not in _known:
            return None
        links, conditions, copies = _known[module]
        resting = Resting(buffers, copies)
        found = [(id(each), each.layout is torch.strided and each.untyped_storage()) for each in resting.tensors]
        if found != [(number, link()) for number, link in links]:
            return None
        return resting if resting.conditions == conditions else None

    def has_changed(self) -> bool:
        return list(map(private.condition, self.tensors)) != self.conditions

    def put_back(self) -> None:
        """Gives the module clones of the copies, if a buffer has changed. That is undone after the replay."""
        if self.has_changed():
            self.buffers.update({name: copy.clone() for name, copy in self.copies.items()})
