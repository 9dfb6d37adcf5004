"""What `exact=True` costs an accelerator, which the CPU imitates here, and where else it has to run."""

import contextlib
import copy

import pytest
import torch
from helpers import Counted, capturing, engine_runs, is_freed, mlp, peak, replicas
from test_exact import Jitter, assert_bits_equal, build, subnet
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import invtorch
from benchmarks.overhead import SUBNETWORKS, overhead
from benchmarks.waits import host_waits, imitated_device
from invtorch import InversionError, InversionWarning, InvertibleSequential
from invtorch._engine.checks import fingerprint
from invtorch._engine.checks.fingerprint import Fingerprint
from invtorch._engine.checks.sample import Sample
from invtorch.nn import AdditiveCoupling, GroupCoupling

pytestmark = pytest.mark.cpu_only
CPU = torch.device("cpu")


@pytest.fixture
def deferred(monkeypatch):
    monkeypatch.setattr(fingerprint, "reads_are_free", lambda tensor: False)


def freeing_chain(*layers):
    return InvertibleSequential(*layers, keep_input=False)


class Operations(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.count += not operator.is_view
        return operator(*args, **(kwargs or {}))


@pytest.mark.usefixtures("no_accelerator")
def test_tensor_operations_for_each_subnetwork():
    step = overhead(with_peers=False).steps["invtorch, exact"]
    with engine_runs():
        step()
    with Operations() as operations:
        step()
    assert 25 < operations.count / SUBNETWORKS <= 32


class MixedJoins(TorchDispatchMode):
    """Counts the inputs of each `cat` that has several dtypes. CUDA copies those one by one."""

    copies = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is torch.ops.aten.cat.default and len({each.dtype for each in args[0]}) > 1:
            self.copies += len(args[0])
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize(("exact", "autocast"), [(True, False), (True, True), (False, True)])
def test_the_copies_that_read_the_checks_do_not_grow_with_depth(exact, autocast, deferred):
    def copies(depth):
        net = build(depth, lambda: mlp(8), exact=exact)
        with MixedJoins() as joins, engine_runs():
            with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
                y = net(torch.randn(64, 16))
            y.square().mean().backward()
        return joins.copies

    assert 0 < copies(8) == copies(3) <= 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_checks_of_several_dtypes_are_read_as_the_cpu_reads_them(dtype, monkeypatch):
    x = torch.randn(2000, dtype=dtype)

    def checks():
        samples = [Sample([each], [0]) for each in (x.bfloat16(), x > 0, x.half())]
        return [samples[0], Fingerprint(x, exact=True), *samples[1:], Fingerprint(-x), Fingerprint(x[:9], exact=True)]

    expected = checks()
    monkeypatch.setattr(fingerprint, "reads_are_free", lambda tensor: False)
    actual = checks()
    assert all(each.pending is not None for each in actual)
    with torch.autocast("cpu", torch.bfloat16):  # whose `cat` refuses float16
        fingerprint.fetch(actual)
    assert [each.numbers for each in actual] == [each.numbers for each in expected]
    assert (actual[1].checksum, actual[-1].checksum) == (expected[1].checksum, expected[-1].checksum)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("chain", "runs"), [(InvertibleSequential, 1), (freeing_chain, 1), (nn.Sequential, 6)])
def test_one_more_wait_for_each_run(chain, runs, dtype):
    def waits(exact):
        net, x = build(6, chain=chain, exact=exact).to(dtype), torch.randn(256, 16, dtype=dtype)
        return host_waits(lambda: net(x * 1).square().mean().backward(), CPU)

    with engine_runs():
        assert waits(exact=True) == waits(exact=False) + runs


