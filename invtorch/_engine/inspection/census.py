"""Counts the memory that a forward pass leaves for backward."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import private
from ..basics.layout import is_plain


class Census:
    """Adds up the bytes of tensors, and counts each storage once."""

    def __init__(self, given: Sequence[Tensor]) -> None:
        """`given` were there before, and do not count."""
        self.given = given
        self._storages: dict[int, Any] = {}
        for tensor in given:
            self.count(tensor)

    def count(self, tensor: Tensor) -> int:
        """The bytes that `tensor` adds."""
        if inner := private.inner_tensors(tensor):
            return sum(map(self.count, inner))
        if not is_plain(tensor := tensor.detach()) or id(storage := tensor.untyped_storage()) in self._storages:
            return 0
        self._storages[id(storage)] = storage
        return storage.nbytes()

    def of_plain_autograd(self, report: Callable[[int], None]) -> Any:
        """A context under which the bytes of each tensor that is saved outside a step go to `report`."""

        def pack(tensor: Tensor) -> Tensor:
            report(self.count(tensor))
            return tensor.detach()

        return torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor)
