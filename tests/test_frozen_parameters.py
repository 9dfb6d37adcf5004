"""Frozen parameters that a module writes through `.data`, and so uses as buffers."""

import copy
import gc
from unittest import mock

import pytest
import torch
from blocks import all_forms, assert_same, batch, loss, stack
from helpers import assert_flat, capturing, checkpoint_selectively, engine_runs, gradients, large, mlp, peak
from programs import plain_scan
from torch import nn
from torch.nn.functional import linear, normalize, one_hot
from torch.testing import assert_close

from invtorch import (
    InversionError,
    InversionWarning,
    InvertibleModule,
    InvertibleSequential,
    convert,
    disabled,
    invertible_checkpoint,
    reuse,
    scan,
)
from invtorch._engine.snapshots import frozen
from invtorch._engine.snapshots.search import Search
from invtorch._engine.snapshots.verdicts import WRITTEN
from invtorch._engine.steps.stretch import Pace
from invtorch.nn import AdditiveCoupling


def frozen_parameter(values):
    return nn.Parameter(values, requires_grad=False)


class PowerIteration(nn.Linear):
    """A spectral norm that gives its vectors new data."""

    def __init__(self):
        super().__init__(4, 4)
        self.left, self.right = frozen_parameter(torch.randn(4)), frozen_parameter(torch.randn(4))

    def forward(self, x):
        self.right.data = normalize(self.weight.data.T @ self.left.data, dim=0)
        self.left.data = normalize(self.weight.data @ self.right.data, dim=0)
        return linear(x, self.weight / (self.left @ self.weight @ self.right), self.bias).tanh()


class Statistics(nn.Linear):
    """It keeps a mean and a count in training. Nothing reads them, so no check could notice a second update."""

    def __init__(self):
        super().__init__(4, 4)
        self.mean, self.count = frozen_parameter(torch.zeros(4)), frozen_parameter(torch.tensor(0))

    def forward(self, x):
        hidden = super().forward(x)
        if self.training:
            self.mean.data.lerp_(hidden.detach().mean(0), 0.5)
            self.count.data += 1
        return hidden.tanh()


class Codebook(nn.Module):
    """It moves a matrix of a stock module, after reading it. Its `forward` does not name `data`."""

    def __init__(self, size=3):
        super().__init__()
        self.encode, self.codes = nn.Linear(4, 4), nn.Embedding(size, 4).requires_grad_(False)

    def forward(self, x):
        hidden = self.encode(x)
        nearest = (hidden.detach()[:, None] - self.codes.weight).norm(dim=2).argmin(1)
        codes = self.codes(nearest)
        self.move(one_hot(nearest, len(self.codes.weight)).to(x.dtype).T @ hidden.detach())
        return (hidden + codes).tanh()

    def move(self, target):
        self.codes.weight.data.lerp_(target, 0.1)


class Decaying(nn.Module):
    """Its `forward` writes a large matrix of a stock module."""

    def __init__(self):
        super().__init__()
        self.wide, self.last = nn.Linear(4, 2000).requires_grad_(False), nn.Linear(2000, 4)

    def forward(self, x):
        self.wide.weight.data = self.wide.weight.data * 0.9
        return self.last((self.wide(x.detach()) * x[:, :1]).tanh())


class Tied(nn.Linear):
    """It writes a parameter, and reads another that has the same memory."""

    def __init__(self):
        super().__init__(4, 4, dtype=torch.float64)
        self.written = frozen_parameter(torch.zeros(4, dtype=torch.float64))
        self.read = frozen_parameter(self.written.data)

    def forward(self, x):
        self.written.data += x.detach().std(0)
        return (super().forward(x) + self.read).sin()


class TiedInAFlatTensor(Tied):
    """The memory that the two share lies behind that of a third, which it writes too."""

    def __init__(self):
        super().__init__()
        flat = torch.zeros(8, dtype=torch.float64)
        del self.written, self.read
        self.count, self.written, self.read = map(frozen_parameter, (flat[:4], flat[4:], flat[4:]))

    def forward(self, x):
        self.count.data += 1
        return super().forward(x)


class TiesThem(Tied):
    """The two have memory and values of their own until its first call."""

    def __init__(self):
        super().__init__()
        self.read.data = torch.ones(4, dtype=torch.float64)

    def forward(self, x):
        before = self.read - self.written
        self.read.data = self.written.data
        return super().forward(x) + before


class UntiesThem(Tied):
    def forward(self, x):
        y = super().forward(x)
        self.read.data = self.read.data * 0.5
        return y


