"""`convert.flow` on the real libraries. The oracle is the same model, unconverted."""

import contextlib
import copy
import gc
import inspect
import io
import sys
import weakref
from unittest import mock

import pytest
import torch
from helpers import ROOT, engine_runs, gradients, is_freed, large, needs_torchscript, peak, relative_error
from library_flows import (
    FLOWS,
    Ff,
    Fm,
    ResidualNet,
    nf,
    nflows_coupling,
    nflows_flow,
    nt,
    score,
    train_step,
    twins,
    zuko,
)
from test_structure import imports_of
from torch import nn
from torch.distributions import AffineTransform, TanhTransform
from torch.utils.checkpoint import checkpoint

import invtorch
from benchmarks import flows as benchmark
from invtorch import convert
from invtorch._engine import Recorder
from invtorch._engine.backward.mending import Mender
from invtorch._meter import peak_bytes

pytestmark = pytest.mark.filterwarnings("ignore:torch.(lu|triangular_solve) is deprecated")  # the libraries call them
ONE_OF_EACH = ["freia_graph", "zuko_realnvp", "normflows_couplings", "nflows_couplings"]
libraries = pytest.mark.parametrize("name", ONE_OF_EACH)


def assert_trains_alike(model, oracle, call, limit=2e-5):
    loss, expected, draws = train_step(oracle, call)
    actual = train_step(model, call)
    assert torch.equal(actual[0], loss) and actual[2] == draws
    assert relative_error(actual[1], expected) < limit
    torch.testing.assert_close(model.state_dict(), oracle.state_dict(), rtol=0, atol=0)


def converted(name):
    """The converted model, the oracle, the first of their calls, and the handle. A first batch has set them up."""
    model, oracle, calls = twins(name)
    call = next(iter(calls.values()))
    for each in (model, oracle):
        train_step(each, call)
    return model, oracle, call, convert.flow(model)


@contextlib.contextmanager
def inverses():
    """Collects what went wrong with each inverse that backward tries: None if nothing did."""
    outcomes, attempt = [], Mender._try_inverse
    with mock.patch.object(Mender, "_try_inverse", lambda *args: outcomes.append(attempt(*args)) or outcomes[-1]):
        yield outcomes


def couplings(depth=5):
    """An nflows model, its twin, and its `log_prob`."""
    model, calls = nflows_flow([nflows_coupling(nt.AffineCouplingTransform, index) for index in range(depth)])
    return model, copy.deepcopy(model), calls["log_prob"]


def layers_of(model):
    return list(next(each for each in model.modules() if isinstance(each, nn.ModuleList)))


# The models' own calls


@pytest.mark.parametrize("kind", [zuko.flows.MAF, zuko.flows.RealNVP])
@pytest.mark.parametrize("method", ["log_prob", "inverse"])
def test_the_input_may_be_a_parameter(kind, method):
    """As it is where a latent or a sample is optimised."""

    def call(model):
        flow, x = model(), model.points
        return flow.log_prob(x).mean() if method == "log_prob" else flow.transform.inv(x).sin().mean()

    model = kind(4, transforms=3, hidden_features=[8])
    model.points = nn.Parameter(torch.randn(6, 4))
    oracle = copy.deepcopy(model)
    convert.flow(model)
    with engine_runs():
        assert_trains_alike(model, oracle, call)


@pytest.mark.parametrize("name", FLOWS)
def test_every_call_trains_as_before(name):
    model, oracle, calls = twins(name)
    handle = convert.flow(model)
    with inverses() as outcomes:
        assert_trains_alike(model, oracle, next(iter(calls.values())))  # which sets each ActNorm
        for call in calls.values():
            handle.remove()
            handle = convert.flow(model)  # anew, since so small a flow may have proved to gain nothing
            with engine_runs():
                assert_trains_alike(model, oracle, call)
    misses = [each for each in outcomes if each]
    if name == "nflows_splines":  # Each inverts to about 1e-6 in any dtype, so a row of them may just need mending.
        assert len(misses) < len(outcomes) and all(float(each.rpartition("error of ")[2]) < 1e-4 for each in misses)
    else:
        assert not misses and (outcomes or "invertible" not in repr(handle))


def test_sampling_through_quadratic_splines(request):
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    torch.set_default_dtype(torch.float64)  # in which nflows then draws its samples
    model, oracle, calls = twins("nflows_quadratic_splines", samples=True)
    convert.flow(model)
    with engine_runs(), inverses() as outcomes:
        assert_trains_alike(model, oracle, calls["sample_and_log_prob"])
    assert outcomes and not any(outcomes)


