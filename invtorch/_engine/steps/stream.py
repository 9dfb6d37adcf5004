"""A tensor at the edge of a run, which one run may return and another take (rules 3 and 4)."""

from __future__ import annotations

import weakref
from typing import Any

from torch import Tensor

from .. import private
from ..checks.fingerprint import Fingerprint
from ..errors import modified


class Stream:
    """Holds the tensor's values, or once they are dropped, the step that can rebuild them.

    At most one run drops a stream. A run that returns one of its inputs hands the same stream on.
    """

    fingerprint: Fingerprint | None = None
    is_kept = False  # no run may drop it
    kept_because: str | None = None  # until `diagnose` has been told
    is_rounded = False  # it has been rebuilt, and not bit for bit
    rebuilder: Any = None  # the first `Step` of the run that dropped it
    gauge: Any = None  # of the run that returned it to the caller
    maker: tuple[weakref.ref[Any], int] | None = None  # under a tolerance: the run's `Lineage`, and which output
    # The caller's tensor, and the `Vacancy` if its storage was emptied
    original: weakref.ref[Tensor] | None = None
    vacancy: weakref.ref[Any] | None = None

    def __init__(self, tensor: Tensor) -> None:
        self.value: Tensor | None = tensor.detach()  # detached, because the graph holds the steps and so this
        self.version = private.version(tensor)

    def keep(self, reason: str | None) -> None:
        self.is_kept, self.kept_because = True, reason

    def is_here(self) -> bool:
        """Whether it has its values. It takes them from the caller's tensor if that lives on intact."""
        if self.value is None and self.original is not None:
            tensor = self.original()
            if type(tensor) is Tensor and tensor.untyped_storage().nbytes() and private.version(tensor) == self.version:
                self.value = tensor.detach()
        return self.value is not None

    def read(self, layer: Any, what: str) -> Tensor:
        assert self.value is not None
        if private.version(self.value) != self.version:
            raise modified(layer, what)
        return self.value

    def put(self, rebuilt: Tensor, judge: Any) -> Tensor:
        """Takes what the inverse made, and returns the values to go on with: the caller's own, if they are here."""
        if self.original is not None:
            if self.vacancy is not None and (vacancy := self.vacancy()) is not None:
                vacancy.offer(rebuilt, judge)
            self.value = self.vacancy = None
            if self.is_here():
                return self.value  # type: ignore[return-value]
            self.original = None
        self.value, self.version = rebuilt, private.version(rebuilt)
        return rebuilt

    def forget(self) -> None:
        """Drops the values again, if they can be rebuilt."""
        if self.rebuilder is not None:
            self.value = None
