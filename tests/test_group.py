"""`GroupCoupling` against its formula and PyTorch Geometric's `GroupAddRev`, and its memory and errors."""

import copy
import io
import re
import warnings

import pytest
import torch
from helpers import ROOT, Counted, engine_runs, examples, gradients, large, mlp, peak, relative_error
from torch import nn
from torch.testing import assert_close

from benchmarks import graph, measure
from invtorch import InvertibleSequential, diagnose
from invtorch.nn import AdditiveCoupling, GroupCoupling


def written_out(layers, x, **context):
    for layer in layers:
        groups = x.chunk(len(layer.convs), layer.dim)
        ys = [sum(groups[1:])]
        for group, f in zip(groups, layer.convs, strict=True):
            ys.append(group + f(ys[-1], **context))
        x = torch.cat(ys[1:], layer.dim)
    return x


def train(model, x, *leaves):
    """The output and the gradients, with the same random numbers each time."""
    torch.manual_seed(1)
    x = x.detach().requires_grad_()
    y = model(x.clone())
    values = y.detach().clone()  # PyG frees the output in backward
    return values, *torch.autograd.grad(y.sin().sum(), [x, *leaves])


def stack(depth, count, subnet=lambda: mlp(4), chain=InvertibleSequential, **options):
    return chain(*(GroupCoupling(*(subnet() for _ in range(count)), **options) for _ in range(depth)))


@pytest.mark.parametrize(("kind", "count"), [(AdditiveCoupling, 2), (GroupCoupling, 2), (GroupCoupling, 3)])
@pytest.mark.parametrize("chain", [InvertibleSequential, nn.Sequential])
def test_single_channels_in_channels_last_get_the_gradients_of_the_masks_drawn(kind, count, chain):
    """The masks follow the memory format, which a copy of one channel loses. So the oracle is given forward's."""
    nets = [nn.Sequential(nn.Conv2d(1, 4, 1), nn.Dropout(), nn.Conv2d(4, 1, 1)).double() for _ in range(3 * count)]
    layers, masks = [nets[start : start + count] for start in range(0, len(nets), count)], {}

    def note_mask(dropout, args, output):
        masks.setdefault(dropout, output != 0)

    def apply_mask(dropout, args, output):
        return args[0] * masks[dropout] * 2

    for net in nets:
        net[1].register_forward_hook(note_mask)
    model = chain(*(kind(*layer) for layer in layers))
    x = torch.randn(3, count, 5, 6).double().contiguous(memory_format=torch.channels_last)
    with engine_runs():
        actual = train(model, x, *model.parameters())
    for net in nets:
        net[1].register_forward_hook(apply_mask)
    groups = [GroupCoupling(*layer) for layer in layers]
    assert_close(actual, train(lambda x: written_out(groups, x), x, *model.parameters()))


@pytest.mark.parametrize("count", [2, 3, 5])
@pytest.mark.parametrize("chain", [InvertibleSequential, nn.Sequential])
@pytest.mark.parametrize("options", [{}, {"exact": True}, {"keep_input": True}, {"invertible": False}], ids=str)
def test_the_formula_with_dropout(count, chain, options, device):
    net = stack(3, count, lambda: mlp(4, nn.Dropout()), chain, dim=-1, **options).double()
    x = torch.randn(2, 3, 4 * count).double()
    with engine_runs():
        actual = train(net, x, *net.parameters())
    assert_close(actual, train(lambda x: written_out(net, x), x, *net.parameters()), atol=1e-8, rtol=1e-8)


