"""A reversed layer that has to be called as a module, since it has hooks or its `forward` has been replaced."""

import contextlib
import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from blocks import Plain, Subclass, batch, loss, stack
from helpers import engine_runs, mlp
from torch.distributed._composable import checkpoint as composable_checkpoint
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from invtorch import InversionError, InvertibleSequential, disabled
from invtorch.nn import AdditiveCoupling


def undone(layers, y):
    for layer in reversed(layers):
        a, b = y.chunk(2, 1)
        b = b - layer.g(a)
        y = torch.cat([a - layer.f(b), b], 1)
    return y


def outcome(y, x, net):
    return y, torch.autograd.grad(loss(y), [x, *net.parameters()], allow_unused=True)


def around_forward(wrapper):
    return lambda layer: setattr(layer, "forward", functools.partial(wrapper, layer.forward))


def in_halves(forward, x):
    return torch.cat([forward(half) for half in x.chunk(2)])


def checkpointed(forward, x):
    return checkpoint(forward, x, use_reentrant=False)


def retried(forward, x):
    with pytest.raises(TypeError, match="unknown"):
        forward(x, unknown=1)
    return forward(x)


@torch.no_grad()
def trial_call(layer, inputs):
    layer.forward(*inputs)


def on_another_thread(forward, x):
    with ThreadPoolExecutor() as pool:
        return pool.submit(forward, x).result()


def test_hooks_fire_once_in_each_direction():
    net, seen = InvertibleSequential(*stack(AdditiveCoupling, 2), *stack(Subclass, 1)), []
    for index, layer in enumerate(net):
        layer.register_forward_hook(lambda layer, inputs, y, index=index: seen.append((index, y.shape)))
    loss(net.reversed()(net(batch()))).backward()
    assert seen == [(index, (6, 8)) for index in (0, 1, 2, 2, 1, 0)]


@pytest.mark.parametrize("outer", [False, True], ids=["alone", "inside another checkpoint"])
@pytest.mark.parametrize("mode", ["invertible", "checkpoint=False", "disabled"])
def test_the_composable_checkpoint_recomputes_a_layer_in_the_direction_that_it_ran(mode, outer):
    f, g, x = mlp(4).double(), mlp(4).double(), batch()
    parameters = [*f.parameters(), *g.parameters()]
    a, b = Plain(f, g)(x).sin().chunk(2, 1)
    b = b - g(a)
    expected = torch.autograd.grad(loss(torch.cat([a - f(b), b], 1)), parameters)

    layer = composable_checkpoint(AdditiveCoupling(f, g, checkpoint=mode != "checkpoint=False"))

    def there_and_back(x):
        return layer.reversed()(layer(x).sin())

    with engine_runs(fallback=mode != "invertible"):
        with disabled() if mode == "disabled" else contextlib.nullcontext():
            y = checkpoint(there_and_back, x, use_reentrant=False) if outer else there_and_back(x)
        torch.testing.assert_close(torch.autograd.grad(loss(y), parameters), expected)


def override_call(layer):
    class Halving(type(layer)):
        def __call__(self, x):
            return in_halves(super().__call__, x)

    layer.__class__ = Halving


CALLS_IT_AGAIN = {
    "from `__call__`": override_call,
    "in halves": around_forward(in_halves),
    "retried": around_forward(retried),
    "halves in a checkpoint": around_forward(lambda forward, x: checkpointed(functools.partial(in_halves, forward), x)),
    "a checkpoint for each half": around_forward(lambda f, x: in_halves(functools.partial(checkpointed, f), x)),
    "from a pre-hook": lambda layer: layer.register_forward_pre_hook(trial_call),
}


@pytest.mark.parametrize("form", [AdditiveCoupling, Subclass])
@pytest.mark.parametrize("name", CALLS_IT_AGAIN)
def test_every_call_of_forward_runs_in_reverse(name, form):
    net, x = InvertibleSequential(*stack(form)), batch()
    CALLS_IT_AGAIN[name](net[1])
    with engine_runs():
        actual = outcome(net.reversed()(x), x, net)
    torch.testing.assert_close(actual, outcome(undone(net, x), x, net))
    torch.testing.assert_close(net(net.inverse(x)), x)


@pytest.mark.parametrize("profiler", [contextlib.nullcontext, lambda: FlopCounterMode(display=False)])
def test_a_hook_that_runs_afterwards_gets_the_function(profiler):
    layer, y, seen = stack(AdditiveCoupling, 1)[0], batch(), []
    layer.register_forward_hook(lambda layer, _, x: seen.append(layer.forward(x)))
    with profiler():  # which adds hooks to every module
        layer.reversed()(y)
    torch.testing.assert_close(seen, [y])


