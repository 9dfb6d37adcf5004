"""The replicas that `nn.DataParallel` makes. Each gets other weights here, so that it shows whose a call has used."""

import copy
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
from helpers import ROOT, engine_runs, relative_error, replicas
from layers import CASES
from library_flows import FLOWS, train_step, twins, zuko
from test_convert_residual import data, momentum, stack
from torch import nn

import invtorch
from invtorch import convert

SCALES = 0.9, 1.1
pytestmark = pytest.mark.filterwarnings("ignore:torch.(lu|triangular_solve) is deprecated")  # the libraries call them


def scaled(model, scale):
    twin = copy.deepcopy(model)
    with torch.no_grad():
        for weight in twin.parameters():
            weight *= scale
    return twin


def gradients(loss, model):
    return torch.autograd.grad(
        loss, [each for each in model.parameters() if each.requires_grad], materialize_grads=True
    )


def by_copies(model, call):
    """The gradients that the replicas are to give, from ordinary copies under plain autograd."""
    copies = [scaled(model, scale) for scale in SCALES]
    with invtorch.disabled():
        first, second = (gradients(call(each), each) for each in copies)
    return [SCALES[0] * a + SCALES[1] * b for a, b in zip(first, second, strict=True)]


def by_replicas(model, call, apply=map):
    """As in `DataParallel`, nothing holds on to the replicas after forward."""
    torch.manual_seed(1)
    numpy.random.seed(1)
    return gradients(sum(apply(call, replicas(model, SCALES))), model)


@pytest.mark.parametrize("reverse", [False, True], ids=["forward", "reversed"])
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if list(case.build().parameters())])
def test_the_built_in_layers(name, reverse):
    def call(layer):
        outputs = layer(*(x.clone().requires_grad_() * 1 for x in inputs), **context)
        return sum(y.sin().sum() for y in layer.pack(outputs))

    layer, (inputs, context) = CASES[name].trained(), CASES[name].draw()
    if reverse:
        with torch.no_grad():
            layer, inputs = layer.reversed(), layer.pack(layer(*inputs, **context))
    with engine_runs():
        actual = by_replicas(layer, call)
    assert relative_error(actual, by_copies(layer, call)) < 1e-10


@pytest.mark.parametrize("name", FLOWS)
def test_converted_flows(name):
    model, oracle, calls = twins(name)
    call = next(iter(calls.values()))
    for each in (model, oracle):
        train_step(each, call)  # which sets each ActNorm
    expected = by_replicas(oracle, call)
    convert.flow(model)
    with engine_runs():
        assert relative_error(by_replicas(model, call), expected) < 1e-4  # The quadratic splines are steep.


@pytest.mark.cpu_only
def test_converted_blocks_on_a_thread_each():
    model, x = stack(8), data()
    expected = by_copies(model, lambda blocks: momentum(blocks, x).sin().sum())
    convert.residual(model)
    with engine_runs(), ThreadPoolExecutor(2) as threads:
        assert relative_error(by_replicas(model, lambda blocks: blocks(x).sin().sum(), threads.map), expected) < 1e-9


def test_a_replica_of_a_replica_has_its_attributes():
    model = nn.Sequential(nn.LeakyReLU(0.5))
    convert.residual(model)
    (replica,) = replicas(model, [1])
    replica[0].negative_slope = 0.25
    with torch.no_grad():
        assert replicas(replica, [1])[0](-torch.ones(1)) == -0.25


def test_converted_blocks_with_gradients_off():
    model, x = stack(), data()
    with torch.no_grad():
        expected = scaled(model, 2)(x)
        convert.residual(model)
        assert torch.equal(replicas(model, [2])[0](x), expected)


@pytest.mark.cpu_only
def test_a_flow_that_an_earlier_release_stored():
    def call(flow):
        return flow().log_prob(x).mean()

    model, x = torch.load(ROOT / "tests/fixtures/convert/flow.pt", weights_only=False), torch.randn(6, 4)
    oracle = zuko.flows.RealNVP(features=4, transforms=3, hidden_features=[8])
    oracle.load_state_dict(model.state_dict())
    with engine_runs():
        assert relative_error(by_replicas(model, call), by_copies(oracle, call)) < 2e-5


def test_converted_replicas_are_freed_without_the_collector(no_collector):
    model = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6))
    convert.residual(model)
    (replica,) = replicas(model, [1])
    link, output = weakref.ref(replica[0]), replica(torch.randn(3, 6))
    del replica, output
    assert link() is None
