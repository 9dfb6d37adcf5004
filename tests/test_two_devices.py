"""Models that lie partly on the CPU and partly on a device. They need `--devices` to name one."""

import copy
import faulthandler
import time

import pytest
import torch
from helpers import engine_runs, gradients, mlp
from torch import nn
from torch.testing import assert_close

import invtorch
from invtorch import invertible_checkpoint
from invtorch.nn import AdditiveCoupling


@pytest.fixture
def other(device):
    """The device, while the CPU is the default."""
    if device.type == "cpu":
        pytest.skip("needs a second device")
    with torch.device("cpu"):
        yield device


class Away(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.device, self.net = device, mlp(4, nn.Dropout()).to(device)

    def forward(self, x):
        return self.net(x.to(self.device)).cpu()


@pytest.mark.parametrize("autocast", [False, True])
def test_the_streams_are_on_the_cpu_and_the_subnetwork_is_not(other, autocast):
    layer, x = AdditiveCoupling(Away(other)), torch.randn(16, 8)
    twin = copy.deepcopy(layer.f)

    def train(model):
        torch.manual_seed(1)
        with torch.autocast(other.type, torch.bfloat16, enabled=autocast):
            y = model(x.clone())
        y[:, :4].square().sum().backward()
        return torch.rand(4, device=other)

    with engine_runs():
        drawn = train(layer)
    assert torch.equal(drawn, train(lambda x: x[:, :4] + twin(x[:, 4:])))
    assert_close(gradients(layer), gradients(twin))


def test_an_inverse_that_leaves_its_result_on_the_cpu(other):
    x = torch.randn(16, 4, device=other, requires_grad=True)
    y = invertible_checkpoint(torch.sinh, lambda y: y.cpu().asinh(), x * 1)
    with pytest.raises(invtorch.InversionError, match=f"input 0 was on {other.type}.*Move the result back"):
        y.sum().backward()


@pytest.mark.parametrize("taker", ["function", "inverse"])
def test_a_replay_on_the_cpu_takes_gradients_on_a_device_that_waits_for_it(other, taker):
    def force(x):
        x = x.to(other)
        time.sleep(0.2 * invtorch.replaying())  # until the device's thread has come to its own layer
        return torch.autograd.grad((x * weight).sin().sum(), x, create_graph=True)[0].cpu()

    def stretch(x):
        return (x.to(other) * weight.exp()).cpu()

    @torch.enable_grad()
    def solve(y):
        """One step of Newton's method."""
        time.sleep(0.2)
        guess = torch.zeros(4, requires_grad=True)
        return y / torch.autograd.grad(stretch(guess).sum(), guess)[0]

    function, inverse = (force, None) if taker == "function" else (stretch, solve)
    weight, here = torch.randn(4, device=other, requires_grad=True), torch.randn(4, requires_grad=True)
    there = torch.randn(4, device=other, requires_grad=True)
    faulthandler.dump_traceback_later(60, exit=True)  # A deadlock is to fail the run, and not to hang it.
    try:
        with engine_runs():
            beside = invertible_checkpoint(torch.sinh, torch.asinh, there * 1) * 1
            beside.register_hook(lambda _: time.sleep(0.1))  # until the CPU's replay has begun
            output = invertible_checkpoint(function, inverse, here * 1, keep_input=inverse is None)
            actual = torch.autograd.grad(output.sum() + beside.sum().cpu(), [here, there, weight])
    finally:
        faulthandler.cancel_dump_traceback_later()
    assert_close(actual, torch.autograd.grad(function(here).sum() + there.sinh().sum().cpu(), [here, there, weight]))