def offloaded(forward, x):
    with torch.autograd.graph.save_on_cpu():
        return forward(x)


@pytest.mark.parametrize("inner", [checkpointed, offloaded])
def test_a_checkpoint_further_out_recomputes_it_in_reverse_too(inner):
    net, x = InvertibleSequential(*stack(AdditiveCoupling)), batch()
    around_forward(lambda forward, x: checkpointed(lambda x: inner(forward, x).sin(), x))(net[1])
    with engine_runs():
        actual = outcome(net.reversed()(x), x, net)
    torch.testing.assert_close(actual, outcome(undone(net[:1], undone(net[1:], x).sin()), x, net))


@pytest.mark.parametrize("has_grad", [False, True])
def test_a_chain_that_a_hook_runs_has_its_own_direction(has_grad):
    net, x, seen = InvertibleSequential(*stack(AdditiveCoupling, 1)), batch(), []

    def round_trip(layer, inputs, output):
        if not seen:
            seen.append(None)
            seen[0] = net(output)

    net[0].register_forward_hook(round_trip)
    with torch.set_grad_enabled(has_grad):
        net.reversed()(x)
    torch.testing.assert_close(seen, [x])


def test_an_inverse_that_calls_its_own_layer_gets_the_function():
    class ByIteration(Subclass):
        def inverse(self, y):
            x = y
            for _ in range(2):
                x = x + y - self(x)
            return x

    layer, x = ByIteration(torch.sin, torch.zeros_like), batch()
    layer.register_forward_hook(lambda *_: None)
    torch.testing.assert_close(layer.reversed()(x), undone([layer], x))


@pytest.mark.parametrize("wrapper", [on_another_thread, lambda forward, x: forward.__self__.function(x)])
def test_a_forward_that_cannot_be_told_the_direction_is_refused(wrapper):
    net, x = InvertibleSequential(*stack(AdditiveCoupling)), batch()
    around_forward(wrapper)(net[1])
    y = net(x)
    for other_way in net.inverse, net.reversed(), torch.no_grad()(net.reversed().forward):
        with pytest.raises(InversionError, match=r"1\) cannot run in reverse.*`del layer.forward`"):
            other_way(y)
    del net[1].forward
    torch.testing.assert_close(net.inverse(y), x)


@pytest.mark.parametrize("skip", [lambda x: x, lambda x: x.view_as(x)])
def test_a_layer_that_is_skipped_is_skipped_in_both_directions(skip):
    net, x = InvertibleSequential(*stack(AdditiveCoupling)), batch()
    net[1].forward = skip
    with engine_runs():
        actual = outcome(net.reversed()(x), x, net)
    torch.testing.assert_close(actual, outcome(undone([net[0], net[2]], x), x, net))


def test_a_reentrant_checkpoint_gives_the_values_and_refuses_the_gradients():
    net, x = InvertibleSequential(*stack(AdditiveCoupling)), batch()
    around_forward(lambda forward, x: (forward(x) + checkpoint(forward, x, use_reentrant=True)) / 2)(net[1])
    torch.testing.assert_close(y := net.reversed()(x), undone(net, x))
    with pytest.raises(InversionError, match=r"1\) ran in reverse.*`use_reentrant=False`"):
        loss(y).backward()


def test_a_layer_may_run_without_gradients():
    net, x = InvertibleSequential(*stack(AdditiveCoupling)), batch()
    around_forward(lambda forward, x: x + (torch.no_grad()(forward)(x) - x).detach())(net[1])
    with engine_runs():
        actual = outcome(net.reversed()(x), x, net)
    h = undone(net[2:], x)
    torch.testing.assert_close(actual, outcome(undone(net[:1], h + (undone(net[1:2], h) - h).detach()), x, net))


def test_a_reentrant_checkpoint_around_the_reversed_layer_needs_no_telling():
    layer, x = AdditiveCoupling(mlp(4).double()), batch()
    layer.register_forward_hook(lambda *_: None)
    a, b = x.sin().chunk(2, 1)
    expected = torch.autograd.grad(((a - layer.f(b)) * b).sum(), [x, *layer.parameters()])
    with engine_runs():
        torch.mul(*checkpoint(layer.reversed(), *x.sin().chunk(2, 1), use_reentrant=True)).sum().backward()
    torch.testing.assert_close([each.grad for each in (x, *layer.parameters())], expected)
