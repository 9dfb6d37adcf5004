"""The base class of invertible layers, and a layer run the other way."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from . import _context, _engine
from ._compare import assert_rebuilt


def spread(outputs: Any) -> tuple[Any, ...]:
    """A layer's outputs, as the positional arguments of the next layer or of its inverse."""
    return tuple(outputs) if isinstance(outputs, (tuple, list)) else (outputs,)


def zero_log_det(like: Tensor) -> Tensor:
    return like.new_zeros(like.shape[:1])


class InvertibleModule(nn.Module):
    """A layer that frees its input after forward, and rebuilds it from its output in backward.

    Write `function` and `inverse`. For `layer(x, logdet=True)`, also write `log_det`.

    Args:
        invertible: False is ordinary checkpointing: the input is kept and the inside recomputed.
        checkpoint: False is plain autograd.
        keep_input: Keep this layer's input, exactly as it is.
        check: Compare each rebuilt input with a fingerprint of the original.

    >>> import torch
    >>> class Scale(InvertibleModule):
    ...     def __init__(self):
    ...         super().__init__()
    ...         self.log_scale = nn.Parameter(torch.zeros(3))
    ...     def function(self, x):
    ...         return x * self.log_scale.exp()
    ...     def inverse(self, y):
    ...         return y / self.log_scale.exp()
    >>> Scale().check_inverse(torch.randn(10, 3))
    True
    """

    def __init__(
        self,
        invertible: bool = True,
        checkpoint: bool = True,
        *,
        keep_input: bool = False,
        check: bool = True,
    ) -> None:
        super().__init__()
        self.invertible = invertible
        self.checkpoint = checkpoint
        self.keep_input = keep_input
        self.check = check

    @property
    def invertible(self) -> bool:
        """Whether the input is freed. Setting it sets `checkpoint`."""
        return self._invertible

    @invertible.setter
    def invertible(self, value: bool) -> None:
        self._invertible = bool(value)
        if value:
            self._checkpoint = True

    @property
    def checkpoint(self) -> bool:
        """Whether the inside is recomputed. Clearing it clears `invertible`."""
        return self._checkpoint

    @checkpoint.setter
    def checkpoint(self, value: bool) -> None:
        self._checkpoint = bool(value)
        if not value:
            self._invertible = False

    # What a subclass writes. They are typed loosely so that overrides may name their arguments.

    def function(self, *inputs: Any, **context: Any) -> Any:
        """The layer's map."""
        raise NotImplementedError(f"{type(self).__name__} must define `function(self, *inputs, **context)`.")

    def inverse(self, *outputs: Any, **context: Any) -> Any:
        """Takes what `function` returned, and returns one value for each of its positional arguments."""
        raise NotImplementedError(
            f"{type(self).__name__} must define `inverse(self, *outputs, **context)`, or set `invertible=False`."
        )

    def log_det(self, *inputs: Any, **context: Any) -> Tensor:
        """log |det J| of `function` at `inputs`, with one value per sample."""
        raise NotImplementedError(
            f"{type(self).__name__} has no log-determinant. For `logdet=True`, override "
            "`log_det(self, *inputs, **context)` to return log |det J| of `function`, one value per sample."
        )

    def function_and_log_det(self, *inputs: Any, **context: Any) -> tuple[Any, Tensor]:
        """Override this, and its twin below, in place of `log_det` when the two results share work."""
        return self.function(*inputs, **context), self.log_det(*inputs, **context)

    def inverse_and_log_det(self, *outputs: Any, **context: Any) -> tuple[Any, Tensor]:
        """The result of `inverse`, and log |det J| of `inverse`."""
        inputs = self.inverse(*outputs, **context)
        if type(self).log_det is InvertibleModule.log_det:
            return inputs, -self.function_and_log_det(*spread(inputs), **context)[1]
        return inputs, -self.log_det(*spread(inputs), **context)

    # What users call

    def forward(self, *inputs: Any, logdet: bool = False, _reverse: bool = False, **context: Any) -> Any:
        """Returns `function(*inputs, **context)`; with `logdet=True`, the pair of that and log |det J|."""
        if self._checkpoint and _engine.must_leave_graph():
            call = InvertibleModule.forward
            return _engine.outside_graph(call, self, *inputs, logdet=logdet, _reverse=_reverse, **context)
        # A chain keeps its caller's input, unless that caller is a chain and so has no more use for it.
        keep_input = not context.pop("_owned", False) and self.keep_input
        if self._invertible and self.check and not keep_input:
            return self._run(inputs, context, logdet, _reverse)
        flags = {"invertible": self._invertible, "checkpoint": self._checkpoint, "check": self.check}
        cleared = {name: False for name, flag in flags.items() if not flag}  # for the layers inside, too
        with _engine.scope(keep=inputs if keep_input else (), **cleared):
            return self._run(inputs, context, logdet, _reverse)

    def reversed(self) -> InvertibleModule:
        """A layer on the same parameters that runs the other way, and saves memory just the same."""
        return Reversed(self)

    def check_inverse(self, *inputs: Any, atol: float = 1e-5, rtol: float = 1e-3, **context: Any) -> bool:
        """Returns True if `inverse` gives `inputs` back, and raises `AssertionError` if not.

        It leaves the inputs, the layer and the random stream as they were.
        """
        try:
            rebuilt = _engine.round_trip(self.function, self.inverse, inputs, context, _engine.Options(self))
        except _engine.InversionError as error:
            raise AssertionError(str(error)) from None
        assert_rebuilt(type(self).__name__, inputs, rebuilt, atol, rtol)
        return True

    @staticmethod
    def pack(value: Any, is_tensor: bool = False) -> Any:
        """Wraps a lone tensor in a tuple. With `is_tensor=True`, also returns whether it was one."""
        packed = (value,) if isinstance(value, Tensor) else value
        return (packed, isinstance(value, Tensor)) if is_tensor else packed

    @staticmethod
    def do_require_grad(*values: Any, at_least_one: bool = True) -> bool:
        """Whether any of `values` (or all, with `at_least_one=False`) are tensors that require gradients."""
        flags = [isinstance(value, Tensor) and value.requires_grad for value in values]
        return any(flags) if at_least_one else all(flags)

    # What the library's own layers override

    def _keywords(self) -> _context.Keywords:
        return _context.keywords_of(self.function)

    def _run(self, inputs: tuple[Any, ...], context: dict[str, Any], logdet: bool, reverse: bool) -> Any:
        if reverse:
            function, inverse = self.inverse_and_log_det if logdet else self.inverse, self.function
        else:
            function, inverse = self.function_and_log_det if logdet else self.function, self.inverse
        has_no_inverse = type(self).inverse is InvertibleModule.inverse and "inverse" not in vars(self)
        if has_no_inverse and any(map(_engine.releases, _engine.tensors_in(inputs))):
            self.inverse()  # raises, before an input is lost
        result = _engine.checkpoint(function, inverse, inputs, context, _engine.Options(self, extra=logdet))
        if logdet and getattr(result[1], "shape", None) != inputs[0].shape[:1]:
            raise ValueError(
                f"{type(self).__name__} must give one log-determinant per sample: a tensor of shape "
                f"{tuple(inputs[0].shape[:1])}, not {tuple(getattr(result[1], 'shape', ()))}."
            )
        return result


