"""The meter, `diagnose` and the demo on Apple's MPS, whose allocator tells only what is allocated now."""

import functools
import re
import weakref

import pytest
import torch
from helpers import mlp
from torch.utils._python_dispatch import TorchDispatchMode

import invtorch
from invtorch import _meter, demo
from invtorch._engine import tensors_in

pytestmark = pytest.mark.cpu_only


class Allocator(TorchDispatchMode):
    """Tracks the storages that operations make. Like MPS, it has no float64."""

    def __init__(self):
        super().__init__()
        self.storages = weakref.WeakSet()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        assert all(each.dtype is not torch.float64 for each in tensors_in(result))
        known = {each.untyped_storage() for each in tensors_in(args)}
        self.storages |= {each.untyped_storage() for each in tensors_in(result)} - known
        return result

    def allocated(self):
        return sum(each.nbytes() for each in self.storages)


@pytest.fixture
def as_on_mps(monkeypatch):
    """Runs a function with the real `torch.mps`, down to its calls into the backend, and tensors on the CPU."""

    def run(function):
        allocator, waits, mps = Allocator(), [], torch.device("mps", 0)
        monkeypatch.setattr(torch._C, "_mps_currentAllocatedMemory", allocator.allocated, raising=False)
        monkeypatch.setattr(torch._C, "_mps_deviceSynchronize", lambda: waits.append(1), raising=False)
        for name in ("peak_bytes", "added_bytes", "seconds"):
            monkeypatch.setattr(_meter, name, lambda step, device, meter=getattr(_meter, name): meter(step, mps))  # noqa: B008
        with allocator:
            result = function()
        assert waits
        return result

    return run


def test_diagnose_finds_the_allocators_peaks(as_on_mps):
    net = invtorch.InvertibleSequential(*(invtorch.nn.AdditiveCoupling(mlp(8), mlp(8)) for _ in range(3)))
    x = torch.randn(2048, 16)
    expected = invtorch.diagnose(net, x, loss=torch.sum)
    actual = as_on_mps(lambda: invtorch.diagnose(net, x, loss=torch.sum))
    assert actual.gradient_errors == expected.gradient_errors
    for mode, peak in expected.peak_bytes.items():
        assert 0.8 * peak < actual.peak_bytes[mode] < 1.05 * peak


def test_the_demo_runs(as_on_mps, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["demo", "--depth", "1", "--steps", "1", "--device", "cpu"])
    monkeypatch.setattr(demo, "sample", functools.partial(demo.sample, length=2))
    monkeypatch.setattr(demo, "BATCH", 2)
    as_on_mps(demo.main)
    peaks = re.findall(r"^(?:plain|checkpoint|invertible) +([\d.]+)", capsys.readouterr().out, re.MULTILINE)
    assert len(peaks) == 3 and all(float(each) > 0 for each in peaks)
