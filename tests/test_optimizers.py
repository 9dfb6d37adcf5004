"""Optimizers move the weights that a replay needs: after backward, during it, or with no backward at all."""

import queue

import pytest
import torch
from blocks import all_forms, assert_same, batch, freeing_forms, loss, stack
from helpers import Counted, engine_runs, is_freed, mlp, needs_torchscript, peak
from torch import nn

import invtorch
from invtorch import InvertibleModule, InvertibleSequential
from invtorch.nn import ActNorm, AffineCoupling, Conv1x1


def with_optimizer(parameter):
    optimizer = torch.optim.AdamW([parameter], 0.1)
    parameter.register_post_accumulate_grad_hook(lambda _: optimizer.step())


def through_data(parameter):
    def hook(parameter):
        parameter.data -= 0.1 * parameter.grad.sign()

    parameter.register_post_accumulate_grad_hook(hook)


updates = pytest.mark.parametrize("update", [with_optimizer, through_data])


class BiasLast(nn.Linear):
    """Its bias gets a gradient before any saved tensor is needed."""

    def forward(self, x):
        return (x @ self.weight).tanh() + self.bias


@all_forms
@updates
def test_a_step_during_backward(form, update):
    def program(net):
        y = net(batch())
        for parameter in net.parameters():
            update(parameter)
        loss(y).backward()
        return list(net.parameters())

    assert_same(form, program, subnet=lambda: BiasLast(4, 4))


class Scale(InvertibleModule):
    def __init__(self):
        super().__init__()
        self.log_scale, self.shift = nn.Parameter(torch.randn(8) / 10), nn.Parameter(torch.randn(8))

    def function(self, x):
        return x * self.log_scale.exp() + self.shift

    def inverse(self, y):
        return (y - self.shift) / self.log_scale.exp()

    def log_det(self, x):
        return self.log_scale.sum().expand(len(x))


@updates
@pytest.mark.parametrize("chain", [InvertibleSequential, nn.Sequential])
def test_a_step_during_backward_in_layers_with_weights_of_their_own(update, chain):
    def run(is_plain):
        torch.manual_seed(0)
        net, h = chain(Scale(), ActNorm(8).eval(), Conv1x1(8), Scale()).double(), batch()
        for parameter in net.parameters():
            update(parameter)
        for call in [layer.function for layer in net] if is_plain else [net]:
            h = call(h)
        loss(h).backward()
        return [(each, each.grad) for each in net.parameters()]

    with engine_runs():
        torch.testing.assert_close(run(False), run(True))


@freeing_forms
def test_an_optimizer_leaves_alone_what_does_not_depend_on_it(form):
    generator, critic, z = stack(form, subnet=lambda: Counted(mlp(4))), nn.Linear(8, 1).double(), batch()
    fake = generator(z)
    critic(fake.detach()).sum().backward()
    torch.optim.SGD(critic.parameters(), 0.1).step()
    assert is_freed(z)
    loss(fake).backward()
    assert {each.calls for each in generator.modules() if isinstance(each, Counted)} == {2}


def lbfgs(net, x, step=lambda optimizer, closure: optimizer.step(closure)):
    optimizer, train = torch.optim.LBFGS(net.parameters(), max_iter=4), batch()

    def closure():
        optimizer.zero_grad()
        (value := loss(net(train))).backward()
        net(x)
        return value.detach()

    step(optimizer, closure)


def lbfgs_by_keyword(net, x):
    lbfgs(net, x, lambda optimizer, closure: optimizer.step(closure=closure))


def last_layer_only(net, x):
    loss(net(batch())).backward()
    net(x)
    torch.optim.SGD(net[-1].parameters(), 0.1).step()


@freeing_forms
@pytest.mark.parametrize("event", [lbfgs, lbfgs_by_keyword, last_layer_only, lambda net, x: (net(x), net.float())])
def test_the_batch_outlives(form, event):
    x = batch(requires_grad=False)
    values = x.clone()
    event(stack(form), x)
    torch.testing.assert_close(x, values, atol=1e-6, rtol=0)