class Composite(InvertibleModule):
    """A layer made of steps that are checkpointed one by one. It writes `_steps` and `_parts`."""

    def _steps(self, inputs: tuple[Any, ...], context: dict[str, Any], logdet: bool, reverse: bool) -> Any:
        raise NotImplementedError

    def _parts(self) -> list[Any]:
        """The layers or subnetworks that the steps hand context to."""
        raise NotImplementedError

    def _keywords(self) -> _context.Keywords:
        return _context.union_of(self._parts()) if self._is_stock() else super()._keywords()

    def _is_stock(self) -> bool:
        """False for a subclass with a map of its own, which the steps know nothing of."""
        return type(self).function is Composite.function and type(self).inverse is Composite.inverse

    def _run(self, inputs: tuple[Any, ...], context: dict[str, Any], logdet: bool, reverse: bool) -> Any:
        return (self._steps if self._is_stock() else super()._run)(inputs, context, logdet, reverse)

    def _plain(self, inputs: tuple[Any, ...], context: dict[str, Any], logdet: bool, reverse: bool) -> Any:
        with _engine.disabled():
            return self._steps(inputs, context, logdet, reverse)

    def function(self, *inputs: Any, **context: Any) -> Any:
        return self._plain(inputs, context, False, False)

    def inverse(self, *outputs: Any, **context: Any) -> Any:
        return self._plain(outputs, context, False, True)

    def log_det(self, *inputs: Any, **context: Any) -> Tensor:
        return self._plain(inputs, context, True, False)[1] if self._is_stock() else super().log_det(*inputs)

    def function_and_log_det(self, *inputs: Any, **context: Any) -> tuple[Any, Tensor]:
        if self._is_stock():
            return self._plain(inputs, context, True, False)
        return super().function_and_log_det(*inputs, **context)

    def inverse_and_log_det(self, *outputs: Any, **context: Any) -> tuple[Any, Tensor]:
        if self._is_stock():
            return self._plain(outputs, context, True, True)
        return super().inverse_and_log_det(*outputs, **context)


def _of_module(name: str) -> Any:
    return property(lambda self: getattr(self.module, name), lambda self, value: setattr(self.module, name, value))


class Reversed(Composite):
    """`module`, run the other way. It goes through `module(...)`, so hooks fire, and shares its options."""

    _invertible, _checkpoint = _of_module("_invertible"), _of_module("_checkpoint")
    keep_input, check = _of_module("keep_input"), _of_module("check")

    def __init__(self, module: InvertibleModule) -> None:
        nn.Module.__init__(self)
        self.module = module
        self.training = module.training

    def reversed(self) -> InvertibleModule:
        return self.module

    def _parts(self) -> list[Any]:
        return [self.module]

    def _steps(self, inputs: tuple[Any, ...], context: dict[str, Any], logdet: bool, reverse: bool) -> Any:
        return call_layer(self.module, inputs, context, logdet, not reverse)


def call_layer(layer: Any, inputs: tuple[Any, ...], context: dict[str, Any], logdet: bool, reverse: bool) -> Any:
    """Calls `layer` as a module, so that its hooks fire. A `forward` of its own knows only one direction."""
    if reverse and not has_stock_forward(layer):
        return InvertibleModule.forward(_engine.uncompiled(layer), *inputs, logdet=logdet, _reverse=True, **context)
    flags = {name: True for name, flag in (("logdet", logdet), ("_reverse", reverse)) if flag}
    result = layer(*inputs, **flags, **context)
    if logdet and not (isinstance(result, tuple) and len(result) == 2):
        raise TypeError(f"The `forward` of {type(layer).__name__} must pass `logdet` on, and return the pair it gets.")
    return result


def has_stock_forward(layer: nn.Module) -> bool:
    return type(_engine.uncompiled(layer)).forward is InvertibleModule.forward
