"""What people do while they develop a model: edit it in a running process, log from it, and quit a debugger."""

import bdb

import pytest
import torch
from blocks import all_forms, assert_same, batch, loss, stack
from callables import decorated
from helpers import engine_runs
from torch import nn

from invtorch import InversionError, replaying, scan
from invtorch.nn import AdditiveCoupling


def reload(old, new):
    """What IPython's `autoreload` does to a function."""
    old.__code__, old.__defaults__ = new.__code__, new.__defaults__


class Masked(nn.Linear):
    def forward(self, x, mask=1):
        return nn.Linear.forward(self, x) * mask


@pytest.mark.parametrize("decorate", [lambda method: method, decorated])
def test_a_subnetwork_gets_a_keyword_that_an_edit_has_added(decorate):
    def forward(self, x):
        return nn.Linear.forward(self, x)

    f, g = Masked(2, 2), type("Edited", (nn.Linear,), {"forward": decorate(forward)})(2, 2)
    layer, x = AdditiveCoupling(f, g), torch.randn(5, 4, requires_grad=True)
    layer(x * 1, mask=0.5)
    reload(forward, Masked.forward)
    with engine_runs():
        actual = torch.autograd.grad(loss(layer(x * 1, mask=0.5)), x)
    first = x[:, :2] + f(x[:, 2:], 0.5)
    torch.testing.assert_close(actual, torch.autograd.grad(loss(torch.cat([first, x[:, 2:] + g(first, 0.5)], 1)), x))


class Logging(nn.Linear):
    def __init__(self, detaches):
        super().__init__(4, 4)
        self.detaches = detaches

    def forward(self, x):
        h = super().forward(x)
        if not replaying():
            (h.detach() if self.detaches else h).std().item()
        return h.tanh()


@all_forms
def test_a_log_that_a_replay_skips_has_to_be_detached(form):
    with pytest.raises(InversionError, match=r"another path.*under `replaying\(\)`.*detached"):
        loss(stack(form, subnet=lambda: Logging(detaches=False))(batch())).backward()
    assert_same(form, lambda net: loss(net(batch())).backward(), subnet=lambda: Logging(detaches=True))


@pytest.mark.parametrize("tolerance", [None, 1e-4])
def test_quitting_a_debugger_in_an_inverse_ends_backward(tolerance):
    def inverse(h, x):
        raise bdb.BdbQuit

    start = torch.full((3,), 0.1, requires_grad=True)
    last, _ = scan(lambda h, x: (h.sinh(), None), inverse, start, steps=12, tolerance=tolerance)
    with pytest.raises(bdb.BdbQuit) as caught:
        last.sum().backward()
    assert not isinstance(caught.value, InversionError)
