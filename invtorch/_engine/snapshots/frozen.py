"""Finds out which modules use their frozen parameters as buffers (rule 6).

A spectral norm or a codebook often keeps its state in parameters that need no gradient. It writes them through
`.data`, which leaves their version as it was. So their values are compared around the module's first call in each mode.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..basics.layout import is_plain
from ..checks.fingerprint import Summary, fetch

# Whether a module leaves them alone, by its id and its `training` flag, for as long as it lives
VERDICTS: dict[tuple[int, bool], bool] = {}
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by their size in bytes


def frozen_among(parameters: dict[str, Any]) -> dict[str, Tensor]:
    """It leaves out the sparse ones, and those that sharding or offloading has emptied for now."""
    return {
        name: each
        for name, each in parameters.items()
        if each is not None and not (each.requires_grad or each.is_meta)
        if is_plain(each.detach()) and each.untyped_storage().nbytes()
    }


class _Checksum(Summary):
    """A wrapping sum of a tensor's bits. Unlike a fingerprint, it takes no memory, however large the tensor."""

    def __init__(self, tensor: Tensor) -> None:
        real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
        bits = real.view(_INTEGERS[real.itemsize])
        self.dtype, self.pending = tensor.dtype, (bits.sum(dtype=bits.dtype).view(1),)

    def take(self, numbers: list[float]) -> None:
        self.numbers, self.pending = numbers, None


class Probe:
    """Watches the `frozen` parameters of a module that has no verdict, during one call."""

    after: dict[str, _Checksum]

    def __init__(self, module: nn.Module, frozen: dict[str, Tensor], copies: dict[str, Tensor]) -> None:
        """`copies` has the values of some of them, in case the call writes those."""
        self.module, self.key, self.frozen, self.copies = module, (id(module), module.training), frozen, copies
        self.before = self.checksums()

    def checksums(self) -> dict[str, _Checksum]:
        return {name: _Checksum(each) for name, each in frozen_among(self.frozen).items()}

    def written(self) -> list[str]:
        """The names of those that the call wrote. A cast is no write."""
        pairs = [(name, then, self.after[name]) for name, then in self.before.items() if name in self.after]
        return [name for name, then, now in pairs if then.dtype is now.dtype and then.numbers != now.numbers]


def give_verdicts(probes: Sequence[Probe]) -> None:
    """Ends the probes after their call, with one wait for the device."""
    for probe in probes:
        probe.after = probe.checksums()
    fetch(each for probe in probes for each in (*probe.before.values(), *probe.after.values()))
    for probe in probes:
        weakref.finalize(probe.module, VERDICTS.pop, probe.key, None)
        VERDICTS[probe.key] = (
            VERDICTS.get(probe.key, True) and not probe.written()
        )  # A `reuse` call may have given one.
