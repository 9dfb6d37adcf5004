"""Finds out which modules use their frozen parameters as buffers (rule 6).

A spectral norm or a codebook often keeps its state in parameters that need no gradient. It writes them through
`.data`, which leaves their version as it was. So their values are compared around the module's first call in each mode.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..basics.layout import bits_of, is_dense, is_plain, memory_of
from ..checks.fingerprint import Summary, fetch
from .verdicts import WRITTEN, note


def frozen_among(parameters: dict[str, Any]) -> dict[str, Tensor]:
    """It leaves out the sparse ones, and those that sharding or offloading has emptied for now."""
    return {
        name: each
        for name, each in parameters.items()
        if each is not None and not (each.requires_grad or each.is_meta)
        if is_plain(each.detach()) and each.numel() and each.untyped_storage().nbytes() and is_dense(each)
    }


class _Checksum(Summary):
    """A wrapping sum of a tensor's bits. Unlike a fingerprint, it takes no memory, however large the tensor.

    The first element goes with it, since `roll` keeps the sum, and so can one change to every element.
    """

    def __init__(self, tensor: Tensor) -> None:
        bits = bits_of(tensor)
        self.form = tensor.shape, tensor.dtype
        self.pending = bits.sum(dtype=bits.dtype).view(1), bits.as_strided((1,), (1,)).clone()

    def take(self, numbers: list[float]) -> None:
        self.numbers, self.pending = numbers, None


class Frozen(NamedTuple):
    """A frozen parameter as it was at one moment."""

    parameter: Tensor
    values: Tensor
    memory: tuple[object, ...]  # equal for parameters that were tied then

    @staticmethod
    def of(parameter: Tensor) -> Frozen:
        return Frozen(parameter, parameter.clone(), memory_of(parameter))


class Probe:
    """Watches the `frozen` parameters of a module that has no verdict, during one call."""

    after: dict[str, _Checksum]

    def __init__(self, module: nn.Module, frozen: dict[str, Tensor], likely: Sequence[str]) -> None:
        """It copies the `likely` ones, in case the call writes those."""
        self.module, self.key, self.frozen = module, (id(module), module.training), frozen
        self.copies = {name: Frozen.of(frozen[name]) for name in likely}
        self.before = self.checksums()

    def checksums(self) -> dict[str, _Checksum]:
        return {name: _Checksum(each) for name, each in frozen_among(self.frozen).items()}

    def written(self) -> list[str]:
        """The names of those that the call wrote. Another shape or dtype is no write: offloading does that."""
        pairs = [(name, then, self.after[name]) for name, then in self.before.items() if name in self.after]
        return [name for name, then, now in pairs if then.form == now.form and then.numbers != now.numbers]


def give_verdicts(probes: Sequence[Probe]) -> None:
    """Ends the probes after their call, with one wait for the device."""
    for probe in probes:
        probe.after = probe.checksums()
    fetch(each for probe in probes for each in (*probe.before.values(), *probe.after.values()))
    for probe in probes:
        known = WRITTEN.get(probe.key, frozenset())  # A `reuse` call inside this one may have given a verdict.
        note(WRITTEN, probe.key, known.union(probe.written()), probe.module)
