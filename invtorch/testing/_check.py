"""Searches for the smallest input on which a layer breaks a law."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import hypothesis
import torch
from hypothesis import HealthCheck, Phase, Verbosity
from hypothesis import strategies as st
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from .. import _engine
from .._module import InvertibleModule
from .._wrapper import InvertibleWrapper
from ._laws import LAWS, Broken, Trial, sizes_of
from ._strategies import MAX_BATCH, Shape, arguments

_MAY_BE_ROUNDING = Broken, AssertionError  # The second is an `assert` of the layer's own.


def check_module(
    module: nn.Module,
    *shapes: Shape | st.SearchStrategy[Any],
    context: Mapping[str, Any] | None = None,
    min_value: float = -10,
    max_value: float = 10,
    atol: float = 1e-5,
    rtol: float = 1e-4,
    settings: hypothesis.settings | None = None,
) -> None:
    """Tests a module's round trip, its gradients and, if it has one, its log-determinant.

    Raises `AssertionError` with the broken law and the smallest input that breaks it. An error that goes away
    in float64 is rounding, and passes. The module and the random stream are left as they were.

    Args:
        module: An `InvertibleModule`, or any module with `forward` and `inverse`.
        shapes: A shape or a strategy for each input. Every `None` in the same dimension is the same size.
        context: Keyword arguments. Strategies, and shapes with a `None`, are drawn; the rest is passed as it is.
        min_value: The least value drawn for a shape.
        max_value: The greatest.
        atol: The absolute tolerance.
        rtol: The relative tolerance.
        settings: For hypothesis. The default is its current profile.

    >>> from invtorch.nn import Conv1x1
    >>> check_module(Conv1x1(4), (None, 4))
    """
    module = _engine.uncompiled(module)
    if not isinstance(module, nn.Module) or not callable(getattr(module, "inverse", None)):
        raise TypeError(
            f"check_module takes a module with an `inverse` method, not a {type(module).__name__}. For a pair of "
            "functions, use `check_function`."
        )
    if not shapes:
        raise TypeError("Give a shape or a strategy for each input, such as (None, 4).")
    if not (atol >= 0 and rtol >= 0):
        raise ValueError(f"Tolerances are 0 or more, not atol={atol} and rtol={rtol}.")
    if not isinstance(settings, (hypothesis.settings, type(None))):
        raise TypeError(f"`settings` must be a `hypothesis.settings(...)`, not a {type(settings).__name__}.")
    layer = module if isinstance(module, InvertibleModule) else InvertibleWrapper(module)
    name = module.name if isinstance(module, _Pair) else type(module).__name__
    if any(map(nn.parameter.is_lazy, _held(layer))):
        raise ValueError(f"{name} has lazy parameters. Call it once before you check it.")
    candidates = [*layer.parameters(), *(each for each in _held(layer) if each.ndim)]
    like = next((each for each in candidates if each.is_floating_point()), None)
    examples = arguments(shapes, context or {}, like, min_value, max_value)

    def trials(batch: int | None) -> st.SearchStrategy[Trial]:
        return examples(batch).map(lambda example: Trial(layer, name, *example, atol, rtol))

    with torch.inference_mode(False), torch.enable_grad(), _engine.sandbox(layer, context):
        _warm_up(trials(None))
        report, cause = _search(trials, bool(_movable(layer)), settings)
    if report:
        raise AssertionError(report) from cause


def check_function(
    function: Callable[..., Any],
    inverse: Callable[..., Any],
    *shapes: Shape | st.SearchStrategy[Any],
    context: Mapping[str, Any] | None = None,
    min_value: float = -10,
    max_value: float = 10,
    atol: float = 1e-5,
    rtol: float = 1e-4,
    settings: hypothesis.settings | None = None,
) -> None:
    """`check_module` for a pair of functions, as `invertible_checkpoint` takes them.

    >>> check_function(torch.log, torch.exp, (None, 3), min_value=0.1)
    """
    if not (callable(function) and callable(inverse)):
        raise TypeError(
            "check_function takes a function, its inverse and then the shapes, but its first two arguments are a "
            f"{type(function).__name__} and a {type(inverse).__name__}."
        )
    limits = {"min_value": min_value, "max_value": max_value, "atol": atol, "rtol": rtol}
    check_module(_Pair(function, inverse), *shapes, context=context, settings=settings, **limits)


class _Pair(InvertibleModule):
    def __init__(self, function: Callable[..., Any], inverse: Callable[..., Any]) -> None:
        super().__init__()
        self.name = getattr(function, "__name__", type(function).__name__)
        vars(self).update(function=functools.partial(function), inverse=functools.partial(inverse))


# The search


def _for_all(trials: st.SearchStrategy[Any], test: Callable[[Any], None], parent: Any = None, **options: Any) -> Any:
    """Runs `test` under hypothesis. Returns `parent`, which defaults to the current profile's settings."""
    # Within a caller's own `@given` test, hypothesis refuses `given` and lends that test's settings. Both go by thread.
    with ThreadPoolExecutor(1) as outside:
        given, parent = outside.submit(lambda: (hypothesis.given(trials), parent or hypothesis.settings())).result()
    options = {"database": None, "phases": [each for each in parent.phases if each is not Phase.explain], **options}
    if parent.verbosity is Verbosity.normal:  # or pytest would take what is found for a failure of the caller's test
        options["verbosity"] = Verbosity.quiet
    options |= {"deadline": None, "suppress_health_check": list(HealthCheck), "report_multiple_bugs": False}
    hypothesis.settings(parent, **options)(given(test))()
    return parent


