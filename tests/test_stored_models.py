"""A whole model saved by an earlier release opens, and trains as it did."""

import copy

import pytest
import torch
from helpers import engine_runs
from stored_models import FOLDER, public_names, train
from torch import nn

from invtorch import InvertibleSequential
from invtorch.nn import AdditiveCoupling


@pytest.mark.parametrize(("release", "count"), [("version-1", 59), ("1af9462", 9)])
def test_every_stored_model_gives_its_outputs_and_gradients(release, count, device):
    stored = torch.load(FOLDER / f"{release}.pt", map_location=device, weights_only=False)
    assert len(stored) >= count
    for name, (model, inputs, context, expected) in stored.items():
        assert repr(model)
        torch.testing.assert_close(train(model, inputs, context), expected, msg=lambda text, name=name: name + text)


def test_a_stored_model_may_hold_any_public_function_or_class():
    stored = [torch.load(path, weights_only=False).held for path in FOLDER.glob("*-names.pt")]
    assert len(stored) >= 2 and set().union(*stored) == public_names().keys()
    for held in stored:
        assert held.items() <= public_names().items()


def stored_with(table, tolerance):
    """A chain of version 1, which had no such option, with something of the user's own under the name `tolerance`."""
    old = InvertibleSequential(*(AdditiveCoupling(nn.Linear(2, 2), nn.Linear(2, 2)) for _ in range(3))).double()
    del old._tolerance
    getattr(old, table)["tolerance"] = tolerance
    return copy.deepcopy(old)


def test_a_chain_keeps_a_tolerance_that_was_stored_as_a_plain_attribute():
    chain = stored_with("__dict__", 0.01)
    assert chain.tolerance == chain[:2].tolerance == 0.01
    chain.tolerance = None
    assert chain.tolerance is None


@pytest.mark.parametrize(
    ("table", "make"),
    [
        ("__dict__", lambda: "strict"),
        ("__dict__", lambda: True),
        ("__dict__", lambda: -1),
        ("__dict__", lambda: (1e-3, 1e-5)),
        ("__dict__", lambda: torch.ones(2)),
        ("_buffers", lambda: torch.ones(2)),
        ("_parameters", lambda: nn.Parameter(torch.ones(2))),
        ("_modules", nn.Identity),
    ],
)
def test_anything_else_that_was_stored_under_that_name_stays_and_is_no_option(table, make):
    chain = stored_with(table, make())
    assert chain.tolerance is getattr(chain, table)["tolerance"]
    assert chain[:2].tolerance is None

    def written_out(x):
        a, b = x.chunk(2, 1)
        for layer in chain[:3]:
            a = a + layer.f(b)
            b = b + layer.g(a)
        return torch.cat([a, b], 1)

    x = torch.randn(5, 4, dtype=torch.float64, requires_grad=True)
    expected = torch.autograd.grad(written_out(x).sin().sum(), x)
    with engine_runs():
        torch.testing.assert_close(torch.autograd.grad(chain(x).sin().sum(), x), expected)
