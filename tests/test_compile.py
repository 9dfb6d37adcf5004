"""`torch.compile` and `torch.export`."""

import os
import shutil

import pytest
import torch
from blocks import Closure, Plain, Subclass
from helpers import ROOT, engine_runs, examples, gradients, is_freed, large, mlp, peak
from torch import nn

import invtorch
import invtorch.convert
from invtorch import InvertibleSequential
from invtorch.nn import AdditiveCoupling, Glow

# PyTorch's compilers use deprecated parts of PyTorch, and read `.grad` of the activations that they trace.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:The .grad attribute of a Tensor")


class Backend:
    """Counts the graphs that it is given, and the runs of those with a subnetwork in them."""

    def __init__(self):
        torch.compiler.reset()
        self.graphs = self.runs = 0

    def __call__(self, graph, inputs):
        self.graphs += 1
        compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

        def run(*args):
            self.runs += "tanh" in graph.code
            return compiled(*args)

        return run


class Model(nn.Module):
    def __init__(self, chain, form, depth, *middle):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.head = nn.Linear(16, 16), nn.Linear(16, 1)
        subnets = [mlp(8, *(make() for make in middle)) for _ in range(2 * depth)]
        self.blocks = chain(*map(form, subnets[::2], subnets[1::2]))

    def forward(self, x):
        h = self.stem(x)
        return self.head(self.blocks(h) + h)


def compile_subnetworks(model, **options):
    for block in model.blocks:
        block.f, block.g = torch.compile(block.f, **options), torch.compile(block.g, **options)
    return model


def train(model, rows=32, steps=1):
    torch.manual_seed(1)
    for _ in range(steps):
        model(torch.randn(rows, 16)).square().mean().backward()
    return gradients(model), list(model.buffers())


ways = pytest.mark.parametrize("compile", [compile_subnetworks, torch.compile])
models = pytest.mark.parametrize(
    ("chain", "form"),
    [
        (InvertibleSequential, AdditiveCoupling),
        *((nn.Sequential, form) for form in (AdditiveCoupling, Subclass, Closure)),
    ],
)


