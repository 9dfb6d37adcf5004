"""The laws. Each takes one trial, and raises `Broken` if it does not hold there."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _engine
from .._compare import assert_rebuilt, difference, fresh_leaf
from .._engine import spread
from .._module import InvertibleModule

Results = dict[str, Tensor]


class Broken(AssertionError):
    """A law does not hold. Any other exception comes from the layer."""


class Misshapen(Broken):
    """A wrong shape or dtype, which rounding cannot explain."""


@dataclasses.dataclass
class Trial:
    """A layer, and the arguments of one call."""

    layer: InvertibleModule
    name: str
    inputs: tuple[Any, ...]
    context: dict[str, Any]
    atol: float
    rtol: float
    excuses_kinks: bool = False  # only on a second try, since in float32 the nudge moves a smooth layer too

    def map(self, fn: Callable[[Tensor], Tensor]) -> Trial:
        inputs, context = _engine.copy_tensors(fn, (self.inputs, self.context))
        return dataclasses.replace(self, inputs=inputs, context=context)

    @contextlib.contextmanager
    def copy(self) -> Iterator[Trial]:
        """A trial that may be run once. Every copy sees the same buffers and random numbers."""
        with _engine.sandbox(self.layer, self.inputs, self.context):
            yield self.map(fresh_leaf)

    def call(self, method: Callable[..., Any], **flags: bool) -> Any:
        return method(*_engine.map_leaves(torch.clone, self.inputs), **flags, **self.context)

    def compare(self, expected: Results, actual: Results) -> str | None:
        """The first difference, if any. Rounding errors follow a tensor's largest element, so `atol` does too."""
        for name, value in expected.items():
            scale = sizes_of(value).nan_to_num(0, 0).max().item() if value.numel() else 0
            if problem := difference(value, actual.get(name), self.atol * max(1, scale), self.rtol):
                return f"{name}: {problem}"
        return None


def sizes_of(tensor: Tensor) -> Tensor:
    return tensor.long() if tensor.dtype is torch.bool else tensor.detach().abs()


def round_trip(trial: Trial) -> None:
    """`inverse` gives the inputs back."""
    _require_inverse(trial, trial.layer.inverse)


def gradients(trial: Trial) -> None:
    """Freeing and rebuilding the inputs changes no output and no gradient."""
    flags = {"logdet": True} if _has_log_det(trial) else {}

    def plain(trial: Trial) -> Results:
        with _engine.disabled():
            return _training_step(trial, flags)

    with _engine.scope(is_disabled=False, check=False):  # the engine's check would warn, and only once per layer
        actual = _training_step(trial, flags)
    _require_match(trial, actual, plain, "differs from plain autograd in")


def log_determinant(trial: Trial) -> None:
    """`logdet=True` adds log |det J| and changes nothing else, in both directions."""
    if not _has_log_det(trial):
        return
    with trial.copy() as copy, _engine.disabled():
        outputs = _numbered("output", copy.call(copy.layer))
    with trial.copy() as copy, _engine.disabled():
        also, forward = copy.call(copy.layer, logdet=True)
    if problem := trial.compare(outputs, _numbered("output", also)):
        raise Broken(f"With `logdet=True`, {trial.name} changes {problem}.")

    backward: list[Tensor] = []

    def inverse(*outputs: Any, **context: Any) -> Any:
        inputs, log_det = trial.layer.reversed()(*outputs, logdet=True, **context)
        backward.append(log_det)
        return inputs

    _require_inverse(dataclasses.replace(trial, name=f"{trial.name}, with `logdet=True`,"), inverse)
    actual = {}
    for suffix, log_det in (("", forward), (" of `reversed()`", backward[0])):
        actual[f"the log-determinant{suffix}"] = log_det.cpu().double()  # Apple's MPS has no float64.
        actual[f"the batch's total log-determinant{suffix}"] = log_det.cpu().double().sum()
    _require_match(trial, actual, _log_det_of_jacobian, "differs from its Jacobian in")


LAWS = {"round-trip": round_trip, "log-determinant": log_determinant, "gradient": gradients}


def _require_inverse(trial: Trial, inverse: Callable[..., Any]) -> None:
    layer, inputs = trial.layer, trial.inputs
    trip = _engine.round_trip(_engine.Bijection(layer.function, inverse, layer), inputs, trial.context)
    blank_inputs, blank_rebuilt = _engine.map_leaves(torch.zeros_like, (inputs, trip.rebuilt))
    try:
        assert_rebuilt(trial.name, blank_inputs, _engine.RoundTrip(blank_rebuilt), 0, 0)
    except AssertionError as error:
        raise Misshapen(error) from None
    try:
        assert_rebuilt(trial.name, inputs, trip, trial.atol, trial.rtol)
    except AssertionError as error:
        raise Broken(error) from None


def _require_match(trial: Trial, actual: Results, oracle: Callable[[Trial], Results], complaint: str) -> None:
    """Fails unless `actual` matches `oracle`, or a nudge moves that: at a kink, either side's derivative is right."""
    expected = oracle(trial)

    def moves(side: int) -> bool:
        return trial.compare(expected, oracle(_nudged(trial, side))) is not None

    problem = trial.compare(expected, actual)
    if problem and not (trial.excuses_kinks and not moves(0) and (moves(1) or moves(-1))):
        raise Broken(f"{trial.name} {complaint} {problem}.")


