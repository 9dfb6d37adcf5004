"""The additive coupling."""

from torch import Tensor

from ._coupling import Coupling, Half, Subnetwork, Transform
from ._exact import ExactHalf


class AdditiveCoupling(Coupling):
    """`y1 = x1 + f(x2)`, then `y2 = x2 + g(y1)`. Without `g`, `y2 = x2`.

    Shapes: one tensor, split along `dim` with the larger half first, or the two streams. It returns the same
    form. Each subnetwork returns the shape of the stream that it updates.

    With `exact=True` the streams lie on a fixed-point grid, so backward rebuilds them bit for bit. Streams of
    16 bits are then widened to float32, and an `InvertibleSequential` narrows them again at the end of the
    run. `options` are those of `InvertibleModule`.

    Gomez et al., "The Reversible Residual Network" (2017), arXiv:1707.04585.

    >>> import torch
    >>> layer = AdditiveCoupling(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3))
    >>> layer(torch.randn(5, 6)).shape
    torch.Size([5, 6])
    >>> y1, y2 = layer(torch.randn(5, 3), torch.randn(5, 3))
    """

    def __init__(
        self,
        f: Subnetwork,
        g: Subnetwork | None = None,
        *,
        dim: int = 1,
        exact: bool = False,
        **options: bool,
    ) -> None:
        super().__init__(f, g, dim, **options)
        self.exact = exact

    def _half(self) -> type[Half]:
        return ExactHalf if self.exact else Half

    def _transform(self) -> Transform:
        return _add


def _add(stream: Tensor, output: Tensor, reverse: bool) -> tuple[Tensor, None]:
    return stream - output if reverse else stream + output, None
