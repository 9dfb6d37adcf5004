"""Training flows: both directions, conditions, memory and subnetwork evaluations."""

import functools

import pytest
import torch
from helpers import Counted, engine_runs, gradients, is_freed, on_accelerator, peak, relative_error
from layers import CASES, Case, conv, dense
from torch import nn

import invtorch
from invtorch.nn import ActNorm, AdditiveCoupling, AffineCoupling, Conv1x1, Glow, HINTCoupling

both_directions = pytest.mark.parametrize("reverse", [False, True], ids=["forward", "reversed"])
with_and_without_logdet = pytest.mark.parametrize("logdet", [False, True], ids=["plain", "logdet"])


def train_step(flow, x, logdet):
    z, log_det = flow(x, logdet=True) if logdet else (flow(x), torch.zeros(()))
    (z.square().mean() - log_det.mean()).backward()


def check_gradients(loss, leaves):
    """Against plain autograd, and against a central difference in a random direction."""
    with engine_runs():
        grads = torch.autograd.grad(loss(), leaves)
    with invtorch.disabled():
        assert relative_error(grads, torch.autograd.grad(loss(), leaves)) < 1e-10
    # Uphill in every element, and far enough that the change stands clear of the loss's own rounding.
    size = max(1e-8, 1e-8 / sum(grad.abs().sum().item() for grad in grads))
    steps, ends = [size * torch.randn_like(grad).copysign(grad) for grad in grads], []
    with torch.no_grad():
        for factor in (1, -2):
            for leaf, step in zip(leaves, steps, strict=True):
                leaf += factor * step
            ends.append(loss().item())
    expected = sum((grad * step).sum().item() for grad, step in zip(grads, steps, strict=True))
    assert (ends[0] - ends[1]) / 2 == pytest.approx(expected, rel=1e-5, abs=0)


@pytest.mark.parametrize(
    "case",
    [Case(lambda: HINTCoupling(16, conv), [(16, 32, 32)]), Case(lambda: Glow(2, 2, 2, 4), [(2, 32, 32)])],
    ids=["hint", "glow"],
)
def test_gradient_through_the_reversed_network(case, device):
    net = case.trained()
    x, y0 = (case.draw()[0][0] for _ in range(2))
    check_gradients(lambda: 0.5 * (net.reversed()(x) - y0).square().sum(), [x.requires_grad_(), *net.parameters()])


@pytest.mark.parametrize("name", ["glow", "glow_labelled", "hint_conditional", "affine", "chain_conditional"])
def test_forward_and_reversed_calls_share_a_graph(name, device):
    net, ((x,), context) = CASES[name].trained(), CASES[name].draw()

    def loss():
        z, there = net(x, logdet=True, **context)
        y, back = net.reversed()(z, logdet=True, **context)  # gives x again, but has to keep its graph apart
        other, more = net.reversed()(0.9 * z, logdet=True, **context)
        return z.square().sum() + (y * other).sum() + (there + 2 * back + 3 * more).sum()

    check_gradients(loss, [each.requires_grad_() for each in (x, *context.values(), *net.parameters())])


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.context])
@both_directions
def test_condition_is_kept_and_trains_its_encoder(name, reverse, device):
    flow, ((x,), context) = CASES[name].trained(), CASES[name].draw()
    flow, encoder = flow.reversed() if reverse else flow, nn.PReLU().double()

    def loss():
        cond = encoder(context["cond"] - 1)
        z, logdet = flow(x.clone(), cond=cond, logdet=True)
        assert not is_freed(cond)
        return z.square().sum() - logdet.sum()

    assert torch.autograd.grad(loss(), encoder.weight)[0] != 0
    check_gradients(loss, [encoder.weight])


def test_the_log_determinant_is_as_precise_as_the_streams():
    f, x = nn.Linear(4, 8), torch.randn(3, 8).double()
    _, logdet = AffineCoupling(lambda half: f(half.float()))(x.clone(), logdet=True)
    expected = (2 * torch.tanh(f(x[:, 4:].float())[:, :4].double() / 2)).sum(1)
    torch.testing.assert_close(logdet, expected, rtol=1e-12, atol=0)


def test_conditional_glow_asks_for_its_condition():
    with pytest.raises(TypeError, match="pass `cond=`, with 3 channels"):
        Glow(1, 1, 1, 2, cond_channels=3)(torch.randn(2, 1, 4, 4))


def test_a_log_determinant_that_is_not_one_for_each_sample_is_refused():
    class Summed(invtorch.InvertibleModule):
        function, inverse = staticmethod(torch.exp), staticmethod(torch.log)

        def log_det(self, x):
            return x.sum()

    with pytest.raises(ValueError, match=r"one log-determinant per sample: a tensor of shape \(5,\), not \(\)"):
        Summed()(torch.randn(5, 3), logdet=True)