def _warm_up(trials: st.SearchStrategy[Trial]) -> None:
    """Calls the layer on a varied batch, in case it initialises itself from its first."""
    drawn: list[Trial] = []
    options = {"max_examples": 20, "derandomize": True, "phases": [Phase.generate], "verbosity": Verbosity.quiet}
    _for_all(trials, lambda trial: drawn.append(trial), **options)
    trial = max(drawn, key=lambda trial: sum(len(sizes_of(x).unique()) for x in _engine.tensors_in(trial.inputs)))
    with contextlib.suppress(Exception), torch.no_grad():  # the search will meet the error, and shrink it
        trial.map(torch.clone).call(trial.layer)


def _search(
    trials: Callable[[int | None], st.SearchStrategy[Trial]], can_move: bool, settings: Any
) -> tuple[str | None, Exception | None]:
    """A report on the smallest failure, and the exception if the layer raised one."""
    laws, failures, refusals = list(LAWS), [], []
    passed = 0

    def test(example: tuple[Trial, bool]) -> None:
        nonlocal passed
        trial, is_moved = example
        with _moved(trial.layer) if is_moved else contextlib.nullcontext():
            for index, law in enumerate(laws):
                error = _attempt(LAWS[law], trial)
                if isinstance(error, ValueError) and str(error).startswith("Expected more than 1 "):
                    refusals.append((law, trial, is_moved, error))  # a batch too small to normalise
                    return
                if error is not None:
                    del laws[index + 1 :]  # shrinking has no need of them
                    failures.append((law, trial, is_moved, error))
                    raise AssertionError
        passed += 1

    moves = st.booleans() if can_move else st.just(False)
    try:
        settings = _for_all(st.tuples(trials(None), moves), test, settings)
        if extra := settings.max_examples // 25:  # hypothesis dwells on a few batch sizes, so each also gets a turn
            for batch in range(1, MAX_BATCH + 1):
                _for_all(st.tuples(trials(batch), moves), test, settings, max_examples=extra)
    except Exception:
        if not failures:
            raise
    if failures or (refusals and not passed):
        return _report(*(failures or refusals)[-1])
    return None, None


def _attempt(law: Callable[[Trial], None], trial: Trial) -> Exception | None:
    """What went wrong, unless it is only rounding or a kink."""
    if type(error := _error_of(law, trial)) not in _MAY_BE_ROUNDING:
        return error
    trial = dataclasses.replace(trial, excuses_kinks=True)
    error = _error_of(functools.partial(_in_float64, law), trial)
    runs_in_float64 = error is None or type(error) in _MAY_BE_ROUNDING
    return error if runs_in_float64 else _error_of(law, trial)


def _error_of(law: Callable[[Trial], None], trial: Trial) -> Exception | None:
    try:
        law(trial)
    except Exception as error:
        return error
    return None


def _report(law: str, trial: Trial, is_moved: bool, error: Exception) -> tuple[str, Exception | None]:
    is_ours = isinstance(error, Broken)
    problem = error if is_ours else f"It raised {type(error).__name__}: {error}"
    lines = [f"{trial.name} breaks the {law} law. {problem}", "The smallest failing input:"]
    trial = trial.map(Tensor.detach)
    for name, value in [*((f"input {n}", each) for n, each in enumerate(trial.inputs)), *trial.context.items()]:
        shape = f", of shape {tuple(value.shape)}" if isinstance(value, Tensor) else ""
        lines += [f"  {name}{shape}:", *(f"    {line}" for line in repr(value).splitlines())]
    if is_moved:
        lines.append(
            "This shows once the parameters have moved a little, as in training. If your optimizer keeps one within "
            "a constraint, freeze it for the check."
        )
    return "\n".join(lines), None if is_ours else error


# Variants of the layer. They are made in a sandbox, which puts the original's tensors back.


def _held(layer: nn.Module) -> list[Tensor]:
    return [tensor for _, tensor, is_replaced in _engine.held_tensors(layer) if is_replaced]


def _movable(layer: nn.Module) -> list[Tensor]:
    """The parameters to move, since a first value can hide a mistake: an orthogonal matrix has a log-det of 0.

    A parametrization, or a module in evaluation, may hold something that only fits the present values. Theirs are
    moved only if they are all 0 or all 1, where to add is to subtract and to multiply is to divide.
    """
    settled = [each for each in layer.modules() if isinstance(each, ParametrizationList) or not each.training]
    in_use = {parameter for module in settled for parameter in module.parameters(recurse=False)}
    learned = dict.fromkeys(each for each in _held(layer) if isinstance(each, nn.Parameter) and each.requires_grad)
    return [each for each in learned if each not in in_use or (each == 0).all() or (each == 1).all()]


@contextlib.contextmanager
def _moved(layer: nn.Module) -> Iterator[None]:
    with _engine.sandbox(layer):
        for parameter in _movable(layer):
            parameter.detach().add_(torch.rand_like(parameter), alpha=0.1 / max(1, math.prod(parameter.shape[1:])))
        yield


def _widen(tensor: Tensor) -> Tensor:
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return tensor.clone()
    wide = tensor.detach().to(torch.promote_types(tensor.dtype, torch.float64), copy=True)
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(wide, tensor.requires_grad)
    return wide.requires_grad_(tensor.requires_grad)


def _in_float64(law: Callable[[Trial], None], trial: Trial) -> None:
    default = torch.get_default_dtype()
    with _engine.sandbox(trial.layer, trial.context, replace=_widen):
        try:
            torch.set_default_dtype(torch.float64)
            law(trial.map(_widen))
        finally:
            torch.set_default_dtype(default)
