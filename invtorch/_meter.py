"""Measures memory at the allocator, and time at the device."""

import functools
import itertools
import os
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch

from . import _engine
from ._engine import AfterEachOperation


def peak_bytes(step: Callable[[], Any], device: torch.device) -> int:
    """The most tensor memory that was allocated at once during `step()`, beyond what was there before."""
    if device.type == "mps":
        return _sampled_peak(step, torch.mps.current_allocated_memory)
    if device.type != "cpu":
        _wait_for_autograd(device)
        module = torch.get_device_module(device)
        before = module.memory_allocated(device)
        module.reset_peak_memory_stats(device)
        step()
        return module.max_memory_allocated(device) - before
    return max(itertools.accumulate(_allocations_on_cpu(step), initial=0))


def added_bytes(step: Callable[[], Any], device: torch.device) -> int:
    """How much more tensor memory is allocated after `step()` than before."""
    if device.type == "cpu":
        return sum(_allocations_on_cpu(step))
    allocated: Callable[[], int] = torch.mps.current_allocated_memory
    if device.type != "mps":
        _wait_for_autograd(device)
        allocated = functools.partial(torch.get_device_module(device).memory_allocated, device)
    before = allocated()
    step()
    return allocated() - before


def _allocations_on_cpu(step: Callable[[], Any]) -> list[int]:
    if _engine.is_profiling():
        warnings.warn(
            "`diagnose` measures memory on the CPU with PyTorch's profiler, which ends the one that is running and "
            "loses its trace. Call `diagnose` before yours starts or after it stops.",
            stacklevel=2,
        )
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs its start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    return _engine.allocations(profile)


def _wait_for_autograd(device: torch.device) -> None:
    """Autograd's thread for a device holds the tensors of a finished backward for a moment longer.

    It has released them by the time it has run another backward, and this one holds no memory.
    """
    empty = torch.empty(0, device=device, requires_grad=True)
    empty.backward(empty.detach())


def _sampled_peak(step: Callable[[], Any], allocated: Callable[[], int]) -> int:
    """The peak of readings after each operation, for an allocator that keeps no peak. It misses scratch space."""
    readings = [allocated()]
    with AfterEachOperation(lambda: readings.append(allocated())):
        step()
    return max(readings) - readings[0]


def _synchronize(device: torch.device) -> None:
    if device.type == "mps":  # There is only one, and the function takes no argument.
        torch.mps.synchronize()
    else:
        torch.get_device_module(device).synchronize(device)


def seconds(step: Callable[[], Any], device: torch.device) -> float:
    _synchronize(device)
    start = time.perf_counter()
    step()
    _synchronize(device)
    return time.perf_counter() - start
