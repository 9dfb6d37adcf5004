"""State that changes while the object that holds it stays the same: values of tensors, and parts of arguments."""

import functools
import types

import pytest
import torch
from blocks import all_forms, assert_same, batch, loss
from helpers import engine_runs, of_type
from programs import plain_scan
from torch import nn

from invtorch import InversionError, InversionWarning, invertible_checkpoint, reuse, scan
from invtorch.nn import AdditiveCoupling


class Drifting(nn.Linear):
    """Reads a vector, and then moves it. It does so in evaluation mode too."""

    def __init__(self, is_buffer):
        super().__init__(4, 4)
        (self.register_buffer if is_buffer else self.__setattr__)("offset", torch.zeros(4, dtype=torch.float64))

    def forward(self, x):
        y = (super().forward(x) + self.offset).tanh()
        self.offset += 0.25
        return y


@all_forms
@pytest.mark.parametrize("is_buffer", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_a_vector_that_each_call_moves(form, is_buffer, training):
    def program(net):
        net.train(training)
        sum(loss(net(batch())) for _ in range(3)).backward()
        return [each.offset for each in of_type(net, Drifting)]

    assert_same(form, program, subnet=lambda: Drifting(is_buffer))


@all_forms
def test_statistics_in_evaluation_mode_that_are_changed_between_two_calls(form):
    def program(net):
        losses = []
        for _ in range(4):
            losses.append(loss(net.eval()(batch())))
            if len(losses) > 1:
                for each in of_type(net, Shifted):
                    each.offset += 1
        sum(losses).backward()

    class Shifted(nn.Linear):
        def __init__(self):
            super().__init__(4, 4)
            self.register_buffer("offset", torch.zeros(4))

        def forward(self, x):
            return (super().forward(x) + self.offset).tanh()

    assert_same(form, program, subnet=Shifted)


@all_forms
def test_a_pair_of_activations_that_a_module_holds(form):
    """As a recurrent cell holds `(h, c)`. Each is rebuilt or kept, and gets its gradient."""

    class Cell(nn.Linear):
        def __init__(self):
            super().__init__(4, 4)
            self.state = None

        def forward(self, x):
            return (super().forward(x) * self.state[0] + self.state[1]).tanh()

    def program(net):
        start, losses = torch.randn(6, 4, dtype=torch.float64, requires_grad=True), []
        for scale in (1, 2):
            for cell in of_type(net, Cell):
                cell.state = start.sin() * scale, start.cos()
            losses.append(loss(net(batch())))
        sum(losses).backward()
        return start.grad

    assert_same(form, program, subnet=Cell)


@pytest.mark.parametrize("by_keyword", [False, True])
def test_an_argument_whose_attribute_changes_before_backward(by_keyword):
    def function(x, settings):
        return (x * settings.gain).sinh(), *([] if by_keyword else [settings])

    def inverse(y, settings):
        return y.asinh() / settings.gain, *([] if by_keyword else [None])

    x, settings = batch(), types.SimpleNamespace(gain=0.5)
    args, kwargs = ((), {"settings": settings}) if by_keyword else ((settings,), {})
    with engine_runs():
        y = invertible_checkpoint(function, inverse, x * 1, *args, **kwargs)[0]
        settings.gain = 3
        y.sum().backward()
    torch.testing.assert_close(x.grad, (x / 2).cosh() / 2)
    assert settings.gain == 3


def test_the_rest_of_a_function_reads_what_its_reuse_call_has_stored():
    class Counting(nn.Linear):
        count = 0

        def forward(self, x):
            self.count += 1
            return super().forward(x).tanh()

    def function(a, b):
        return b, a + reuse(f, b), (b * f.count).sin()

    def inverse(b, y, _):
        return y - reuse(f, b), b

    def gradients(call):
        f.count = 0
        return torch.autograd.grad(sum(map(loss, call(a * 1, b * 1))), [a, b, *f.parameters()]), f.count

    f, a, b = Counting(8, 8).double(), batch(), batch()
    with engine_runs():
        actual = gradients(lambda a, b: invertible_checkpoint(function, inverse, a, b))
    torch.testing.assert_close(actual, gradients(function))


@pytest.mark.parametrize("moves", [False, True], ids=["steady", "counting"])
def test_a_loop_over_a_module_with_a_long_table_and_a_counter(moves):
    class Scheduled(nn.Linear):
        def __init__(self):
            super().__init__(8, 8, dtype=torch.float64)
            self.rates, self.count = [0.1 / (1 + index) for index in range(100)], 0

        def forward(self, x):
            self.count += moves
            return self.rates[self.count] * super().forward(x).tanh()

    def step(pair, x):
        return (pair[1], pair[0] + reuse(f, pair[1])), x

    def back(pair, _):
        return pair[1] - reuse(f, pair[0]), pair[0]

    def gradients(run):
        f.count = 0
        last, _ = run(step, back, start, torch.zeros(30))
        return torch.autograd.grad(loss(last[1]), [*start, *f.parameters()]), f.count

    f, start = Scheduled(), (batch(), batch())
    with engine_runs():
        actual = gradients(scan)
    torch.testing.assert_close(actual, gradients(plain_scan))


@all_forms
def test_a_list_of_numbers_whose_item_changes_before_backward(form):
    class Gained(nn.Linear):
        def __init__(self):
            super().__init__(4, 4)
            self.gains = [0.5]

        def forward(self, x):
            return (self.gains[0] * super().forward(x)).tanh()

    def program(net):
        losses = []
        for _ in range(2):
            losses.append(loss(net(batch())))
            for each in of_type(net, Gained):
                each.gains[0] *= 2
        sum(losses).backward()

    assert_same(form, program, subnet=Gained)


@all_forms
def test_a_pre_hook_that_counts_on_one_of_pytorchs_modules(form):
    def count(module, args):
        module.count += 1
        return args[0] / module.count

    def subnet():
        net = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
        net.count = 0
        net.register_forward_pre_hook(count)
        return net

    def program(net):
        (loss(net(batch())) + loss(net(batch()))).backward()
        return [each.count for each in net.modules() if hasattr(each, "count")]

    assert_same(form, program, subnet=subnet)


def test_a_variable_of_a_decorated_function_changes_before_backward():
    def decorated(function):
        return functools.wraps(function)(lambda x: function(x))

    x, gain = batch(), 0.5
    function, inverse = decorated(lambda x: (gain * x).sinh()), torch.no_grad()(lambda y: y.asinh() / gain)
    with engine_runs():
        y = invertible_checkpoint(torch.enable_grad()(function), inverse, x * 1)
        gain = 3
        y.sum().backward()
    torch.testing.assert_close(x.grad, (x / 2).cosh() / 2)


def mean_of(norm):
    return norm.running_mean.clone()


class ThroughHelper(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4, momentum=0.9)

    def forward(self, x):
        hidden, mean = self.linear(x + 1), mean_of(self.norm)
        return (self.norm(hidden) - mean).tanh()


class NamingStatistics(ThroughHelper):
    def statistics(self):
        return self.norm.running_mean


def test_statistics_that_a_helper_reads_are_reported_and_the_advice_works():
    def program(net):
        loss(net(batch())).backward()

    with pytest.raises((InversionError, InversionWarning), match="name `running_mean` in a method"):
        assert_same(AdditiveCoupling, program, subnet=ThroughHelper)
    assert_same(AdditiveCoupling, program, subnet=NamingStatistics)


class Centred(torch.autograd.Function):
    """Its backward subtracts a running mean of the gradients, which it gets as a buffer or as that one's module."""

    @staticmethod
    def forward(ctx, x, holder):
        ctx.module = holder if isinstance(holder, nn.Module) else ctx.save_for_backward(holder)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        mean = ctx.saved_tensors[0] if ctx.module is None else ctx.module.mean
        result = gradient - mean
        mean.data.lerp_(gradient.mean(0), 0.5)
        return result, None


class Centring(nn.Linear):
    def __init__(self, passes_module):
        super().__init__(4, 4)
        self.register_buffer("mean", torch.zeros(4))
        self.passes_module = passes_module

    def forward(self, x):
        return Centred.apply(super().forward(x), self if self.passes_module else self.mean).tanh()


@all_forms
def test_a_buffer_that_backward_updates(form):
    def program(net):
        for _ in range(2):
            loss(net(batch())).backward()

    assert_same(form, program, subnet=lambda: Centring(passes_module=False))


def test_in_a_loop_backward_updates_a_buffer_through_its_module():
    def run(loop):
        torch.manual_seed(0)
        f, start = Centring(passes_module=True).double(), (batch()[:, :4].clone(), batch()[:, 4:].clone())
        last, _ = loop(
            lambda pair, _: ((pair[1], pair[0] + reuse(f, pair[1])), pair[1].sum()),
            lambda pair, _: (pair[1] - reuse(f, pair[0]), pair[0]),
            start,
            torch.zeros(25),
        )
        return torch.autograd.grad(loss(last[1]), f.weight), f.mean

    with engine_runs():
        actual = run(scan)
    torch.testing.assert_close(actual, run(plain_scan))