@pytest.mark.parametrize("dim", [0, -1])
def test_a_coupling_that_splits_the_batch_warns_of_its_log_determinant(dim):
    layer, x = AffineCoupling(nn.Linear(3, 6), dim=dim), torch.randn(6)
    warns = functools.partial(pytest.warns, UserWarning, match=r"AffineCoupling: .* splits that .* `x\[None\]`")
    with warns():
        _, logdet = layer(x.clone(), logdet=True)
    with invtorch.disabled():
        jacobian = torch.autograd.functional.jacobian(layer, x)  # which does not warn
    torch.testing.assert_close(logdet.sum(), jacobian.slogdet()[1])
    chain = invtorch.InvertibleSequential(AdditiveCoupling(nn.Linear(3, 3), dim=dim), layer)
    with warns(), pytest.raises(RuntimeError, match="must match"):
        chain(x, logdet=True)


@pytest.mark.cpu_only
def test_that_warning_does_not_break_a_compiled_graph():
    layer, x = AffineCoupling(nn.Linear(3, 6), dim=-1, checkpoint=False), torch.randn(2, 6)
    total = torch.compile(lambda row: layer(row, logdet=True)[1].sum(), fullgraph=True, backend="eager")
    torch.testing.assert_close(total(x[0]), layer(x, logdet=True)[1][0])


def test_two_streams_of_numbers_have_a_log_determinant_for_each_pair():
    a, b = torch.randn(5), torch.randn(5)
    _, logdet = AffineCoupling(lambda b: torch.cat([b, b]), dim=0)(a.clone(), b.clone(), logdet=True)
    torch.testing.assert_close(logdet, 2 * torch.tanh(b / 2))


@pytest.mark.parametrize("cond_channels", [0, 2])
def test_a_slice_of_glows_subnetwork_gives_its_hidden_features(cond_channels):
    f, x = Glow(1, 1, 1, 4, cond_channels=cond_channels).step0.coupling.f, torch.randn(2, 2 + cond_channels, 3, 3)
    assert list(f[2:].state_dict()) == ["2.weight", "2.bias", "4.weight", "4.bias"] and f[:2][0] is f[0]
    torch.testing.assert_close(f[:2](x), f[0](x).relu())


def test_layer_without_a_log_determinant_says_what_to_override():
    class Negate(invtorch.InvertibleModule):
        function = inverse = staticmethod(torch.neg)

    for flow in (Negate(), Negate().reversed(), invtorch.InvertibleSequential(Conv1x1(2), Negate())):
        with pytest.raises(NotImplementedError, match=r"Negate.*override `log_det"):
            flow(torch.randn(3, 2), logdet=True)


@both_directions
def test_glow_keeps_the_callers_input(reverse, device):
    flow, x = Glow(1, 1, 2, 4), torch.randn(8, 1, 2, 2, requires_grad=True)  # squeezing this gives a view
    original = x.detach().clone()
    z = (flow.reversed() if reverse else flow)(x)
    assert not is_freed(x)
    z.square().sum().backward()
    assert torch.equal(x, original)


def glow_peak(steps, reverse, logdet, device):
    batch = 512 if on_accelerator() else 8  # it also holds a few kilobytes for each step's checks
    flow, x = Glow(2, 2, steps, 16), torch.randn(batch, 2, 16, 16)
    flow = flow.reversed() if reverse else flow
    return peak(lambda: train_step(flow, x, logdet), device)


@both_directions
@with_and_without_logdet
def test_glow_memory_does_not_grow_with_steps(reverse, logdet, device):
    assert glow_peak(20, reverse, logdet, device) <= 1.1 * glow_peak(2, reverse, logdet, device)


def test_glow_memory_does_grow_under_plain_autograd(device):
    with invtorch.disabled():
        assert glow_peak(20, False, True, device) > 5 * glow_peak(2, False, True, device)


@both_directions
@with_and_without_logdet
def test_each_subnetwork_runs_twice_per_step(reverse, logdet, device):
    def counted(inputs, outputs):
        return Counted(conv(inputs, outputs))

    glow = Glow(4, 2, 1, 2)
    for coupling in [each for each in glow.modules() if isinstance(each, AffineCoupling)]:
        coupling.f = Counted(coupling.f)
    couplings = AffineCoupling(counted(2, 4), counted(2, 4)), AffineCoupling(counted(2, 4)), HINTCoupling(4, counted)
    flow = invtorch.InvertibleSequential(*couplings, ActNorm(4), glow, Conv1x1(4))
    for step in (1, 2):
        train_step(flow.reversed() if reverse else flow, torch.randn(8, 4, 8, 8), logdet)
        assert [each.calls for each in flow.modules() if isinstance(each, Counted)] == [2 * step] * 8


@both_directions
def test_hint_replays_dropout(reverse, device):
    layer = HINTCoupling(8, lambda i, o: nn.Sequential(dense(i, o), nn.Dropout())).double()
    flow, x = invtorch.InvertibleSequential(layer, layer), torch.randn(16, 8).double()

    def step():
        torch.manual_seed(1)
        flow.zero_grad()
        train_step(flow.reversed() if reverse else flow, x, logdet=True)
        return gradients(flow)

    with invtorch.disabled():
        expected = step()
    assert relative_error(step(), expected) < 1e-10


def test_glow_takes_a_tolerance():
    flow, x = Glow(2, levels=2, steps=2, hidden=4, tolerance=1e-5), torch.randn(4, 2, 4, 4)
    assert flow.tolerance == 1e-5 and invtorch.diagnose(flow, x, logdet=True).gradient_error < 1e-5
