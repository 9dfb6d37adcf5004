"""Steps that are captured in CUDA graphs. Without a GPU, most of these run on an imitation."""

import contextlib
import copy
import functools
from unittest import mock

import pytest
import torch
from helpers import engine_runs, gradients, is_freed, mlp, relative_error
from imitated_graphs import imitate_graphs
from imitation import imitate_accelerator
from layers import CASES
from test_accelerator import Own, couplings, lone_layers, written_out
from test_cuda import CUDA, exact_chain, needs_cuda, noisy
from torch import nn

import invtorch
from invtorch import InversionError, invertible_checkpoint
from invtorch._engine import private, spread
from invtorch._engine.forward.recording import Recording
from invtorch.nn import Glow

# Warm-up and capture run on a stream of their own, and the reference step on the default one.
pytestmark = pytest.mark.filterwarnings("ignore:The AccumulateGrad node's stream", "ignore:The CUDA Graph is empty")


@pytest.fixture(params=["imitated", pytest.param("cuda", marks=needs_cuda)])
def gpu(request, monkeypatch):
    if request.param == "cuda":
        return CUDA
    imitate_accelerator(monkeypatch)
    imitate_graphs(monkeypatch)
    request.getfixturevalue("no_accelerator")
    return torch.device("cpu")


def captured(step, watch=engine_runs):
    """A graph of `step`, and the tensors that each replay writes its results to."""
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    with watch(), torch.cuda.graph(graph, stream=side):
        return graph, step()


@pytest.mark.parametrize("form", ["couplings", "alone"])
def test_a_whole_step_in_a_graph(form, gpu):
    with gpu:
        nets, x = nn.ModuleList(noisy() if form == "couplings" else Own() for _ in range(4)), torch.randn(6, 8)
    nets, x = nets.double(), x.double()  # A batch norm over six rows amplifies rounding.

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
        assert relative_error(actual, gradient(twin, is_plain=True)) < 1e-9
        torch.testing.assert_close([*nets.buffers()], [*twin.buffers()])


@needs_cuda
def test_dropout_refuses_a_graph_for_each_pass_by_name():
    net = couplings([mlp(4, nn.Dropout()) for _ in range(4)]).cuda()
    with pytest.raises(InversionError, match="`make_graphed_callables`"):
        torch.cuda.make_graphed_callables(net, (torch.randn(6, 8, device=CUDA),))


class WithTemporaries(nn.Linear):
    """It saves none of its sums, so graphs that share its memory put their gradients where those were."""

    def forward(self, x):
        return super().forward(sum([x + shift for shift in range(8)]) / 32).tanh()


@needs_cuda
def test_graphed_subnetworks_that_share_their_memory():
    with CUDA:
        nets, x = nn.ModuleList(WithTemporaries(32, 32) for _ in range(6)), torch.randn(32, 64, requires_grad=True)
    written_out(twin := copy.deepcopy(nets), x).square().sum().backward()
    torch.cuda.make_graphed_callables(tuple(nets), tuple((x[:, :32].detach().clone().requires_grad_(),) for _ in nets))
    with engine_runs(fallback=True):
        couplings(nets)(x).square().sum().backward()
        assert relative_error(gradients(nets), gradients(twin)) < 1e-5


@needs_cuda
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


def test_the_output_of_a_graph_stays_where_the_graph_writes_it(gpu):
    source, graph = torch.ones(8, device=gpu), torch.cuda.CUDAGraph()
    weight = source.clone().requires_grad_()
    with torch.cuda.graph(graph):
        x = source + 1
    for value in range(3):
        source.fill_(value)
        graph.replay()
        y = invertible_checkpoint(lambda x: x * weight, lambda y: y / weight, x)
        assert not is_freed(x) and torch.equal(torch.autograd.grad(y.sum(), weight)[0], source + 1)


def test_the_input_of_a_graphed_module_stays_where_the_graph_reads_it(gpu):
    with gpu:
        x, nets = torch.randn(6, 8), [mlp(4), mlp(4)]
        torch.cuda.make_graphed_callables(nn.Linear(8, 8), (x,))
    assert private.has_known_address(x)
    with engine_runs():
        y = couplings(nets, keep_input=False)(x)
        assert not is_freed(x)
        actual = torch.autograd.grad(y.square().sum(), weights := list(nets[0].parameters()))
    torch.testing.assert_close(actual, torch.autograd.grad(written_out(nets, x).square().sum(), weights))


def test_glow_in_a_graph(gpu):
    flow, x = Glow(3, levels=2, steps=2, hidden=8).to(gpu), torch.rand(4, 3, 8, 8, device=gpu)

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
def test_each_layer_in_a_graph(name, reverse, gpu):
    """The two that are left out have a layer that, reversed, makes two `reuse` calls of one function."""
    case = CASES[name]
    with gpu, torch.no_grad():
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
def test_a_loop_or_a_budget_in_a_graph(form, gpu):
    with gpu:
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


def test_a_graph_for_each_pass(gpu):
    with gpu:
        nets, x = nn.ModuleList(mlp(4) for _ in range(4)), torch.randn(6, 8)
    written_out(twin := copy.deepcopy(nets), x).square().sum().backward()
    with engine_runs():
        net = torch.cuda.make_graphed_callables(couplings(nets), (torch.randn_like(x),))
    net(x).square().sum().backward()
    assert relative_error(gradients(nets), gradients(twin)) < 1e-5
    with pytest.raises(InversionError, match=r"cannot run in reverse.*`layer.reversed\(\)`"):
        net.reversed()(x)


def test_a_graph_for_each_direction(gpu):
    with gpu:
        nets, x = nn.ModuleList(mlp(4) for _ in range(4)), torch.randn(6, 8)
    with engine_runs():
        back = torch.cuda.make_graphed_callables(couplings(nets).reversed(), (torch.randn_like(x),))
        there = torch.cuda.make_graphed_callables(back.module, (torch.randn_like(x),))
    torch.testing.assert_close([there(x), back(written_out(nets, x).detach())], [written_out(nets, x), x])


def test_exact_couplings_refuse_a_graph_by_name(gpu):
    net, x = exact_chain(noisy).to(gpu), torch.randn(6, 8, device=gpu)
    with pytest.raises(InversionError, match=r"`exact=True`.*cannot be captured"):
        captured(lambda: net(x).sum().backward())