@ways
@models
def test_gradients_buffers_and_counts(compile, chain, form, device):
    middle = nn.Dropout, lambda: nn.BatchNorm1d(16)
    expected, graphs = train(Model(nn.Sequential, Plain, 9, *middle), steps=2), []
    backend = Backend()
    for depth in (2, 9):  # the second has more blocks than Dynamo would compile one by one
        backend.runs = 0
        actual = train(compile(Model(chain, form, depth, *middle), backend=backend), steps=depth // 9 + 1)
        graphs.append(backend.graphs)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    # The skip connection reads an input that only eager code, outside a chain, has freed.
    passes = 3 if (chain, compile) == (nn.Sequential, compile_subnetworks) else 2
    assert backend.runs == 2 * passes * 18 and graphs[0] == graphs[1]


@ways
@pytest.mark.parametrize("chain", [InvertibleSequential, nn.Sequential])
def test_memory_is_flat(compile, chain, device):
    def peak_at(depth):
        model = compile(Model(chain, AdditiveCoupling, depth), backend=Backend())
        return peak(lambda: train(model, large(4096)), device)

    assert peak_at(10) <= 1.018 * peak_at(4)


@ways
@pytest.mark.not_simulated("Inductor")
@pytest.mark.skipif(not shutil.which(os.environ.get("CXX", "c++")), reason="Inductor needs a C++ compiler")
def test_inductor(compile, device):
    torch.compiler.reset()
    actual = train(compile(Model(InvertibleSequential, AdditiveCoupling, 4)))
    torch.testing.assert_close(actual, train(Model(nn.Sequential, Plain, 4)))


@ways
def test_a_batch_of_another_size_before_backward(compile):
    def run(model):
        torch.manual_seed(1)
        sum(model(torch.randn(rows, 16)).square().mean() for rows in (4, 6, 8)).backward()
        return gradients(model)

    actual = run(compile(Model(InvertibleSequential, AdditiveCoupling, 2), backend=Backend()))
    torch.testing.assert_close(actual, run(Model(nn.Sequential, Plain, 2)))


def without_compiling(backend, backward):
    graphs, runs = backend.graphs, backend.runs
    backward()
    assert backend.graphs == graphs and backend.runs > runs


def test_the_manuals_subnetworks_share_compiled_code():
    backend = Backend()
    (example,) = (each for each in examples(ROOT / "docs" / "scaling.md") if "compile" in each)
    exec(example.replace('"aot_eager"', "backend"), page := {"backend": backend})
    with engine_runs():
        page["net"](torch.randn(5, 32, requires_grad=True)).sum().backward()
    assert 1 <= backend.graphs <= 2


@pytest.mark.skipif(not hasattr(torch.fx.traceback, "annotate"), reason="needs annotations")
@ways
def test_a_replay_has_forwards_annotations(compile):
    """Dynamo guards on them from PyTorch 2.16 on."""
    backend, oracle, x = Backend(), Model(nn.Sequential, Plain, 2), torch.randn(4, 16)
    model, seen = compile(Model(InvertibleSequential, AdditiveCoupling, 2), backend=backend), []

    def double(x):
        seen.append(dict(torch.fx.traceback.current_meta["custom"]))
        return (2 * x).sinh()

    with engine_runs():
        with torch.fx.traceback.annotate({"stage": 1}):
            y = invtorch.invertible_checkpoint(double, lambda y: y.asinh() / 2, model(x))
        without_compiling(backend, y.sum().backward)
    assert seen == [{"stage": 1}] * 2 and "custom" not in torch.fx.traceback.current_meta
    (2 * oracle(x)).sinh().sum().backward()
    torch.testing.assert_close(gradients(model), gradients(oracle))


@ways
@models
@pytest.mark.parametrize("dynamic", [None, True])
def test_a_replay_compiles_nothing_when_sizes_vary(compile, chain, form, dynamic):
    def loss(model):
        torch.manual_seed(1)
        return sum(model(torch.randn(rows, 16)).square().mean() for rows in (4, 6))

    backend, oracle = Backend(), Model(nn.Sequential, Plain, 2)
    model = compile(Model(chain, form, 2), backend=backend, dynamic=dynamic)
    without_compiling(backend, loss(model).backward)
    loss(oracle).backward()
    torch.testing.assert_close(gradients(model), gradients(oracle))


@pytest.mark.parametrize("is_whole", [False, True])
def test_a_replayed_loop_compiles_nothing(is_whole):
    backend, plain, xs = Backend(), mlp(8), torch.randn(6, 4, 8)
    f = plain if is_whole else torch.compile(plain, backend=backend, dynamic=True)

    def loop(state):
        return invtorch.scan(
            lambda h, x: (h + invtorch.reuse(f, x), None), lambda h, x: h - invtorch.reuse(f, x), state, xs
        )[0]

    expected = torch.autograd.grad(sum(map(plain, xs)).square().sum(), list(plain.parameters()))
    end = (torch.compile(loop, backend=backend, dynamic=True) if is_whole else loop)(torch.zeros(4, 8))
    without_compiling(backend, end.square().sum().backward)
    torch.testing.assert_close([each.grad for each in plain.parameters()], list(expected))


def test_levels_that_use_up_the_limit_on_graphs():
    """Forward needs a graph for each level. A replay that needed one more would run in Python, and save otherwise."""
    flow, x = Glow(1, levels=3, steps=1, hidden=4), torch.randn(16, 1, 8, 8)
    with torch.no_grad():
        flow(x)
        for parameter in flow.parameters():
            parameter += torch.randn_like(parameter) / 50
    with invtorch.disabled():
        expected = torch.autograd.grad(flow(x).square().mean(), list(flow.parameters()))
    torch.compiler.reset()
    with torch._dynamo.config.patch(recompile_limit=3):
        actual = torch.autograd.grad(
            torch.compile(flow, backend="aot_eager")(x).square().mean(), list(flow.parameters())
        )
    torch.testing.assert_close(actual, expected)


def test_a_subnetwork_without_operations_leaves_the_others_compiled():
    backend = Backend()
    model, oracle = (
        Model(chain, lambda f, _, form=form: form(f, nn.Identity()), 2)
        for chain, form in ((InvertibleSequential, AdditiveCoupling), (nn.Sequential, Plain))
    )
    torch.testing.assert_close(train(torch.compile(model, backend=backend)), train(oracle))
    assert backend.runs == 4


class Conditioned(nn.Linear):
    def forward(self, x, c):
        return super().forward(x).tanh() * (c[0] if type(c) is tuple else c).cos()


class Residual(Conditioned):
    def forward(self, x, c):
        return x + super().forward(x, c)


CONTEXTS = {
    "parameter": lambda table: table,
    "slice": lambda table: table.repeat(3, 1)[2:7],
    "expanded": lambda table: table[2].expand(5, -1),
    "in a tuple": lambda table: (table, None),
}


@pytest.mark.parametrize("is_whole", [False, True])
@pytest.mark.parametrize("is_converted", [False, True])
@pytest.mark.parametrize("context", CONTEXTS.values(), ids=CONTEXTS)
def test_a_replay_compiles_nothing_for_its_context(context, is_converted, is_whole):
    backend, table, x = Backend(), nn.Parameter(torch.randn(5, 8)), torch.randn(5, 16)
    net = (Residual if is_converted else Conditioned)(8, 8)
    if is_converted:  # A lone block is the last of its stack, so it computes what the original does.
        x = x[:, :8].clone()
        expected = net(x, context(table))
        invtorch.convert.residual(nn.ModuleList([net]))
    else:
        expected = torch.cat([x[:, :8] + net(x[:, 8:], context(table)), x[:, 8:]], 1)
    if not is_whole:
        net.compile(backend=backend, dynamic=True)
    layer = net if is_converted else AdditiveCoupling(net)
    actual = (torch.compile(layer, backend=backend, dynamic=True) if is_whole else layer)(x.clone(), c=context(table))
    without_compiling(backend, actual.sum().backward)
    wanted = torch.autograd.grad(expected.sum(), (net.weight, table))
    torch.testing.assert_close((net.weight.grad, table.grad), wanted, rtol=1e-4, atol=1e-4)  # a conversion rounds


@pytest.mark.parametrize("by_keyword", [False, True])
def test_compiled_code_may_change_a_slice_in_place(by_keyword):
    class Doubling(nn.Linear):
        def forward(self, x):
            return super().forward(x.mul_(2))

    net, x = Doubling(4, 4), torch.randn(3, 8, requires_grad=True)
    compiled = torch.compile(net, backend=Backend())

    def function(x, call=lambda *args, **kwargs: invtorch.reuse(compiled, *args, **kwargs)):
        h = x * 1
        shift = call(x=h[:, 4:]) if by_keyword else call(h[:, 4:])
        return torch.cat([h[:, :4] + shift, h[:, 4:]], 1)

    outputs = function(x, net), invtorch.invertible_checkpoint(function, torch.clone, x)
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), (net.weight, x)) for y in outputs))


