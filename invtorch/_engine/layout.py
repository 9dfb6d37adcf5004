"""How a tensor lies in memory, and how to make another one lie the same way."""

from typing import Any

import torch
from torch import Tensor

from . import private, reasons


class Emptied(Tensor):
    """The base class of a tensor whose storage the engine has emptied. Any use of its data would rebuild it."""


def is_plain(tensor: Tensor) -> bool:
    """Whether shape, strides and dtype say all that there is to say about the form of `tensor`."""
    if type(tensor) is not Tensor or tensor.layout is not torch.strided:
        return False
    return not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())


def in_memory_order(tensor: Tensor) -> Tensor:
    if 0 in tensor.stride():
        return tensor
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))


def is_dense(tensor: Tensor) -> bool:
    return tensor.is_contiguous() or in_memory_order(tensor).is_contiguous()


def is_dense_form(shape: torch.Size, stride: tuple[int, ...]) -> bool:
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


def why_not_rebuild(tensor: Any) -> str | None:
    if not is_plain(tensor):
        return reasons.NOT_PLAIN
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return reasons.NOT_FLOATING
    return reasons.EXPANDED if 0 in tensor.stride() or not tensor.numel() else None


class Layout:
    """What decides which kernels run on a tensor, and what autograd saves. `stride` is None if it has none."""

    __slots__ = ("dtype", "is_cut_off", "requires_grad", "shape", "stride")

    def __init__(self, tensor: Tensor) -> None:
        self.dtype, self.requires_grad = tensor.dtype, tensor.requires_grad
        self.is_cut_off = tensor.is_leaf and private.is_cut_off(tensor)
        self.stride = None
        if type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested:
            self.shape, self.stride = tensor.shape, tensor.stride()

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
        tensor = tensor.detach()
        if tensor.dtype is not self.dtype or (self.stride is not None and tensor.stride() != self.stride):
            tensor = self.arrange(tensor)
        if self.requires_grad:
            tensor.requires_grad = True
            if self.is_cut_off:
                with torch.no_grad():
                    return tensor.view_as(tensor)
        return tensor


class SharedLayout(Layout):
    """Of a tensor that a call reaches in more than one way, such as by two arguments, or as an input and as context.

    In a replay all of them lead to one `stand_in`, since code may ask whether `query is key`, as attention does.
    """

    __slots__ = ("stand_in",)

    def __init__(self, tensor: Tensor, stand_in: Tensor) -> None:
        super().__init__(tensor)
        self.stand_in = stand_in

    def leaf(self, tensor: Tensor) -> Tensor:
        return self.stand_in if self.stand_in.requires_grad is self.requires_grad else super().leaf(tensor)


def stand_in_for(tensor: Tensor) -> Tensor:
    """What a replay sees in place of `tensor`: the same memory and Python attributes, without the graph."""
    return with_attributes(Layout(tensor).leaf(tensor), tensor)


def with_attributes(alias: Tensor, tensor: Tensor) -> Tensor:
    """`detach` leaves them behind, and with them the lengths in a `CausalBias`, for one."""
    if attributes := tensor.__dict__:
        alias.__dict__ = attributes | alias.__dict__
    return alias
