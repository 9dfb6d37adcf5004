"""On an accelerator, checks and overflows are known only when backward ends. The reports have to be as good."""

import copy

import pytest
import torch
from helpers import engine_runs, gradients, is_freed
from torch import nn
from torch.testing import assert_close

import invtorch
from invtorch import InversionError, InversionWarning, invertible_checkpoint
from invtorch._engine import errors
from invtorch._engine.checks import fingerprint
from invtorch.nn import AdditiveCoupling, LeakyReLU


@pytest.fixture(autouse=True)
def checks_are_late(monkeypatch):
    monkeypatch.setattr(fingerprint, "reads_are_free", lambda tensor: False)


class Scale(invtorch.InvertibleModule):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(8) / 10)

    def function(self, x):
        return x * self.weight.exp()

    def inverse(self, y):
        return y / self.weight.exp()


def wrongly_inverted(x):
    return invertible_checkpoint(torch.sinh, lambda y: 2 * y.asinh(), x * 0.9)


def test_an_optimizer_step_in_backward_swallows_no_error():
    net, x = nn.Sequential(Scale(), Scale()), torch.randn(16, 8)
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    for parameter in net.parameters():
        parameter.register_post_accumulate_grad_hook(lambda _: (optimizer.step(), optimizer.zero_grad())[0])
    y = wrongly_inverted(net(x))
    assert is_freed(x)
    with pytest.raises(InversionError, match="sinh: input 0"):
        y.sum().backward()


def test_one_layers_error_leaves_the_input_of_another_readable():
    x = torch.randn(16, 8)
    values, y = x.clone(), wrongly_inverted(Scale()(x))
    assert is_freed(x)
    with pytest.raises(InversionError, match="sinh: input 0"):
        y.sum().backward()
    assert_close(x, values)


def test_the_limit_is_that_of_forwards_precision():
    def step(forward, backward):
        try:
            torch.set_float32_matmul_precision(forward)
            y = invertible_checkpoint(lambda x: x.sinh(), lambda y: 1.002 * y.asinh(), x * 1)
            torch.set_float32_matmul_precision(backward)
            y.sum().backward()
        finally:
            torch.set_float32_matmul_precision("highest")

    x = torch.randn(64, 8, requires_grad=True)
    step("high", "highest")  # A warning would fail the test.
    with pytest.warns(InversionWarning, match="input 0"):
        step("highest", "high")


class Masked(invtorch.InvertibleModule):
    def function(self, x, mask):
        return x.sinh() + mask

    def inverse(self, y, mask):
        return (y - mask).asinh()


def masked_gradient(layer, x):
    logits = layer(x * 1, mask=torch.tensor([0, 0, 0, -torch.inf], dtype=x.dtype))
    return torch.autograd.grad(logits.softmax(1)[:, 0].sum(), x)


def test_an_infinite_output_is_reported():
    with pytest.warns(InversionWarning, match="Masked: forward left an inf or a NaN.*`invertible=False`.*`tolerance`"):
        masked_gradient(Masked(), torch.randn(16, 4, requires_grad=True))


def test_in_float16_an_infinite_output_is_reported_when_it_comes_again():
    x = torch.randn(16, 4, dtype=torch.float16, requires_grad=True)
    assert not masked_gradient(Masked(), x)[0].isfinite().all()  # so `GradScaler` would skip the step
    with pytest.warns(InversionWarning, match="Masked: forward left an inf or a NaN"):
        masked_gradient(Masked(), x)


@pytest.mark.parametrize(
    "build",
    [lambda: Masked(invertible=False), lambda: invtorch.InvertibleSequential(LeakyReLU(0.5), Masked(), tolerance=1e-4)],
    ids=["invertible", "tolerance"],
)
def test_the_remedies_for_an_infinite_output(build):
    layer, x = build(), torch.randn(16, 4, requires_grad=True)
    with engine_runs():
        actual = masked_gradient(layer, x)
    with invtorch.disabled():
        expected = masked_gradient(layer, x)
    assert expected[0].isfinite().all()
    assert_close(actual, expected)


