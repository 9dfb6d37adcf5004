"""Each recipe in the manual gives plain autograd's gradients, in memory that is flat where autograd's grows."""

import contextlib
import copy

import pytest
import torch
from helpers import (
    ROOT,
    engine_runs,
    examples,
    gradients,
    large,
    on_accelerator,
    peak,
    relative_error,
    unrounded_memory,
)

import invtorch
from invtorch.nn import AdditiveCoupling


@pytest.fixture(scope="module")
def page():
    namespace = {}
    for example in examples(ROOT / "docs" / "recipes.md"):
        exec(example, namespace)
    return namespace


def hyperbolic(page, depth):
    net, image = page["hyperbolic"](depth), torch.randn(large(2), 4, 16, 16)
    return net, lambda: net(image, image)[1].square().mean()


def inference_machine(page, depth, is_shared=False):
    net = (
        invtorch.InvertibleSequential(*[page["iteration"]()] * depth) if is_shared else page["inference_machine"](depth)
    )
    shape = large(2), 1, 16, 16
    truth, mask, start = torch.randn(shape), torch.rand(shape) < 0.5, (large(2), 4, 16, 16)
    for parameter in net.parameters():  # each U-Net starts as the identity
        parameter.data += 0.02 * torch.randn_like(parameter)
    return net, lambda: (net(torch.zeros(start), data=mask * truth, mask=mask)[:, :1] - truth).square().mean()


def mixture(page, depth):
    net, tokens = page["mixture"](depth), torch.randn(256, 32)

    def loss():
        losses = []
        output = net(tokens, losses=losses)
        assert len(losses) == depth
        return output.square().mean() + sum(losses)

    return net, loss


def offloaded(page, depth):
    net, x = page["offloaded"](depth), torch.randn(2, 32)  # so small that the weights' copies make the peak
    net.check = not on_accelerator()  # where a step's checks take a tenth as much as its weights
    return net, lambda: net(x).square().mean()


RECIPES = [hyperbolic, inference_machine, mixture, offloaded]


@pytest.mark.parametrize("recipe", [*RECIPES, lambda page, depth: inference_machine(page, depth, is_shared=True)])
def test_gradients_are_plain_autograds(page, recipe):
    net, loss = recipe(page, 3)
    with invtorch.disabled():
        expected = torch.autograd.grad(loss(), list(net.parameters()))
    with engine_runs():
        loss().backward()
    assert relative_error(gradients(net), expected) < 1e-5


@pytest.mark.parametrize("recipe", RECIPES)
def test_memory_is_flat(page, recipe):
    def measure(depth):
        _, loss = recipe(page, depth)
        return peak(lambda: loss().backward())

    # Each iteration of the inference machine keeps about 50 small tensors for its checks.
    with unrounded_memory() if recipe is inference_machine else contextlib.nullcontext():
        assert measure(8) < 1.05 * measure(4)
    with invtorch.disabled():
        assert measure(4) > 1.5 * measure(1)


def test_the_experts_need_remember(page, monkeypatch):
    """Two experts' scores are so close that rounding chooses between them, in most draws on any processor."""

    def error(seed):
        torch.manual_seed(seed)
        net, loss = mixture(page, 3)
        for layer in net:
            for tensor in layer.g.router.parameters():
                tensor.data[1] = tensor.data[0] * (1 + 1e-6 * torch.randn_like(tensor[0]))
        with invtorch.disabled():
            expected = torch.autograd.grad(loss(), list(net.parameters()))
        return relative_error(torch.autograd.grad(loss(), list(net.parameters())), expected)

    assert max(map(error, range(6))) < 1e-5
    monkeypatch.setitem(page, "remember", lambda fn: fn())
    with pytest.raises(invtorch.InversionError, match="remember"):
        for seed in range(6):
            assert error(seed) < 1e-5


def stack(page, depth):
    return invtorch.InvertibleSequential(*(AdditiveCoupling(page["mlp"](), page["mlp"]()) for _ in range(depth)))


def test_a_step_in_backward_is_the_usual_step(page):
    net, x = stack(page, 3).double(), torch.randn(8, 32).double()
    usual = copy.deepcopy(net)
    optimizer = torch.optim.AdamW(usual.parameters())
    page["step_in_backward"](net)
    for _ in range(2):
        optimizer.zero_grad()
        usual.function(x).square().mean().backward()
        optimizer.step()
        with engine_runs():
            net(x).square().mean().backward()
    torch.testing.assert_close(net.state_dict(), usual.state_dict(), atol=1e-9, rtol=0)


def test_a_step_in_backward_is_flat_with_the_gradients_counted(page):
    def measure(depth, in_backward=True):
        net, x = stack(page, depth), torch.randn(2, 32)
        net.check = not on_accelerator()  # as in `offloaded`
        if in_backward:
            page["step_in_backward"](net)

        def step():
            net(x).square().mean().backward()
            net.zero_grad()

        return peak(step)

    assert measure(8) < 1.05 * measure(4) < measure(8, in_backward=False) / 3