def test_groups_in_place_of_one_tensor_and_functions_in_place_of_modules():
    layer, (a, b, c) = GroupCoupling(torch.sin, lambda x, scale: scale * x, nn.Tanh()), torch.randn(3, 2, 4)
    first = a + (b + c).sin()
    expected = first, b + 3 * first, c + (b + 3 * first).tanh()
    assert_close(layer(a, b, c, scale=3), expected)
    assert_close(layer(torch.cat([a, b, c], 1), scale=3), torch.cat(expected, 1))


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("reverse", [False, True])
def test_a_chain_hands_groups_on_only_to_a_layer_that_would_cut_the_same(exact, reverse):
    def groups(count, dim=1):
        return GroupCoupling(*(mlp(6 if dim == 1 else 6 // count) for _ in range(count)), dim=dim, exact=exact)

    def halves():
        return AdditiveCoupling(mlp(6), mlp(6), exact=exact)

    def one_by_one(x):
        for layer in layers[::-1] if reverse else layers:
            x = layer.inverse(x) if reverse else layer.function(x)
        return x

    layers = [groups(3), groups(3), halves(), groups(2), groups(2), halves(), groups(3), groups(2), groups(2, dim=2)]
    net, x = InvertibleSequential(*layers).double(), torch.randn(2, 6, 6).double()
    with engine_runs():
        actual = train(net.reversed() if reverse else net, x, *net.parameters())
    assert_close(actual, train(one_by_one, x, *net.parameters()))


def test_uneven_halves_before_it_get_the_error_about_the_whole():
    net = InvertibleSequential(AdditiveCoupling(nn.Linear(2, 3)), GroupCoupling(mlp(2), mlp(2)))
    with pytest.raises(ValueError, match=r"2 equal groups.*\(4, 5\)"):
        net(torch.randn(4, 5))


def test_two_evaluations_each():
    net = stack(3, 4, lambda: Counted(mlp(4)))
    net(torch.randn(5, 16)).square().mean().backward()
    assert [each.calls for each in net.modules() if isinstance(each, Counted)] == [2] * 12


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("chain", [InvertibleSequential, nn.Sequential])
def test_memory_is_flat(exact, chain):
    def peak_at(depth):
        net, x = stack(depth, 4, chain=chain, exact=exact), torch.randn(large(512), 16)
        return peak(lambda: net(x).square().mean().backward())

    assert peak_at(16) < 1.05 * peak_at(4)


def test_one_subnetworks_activations_are_alive_at_a_time():
    def wide():
        return nn.Sequential(nn.Linear(4, 512), nn.Tanh(), nn.Linear(512, 4))

    alone, net, x = wide(), stack(2, 4, wide), torch.randn(256, 16)
    assert peak(lambda: net(x).sum().backward()) < 1.1 * peak(lambda: alone(x[:, :4]).sum().backward())


@pytest.mark.parametrize("keep_input", [False, True])
@pytest.mark.parametrize("reverse", [False, True])
def test_exact_in_bfloat16(keep_input, reverse):
    net, x = stack(6, 3, lambda: mlp(4, nn.Dropout()), exact=True, dtype=torch.bfloat16), torch.randn(8, 12).bfloat16()
    net.keep_input = keep_input
    net = net.reversed() if reverse else net
    with engine_runs():
        actual = train(net, x, *net.parameters())
    assert actual[0].dtype == torch.bfloat16
    assert_close(actual, train(net.function, x, *net.parameters()), atol=0, rtol=0)


def test_copies():
    layer, x, file = GroupCoupling(mlp(2), torch.tanh, mlp(2), exact=True), torch.randn(3, 6), io.BytesIO()
    torch.save(layer, file)
    for copied in copy.deepcopy(layer), torch.load(io.BytesIO(file.getvalue()), weights_only=False):
        with engine_runs():
            assert_close(train(copied, x, *copied.parameters()), train(layer.function, x, *layer.parameters()))


def call(count, *inputs, **options):
    return lambda: GroupCoupling(*(nn.Linear(4, 4) for _ in range(count)), **options)(*inputs)


@pytest.mark.parametrize(
    ("mistake", "kind", "parts"),
    [
        (call(3, torch.ones(5, 8)), ValueError, ["3 equal groups", "(5, 8)", "6 or 9", "2 or 4 or 8 subnetworks"]),
        (call(3, torch.ones(5, 1)), ValueError, ["a size of 3 there."]),
        (call(2, torch.ones(8)), ValueError, ["2 dimensions or more", "(8,)"]),
        (call(2, torch.ones(5, 8), dim=-3), ValueError, ["3 dimensions or more", "(5, 8)"]),
        (call(2, torch.ones(5, 8), torch.ones(2, 9).long()), TypeError, ["(2, 9)", "edge_index=edge_index"]),
        (call(3, torch.ones(5, 4), torch.ones(5, 4)), TypeError, ["3 groups"]),
        (call(2, None), TypeError, ["NoneType"]),
        (call(2), TypeError, ["nothing"]),
        (call(1), ValueError, ["2 subnetworks or more", "not 1"]),
        (lambda: GroupCoupling([mlp(2), mlp(2)]), TypeError, ["a list", "*subnetworks"]),
        (lambda: GroupCoupling(nn.ModuleList([mlp(2), mlp(2)])), TypeError, ["a ModuleList", "*subnetworks"]),
        (
            lambda: GroupCoupling(mlp(2), mlp(2), nn.Linear(2, 1))(torch.ones(5, 6)),
            ValueError,
            ["(5, 2)", "subnetwork 2", "(5, 1)"],
        ),
        (
            lambda: GroupCoupling(mlp(3), mlp(6))(torch.ones(5, 6)),
            RuntimeError,
            ["2 groups has shape (5, 3)", "subnetwork 1 must take that shape"],
        ),
        (
            lambda: GroupCoupling(*[lambda x: x[:, 5]] * 2)(torch.ones(3, 6, 4)),  # as a graph's nodes are indexed
            IndexError,
            ["2 groups has shape (3, 3, 4)", "`dim=1`"],
        ),
        (
            lambda: AdditiveCoupling(mlp(7), mlp(7))(torch.ones(5, 7)),
            RuntimeError,
            ["`f` gets one of the two streams, of shape (5, 3)", "(5, 4)"],
        ),
    ],
)
def test_errors(mistake, kind, parts):
    with pytest.raises(kind, match=".*".join(map(re.escape, parts))):
        mistake()


# PyTorch Geometric


@pytest.fixture(scope="module")
def pyg():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # it uses deprecated parts of PyTorch
        try:
            return pytest.importorskip("torch_geometric.nn")
        except AttributeError as error:
            if "torch.jit" not in str(error):
                raise
            pytest.skip("this PyTorch Geometric needs TorchScript, which this PyTorch lacks")


class Block(nn.Module):
    def __init__(self, conv, dropout=0.0):
        super().__init__()
        self.before, self.conv = nn.Sequential(nn.LayerNorm(8), nn.Tanh(), nn.Dropout(dropout)), conv

    def forward(self, x, edge_index):
        return self.conv(self.before(x), edge_index)


def both(pyg, depth, count, subnet, nodes=20):
    """Their model and ours on the same subnetworks, and an input."""
    ours, edge_index = stack(depth, count, subnet), torch.randint(nodes, (2, 4 * nodes))
    layers = [pyg.GroupAddRev(layer.convs) for layer in ours]

    def theirs(x):
        for layer in layers:
            x = layer(x, edge_index)
        return x

    return theirs, ours, edge_index, torch.randn(nodes, 8 * count)


@pytest.mark.parametrize("kind", ["GCNConv", "SAGEConv", "GATConv"])
@pytest.mark.parametrize("count", [2, 3])
def test_it_equals_group_add_rev(pyg, kind, count, deterministic):
    theirs, ours, edge_index, x = both(pyg, 2, count, lambda: getattr(pyg, kind)(8, 8))
    with engine_runs():
        actual = train(lambda x: ours(x, edge_index=edge_index), x, *ours.parameters())
    expected = train(theirs, x, *ours.parameters())
    assert torch.equal(actual[0], expected[0])
    assert relative_error(actual[1:], expected[1:]) < 1e-5


def test_dropout_is_right_where_group_add_rev_is_not(pyg):
    theirs, ours, edge_index, x = both(pyg, 2, 2, lambda: Block(pyg.SAGEConv(8, 8), 0.2))
    expected = train(lambda x: written_out(ours, x, edge_index=edge_index), x, *ours.parameters())
    with engine_runs():
        assert relative_error(train(lambda x: ours(x, edge_index=edge_index), x, *ours.parameters()), expected) < 1e-5
    assert relative_error(train(theirs, x, *ours.parameters()), expected) > 0.1


@pytest.mark.parametrize("count", [2, 4])
def test_it_takes_less_memory_than_group_add_rev(pyg, count):
    theirs, ours, edge_index, x = both(pyg, 3, count, lambda: Block(pyg.SAGEConv(8, 8)), nodes=500)
    x.requires_grad_()
    their_peak = peak(lambda: theirs(x.clone()).square().mean().backward())
    assert peak(lambda: ours(x.clone(), edge_index=edge_index).square().mean().backward()) < 0.9 * their_peak


def test_edge_weights_get_gradients(pyg):
    _, net, edge_index, x = both(pyg, 2, 2, lambda: pyg.GCNConv(8, 8))
    context = {"edge_index": edge_index, "edge_weight": torch.rand(80, requires_grad=True)}
    with engine_runs():
        actual = train(lambda x: net(x, **context), x, context["edge_weight"])
    assert_close(actual, train(lambda x: written_out(net, x, **context), x, context["edge_weight"]))


def test_the_benchmark_compares_the_same_network(pyg):
    results = measure.measure(graph.case(2, 2, 0, nodes=20, width=8), 2, torch.device("cpu"))
    assert len(results) == 4 and all(result.error < 1e-5 for result in results.values())


def test_the_migration_guide(pyg, deterministic):
    """Its examples are marked `py`, to run here, where the warnings from importing the library are let pass."""
    namespace = {}
    with engine_runs():
        exec("".join(examples(ROOT / "docs" / "migration.md", "py")), namespace)
    assert relative_error(gradients(namespace["new"]), gradients(namespace["old"])) < 1e-5


@pytest.mark.not_simulated("sparse tensors")
@pytest.mark.filterwarnings("ignore:Sparse", "ignore:Converting sparse")
def test_diagnose_names_the_fix_for_an_adjacency_that_is_written_to(pyg):
    _, net, edge_index, x = both(pyg, 8, 2, lambda: pyg.GCNConv(8, 8), nodes=200)
    adjacency = torch.zeros(200, 200).index_put_(tuple(edge_index), torch.tensor(1.0)).to_sparse()
    before, after = (diagnose(net, x, edge_index=each) for each in (adjacency, adjacency.to_sparse_csr()))
    assert "Pass `adjacency.to_sparse_csr()`" in before.advice[1] and before.gradient_error < 1e-5
    assert after.peak_bytes["invertible"] < before.peak_bytes["invertible"] / 2 and after.gradient_error < 1e-5