@pytest.mark.parametrize("name", ["normflows_glow", "nflows_multiscale"])
def test_a_first_batch_in_the_other_direction_sets_the_weights_as_before(name):
    model, oracle, calls = twins(name)
    convert.flow(model)
    assert_trains_alike(model, oracle, list(calls.values())[-1])


@libraries
def test_without_gradients_or_when_disabled_it_is_the_original(name):
    model, oracle, call, _ = converted(name)
    with engine_runs(fallback=True), invtorch.disabled():
        assert_trains_alike(model, oracle, call, limit=1e-30)
    with torch.no_grad():
        assert torch.equal(call(model.eval()), call(oracle.eval()))


@libraries
def test_frozen_layers(name):
    model, oracle, call, _ = converted(name)
    for each in (model, oracle):
        for parameter in list(each.parameters())[1:6]:
            parameter.requires_grad_(False)
    with engine_runs():
        assert_trains_alike(model, oracle, call)


def test_autocast():
    pair = benchmark.Pair("FrEIA `GraphINN`, `GLOWCouplingBlock`", 4, benchmark.Size(4, 8, 16))
    with engine_runs():
        assert_trains_alike(
            pair.converted,
            pair.plain,
            torch.autocast(pair.x.device.type, torch.bfloat16)(lambda m: benchmark.loss(m, pair.x)),
        )


@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor")  # Dynamo reads it
def test_compiled():
    pair = benchmark.Pair("zuko `RealNVP`", 3, benchmark.Size(4, 8, 16))
    torch.compiler.reset()

    def call(model):
        return benchmark.loss(model, pair.x)

    with engine_runs():
        actual = train_step(pair.converted, torch.compile(call, backend="eager"))[1]
    assert relative_error(actual, train_step(pair.plain, call)[1]) < 2e-5


@torch.no_grad()
def test_without_gradients_the_graph_does_not_break():
    model, x = Ff.SequenceINN(4), torch.randn(3, 4)
    for _ in range(3):
        model.append(Fm.GLOWCouplingBlock, subnet_constructor=nn.Linear)
    expected = model(x)
    assert repr(convert.flow(model)).startswith("3 invertible")
    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(model, fullgraph=True, backend="eager")(x), expected, rtol=0, atol=0)


def test_float64_is_held_to_its_own_precision():
    pair = benchmark.Pair("nflows affine coupling", 4, benchmark.Size(4, 8, 16))
    x, layer = pair.x.double(), layers_of(pair.converted)[2]
    with engine_runs(), spoilt(layer, lambda x: x + 1e-7):
        assert_trains_alike(pair.converted.double(), pair.plain.double(), lambda m: benchmark.loss(m, x), limit=1e-12)


def test_double_backward():
    model, oracle, _, _ = converted("zuko_realnvp")
    x = torch.randn(6, 4, requires_grad=True)

    def penalty(model):
        (slope,) = torch.autograd.grad(model(model.condition).log_prob(x).sum(), x, create_graph=True)
        return slope.square().mean()

    with engine_runs():
        assert relative_error(train_step(model, penalty)[1], train_step(oracle, penalty)[1]) < 2e-5


def test_the_callers_tensors_stay_and_may_be_changed_in_place():
    model, oracle, _, _ = converted("freia_couplings")
    x = torch.randn(6, 4)

    def call(model):
        z, there = model(x, [model.condition])
        again, back = model(z, [model.condition], rev=True)
        assert not is_freed(x) and not is_freed(z)
        return score([z, again.mul_(2)], there.add_(back))

    with engine_runs():
        assert_trains_alike(model, oracle, call)


def test_the_intermediate_outputs_of_a_graph_are_rebuilt_when_they_are_read():
    model, oracle, _, _ = converted("freia_graph")
    x, found = torch.randn(6, 8), []
    for each in (model, oracle):
        each.zero_grad()
        outputs = list(each(x, each.condition, intermediate_outputs=True)[0].values())
        assert any(map(is_freed, outputs)) is (each is model)
        sum(output.square().sum() for output in outputs).backward()
        found.append([*outputs, *gradients(each)])
    assert relative_error(*found) < 1e-5


