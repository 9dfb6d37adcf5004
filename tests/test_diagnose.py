import copy
from types import SimpleNamespace

import pytest
import torch
from helpers import gradients, is_freed, mlp, on_accelerator, peak, random_state
from torch import nn

import invtorch
from invtorch import InvertibleModule, InvertibleSequential, diagnose
from invtorch._meter import peak_bytes
from invtorch.nn import ActNorm, AdditiveCoupling


def couplings(depth, *middle):
    return [AdditiveCoupling(mlp(8, *copy.deepcopy(middle)), mlp(8)) for _ in range(depth)]


def test_the_meter_counts_what_is_alive_at_once(device):
    def step():
        kept = torch.empty(1024)
        for _ in range(3):
            torch.empty(2048)
        return kept

    assert peak_bytes(step, device) == 3072 * 4


def test_the_figures_are_those_of_real_steps(device):
    net, x = InvertibleSequential(*couplings(12, nn.Dropout())), torch.randn(512, 16)
    result = diagnose(net, x, loss=torch.sum)
    assert list(result.peak_bytes) == list(result.seconds) == ["plain", "checkpoint", "invertible"]
    assert result.peak_bytes["plain"] > result.peak_bytes["checkpoint"] > result.peak_bytes["invertible"]
    real = peak(lambda: net(x).sum().backward(), device)  # On an accelerator it has samples, which `diagnose` skips.
    assert result.peak_bytes["invertible"] == pytest.approx(real, rel=0.05 * on_accelerator(), abs=0)
    assert 0 < result.gradient_error < 1e-5 and min(result.seconds.values()) > 0
    assert all(word in str(result) for word in ("invertible", "peak MiB", "11 AdditiveCoupling"))


def test_it_leaves_everything_as_it_was():
    net = nn.Sequential(ActNorm(16), *couplings(2, nn.BatchNorm1d(16), nn.Dropout()))
    head, x = nn.Linear(16, 1), torch.randn(32, 16, requires_grad=True)
    net[1].f[0].weight.grad = torch.ones(16, 8)

    def state():
        return net.state_dict(), gradients(net), gradients(head), x, x.grad, random_state()

    before, parameters = copy.deepcopy(state()), list(net.parameters())
    diagnose(net, x, loss=lambda y: head(y).sum())
    assert not is_freed(x) and all(a is b for a, b in zip(net.parameters(), parameters, strict=True))
    torch.testing.assert_close(state(), before, rtol=0, atol=0)


class Listed(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)
        self.listed = [self.weight]

    def forward(self, x, batch):
        return super().forward(x) + x @ self.listed[0] + batch.label


@pytest.mark.parametrize("has_grad", [False, True])
def test_it_leaves_listed_parameters_and_the_graph_of_the_context_alone(has_grad):
    grad = torch.ones(8, 8) if has_grad else None
    layer, encoder = AdditiveCoupling(Listed()), nn.Linear(3, 8)
    batch = SimpleNamespace(label=encoder(torch.randn(4, 3)).tanh())
    layer.f.weight.grad = copy.deepcopy(grad)
    assert diagnose(layer, torch.randn(4, 16), batch=batch).gradient_error < 1e-5
    torch.testing.assert_close(layer.f.weight.grad, grad, rtol=0, atol=0)
    assert encoder.weight.grad is None
    batch.label.sum().backward()
    assert encoder.weight.grad.any()


class Wrong(InvertibleModule):
    def function(self, x, factor):
        return (x * factor).sinh()

    def inverse(self, y, factor):
        return y.asinh()


def test_each_layer_has_its_error_and_the_reason_it_kept_its_input():
    layers = couplings(5)
    layers[1].keep_input, layers[2].checkpoint, layers[3].invertible = True, False, False
    result = diagnose(InvertibleSequential(*layers, Wrong()), torch.randn(32, 16), factor=0.5)
    reports = {name.split()[0]: report for name, report in result.layers.items()}
    assert [reports[name].kept for name in "12345"] == [
        "`keep_input=True`",
        "`checkpoint=False`",
        "`invertible=False`",
        None,
        None,
    ]
    assert reports["5"].error == pytest.approx(0.5, abs=1e-3) and result.gradient_error > 0.1


def test_an_input_that_something_else_holds_is_explained():
    net = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), invtorch.InvertibleLinear(4, 4))
    assert "holds its storage" in diagnose(net, torch.randn(3, 4)).layers["2 InvertibleLinear"].kept


def test_bad_input():
    with pytest.raises(TypeError, match="takes an nn"):
        diagnose(torch.ones(1), torch.ones(1))
    with pytest.raises(ValueError, match="needs a gradient"):
        diagnose(nn.Identity(), torch.ones(1))
