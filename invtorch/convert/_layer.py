"""Makes one call of another library's flow layer a step of the engine. The adapters share all of this.

The model's own loop calls the layers, so each call is a run of its own, which links up with the one before. Thus
nothing depends on which layers are called, in what order, or in which direction.
"""

from __future__ import annotations

import contextlib
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .. import _engine
from ._ledger import Ledger
from ._patch import Patch, main_result

Method = Callable[..., Any]
# Steep splines turn an error of 1e-4 in their input into one of tens of percent in the gradient.
_TOLERANCE, _DOUBLE_TOLERANCE = 1e-5, 1e-10


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


class Layer:
    """What a converted layer does in place of one of its methods. Stored models name the subclasses and attributes.

    A subclass is the adapter for one library.
    """

    package: str
    base: str  # the name of the class that the library's layers derive from
    methods: tuple[str, ...] = ("forward",)
    cheap: frozenset[str]  # the names of the classes whose inverse costs about one forward pass
    frugal: frozenset[str] = frozenset()  # and of those that would take more memory if they were checkpointed
    set_up_flag: str | None = None  # the buffer that is 0 until a first batch has set a layer's weights
    ledger: Ledger | None = None  # a layer that was stored without one stays converted

    def __init__(self, method: str, inverts: bool, is_outermost: bool, ledger: Ledger) -> None:
        """The outermost layers keep their inputs, since those may be the caller's."""
        self.method, self.inverts, self.is_outermost, self.ledger = method, inverts, is_outermost, ledger

    @classmethod
    def names_of(cls, kind: type) -> set[str]:
        """The names of `kind` and its bases, as far as they are the library's classes."""
        return {base.__name__ for base in kind.__mro__ if base.__module__.partition(".")[0] == cls.package}

    @classmethod
    def has_cheap_inverse(cls, layer: nn.Module) -> bool:
        """A subclass with a `forward` or an `inverse` of its own is an unknown layer."""
        modules = {getattr(type(layer), method).__module__ for method in cls.methods}
        is_unchanged = all(module.partition(".")[0] == cls.package for module in modules)
        return is_unchanged and not cls.cheap.isdisjoint(cls.names_of(type(layer)))

    def opposite(self, layer: nn.Module, original: Method) -> Method:
        """What undoes `original`, given its outputs and the same other arguments."""
        raise NotImplementedError

    def __call__(self, layer: nn.Module, original: Method, args: Any, kwargs: dict[str, Any]) -> Any:
        if not args:
            bound = inspect.signature(original).bind(**kwargs)
            args, kwargs = bound.args, bound.kwargs
        return self.run(layer, original, self.opposite(layer, original), args, kwargs)

    def run(self, layer: nn.Module, there: Method, back: Method, args: Any, kwargs: Any, *state: Any) -> Any:
        """Returns `there(*args, **kwargs)`, whose first argument is a tensor, or a list or tuple of them.

        `state` is whatever the two directions read, besides `layer` and their arguments.
        """
        given: Any = args[0] if args else None
        inputs = tuple(given) if type(given) in (list, tuple) else (given,)
        has_tensors = inputs and all(isinstance(each, Tensor) for each in inputs)
        if not (has_tensors and _engine.is_recording() and self._is_set_up(layer)):
            return there(*args, **kwargs)
        if self.ledger is not None and self.ledger.pays is None:
            self.ledger.settle()
        if (pays := self.ledger is None or self.ledger.pays) is False:
            _engine.note_plain_call(layer, _engine.reasons.GAINS_NOTHING)
            return there(*args, **kwargs)
        step = (_Inverted if self.inverts else _Checkpointed)(layer, there, back, given, state)
        step.is_measured = pays is None and inputs[0].numel() > 0
        context = {"args": args[1:], "kwargs": kwargs}
        # Without a `grad_fn`, nothing keeps alive the step that could recompute an input.
        is_detached = any(each.grad_fn is None for each in inputs)
        recorder = _engine.Recorder(True)
        with _engine.scope(tolerance=_DOUBLE_TOLERANCE if inputs[0].dtype is torch.float64 else _TOLERANCE):
            if not self.inverts:
                recorder.keep(inputs, _engine.reasons.NO_CHEAP_INVERSE)
            elif is_detached or self.is_outermost:
                recorder.keep(inputs, _engine.reasons.START_OF_FLOW)
            result = _engine.checkpoint(recorder, step, inputs, context, False, True)[1]
        if step.savings is not None and step.savings.is_typical and self.ledger is not None:
            self.ledger.enter(step.savings, sum(shape.numel() * dtype.itemsize for shape, dtype in step.forms))
        return result

    def _is_set_up(self, layer: nn.Module) -> bool:
        """Whether a first batch has set the weights. Until then, a replay would set them anew for good."""
        buffers = layer.named_buffers() if self.set_up_flag else ()
        return all(buffer.all() for name, buffer in buffers if name.rpartition(".")[2] == self.set_up_flag)