def test_a_zuko_transform_keeps_its_interface():
    model, oracle, _, _ = converted("zuko_realnvp")
    x, c = torch.randn(6, 4), torch.randn(3)
    actual, expected = (each.transform.transforms[1](c) for each in (model, oracle))
    for actual, expected in ((actual, expected), (actual.inv, expected.inv), (actual.inv.inv, expected)):  # noqa: B020
        assert (repr(actual), actual.event_dim, actual.bijective) == (repr(expected), 1, True)
        assert actual.forward_shape(x.shape) == actual.inverse_shape(x.shape) == x.shape
        assert torch.equal(actual.log_abs_det_jacobian(x, actual(x)), expected.log_abs_det_jacobian(x, expected(x)))
    assert torch.equal(actual.idx_a, expected.idx_a)
    assert (repr(model(c)), model(c).event_shape) == (repr(oracle(c)), (4,))


def test_a_layer_that_broadcasts_its_input():
    rotation = zuko.lazy.UnconditionalTransform(zuko.transforms.RotationTransform, torch.randn(4, 4))
    layers = [rotation, *(zuko.flows.ElementWiseTransform(4, 3) for _ in range(2))]
    oracle, x, c = zuko.flows.Flow(layers, zuko.flows.MAF(4).base), torch.randn(4), torch.randn(6, 3)
    convert.flow(model := copy.deepcopy(oracle))
    with engine_runs(), inverses() as outcomes:
        assert_trains_alike(model, oracle, lambda model: model(c).transform(x).sin().mean())
    assert "broadcast" in outcomes[0]


# Memory and work

SIZE = benchmark.Size(features=8, hidden=64, batch=256)
AFFINE = [name for name in benchmark.COUPLING if "spline" not in name and "SequenceINN" not in name]


@pytest.mark.parametrize("name", AFFINE)
def test_coupling_flows_are_flat_in_depth(name):
    size = SIZE._replace(batch=large(SIZE.batch))
    deep, shallow = benchmark.Pair(name, 32, size), benchmark.Pair(name, 8, size)
    peak = deep.peak(deep.converted)
    assert peak < 1.15 * shallow.peak(shallow.converted) and peak < 0.12 * deep.peak(deep.plain)


@pytest.mark.parametrize("name", benchmark.FLOWS)
def test_subnetworks_run_twice(name):
    assert benchmark.Pair(name, 4, benchmark.Size(4, 8, 8)).evaluations() == 2


def test_a_zuko_flow_where_transforms_keep_their_inverse_in_their_state(monkeypatch):
    """To import Pyro has this effect."""
    monkeypatch.setattr(torch.distributions.Transform, "__getstate__", lambda self: vars(self).copy())
    assert benchmark.Pair("zuko `RealNVP`", 4, benchmark.Size(4, 8, 8)).evaluations() == 2
    oracle = zuko.flows.RealNVP(features=4, transforms=3, hidden_features=[8])
    convert.flow(model := copy.deepcopy(oracle))
    with engine_runs():
        assert_trains_alike(model, oracle, lambda model: model().rsample((6,)).square().mean())


def test_an_autoregressive_flow_takes_less():
    pair = benchmark.Pair("zuko `MAF`", 16, SIZE)
    assert pair.peak(pair.converted) < 0.3 * pair.peak(pair.plain)


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("name", ["nflows MAF", "nflows affine coupling"])
def test_a_shallow_flow_takes_no_more(name, depth):
    pair = benchmark.Pair(name, depth, SIZE)
    assert pair.peak(pair.converted) <= pair.peak(pair.plain)


def test_one_subnetwork_among_small_layers_takes_no_more():
    oracle, _ = nflows_flow([nt.LULinear(4), nt.LULinear(4), nt.MaskedAffineAutoregressiveTransform(4, 64)])
    convert.flow(model := copy.deepcopy(oracle))
    x = torch.randn(256, 4)
    actual, expected = (peak(lambda each=each: each._transform(x)[1].sum().backward()) for each in (model, oracle))
    assert actual <= expected


@pytest.mark.parametrize("depth", [2, 8])
@pytest.mark.parametrize("layer", [nt.ActNorm, nt.BatchNorm, nt.LULinear])
def test_small_layers_take_no_more_in_the_first_step(layer, depth):
    oracle, _ = nflows_flow([layer(4) for _ in range(depth)])
    x = torch.randn(2048, 4)
    with torch.no_grad():
        oracle._transform(x)  # which sets each ActNorm
    convert.flow(earlier := copy.deepcopy(oracle))
    flow_step(earlier, x)()  # The process keeps what its first checks allocate: their matrices, and cuBLAS's workspace.
    convert.flow(model := copy.deepcopy(oracle))
    actual, expected = (peak_bytes(flow_step(each, x), x.device) for each in (model, oracle))
    assert actual == expected if depth == 2 else actual < 0.7 * expected, (actual, expected)


