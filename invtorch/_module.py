"""The base class of invertible layers, and a layer run the other way."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from . import _context, _engine
from ._compare import assert_rebuilt
from ._engine import spread
from ._overrides import depth_of, warn_if_skipped
from ._request import Request, waiting
from ._route import Route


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
            f"{type(self).__name__} must define `inverse(self, *outputs, **context)`. If it only ever runs forwards, "
            "you can set `invertible=False` instead."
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
        if type(self).log_det is InvertibleModule.log_det or self._has_stale_log_det:
            return inputs, -self.function_and_log_det(*spread(inputs), **context)[1]
        return inputs, -self.log_det(*spread(inputs), **context)

    # What users call

    def forward(self, *inputs: Any, logdet: bool = False, **context: Any) -> Any:
        """Returns `function(*inputs, **context)`; with `logdet=True`, the pair of that and log |det J|."""
        if self._checkpoint and _engine.must_leave_graph():
            return _engine.outside_graph(InvertibleModule.forward, self, *inputs, logdet=logdet, **context)
        reverse = in_chain = False
        if (request := waiting.request) is not None and request.layer is self:
            reverse, in_chain = request.take()
        route = Route(_engine.Recorder(self._checkpoint and _engine.is_recording(layer=self)), inputs, logdet, reverse)
        try:
            self._enter(route, context, in_chain)
            result = route.finish(inputs)
        except BaseException:
            route.recorder.abandon()
            raise
        finally:
            if reverse and request is not None and request.stays:
                waiting.request = request
        route.recorder.end_run()
        return result

    def reversed(self) -> InvertibleModule:
        """A layer on the same parameters that runs the other way, and saves memory just the same."""
        return Reversed(self)

    def check_inverse(self, *inputs: Any, atol: float = 1e-5, rtol: float = 1e-3, **context: Any) -> bool:
        """Returns True if `inverse` gives `inputs` back, and raises `AssertionError` if not.

        It leaves the inputs, the layer and the random stream as they were.
        """
        try:
            trip = _engine.round_trip(_engine.Bijection(self.function, self.inverse, self), inputs, context)
        except _engine.InversionError as error:
            raise AssertionError(str(error)) from None
        assert_rebuilt(type(self).__name__, inputs, trip, atol, rtol)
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

    _is_coupling = False
    _forward_keywords: frozenset[str] = frozenset()  # those that a subclass's own `forward` has defaults for
    _has_stale_log_det = False  # whether `function` and `function_and_log_det` were overridden after `log_det`

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls._forward_keywords = _context.optional_in(cls.forward) - {"logdet"}
        oldest = max(depth_of(cls, "function"), depth_of(cls, "function_and_log_det"))
        cls._has_stale_log_det = depth_of(cls, "log_det") > oldest

    def _keywords(self) -> _context.Keywords:
        return _context.keywords_of(self.function)

    def _keeps_input(self, in_chain: bool) -> bool:
        return self.keep_input

    def _takes_parts(self, coupling: Any, count: int) -> bool:
        """Whether it can take its input in the `count` parts that `coupling` left, without their being joined."""
        return False

    def _enter(self, route: Route, context: dict[str, Any], in_chain: bool) -> None:
        """Applies the layer's options around its steps. One that is cleared is cleared for the layers inside, too."""
        if route.split_by is not None and not self._takes_parts(route.split_by, len(route.args)):
            route.join()
        if (self.keep_input or not in_chain) and self._keeps_input(in_chain):
            route.recorder.keep(route.args)
        if self._invertible and self.check:
            return self._add_steps(route, context)
        cleared = {name: False for name, flag in (("invertible", self._invertible), ("check", self.check)) if not flag}
        with _engine.scope(**cleared) if self._checkpoint else _engine.disabled():
            self._add_steps(route, context)
            if not (in_chain and self._checkpoint):
                route.join()
        return None

    def _add_steps(self, route: Route, context: dict[str, Any]) -> None:
        inputs, logdet = route.args, route.wants_log_det
        if route.reverse:
            bijection = _engine.Bijection(self.inverse_and_log_det if logdet else self.inverse, self.function, self)
        else:
            bijection = _engine.Bijection(self.function_and_log_det if logdet else self.function, self.inverse, self)
        has_no_inverse = type(self).inverse is InvertibleModule.inverse and "inverse" not in self.__dict__
        if has_no_inverse and any(route.recorder.may_drop(each) for each in _engine.tensors_in(inputs)):
            self.inverse()  # raises, before an input is lost
        bijection.has_side_output = logdet
        result = route.recorder.step(bijection, inputs, context)
        if logdet and getattr(result[1], "shape", None) != inputs[0].shape[:1]:
            raise ValueError(
                f"{type(self).__name__} must give one log-determinant per sample: a tensor of shape "
                f"{tuple(inputs[0].shape[:1])}, not {tuple(getattr(result[1], 'shape', ()))}."
            )
        route.advance(result, logdet)