@pytest.mark.parametrize("outlier", [0, 1e4])
def test_a_chain_of_group_couplings_waits_once_in_each_direction(outlier):
    net = freeing_chain(*(GroupCoupling(subnet(), subnet(), subnet(), exact=True) for _ in range(3)))
    x = torch.randn(16, 24)
    assert host_waits(lambda: net(x * 1).sum().backward(), CPU) == 2
    x[0, 9] = outlier
    with imitated_device():
        assert_bits_equal(net, x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("reverse", [False, True])
def test_the_values_are_those_of_the_method(dtype, reverse):
    net, x = build(4).to(dtype), torch.randn(64, 16, dtype=dtype)
    x[0, 0], x[1, 9] = 1e4, 255.9
    wide, steps = (torch.float64, 2**40) if dtype is torch.float64 else (torch.float32, 2**16)
    streams, halves = list(x.chunk(2, 1)), [each for block in net for each in enumerate([block.f, block.g])]
    for target, f in halves[::-1] if reverse else halves:
        step = (f(streams[1 - target].to(dtype)).to(wide) * steps).round() / steps
        streams[target] = ((streams[target] + (-step if reverse else step)) * steps).round() / steps
    for mode in (contextlib.nullcontext, imitated_device, torch.no_grad):
        with mode():
            assert torch.equal((net.reversed() if reverse else net)(x), torch.cat(streams, 1).to(dtype))


@pytest.mark.parametrize(
    "variant", ["plain", "bf16", "autocast", "reversed", "no g", "budget", "mixed", "options", "mends"]
)
@pytest.mark.parametrize(
    ("large", "chain"), [("nothing", freeing_chain), ("input", freeing_chain), ("subnetwork", InvertibleSequential)]
)
def test_bits_are_equal_when_the_answers_come_late(variant, large, chain, deferred):
    net, x = build(4, lambda: subnet(nn.Dropout(), nn.BatchNorm1d(16)), chain), torch.randn(64, 16)
    with torch.no_grad():
        if large == "input":
            x[0, 3], x[5, 12] = 1e4, -1e9
        elif large == "subnetwork":
            net[1].f[-1][-1].bias[2], net[3].f[-1][-1].bias[2] = 1e4, -1e4
    if variant == "bf16":
        net, x = net.bfloat16(), x.bfloat16()
    elif variant == "reversed":
        net = net.reversed()
    elif variant == "no g":
        net[0].g = net[2].g = None
    elif variant == "budget":
        net.budget = 40_000
    elif variant == "mixed":
        net[2] = nn.Linear(16, 16)
    elif variant == "mends":
        net.tolerance = 1e-4
    elif variant == "options":
        net[1].check, net[2].keep_input, net[3].invertible = False, True, False
    assert_bits_equal(net, x, lambda: torch.autocast("cpu", torch.bfloat16, enabled=variant == "autocast"))


@pytest.mark.parametrize(("bias", "evaluations"), [(200, [1] * 4), (300, [1, 2, 2, 1])])
def test_forward_runs_again_only_beyond_the_range_and_leaves_no_trace(bias, evaluations, deferred):
    net, x = build(4, lambda: Counted(subnet(nn.Dropout(), nn.BatchNorm1d(16)))), torch.randn(8, 16)
    with torch.no_grad():
        net[2].f.inner[-1][-1].bias[2], net[3].f.inner[-1][-1].bias[2] = bias, -bias
    plain = copy.deepcopy(net)

    def forward(net):
        torch.manual_seed(1)
        return net(x), list(net.buffers()), torch.rand(3)

    with invtorch.disabled():
        expected = forward(plain)
    torch.testing.assert_close(forward(net), expected, rtol=0, atol=0)
    assert [block.f.calls for block in net] == evaluations


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_callers_input_is_freed_and_comes_back(dtype, deferred):
    x = torch.randn(256, 16, dtype=dtype)
    values, y = x.clone(), build(3, chain=nn.Sequential).to(dtype)(x)
    assert is_freed(x)
    y.sum().backward()
    assert torch.equal(x, values)


@pytest.mark.parametrize("chain", [InvertibleSequential, nn.Sequential])
@pytest.mark.parametrize("outlier", [0, 1e4])
def test_memory_is_flat(chain, outlier, deferred):
    x = torch.randn(4096, 16)
    x[0, 3] = outlier

    def peak_at(depth):
        net = build(depth, lambda: mlp(8), chain)
        return peak(lambda: net(x.clone()).square().mean().backward())

    assert peak_at(8) <= 1.05 * peak_at(3)  # The checksums that wait on the device take up to 1 KB each.


def test_beyond_the_range_is_an_error(deferred):
    net = build(3, lambda: mlp(8))
    nn.init.constant_(net[2].f[-1].bias, 1e36)
    with pytest.raises(InversionError, match="beyond the range"):
        net(torch.randn(2, 16))


def test_a_subnetwork_that_is_not_deterministic_is_reported(deferred):
    net = build(3)
    net[2].g.append(Jitter())
    with pytest.warns(InversionWarning, match="layer 2.*not deterministic"):
        net(torch.randn(512, 16)).sum().backward()


def test_a_stream_that_a_subnetwork_changes_in_place_is_rounded_again():
    class Shifts(nn.Linear):
        def forward(self, x):
            return super().forward(x.add_(1e-6).clone())

    net, x = build(3), torch.randn(8, 16)
    net[1].g = Shifts(8, 8)
    with invtorch.disabled():
        expected = net(x)
    with pytest.warns(InversionWarning, match="changes its input in place"):
        assert torch.equal(net(x), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("size", [5, 61, 121, 1100])
def test_the_checksum_sees_each_element_and_bit_but_not_the_sign_of_zero(size, dtype):
    x = torch.randn(size + 1, dtype=dtype)[1:]
    x[2] = 0
    original, integers = Fingerprint(x, exact=True), torch.int32 if dtype is torch.float32 else torch.int64
    for index, bit in [*((each, 0) for each in range(size)), *((3, each) for each in range(8 * x.itemsize - 1))]:
        changed = x.clone()
        changed.view(integers)[index] ^= 1 << bit
        assert original.differs_in_bits(Fingerprint(changed, exact=True))
    x[2] = -0.0
    assert not original.differs_in_bits(Fingerprint(x, exact=True))


@pytest.mark.parametrize("budget", [0, 1])
def test_it_refuses_graph_capture_by_name_before_it_reads(budget):
    net, x = build(3), torch.randn(8, 16)
    net.budget = budget
    net(x)  # as the warm-up before a capture does
    with imitated_device() as waits, capturing(), pytest.raises(InversionError, match=r"exact=True.*CUDA graph"):
        net(x)
    assert not waits


@pytest.mark.parametrize("chain", [InvertibleSequential, nn.Sequential])
def test_on_meta(chain):
    net, x = build(2, chain=chain).to("meta"), torch.empty(8, 16, device="meta", requires_grad=True)
    net(x * 1).sum().backward()
    assert x.grad.shape == x.shape and all(each.grad.is_meta for each in net.parameters())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_on_data_parallel_replicas(dtype, deferred):
    net = InvertibleSequential(*(AdditiveCoupling(mlp(8), mlp(8), exact=True) for _ in range(4))).to(dtype)
    batches = torch.randn(2, 8, 16, dtype=dtype)

    def gradients(models):
        total = sum(model(x).float().square().sum() for model, x in zip(models, batches, strict=True))
        return torch.autograd.grad(total, list(net.parameters()))

    with invtorch.disabled():
        expected = gradients([net, net])
    with engine_runs():
        assert all(map(torch.equal, gradients(replicas(net, [1, 1])), expected))
