"""The interface of MemCNN 1.5.2: `import invtorch.compat.memcnn as memcnn`."""

import copy
import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import _engine
from .._engine import reuse, spread

__all__ = [
    "AdditiveCoupling",
    "AffineAdapterNaive",
    "AffineAdapterSigmoid",
    "AffineCoupling",
    "InvertibleModuleWrapper",
    "ReversibleBlock",
    "create_coupling",
    "is_invertible_module",
]

Adapter = Callable[[nn.Module], nn.Module]


class InvertibleModuleWrapper(nn.Module):
    """Runs `fn` either way and frees the input, even with gradients off. A freed input is safe to read.

    Args:
        fn: A module with an `inverse` method.
        keep_input: Keep the input of `forward`.
        keep_input_inverse: Keep the input of `inverse`.
        num_bwd_passes: Has no effect: any number of backward passes works.
        disable: Run `fn` as plain autograd.
        preserve_rng_state: Has no effect: random numbers are always replayed.
        check: Compare each rebuilt input with a fingerprint of the original.
        strict: Raise `RuntimeError` if `fn` returns one of its own inputs.

    >>> block = InvertibleModuleWrapper(AdditiveCoupling(nn.Linear(3, 3)))
    >>> x = torch.randn(5, 6)
    >>> y = block(x)
    >>> torch.allclose(block.inverse(y), x, atol=1e-5)
    True
    """

    def __init__(
        self,
        fn: nn.Module,
        keep_input: bool = False,
        keep_input_inverse: bool = False,
        num_bwd_passes: int = 1,
        disable: bool = False,
        preserve_rng_state: bool = False,
        *,
        check: bool = True,
        strict: bool = False,
    ) -> None:
        super().__init__()
        self._fn: Any = fn
        self.keep_input, self.keep_input_inverse, self.disable = keep_input, keep_input_inverse, disable
        self.num_bwd_passes, self.preserve_rng_state = num_bwd_passes, preserve_rng_state
        self.check, self.strict = check, strict

    def forward(self, *xin: Any) -> Any:
        return self._run(xin, reverse=False)

    def inverse(self, *yin: Any) -> Any:
        return self._run(yin, reverse=True)

    def _run(self, inputs: tuple[Any, ...], reverse: bool) -> Any:
        if self.disable:
            outputs = (self._fn.inverse if reverse else self._fn)(*inputs)
        elif _engine.must_leave_graph():
            outputs = _engine.outside_graph(self._checkpoint, inputs, reverse)
        else:
            outputs = self._checkpoint(inputs, reverse)
        return outputs[0] if isinstance(outputs, tuple) and len(outputs) == 1 else outputs

    def _checkpoint(self, inputs: tuple[Any, ...], reverse: bool) -> Any:
        function, inverse = (self._fn.inverse, self._fn) if reverse else (self._fn, self._fn.inverse)
        keep = self.keep_input_inverse if reverse else self.keep_input
        recorder = _engine.Recorder(_engine.is_recording(not keep, self._fn), even_without_grad=not keep)
        outputs = _engine.checkpoint(
            recorder, _engine.Bijection(function, inverse, self._fn), inputs, {}, keep, self.check
        )
        if self.strict and _overlap(inputs, spread(outputs)):
            raise RuntimeError(
                f"`{type(self._fn).__name__}.{'inverse' if reverse else 'forward'}` returned its own input, which "
                "`strict=True` refuses. Return a clone, or leave `strict` off."
            )
        return outputs


