"""The additive coupling."""

from typing import Any

import torch
from torch import Tensor

from .._engine import reuse
from ._coupling import Coupling, Half, Subnetwork
from ._exact import ExactHalf
from ._state import Device


class _AdditiveHalf(Half):
    def update(self, stream: Tensor, other: Tensor, context: dict[str, Any]) -> tuple[Tensor, None]:
        output = reuse(self.subnetwork, other, **context)
        if not isinstance(output, Tensor) or output.shape != stream.shape:
            raise self.wrong_shape(output, stream.shape, stream, other)
        return stream - output if self.reverse else stream + output, None

    def undo(self, stream: Tensor, other: Tensor, context: dict[str, Any]) -> Tensor:
        output = reuse(self.subnetwork, other, **context)
        return stream + output if self.reverse else stream - output


class AdditiveCoupling(Coupling):
    """`y1 = x1 + f(x2)`, then `y2 = x2 + g(y1)`. Without `g`, `y2 = x2`.

    Shapes: one tensor, split along `dim` with the larger half first, or the two streams. It returns the same
    form. Each subnetwork returns the shape of the stream that it updates.

    With `exact=True` the streams lie on a fixed-point grid, so backward rebuilds them bit for bit. Streams of
    16 bits are then widened to float32, and an `InvertibleSequential` narrows them again at the end of the
    run. `device` and `dtype` move the subnetworks. `options` are those of `InvertibleModule`.

    Gomez et al., "The Reversible Residual Network" (2017), arXiv:1707.04585.

    >>> layer = AdditiveCoupling(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3))
    >>> layer(torch.randn(5, 6)).shape
    torch.Size([5, 6])
    >>> y1, y2 = layer(torch.randn(5, 3), torch.randn(5, 3))
    """

    _can_be_exact = True
    _half, _exact_half = _AdditiveHalf, ExactHalf

    def __init__(
        self,
        f: Subnetwork,
        g: Subnetwork | None = None,
        *,
        dim: int = 1,
        exact: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
        **options: bool,
    ) -> None:
        super().__init__(f, g, dim, device=device, dtype=dtype, **options)
        self.exact = exact
