"""What only a real GPU can show: its waits, streams, TF32, cuDNN and graphs. Each has a stand-in elsewhere."""

import contextlib
import copy
import functools
import importlib.util
from unittest import mock

import pytest
import torch
from helpers import engine_runs, gradients, is_freed, mlp, relative_error, run_python
from layers import CASES
from test_accelerator import Own, assert_parity, changed, couplings, lone_layers, precision, written_out
from test_convert_residual import Block, data, momentum, outcome, stack
from test_layers_on_devices import MODELS, gradient_error_under_tf32
from torch import nn
from torch.multiprocessing.reductions import reduce_tensor

import invtorch
from benchmarks.waits import host_waits
from benchmarks.workloads import residual
from invtorch import InversionError, InvertibleSequential, convert, invertible_checkpoint
from invtorch._engine import private, spread
from invtorch._engine.recording import Recording
from invtorch.nn import AdditiveCoupling, Glow

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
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


# Graphs


def captured(step, watch=engine_runs):
    """A graph of `step`, and the tensors that each replay writes its results to."""
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    with watch(), torch.cuda.graph(graph, stream=side):
        return graph, step()


@pytest.mark.parametrize("form", ["couplings", "alone"])
def test_a_whole_step_in_a_graph(form):
    with CUDA:
        nets, x = nn.ModuleList(noisy() if form == "couplings" else Own() for _ in range(4)), torch.randn(6, 8)

    def gradient(nets, is_plain):
        if form == "couplings":
            y = written_out(nets, x) if is_plain else couplings(nets)(x)
        else:
            y = sum(lone_layers([each.function for each in nets] if is_plain else nets, x[:, :4] * 1, x[:, 4:] * 1))
        return torch.autograd.grad(y.square().sum(), list(nets.parameters()))

    graph, actual = captured(lambda: gradient(nets, is_plain=False))
    twin = copy.deepcopy(nets)
    for seed in range(3):
        x.normal_()
        torch.manual_seed(seed)
        graph.replay()
        torch.manual_seed(seed)
        assert relative_error(actual, gradient(twin, is_plain=True)) < 1e-5
        torch.testing.assert_close([*nets.buffers()], [*twin.buffers()])


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")  # Backward refuses before its first kernel.
def test_dropout_refuses_a_graph_for_each_pass_by_name():
    net = couplings([mlp(4, nn.Dropout()) for _ in range(4)]).cuda()
    with pytest.raises(InversionError, match="`make_graphed_callables`"):
        torch.cuda.make_graphed_callables(net, (torch.randn(6, 8, device=CUDA),))


class WithTemporaries(nn.Linear):
    """It saves none of its sums, so graphs that share its memory put their gradients where those were."""

    def forward(self, x):
        return super().forward(sum([x + shift for shift in range(8)]) / 32).tanh()


@pytest.mark.filterwarnings("ignore:The AccumulateGrad node's stream")
def test_graphed_subnetworks_that_share_their_memory():
    with CUDA:
        nets, x = nn.ModuleList(WithTemporaries(32, 32) for _ in range(6)), torch.randn(32, 64, requires_grad=True)
    written_out(twin := copy.deepcopy(nets), x).square().sum().backward()
    torch.cuda.make_graphed_callables(tuple(nets), tuple((x[:, :32].detach().clone().requires_grad_(),) for _ in nets))
    with engine_runs(fallback=True):
        couplings(nets)(x).square().sum().backward()
        assert relative_error(gradients(nets), gradients(twin)) < 1e-5


@pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore:The .grad attribute", "ignore:Unable to hit fast path"
)
@pytest.mark.parametrize("form", ["chain", "alone", "whole"])
def test_the_graphs_of_the_compiler(form, request, monkeypatch):
    request.addfinalizer(torch.compiler.reset)
    make_graph = torch.cuda.graph.__init__

    def leave_no_default_stream(*args, **kwargs):  # as PyTorch does from 2.13 on
        make_graph(*args, **kwargs)
        torch.cuda.graph.default_capture_stream = None

    monkeypatch.setattr(torch.cuda.graph, "__init__", leave_no_default_stream)
    with CUDA:
        nets = nn.ModuleList([mlp(8), *(mlp(4) for _ in range(4))])
    twin, with_graphs = copy.deepcopy(nets), functools.partial(torch.compile, mode="reduce-overhead")
    stem, *subnetworks = nets if form == "whole" else map(with_graphs, nets)
    layers = couplings(subnetworks)
    model = nn.Sequential(stem, *layers) if form == "alone" else nn.Sequential(stem, layers)
    model = with_graphs(model) if form == "whole" else model
    for x in torch.randn(5, 6, 8, device=CUDA):  # The graphs warm up, are recorded, and then run.
        nets.zero_grad()
        with engine_runs():
            model(x).square().sum().backward()
        expected = torch.autograd.grad(written_out(twin[1:], twin[0](x)).square().sum(), list(twin.parameters()))
        assert relative_error(gradients(nets), expected) < 1e-5
    assert private.graph_trees()[0].debug_fail_counter  # which counts the recordings