def test_layers_that_free_their_own_graphs_take_no_more():
    model, oracle, _, _ = converted("freia_iterative")
    x = torch.randn(256, 4)
    actual, expected = (peak(lambda each=each: score(*each(x)).backward()) for each in (model, oracle))
    assert actual <= expected


class Own(nt.Transform):
    """A user's layer, which `convert.flow` can only checkpoint."""

    def __init__(self, function):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.full([4], 0.01))

    def forward(self, inputs, context=None):
        return self.function(inputs, self.weight), self.weight.sum().expand(len(inputs))


def descend(x, weight):
    """Frees a graph of its own many times, and saves little."""
    moved = x.detach().requires_grad_()
    for _ in range(30):
        moved = (moved - torch.autograd.grad(moved.sin().cos().sum(), moved)[0] / 100).detach().requires_grad_()
    return (x + moved.detach() * weight).sin().sin()


FRUGAL = {
    "saves nothing": lambda: [Own(torch.add) for _ in range(16)],
    "saves its output": lambda: [Own(lambda x, weight: (x + weight).tanh()) for _ in range(16)],
    "between permutations": lambda: [each for _ in range(8) for each in (Own(torch.add), nt.ReversePermutation(4))],
    "takes gradients": lambda: [Own(descend) for _ in range(8)],
}


def flow_step(model, x):
    return lambda: score(*model._transform(x)).backward()


@pytest.mark.parametrize("name", FRUGAL)
def test_a_flow_that_proves_to_gain_nothing_runs_as_the_original(name, monkeypatch):
    oracle, calls = nflows_flow(FRUGAL[name]())
    convert.flow(model := copy.deepcopy(oracle))
    x, steps, record = torch.randn(256, 4), [], Recorder.step
    monkeypatch.setattr(Recorder, "step", lambda *arguments: steps.append(None) or record(*arguments))
    flow_step(model, x)()
    assert len(steps) == len(layers_of(model))
    assert peak(flow_step(model, x)) == peak(flow_step(oracle, x)) and len(steps) == len(layers_of(model))
    assert_trains_alike(model, oracle, calls["log_prob"])


@pytest.mark.parametrize("first_call", ["all", "one layer", "no backward", "empty"])
def test_frugal_layers_among_couplings_leave_the_flow_converted(first_call):
    couplings = [nt.AffineCouplingTransform([1, 0, 1, 0], lambda i, o: ResidualNet(i, o, 64)) for _ in range(8)]
    oracle, _ = nflows_flow([*(Own(torch.add) for _ in range(8)), *couplings])
    convert.flow(model := copy.deepcopy(oracle))
    x = torch.randn(256, 4)
    y, log_det = (layers_of(model)[0] if first_call == "one layer" else model._transform)(
        x[:0] if first_call == "empty" else x
    )
    if first_call != "no backward":
        score(y, log_det).backward()
    del y, log_det
    assert peak(flow_step(model, x)) < 0.3 * peak(flow_step(oracle, x))


def test_the_calls_of_a_frozen_pass_do_not_count_towards_the_verdict():
    oracle = zuko.flows.RealNVP(4, transforms=8)
    convert.flow(model := copy.deepcopy(oracle))
    x = torch.randn(256, 4)
    model.requires_grad_(False)().log_prob(x)
    model.requires_grad_().transform.transforms[0]()(x)
    converted, plain = (peak(lambda each=each: each().log_prob(x).sum().backward()) for each in (model, oracle))
    assert converted < 0.5 * plain


def test_a_layer_with_a_cache_does_not_hold_up_the_verdict():
    constant = zuko.lazy.UnconditionalTransform
    layers = [constant(zuko.transforms.AdditiveTransform, torch.zeros(4)) for _ in range(8)]
    base = zuko.flows.RealNVP(4).base
    convert.flow(model := zuko.lazy.Flow([*layers, constant(TanhTransform, cache_size=1)], base))
    with mock.patch.object(Recorder, "step", autospec=True, side_effect=Recorder.step) as steps:
        for _ in range(3):
            model().log_prob(torch.randn(64, 4)).sum().backward()
            assert steps.call_count == len(layers)  # all in the first step


def squashing(form):
    tanh = TanhTransform(cache_size=1)
    if form == "alone":
        return tanh
    return zuko.transforms.ComposedTransform(AffineTransform(0.0, 1.0, cache_size=1), tanh)


