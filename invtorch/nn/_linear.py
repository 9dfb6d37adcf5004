"""Learned linear maps. They opt out of autocast and of TF32, for an input that was rounded cannot be rebuilt."""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn

from .._engine import reasons
from .._module import InvertibleModule
from .._route import Route
from ._base import at_each_position, require_channels, require_positive, widen
from ._state import Device, HoldsPermutation


def without_autocast(x: Tensor) -> Any:
    kind = x.device.type
    is_on = kind != "meta" and torch.is_autocast_enabled(kind)
    return torch.autocast(kind, enabled=False) if is_on else contextlib.nullcontext()


def under_autocast_as(x: Tensor, weight: Tensor) -> Tensor:
    is_on = not x.is_meta and torch.is_autocast_enabled(x.device.type)
    return x.to(weight.dtype) if is_on and not x.is_complex() else x


def _products_are_rounded() -> bool:
    """Whether PyTorch may round the factors of a float32 product to TF32, or to less."""
    try:
        if torch.compiler.is_compiling():  # Dynamo can trace only this
            return torch.backends.cuda.matmul.allow_tf32
        return torch.get_float32_matmul_precision() != "highest"
    except RuntimeError:  # Both refuse to answer once `fp32_precision` has been set to something else.
        return True


def without_tf32(factor: Tensor) -> Tensor:
    """`factor`, in double precision if a product would round it. To switch TF32 off would affect every thread."""
    if factor.dtype in (torch.float32, torch.complex64) and _products_are_rounded() and not factor.is_mps:
        return factor.to(torch.complex128 if factor.is_complex() else torch.float64)
    return factor


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    wide = without_tf32(x) if x.dtype == weight.dtype else x
    if wide.dtype == x.dtype:
        return nn.functional.linear(x, weight, bias)
    return nn.functional.linear(wide, weight.to(wide.dtype), None if bias is None else bias.to(wide.dtype)).to(x.dtype)


def _random_orthonormal(like: Tensor) -> Tensor:
    """A matrix with orthonormal columns, in float32 at least. Unlike `nn.init.orthogonal_`, it may be complex."""
    q, r = torch.linalg.qr(torch.randn_like(widen(like), memory_format=torch.contiguous_format))
    return (q * r.diagonal().sgn()).contiguous()


def _eye_like(matrix: Tensor) -> Tensor:
    return torch.eye(matrix.size(0), dtype=matrix.dtype, device=matrix.device)


def _refined(inverse: Tensor, matrix: Tensor) -> Tensor:
    """One Newton step, which removes most of the rounding error that a solver leaves in a wide matrix."""
    return inverse.addmm(_eye_like(inverse).addmm(inverse, matrix, alpha=-1), inverse)


def invert(matrix: Tensor) -> Tensor:
    """The inverse, or for a tall matrix the left inverse."""
    if matrix.size(0) == matrix.size(1):  # `inv` and `pinv` would wait for the device, to check for errors
        return _refined(torch.linalg.inv_ex(matrix).inverse, matrix)
    if matrix.is_mps:  # which has had `qr` only lately
        return _refined(torch.linalg.pinv(matrix), matrix)
    q, r = torch.linalg.qr(matrix)
    return _refined(torch.linalg.solve_triangular(r, q.mH, upper=True), matrix)


class InvertibleLinear(InvertibleModule):
    """`y = x @ W.T + b`, inverted by least squares.

    Shapes: `(*, in_features)` to `(*, out_features)`, with `out_features >= in_features`. `W` starts with
    orthonormal columns; nothing but the loss keeps it from becoming singular, unlike that of `Conv1x1`. Only a
    square layer has a log-determinant. With a complex `dtype` it is `2 log |det W|`, that of the map on the real
    and imaginary parts. `options` are those of `InvertibleModule`.

    Saxe et al., "Exact solutions to the nonlinear dynamics of learning in deep linear neural networks" (2014),
    arXiv:1312.6120, for the orthogonal start.

    >>> layer, x = InvertibleLinear(3, 5), torch.randn(10, 3)
    >>> y = layer(x)
    >>> y.shape
    torch.Size([10, 5])
    >>> torch.allclose(layer.inverse(y), x, atol=1e-5)
    True
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
        **options: bool,
    ) -> None:
        super().__init__(**options)
        in_features, out_features = require_positive(self, in_features=in_features, out_features=out_features)
        if out_features < in_features:
            raise ValueError(
                f"InvertibleLinear needs out_features >= in_features: a map from {in_features} features to "
                f"{out_features} loses information."
            )
        self.in_features, self.out_features = in_features, out_features
        self.weight = nn.Parameter(torch.empty(out_features, in_features, device=device, dtype=dtype))
        self.bias = nn.Parameter(torch.empty(out_features, device=device, dtype=dtype)) if bias else None
        InvertibleLinear.reset_parameters(self)  # A subclass's version may need attributes that are not set yet.

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draws new orthonormal columns, and zeroes the bias."""
        self.weight.copy_(_random_orthonormal(self.weight))
        if self.bias is not None:
            self.bias.zero_()

    def _require_features(self, x: Tensor, features: int) -> None:
        if x.shape[-1:] != (features,):
            raise ValueError(
                f"InvertibleLinear expects {features} features in the last dimension, not shape {tuple(x.shape)}."
            )

    def function(self, x: Tensor) -> Tensor:
        self._require_features(x, self.in_features)
        weight = self.weight  # A parametrization computes it at every read.
        x = under_autocast_as(x, weight)
        with without_autocast(x):
            return _linear(x, weight, self.bias)

    def inverse(self, y: Tensor) -> Tensor:
        self._require_features(y, self.out_features)
        weight = self.weight
        y = under_autocast_as(y, weight)
        with without_autocast(y):
            matrix = invert(without_tf32(widen(weight))).to(weight.dtype)
            return _linear(y if self.bias is None else y - self.bias, matrix, None)

    def log_det(self, x: Tensor) -> Tensor:
        if self.in_features != self.out_features:
            raise ValueError(
                f"InvertibleLinear from {self.in_features} to {self.out_features} features is not square, so it "
                "has no determinant."
            )
        if x.ndim < 2:
            raise ValueError(f"A log-determinant is per sample, so it needs a batch, not shape {tuple(x.shape)}.")
        return at_each_position(torch.linalg.slogdet(widen(self.weight)).logabsdet, x, self.in_features)

    def _add_steps(self, route: Route, context: dict[str, Any]) -> None:
        if route.reverse and self.out_features > self.in_features:
            route.recorder.keep(route.args, reasons.PROJECTED)
        super()._add_steps(route, context)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, bias={self.bias is not None}"


