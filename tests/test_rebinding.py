"""Activations that get new data after autograd has saved them, as in `p.data = p.data.round()`."""

import copy
import gc
import weakref
from unittest import mock

import pytest
import torch
from blocks import all_forms, assert_same, batch, freeing_forms, loss, stack
from callables import PATCHES
from helpers import assert_flat, engine_runs, gradients, large, of_type, peak
from programs import plain_scan
from torch import nn
from torch.testing import assert_close

from invtorch import InvertibleModule, InvertibleSequential, convert, disabled, reuse, scan
from invtorch._engine.snapshots.verdicts import NEVER_REBINDS
from invtorch._engine.steps.calls import Call
from invtorch.nn import AdditiveCoupling


@pytest.fixture(autouse=True)
def no_verdict_so_far():
    """The forms' functions are shared, and stay watched once one of their calls has rebound."""
    with mock.patch.dict(NEVER_REBINDS, clear=True):
        yield


def rounded(activation):
    activation.data = (4 * activation.data).round() / 4
    return activation


def input_rounded(h):
    before = h.sin()
    return before + rounded(h).cos()


def transposed(h):
    p = h[:4].sigmoid()
    p.data = p.data.T
    return h @ p


def differentiated(h):
    p = rounded(h.sigmoid())
    with torch.enable_grad():
        q = rounded((z := h.detach().requires_grad_()).sigmoid())
        return p * torch.autograd.grad(q.sum(), z)[0]


USES = {
    "a result": lambda h: rounded(h.sigmoid()),
    "a result made in place": lambda h: rounded(h.relu_()),
    "a result that gets a view of its own data": transposed,
    "an input": input_rounded,
    "a result whose gradient the call takes": differentiated,
}


class Rounding(nn.Module):
    def __init__(self, use="a result", is_on=True):
        super().__init__()
        self.first, self.last, self.use, self.is_on = nn.Linear(4, 4), nn.Linear(4, 4), use, is_on

    def forward(self, x):
        return self.last((USES[self.use] if self.is_on else torch.sigmoid)(self.first(x)))


def with_a_hook():
    net = nn.Sequential(nn.Linear(4, 4), nn.Sigmoid(), nn.Linear(4, 4))
    net[1].register_forward_hook(lambda module, args, output: rounded(output))
    return net


def three_steps(net):
    for _ in range(3):
        loss(net(batch())).backward()


@all_forms
@pytest.mark.parametrize("use", USES)
def test_autograd_keeps_the_old_data_of_a_result_and_follows_that_of_an_input(form, use):
    assert_same(form, three_steps, subnet=lambda: Rounding(use))


def rounding_sigmoid(self, x):
    p = x.sigmoid()
    p.data = (4 * p.data).round() / 4
    return p


@all_forms
@pytest.mark.parametrize("patch", PATCHES)
def test_in_a_forward_that_replaces_pytorchs_own(form, patch, patch_forward):
    def subnet():
        net = nn.Sequential(nn.Linear(4, 4), nn.Sigmoid(), nn.Linear(4, 4))
        patch(net[1], rounding_sigmoid, patch_forward)
        return net

    assert_same(form, three_steps, subnet=subnet)


torch.fx.wrap("rounded")


@all_forms
def test_in_a_function_that_a_traced_module_calls(form):
    assert_same(form, three_steps, subnet=lambda: torch.fx.symbolic_trace(Rounding()))


@all_forms
def test_in_a_hook(form):
    assert_same(form, three_steps, subnet=with_a_hook)


@freeing_forms
def test_from_a_later_step_on(form):
    """That is found for a subnetwork of a coupling or of a `reuse` call, which has a shared snapshot."""

    def program(net):
        three_steps(net)
        for each in of_type(net, Rounding):
            each.is_on = True
        three_steps(net)

    assert_same(form, program, subnet=lambda: Rounding(is_on=False))


@all_forms
@pytest.mark.parametrize("steps_before", [0, 2])
def test_after_a_call_that_raised(form, steps_before):
    def program(net):
        for _ in range(steps_before):
            loss(net(batch())).backward()
        with pytest.raises(RuntimeError):
            net(batch().repeat(1, 2))
        three_steps(net)

    assert_same(form, program, subnet=Rounding)


