import subprocess
import sys
import textwrap
import weakref
from pathlib import Path

import torch
from torch import nn

from invtorch._meter import peak_bytes

ROOT = Path(__file__).parent.parent


def mlp(width, *middle):
    return nn.Sequential(nn.Linear(width, 2 * width), nn.Tanh(), *middle, nn.Linear(2 * width, width))


class Counted(nn.Module):
    """Counts its evaluations, replays included. A replay leaves no trace on a module, so the counts lie outside."""

    counts = weakref.WeakKeyDictionary()

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    @property
    def calls(self):
        return self.counts.get(self, 0)

    def forward(self, x):
        self.counts[self] = self.calls + 1
        return self.inner(x)


def is_freed(tensor):
    return tensor.untyped_storage().nbytes() == 0


def relative_error(actual, expected):
    actual, expected = (torch.cat([each.detach().double().flatten() for each in part]) for part in (actual, expected))
    return float((actual - expected).norm() / expected.norm())


def gradients(module):
    return [parameter.grad for parameter in module.parameters()]


def peak(step, device="cpu"):
    """The allocator's peak over a second call of `step`, when the parameters' gradients already exist."""
    step()
    return peak_bytes(step, torch.device(device))


def run_python(*arguments, **options):
    """Runs a child interpreter in the checkout, so that a crash reads as a failure."""
    command = [sys.executable, *(textwrap.dedent(str(each)) for each in arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, **{"cwd": ROOT, **options})