class Conv1x1(HoldsPermutation, InvertibleModule):
    """`y[:, :, p] = W @ x[:, :, p]` at every position `p`, with a `W` that cannot become singular.

    `W = P L U`: a fixed permutation, a unit lower triangle, and an upper triangle whose diagonal is
    `sign * exp(log_scale)`. With `orthogonal=True`, `W` is a product of `channels` Householder reflections.
    Both start as a random orthogonal matrix.

    Shapes: `(N, channels, *)` to the same. `options` are those of `InvertibleModule`.

    Kingma and Dhariwal, "Glow" (2018), arXiv:1807.03039.

    >>> Conv1x1(4).check_inverse(torch.randn(2, 4, 8, 8))
    True
    >>> Conv1x1(4, orthogonal=True)(torch.randn(2, 4), logdet=True)[1]
    tensor([0., 0.])
    """

    _permutation_name = "permutation"
    sign: Tensor

    def __init__(
        self,
        channels: int,
        *,
        orthogonal: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
        **options: bool,
    ) -> None:
        super().__init__(**options)
        (channels,) = require_positive(self, channels=channels)
        self.channels, self.orthogonal = channels, orthogonal
        square = torch.empty(channels, channels, device=device, dtype=dtype)
        if orthogonal:
            self.reflections = nn.Parameter(square)
        else:
            self.register_buffer("permutation", torch.arange(channels, device=device))
            self.register_buffer("sign", square.new_empty(channels))
            self.triangles = nn.Parameter(square)
            self.log_scale = nn.Parameter(square.new_empty(channels))
        Conv1x1.reset_parameters(self)  # A subclass's version may need attributes that are not set yet.

    @property
    def permutation(self) -> Tensor:
        """A copy of `P`, as the row of `L U` that each row of `W` is. Assign to this attribute to change it."""
        return self._read_permutation()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draws a new orthogonal matrix."""
        if self.orthogonal:
            self.reflections.normal_()
            return
        permutation, lower, upper = torch.linalg.lu(_random_orthonormal(self.triangles))
        self._write_permutation(permutation.real.argmax(1))
        self.sign.copy_(upper.diagonal().sgn())
        self.triangles.copy_(lower.tril(-1) + upper.triu(1))
        self.log_scale.copy_(upper.diagonal().abs().log())

    def _matrix(self, inverse: bool) -> Tensor:
        solve = torch.linalg.solve_triangular
        parameter = without_tf32(widen(self.reflections if self.orthogonal else self.triangles))
        if self.orthogonal:  # the product of the reflections, in one solve
            eye = _eye_like(parameter)
            gram = parameter.conj() @ parameter.T
            squares = gram.diagonal().real.clamp_min(1e-30)  # a vector that decays to zero stops reflecting
            matrix = eye - parameter.T @ solve(gram.triu(1) + eye * squares / 2, parameter.conj(), upper=True)
            return matrix.mH if inverse else matrix
        below, upper = parameter.tril(-1), parameter.triu(1) + (self.sign * self.log_scale.exp()).diag()
        matrix = upper.addmm(below, upper)
        if inverse:
            lower_inverse = solve(below, _eye_like(below), upper=False, unitriangular=True)
            matrix = _refined(solve(upper, lower_inverse, upper=True), matrix)
        places = self._read_inverse_permutation()  # To read `permutation` would take two sorts.
        return torch.empty_like(matrix).index_copy(1 if inverse else 0, places, matrix)

    def _mix(self, x: Tensor, inverse: bool) -> Tensor:
        require_channels(self, x, self.channels)
        x = under_autocast_as(x, self.reflections if self.orthogonal else self.triangles)
        if not (x.is_floating_point() or x.is_complex()):
            raise TypeError(f"{type(self).__name__} needs a floating-point input, not {x.dtype}. Pass `x.float()`.")
        with without_autocast(x):
            wide = without_tf32(x)
            matrix = self._matrix(inverse).to(wide.dtype)
            if x.ndim == 2:
                return (wide @ matrix.T).to(x.dtype)
            return torch.bmm(matrix.expand(x.size(0), -1, -1), wide.flatten(2)).view(x.shape).to(x.dtype)

    def function(self, x: Tensor) -> Tensor:
        return self._mix(x, inverse=False)

    def inverse(self, y: Tensor) -> Tensor:
        return self._mix(y, inverse=True)

    def _log_det(self) -> Tensor:
        return (self.reflections.new_zeros(()) if self.orthogonal else self.log_scale.sum()).real

    def log_det(self, x: Tensor) -> Tensor:
        return at_each_position(self._log_det(), x, self.channels)

    def extra_repr(self) -> str:
        return f"{self.channels}, orthogonal={self.orthogonal}"
