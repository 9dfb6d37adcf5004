"""`UNet` against the same network written out, and its memory, options and errors."""

import copy
import io
import itertools
import re
import runpy

import pytest
import torch
from helpers import ROOT, Counted, engine_runs, gradients, is_freed, large, peak, relative_error
from layers import conv
from torch import nn
from torch.testing import assert_close

import invtorch
from benchmarks import unet as benchmark
from invtorch.nn import AdditiveCoupling, AffineCoupling, GroupCoupling, Squeeze, UNet


def trained(*args, **options):
    """A new U-Net is the identity, which would hide most faults."""
    net = UNet(*args, **options)
    for parameter in net.parameters():
        parameter.data += 0.03 * torch.randn_like(parameter)
    return net


def written_out(net, x, level=0, **context):
    def couple(couplings, x):
        a, b = x.chunk(2, 1)
        for each in couplings:
            a = a + each.f(b, **context)
            b = b + each.g(a, **context)
        return a, b

    skip, rest = couple(net.down[level], x)
    if level + 1 < net.levels:
        corners = list(itertools.product(*([slice(0, n - 1, 2), slice(1, n, 2)] for n in x.shape[2:])))
        coarse = torch.stack([rest[(..., *corner)] for corner in corners], 2).flatten(1, 2)
        coarse, rest = written_out(net, coarse, level + 1, **context), rest.clone()
        for index, corner in enumerate(corners):
            rest[(..., *corner)] = coarse[:, index :: len(corners)]
    return torch.cat(couple(net.up[level], torch.cat([skip, rest], 1)), 1)


def assert_is_written_out(net, x, **context):
    leaves = [x.requires_grad_(), *context.values(), *net.parameters()]
    expected = written_out(net, x, **context)
    with engine_runs():
        y = net(x, **context)
        grads = torch.autograd.grad(y.sin().sum(), leaves)
    assert_close((y, grads), (expected, torch.autograd.grad(expected.sin().sum(), leaves)), atol=1e-8, rtol=1e-8)
    assert not is_freed(x)
    assert_close(net.inverse(y, **context), x)


@pytest.mark.parametrize(
    ("channels", "levels", "sizes"),
    [(2, 1, [1]), (3, 4, [13]), (4, 3, [4, 4]), (5, 3, [7, 10]), (2, 2, [2, 2, 2]), (2, 3, [5, 6, 7])],
)
@pytest.mark.parametrize("batch", [1, 2])
def test_any_size(channels, levels, sizes, batch, device):
    net = trained(channels, levels, batch, dims=len(sizes), dtype=torch.float64)
    assert_is_written_out(net, torch.randn(batch, channels, *sizes, dtype=torch.float64))