@pytest.mark.parametrize("form", ["alone", "composed"])
def test_a_transform_with_a_cache_finds_its_samples_there(form):
    """As in a squashed policy. Some samples round to 1, where the inverse is infinite."""

    def step(flow):
        torch.manual_seed(0)
        policy = flow()
        actions = policy.rsample((64,))
        assert (actions.abs() == 1).any()
        (loss := policy.log_prob(actions).mean()).backward()
        return loss, gradients(flow)

    inner, constant = zuko.flows.RealNVP(4, transforms=4), zuko.lazy.UnconditionalTransform
    layers = constant(squashing, form).inv, constant(AffineTransform, 0.0, 1 / 8), *inner.transform.transforms
    oracle = zuko.lazy.Flow(list(layers), inner.base)
    convert.flow(model := copy.deepcopy(oracle))
    with engine_runs():
        actual = step(model)
    torch.testing.assert_close(actual, step(oracle), rtol=1e-3, atol=1e-4)


def test_a_flow_that_gains_only_by_inverting_stays_converted_after_diagnose():
    """`diagnose` also tries checkpointing, which would take more memory here than it frees."""
    couplings = (nf.flows.AffineCouplingBlock(nf.nets.MLP([16, 32, 32], init_zeros=True)) for _ in range(8))
    layers = [layer for coupling in couplings for layer in (coupling, nf.flows.Permute(32, "swap"))]
    oracle, x = nf.NormalizingFlow(nf.distributions.DiagGaussian(32), layers), torch.randn(2048, 32)
    convert.flow(model := copy.deepcopy(oracle))
    peaks = invtorch.diagnose(model.forward_kld, x).peak_bytes
    assert peaks["invertible"] < 0.4 * peaks["plain"]
    assert peak(lambda: model.forward_kld(x).backward()) < 0.4 * peak(lambda: oracle.forward_kld(x).backward())


def wide_couplings(count):
    masks = [(torch.arange(4) + index) % 2 for index in range(count)]
    return [nt.AffineCouplingTransform(mask, lambda i, o: ResidualNet(i, o, 64)) for mask in masks]


def test_diagnose_says_that_a_conversion_has_switched_itself_off_and_how_to_undo_that():
    model, _ = nflows_flow(wide_couplings(12))
    x, handle = torch.randn(256, 4), convert.flow(model)
    model.requires_grad_(False)
    layers_of(model)[-1].requires_grad_(True)
    for _ in range(2):
        flow_step(model, x)()
    model.requires_grad_(True)
    before = invtorch.diagnose(model._transform, x)
    assert "gains nothing, so it runs as the original" in before.advice[1] and "convert again" in before.advice[1]
    handle.remove()
    convert.flow(model)
    after = invtorch.diagnose(model._transform, x)
    assert "gains nothing" not in str(after) and after.peak_bytes["invertible"] < before.peak_bytes["invertible"] / 2


def test_diagnose_gives_no_advice_on_the_step_that_sets_an_actnorm():
    model, _ = nflows_flow([layer for coupling in wide_couplings(8) for layer in (nt.ActNorm(4), coupling)])
    convert.flow(model)
    result = invtorch.diagnose(model._transform, torch.randn(256, 4))
    assert any("`tolerance` recomputes" in (each.kept or "") for each in result.layers.values())
    assert "with nothing between" not in " ".join(result.advice)


def test_a_layer_that_recurs_is_inverted():
    layers = [nflows_coupling(nt.AffineCouplingTransform, index) for index in range(2)]
    oracle, calls = nflows_flow(layers * 3)
    convert.flow(model := copy.deepcopy(oracle))
    with engine_runs(), inverses() as outcomes:
        assert_trains_alike(model, oracle, calls["log_prob"])
    assert outcomes == [None] * 5


# Mending


def spoilt(layer, spoil):
    """Passes what the inverse of an nflows coupling computes through `spoil`."""
    inverse = layer._coupling_transform_inverse

    def spoilt_inverse(**arguments):
        outputs, log_det = inverse(**arguments)
        return spoil(outputs), log_det

    return mock.patch.object(layer, "_coupling_transform_inverse", spoilt_inverse)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda x: x + 1e-3,
        lambda x: x * torch.nan,
        lambda x: x * torch.inf,
        lambda x: x[:2],
        mock.Mock(side_effect=KeyError),
    ],
    ids=["drift", "nan", "inf", "shape", "exception"],
)
@pytest.mark.parametrize("positions", [[2], [1, 2, 3]], ids=["one", "all"])
def test_a_bad_inverse_is_mended_in_silence(spoil, positions):
    model, oracle, call = couplings()
    convert.flow(model)
    with engine_runs(), inverses() as outcomes, contextlib.ExitStack() as stack:
        for position in positions:
            stack.enter_context(spoilt(layers_of(model)[position], spoil))
        assert_trains_alike(model, oracle, call)
    assert any(outcomes)