class _Coupling(nn.Module):
    """`Fm` updates the first half from the second, then `Gm` the second from the first.

    It is plain autograd until a wrapper runs it.
    """

    def __init__(
        self,
        Fm: nn.Module,
        Gm: nn.Module | None = None,
        implementation_fwd: int = -1,
        implementation_bwd: int = -1,
        split_dim: int = 1,
    ) -> None:
        super().__init__()
        self.Gm = copy.deepcopy(Fm) if Gm is None else Gm  # first, for saved optimizer state goes by position
        self.Fm = Fm
        self.implementation_fwd, self.implementation_bwd = implementation_fwd, implementation_bwd
        self.split_dim = split_dim
        if (implementation_fwd, implementation_bwd) != (-1, -1):
            message = "`implementation_fwd` and `implementation_bwd` are deprecated, and have no effect."
            warnings.warn(message, DeprecationWarning, stacklevel=2)

    def forward(self, x: Tensor) -> Tensor:
        x1, x2 = self._halves(x, self.implementation_fwd)
        y1 = self._update(x1, reuse(self.Fm, x2))
        y2 = self._update(x2, reuse(self.Gm, y1))
        return torch.cat([y1, y2], self.split_dim)

    def inverse(self, y: Tensor) -> Tensor:
        y1, y2 = self._halves(y, self.implementation_bwd)
        x2 = self._undo(y2, reuse(self.Gm, y1))
        x1 = self._undo(y1, reuse(self.Fm, x2))
        return torch.cat([x1, x2], self.split_dim)

    def _halves(self, whole: Tensor, implementation: int) -> list[Tensor]:
        if implementation not in (-1, 0, 1):
            raise NotImplementedError(f"There is no implementation {implementation!r}: leave it at -1.")
        return [half.contiguous() for half in whole.chunk(2, self.split_dim)]  # a subnetwork may call `view`

    def _update(self, half: Tensor, output: Any) -> Tensor:
        raise NotImplementedError

    def _undo(self, half: Tensor, output: Any) -> Tensor:
        raise NotImplementedError


class AdditiveCoupling(_Coupling):
    """`y1 = x1 + Fm(x2)`, then `y2 = x2 + Gm(y1)`, on the two halves of `split_dim`.

    `Gm` defaults to a deep copy of `Fm`. To save memory, put it in an `InvertibleModuleWrapper`.
    """

    def _update(self, half: Tensor, output: Tensor) -> Tensor:
        return half + output

    def _undo(self, half: Tensor, output: Tensor) -> Tensor:
        return half - output


class AffineCoupling(_Coupling):
    """`y1 = x1 * s + t` with `s, t = Fm(x2)`, then `y2` likewise from `Gm(y1)`, on the two halves of `split_dim`.

    `Gm` defaults to a deep copy of `Fm`. `adapter` wraps each, to make `s` and `t` of a single output. To save
    memory, put it in an `InvertibleModuleWrapper`.
    """

    def __init__(
        self,
        Fm: nn.Module,
        Gm: nn.Module | None = None,
        adapter: Adapter | None = None,
        implementation_fwd: int = -1,
        implementation_bwd: int = -1,
        split_dim: int = 1,
    ) -> None:
        super().__init__(Fm, Gm, implementation_fwd, implementation_bwd, split_dim)
        if adapter is not None:
            self.Gm, self.Fm = adapter(self.Gm), adapter(self.Fm)

    def _update(self, half: Tensor, output: tuple[Tensor, Tensor]) -> Tensor:
        scale, shift = output
        return half * scale + shift

    def _undo(self, half: Tensor, output: tuple[Tensor, Tensor]) -> Tensor:
        scale, shift = output
        return (half - shift) / scale


