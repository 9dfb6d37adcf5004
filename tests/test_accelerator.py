"""What the engine does for an accelerator, shown with stand-ins on the CPU."""

import collections
import contextlib
import copy
import functools
import itertools
import queue
import re
import struct
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from helpers import ROOT, capturing, engine_runs, gradients, is_freed, mlp, peak, relative_error, run_python
from test_scan import loop
from torch import nn
from torch._inductor.cudagraph_trees import CUDAGraphTreeManager, MarkStepBox, get_container
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import invtorch
from benchmarks.wave import Wave
from invtorch import InversionError, InvertibleSequential, invertible_checkpoint, reuse
from invtorch._engine import private
from invtorch._engine.backward import passes
from invtorch._engine.basics import accelerator, settings
from invtorch._engine.checks import fingerprint
from invtorch.nn import AdditiveCoupling


def couplings(nets, **options):
    return InvertibleSequential(
        *(AdditiveCoupling(f, g) for f, g in zip(nets[::2], nets[1::2], strict=True)), **options
    )


def written_out(nets, x):
    a, b = x.chunk(2, 1)
    for f, g in zip(nets[::2], nets[1::2], strict=True):
        a = a + f(b)
        b = b + g(a)
    return torch.cat([a, b], 1)


def on_another_thread(function):
    with ThreadPoolExecutor() as pool:
        return pool.submit(function).result()


def assert_parity(nets, forward=contextlib.nullcontext, run=lambda backward: backward(), fallback=False):
    nets, x = nn.ModuleList(nets), torch.randn(6, 8)
    twin = copy.deepcopy(nets)
    with engine_runs(fallback):
        for model in (couplings(nets), lambda x: written_out(twin, x)):
            torch.manual_seed(1)
            with forward():
                loss = model(x).square().sum()
            run(loss.backward)
    torch.testing.assert_close([gradients(nets), [*nets.buffers()]], [gradients(twin), [*twin.buffers()]])


# Threads