def test_a_bad_inverse_after_a_detached_tensor():
    model, oracle, _ = couplings()
    convert.flow(model)
    x = torch.randn(6, 4)

    def call(model):
        first, second, third = layers_of(model)[:3]
        z, _log_det = first(x, model.condition)  # which holds that step only until this function returns
        z = z.detach()
        return score(*third(second(z, model.condition)[0], model.condition))

    with engine_runs(), spoilt(layers_of(model)[1], lambda x: x + 1):
        assert_trains_alike(model, oracle, call)


def test_inputs_are_judged_by_their_own_size():
    """The data are far larger than what the couplings see, and additive ones have no log-determinant to go by."""
    rescale = [nt.RandomPermutation(4), nt.RandomPermutation(4), nt.PointwiseAffineTransform(scale=1e-4)]
    oracle, _ = nflows_flow([*rescale, *(nflows_coupling(nt.AdditiveCouplingTransform, index) for index in range(3))])
    convert.flow(model := copy.deepcopy(oracle))
    x = (1e4 * torch.randn(6, 4)).requires_grad_()
    with engine_runs(), spoilt(layers_of(model)[4], lambda x: x + 1e-3):
        assert_trains_alike(model, oracle, lambda model: model.log_prob(x, model.condition).mean())


@pytest.mark.parametrize("name", ["nflows spline coupling", "normflows spline coupling"])
def test_steep_splines(name):
    pair = benchmark.Pair(name, 12, benchmark.Size(16, 32, 256), gain=2)
    with engine_runs(), inverses() as outcomes:
        assert pair.error() < 2e-4
    assert "the log-determinant was off" in outcomes and None in outcomes


def test_an_element_that_slips_into_another_bin():
    """Its gradient jumps there, although its value hardly moves."""
    spline = nflows_coupling(nt.PiecewiseRationalQuadraticCouplingTransform, tails="linear", tail_bound=2, num_bins=4)
    for parameter in spline.transform_net.final_layer.parameters():
        nn.init.zeros_(parameter)  # so that a bin ends at 0
    ends = [nflows_coupling(nt.AdditiveCouplingTransform, 1) for _ in range(2)]  # which leave feature 1 alone
    oracle, _ = nflows_flow([ends[0], spline, ends[1]])
    convert.flow(model := copy.deepcopy(oracle))
    x = torch.randn(6, 4)
    x[0, 1] = 1e-6
    with engine_runs(), inverses() as outcomes, spoilt(layers_of(model)[1], lambda x: x - 3e-6):
        assert_trains_alike(model, oracle, lambda model: model.log_prob(x, model.condition).mean())
    assert outcomes == ["an index or a mask was off"]


def test_a_batch_with_a_nan_gives_nan_and_no_error():
    model, oracle, _ = couplings()
    convert.flow(model)
    x = torch.randn(6, 4)
    x[0, 0] = torch.nan
    actual, expected = (train_step(each, lambda m: m.log_prob(x, m.condition).mean())[1] for each in (model, oracle))
    torch.testing.assert_close(actual, expected, equal_nan=True)


# Unusual uses


def test_layers_that_are_skipped_repeated_out_of_order_or_called_by_keyword():
    model, oracle, _ = couplings()
    convert.flow(model)
    x = torch.randn(6, 4)

    def call(model):
        layers, z, total = layers_of(model), x, 0
        for method in (layers[3], layers[1], layers[1], layers[2].inverse, layers[0], layers[2]):
            z, log_det = method(inputs=z, context=model.condition)
            total = total + log_det
        return score([z, layers[1](z, model.condition)[0], layers[3](z, model.condition)[0]], total)

    expected = train_step(oracle, call)
    with engine_runs():
        assert relative_error(train_step(model, call)[1], expected[1]) < 2e-5


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_the_models_own_checkpointing_is_harmless(use_reentrant):
    model, oracle, _ = couplings()
    convert.flow(model)
    x = torch.randn(6, 4)
    with engine_runs():
        assert_trains_alike(
            model, oracle, lambda m: checkpoint(m.log_prob, x, m.condition, use_reentrant=use_reentrant).mean()
        )


