"""How a tensor lies in memory, and how to make another one lie the same way."""

import re
from typing import Any

import torch
from torch import Tensor

from .. import private
from . import reasons
from .attributes import constants_of, with_attributes

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by their size in bytes
# The dtypes of quantized tensors, which have a scale too, and those below a byte, which PyTorch may be unable to copy
_OPAQUE = frozenset(
    each for name, each in vars(torch).items() if re.fullmatch(r"qu?int\d.*|u?int[1-7]|float4_.*", name)
)


class Emptied(Tensor):
    """The base class of a tensor whose storage the engine has emptied. Any use of its data would rebuild it."""


def is_plain(tensor: Tensor) -> bool:
    """Whether shape, strides and dtype say all that there is to say about the form of `tensor`."""
    if type(tensor) is not Tensor or tensor.layout is not torch.strided:
        return False
    return not (tensor.is_nested or tensor.dtype in _OPAQUE or tensor.is_conj() or tensor.is_neg())


def bits_of(tensor: Tensor) -> Tensor:
    """A view of a plain tensor as integers, which PyTorch can sum and compare."""
    real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return real.view(_INTEGERS[real.itemsize])


def are_equal(one: Tensor, other: Tensor) -> bool:
    try:
        return torch.equal(one, other)
    except NotImplementedError:  # for a few dtypes, such as complex32
        return torch.equal(bits_of(one), bits_of(other))


def memory_of(tensor: Tensor) -> tuple[object, ...]:
    """Equal for two tensors that are the same view of one storage. Unlike `is_set_to`, it works on every device."""
    return tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def in_memory_order(tensor: Tensor) -> Tensor:
    if 0 in tensor.stride():
        return tensor
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))


def is_dense(tensor: Tensor) -> bool:
    return tensor.is_contiguous() or in_memory_order(tensor).is_contiguous()


def is_dense_form(shape: torch.Size, stride: tuple[float, ...]) -> bool:
    """Whether a tensor of this form has each element of a block of memory exactly once."""
    expected = 1
    for step, size in sorted(zip(stride, shape, strict=True)):
        if size > 1 and step != expected:
            return False
        expected *= size
    return True


def fills_storage(tensor: Tensor) -> bool:
    """Whether `tensor` has each element of its storage exactly once."""
    return tensor.nbytes == tensor.untyped_storage().nbytes() > 0 and (tensor.is_contiguous() or is_dense(tensor))


def pin(tensor: Tensor, reason: str) -> None:
    """Marks a storage that must never be freed, for one of the `reasons`."""
    tensor.untyped_storage().invtorch_pinned = reason  # type: ignore[attr-defined]


def why_not_rebuild(tensor: Any) -> str | None:
    if not is_plain(tensor):
        return reasons.NOT_PLAIN
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return reasons.NOT_FLOATING
    return reasons.EXPANDED if 0 in tensor.stride() or not tensor.numel() else None


class Layout:
    """What decides which kernels run on a tensor, and what autograd saves. `stride` is None if it has none."""

    __slots__ = ("attributes", "dtype", "is_cut_off", "requires_grad", "shape", "stride")

    def __init__(self, tensor: Tensor) -> None:
        self.dtype, self.requires_grad = tensor.dtype, tensor.requires_grad
        self.is_cut_off = tensor.is_leaf and private.is_cut_off(tensor)
        self.stride = None
        if type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested:
            self.shape, self.stride = tensor.shape, tensor.stride()
        else:  # A subclass may not work without its Python attributes.
            self.attributes = constants_of(tensor) if tensor.__dict__ else {}

    def arrange(self, tensor: Tensor) -> Tensor:
        """The values of `tensor`, in this layout."""
        if tensor.dtype is not self.dtype:
            tensor = tensor.to(self.dtype)
        if self.stride is None or tensor.stride() == self.stride:
            return tensor
        if 0 in self.stride:
            return tensor.contiguous()
        return self.copy_of(tensor)

    def copy_of(self, tensor: Tensor) -> Tensor:
        assert self.stride is not None
        return tensor.new_empty_strided(self.shape, self.stride, dtype=self.dtype).copy_(tensor)

    def leaf(self, tensor: Tensor) -> Tensor:
        """The values of `tensor` in this layout, to replay a call on. It needs a gradient if forward's tensor did."""
        leaf = tensor.detach()
        if self.stride is None:
            leaf = self.arrange(leaf)
            if self.attributes:
                vars(leaf).update(self.attributes)
        elif leaf.dtype is not self.dtype or leaf.stride() != self.stride:
            leaf = self.arrange(leaf)
        if self.requires_grad:
            leaf.requires_grad = True
            if self.is_cut_off:
                with torch.no_grad():
                    return leaf.view_as(leaf)
        return leaf


class SharedLayout(Layout):
    """The layout of a tensor that a replay gets as one `alias` wherever it is passed, and not as several leaves.

    Code may ask whether two arguments are one object, as attention does with `query is key`, or read an attribute.
    """

    __slots__ = ("alias",)

    def __init__(self, tensor: Tensor, alias: Tensor) -> None:
        super().__init__(tensor)
        self.alias = alias

    def leaf(self, tensor: Tensor) -> Tensor:
        if self.alias.requires_grad is not self.requires_grad:  # the code has switched it
            self.alias = super().leaf(tensor)
        return self.alias


def alias_of(tensor: Tensor) -> Tensor:
    """What a replay sees in place of `tensor`: the same memory and constant attributes, without the graph."""
    alias = Layout(tensor).leaf(tensor) if tensor.requires_grad else tensor.detach()
    return with_attributes(alias, tensor) if tensor.__dict__ else alias