@pytest.mark.parametrize("names", [("rounding", "smooth"), ("smooth", "rounding")])
def test_in_one_of_the_methods_that_a_layer_reuses(names):
    class Layer(InvertibleModule):
        def __init__(self):
            super().__init__()
            self.linear, self.names = nn.Linear(4, 4, dtype=torch.float64), names

        def smooth(self, x):
            return self.linear(x).tanh()

        def rounding(self, x):
            p = self.linear(x).sigmoid()
            p.data = p.data.round()
            return p

        def function(self, a, b):
            a = a + reuse(getattr(self, self.names[0]), b)
            return a, b + reuse(getattr(self, self.names[1]), a)

        def inverse(self, a, b):
            b = b - reuse(getattr(self, self.names[1]), a)
            return a - reuse(getattr(self, self.names[0]), b), b

    def gradient(call):
        return torch.autograd.grad(loss(sum(call(a * 1, b * 1))), layer.linear.weight)

    layer, (a, b) = Layer(), batch().detach().chunk(2, 1)
    for _ in range(3):
        with engine_runs():
            assert_close(gradient(layer), gradient(layer.function))


@all_forms
def test_second_derivatives(form):
    def program(net):
        (gradient,) = torch.autograd.grad(loss(net(x := batch())), x, create_graph=True)
        gradient.square().sum().backward()

    assert_same(form, program, subnet=Rounding)


@pytest.mark.parametrize("kind", ["budget", "converted"])
def test_against_the_disabled_model(kind):
    if kind == "budget":
        net = InvertibleSequential(*(AdditiveCoupling(Rounding(), Rounding()) for _ in range(4)), budget=2000)
    else:
        convert.residual(net := nn.Sequential(*(Rounding() for _ in range(3))))
    twin, x = copy.deepcopy(net.double()), batch()[:, : 8 if kind == "budget" else 4].detach()
    for _ in range(2):
        with engine_runs(fallback=kind == "budget"):
            loss(net(x)).backward()
        with disabled():
            loss(twin(x)).backward()
    assert_close(gradients(net), gradients(twin))


@pytest.mark.parametrize("call", [reuse, lambda f, x: f(x)], ids=["reused", "directly"])
@pytest.mark.parametrize("has_inverse", [True, False])
def test_in_a_loop(call, has_inverse):
    def step(pair, _):
        return (pair[1], pair[0] + call(f, pair[1])), pair[1].sum()

    def back(pair, _):
        return pair[1] - call(f, pair[0]), pair[0]

    def gradient(loop):
        last, _ = loop(step, back if has_inverse else None, start, torch.zeros(25))
        return torch.autograd.grad(loss(last[1]), list(f.parameters()))

    f, start = Rounding().double(), (batch()[:, :4].clone(), batch()[:, 4:].clone())
    with engine_runs():
        actual = [gradient(scan) for _ in range(2)]
    assert_close(actual, [gradient(plain_scan)] * 2)


def test_memory_stays_flat():
    def peak_at(depth):
        net = InvertibleSequential(*(AdditiveCoupling(Rounding(), Rounding()) for _ in range(depth))).double()
        x = torch.randn(large(2048), 8, dtype=torch.float64)
        return peak(lambda: loss(net(x)).backward())

    assert_flat(peak_at)


@all_forms
def test_inside_a_layer_that_is_searched_for_each_call(form):
    def program(net):
        for layer in net:
            layer.register_forward_hook(lambda *args: None)
        three_steps(net)

    assert_same(form, program, subnet=Rounding)


class Counting(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x).tanh()


def hooked():
    net = nn.Linear(4, 4)
    net.register_forward_hook(lambda module, args, output: output.tanh())
    return net


@all_forms
@pytest.mark.parametrize("subnet", [lambda: Rounding(is_on=False), lambda: Counting(4, 4), hooked])
def test_code_that_rebinds_nothing_is_not_watched_again(form, subnet):
    net = stack(form, subnet=subnet)
    gc.collect()
    three_steps(net)
    with engine_runs(), mock.patch.object(Call, "_record_closely", side_effect=AssertionError):
        three_steps(net)


def test_a_module_that_no_longer_rebinds_is_not_watched_again():
    layer = AdditiveCoupling(Rounding()).double()
    three_steps(layer)
    layer.f.is_on = False
    three_steps(layer)
    with engine_runs(), mock.patch.object(Call, "_record_closely", side_effect=AssertionError):
        three_steps(layer)


def test_a_module_whose_attribute_moves_between_steps_is_not_watched_again():
    layer = AdditiveCoupling(Rounding(is_on=False)).double()
    loss(layer(batch())).backward()
    with engine_runs(), mock.patch.object(Call, "_record_closely", side_effect=AssertionError):
        for layer.f.temperature in (0.9, 0.8):
            loss(layer(batch())).backward()


def test_a_child_that_is_a_weak_proxy():
    layer, x = AdditiveCoupling(Rounding()).double(), batch()
    first, last = layer.f.first, layer.f.last
    last.bias.requires_grad_(False)
    layer.f.last = weakref.proxy(last)
    with engine_runs():
        actual = torch.autograd.grad(loss(layer(x * 1)), first.weight)
    assert_close(actual, torch.autograd.grad(loss(x[:, :4] + layer.f(x[:, 4:])), first.weight))