def test_an_infinite_input_that_the_layer_squashes_is_reported():
    def gradient(**options):
        y = invertible_checkpoint(lambda x: x.sigmoid() * weight, lambda y: (y / weight).logit(), x * 1, **options)
        return torch.autograd.grad(y.sum(), [x, weight])

    x, weight = torch.tensor([0.5, -1, -torch.inf], requires_grad=True), torch.rand(3).add(1).requires_grad_()
    with pytest.warns(InversionWarning, match="input 0.* had an inf or a NaN.*cannot be checked.*`keep_input=True`"):
        gradient()
    with engine_runs():
        actual = gradient(keep_input=True)
    assert_close(actual, torch.autograd.grad((x.sigmoid() * weight).sum(), [x, weight]))


def test_an_infinite_argument_of_reuse_is_not_reported():
    def update(b):
        return invtorch.reuse(torch.softmax, b + torch.tensor([0, 0, -torch.inf]), 0)

    a, b = torch.randn(3, requires_grad=True), torch.randn(3, requires_grad=True)
    with engine_runs():
        y, _ = invertible_checkpoint(lambda a, b: (a + update(b), b), lambda y, b: (y - update(b), b), a * 1, b * 1)
        actual = torch.autograd.grad(y.square().sum(), [a, b])
    assert_close(actual, torch.autograd.grad((a + update(b)).square().sum(), [a, b]))


def test_a_loop_mends_an_infinite_state():
    def step(state, x):
        return state + x, (state / 10).clamp(-5, 5) * weight

    weight, xs = torch.randn(4, requires_grad=True), torch.randn(40, 4)
    xs[20, 3] = -torch.inf
    with engine_runs():
        last, ys = invtorch.scan(step, lambda state, x: state - x, weight * 1, xs)
        actual = torch.autograd.grad(last[:3].sum() + ys.sum(), weight)
    state, loss = weight, 0
    for x in xs:
        state, y = step(state, x)
        loss = loss + y.sum()
    assert_close(actual, torch.autograd.grad(state[:3].sum() + loss, weight))


class Averaging(nn.Linear):
    """It updates a matrix through `.data`, as a codebook does, in every `period`-th call of training."""

    def __init__(self, period, reads):
        super().__init__(4, 4)
        self.register_buffer("mean", torch.zeros(1, 4))
        self.period, self.reads, self.calls = period, reads, 0

    def forward(self, x):
        hidden = super().forward(x)
        self.calls += 1
        if self.training and self.calls % self.period == 0:
            self.mean.data.lerp_(hidden.detach().mean(0, keepdim=True), 0.5)
        return (hidden - self.mean if self.reads else hidden).tanh()


@pytest.mark.parametrize(("period", "reads", "modes"), [(1, True, [False, True]), (2, False, [True] * 4)])
def test_a_buffer_that_its_first_call_left_alone_is_updated_once(period, reads, modes):
    layer, x = AdditiveCoupling(Averaging(period, reads)), torch.randn(16, 8) + 1
    twin = copy.deepcopy(layer.f)
    for mode in modes:
        with engine_runs():
            layer.train(mode)(x.clone()).square().sum().backward()
        (x[:, :4] + twin.train(mode)(x[:, 4:])).square().sum().backward()
    assert twin.mean.any()
    assert_close([layer.f.mean, *gradients(layer)], [twin.mean, *gradients(twin)])


def test_a_run_whose_checks_all_fail_looks_for_one_layers_path(monkeypatch):
    """Each search goes through all the objects of the process."""
    net, searched, locate = invtorch.InvertibleSequential(*(Scale() for _ in range(30))), [], errors._locate
    net[-1].inverse = torch.neg
    monkeypatch.setattr(errors, "_locate", lambda layer: searched.append(layer) or locate(layer))
    with pytest.raises(InversionError, match=r"Scale \(layer 29\)"):
        net(torch.randn(16, 8)).sum().backward()
    assert searched == [net[-1]]


def test_an_overflow_that_comes_in_every_step_looks_for_the_path_once(monkeypatch):
    net, searched, locate = nn.ModuleList([Masked()]), [], errors._locate
    monkeypatch.setattr(errors, "_locate", lambda layer: searched.append(layer) or locate(layer))
    for _ in range(3):
        with pytest.warns(InversionWarning, match=r"Masked \(layer 0\): forward left an inf"):
            masked_gradient(net[0], torch.randn(16, 4, requires_grad=True))
    assert searched == [net[0]]
