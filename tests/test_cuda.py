"""What only a real GPU can show: its waits, streams, TF32, cuDNN and addresses. Each has a stand-in elsewhere."""

import importlib.util

import pytest
import torch
from helpers import engine_runs, is_freed, mlp, relative_error, run_python
from test_accelerator import Own, assert_parity, changed, couplings, lone_layers, precision
from test_convert_residual import Block, data, momentum, outcome, stack
from test_layers_on_devices import MODELS, gradient_error_under_tf32
from torch import nn
from torch.multiprocessing.reductions import reduce_tensor

import invtorch
from benchmarks.waits import host_waits
from benchmarks.workloads import residual
from invtorch import InvertibleSequential, convert, invertible_checkpoint
from invtorch.nn import AdditiveCoupling, Glow

pytestmark = needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
CUDA = torch.device("cuda")


def noisy():
    return mlp(4, nn.Dropout(), nn.BatchNorm1d(8))


def exact_chain(build, count=4):
    return InvertibleSequential(*(AdditiveCoupling(build(), build(), exact=True) for _ in range(count)))


# Waits


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("form", "in_forward"), [("couplings", 0), ("exact", 1), ("chained", 0), ("alone", 0)])
def test_waits(form, in_forward, training):
    with CUDA:
        layers = {"couplings": couplings([noisy() for _ in range(8)]), "exact": exact_chain(noisy)}.get(form)
        layers = (layers or InvertibleSequential(*(Own() for _ in range(4)))).train(training)
    outputs = []

    def forward():
        a, b = torch.randn(2, 6, 4, device=CUDA)
        outputs[:] = lone_layers(layers, a.clone(), b.clone()) if form == "alone" else layers(a, b)

    for _ in range(2):  # The first step prepares the checks, and finds out which buffers are constant.
        with engine_runs():
            waits = host_waits(forward, CUDA), host_waits(lambda: sum(outputs).sum().backward(), CUDA)
    assert waits == (in_forward, 1)


# TF32 and cuDNN


@pytest.mark.parametrize("name", MODELS)
def test_layers_under_tf32(name):
    with CUDA:
        assert gradient_error_under_tf32(name, lambda: precision("high")) < 5e-5


@pytest.mark.parametrize("level", ["highest", "high"])
def test_glow_with_tf32_convolutions(level):
    flow, x = Glow(3, levels=3, steps=8, hidden=128).cuda(), torch.rand(16, 3, 32, 32, device=CUDA)
    with torch.no_grad():
        flow(x)
        for parameter in flow.parameters():
            parameter += 1e-3 * torch.randn_like(parameter)

    def gradient():
        z, log_det = flow(x, logdet=True)
        return torch.autograd.grad(z.square().sum() / 2 - log_det.sum(), list(flow.parameters()))

    with changed(torch.backends.cudnn, "allow_tf32", True), precision(level):
        with invtorch.disabled():
            expected = gradient()
        with engine_runs():
            assert relative_error(gradient(), expected) < 5e-4


class Recurrent(nn.LSTM):
    def forward(self, x):
        self.flatten_parameters()
        return super().forward(x)[0]


@pytest.mark.parametrize("dropout", [0, 0.5])
def test_cudnns_recurrent_layers(dropout):
    with CUDA:
        assert_parity([Recurrent(4, 4, num_layers=2, dropout=dropout) for _ in range(4)], fallback=bool(dropout))


@pytest.mark.parametrize("autocast", [False, True])
def test_exact_couplings_while_cudnn_picks_kernels_by_timing(autocast):
    net, x = exact_chain(lambda: residual(24)).cuda(), torch.randn(8, 48, 19, 19, device=CUDA)

    def gradient():
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
            loss = net(x).square().sum()
        with torch.autograd.set_multithreading_enabled(False):  # Each thread has its own choice of kernels.
            return torch.autograd.grad(loss, list(net.parameters()))

    cudnn = torch.backends.cudnn
    with cudnn.flags(enabled=True, benchmark=True, deterministic=True, allow_tf32=True):
        with engine_runs():
            actual = gradient()
        with invtorch.disabled():
            assert relative_error(actual, gradient()) == 0


# Streams


def keep_busy():
    """The current stream, for long enough that the host and the other streams get ahead of it."""
    torch.cuda._sleep(200_000_000)


def test_an_input_from_another_stream_is_not_overwritten_while_it_is_read():
    side = torch.cuda.Stream()
    for _ in range(2):  # To load a kernel waits for the device, so only the second round can race.
        x = torch.ones(2**20, device=CUDA, requires_grad=True)
        side.wait_stream(torch.cuda.current_stream())
        with engine_runs():
            with torch.cuda.stream(side):
                y = invertible_checkpoint(lambda x: (keep_busy(), x.sinh())[1], torch.asinh, x)
            assert is_freed(x)
            others = [torch.zeros(2**20, device=CUDA) for _ in range(16)]  # one would get the input's memory
            torch.cuda.current_stream().wait_stream(side)
            y.sum().backward()
        ones = others[0] + 1
        torch.testing.assert_close([y, x, x.grad], [ones.sinh(), ones, ones.cosh()])