def _nudged(trial: Trial, side: int) -> Trial:
    generator = torch.Generator().manual_seed(0)

    def nudge(x: Tensor) -> Tensor:
        if not x.is_floating_point():
            return x
        size = max(torch.finfo(x.dtype).eps ** (2 / 3), torch.finfo(torch.float32).eps)  # It survives a `.float()`.
        noise = _noise(x, generator)
        return x + side * size * (1 + x.abs()) * (noise + noise.sign())

    return dataclasses.replace(trial, inputs=_engine.map_leaves(nudge, trial.inputs))


def _noise(like: Tensor, generator: torch.Generator) -> Tensor:
    return torch.randn(like.shape, generator=generator, dtype=torch.float32, device="cpu").to(like)


def _numbered(kind: str, values: Any) -> Results:
    return {f"{kind} {index}": tensor for index, tensor in enumerate(_engine.tensors_in(values))}


def _training_step(trial: Trial, flags: dict[str, bool]) -> Results:
    """The outputs, and every gradient of a loss that weights them at random."""
    with trial.copy() as copy:
        held = [(name, tensor) for name, tensor, _ in _engine.held_tensors(copy.layer) if tensor.is_leaf]
        paths = {id(tensor): path for path, tensor in copy.layer.named_parameters()}
        sources = _numbered("input", copy.inputs) | _numbered("context tensor", copy.context)
        sources |= {f"`{paths.get(id(x), f'{name} (tensor {n})')}`": x for n, (name, x) in enumerate(held)}
        sources = {name: tensor for name, tensor in sources.items() if tensor.requires_grad}
        outputs = _numbered("output", copy.call(copy.layer, **flags))
        results = {name: output.detach().clone() for name, output in outputs.items()}
        if ends := [output for output in outputs.values() if output.requires_grad]:
            generator = torch.Generator().manual_seed(0)
            weights = [_noise(end, generator) for end in ends]
            found = torch.autograd.grad(ends, list(sources.values()), weights, materialize_grads=True)
            results |= {f"the gradient of {name}": each.to_dense() for name, each in zip(sources, found, strict=True)}
        return results


def _continuous(values: Any) -> list[Tensor]:
    return [tensor for tensor in _engine.tensors_in(values) if tensor.is_floating_point() or tensor.is_complex()]


def _count_reals(values: Any) -> int:
    return sum(tensor.numel() * (2 if tensor.is_complex() else 1) for tensor in _continuous(values))


def _has_log_det(trial: Trial) -> bool:
    """Whether the layer supplies one, and its Jacobian is square."""
    with trial.copy() as copy, torch.no_grad():
        inputs, outputs = copy.inputs, spread(copy.call(copy.layer.function))
        if not _count_reals(inputs) == _count_reals(outputs) > 0:
            return False
        with contextlib.suppress(NotImplementedError):
            copy.call(copy.layer.function_and_log_det)
            return True
    return False


def _log_det_of_jacobian(trial: Trial) -> Results:
    """log |det J| per sample, or of the whole batch where samples affect each other, as they do under BatchNorm."""
    with trial.copy() as copy, _engine.disabled():
        inputs, outputs = _continuous(copy.inputs), _continuous(copy.call(copy.layer))
        apart = _samples_are_apart(inputs, outputs)
        rows = len(inputs[0]) if apart else 1
        flat = _flatten(outputs, rows)
        basis = torch.eye(flat.size(1), dtype=flat.dtype, device=flat.device)[:, None].expand(-1, rows, -1)
        jacobian = torch.cat([_pull_back(flat, inputs, part) for part in basis.split(128)])
    log_det = torch.linalg.slogdet(jacobian.transpose(0, 1).cpu().double()).logabsdet
    name, log_det = ("the log-determinant", log_det) if apart else ("the batch's total log-determinant", log_det[0])
    return {name: log_det, f"{name} of `reversed()`": -log_det}


def _flatten(parts: Sequence[Tensor], *sizes: int) -> Tensor:
    reals = [torch.view_as_real(part.resolve_conj()) if part.is_complex() else part for part in parts]
    return torch.cat([part.reshape(*sizes, -1) for part in reals], -1)


def _pull_back(flat: Tensor, inputs: list[Tensor], weights: Tensor) -> Tensor:
    """A vector-Jacobian product for each of `weights`."""

    def grad(weight: Tensor, is_batched: bool) -> Tensor:
        found = torch.autograd.grad(flat, inputs, weight, retain_graph=True, is_grads_batched=is_batched)
        return _flatten(found, *weight.shape[:-1])

    try:
        return grad(weights, True)
    except RuntimeError:  # not every backward can be vectorised
        return torch.stack([grad(weight, False) for weight in weights])


def _samples_are_apart(inputs: list[Tensor], outputs: list[Tensor]) -> bool:
    """Whether no sample affects another. Then scaling a sample's weights scales its own gradient, and no other."""
    if not all(each.ndim and len(each) == len(inputs[0]) for each in inputs + outputs):
        return False
    flat = _flatten(outputs, len(inputs[0]))
    weights = _noise(flat, torch.Generator().manual_seed(0))
    scales = 2 ** (torch.arange(len(flat), device=flat.device)[:, None] % 8)  # powers of two add no rounding
    plain, scaled = _pull_back(flat, inputs, torch.stack([weights, weights * scales]))
    return torch.allclose(scaled / scales, plain, equal_nan=True)