@ways
def test_a_replay_that_is_not_compiled_names_the_compiler(compile):
    model = compile(Model(InvertibleSequential, AdditiveCoupling, 2, nn.SiLU), backend=Backend())
    loss = model(torch.randn(4, 16)).sum()
    torch.compiler.reset()
    with (
        torch._dynamo.config.patch(recompile_limit=0),
        torch.autograd.set_multithreading_enabled(False),  # which brings the limit to a replay on a device
        pytest.raises(invtorch.InversionError, match=r"Dynamo may have.*set_multithreading_enabled\(False\)"),
    ):
        loss.backward()


def test_a_freed_tensor_goes_into_compiled_code():
    x = torch.randn(4, 16)
    values = x.clone()
    AdditiveCoupling(mlp(8))(x)
    assert is_freed(x)
    torch.testing.assert_close(torch.compile(lambda x: x.sin() + 1, backend=Backend())(x), values.sin() + 1)


def test_fullgraph_says_what_to_do():
    model = torch.compile(Model(InvertibleSequential, AdditiveCoupling, 2), backend=Backend(), fullgraph=True)
    with pytest.raises(Exception, match="fullgraph_false_or_compile_only_the_subnetworks"):
        train(model)
    with invtorch.disabled():
        torch.testing.assert_close(train(model), train(Model(nn.Sequential, Plain, 2)))