def test_a_freed_input_is_read_on_another_stream():
    side = torch.cuda.Stream()
    for _ in range(2):
        x = torch.ones(2**20, device=CUDA, requires_grad=True)
        with torch.cuda.stream(side):
            side.wait_stream(torch.cuda.default_stream())
            y = invertible_checkpoint(lambda x: (keep_busy(), x.sinh())[1], torch.asinh, x)
        assert is_freed(x) and y.requires_grad
        torch.testing.assert_close(x.detach(), torch.ones_like(x))


class SlowBlock(Block):
    def forward(self, x):
        keep_busy()
        return super().forward(x)


def converted_with_outliers():
    """Some elements are beyond the range of exact sums, and so have to be stored."""
    with CUDA:
        model, x = stack(kind=SlowBlock), data()
    x.detach()[0, 0] = 1e5
    expected = outcome(lambda x: momentum(model, x), model, x)
    convert.residual(model)
    return model, x, expected


def test_converted_blocks_leave_the_device_with_work_to_do():
    (model, x, expected), is_idle = converted_with_outliers(), []
    for block in model[:-1]:
        block.register_forward_hook(lambda *_: is_idle.append(torch.cuda.current_stream().query()))
    for _ in range(2):  # To load a kernel waits for the device.
        is_idle.clear()
        with engine_runs():
            actual = outcome(model, model, x)
    assert is_idle == [False] * 3
    torch.testing.assert_close(actual, expected)


@pytest.mark.filterwarnings("ignore:The AccumulateGrad node's stream")
def test_two_passes_through_converted_blocks_take_turns_on_their_own_streams():
    (model, x, expected), streams = converted_with_outliers(), [torch.cuda.Stream(), torch.cuda.Stream()]

    def run(x):
        states = [x, x]
        for stream in streams:
            stream.wait_stream(torch.cuda.current_stream())
        for block in model:
            for index, stream in enumerate(streams):
                with stream:
                    states[index] = block(states[index])
        torch.cuda.synchronize()
        return sum(states) / 2

    for _ in range(2):
        with engine_runs():
            torch.testing.assert_close(outcome(run, model, x), expected)


def test_a_chain_whose_subnetworks_run_on_streams_of_their_own(request):
    # In float32, a batch norm over six rows can amplify rounding to the tolerance. A race shows in any dtype.
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    torch.set_default_dtype(torch.float64)

    class OnSideStream(nn.Sequential):
        def forward(self, x):
            main, side = torch.cuda.current_stream(), torch.cuda.Stream()
            side.wait_stream(main)
            with torch.cuda.stream(side):
                x.record_stream(side)
                y = super().forward(x)
            main.wait_stream(side)
            y.record_stream(main)
            return y

    with CUDA:
        assert_parity([OnSideStream(noisy()) for _ in range(4)])


def test_exact_couplings_on_data_parallel_replicas():
    net, x = nn.DataParallel(exact_chain(lambda: mlp(4)).cuda(), device_ids=[0, 0]), torch.randn(6, 8, device=CUDA)
    with engine_runs():
        actual = torch.autograd.grad(net(x).square().sum(), list(net.parameters()))
    net.module.checkpoint = False
    assert relative_error(actual, torch.autograd.grad(net(x).square().sum(), list(net.parameters()))) == 0


# Addresses


def test_an_input_that_is_shared_with_another_process_stays_where_it_is():
    weight = torch.ones((), device=CUDA, requires_grad=True)
    shared, own = (torch.ones(8, device=CUDA) for _ in range(2))
    reduce_tensor(shared)  # as a queue does
    outputs = [invertible_checkpoint(lambda x: x * weight, lambda y: y / weight, x) for x in (shared, own)]
    assert not is_freed(shared) and is_freed(own)
    assert torch.autograd.grad(sum(outputs).sum(), weight) == (16,)


@pytest.mark.parametrize(("library", "export"), [("cupy", "asarray"), ("numba.cuda", "as_cuda_array")])
def test_so_does_one_that_another_library_has_made_an_array_of(library, export):
    if importlib.util.find_spec(library.split(".")[0]) is None:
        pytest.skip(f"needs {library}")
    child = run_python(  # since the import affects every later call
        "-c",
        f"""
        import torch, invtorch, {library}
        x, weight = torch.ones(2**20, device="cuda"), torch.ones((), device="cuda", requires_grad=True)
        array = {library}.{export}(x)
        y = invtorch.invertible_checkpoint(lambda x: x * weight, lambda y: y / weight, x)
        others = [torch.zeros_like(y) for _ in range(16)]  # one would get the input's memory
        assert torch.as_tensor(array, device="cuda").eq(1).all()
        """,
    )
    assert child.returncode == 0, child.stderr
