"""Stores small integers in as many bits as they have."""

from collections.abc import Sequence

import torch
from torch import Tensor


def _widths(bits: int) -> list[int]:
    """Fields that add up to `bits`, from the lowest bit up. Each divides a byte."""
    return [width for width in (8, 4, 2, 1) if bits & width]


def _join(parts: Sequence[Tensor], widths: Sequence[int]) -> Tensor:
    """Puts fields of these `widths` side by side in a byte, from the lowest bit up."""
    joined = parts[-1]
    for part, width in zip(parts[-2::-1], widths[-2::-1], strict=True):
        joined = part.add(joined, alpha=2**width)
    return joined


def _split(joined: Tensor, widths: Sequence[int]) -> list[Tensor]:
    parts = []
    for width in widths[:-1]:
        parts.append(joined & (2**width - 1))
        joined = joined >> width
    return [*parts, joined]


def pack(values: Tensor, bits: int) -> list[Tensor]:
    """Packs bytes below `2**bits`, for `bits` from 1 to 8. Each field is cut into rows that share their bytes."""
    values, widths = torch.nn.functional.pad(values.flatten(), (0, -values.numel() % 8)), _widths(bits)
    fields = zip(_split(values, widths), widths, strict=True)
    return [_join(field.tensor_split(8 // width), [width] * (8 // width)) for field, width in fields]


def unpack(packed: list[Tensor], bits: int, shape: torch.Size) -> Tensor:
    """The bytes that `pack` was given."""
    widths = _widths(bits)
    fields = [torch.cat(_split(each, [width] * (8 // width))) for each, width in zip(packed, widths, strict=True)]
    return _join(fields, widths)[: shape.numel()].view(shape)