def test_a_change_in_place_between_two_layers_is_an_error():
    model, _, call = couplings()
    convert.flow(model)
    layers_of(model)[2].register_forward_hook(lambda module, args, result: (result[0].mul_(2), result[1]))
    with pytest.raises(invtorch.InversionError, match=r"an output was modified.*out-of-place"):
        train_step(model, call)


def test_a_cache_left_on_is_harmless():
    oracle, calls = nflows_flow([nt.LULinear(4, using_cache=True, identity_init=False) for _ in range(8)])
    convert.flow(model := copy.deepcopy(oracle))
    with engine_runs():
        assert_trains_alike(model.eval(), oracle.eval(), calls["log_prob"])
    assert [each.cache.inverse for each in layers_of(model)] == [None] * 8


@needs_torchscript
@pytest.mark.filterwarnings("ignore:`torch.jit.script")
def test_hooks_and_scripted_subnetworks():
    def build():
        torch.manual_seed(0)
        model = Ff.SequenceINN(4)
        for wrap in (nn.Sequential, torch.jit.script, nn.Sequential, nn.Sequential):
            model.append(Fm.NICECouplingBlock, subnet_constructor=lambda a, b: wrap(nn.Linear(a, b)))  # noqa: B023
        model[2].F.register_forward_hook(lambda module, args, output: 2 * output)
        model[2].register_forward_hook(lambda module, args, output: ([output[0][0].flip(1)], output[1]))
        return model

    model, oracle, x = build(), build(), torch.randn(6, 4)
    convert.flow(model)
    with engine_runs():
        assert_trains_alike(model, oracle, lambda model: model(x)[0].sin().sum())


class Shear(nt.AffineCouplingTransform):
    """Its `forward` is not what the inherited `inverse` undoes."""

    def forward(self, inputs, context=None):
        return super().forward(inputs + inputs.flip(1) / 2, context)


def test_the_handle_says_which_layer_is_which():
    layers = [nflows_coupling(Shear), nflows_coupling(nt.AffineCouplingTransform), nt.ReversePermutation(4)]
    oracle, calls = nflows_flow([*layers, nt.MaskedAffineAutoregressiveTransform(4, 8, 3), nflows_coupling(Shear)])
    handle = convert.flow(nn.ModuleDict({"encoder": nn.Linear(2, 2), "flow": (model := copy.deepcopy(oracle))}))
    assert str(handle).splitlines() == [
        "2 invertible layers: 1 AffineCouplingTransform, 1 ReversePermutation",
        "3 checkpointed layers: 2 Shear, 1 MaskedAffineAutoregressiveTransform",
    ]
    with engine_runs():
        assert_trains_alike(model, oracle, calls["log_prob"])
    bisecting = zuko.flows.NICE(4, univariate=zuko.transforms.BernsteinTransform, shapes=[(4,)])
    assert str(convert.flow(bisecting)) == "3 checkpointed layers: 3 GeneralCouplingTransform"
    continuous = zuko.lazy.LazyComposedTransform(*(zuko.flows.FFJTransform(4) for _ in range(2)))
    assert (
        str(convert.flow(continuous)) == "2 unchanged layers, where a conversion would save no memory: 2 FFJTransform"
    )


# The converted model


def attributes(model):
    return [(type(module), list(vars(module))) for module in model.modules()]


@libraries
def test_remove_restores_the_model(name):
    model, oracle, call, handle = converted(name)
    assert list(model.state_dict()) == list(oracle.state_dict()) and attributes(model) != attributes(oracle)
    assert [inspect.signature(each.forward) for each in model.modules()] == [
        inspect.signature(each.forward) for each in oracle.modules()
    ]
    model.zero_grad()
    torch.manual_seed(1)
    with engine_runs():
        loss = call(model)
        handle.remove()
        loss.backward()
    actual = [torch.zeros_like(each) if each.grad is None else each.grad for each in model.parameters()]
    assert relative_error(actual, train_step(oracle, call)[1]) < 2e-5
    assert attributes(model) == attributes(oracle)
    with engine_runs(fallback=True):
        assert_trains_alike(model, oracle, call, limit=1e-30)


