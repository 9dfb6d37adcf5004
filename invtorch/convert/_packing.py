"""Stores small integers in as many bits as they have."""

import torch
from torch import Tensor


def _widths(bits: int) -> list[int]:
    """Fields that add up to `bits`, each of which divides a byte."""
    return [width for width in (8, 4, 2, 1) if bits & width]


def _shifts(width: int, like: Tensor) -> Tensor:
    return torch.arange(0, 8, width, dtype=torch.uint8, device=like.device).unsqueeze(1)


def pack(values: Tensor, bits: int) -> list[Tensor]:
    """Packs whole numbers below `2**bits`, for `bits` from 1 to 8."""
    rest = torch.nn.functional.pad(values.to(torch.uint8).flatten(), (0, -values.numel() % 8))
    fields = []
    for width in _widths(bits):
        first, *others = (rest & (2**width - 1)).view(8 // width, len(rest) * width // 8) << _shifts(width, rest)
        fields.append(sum(others, first))
        rest = rest >> width
    return fields


def unpack(fields: list[Tensor], bits: int, shape: torch.Size) -> Tensor:
    """The numbers that `pack` was given, as bytes."""
    parts, done = [], 0
    for width, field in zip(_widths(bits), fields, strict=True):
        parts.append(((field >> _shifts(width, field)) & (2**width - 1)).flatten() << done)
        done += width
    return sum(parts[1:], parts[0])[: shape.numel()].view(shape)
