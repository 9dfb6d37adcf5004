"""What the caller does with a tensor between one lone layer and the next."""

import weakref

import pytest
import torch
from blocks import assert_same, batch, freeing_forms, loss
from helpers import assert_flat, engine_runs, is_freed, large, mlp, peak
from torch import nn

from invtorch import InversionError, InvertibleModule, InvertibleSequential, invertible_checkpoint
from invtorch.nn import AdditiveCoupling

# Each is a view of all the elements, and has 8 columns again.
RESHAPES = {
    "another shape": lambda h: h.view(-1, 8, 1),
    "transposed": lambda h: h.view(8, -1).t(),
}


class Flat(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp(4, nn.Dropout())

    def forward(self, x):
        return self.net(x.flatten(1)).view(x.shape)


@freeing_forms
@pytest.mark.parametrize("reshape", RESHAPES.values(), ids=RESHAPES)
@pytest.mark.parametrize("passes", [1, 2])
def test_a_reshape(form, reshape, passes):
    def program(net):
        y = net[2](reshape(net[1](reshape(net[0](batch())))))
        for left in reversed(range(passes)):
            loss(y).backward(retain_graph=left > 0)
        return y

    assert_same(form, program, subnet=Flat)


@freeing_forms
@pytest.mark.parametrize("reshape", RESHAPES.values(), ids=RESHAPES)
def test_a_freed_input_is_read_across_a_reshape(form, reshape):
    def program(net):
        y = net[1](reshape(net[0](x := batch())))
        seen.append(is_freed(x))
        values = x + 0
        loss(y).backward()
        return values, x.grad

    seen = []
    assert_same(form, program, subnet=Flat)
    assert seen == [False, True]


@pytest.mark.parametrize("reshape", RESHAPES.values(), ids=RESHAPES)
def test_memory_stays_flat_across_reshapes(reshape):
    def peak_at(depth):
        layers, x = [AdditiveCoupling(Flat()) for _ in range(depth)], torch.randn(large(1024), 8)

        def step():
            h = x.clone()
            for layer in layers:
                h = reshape(layer(h))
            h.sum().backward()

        return peak(step)

    assert_flat(peak_at)


@pytest.mark.parametrize("reshape", RESHAPES.values(), ids=RESHAPES)
def test_a_reshape_between_chains_that_mend(reshape):
    def chain(f, g):
        return InvertibleSequential(AdditiveCoupling(f, g), keep_input=False, tolerance=1e-9)

    assert_same(chain, lambda net: loss(net[2](reshape(net[1](reshape(net[0](batch())))))).backward(), subnet=Flat)


def test_an_output_that_is_changed_through_its_reshaped_view_is_reported():
    x = batch()
    h = invertible_checkpoint(torch.sinh, torch.asinh, x * 1).view(8, 6)
    y = invertible_checkpoint(torch.sin, None, h, keep_input=True)
    h.detach().zero_()
    with pytest.raises(InversionError, match="was modified"):
        y.sum().backward()


@freeing_forms
def test_a_freed_input_goes_into_another_layer(form):
    def program(net):
        x = batch()
        h = x * 1
        (loss(net[0](h)) + loss(net[1:](h))).backward()
        return x.grad, h

    assert_same(form, program)


class WithTable(InvertibleModule):
    def __init__(self, shape):
        super().__init__()
        self.register_buffer("table", torch.randn(shape))
        self.weight = nn.Parameter(torch.rand(8) + 1)

    def function(self, x):
        return (x * self.weight + 2 * self.table).asinh()

    def inverse(self, y):
        return (y.sinh() - 2 * self.table) / self.weight


@pytest.mark.parametrize("shape", [(8,), (4, 8)])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("depth", [1, 2])
def test_a_buffer_is_the_input_of_a_run_that_reads_it(shape, training, depth):
    net = InvertibleSequential(*(WithTable(shape) for _ in range(depth)), keep_input=False).train(training)
    weights, table = list(net.parameters()), net[-1].table.clone()
    expected = table
    for layer in net:
        expected = layer.function(expected)
    expected = torch.autograd.grad(loss(expected), weights)
    net(torch.randn(shape))  # In evaluation mode, the calls after this copy no buffer.
    with engine_runs():
        torch.testing.assert_close(torch.autograd.grad(loss(net(net[-1].table)), weights), expected)
    torch.testing.assert_close(net[-1].state_dict()["table"], table)


@pytest.mark.parametrize("training", [True, False])
def test_a_buffer_that_is_offloaded_leaves_no_storage_behind(training):
    layer = WithTable((4, 8)).train(training)
    outputs = [layer(torch.randn(4, 8)) for _ in range(3)]
    storage = weakref.ref(layer.table.untyped_storage())
    layer.table.data = layer.table.data.clone()
    assert storage() is None
    with engine_runs():
        outputs.append(layer(torch.randn(4, 8)))
        loss(sum(outputs)).backward()