def trained_glow(levels=2):
    flow = Glow(2, levels=levels, steps=1, hidden=4, cond_channels=3)
    flow(torch.randn(4, 2, 4, 4), cond=torch.randn(4, 3))
    return flow.eval()


INFERENCE = {
    "couplings": (lambda: Model(InvertibleSequential, AdditiveCoupling, 2), (4, 16), {}),
    "exact": (lambda: Model(InvertibleSequential, lambda f, g: AdditiveCoupling(f, g, exact=True), 2), (4, 16), {}),
    "subclass": (lambda: Model(nn.Sequential, Subclass, 1), (4, 16), {}),
    "function": (lambda: Model(nn.Sequential, Closure, 1), (4, 16), {}),
    "glow": (trained_glow, (4, 2, 4, 4), {"cond": torch.ones(4, 3), "logdet": True}),
    "reversed": (lambda: trained_glow(1).reversed(), (4, 2, 4, 4), {"cond": torch.ones(4, 3)}),
}


@pytest.mark.parametrize(("build", "shape", "context"), INFERENCE.values(), ids=INFERENCE)
def test_without_gradients_there_is_one_graph(build, shape, context):
    model, x, backend = build(), torch.randn(shape), Backend()
    context = {name: value.to(x.device) if name == "cond" else value for name, value in context.items()}
    with torch.no_grad():
        expected = model(x, **context)
        torch.testing.assert_close(torch.compile(model, backend=backend, fullgraph=True)(x, **context), expected)
        for strict in (False, True):
            exported = torch.export.export(model, (x,), context, strict=strict)
            torch.testing.assert_close(exported.module()(x, **context), expected)
    assert backend.graphs == 1


def test_exact_couplings_with_16_bit_weights_in_a_compiled_model():
    model = Model(InvertibleSequential, lambda f, g: AdditiveCoupling(f, g, exact=True), 2).bfloat16()
    x, backend = torch.randn(4, 16).bfloat16(), Backend()
    with invtorch.disabled():
        expected = torch.autograd.grad((y := model(x)).sum(), list(model.parameters()))
    with engine_runs():
        actual = torch.autograd.grad(torch.compile(model, backend=backend)(x).sum(), list(model.parameters()))
    assert backend.runs and all(map(torch.equal, actual, expected))
    with torch.no_grad():
        assert torch.equal(torch.compile(model, backend=Backend(), fullgraph=True)(x), y)


def test_a_chain_does_not_cast_back_after_exact_couplings_that_are_compiled_one_by_one():
    layers = [AdditiveCoupling(mlp(8), mlp(8), exact=True).bfloat16() for _ in range(3)]
    x, weights = torch.randn(4, 16).bfloat16(), list(nn.ModuleList(layers).parameters())
    with invtorch.disabled():
        expected = (y := nn.Sequential(*layers)(x)), torch.autograd.grad(y.sum(), weights)
    with engine_runs():
        y = InvertibleSequential(*(torch.compile(layer, backend=Backend()) for layer in layers))(x)
        torch.testing.assert_close((y, torch.autograd.grad(y.sum(), weights)), expected, rtol=0, atol=0)
    assert y.dtype is torch.float32