class Timed(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.net, self.embed = conv(inputs, outputs), nn.Linear(1, outputs)

    def forward(self, x, time):
        return self.net(x) * self.embed(time)[..., None, None]


@pytest.mark.parametrize("exact", [False, True])
def test_context(exact, device):
    net, time = UNet(4, 2, 1, Timed, exact=exact).double(), torch.rand(2, 1).double().requires_grad_()
    assert_is_written_out(net, torch.randn(2, 4, 5, 6).double(), time=time)


@pytest.mark.parametrize("option", ["keep_input", "invertible", "checkpoint", "check", "hook"])
def test_an_option_or_a_hook_on_a_coupling(option):
    net, shapes = trained(3, 2, 2).double(), []
    for coupling in net.down[0][1], net.down[1][0], net.up[1][1], net.up[0][0]:
        if option == "hook":
            coupling.register_forward_hook(lambda module, inputs, output: shapes.append(output.shape[1:]))
        else:
            setattr(coupling, option, option == "keep_input")
    assert_is_written_out(net, torch.randn(2, 3, 5, 4).double())
    assert option != "hook" or shapes[:4] == [(3, 5, 4), (4, 2, 2), (4, 2, 2), (3, 5, 4)]


def test_a_replaced_coupling_brings_its_log_determinant():
    net, x = trained(2, 2, 1).double(), torch.randn(1, 2, 3, 2).double()
    net.down[1][0] = AffineCoupling(conv(2, 4)).double()
    expected = torch.autograd.functional.jacobian(net.function, x).view(12, 12).slogdet().logabsdet
    assert expected.abs() > 0.01
    assert_close(net(x, logdet=True)[1], expected[None])


@pytest.mark.parametrize(
    ("kind", "count", "dim"), [(GroupCoupling, 3, 1), (GroupCoupling, 2, 2), (AdditiveCoupling, 2, 2)]
)
@pytest.mark.parametrize(("side", "level"), [("down", 0), ("up", 1)])
def test_a_replaced_coupling_may_split_in_another_way(kind, count, dim, side, level):
    """The other couplings are new, and so the identity. In 1-D, both levels have 6 channels."""
    width, squeeze = 6 // count if dim == 1 else 6, Squeeze()
    net, x = UNet(6, 2, 1, dims=1).double(), torch.randn(2, 6, 8).double().requires_grad_()
    getattr(net, side)[level][0] = layer = kind(*(nn.Conv1d(width, width, 1) for _ in range(count)), dim=dim).double()
    if level:
        expected = torch.cat([x[:, :3], squeeze.inverse(layer.function(squeeze.function(x[:, 3:])))], 1)
    else:
        expected = layer.function(x)
    leaves = [x, *layer.parameters()]
    with engine_runs():
        grads = torch.autograd.grad((y := net(x)).sin().sum(), leaves)
    assert_close((y, grads), (expected, torch.autograd.grad(expected.sin().sum(), leaves)))


@pytest.mark.parametrize(("options", "calls"), [({}, 2), ({"invertible": False}, 2), ({"checkpoint": False}, 1)])
def test_evaluations(options, calls):
    net = UNet(2, 3, 2, lambda i, o: Counted(conv(i, o)), **options)
    net(torch.randn(2, 2, 7, 5)).square().mean().backward()
    assert [each.calls for each in net.modules() if isinstance(each, Counted)] == [calls] * 24


def step_of(net, x, autocast=False):
    def step():
        with torch.autocast(x.device.type, torch.bfloat16, enabled=autocast):
            y = net(x)
        assert y.dtype == x.dtype
        y.float().square().mean().backward()

    return step


@pytest.mark.parametrize("exact", [False, True])
def test_memory_is_flat(exact):
    x = torch.randn(large(2), 8, 21, 18)
    shallow, deep = (step_of(trained(8, 2, steps, exact=exact), x) for steps in (2, 6))
    with invtorch.disabled():
        plain = peak(shallow)
    assert peak(deep) < 1.05 * peak(shallow) < plain / 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("reverse", [False, True])
def test_exact_under_autocast(dtype, reverse):
    net = trained(4, 3, 2, exact=True)
    step = step_of(net.reversed() if reverse else net, torch.randn(2, 4, 7, 10).to(dtype), autocast=True)
    with invtorch.disabled():
        step()
    expected = gradients(net)
    net.zero_grad()
    with engine_runs():
        step()
    assert relative_error(gradients(net), expected) == 0


def peaks_without_and_with_exact(x, stem=lambda x: x):
    net = trained(8, 3, 2, dims=x.ndim - 2)

    def step():
        with torch.autocast(x.device.type, torch.bfloat16):
            y = net(stem(x))
        y.float().square().mean().backward()

    rounded, net.exact = peak(step), True
    assert net.exact and net.up[2][1].exact
    return rounded, peak(step)


sizes = pytest.mark.parametrize("size", [(501,), (64, 64)], ids=str)
drifts_in_16_bits = pytest.mark.filterwarnings("ignore:.*In 16 bits, rounding is the likely cause")


@sizes
def test_exact_stores_no_streams(size):
    rounded, exact = peaks_without_and_with_exact(torch.randn(large(2), 8, *size))
    assert exact <= 1.15 * rounded


@sizes
@drifts_in_16_bits
def test_exact_lets_go_of_the_16_bit_output_of_a_stem(size):
    stem = (nn.Conv1d, nn.Conv2d)[len(size) - 1](1, 8, 3, padding=1)
    rounded, exact = peaks_without_and_with_exact(torch.randn(large(2), 1, *size), stem)
    assert exact <= 1.15 * rounded


def test_exact_makes_no_needless_copy_of_a_stream_in_forward():
    """In a wide network, the subnetworks' activations are small beside the streams, and each copy shows."""
    net, x = trained(32, 2, 2, dims=1), torch.randn(large(2), 32, 2048).bfloat16()
    with torch.autocast(x.device.type, torch.bfloat16):
        rounded, net.exact = peak(lambda: net(x)), True
        assert peak(lambda: net(x)) - rounded < 3.75 * x.nbytes  # one float32 stream is as large as `x`


@drifts_in_16_bits
def test_a_16_bit_input_that_the_caller_holds_costs_exact_only_its_wider_streams():
    x = torch.randn(large(2), 8, 501).bfloat16()
    rounded, exact = peaks_without_and_with_exact(x)
    assert exact - rounded < 3 * x.nbytes  # the streams, their gradients, and a cast of one of each


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("scale", [1e-4, 1, 300])  # off the grid, on it, and beyond its range
@pytest.mark.parametrize("keep_input", [False, True])
def test_exact_rebuilds_a_16_bit_input(dtype, scale, keep_input):
    net, leaf = trained(5, 2, 1, exact=True, keep_input=keep_input), torch.randn(2, 5, 7, 10).to(dtype).requires_grad_()
    values, leaves = leaf.detach() * scale, [leaf, *net.parameters()]
    with invtorch.disabled():
        expected = torch.autograd.grad(net(leaf * scale).float().sin().sum(), leaves)
    with engine_runs():
        y = net(x := leaf * scale)
        assert y.dtype == dtype and is_freed(x) != keep_input
        actual = torch.autograd.grad(y.float().sin().sum(), leaves)
    assert all(map(torch.equal, actual, expected)) and torch.equal(x, values)


def test_a_chain_frees_its_input():
    chain = invtorch.InvertibleSequential(*(trained(4, 2, 1) for _ in range(4)))
    x = torch.randn(large(2), 4, 15, 15)
    assert peak(step_of(chain, x)) < 1.05 * peak(step_of(chain[:2], x))


@torch.no_grad()
def test_it_starts_as_the_identity_and_a_reset_goes_back_there():
    net, x = trained(3, 2, 1), torch.randn(2, 3, 5, 4)
    assert not torch.equal(net(x), x)
    net.reset_parameters()
    assert torch.equal(net(x), x) and torch.equal(UNet(3, 2, 1)(x), x)


def test_copies():
    net, file = trained(2, 2, 1, exact=True).double(), io.BytesIO()
    torch.save(net, file)
    for copied in copy.deepcopy(net), torch.load(io.BytesIO(file.getvalue()), weights_only=False):
        assert copied.exact
        assert_close(copied.state_dict(), net.state_dict())
        assert_is_written_out(copied, torch.randn(2, 2, 3, 4).double())


def call(net, *shapes):
    return lambda: net.to(torch.get_default_device())(*(torch.randn(shape) for shape in shapes))


@pytest.mark.parametrize(
    ("mistake", "kind", "parts"),
    [
        (call(UNet(4, 2, 1), (2, 3, 8, 8)), ValueError, ["4 channels", "(2, 3, 8, 8)", "Conv2d(3, 4, 1)"]),
        (call(UNet(4, 2, 1), (2, 4, 8, 8, 8)), ValueError, ["4 dimensions", "(N, 4, H, W)", "dims=3"]),
        (call(UNet(4, 2, 1, dims=3), (4, 8, 8, 8)), ValueError, ["5 dimensions", "x[None]", "dims=2"]),
        (call(UNet(2, 4, 1), (2, 2, 16, 7)), ValueError, ["8 or more", "(2, 2, 16, 7)", "levels=3"]),
        (call(UNet(2, 4, 1).reversed(), (2, 2, 1, 9)), ValueError, ["8 or more", "levels=1"]),
        (call(UNet(2, 1, 1), (2, 2, 0, 3)), ValueError, ["1 or more", "Pad the input."]),
        (call(UNet(2, 1, 1), (2, 2, 3, 3), (2, 1)), TypeError, ["one tensor", "by keyword"]),
        (call(UNet(2, 1, 1, lambda i, o: nn.Conv2d(i, o, 3)), (2, 2, 5, 5)), ValueError, ["(2, 1, 5, 5)", "3, 3)"]),
        (lambda: UNet(1, 2, 1, dims=3), ValueError, ["2 channels or more", "not 1", "Conv3d"]),
        (lambda: UNet(2, 0, 1), ValueError, ["levels", "not 0"]),
        (lambda: UNet(2, 1, 0), ValueError, ["steps", "not 0"]),
        (lambda: UNet(2, 1, 1, dims=4), ValueError, ["1, 2 or 3", "not 4"]),
        (lambda: UNet(2, 1, 1, nn.Conv2d(1, 1, 1)), TypeError, ["subnet(in_channels, out_channels)", "not a Conv2d"]),
        (lambda: UNet(2, 1, 1, 64), TypeError, ["function or a class"]),
    ],
)
def test_errors(mistake, kind, parts):
    with pytest.raises(kind, match=".*".join(map(re.escape, parts))):
        mistake()


def test_the_benchmark_compares_the_same_network(device, deterministic):
    results = benchmark.compare(benchmark.case(4, 2, 1, [7, 6, 5]), 2, device)
    assert results["checkpoint"].error == results["invtorch, exact"].error == 0 < results["invtorch"].error < 1e-5


def test_the_benchmark_of_stems_tells_an_input_that_is_held_from_one_that_is_let_go():
    let_go, held = (benchmark.peaks_behind_a_stem(stem, 8, 2, 1, [4096]) for stem in list(benchmark.STEMS)[1:])
    assert held[1] - let_go[1] > 0.5 * (2 * 8 * 4096 * torch.bfloat16.itemsize) > held[0] - let_go[0]


def test_the_example_learns_and_saves_a_picture(tmp_path, capsys, device):
    image = pytest.importorskip("matplotlib.image")
    main = runpy.run_path(str(ROOT / "examples" / "unet_volumes.py"))["main"]
    options = ["--steps", "20", "--size", "12", "11", "12", "--out", str(tmp_path / "volumes.png")]
    with torch.device("cpu"):  # as for a user, so the weights and the data are the same on every device
        main([*options, "--device", str(device)])
    scores = {name: float(value) for name, value in re.findall(r"^  (\w+) +(\S+)$", capsys.readouterr().out, re.M)}
    assert scores["background"] > 0.9 and scores["ball"] > 0.6
    picture = image.imread(tmp_path / "volumes.png")
    predictions = picture[2 * len(picture) // 3 :]
    assert 0.05 < (predictions[..., 0] - predictions[..., 2] > 0.5).mean() < 0.5  # the share of orange


def test_the_dtype_holds_for_a_subnetwork_of_your_own():
    assert {each.dtype for each in UNet(2, 2, 1, conv, dtype=torch.float64).parameters()} == {torch.float64}


def test_context_goes_only_to_the_couplings_that_take_it():
    class Shifted(nn.Conv2d):
        def forward(self, x, shift):
            return super().forward(x) + shift

    net, x = UNet(2, 1, 1, conv), torch.randn(2, 2, 3, 3)
    (down,), (up,) = net.down[0], net.up[0]
    up.g, (a, b) = Shifted(1, 1, 1), x.chunk(2, 1)
    b = b + down.g(a := a + down.f(b))
    b = b + up.g(a := a + up.f(b), 3)
    assert_close(net(x, shift=3), torch.cat([a, b], 1))
