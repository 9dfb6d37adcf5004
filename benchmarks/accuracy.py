"""How the gradient's error grows with depth."""

import contextlib
import functools
import warnings
from collections.abc import Iterator

import torch

import invtorch

from .measure import gradient, relative_error, show_progress
from .methods import PEERS, with_invtorch
from .workloads import couplings, mlp, step_of

METHODS = (*PEERS, "invtorch", "invtorch, exact")


def errors(precision: str, depth: int, device: torch.device) -> Iterator[str]:
    """Of the first subnetwork's gradient, for each of `METHODS`."""
    show_progress(f"accuracy: {precision}, {depth} blocks")
    torch.manual_seed(0)
    dtype = torch.bfloat16 if precision == "bf16 weights" else torch.float32
    forward = functools.partial(torch.autocast, device.type, torch.bfloat16, enabled=precision == "bf16 autocast")
    with device:
        pairs, x = [(mlp(32).to(dtype), mlp(32).to(dtype)) for _ in range(depth)], torch.randn(64, 64, dtype=dtype)
    steps = couplings("", pairs, x, 1, forward).steps
    steps["invtorch, exact"] = step_of(with_invtorch(pairs, 1, exact=True), x, forward)
    for method in METHODS:
        step = steps[method]
        if step is None:
            yield "skipped"
            continue
        with invtorch.disabled():  # the exact model rounds its streams, so it is its own reference
            expected = gradient(pairs[0][0], step if "exact" in method else steps["plain"] or step)
        # The peers do not restore autocast, so their backward has to run under it.
        with warnings.catch_warnings(record=True) as caught, forward() if method in PEERS else contextlib.nullcontext():
            warnings.simplefilter("always")
            try:
                error = f"{relative_error(gradient(pairs[0][0], step), expected):.2g}"
            except invtorch.InversionError:
                error = "raises"
        is_warned = error != "raises" and any(each.category is invtorch.InversionWarning for each in caught)
        yield f"{error}, warns" if is_warned else error
