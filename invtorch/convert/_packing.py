"""Stores small integers in as many bits as they have."""

import torch
from torch import Tensor


def _widths(bits: int) -> list[int]:
    """Fields that add up to `bits`, from the lowest bit up. Each divides a byte."""
    return [width for width in (8, 4, 2, 1) if bits & width]


def _shifts(width: int, like: Tensor) -> Tensor:
    return torch.arange(0, 8, width, dtype=torch.uint8, device=like.device).unsqueeze(1)


def pack(values: Tensor, bits: int) -> list[Tensor]:
    """Packs bytes below `2**bits`, for `bits` from 1 to 8."""
    values = torch.nn.functional.pad(values.flatten(), (0, -values.numel() % 8))
    fields, done = [], 0
    for width in _widths(bits):
        part = values if width == bits else (values >> done) & (2**width - 1)
        first, *others = part.view(8 // width, len(part) * width // 8) << _shifts(width, part)
        fields.append(sum(others, first))
        done += width
    return fields


def unpack(fields: list[Tensor], bits: int, shape: torch.Size) -> Tensor:
    """The bytes that `pack` was given."""
    values = None
    for width, field in reversed([*zip(_widths(bits), fields, strict=True)]):
        part = ((field >> _shifts(width, field)) & (2**width - 1)).flatten()
        values = part if values is None else part.add_(values, alpha=2**width)
    assert values is not None
    return values[: shape.numel()].view(shape)
