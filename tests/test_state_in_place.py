"""State that changes while the object that holds it stays the same: values of tensors, and parts of arguments."""

import functools
import types

import pytest
import torch
from blocks import all_forms, assert_same, batch, loss
from helpers import engine_runs, of_type
from programs import plain_scan
from torch import nn

from invtorch import invertible_checkpoint, reuse, scan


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