class Resets(nn.Linear):
    """From its second call on, it ends with the values that it began with, in new memory."""

    def __init__(self):
        super().__init__(4, 4)
        self.table = frozen_parameter(torch.randn(2, 4))

    def forward(self, x):
        self.table.data += 0.25
        y = super().forward(x) + self.table.sum(0)
        self.table.data = torch.ones_like(self.table)
        return y.sin()


def state(net):
    return [each.clone() for each in net.parameters() if not each.requires_grad]


@all_forms
@pytest.mark.parametrize(
    "subnet", [PowerIteration, Statistics, Codebook, Decaying, Tied, TiedInAFlatTensor, TiesThem, UntiesThem, Resets]
)
@pytest.mark.usefixtures("checks")
def test_they_are_updated_once_from_the_first_call(form, subnet):
    def program(net):
        for _ in range(2):
            total = loss(net(batch())) + loss(net(batch()))
            total.backward(retain_graph=True)
            total.backward()
        return state(net)

    assert_same(form, program, subnet=subnet)


@all_forms
def test_a_large_one_that_a_helper_writes_makes_only_the_first_call_plain_autograd(form):
    def two_steps(net):
        for _ in range(2):
            loss(net(batch())).backward()
        return state(net)

    assert_same(form, two_steps, subnet=lambda: Codebook(2000), fallback=True)
    net = stack(form, subnet=lambda: Codebook(2000))
    net(batch())
    twin, x = copy.deepcopy(net), batch()
    with engine_runs():
        loss(net(x.clone())).backward()
    with disabled():
        loss(twin(x)).backward()
    assert_close([state(net), gradients(net)], [state(twin), gradients(twin)])


@all_forms
def test_each_mode_has_its_own_verdict(form):
    def program(net):
        for mode in (False, True, False, True):
            loss(net.train(mode)(batch())).backward()
        return state(net)

    assert_same(form, program, subnet=Statistics)


@pytest.mark.parametrize("subnet", [PowerIteration, Statistics])
def test_in_a_loop(subnet):
    def run(loop):
        torch.manual_seed(0)
        f = subnet().double()

        def step(pair, _):
            return (pair[1], pair[0] + reuse(f, pair[1])), pair[1].sum()

        def back(pair, _):
            return pair[1] - reuse(f, pair[0]), pair[0]

        for _ in range(2):
            last, _ = loop(step, back, (batch()[:, :4].clone(), batch()[:, 4:].clone()), torch.zeros(25))
            loss(last[1]).backward()
        return state(f), gradients(f)

    with engine_runs():
        actual = run(scan)
    assert_close(actual, run(plain_scan))


@pytest.mark.cpu_only
def test_a_write_that_changes_nothing_any_more_leaves_a_loop_its_stretches():
    """On an accelerator only the first call is compared, and that one does change it."""

    class Masked(nn.Linear):
        def forward(self, x):
            self.weight.data *= torch.ones(4, 4).tril()
            return super().forward(x).tanh() / 10

    def step(pair, _):
        return (pair[1], pair[0] + reuse(f, pair[1])), pair[1].sum()

    def back(pair, _):
        return pair[1] - reuse(f, pair[0]), pair[0]

    def gradient(loop):
        last, _ = loop(step, back, (x * 1, x * 2), torch.zeros(100))
        return torch.autograd.grad(loss(last[1]), x)

    f, x = Masked(4, 4).double().requires_grad_(False), torch.randn(6, 4, dtype=torch.float64, requires_grad=True)
    with engine_runs(), mock.patch.object(Pace, "observe", autospec=True, side_effect=Pace.observe) as steps:
        actual = gradient(scan)
    assert steps.call_count < 50  # of 100 turns
    assert_close(actual, gradient(plain_scan))


def test_a_converted_block_may_be_plain_once_in_each_mode():
    convert.residual(net := nn.Sequential(Codebook(2000), Codebook(2000)))
    for mode in (True, False):
        loss(net.train(mode)(torch.randn(6, 4))).backward()  # A warning would fail the test.
    with engine_runs():
        loss(net(torch.randn(6, 4))).backward()


def test_in_converted_blocks():
    net, x = nn.Sequential(*(PowerIteration() for _ in range(3))), torch.randn(6, 4)
    convert.residual(net)
    twin = copy.deepcopy(net)
    with engine_runs():
        loss(net(x)).backward()
    with disabled():
        loss(twin(x)).backward()
    assert_close([state(net), gradients(net)], [state(twin), gradients(twin)], rtol=0, atol=0)


