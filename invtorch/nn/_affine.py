"""The affine coupling."""

import math

import torch
from torch import Tensor

from ._coupling import Coupling, Subnetwork, Transform


def affine(stream: Tensor, output: Tensor, dim: int, clamp: float, reverse: bool) -> tuple[Tensor, Tensor]:
    """Scales and shifts `stream` by a subnetwork's `output`. Also returns each element's log-derivative."""
    log_scale, shift = output.to(torch.promote_types(output.dtype, stream.dtype)).chunk(2, dim)
    log_scale = torch.tanh(log_scale / clamp) * (-clamp if reverse else clamp)
    return (stream - shift) * log_scale.exp() if reverse else stream * log_scale.exp() + shift, log_scale


def require_clamp(clamp: float) -> float:
    if not 0 < clamp < math.inf:
        raise ValueError(f"`clamp` bounds the log-scale, so it must be positive and finite, not {clamp!r}.")
    return float(clamp)


class AffineCoupling(Coupling):
    """`y1 = x1 * exp(s) + t` with `(r, t) = f(x2)` and `s = clamp * tanh(r / clamp)`; then `y2` from `g(y1)`.

    Shapes: one tensor, split along `dim` with the larger half first, or the two streams. It returns the same
    form. Each subnetwork returns twice the channels of the stream that it updates, log-scale first. Without
    `g`, `y2 = x2`. `options` are those of `InvertibleModule`.

    Dinh et al., "Density estimation using Real NVP" (2017), arXiv:1605.08803.

    >>> layer = AffineCoupling(torch.nn.Linear(3, 6))
    >>> y, logdet = layer(torch.randn(5, 6), logdet=True)
    >>> y.shape, logdet.shape
    (torch.Size([5, 6]), torch.Size([5]))
    """

    _outputs_per_channel = 2

    def __init__(
        self, f: Subnetwork, g: Subnetwork | None = None, *, dim: int = 1, clamp: float = 2.0, **options: bool
    ) -> None:
        super().__init__(f, g, dim, **options)
        self.clamp = require_clamp(clamp)

    def _transform(self) -> Transform:
        dim, clamp = self.dim, self.clamp
        return lambda stream, output, reverse: affine(stream, output, dim, clamp, reverse)
