"""Copies inputs for a trial run, and describes how its results differ from what they should be."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._engine import RoundTrip, tensors_in

_RANDOM = (
    " The layer draws random numbers outside `reuse`. If the inverse draws them in another order, wrap each such "
    "subnetwork in `reuse`, in both directions."
)


def fresh_leaf(tensor: Tensor) -> Tensor:
    """A copy for a trial run, so that the original is neither freed nor given a gradient."""
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def difference(expected: Any, actual: Any, atol: float, rtol: float) -> str | None:
    """How `actual` is not the tensor `expected`, or None if it is close enough."""
    if not isinstance(actual, Tensor):
        return f"it is a {type(actual).__name__}, not a tensor"
    if actual.shape != expected.shape:
        return f"its shape is {tuple(actual.shape)}, not {tuple(expected.shape)}"
    if actual.dtype != expected.dtype:
        return f"its dtype is {actual.dtype}, not {expected.dtype}"
    expected, actual = expected.detach(), actual.detach()
    if not (expected.is_floating_point() or expected.is_complex()):
        expected, actual, atol, rtol = expected.long(), actual.long(), 0, 0
    wrong = ~torch.isclose(actual, expected, rtol, atol, equal_nan=True)
    if not wrong.any():
        return None
    error = torch.where(wrong, (actual - expected).abs(), 0).nan_to_num(torch.inf, torch.inf)
    worst = tuple(int(index) for index in torch.unravel_index(error.argmax(), error.shape))
    return (
        f"its worst element, at index {worst}, is {actual[worst].item():.6g}, not {expected[worst].item():.6g}: "
        f"an error of {error[worst].item():.3g} ({int(wrong.sum())} of {wrong.numel()} elements are beyond "
        f"atol={atol:g}, rtol={rtol:g})"
    )


def assert_rebuilt(name: str, inputs: Sequence[Any], trip: RoundTrip, atol: float, rtol: float) -> None:
    for index, (original, result) in enumerate(zip(inputs, trip.rebuilt, strict=True)):
        if isinstance(original, Tensor):
            problems = [difference(original, result, atol, rtol)]
        else:
            pairs = zip(tensors_in(original), tensors_in(result), strict=False)
            problems = [difference(expected, actual, atol, rtol) for expected, actual in pairs]
        for problem in filter(None, problems):
            hint = _hint(tensors_in(original), tensors_in(result)) + _RANDOM * trip.draws_outside_reuse
            raise AssertionError(f"The inverse of {name} does not give input {index} back: {problem}.{hint}")


def _hint(originals: list[Tensor], results: list[Tensor]) -> str:
    """A cause of a failed round trip other than a wrong inverse, if there is a sign of one."""
    if any(each.dtype in (torch.float16, torch.bfloat16) for each in originals):
        return " 16 bits round too much for this test, so try the layer in float32."
    if any(each.isnan().any() for each in results):
        return " If the input is outside the function's domain, narrow its range, as `check_module`'s `min_value` does."
    return ""
