"""The adapter for zuko, where a layer takes the condition and returns a `torch.distributions.Transform`."""

from __future__ import annotations

import copy
import functools
from typing import Any

from torch import Tensor, nn
from torch.distributions import Transform

from .. import _engine
from ._layer import Layer, Method, names

_CLOSED_FORM = names(
    "AdditiveTransform MonotonicAffineTransform MonotonicRQSTransform SignedPowerTransform SoftclipTransform "
    "CircularShiftTransform IdentityTransform PermutationTransform RotationTransform LULinearTransform "
    "AffineTransform ExpTransform SigmoidTransform SoftplusTransform TanhTransform"
)


class Zuko(Layer):
    package, base = "zuko", "LazyTransform"
    cheap = names("GeneralCouplingTransform ElementWiseTransform UnconditionalTransform")
    frugal = names("FFJTransform")

    @classmethod
    def has_cheap_inverse(cls, layer: nn.Module) -> bool:
        """Also asks about the transform that the user has chosen for the layer, since many invert by bisection."""
        build = getattr(layer, "univariate", getattr(layer, "f", None))
        while isinstance(build, functools.partial):
            build = build.func
        return super().has_cheap_inverse(layer) and getattr(build, "__name__", None) in _CLOSED_FORM

    def __call__(self, layer: nn.Module, original: Method, args: Any, kwargs: dict[str, Any]) -> Any:
        transform = original(*args, **kwargs)
        if _engine.has_cache(transform):  # A step would give it copies, which it would not find there.
            if self.ledger is not None:
                self.ledger.calls += 1  # or it would never see a whole pass
            return transform
        return ConvertedTransform(self, layer, transform, is_inverted=False)


class ConvertedTransform(Transform):
    """Stands in for `transform` or its inverse, and makes a step of each call."""

    def __init__(self, adapter: Zuko, layer: nn.Module, transform: Transform, is_inverted: bool) -> None:
        super().__init__()
        self._adapter, self._layer, self._transform, self._is_inverted = adapter, layer, transform, is_inverted
        self.bijective = transform.bijective
        sides = transform.domain, transform.codomain
        self.domain, self.codomain = reversed(sides) if is_inverted else sides

    def __call__(self, x: Tensor) -> Tensor:
        return self._run("__call__", x)

    def call_and_ladj(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self._run("call_and_ladj", x)

    def _run(self, method: str, x: Tensor) -> Any:
        if _engine.must_leave_graph():
            return _engine.outside_graph(self._run, method, x)
        there = functools.partial(_use, self._transform, self._is_inverted, method)
        back = functools.partial(_use, self._transform, not self._is_inverted, "__call__")
        return self._adapter.run(self._layer, there, back, (x,), {}, self._transform)

    @property
    def inv(self) -> Transform:
        return ConvertedTransform(self._adapter, self._layer, self._transform, not self._is_inverted)

    # The rest is the original's.

    @property
    def sign(self) -> int:
        return self._transform.sign

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return _use(self._transform, self._is_inverted, "log_abs_det_jacobian", x, y)

    def forward_shape(self, shape: Any) -> Any:
        return _use(self._transform, self._is_inverted, "forward_shape", shape)

    def inverse_shape(self, shape: Any) -> Any:
        return _use(self._transform, self._is_inverted, "inverse_shape", shape)

    def with_cache(self, cache_size: int = 1) -> Transform:
        return _use(self._transform, self._is_inverted, "with_cache", cache_size) if cache_size else self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._transform.inv if self._is_inverted else self._transform, name)

    def __repr__(self) -> str:
        return _use(self._transform, self._is_inverted, "__repr__")


def _use(transform: Any, is_inverted: bool, method: str, *args: Any) -> Any:
    """Calls a method of `transform` or its inverse, and leaves no reference cycle behind.

    A transform and its `inv` hold each other, and so their tensors until the garbage collector runs. Couplings and
    autoregressive layers make such a pair on every call, from what their `meta` returns.
    """
    used = [transform]
    if (meta := vars(transform).get("meta")) is not None:

        def noting_meta(x: Tensor) -> Transform:
            used.append(made := meta(x))
            return made

        transform = copy.copy(transform)
        transform.meta = noting_meta
        used.append(transform)
    try:
        return getattr(transform.inv if is_inverted else transform, method)(*args)
    finally:
        while used:
            _forget_inverses(used.pop())


def _forget_inverses(value: Any) -> None:
    if isinstance(value, (list, tuple)):
        for item in value:
            _forget_inverses(item)
    elif isinstance(value, Transform):
        _forget_inverses(_engine.forget_inverse(value))
