"""`UNet` and `GroupCoupling` obey the laws of `test_layers`, `test_layer_state` and `test_testing_layers`."""

import inspect

import pytest
import test_layer_state
import test_layers
import torch
from helpers import mlp
from hypothesis import settings
from layers import CASES, Case, Conditioned, conv, dense
from torch import nn

from invtorch import InvertibleSequential
from invtorch.nn import GroupCoupling, UNet
from invtorch.testing import check_module

NETWORKS = {
    "group": Case(lambda: GroupCoupling(dense(2, 2), Conditioned(2, 2), dense(2, 2)), [(6,)], {"cond": (2,)}),
    "group_streams": Case(lambda: GroupCoupling(dense(2, 2), dense(2, 2), dim=-1), [(3, 2), (3, 2)]),
    "unet": Case(lambda: UNet(2, 2, 1), [(2, 3, 2)]),
    "unet_1d": Case(lambda: UNet(3, 3, 1, lambda i, o: conv(i, o, 1), dims=1), [(3, 7)]),
}
LAWS = [
    test_layers.test_round_trip,
    test_layers.test_log_determinant_is_the_jacobians,
    test_layers.test_gradients_are_plain_autograds,
    test_layers.test_input_is_freed_and_rebuilt,
    test_layers.test_state_dict_loads_into_a_fresh_layer,
    test_layers.test_empty_batch,
    test_layers.test_autocast,
    test_layers.test_unused_keyword,
    test_layers.test_check_inverse_passes_in_float32,
]


@pytest.mark.parametrize("law", LAWS, ids=lambda law: law.__name__)
@pytest.mark.parametrize("name", NETWORKS)
@test_layers.both_directions
def test_law(law, name, reverse, device, monkeypatch):
    monkeypatch.setitem(CASES, name, NETWORKS[name])
    arguments = {"name": name, "reverse": reverse, "device": device}
    law(**{key: arguments[key] for key in inspect.signature(law).parameters})


def test_traces_into_one_graph(monkeypatch):
    def build():
        unet = UNet(2, 2, 1, lambda i, o: nn.Conv1d(i, o, 1), dims=1)
        return InvertibleSequential(unet, GroupCoupling(nn.Tanh(), nn.Tanh()))

    monkeypatch.setitem(CASES, "both", Case(build, [(2, 3)]))
    test_layers.test_traces_into_one_graph("both", reverse=False)


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda n, **kw: GroupCoupling(nn.Linear(2, 2), nn.Linear(2, 2), dim=n(1), **kw), (8, 4)),
        (lambda n, **kw: UNet(n(2), n(2), n(1), dims=n(1), **kw), (8, 2, 5)),
    ],
    ids=["group", "unet"],
)
def test_state(build, shape):
    for dtype in torch.float64, torch.bfloat16:
        for as_default in False, True:
            test_layer_state.test_dtype(build, shape, dtype, as_default)
    test_layer_state.test_numpy_sizes(build, shape)
    for chosen in slice(None), slice(None, None, -1), slice(1):
        for by_keyword in False, True:
            test_layer_state.test_the_meta_device_recipe(build, shape, chosen, by_keyword)


def test_check_module():
    check_module(GroupCoupling(mlp(2), mlp(2), mlp(2)), (None, 6), settings=settings(max_examples=5))
    check_module(
        UNet(2, 2, 1, lambda i, o: nn.Conv1d(i, o, 1), dims=1), (None, 2, 3), settings=settings(max_examples=5)
    )