def test_memory_stays_flat():
    def peak_at(depth):
        net = InvertibleSequential(*(AdditiveCoupling(PowerIteration(), PowerIteration()) for _ in range(depth)))
        x = torch.randn(large(2048), 8)
        return peak(lambda: loss(net(x)).backward())

    assert_flat(peak_at)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.bfloat16, torch.float32, torch.complex128])
def test_a_write_is_found_in_any_dtype(dtype):
    class Switching(nn.Linear):
        def forward(self, x):
            self.value.data = (self.value == 0).to(dtype)
            return super().forward(x).tanh()

    layer = AdditiveCoupling(Switching(4, 4))
    layer.f.value = frozen_parameter(torch.zeros(3, dtype=dtype))
    with engine_runs():
        loss(layer(torch.randn(6, 8))).backward()
    assert layer.f.value.all()


@pytest.mark.parametrize("change", [lambda data: data + 1, lambda data: data.roll(1)], ids=["shift", "rotation"])
def test_a_write_that_keeps_the_sum_of_the_bits(change):
    class Changing(nn.Linear):
        def forward(self, x):
            self.value.data = change(self.value.data)
            return super().forward(x).tanh()

    layer, values = AdditiveCoupling(Changing(4, 4)), 2 + torch.arange(1024.0) / 2**20
    layer.f.value = frozen_parameter(values.clone())
    with engine_runs():
        loss(layer(torch.randn(6, 8))).backward()
    assert torch.equal(layer.f.value, change(values))


def test_after_the_first_call_only_what_is_written_is_copied():
    layer, x = AdditiveCoupling(Statistics()), torch.randn(6, 8)
    layer.f.table = frozen_parameter(torch.randn(512, 512))
    layer(x.clone())
    assert peak(lambda: loss(layer(x.clone())).backward()) < layer.f.table.nbytes / 4


def test_a_first_call_copies_no_large_one_because_a_neighbour_names_data():
    layer, x = AdditiveCoupling(nn.Sequential(Statistics(), Codebook())), torch.randn(6, 8)
    layer.f[1].table = frozen_parameter(torch.randn(512, 512))
    assert peak(lambda: loss(layer(x.clone())).backward()) < layer.f[1].table.nbytes / 4


def test_a_layers_function_may_write_a_large_one_in_its_first_call():
    class Masked(InvertibleModule):
        def function(self, a, b):
            self.net.weight.data *= mask
            return b, a + self.net(b).tanh()

        def inverse(self, b, y):
            return y - self.net(b).tanh(), b

    layer, mask, x = Masked(), torch.ones(80, 80).tril(), torch.randn(6, 80, requires_grad=True)
    layer.net = nn.Linear(80, 80).requires_grad_(False)
    with engine_runs():
        actual = torch.autograd.grad(loss(layer(x * 1, x * 2)[1]), x)
    assert_close(actual, torch.autograd.grad(loss(x + layer.net(x * 2).tanh()), x))