class Doubling(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return 2 * result if func is torch.tanh else result


@pytest.mark.parametrize(
    "forward", [contextlib.nullcontext, Doubling, lambda: torch.autocast("cpu", torch.float16, cache_enabled=False)]
)
def test_backward_on_another_thread(forward):
    assert_parity([mlp(4, nn.Dropout(), nn.BatchNorm1d(8)) for _ in range(2)], forward, on_another_thread)


@pytest.mark.parametrize("run", [on_another_thread, lambda backward: backward()])
@pytest.mark.parametrize("disabled_outside", [False, True])
def test_a_checkpoint_recomputes_as_disabled_as_it_ran(run, disabled_outside):
    nets, x = nn.ModuleList(mlp(4) for _ in range(4)), torch.randn(6, 8)
    first, second = couplings(nets[:2]), couplings(nets[2:])

    def function(x):
        with invtorch.disabled():
            x = first(x.sin())
        return second(x).tanh()

    with invtorch.disabled() if disabled_outside else contextlib.nullcontext():
        loss = checkpoint(function, x, use_reentrant=False).sum()
    run(loss.backward)
    expected = torch.autograd.grad(written_out(nets, x.sin()).tanh().sum(), list(nets.parameters()))
    torch.testing.assert_close(gradients(nets), list(expected))


def test_the_threads_of_one_pass_replay_one_at_a_time(monkeypatch):
    running, overlaps, barrier = [], [], threading.Barrier(2)

    def slowly(x):
        running.append(None)
        overlaps.append(len(running))
        time.sleep(0.02 * invtorch.replaying())
        running.pop()
        return x.sinh().sinh()

    def unpack(y):
        barrier.wait()
        return y.grad_fn._saved_self

    inputs = [torch.randn(3, requires_grad=True) for _ in range(2)]
    outputs = [invertible_checkpoint(slowly, None, x, keep_input=True) for x in inputs]
    shared = passes.Pass(in_backward=False)
    monkeypatch.setattr(passes, "current_pass", lambda: shared)
    with ThreadPoolExecutor(2) as pool:
        saved = list(pool.map(unpack, outputs))
    torch.testing.assert_close(saved, [x.sinh() for x in inputs])
    assert overlaps == [1] * 4


class Interrupted(nn.Dropout):
    """In forward, another thread calls `draw` just before the mask is drawn, as one that prepares batches may."""

    def __init__(self, draw):
        super().__init__()
        self.draw = draw

    def forward(self, x):
        if not invtorch.replaying():
            on_another_thread(self.draw)
        return super().forward(x)


def test_the_read_of_a_freed_input_hands_no_work_to_a_devices_thread():
    """That thread may be waiting for the read to end."""
    seen = queue.SimpleQueue()  # which a replay does not wind back

    def inverse(y):
        seen.put(torch.autograd.is_multithreading_enabled())
        return y.asinh()

    x = torch.ones(3, requires_grad=True) * 1
    y = invtorch.invertible_checkpoint(torch.sinh, inverse, x)
    assert is_freed(x) and (x + 0).tolist() == pytest.approx([1, 1, 1]) and y.requires_grad
    assert seen.get_nowait() is False and torch.autograd.is_multithreading_enabled()


def test_a_thread_that_draws_random_numbers_is_named_as_a_cause():
    draw = functools.partial(torch.rand, 3, device=torch.get_default_device())
    loss = couplings([mlp(4, Interrupted(draw)) for _ in range(2)])(torch.randn(6, 8)).sum()
    with pytest.raises(InversionError, match=r"another thread draws .* `torch\.Generator` of its own"):
        loss.backward()


def test_a_thread_with_a_generator_of_its_own_does_no_harm():
    generator = torch.Generator()
    assert_parity([mlp(4, Interrupted(lambda: torch.rand(3, generator=generator))) for _ in range(2)])


class Wrapped(nn.Sequential):
    def forward(self, x):  # Dynamo starts only at code outside PyTorch
        return super().forward(x)


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # Dynamo looks at it
def test_compiled_subnetworks_run_the_same_code_on_another_thread():
    graphs, runs, nets = [], itertools.count(), [Wrapped(mlp(4)) for _ in range(6)]

    def backend(graph, inputs):
        graphs.append(graph)
        return lambda *args: (next(runs), graph(*args))[1]

    torch.compiler.reset()
    for net in nets:
        net.compile(backend=backend)
    with engine_runs():
        with precision("high"), torch.autocast("cpu"), torch.device("cpu"):
            loss = couplings(nets)(torch.randn(6, 8)).sum()
        before = len(graphs)
        on_another_thread(loss.backward)
    assert len(graphs) == before > 0 and next(runs) == 12


class GraphTrees(CUDAGraphTreeManager):
    """PyTorch's own rule for when an iteration of `mode="reduce-overhead"` begins, without the graphs."""

    def __init__(self):
        self.current_gen, self.running_forwards_with_pending_backwards, self.iterations = None, False, 0

    def note_run(self, is_pending):
        self.iterations += self.can_start_new_generation()
        self.update_generation()
        self.running_forwards_with_pending_backwards = is_pending

    def backend(self, graph, inputs):
        def run(*args):
            (output,) = graph(*args)
            self.note_run(output.requires_grad or self.running_forwards_with_pending_backwards)
            if output.requires_grad:
                output.register_hook(lambda _: self.note_run(is_pending=False))
            return (output,)

        return run


@pytest.fixture
def trees(monkeypatch):
    torch.compiler.reset()
    assert not private.graph_trees()
    monkeypatch.setattr(MarkStepBox, "mark_step_counter", 0)
    monkeypatch.setattr(get_container(0), "tree_manager", manager := GraphTrees())
    assert private.graph_trees() == [manager]
    return manager


@pytest.mark.filterwarnings("ignore:The .grad attribute")
@pytest.mark.parametrize("with_graphs", [range(4), [0, 3], []])
def test_a_replay_begins_no_iteration_of_compiled_cuda_graphs(with_graphs, trees):
    stem, head = (torch.compile(mlp(8), backend=trees.backend) for _ in range(2))
    nets = [torch.compile(mlp(4), backend=trees.backend if index in with_graphs else "eager") for index in range(4)]
    for count in (1, 2):
        with engine_runs():
            head(couplings(nets)(stem(torch.randn(6, 8)))).sum().backward()
        assert trees.iterations == count


@pytest.mark.parametrize("marks_steps", [False, True])
def test_nor_does_it_keep_one_from_beginning(marks_steps, trees):
    net, other = couplings([mlp(4) for _ in range(2)]), torch.compile(mlp(4), backend=trees.backend)
    for _ in range(3):
        if marks_steps:
            torch.compiler.cudagraph_mark_step_begin()
        with engine_runs():
            net(torch.randn(6, 8)).sum().backward()
        with torch.no_grad():
            other(torch.randn(6, 4))
    assert trees.iterations == 3


# Backend flags


@contextlib.contextmanager
def changed(owner, name, value):
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextlib.contextmanager
def precision(level):
    torch.set_float32_matmul_precision(level)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")


def flags():
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    products = torch.get_float32_matmul_precision(), cuda.matmul.allow_tf32, cudnn.allow_tf32
    return (
        *products,
        cudnn.enabled,
        cudnn.benchmark,
        cudnn.deterministic,
        torch.backends.mkldnn.enabled,
        cuda.flash_sdp_enabled(),
    )


@pytest.mark.parametrize(
    "setting",
    [
        lambda: precision("high"),
        lambda: precision("medium"),
        lambda: changed(torch.backends.cuda.matmul, "allow_tf32", True),
        lambda: changed(torch.backends.cudnn, "allow_tf32", True),
        lambda: changed(torch.backends.cudnn, "benchmark", True),
        lambda: changed(torch.backends.cudnn, "deterministic", True),
        lambda: changed(torch.backends.cudnn, "enabled", False),
        lambda: changed(torch.backends.mkldnn, "enabled", False),
        lambda: sdpa_kernel(SDPBackend.MATH),
    ],
)
def test_a_replay_has_forwards_backend_flags(setting):
    seen, x, before = [], torch.randn(3, requires_grad=True), flags()

    def function(x):
        seen.append(flags())
        return (2 * x).sinh()

    with engine_runs():
        with setting():
            y = invertible_checkpoint(function, lambda y: y.asinh() / 2, x)
        on_another_thread(y.sum().backward)
    assert seen[0] == seen[1] != before == flags()


@pytest.mark.skipif(not hasattr(torch.backends.cudnn, "conv"), reason="needs `fp32_precision`")
@pytest.mark.parametrize("level", ["ieee", "tf32"])
def test_the_newer_switches_for_tf32_are_read(level, monkeypatch):
    monkeypatch.setattr(torch, "get_float32_matmul_precision", mock.Mock(side_effect=RuntimeError("mixed interfaces")))
    with changed(torch.backends.cudnn.conv, "fp32_precision", level):
        assert private.rounds_products([torch.device("cuda")]) == (level == "tf32")
        assert not private.rounds_products([])


@pytest.mark.skipif(not hasattr(torch.backends.cudnn, "conv"), reason="needs `fp32_precision`")
def test_a_precision_that_was_inherited_before_a_replay_still_is():
    """In a child, since PyTorch cannot put these settings back as they were."""
    code = """if True:
        import torch, invtorch
        def function(x):
            print(torch.backends.cuda.matmul.fp32_precision)
            return (2 * x).sinh()
        torch.backends.fp32_precision = "tf32"
        with torch.backends.flags(fp32_precision="ieee"):
            y = invtorch.invertible_checkpoint(function, lambda y: y.asinh() / 2, torch.ones(3, requires_grad=True))
        y.sum().backward()
        function(y)
        torch.backends.fp32_precision = "ieee"
        function(y)
    """
    child = run_python("-c", code)
    assert child.stdout.split() == ["ieee", "ieee", "tf32", "ieee"], child.stderr


def test_cudnns_recurrent_dropout_is_left_to_plain_autograd(monkeypatch):
    class Recurrent(nn.LSTM):
        def forward(self, x):
            return super().forward(x)[0]

    nets = [Recurrent(4, 4, num_layers=2, dropout=0.5) for _ in range(2)]
    assert_parity(copy.deepcopy(nets))
    monkeypatch.setattr(torch.backends.cudnn, "is_acceptable", lambda tensor: True)
    assert_parity(copy.deepcopy(nets), fallback=True)
    assert "cuDNN's dropout" in str(invtorch.diagnose(couplings(nets), torch.randn(6, 8)))


# Freeing


class Queue:
    def __init__(self, name, log):
        self.name, self.log = name, log

    def wait_stream(self, other):
        self.log.append(f"{self.name} waits for {other.name}")


def test_freeing_and_refilling_follow_the_streams(monkeypatch):
    log = []
    now = [Queue("forward", log)]
    queues = {(torch.empty(0).device, torch.float64): now}  # so that it has to ask about the right tensor
    monkeypatch.setattr(accelerator, "current_queue", lambda tensor: queues[tensor.device, tensor.dtype][0])
    monkeypatch.setattr(
        torch.Tensor,
        "record_stream",
        lambda x, queue: log.append(f"{x.untyped_storage().nbytes()} bytes for {queue.name}"),
    )
    x = torch.ones(3, dtype=torch.float64, requires_grad=True)
    y = invertible_checkpoint(torch.sinh, torch.asinh, x)
    assert is_freed(x) and log == ["24 bytes for forward"]
    now[0] = Queue("reader", log)
    torch.testing.assert_close(x.detach(), y.detach().asinh())
    assert log[1:] == ["reader waits for forward", "forward waits for reader", "24 bytes for forward"]


def test_a_device_that_cannot_resize_a_storage(monkeypatch):
    monkeypatch.setattr(torch.UntypedStorage, "resize_", mock.Mock(side_effect=RuntimeError("unexpected device type")))
    x = torch.randn(3, requires_grad=True)
    with engine_runs():
        y = invertible_checkpoint(torch.sinh, torch.asinh, x)
        assert type(x) is torch.Tensor and not is_freed(x)
        y.sum().backward()
    assert torch.equal(x.grad, x.cosh())
    shallow, deep = (couplings([mlp(8) for _ in range(count)], keep_input=False) for count in (8, 32))
    shallow, deep = (peak(lambda net=net: net(torch.randn(512, 16)).sum().backward()) for net in (shallow, deep))
    assert deep < 1.05 * shallow


def test_a_tensor_with_a_static_address_is_not_freed():
    x = torch.randn(3, requires_grad=True)
    torch._dynamo.mark_static_address(x)
    invertible_checkpoint(torch.sinh, torch.asinh, x)
    assert not is_freed(x)


# Waits


@pytest.fixture
def waits(monkeypatch):
    """Treats the CPU as a device, and lists the reads from it."""
    log = []
    monkeypatch.setattr(fingerprint, "reads_are_free", lambda tensor: False)
    for owner, name in [(torch.Tensor, "cpu"), (torch.Tensor, "item"), (torch.Tensor, "__bool__"), (torch, "equal")]:
        original = getattr(owner, name)
        monkeypatch.setattr(
            owner, name, lambda *args, name=name, original=original: log.append(name) or original(*args)
        )
    return log


class Own(invtorch.InvertibleModule):
    def __init__(self):
        super().__init__()
        self.net = mlp(4, nn.Dropout())
        self.register_buffer("table", torch.ones(6, 4))

    def function(self, a, b):
        return b, a + reuse(self.net, b) * self.table

    def inverse(self, b, y):
        return y - reuse(self.net, b) * self.table, b


def lone_layers(layers, a, b):
    for layer in layers:
        a, b = layer(a, b)
    return a, b


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("form", ["couplings", "chained", "alone"])
def test_no_wait_in_forward_and_one_in_backward(form, training, waits):
    layers = nn.ModuleList(Own() for _ in range(4)).train(training)
    chain = (
        couplings([mlp(4, nn.BatchNorm1d(8)) for _ in range(4)])
        if form == "couplings"
        else InvertibleSequential(*layers)
    )
    model = (lambda a, b: lone_layers(layers, a, b)) if form == "alone" else chain.train(training)
    for _ in range(2):  # the first call finds out which buffers are constant
        a, b = torch.randn(6, 4), torch.randn(6, 4)
        expected = a.clone()
        waits.clear()
        with engine_runs():
            loss = sum(model(a, b)).sum()
            in_forward, was_freed = waits.copy(), is_freed(a)
            loss.backward()
    assert in_forward == [] and waits == ["cpu"]
    assert was_freed == (form == "alone") and not is_freed(a)
    torch.testing.assert_close(a, expected)


class Averaging(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("average", torch.ones(6, 8))

    def forward(self, x):
        self.average = (self.average + x.detach()) / 2
        return x * self.average


def test_a_buffer_that_each_call_replaces_is_compared_once(waits):
    nets, x = nn.ModuleList(mlp(4, Averaging()) for _ in range(4)), torch.randn(6, 8)
    twin = copy.deepcopy(nets)
    for _ in range(2):
        written_out(twin, x).square().sum().backward()
        waits.clear()
        with engine_runs():
            couplings(nets)(x).square().sum().backward()
    assert waits == ["cpu"]
    torch.testing.assert_close([gradients(nets), [*nets.buffers()]], [gradients(twin), [*twin.buffers()]])


@pytest.mark.parametrize("chunks", [2, 6])
def test_calls_of_one_function_on_many_chunks_wait_once_each(chunks, waits):
    def update(b, call=reuse):
        return torch.cat([call(f, each) for each in b.chunk(chunks)])

    f, a, b = mlp(4), torch.randn(6, 4), torch.randn(6, 4)
    expected = torch.autograd.grad((a + update(b, nn.Module.__call__)).sin().sum(), f.parameters())
    with engine_runs():
        _, y = invertible_checkpoint(lambda a, b: (b, a + update(b)), lambda b, y: (y - update(b), b), a, b)
        actual = torch.autograd.grad(y.sin().sum(), f.parameters())
    assert len(waits) == chunks  # The last call has no choice, and the checks take one.
    torch.testing.assert_close(actual, expected)


def test_batches_that_vary_in_size_draw_no_new_projections():
    fingerprint.Fingerprint(torch.ones(251 * 256))
    with Operations() as operations:
        sizes = [fingerprint.Fingerprint(torch.ones(251 * rows + 3)).magnitude() for rows in range(257, 512, 4)]
    assert operations.counts["mean"] and not operations.counts["randn"]
    assert all(0.5 < size < 2 for size in sizes)


def test_values_that_fail_the_late_check_never_reach_the_caller(waits):
    x = torch.randn(3, requires_grad=True)
    y = invertible_checkpoint(torch.sinh, torch.neg, x)
    with pytest.raises(InversionError, match="input 0"):
        y.sum().backward()
    with pytest.raises(InversionError, match="cannot be rebuilt"):
        x.detach()


def test_a_backward_that_is_cut_short_before_the_late_check_leaves_the_input(waits):
    x = torch.randn(3, requires_grad=True)
    expected, y = x.detach().clone(), invertible_checkpoint(torch.sinh, torch.asinh, x)
    x.register_hook(lambda grad: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        y.sum().backward()
    torch.testing.assert_close(x.detach(), expected)


@pytest.mark.parametrize("damping", [0, 0.2])
def test_a_scan_waits_once_for_each_stretch(damping, waits):
    wave = Wave(16, 321, damping)
    actual = wave.gradient("scan")
    assert 0 < len(waits) <= 18
    assert relative_error([actual], [wave.gradient("plain autograd")]) < 1e-4  # the scan's own tolerance
    with mock.patch.object(fingerprint, "reads_are_free", lambda tensor: True):
        assert torch.equal(actual, wave.gradient("scan"))  # late checks mend the same stretches


def verlet(f, x, steps):
    """Each step calls `f` twice."""

    def leap(state, rate):
        q, p = state
        p = p + rate * reuse(f, q)
        q = q + rate * p
        return q, p + rate * reuse(f, q)

    return invtorch.scan(lambda s, _: (leap(s, 0.01), None), lambda s, _: leap(s, -0.01), (x, -x), steps=steps)


def test_two_calls_of_one_function_add_one_wait_for_each_stretch(waits):
    def count(stretches):
        waits.clear()
        verlet(f, x, 1 + 20 * stretches)[0][0].sum().backward()
        return len(waits)

    f, x = mlp(4), torch.randn(6, 4)
    with engine_runs():
        assert count(5) - count(2) == 3 * 2


def damped_loop(net, run, keep, steps):
    """A loop that changes state or draws random numbers in every step. The loss also reads from inside the steps."""
    net, inner = copy.deepcopy(net), []
    torch.manual_seed(1)
    state, xs = (torch.randn(6, 4).double(), torch.randn(6, 4).double()), torch.randn(steps, 6, 4).double() / 10

    def step(state, x):
        a, b = state
        force = reuse(net, b)
        after = keep * a + force / 10 + x
        penalty = force.square().mean()
        if not invtorch.replaying():
            inner.append(penalty)
        return (b, after), after[0]

    def back(state, x):
        b, after = state
        return (after - reuse(net, b) / 10 - x) / keep, b

    loss = run(step, back, state, xs)[1].square().mean() + sum(inner)
    return loss, net


def plain_scan(step, back, state, xs):
    return loop(step, state, xs)


# One wait for each 20 steps, and six while the rows grow to that length. Drift makes them shorter.
@pytest.mark.parametrize(("keep", "most"), [(1, 22), (0.3, 60)])
@pytest.mark.parametrize("middle", [nn.Dropout(0.25), nn.BatchNorm1d(8)], ids=["dropout", "batch norm"])
def test_steps_that_cannot_form_a_stretch_share_a_wait(middle, keep, most, waits):
    original = mlp(4, middle).double()
    loss, net = damped_loop(original, plain_scan, keep, 321)
    expected = torch.autograd.grad(loss, list(net.parameters())), list(net.buffers())
    with engine_runs():
        loss, net = damped_loop(original, functools.partial(invtorch.scan, tolerance=1e-10), keep, 321)
        for retain in True, False:
            waits.clear()
            actual = torch.autograd.grad(loss, list(net.parameters()), retain_graph=retain), list(net.buffers())
            assert 0 < len(waits) <= most
            torch.testing.assert_close(actual, expected)


def test_steps_that_share_a_wait_are_flat_in_memory(waits):
    net, state = mlp(64, nn.Dropout()), (torch.randn(64, 64), torch.randn(64, 64))

    def step(state, x):
        return (state[1], state[0] + reuse(net, state[1]) / 100), None

    def back(state, x):
        return state[1] - reuse(net, state[0]) / 100, state[0]

    def peak_at(steps):
        return peak(lambda: invtorch.scan(step, back, state, steps=steps)[0][1].sum().backward())

    assert peak_at(200) < 1.05 * peak_at(100)


# Buffers in evaluation mode


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = collections.Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.counts[operator.overloadpacket.__name__] += 1
        return operator(*args, **(kwargs or {}))


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mask", torch.rand(6, 8))
        self.register_buffer("gain", torch.rand(8))

    def forward(self, x):
        return x * self.mask * self.gain


def evaluating():
    nets = nn.ModuleList(mlp(4, nn.BatchNorm1d(8), Masked()) for _ in range(4)).eval()
    couplings(nets)(torch.randn(6, 8))
    return nets


def test_buffers_in_evaluation_mode_are_not_copied_on_each_call():
    chain, a, b = couplings(evaluating()), torch.randn(6, 4), torch.randn(6, 4)
    with engine_runs(), Operations() as operations:
        sum(chain(a, b)).sum().backward()
    assert not operations.counts["clone"] and not operations.counts["equal"]


@pytest.mark.parametrize(
    "change",
    [
        lambda net: net.train()(torch.randn(6, 4) + 3),
        lambda net: net[3].gain.mul_(2),
        lambda net: setattr(net[3], "mask", torch.rand(6, 8)),
    ],
)
def test_a_replay_sees_them_as_forward_did(change):
    nets, x = evaluating(), torch.randn(6, 8)
    twin = copy.deepcopy(nets)
    written_out(twin, x).square().sum().backward()
    with engine_runs():
        loss = couplings(nets)(x).square().sum()
        with torch.no_grad():
            change(nets[2])
        after = copy.deepcopy([*nets.buffers()])
        loss.backward()
    torch.testing.assert_close([gradients(nets), [*nets.buffers()]], [gradients(twin), after])


def test_a_write_through_data_between_two_steps_is_seen():
    nets, x = evaluating(), torch.randn(6, 8)
    for buffer in nets.buffers():
        buffer.data.add_(1)
    loss = couplings(nets)(x).square().sum()
    expected = torch.autograd.grad(written_out(nets, x).square().sum(), list(nets.parameters()))
    nets.train()
    loss.backward()
    torch.testing.assert_close(gradients(nets), list(expected))


@pytest.mark.parametrize("why", [None, "sent", "cupy", "numba.cuda", "trees"])
def test_who_may_know_an_address_on_cuda(why, monkeypatch, request):
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr(private.ownership, "_allocator_owns", lambda storage: why != "sent")
    if why in ("cupy", "numba.cuda"):
        monkeypatch.setitem(sys.modules, why, mock.Mock())
    if why == "trees":
        request.getfixturevalue("trees")
    leaf = torch.ones(3, requires_grad=True)
    inputs = leaf, torch.ones(3, requires_grad=True) * 1
    outputs = [invertible_checkpoint(torch.sinh, torch.asinh, x) for x in inputs]
    assert [is_freed(x) for x in inputs] == [why is None, why not in ("sent", "trees")]
    sum(outputs).sum().backward()
    torch.testing.assert_close(leaf.grad, leaf.cosh())


# Graph capture


@pytest.mark.parametrize(("has_started", "answer"), [(False, True), (True, False), (True, True)])
def test_cuda_is_asked_about_capture_only_once_it_has_started(has_started, answer):
    ask = mock.Mock(return_value=answer)
    with mock.patch.multiple(torch.cuda, is_initialized=lambda: has_started, is_current_stream_capturing=ask):
        assert accelerator.is_capturing() == (has_started and answer)
    assert ask.called == has_started


def test_a_captured_step_reads_nothing_and_moves_no_input(waits):
    layers, a, b = nn.ModuleList(Own() for _ in range(4)), torch.randn(6, 4), torch.randn(6, 4)
    twin, address = copy.deepcopy(layers), a.data_ptr()
    with capturing(), engine_runs():
        torch.manual_seed(1)
        sum(lone_layers(layers, a, b)).square().sum().backward()
    assert waits == []
    torch.manual_seed(1)
    sum(lone_layers([layer.function for layer in twin], a.clone(), b.clone())).square().sum().backward()
    torch.testing.assert_close(gradients(layers), gradients(twin))
    outputs = lone_layers(layers, a, b)  # a later step without capture must not move it either
    assert outputs and not is_freed(a) and a.data_ptr() == address


def test_once_there_is_a_graph_no_tensor_of_the_callers_moves(monkeypatch):
    monkeypatch.setattr(torch.cuda, "Stream", mock.Mock())
    monkeypatch.setattr(torch.cuda, "stream", mock.Mock())
    torch.cuda.graph(mock.Mock())
    layers, a, b = nn.ModuleList(Own().eval() for _ in range(4)), torch.randn(6, 4), torch.randn(6, 4)
    expected = sum(lone_layers([layer.function for layer in layers], a, b)).square().sum()
    expected = torch.autograd.grad(expected, list(layers.parameters()))
    with engine_runs():
        loss = sum(lone_layers(layers, a, b)).square().sum()
        assert not is_freed(a) and not is_freed(b)
        loss.backward()
    torch.testing.assert_close(gradients(layers), list(expected))


def test_a_graphed_subnetwork_is_left_to_plain_autograd():
    nets = [mlp(4) for _ in range(2)]
    nets[0].forward = lambda x: nn.Sequential.forward(nets[0], x)
    nets[0].forward.__module__ = torch.cuda.make_graphed_callables.__module__
    assert "`make_graphed_callables` keeps" in " ".join(
        str(invtorch.diagnose(couplings(nets), torch.randn(6, 8))).split()
    )


class GraphDropout(nn.Module):
    """As under capture: a mask depends on the graph's base and on an offset, and the state has only the offset."""

    generator = mock.Mock(base=0, offset=0)

    def forward(self, x):
        self.generator.offset += 4
        seeded = torch.Generator().manual_seed(self.generator.base + self.generator.offset)
        return x * torch.rand(x.shape, generator=seeded).round()


@pytest.mark.parametrize("form", ["couplings", "alone", "scan"])
@pytest.mark.parametrize(("middle", "graphs"), [(GraphDropout, 1), (GraphDropout, 2), (nn.Identity, 2)])
@pytest.mark.usefixtures("no_accelerator")  # or a real device's generator would take the place of this one
def test_random_numbers_are_drawn_again_only_in_forwards_graph(middle, graphs, form, monkeypatch):
    device, nets, x = GraphDropout.generator, nn.ModuleList(mlp(4, middle()) for _ in range(4)), torch.randn(6, 8)
    switch = (
        lambda: struct.pack("<2q", 42, device.offset),
        lambda state: setattr(device, "offset", struct.unpack("<2q", state)[1]),
    )
    monkeypatch.setattr(
        "invtorch._engine.steps.run.generators", lambda devices: [*settings.generators(devices), switch]
    )

    def step(state, _):
        return (state[1], state[0] + reuse(nets[0], state[1])), None

    def back(state, _):
        return state[1] - reuse(nets[0], state[0]), state[0]

    def gradient():
        device.base, device.offset, streams = 1000, 8, (x[:, :4] * 1, x[:, 4:] * 1)
        if form == "scan":
            streams = invtorch.scan(step, back, streams, steps=5, tolerance=None)[0]
        else:
            streams = lone_layers(couplings(nets), *streams) if form == "alone" else couplings(nets)(*streams)
        if graphs == 2:
            device.base, device.offset = 2000, 0
        return torch.autograd.grad(sum(streams).square().sum(), list(nets[0].parameters()))

    with invtorch.disabled():
        expected = gradient()
    if (middle, graphs) == (GraphDropout, 2):
        with capturing(), pytest.raises(InversionError, match=r"in one `torch.cuda.graph`.*`make_graphed_callables`"):
            gradient()
    else:
        with capturing(), engine_runs():
            torch.testing.assert_close(gradient(), expected)


def test_what_cannot_be_captured_says_so():
    f, x = mlp(4), torch.randn(6, 4)

    def twice(a, b):
        return (a := a + reuse(f, b)), b + reuse(f, a)

    def twice_back(a, b):
        return a - reuse(f, b := b - reuse(f, a)), b

    with capturing():
        with pytest.raises(InversionError, match=r"`tolerance`.*cannot be captured.*`tolerance=None`"):
            InvertibleSequential(Own(), tolerance=1e-4)(x, x.clone())
        with pytest.raises(InversionError, match=r"two `reuse` calls of one function.*cannot be captured"):
            sum(invertible_checkpoint(twice, twice_back, (x * f[0].bias[0]), x * f[0].bias[1])).sum().backward()


# Private names

WITHOUT_EACH_NAME = """
    import importlib, sys, warnings, torch

    def train():
        invtorch = importlib.import_module("invtorch")
        net, x = torch.nn.Linear(2, 2), torch.ones(3, requires_grad=True)
        y = invtorch.invertible_checkpoint(lambda x: (2 * x).sinh(), lambda y: y.asinh() / 2, x)
        z = invtorch.InvertibleSequential(*[invtorch.nn.AdditiveCoupling(net, net)] * 2)(torch.ones(1, 4))
        (y.sum() + z.sum()).backward()
        assert torch.allclose(x.grad, 2 * (2 * x).cosh()) and net.weight.grad is not None

    class Hiding:
        '''Stands in for a module, and lacks one name when invtorch asks for it.'''
        def __init__(self, inner, path):
            vars(self).update(inner=inner, path=path)
        def __getattr__(self, name):
            if name != self.path[0] or "invtorch" not in sys._getframe(1).f_globals["__name__"]:
                return getattr(self.inner, name)
            if len(self.path) == 1:
                raise AttributeError(name)
            return Hiding(getattr(self.inner, name), self.path[1:])

    real = torch._C
    for name in sys.argv[1:]:
        for module in [each for each in sys.modules if each.startswith("invtorch")]:
            if library := getattr(sys.modules.pop(module), "_library", None):
                library._destroy()
        torch._C = Hiding(real, name.split("."))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            train()
        print(name, any(name in str(each.message) for each in caught))
"""


def test_a_missing_private_name_disables_only_what_needs_it():
    source = "".join(path.read_text("utf-8") for path in (ROOT / "invtorch/_engine/private").glob("*.py"))
    names = {*re.findall(r"\b_C\.([\w.]*\w)", source), *re.findall(r'"(_\w+_stack(?:_at)?)"', source)}
    names = sorted({*names, "_get_flash_sdp_enabled", "_set_cudnn_enabled"} - {"_get_", "_set_"})
    child = run_python("-c", WITHOUT_EACH_NAME, *names)
    assert child.returncode == 0, child.stdout + child.stderr
    falls_back = {line.split()[0] for line in child.stdout.splitlines() if line.endswith("True")}
    hooks = {f"_autograd._{verb}_saved_tensors_default_hooks" for verb in ("push", "pop")}
    assert len(names) > 30 and falls_back == {"_current_graph_task_id", "_DisableAutocast", *hooks}