class Composite(InvertibleModule):
    """A layer made of steps that are checkpointed one by one. It writes `_add_parts` and `_parts`."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # A subclass with a map of its own does call such overrides.
        if cls.function is Composite.function and cls.inverse is Composite.inverse:
            names = "log_det", "function_and_log_det", "inverse_and_log_det"
            warn_if_skipped(cls, names, "make the change in a layer of its own, and chain the two")

    def _add_parts(self, route: Route, context: dict[str, Any]) -> None:
        raise NotImplementedError

    def _parts(self) -> list[Any]:
        """The layers or subnetworks that the steps hand context to."""
        raise NotImplementedError

    def _keywords(self) -> _context.Keywords:
        return _context.union_of(self._parts()) if self._is_stock() else super()._keywords()

    def _is_stock(self) -> bool:
        """False for a subclass with a map of its own, which the steps know nothing of."""
        return type(self).function is Composite.function and type(self).inverse is Composite.inverse

    def _add_steps(self, route: Route, context: dict[str, Any]) -> None:
        (self._add_parts if self._is_stock() else super()._add_steps)(route, context)

    def _plain(self, inputs: tuple[Any, ...], context: dict[str, Any], logdet: bool, reverse: bool) -> Any:
        with _engine.disabled():
            route = Route(_engine.Recorder(is_recording=False), inputs, logdet, reverse)
            self._add_parts(route, context)
            return route.finish(inputs)

    def function(self, *inputs: Any, **context: Any) -> Any:
        return self._plain(inputs, context, False, False)

    def inverse(self, *outputs: Any, **context: Any) -> Any:
        return self._plain(outputs, context, False, True)

    def log_det(self, *inputs: Any, **context: Any) -> Tensor:
        # An override that was written for a subclass's own map may build on this through `super()`.
        if self._is_stock() or depth_of(type(self), "log_det") <= depth_of(type(self), "function", "inverse"):
            return self._plain(inputs, context, True, False)[1]
        return super().log_det(*inputs)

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
    """`module`, run the other way. It shares the module's options, and the module's hooks fire."""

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

    def _enter(self, route: Route, context: dict[str, Any], in_chain: bool) -> None:
        self._add_parts(route, context, in_chain)  # the module applies the options

    def _add_parts(self, route: Route, context: dict[str, Any], in_chain: bool = False) -> None:
        route.reverse = not route.reverse
        pass_through(self.module, route, context, in_chain)
        route.reverse = not route.reverse


def pass_through(layer: Any, route: Route, context: dict[str, Any], in_chain: bool) -> None:
    """Takes `route` through any module. An invertible layer joins the run, unless someone would see its call."""
    # A TorchScript module's class has no `forward` to read.
    if getattr(type(layer), "forward", None) is InvertibleModule.forward and _engine.is_bare_call(layer):
        return layer._enter(route, context, in_chain)
    inner = _engine.uncompiled(layer)
    if route.reverse and type(inner).forward is not InvertibleModule.forward:
        # A `forward` of its own knows only one direction.
        return inner._enter(route, context and _context.bypassing_forward(inner, context), in_chain)
    route.join()
    route.recorder.end_run()
    keywords = {**context, "logdet": True} if route.wants_log_det else context
    if isinstance(inner, InvertibleModule) and (
        route.reverse or torch.is_grad_enabled() or waiting.request is not None
    ):
        result = Request(inner, route.reverse, in_chain).call(layer, *route.args, **keywords)
    else:
        result = layer(*route.args, **keywords)
    if route.wants_log_det and not (isinstance(result, tuple) and len(result) == 2):
        raise TypeError(f"The `forward` of {type(layer).__name__} must pass `logdet` on, and return the pair it gets.")
    return route.advance(result, route.wants_log_det)