class Centring(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.mean = frozen_parameter(torch.zeros(shape))

    def forward(self, x):
        self.mean.data.lerp_(x.detach().mean(0).view_as(self.mean), 0.5)
        return (x - self.mean).sinh()

    def undo(self, y):
        return y.asinh() + self.mean


@pytest.mark.parametrize("shape", [(8,), (1, 8)])
def test_an_inverse_finds_them_as_the_call_left_them(shape):
    def run(call):
        module = Centring(shape).double()
        y = call(module, call(module, x / 4))
        return torch.autograd.grad(loss(y), x), state(module)

    x = batch()
    with engine_runs():
        actual = run(lambda module, h: invertible_checkpoint(module, module.undo, h))
    assert_close(actual, run(Centring.__call__))


def test_an_inverse_that_updates_one_again_is_told_to_use_reuse():
    f, x = Decaying().double(), batch()
    _, y = invertible_checkpoint(
        lambda a, b: (b, a + 10 * f(b)), lambda b, y: (y - 10 * f(b), b), x[:, :4] * 1, x[:, 4:] * 1
    )
    with pytest.raises((InversionError, InversionWarning), match="updates a frozen parameter, mark it with `reuse`"):
        loss(y).backward()


@pytest.mark.parametrize("subnet", [Statistics, lambda: left_alone("stock")], ids=["written", "left alone"])
def test_a_selective_checkpoint_does_not_see_the_comparison(subnet):
    layer, x = AdditiveCoupling(subnet()), torch.randn(6, 8, requires_grad=True)
    saved = [torch.ops.aten.sum.default, torch.ops.aten.clone.default, torch.ops.aten.cat.default]
    total = checkpoint_selectively(lambda x: layer(x * 1).sum().square(), x, saved, uses_hooks=False)
    expected = (x.sum() + layer.f(x[:, 4:]).sum()).square()
    assert_close(torch.autograd.grad(total, x), torch.autograd.grad(expected, x))
    assert any((id(each), True) in WRITTEN for each in layer.modules())


class Offloaded(nn.Linear):
    """Between calls, its frozen weight is a placeholder."""

    def forward(self, x):
        self.weight.data = self.values
        y = super().forward(x.detach()) * x.tanh()
        self.weight.data = torch.zeros(1).expand(4, 4)
        return y


class Emptied(nn.Linear):
    """Its frozen weight has no memory between calls, or none after the first, as under sharding."""

    def forward(self, x):
        self.weight.untyped_storage().resize_(self.values.nbytes)
        self.weight.data.copy_(self.values)
        y = super().forward(x.detach()) * x.tanh()
        self.weight.untyped_storage().resize_(0)
        return y


class Cast(nn.Linear):
    def forward(self, x):
        self.table.data = self.table.data.to(x.dtype)
        return (super().forward(x) + self.table.sum(0)).tanh()


def left_alone(kind):
    if kind == "stock":
        f = mlp(4)
        f[0].requires_grad_(False)
    elif kind == "cast":
        f = Cast(4, 4)
        f.table = frozen_parameter(torch.randn(4, 4).half())
    elif kind == "sparse":
        f = mlp(4)
        f.table = frozen_parameter(torch.eye(4, device="cpu").to_sparse())
    else:
        f = (Offloaded if kind == "offloaded" else Emptied)(4, 4, bias=False).requires_grad_(False)
        f.values = f.weight.detach().clone()
        if kind == "empty":
            f.weight.untyped_storage().resize_(0)
    return f


@pytest.mark.parametrize("kind", ["stock", "cast", "sparse", "empty", "emptied", "offloaded"])
def test_parameters_that_are_left_alone_are_looked_at_once(kind):
    layer, x = AdditiveCoupling(left_alone(kind)), torch.randn(6, 8, requires_grad=True)
    with engine_runs():
        actual = [torch.autograd.grad(loss(layer(x * 1)), x)]
    with engine_runs(), mock.patch.object(frozen, "_Checksum", side_effect=AssertionError):
        actual.append(torch.autograd.grad(loss(layer(x * 1)), x))
    expected = torch.autograd.grad(loss(x[:, :4] + layer.f(x[:, 4:])) + loss(x[:, 4:]), x)
    assert_close(actual, [expected] * 2)
    assert not any(WRITTEN.get((id(each), True)) for each in layer.modules())


def test_a_frozen_weight_beside_written_parameters_is_not_copied():
    """A copy for each call would make memory grow with depth, if many layers share the module."""
    layer, x = AdditiveCoupling(Statistics().requires_grad_(False)), torch.randn(6, 8, requires_grad=True)
    with engine_runs():
        loss(layer(x * 1)).backward()
    assert WRITTEN[id(layer.f), True] == {"mean", "count"}


def test_later_calls_of_a_frozen_subnetwork_share_a_snapshot():
    layer = AdditiveCoupling(left_alone("stock"))
    gc.collect()
    for _ in range(2):
        loss(layer(torch.randn(6, 8))).backward()
    with engine_runs(), mock.patch.object(Search, "module", side_effect=AssertionError):
        loss(layer(torch.randn(6, 8))).backward()


def test_a_capture_reads_nothing():
    layer = AdditiveCoupling(left_alone("stock"))
    with engine_runs(), capturing(), mock.patch.object(frozen, "fetch", side_effect=AssertionError):
        loss(layer(torch.randn(6, 8))).backward()


def test_a_verdict_goes_with_its_module():
    layer = AdditiveCoupling(Statistics())
    loss(layer(torch.randn(6, 8))).backward()
    key = id(layer.f), True
    assert WRITTEN[key] == {"mean", "count"}
    del layer
    gc.collect()
    assert key not in WRITTEN


def test_the_first_call_after_a_capture_finds_out_what_is_written():
    layer, x = AdditiveCoupling(Statistics()), torch.randn(6, 8)
    with capturing():
        layer(x.clone()).sum().backward()
    before = int(layer.f.count)
    with engine_runs():
        for _ in range(3):
            layer(x.clone()).sum().backward()
    assert layer.f.count == before + 3
