"""A step of Glow is its three layers in turn, whether or not they are fused."""

import pytest
import torch
from helpers import engine_runs, gradients, is_freed
from torch import nn

import invtorch
from invtorch.nn import ActNorm, AffineCoupling, Conv1x1, Glow, Permute


def trained_step():
    flow = Glow(1, 1, 1, 4).double()
    flow(3 + 2 * torch.randn(4, 1, 4, 4).double())
    for parameter in flow.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return flow.step0


class Doubling(ActNorm):
    def function(self, x):
        return 2 * super().function(x)

    def inverse(self, y):
        return super().inverse(y / 2)


CHANGES = {
    "none": lambda step: None,
    "orthogonal": lambda step: setattr(step, "mix", Conv1x1(4, orthogonal=True)),
    "replaced": lambda step: setattr(step, "mix", Permute(4)),
    "subclassed": lambda step: setattr(step, "norm", Doubling(4).eval()),
    "appended": lambda step: step.append(Permute(4)),
    "two subnetworks": lambda step: setattr(step.coupling, "g", nn.Conv2d(2, 4, 1)),
    "other dim": lambda step: setattr(step, "coupling", AffineCoupling(nn.Linear(1, 2), dim=3)),
    "hook": lambda step: step.mix.register_forward_pre_hook(lambda _, args: args[0] + 1),
    "patched": lambda step: vars(step.mix).update(function=torch.neg, inverse=torch.neg),
    "learned deviation": lambda step: step.norm.std.requires_grad_(),
    "frozen": lambda step: step.norm.requires_grad_(False),
}


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_it_equals_its_layers_in_turn(change, reverse, device):
    step = trained_step()
    CHANGES[change](step)
    step.double()
    values = torch.randn(3, 4, 2, 2).double()

    def run(layers):
        step.zero_grad()
        x = values.clone().requires_grad_()
        y, total = x * 1, 0
        for layer in [each.reversed() for each in layers[::-1]] if reverse else layers:
            y, logdet = layer(y, logdet=True)
            total = total + logdet
        (y.sin().sum() + total.square().sum()).backward()
        return y, total, x.grad, gradients(step)

    with invtorch.disabled():
        expected = run(list(step))
    with engine_runs():
        torch.testing.assert_close(run([step]), expected, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("option", [("keep_input", True), ("invertible", False), ("checkpoint", False)])
def test_an_option_of_one_of_its_layers_holds(option):
    step, x = trained_step(), torch.randn(3, 4, 2, 2).double()
    setattr(step.norm, *option)
    with invtorch.disabled():
        expected = torch.autograd.grad(step(x).sin().sum(), list(step.parameters()))
    with engine_runs():
        y = step(x)
        assert not is_freed(x)
        torch.testing.assert_close(torch.autograd.grad(y.sin().sum(), list(step.parameters())), expected)


def test_backward_uses_the_layers_that_forward_did():
    step, x = trained_step(), torch.randn(3, 4, 2, 2).double()
    parameters = list(step.parameters())
    with invtorch.disabled():
        expected = torch.autograd.grad(step(x).sin().sum(), parameters)
    y = step(x.clone())
    step.norm.std = step.norm.std * 2
    step.mix, step.coupling.clamp = Conv1x1(4), 0.1
    torch.testing.assert_close(torch.autograd.grad(y.sin().sum(), parameters), expected)


def test_a_weight_changed_in_place_is_an_error():
    step = trained_step()
    y = step(torch.randn(3, 4, 2, 2).double())
    with torch.no_grad():
        step.mix.triangles += 1
    with pytest.raises(invtorch.InversionError, match="`triangles`, which the layer uses, was modified"):
        y.sum().backward()


@pytest.mark.parametrize("dtype", [torch.float16, torch.uint8])
def test_an_input_that_is_promoted_gives_the_same_in_every_call(dtype):
    flow, x = Glow(1, 1, 1, 4), (9 * torch.rand(8, 1, 4, 4)).to(dtype)
    first = flow(x, logdet=True)  # which sets the `ActNorm`, and so is not fused
    torch.testing.assert_close(flow(x, logdet=True), first)


@pytest.mark.cpu_only
def test_a_complex_step_counts_its_log_determinant_twice_in_every_call():
    flow, x = Glow(1, 1, 1, 4, dtype=torch.complex64), 3 * torch.randn(8, 1, 4, 4, dtype=torch.complex64)
    flow.step0.coupling.f = nn.Conv2d(2, 4, 1, dtype=torch.complex64)
    first = flow(x, logdet=True)
    torch.testing.assert_close(flow(x, logdet=True), first)


@pytest.mark.cpu_only
def test_weights_in_16_bits_beside_statistics_in_32():
    """FSDP's mixed precision leaves a model like that."""
    flow, x = Glow(1, 1, 1, 4), torch.randn(8, 1, 4, 4)
    expected = flow(x)
    for parameter in flow.parameters():
        parameter.data = parameter.data.bfloat16()
    torch.testing.assert_close(flow(x.bfloat16()), expected.bfloat16(), rtol=0.05, atol=0.05)
