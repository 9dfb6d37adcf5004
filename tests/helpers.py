import contextlib
import functools
import re
import subprocess
import sys
import textwrap
import weakref
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from invtorch import InversionWarning
from invtorch._engine.basics import accelerator
from invtorch._engine.checks import fingerprint
from invtorch._engine.forward.recording import Recording
from invtorch._engine.steps.tape import Tape
from invtorch._meter import peak_bytes

ROOT = Path(__file__).parent.parent
COUNTS = weakref.WeakKeyDictionary()
SELECTIVE_USES_HOOKS = torch.__version__ >= "2.15"
HAS_TORCHSCRIPT = hasattr(torch.jit, "script")
needs_torchscript = pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="this PyTorch has no TorchScript")


def mlp(width, *middle):
    return nn.Sequential(nn.Linear(width, 2 * width), nn.Tanh(), *middle, nn.Linear(2 * width, width))


class Counted(nn.Module):
    """Counts its evaluations, replays included. A replay leaves no trace on a module, so the counts lie outside."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    @property
    def calls(self):
        return COUNTS.get(self, 0)

    def forward(self, x):
        COUNTS[self] = self.calls + 1
        return self.inner(x)


@contextlib.contextmanager
def engine_runs(fallback=False):
    """Fails unless the block drops saved tensors and refills them by a replay, and leaves no step to plain autograd.

    With `fallback`, it fails unless the engine leaves some step to plain autograd, or does not run at all.
    """
    log = SimpleNamespace(dropped=0, refilled=0, fallbacks=[])
    drop, keep, fill_gaps, fill_views = Recording.drop, Recording.leave_as_plain, Tape.fill_gaps, Tape.fill_views

    def spy_on_drop(recording):
        step = recording.step
        slots = [slot for call in (step, *step.reuses) for slot in call.slots] + [view[0] for view in step.views]
        full = [slot for slot in slots if slot]
        drop(recording)
        log.dropped += sum(not slot for slot in full)

    def spy_on_keep(recording, reason):
        log.fallbacks += [reason] if reason not in (None, "no output needs a gradient") else []
        keep(recording, reason)

    def spy_on_fill_gaps(tape, tensors, result):
        fill_gaps(tape, tensors, result)
        log.refilled += len(tensors)

    def spy_on_fill_views(tape, streams):
        fill_views(tape, streams)
        log.refilled += len(tape.views)

    with (
        mock.patch.multiple(Recording, drop=spy_on_drop, leave_as_plain=spy_on_keep),
        mock.patch.multiple(Tape, fill_gaps=spy_on_fill_gaps, fill_views=spy_on_fill_views),
    ):
        yield log
    if fallback:
        assert log.fallbacks or not log.dropped, "the engine was expected to fall back on plain autograd"
    else:
        assert log.dropped and log.refilled and not log.fallbacks, f"the engine did not do the work: {log}"


def replicas(net, scales):
    """`DataParallel`'s own, one for each of `scales`. In place of a transfer to a device, each weight is scaled."""

    def broadcast(tensors, devices, detach=False):
        return [[each * scale if each.requires_grad else each.clone() for each in tensors] for scale in scales]

    with mock.patch.object(sys.modules["torch.nn.parallel.replicate"], "_broadcast_coalesced_reshape", broadcast):
        return nn.parallel.replicate(net, range(len(scales)))


def of_type(net, kind):
    return [each for each in net.modules() if isinstance(each, kind)]


def is_freed(tensor):
    return tensor.untyped_storage().nbytes() == 0


def relative_error(actual, expected):
    actual, expected = (torch.cat([each.detach().double().flatten() for each in part]) for part in (actual, expected))
    return float((actual - expected).norm() / expected.norm())


def gradients(module):
    return [parameter.grad for parameter in module.parameters()]


def peak(step, device=None):
    """The allocator's peak over a second call of `step`, when the parameters' gradients already exist."""

    def with_allocations_only():  # To record every operation as well takes as long as the step.
        torch.autograd._enable_record_function(False)
        try:
            step()
        finally:
            torch.autograd._enable_record_function(True)

    step()
    return peak_bytes(with_allocations_only, torch.device(device or torch.get_default_device()))


def unrounded_memory():
    """Has CUDA count the bytes that were asked for. It rounds each tensor up to 512, and a check's are far smaller."""

    def reader(statistic):
        return lambda device=None: torch.cuda.memory_stats(device)[f"requested_bytes.all.{statistic}"]

    if hasattr(torch, "simulated"):
        return mock.patch.object(torch.simulated, "rounds", False)
    return mock.patch.multiple(torch.cuda, memory_allocated=reader("current"), max_memory_allocated=reader("peak"))


def on_accelerator():
    return not fingerprint.reads_are_free(torch.empty(0))


def capturing():
    """Only the engine is told so. PyTorch would never start CUDA, if it were told that it had."""
    return mock.patch.object(accelerator, "is_capturing", lambda: True)


def overflow_is_reported():
    """On an accelerator, where forward could not know of it in time to keep the inputs."""
    return pytest.warns(InversionWarning, match="an inf or a NaN") if on_accelerator() else contextlib.nullcontext()


def large(batch):
    """A batch that dwarfs the few kilobytes which each step's checks take on an accelerator."""
    return 16 * batch if on_accelerator() else batch


def assert_flat(peak_at):
    """Each further block adds less than 0.14% to the peak."""
    assert peak_at(16) <= 1.016 * peak_at(4)


def checkpoint_selectively(function, x, saved_operations, uses_hooks):
    options = {"respect_saved_tensors_hooks": uses_hooks} if SELECTIVE_USES_HOOKS else {}
    contexts = functools.partial(create_selective_checkpoint_contexts, saved_operations)
    return checkpoint(function, x, use_reentrant=False, context_fn=contexts, **options)


def random_state():
    """Of the default generators of the CPU and of the default device."""
    device = torch.get_default_device()
    on_device = [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
    return torch.cat([torch.get_rng_state(), *on_device])


def examples(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def run_python(*arguments, **options):
    """Runs a child interpreter in the checkout, so that a crash reads as a failure."""
    command = [sys.executable, *(textwrap.dedent(str(each)) for each in arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, **{"cwd": ROOT, **options})


# For a child that runs pytest, whose plugins would take seconds to load
BARE_PYTEST = "-m", "pytest", "-q", "-o", "addopts=", "-p", "no:cacheprovider", "--disable-plugin-autoload"