@libraries
def test_a_copy_is_restored_without_a_handle(name):
    model, oracle, call, _ = converted(name)
    convert.remove(twin := copy.deepcopy(model))
    assert attributes(twin) == attributes(oracle) != attributes(model)
    with engine_runs(fallback=True):
        assert_trains_alike(twin, oracle, call, limit=1e-30)


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    ("name", "duplicate"),
    # The lambdas in FrEIA's couplings cannot be pickled, converted or not.
    [*((name, copy.deepcopy) for name in ONE_OF_EACH), *((name, saved_and_loaded) for name in ONE_OF_EACH[1:])],
)
def test_a_copy_is_converted_and_has_its_own_weights(name, duplicate):
    model, oracle, call, handle = converted(name)
    twin = duplicate(model)
    handle.remove()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()
    twin.load_state_dict(oracle.state_dict())
    with engine_runs(), inverses() as outcomes:
        assert_trains_alike(twin, oracle, call)
    assert set(outcomes) == {None}


@pytest.mark.cpu_only
def test_a_stored_flow_keeps_opening():
    model, x = torch.load(ROOT / "tests/fixtures/convert/flow.pt", weights_only=False), torch.randn(6, 4)
    oracle = zuko.flows.RealNVP(features=4, transforms=3, hidden_features=[8])
    oracle.load_state_dict(model.state_dict())
    with engine_runs():
        assert_trains_alike(model, oracle, lambda model: model().log_prob(x).mean())


def test_other_weights_through_functional_call():
    def build():
        return Trained(zuko.flows.RealNVP(4, transforms=3, hidden_features=[8]), lambda flow: flow().log_prob(x).mean())

    model, other, x = build(), build(), torch.randn(6, 4)
    expected = torch.autograd.grad(other(None), list(other.parameters()))
    convert.flow(model)
    with engine_runs():
        loss = torch.func.functional_call(model, dict(other.named_parameters()), (None,))
        torch.testing.assert_close(torch.autograd.grad(loss, list(other.parameters())), expected)


def test_a_deleted_model_goes_at_once():
    model, _, call, handle = converted("zuko_realnvp")
    gc.disable()
    try:
        train_step(model, call)
        link = weakref.ref(model.transform.transforms[1].hyper[0].weight)
        del model
        assert link() is None and handle
    finally:
        gc.enable()


class Trained(nn.Module):
    def __init__(self, model, call):
        super().__init__()
        self.model, self.call = model, call

    def forward(self, _):
        return self.call(self.model)


@libraries
@pytest.mark.not_simulated("process group")
def test_ddp(name, process_group):
    model, oracle, call, _ = converted(name)
    ddp = nn.parallel.DistributedDataParallel(Trained(model, call), find_unused_parameters=True)
    for _ in range(2):
        with engine_runs():
            actual = train_step(ddp, lambda ddp: ddp(None))[1]
        assert relative_error(actual, train_step(oracle, call)[1]) < 2e-5


# Errors


@libraries
def test_converting_twice(name):
    model, oracle, call, _ = converted(name)
    before = attributes(model)
    for again in (model, nn.Sequential(model), copy.deepcopy(model)):
        with pytest.raises(ValueError, match=r"already converted.*`remove\(\)`"):
            convert.flow(again)
    assert attributes(model) == before
    with engine_runs():
        assert_trains_alike(model, oracle, call)


def test_an_unknown_library():
    class Flow(nn.Linear):  # the name of normflows' base class
        def inverse(self, y): ...

    for model in (nn.Sequential(Flow(2, 2), Flow(2, 2)), invtorch.nn.Glow(2, 1, 1, 4)):
        before = attributes(model)
        with pytest.raises(TypeError, match=r"no layer of FrEIA, zuko, normflows or nflows.*InvertibleWrapper"):
            convert.flow(model)
        assert attributes(model) == before
    with pytest.raises(TypeError, match=r"not a NormalizingFlow.*the flow itself"):
        convert.flow(zuko.flows.MAF(2)())


def test_no_library_is_imported():
    files = (ROOT / "invtorch" / "convert").glob("*.py")
    imported = {name.partition(".")[0] for path in files for name in imports_of(path)}
    assert imported - sys.stdlib_module_names == {"invtorch", "torch"}


@pytest.mark.parametrize(("kind", "reason"), [("NICE", "recomputes from it"), ("MAF", "has no cheap inverse")])
def test_diagnose_advises_no_option_that_a_converted_layer_lacks(kind, reason):
    flow = getattr(zuko.flows, kind)(4, transforms=4)
    convert.flow(flow)
    advice = " ".join(invtorch.diagnose(lambda x: flow().log_prob(x), torch.randn(64, 4)).advice)
    assert reason in advice and "keep_input" not in advice
