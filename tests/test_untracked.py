"""State that a replay cannot restore is reported, even in a subnetwork that adds next to nothing to its stream."""

import random

import pytest
import torch
from blocks import Plain, all_forms, assert_same, batch, freeing_forms, loss, stack
from helpers import gradients, mlp, relative_error
from torch import nn

from invtorch import InversionError, InversionWarning, InvertibleSequential, invertible_checkpoint
from invtorch.nn import AdditiveCoupling, AffineCoupling, Glow

pytestmark = pytest.mark.usefixtures("checks")
SETTINGS = {"gain": 1.0}


@pytest.fixture(autouse=True)
def fresh_state(monkeypatch):
    monkeypatch.setitem(SETTINGS, "gain", 1.0)
    random.seed(0)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Gain(nn.Module):
    def forward(self, x):
        return x * SETTINGS["gain"]


def faint(*layers):
    return nn.Sequential(*layers, Apply(lambda x: x * 1e-6))


def coins(x):
    return torch.tensor([random.random() < 0.5 for _ in range(x.numel())]).view(x.shape)


@all_forms
@pytest.mark.parametrize(
    "subnet",
    [
        lambda: faint(mlp(4, Apply(lambda x: x * coins(x)))),
        lambda: faint(mlp(4), Apply(lambda x: x * coins(x))),
        lambda: faint(mlp(4), Apply(lambda x: x.masked_fill(coins(x), 0))),
        lambda: faint(mlp(4, Apply(lambda x: x + random.gauss(0, 5)), nn.Tanh())),
    ],
    ids=["inner mask", "last mask", "boolean mask", "noise"],
)
def test_pythons_random_numbers(form, subnet):
    y = stack(form, subnet=subnet)(batch())
    with pytest.raises(InversionError, match=r"recomputed for backward.*random numbers that are not PyTorch's"):
        loss(y).backward()


@all_forms
def test_a_write_through_data(form):
    net = stack(form, subnet=lambda: faint(mlp(4)))
    y = net(batch())
    for parameter in net[1].parameters():
        parameter.data.neg_()
    with pytest.raises(InversionError, match=r"a write through `\.data`"):
        loss(y).backward()


@all_forms
def test_a_global_that_changed_a_little_warns(form):
    y = stack(form, subnet=lambda: faint(mlp(4, Gain())))(batch())
    SETTINGS["gain"] = 1.05
    with pytest.warns(InversionWarning, match="a global"):
        loss(y).backward()


@pytest.mark.parametrize(("form", "outputs"), [(AdditiveCoupling, 4), (AffineCoupling, 8)])
@pytest.mark.parametrize("autocast", [False, True])
def test_a_subnetwork_that_starts_at_zero(form, outputs, autocast, device):
    f = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), Gain(), nn.Linear(8, outputs))
    nn.init.zeros_(f[-1].weight)
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        y = form(f)(torch.randn(6, 8))
    SETTINGS["gain"] = 2.0
    report = pytest.warns(InversionWarning, match="a global") if autocast else pytest.raises(InversionError)
    with report:
        loss(y).backward()


def test_a_fresh_glow():
    flow, x = Glow(2, 1, 2, 8), torch.randn(4, 2, 8, 8)
    flow(x)
    z = flow(x)
    flow.step0.coupling.f[0].weight.data.normal_()
    with pytest.raises(InversionError, match="recomputed for backward"):
        loss(z).backward()


def test_scratch_space_is_no_false_alarm():
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(torch.full_like(x, random.gauss(0, 9)))  # as `RReLU` and `ctc_loss` leave theirs
            return 2 * x

        @staticmethod
        def backward(ctx, grad):
            return torch.mul(grad, 2, out=ctx.saved_tensors[0])

    x = torch.randn(64, requires_grad=True)
    invertible_checkpoint(Double.apply, lambda y: y / 2, x).sum().backward()
    assert x.grad.tolist() == [2] * 64


def test_check_false_takes_no_samples():
    layer = AdditiveCoupling(faint(mlp(4, Gain())), check=False)
    y = layer(torch.randn(6, 8))
    SETTINGS["gain"] = 0.0
    loss(y).backward()
    assert not layer.f[0][-1].weight.grad.any()


@freeing_forms
@pytest.mark.parametrize("value", [0, 0.1, 10])
def test_an_activation_that_is_only_rounding_is_no_false_alarm(form, value):
    def subnet():
        last = nn.Linear(4, 4)
        nn.init.constant_(last.bias, 0.3), nn.init.constant_(last.weight, 0.01)  # the streams stay constant
        return nn.Sequential(nn.LayerNorm(4), last)

    def program(net):
        y = net(torch.full((6, 8), value, dtype=torch.float32, requires_grad=True))
        loss(y).backward()

    assert_same(form, program, 1e-3, subnet=subnet, dtype=torch.float32)


def test_the_drift_of_16_bits_is_no_false_alarm(device):
    pairs = [[nn.Sequential(nn.LayerNorm(32), mlp(32)) for _ in "fg"] for _ in range(16)]
    x, results = torch.randn(64, 64), []
    for net in (
        InvertibleSequential(*(AdditiveCoupling(*each) for each in pairs)),
        nn.Sequential(*(Plain(*each) for each in pairs)),
    ):
        net.zero_grad()
        with torch.autocast(device.type, torch.bfloat16):
            y = net(x)
        y.square().mean().backward()
        results.append(gradients(net))
    assert 0 < relative_error(*results) < 0.02


def test_a_coupling_whose_updated_stream_is_kept_is_checked_against_that():
    """One element differs, which a sample lets pass, and the first half-step only hands its other input on."""
    corner = torch.zeros(6, 8).double()
    corner[0, 0] = 20
    layer = AdditiveCoupling(Apply(lambda x: x.sin() + Gain()(corner)), Apply(torch.sin))
    outputs = layer(nn.Parameter(batch()), batch() * 1)
    SETTINGS["gain"] = -1.0
    with pytest.raises(InversionError, match="input 0, rebuilt by the inverse"):
        loss(outputs[1]).backward()


def test_under_a_tolerance_what_is_recomputed_is_checked_too():
    layers = [AdditiveCoupling(Apply(lambda x: x + random.gauss(0, 5))) for _ in range(4)]
    y = InvertibleSequential(*layers, tolerance=1e-4)(batch())
    with pytest.raises(InversionError, match=r"recomputed, differs.*random numbers that are not PyTorch's"):
        loss(y).backward()