def unchanged(layer: nn.Module, original: Method, args: Any, kwargs: dict[str, Any]) -> Any:
    """Marks a layer as converted, and changes nothing. Stored models name this function."""
    return original(*args, **kwargs)


class _Step(_engine.FlowBijection):
    """One call of a layer. Its function returns the layer's outputs, and beside them all that the layer returned.

    The layer gets copies in both directions, since some change their input in place.
    """

    is_measured = False
    savings: _engine.Savings | None = None

    def __init__(self, layer: nn.Module, there: Method, back: Method, given: Any, state: tuple[Any, ...]) -> None:
        self.layer, self.there, self.back, self.code = layer, there, back, (layer, *state)
        self.takes, self.forms = type(given), _forms(given)

    def call(self, inputs: Any, args: Any, kwargs: Any) -> Any:
        result = self.there(_copies(self.takes, inputs), *args, **kwargs)
        self.returns = type(outputs := main_result(result))
        if self.is_measured:
            self.savings, self.is_measured = _engine.Savings(), False
        return outputs, result


class _Inverted(_Step):
    def function(self, *inputs: Tensor, args: Any, kwargs: Any) -> Any:
        with _reusing():
            outputs, result = self.call(inputs, args, kwargs)
        self.witness(inputs, None if result is outputs else result[1:])
        return outputs, result

    def inverse(self, *outputs: Tensor, args: Any, kwargs: Any) -> Any:
        with _reusing():
            inputs = main_result(self.back(_copies(self.returns, outputs), *args, **kwargs))
        if _forms(inputs) != self.forms and not torch.is_autocast_enabled(outputs[0].device.type):
            raise ValueError("The layer broadcast or promoted its input.")  # so backward recomputes that
        return inputs


class _Checkpointed(_Step):
    """A call without an inverse. Some such layers draw random numbers from NumPy, to estimate their log-determinant."""

    def function(self, *inputs: Tensor, args: Any, kwargs: Any) -> Any:
        with _same_numpy_draws():
            return self.call(inputs, args, kwargs)


def _copies(kind: type, tensors: Any) -> Any:
    return kind(each.clone() for each in tensors) if kind in (list, tuple) else tensors[0].clone()


def _forms(tensors: Any) -> list[Any]:
    return [(each.shape, each.dtype) for each in _engine.tensors_in(tensors)]


@contextlib.contextmanager
def _same_numpy_draws() -> Iterator[None]:
    random = sys.modules.get("numpy.random")
    then = _engine.remember(lambda: random and random.get_state())
    if random is None or then is None or not _engine.replaying():
        yield
        return
    now = random.get_state()
    try:
        random.set_state(then)
        yield
    finally:
        random.set_state(now)


class _Thread(threading.local):
    is_reusing = False  # whether either direction of an invertible layer is running as a step


_thread = _Thread()


@contextlib.contextmanager
def _reusing() -> Iterator[None]:
    before = _thread.is_reusing
    try:
        _thread.is_reusing = True
        yield
    finally:
        _thread.is_reusing = before


class Subnetwork(Patch):
    """Marks the calls of a subnetwork with `reuse`. Unlike other patches, it also works with gradients off, as they are
    in an inverse, and after its removal, which may come before backward. Stored models name this class.
    """

    __slots__ = ()

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module, _engine.reuse)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not _thread.is_reusing:
            return self.call_original(args, kwargs)
        result = _engine.reuse(self._unpatched, self.module, *args, **kwargs)
        # Several layers scale the result in place, and backward would have to compute it once more.
        return result.clone() if type(result) is Tensor else result

    def _unpatched(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """`module` tells the engine whose state the call reads."""
        return self.__wrapped__(*args, **kwargs)
