"""How layers create, reset and store their parameters and buffers."""

from typing import Any

import torch
from torch import Tensor, nn

from .._engine import KeepsBufferDtype

Device = torch.device | str | int | None

_SPACING = 2**24


class HoldsSubnetworks(nn.Module):
    """A layer whose parameters and buffers all belong to the modules inside it."""

    def _move(self, device: Device, dtype: torch.dtype | None) -> None:
        if device is not None or dtype is not None:
            self.to(device=device, dtype=dtype)

    def reset_parameters(self) -> None:
        """Resets every module inside this layer that has a `reset_parameters` method."""
        for child in self.children():
            child.apply(_reset)  # This goes from the inside out, so a module has the last word on its parts.


def _reset(module: nn.Module) -> None:
    reset = getattr(module, "reset_parameters", None)
    only_repeats_the_walk = getattr(reset, "__func__", None) is HoldsSubnetworks.reset_parameters
    if reset is not None and not only_repeats_the_walk:
        reset()


def _spread(values: Tensor) -> Tensor:
    """The place of each value in sorted order, times the spacing. Whatever the values, the places are a permutation."""
    return values.argsort(stable=True).argsort() * _SPACING


def _has_lost_order(values: Tensor) -> bool:
    """Whether a cast has wrapped some of a stored permutation's values around, made them infinite, or merged them."""
    if values.is_meta or values.dtype is torch.int64:
        return False
    if values.dtype is torch.int32:
        return bool((values < 0).any())
    return not values.isfinite().all() or (values.itemsize < 4 and len(set(values.tolist())) < len(values))


class HoldsPermutation(KeepsBufferDtype):
    """A layer with a permutation in a buffer, stored so that it survives weight averaging.

    Averaging computes in floating point and truncates, so the average of 3 and 3 can come out as 2. The buffer
    therefore holds each index times 2**24, and only the order of its values matters. It holds integers because
    a cast to 16 bits would merge neighbouring floating-point values.

    A subclass names the buffer in `_permutation_name`, and gives it a property that returns `_read_permutation()`.
    """

    _permutation_name: str

    def _uncast_buffer(self) -> str:
        return self._permutation_name  # Its values would overflow in 16 bits.

    def _stored_permutation(self) -> Tensor:
        stored: Any = nn.Module.__getattr__(self, self._permutation_name)  # This looks past the property.
        return stored

    def _read_permutation(self) -> Tensor:
        return self._read_inverse_permutation().argsort()

    def _read_inverse_permutation(self) -> Tensor:
        """An average of two permutations can have ties, which stay in their order."""
        stored = self._stored_permutation()
        # ONNX has no stable sort, so an export breaks the ties beforehand, unless that would overflow.
        if torch.compiler.is_exporting() and (count := len(stored)) < 2**19:
            return (stored * count + torch.arange(count, device=stored.device)).argsort()
        return stored.argsort(stable=True)

    def _write_permutation(self, indices: Tensor) -> None:
        self._stored_permutation().copy_(_spread(indices))

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        # PyTorch also calls this for an assignment to the buffer.
        if name == self._permutation_name and tensor is not None:
            tensor = _spread(tensor)
        super().register_buffer(name, tensor, persistent)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        # The values may be plain indices or averages. They are spread before the copy can truncate them.
        key = prefix + self._permutation_name
        if isinstance(values := state_dict.get(key), Tensor):
            if _has_lost_order(values):
                raise ValueError(
                    f"The permutation `{key}` has overflowed or lost digits in {values.dtype}. When you cast a "
                    "state_dict, cast only its floating-point tensors."
                )
            state_dict[key] = _spread(values)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if hasattr(self, self._permutation_name):  # A pickle may hold plain indices.
            setattr(self, self._permutation_name, self._stored_permutation())