@freeing_forms
@pytest.mark.parametrize(
    "export",
    [
        pytest.param(lambda net, args: torch.jit.trace(net, args), marks=needs_torchscript, id="trace"),
        pytest.param(lambda net, args: torch.export.export(net, args).module(), id="export"),
    ],
)
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:`torch.jit")
def test_a_freed_batch_serves_as_the_example_for_export(form, export):
    net, x = stack(form), batch(requires_grad=False)
    values = x.clone()
    with invtorch.disabled():
        expected = net(values)
    net(x)
    assert is_freed(x)
    torch.testing.assert_close(export(net, (x,))(values), expected)


@updates
def test_a_step_during_backward_from_the_log_determinant_alone(update):
    def run(is_plain):
        torch.manual_seed(0)
        net, x = InvertibleSequential(Scale(), AffineCoupling(nn.Linear(4, 8)), Scale()).double(), batch()
        for parameter in net.parameters():
            update(parameter)
        (net.function_and_log_det(x) if is_plain else net(x, logdet=True))[1].sum().backward()
        return [(each, each.grad) for each in net.parameters()]

    with engine_runs():
        torch.testing.assert_close(run(False), run(True))


class Gathering(nn.Module):
    """As under DeepSpeed's third stage, its weight is empty except during its own forward and backward."""

    def __init__(self):
        super().__init__()
        self.weight, self.values = nn.Parameter(torch.empty(0)), torch.randn(4, dtype=torch.float64)

    def gather(self, _=None):
        self.weight.data = self.values

    def forward(self, x):
        self.gather()
        y = (x * self.weight).tanh()
        y.register_hook(self.gather)
        if not invtorch.replaying():
            self.weight.data = self.values.new_empty(0)
        return y


@all_forms
def test_weights_that_are_emptied_after_each_call(form):
    assert_same(form, lambda net: loss(net(batch())).backward(), subnet=Gathering)


class Failing(InvertibleModule):
    """Its inverse raises the first few times."""

    def __init__(self, failures):
        super().__init__()
        self.scale, self.failures, self.attempts = nn.Parameter(torch.ones(())), failures, queue.SimpleQueue()

    def function(self, x):
        return x * self.scale

    def inverse(self, y):
        self.attempts.put(None)
        if self.attempts.qsize() <= self.failures:
            raise ValueError
        return y / self.scale


@pytest.mark.parametrize(("failures", "attempts"), [(1, 2), (100, 3)])
def test_an_optimizer_tries_again_to_rebuild_a_batch_but_not_for_ever(failures, attempts):
    layer, x = Failing(failures), torch.ones(4)
    optimizer = torch.optim.SGD(layer.parameters())
    layer(x)
    for _ in range(10):
        optimizer.step()
    assert layer.attempts.qsize() == attempts
    assert is_freed(x) == (failures > attempts)


def test_a_step_lets_go_of_each_output_as_it_rebuilds_the_input():
    layer, batches = Failing(0), [torch.ones(2**14) for _ in range(20)]
    optimizer = torch.optim.SGD(layer.parameters())

    def evaluate_and_step():
        inputs = [each.clone() for each in batches]
        for x in inputs:
            layer(x)
        assert all(map(is_freed, inputs))
        optimizer.step()
        assert not any(map(is_freed, inputs))

    assert peak(evaluate_and_step) < 30 * batches[0].nbytes


def test_a_step_in_backward_sees_the_layers_that_a_hook_has_just_called():
    first, second, x = Failing(0), Failing(0), torch.ones(4)
    outputs, trigger = [first(x)], torch.ones((), requires_grad=True)
    second.scale.grad = torch.ones(())

    def hook(_):
        torch.optim.SGD([trigger]).step()
        second(outputs.pop())
        torch.optim.SGD(second.parameters(), 0.5).step()

    trigger.register_post_accumulate_grad_hook(torch.enable_grad()(hook))
    trigger.backward()
    assert second.scale == 0.5 and x.tolist() == [1, 1, 1, 1]


@freeing_forms
def test_a_step_in_backward_rebuilds_a_batch_that_another_graph_has_freed(form):
    net, values = stack(form), batch(requires_grad=False)
    for parameter in net.parameters():
        with_optimizer(parameter)
    for _ in range(2):
        net[0](x := values.clone())
        y = net(own := values.clone())
        assert is_freed(x) and is_freed(own)
        loss(y).backward()
        torch.testing.assert_close([x, own], [values, values])