class _Adapter(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.f = module


class AffineAdapterNaive(_Adapter):
    """The shift is `module(x)`, and the scale its exponential."""

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        shift = self.f(x)
        return shift.exp(), shift


class AffineAdapterSigmoid(_Adapter):
    """The shift is the even channels of `module(x)`, and the scale is `sigmoid(odd channels + 2)`."""

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        both = self.f(x)
        if both.size(1) % 2:
            raise ValueError(
                f"AffineAdapterSigmoid needs a shift and a scale for each channel, but got {both.size(1)} channels."
            )
        return (both[:, 1::2] + 2).sigmoid(), both[:, ::2]


def create_coupling(
    Fm: nn.Module,
    Gm: nn.Module | None = None,
    coupling: str = "additive",
    implementation_fwd: int = -1,
    implementation_bwd: int = -1,
    adapter: Adapter | None = None,
) -> AdditiveCoupling | AffineCoupling:
    """An "additive" or an "affine" coupling. Only the second uses `adapter`."""
    if coupling not in ("additive", "affine"):
        raise NotImplementedError(f"`coupling` is 'additive' or 'affine', not {coupling!r}.")
    if coupling == "affine":
        return AffineCoupling(Fm, Gm, adapter, implementation_fwd, implementation_bwd)
    return AdditiveCoupling(Fm, Gm, implementation_fwd, implementation_bwd)


class ReversibleBlock(InvertibleModuleWrapper):
    """A wrapper around `create_coupling(...)`. MemCNN deprecates it."""

    def __init__(
        self,
        Fm: nn.Module,
        Gm: nn.Module | None = None,
        coupling: str = "additive",
        keep_input: bool = False,
        keep_input_inverse: bool = False,
        implementation_fwd: int = -1,
        implementation_bwd: int = -1,
        adapter: Adapter | None = None,
    ) -> None:
        message = "ReversibleBlock is deprecated: put a coupling in an InvertibleModuleWrapper."
        warnings.warn(message, DeprecationWarning, stacklevel=2)
        fn = create_coupling(Fm, Gm, coupling, implementation_fwd, implementation_bwd, adapter)
        super().__init__(fn, keep_input, keep_input_inverse)


def is_invertible_module(
    module_in: nn.Module,
    test_input_shape: Sequence[int] | Sequence[Sequence[int]],
    test_input_dtype: torch.dtype = torch.float32,
    atol: float = 1e-6,
    random_seed: int = 42,
    *,
    strict: bool = False,
) -> bool:
    """Whether the module and its `inverse` undo each other, on uniform noise of the given shape or shapes.

    It leaves the module and the random stream as they were, except that it initialises a lazy module. A module
    that returns its own input gets a warning; with `strict=True`, here or on its wrapper, it gets False.

    >>> is_invertible_module(AdditiveCoupling(nn.Linear(3, 3)), (5, 6))
    True
    """
    module: Any = module_in
    if isinstance(module_in, InvertibleModuleWrapper):
        module, strict = module_in._fn, strict or module_in.strict
    if not hasattr(module, "inverse"):
        return False
    device = next(itertools.chain(module.parameters(), module.buffers()), torch.empty(0)).device
    generator = torch.Generator("cpu").manual_seed(random_seed)
    inputs = [
        torch.rand(shape, generator=generator, dtype=test_input_dtype, device="cpu").to(device)
        for shape in _shapes(test_input_shape)
    ]
    if any(map(nn.parameter.is_lazy, module.state_dict(keep_vars=True).values())):
        module(*(each.clone() for each in inputs))  # initialisation cannot be undone, so it comes first
    with _engine.sandbox(module, *inputs), _engine.disabled(), torch.no_grad():
        outputs = spread(module(*inputs))
        rebuilt = spread(module.inverse(*outputs))
        if not (_agree(rebuilt, inputs, atol) and _agree(spread(module(*rebuilt)), outputs, atol)):
            return False
    if strict and (_overlap(inputs, outputs) or _overlap(outputs, rebuilt)):
        return False
    doubts = []
    if not all(tensor.any() for tensor in (*inputs, *outputs)):
        doubts.append("An input or output is all zeros, which proves little. Try another `random_seed`.")
    for name, taken, returned in (("forward", inputs, outputs), ("inverse", outputs, rebuilt)):
        if len(set(map(id, returned))) < len(returned):
            doubts.append(f"Two results of `{name}` share the same tensor.")
        if _overlap(taken, returned):
            doubts.append(f"An argument and a result of `{name}` share the same tensor, which cannot be freed.")
    for doubt in doubts:
        warnings.warn(doubt, UserWarning, stacklevel=2)
    return True


def _shapes(given: Any) -> Sequence[Sequence[int]]:
    for shapes in ([given], given):
        if isinstance(shapes, (tuple, list)) and all(
            isinstance(shape, (tuple, list)) and all(isinstance(size, int) for size in shape) for shape in shapes
        ):
            return shapes
    raise ValueError(f"`test_input_shape` is a tuple of integers, or a tuple of such tuples, not {given!r}.")


def _agree(actual: Sequence[Tensor], expected: Sequence[Tensor], atol: float) -> bool:
    return len(actual) == len(expected) and all(
        (a.shape, a.dtype) == (b.shape, b.dtype) and torch.allclose(a, b, atol=atol)
        for a, b in zip(actual, expected, strict=True)
    )


def _overlap(inputs: Sequence[Any], outputs: Sequence[Any]) -> bool:
    return any(x is y for x in inputs for y in outputs if isinstance(y, Tensor))