def test_the_output_of_a_graph_stays_where_the_graph_writes_it():
    source, graph = torch.ones(8, device=CUDA), torch.cuda.CUDAGraph()
    weight = source.clone().requires_grad_()
    with torch.cuda.graph(graph):
        x = source + 1
    for value in range(3):
        source.fill_(value)
        graph.replay()
        y = invertible_checkpoint(lambda x: x * weight, lambda y: y / weight, x)
        assert not is_freed(x) and torch.equal(torch.autograd.grad(y.sum(), weight)[0], source + 1)


def test_glow_in_a_graph():
    flow, x = Glow(3, levels=2, steps=2, hidden=8).cuda(), torch.rand(4, 3, 8, 8, device=CUDA)

    def step():
        flow.zero_grad()
        z, log_det = flow(x, logdet=True)
        (z.square().sum() / 2 - log_det.sum()).backward()
        return gradients(flow)

    graph, actual = captured(step)
    x.uniform_()
    graph.replay()
    with invtorch.disabled():
        assert relative_error(actual, step()) < 1e-5


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("name", sorted(CASES.keys() - {"user_function_and_log_det", "chain_conditional"}))
def test_each_layer_in_a_graph(name, reverse):
    """The two that are left out have a layer that, reversed, makes two `reuse` calls of one function."""
    case = CASES[name]
    with CUDA, torch.no_grad():
        layer, (inputs, context) = case.trained(), case.draw()
        if reverse:
            layer, inputs = layer.reversed(), spread(layer(*inputs, **context))

    def step():
        leaves = [x.clone().requires_grad_() for x in inputs]
        result = layer(*(x * 1 for x in leaves), logdet=case.is_square, **context)
        outputs = [*spread(result[0]), result[1]] if case.is_square else [result]
        return torch.autograd.grad(sum(each.sin().sum() for each in outputs), [*leaves, *layer.parameters()])

    with mock.patch.object(Recording, "drop", autospec=True, side_effect=Recording.drop) as drop:
        graph, actual = captured(step, watch=contextlib.nullcontext)  # Some layers save nothing, and so drop nothing.
    inputs[0].mul_(0.5)
    graph.replay()
    with invtorch.disabled():
        assert drop.called and relative_error(actual, step()) < 1e-9


@pytest.mark.parametrize("form", ["scan", "budget"])
def test_a_loop_or_a_budget_in_a_graph(form):
    with CUDA:
        net, x = mlp(4).double(), torch.randn(6, 8, dtype=torch.float64)

    def there(state, _):
        return (state[1], state[0] + invtorch.reuse(net, state[1])), None

    def back(state, _):
        return state[1] - invtorch.reuse(net, state[0]), state[0]

    def gradient(y):
        return torch.autograd.grad(y.square().sum(), list(net.parameters()))

    chain = couplings([net] * 24, budget=4096)
    loop = functools.partial(invtorch.scan, there, back, steps=24, tolerance=None)
    graph, actual = captured(
        lambda: gradient(chain(x) if form == "budget" else torch.cat(loop((x[:, :4] * 1, x[:, 4:] * 1))[0], 1)),
        watch=functools.partial(engine_runs, fallback=form == "budget"),
    )
    x.normal_()
    graph.replay()
    assert relative_error(actual, gradient(written_out([net] * 24, x))) < 1e-9


@pytest.mark.filterwarnings("ignore:The AccumulateGrad node's stream")
def test_a_graph_for_each_pass():
    with CUDA:
        nets, x = nn.ModuleList(mlp(4) for _ in range(4)), torch.randn(6, 8)
    written_out(twin := copy.deepcopy(nets), x).square().sum().backward()
    with engine_runs():
        net = torch.cuda.make_graphed_callables(couplings(nets), (torch.randn_like(x),))
    net(x).square().sum().backward()
    assert relative_error(gradients(nets), gradients(twin)) < 1e-5


def test_exact_couplings_refuse_a_graph_by_name():
    net, x = exact_chain(noisy).cuda(), torch.randn(6, 8, device=CUDA)
    with pytest.raises(InversionError, match=r"`exact=True`.*cannot be captured"):
        captured(lambda: net(x).sum().backward())
