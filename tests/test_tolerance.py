"""Chains that mend their drift, against plain autograd."""

import copy
import gc

import pytest
import torch
from helpers import engine_runs, gradients, large, mlp, of_type, peak, relative_error
from torch import nn

from invtorch import InversionError, InversionWarning, InvertibleModule, InvertibleSequential, disabled, reuse
from invtorch._engine.steps.step import Step
from invtorch.nn import AdditiveCoupling, AffineCoupling


class Contracting(InvertibleModule):
    def __init__(self, *middle):
        super().__init__()
        self.net = mlp(8, *middle)

    def function(self, a, b):
        return b, 0.5 * a + reuse(self.net, b)

    def inverse(self, b, y):
        return (y - reuse(self.net, b)) / 0.5, b


def written_out(layers, a, b):
    for layer in layers:
        a, b = b, 0.5 * a + layer.net(b)
    return a, b


def train(model, *inputs):
    torch.manual_seed(1)
    sum(each.square().sum() for each in model(*inputs)).backward()


def error_of(chain):
    """Of the worst layer, since the gradients of the first are by far the smallest."""
    twin, inputs = copy.deepcopy(list(chain)), torch.randn(2, 64, 8)
    with engine_runs():
        train(chain, *(each.clone() for each in inputs))
    train(lambda a, b: written_out(twin, a, b), *inputs)
    return max(relative_error(gradients(one), gradients(two)) for one, two in zip(chain, twin, strict=True))


@pytest.mark.parametrize("middle", [(), (nn.Dropout(0.25),)])
def test_a_hundred_contracting_layers(middle, device):
    chain = InvertibleSequential(*(Contracting(*middle) for _ in range(100)), tolerance=1e-4)
    assert error_of(chain) < 1e-3
    a, b = torch.randn(256, 8, device=device), torch.randn(256, 8, device=device)
    assert (
        peak(lambda: train(chain, a, b), device)
        < peak(lambda: train(lambda *x: written_out(chain, *x), a, b), device) / 6
    )


def test_the_report_of_drift_names_a_tolerance_and_that_cures_it():
    chain = InvertibleSequential(*(Contracting() for _ in range(60)))
    with pytest.raises(InversionError, match=r"give a `tolerance` .* outermost `Glow` or `InvertibleSequential`"):
        error_of(chain)
    chain.zero_grad()
    chain.tolerance = 1e-4
    assert error_of(chain) < 1e-3


def error_with_a_sample_that_blows_up(tolerance, inner=None):
    """Its rounding swallows its own input, and is small beside its output. The samples of activations miss it."""
    nets, x = [nn.Linear(4, 4) for _ in range(4)], torch.randn(64, 8)
    boost = torch.zeros(64, 1).index_fill_(0, torch.tensor(1), 1e9)
    layers = [AdditiveCoupling(*nets[:2]), AdditiveCoupling(*nets[2:]), AdditiveCoupling(lambda b: boost * b.cos())]
    chain = InvertibleSequential(InvertibleSequential(*layers, tolerance=inner), tolerance=tolerance)
    a, b = x.chunk(2, 1)
    for f, g in nets[:2], nets[2:]:
        b = b + g(a := a + f(b))
    weights = list(chain.parameters())
    expected = torch.autograd.grad((a + boost * b.cos() + b).sum(), weights)
    with engine_runs():
        return relative_error(torch.autograd.grad(chain(x).sum(), weights), expected)


def test_an_input_that_later_streams_dwarf_is_reported(checks):
    with pytest.warns(InversionWarning, match="input 0, rebuilt by the inverse.*streams grow"):
        assert error_with_a_sample_that_blows_up(None) > 1e-2


@pytest.mark.parametrize(("tolerance", "inner"), [(1e-4, None), (0.5, 1e-4)])
def test_and_under_the_innermost_tolerance_it_is_mended(tolerance, inner, checks):
    assert error_with_a_sample_that_blows_up(tolerance, inner) < 1e-5


def with_hooks(layers):
    for layer in layers:
        layer.register_forward_hook(lambda *args: None)
    return InvertibleSequential(*layers, tolerance=1e-4)


def with_kept_inputs(layers):
    layers[7].keep_input, layers[20].invertible, layers[21].invertible = True, False, False
    return InvertibleSequential(*layers, tolerance=1e-4)


@pytest.mark.parametrize(
    "make",
    [with_hooks, with_kept_inputs, lambda layers: InvertibleSequential(*layers, keep_input=False, tolerance=1e-4)],
)
def test_chains_of_several_runs(make):
    chain = make([Contracting() for _ in range(60)])
    assert error_of(chain) < 1e-3
    a, b = torch.randn(256, 8), torch.randn(256, 8)
    assert peak(lambda: train(chain, a, b)) < peak(lambda: train(lambda *x: written_out(chain, *x), a, b)) / 3


def test_with_a_budget():
    layers, (a, b) = nn.ModuleList(Contracting() for _ in range(60)), torch.randn(2, 64, 8)
    twin = copy.deepcopy(layers)
    with engine_runs(fallback=True) as log:
        train(InvertibleSequential(*layers, budget=30_000, tolerance=1e-4), a.clone(), b.clone())
    train(lambda *x: written_out(twin, *x), a, b)
    assert log.refilled > 100
    assert max(relative_error(gradients(one), gradients(two)) for one, two in zip(layers, twin, strict=True)) < 1e-3


def test_built_in_layers_among_ordinary_modules(device):
    def steep():
        net = nn.Linear(4, 8)
        nn.init.constant_(net.bias, -1.5)
        return net

    with torch.device("cpu"):  # for the same weights on every device, since some make the chain far more sensitive
        rows = [[AffineCoupling(steep(), steep()), AdditiveCoupling(mlp(4), mlp(4))] for _ in range(12)]
        x = torch.randn(32, 8).to(device)
    layers = [layer for row in rows for layer in row]
    chain = InvertibleSequential(*layers[:16], nn.Tanh(), *layers[16:], tolerance=1e-5).to(device)
    twin = copy.deepcopy(chain)
    with engine_runs():
        train(chain, x)
    with disabled():
        train(twin, x)
    assert max(relative_error([a], [b]) for a, b in zip(gradients(chain), gradients(twin), strict=True)) < 1e-3


class Wrong(Contracting):
    def inverse(self, b, y):
        return y, b


def test_a_wrong_inverse_costs_about_the_square_root_of_the_depth():
    chain = InvertibleSequential(*(Wrong() for _ in range(100)), tolerance=1e-4)
    with pytest.warns(InversionWarning, match=r"Wrong \(layer 99\): the inverse is of no use") as caught:
        assert error_of(chain) < 1e-6
        a, b = torch.randn(256, 8), torch.randn(256, 8)
        assert peak(lambda: train(chain, a, b)) < peak(lambda: train(lambda *x: written_out(chain, *x), a, b)) / 4
    assert len(caught) == 1


def test_a_warning_that_the_gradients_are_right_does_not_silence_one_that_they_are_off():
    class Biased(Contracting):
        def inverse(self, b, y):
            a, b = super().inverse(b, y)
            return a + 0.02, b

    chain = InvertibleSequential(Contracting(), Biased(), Biased(), tolerance=1e-4)
    with pytest.warns(InversionWarning, match="of no use"):
        assert error_of(chain) < 1e-4
    chain.tolerance = None
    with pytest.warns(InversionWarning, match="gradients are off"):
        assert error_of(chain) > 1e-4


def test_a_slice_has_the_tolerance():
    assert InvertibleSequential(Contracting(), Contracting(), tolerance=1e-3)[1:].tolerance == 1e-3


@pytest.mark.parametrize(("value", "error"), [(-1, ValueError), ("1e-4", TypeError), (True, TypeError)])
def test_a_bad_tolerance(value, error):
    with pytest.raises(error, match="`tolerance` is a relative error"):
        InvertibleSequential(tolerance=value)


def test_layers_are_run_again_in_the_settings_of_their_own_run(device):
    """The inverse is of no use, so backward recomputes each input from the first, across a change of autocast."""

    class Narrow(Contracting):
        def forward(self, a, b):
            with torch.autocast(device.type, torch.bfloat16):
                return super().forward(a, b)

    class Wrong(Contracting):
        def inverse(self, b, y):
            return y, b

    chain = InvertibleSequential(Contracting(), Narrow(), Contracting(), Wrong(), tolerance=1e-4)
    twin, inputs = copy.deepcopy(list(chain)), torch.randn(2, 64, 8)

    def plain(a, b):
        for layer in twin:
            with torch.autocast(device.type, torch.bfloat16, enabled=type(layer) is Narrow):
                a, b = written_out([layer], a, b)
        return a, b

    with engine_runs(), pytest.warns(InversionWarning, match="Wrong.*of no use"):
        train(chain, *(each.clone() for each in inputs))
    train(plain, *inputs)
    assert relative_error(gradients(chain[3]), gradients(twin[3])) < 1e-6
    assert not torch.is_autocast_enabled(device.type)


def test_in_16_bits_the_report_names_a_tolerance_that_can_be_met():
    chain = InvertibleSequential(*(AdditiveCoupling(mlp(8), mlp(8)) for _ in range(8)), tolerance=1e-5).bfloat16()
    x = torch.randn(64, 16).bfloat16()
    with pytest.warns(InversionWarning, match="of no use.*`tolerance` of about 1e-2"):
        chain(x).sum().backward()
    chain, weights, (a, b) = InvertibleSequential(*chain, tolerance=1e-2), list(chain.parameters()), x.chunk(2, 1)
    for layer in chain:
        b = b + layer.g(a := a + layer.f(b))
    with engine_runs():
        actual = torch.autograd.grad(chain(x).sum(), weights)
    assert relative_error(actual, torch.autograd.grad((a + b).sum(), weights)) < 2e-2


def test_an_input_that_later_streams_dwarf_is_reported_in_16_bits_too(checks):
    """Small embeddings, which the first update rounds away."""
    first = AdditiveCoupling(lambda b: torch.full_like(b, 16), lambda a: torch.full_like(a, 16))
    x = (0.1 * torch.randn(64, 8)).bfloat16().requires_grad_()
    layers = AdditiveCoupling(torch.zeros_like), first
    with pytest.warns(InversionWarning, match="against its own size.*In 16 bits"):
        InvertibleSequential(*layers, keep_input=False)(x.clone()).sum().backward()


class Accumulating(InvertibleModule):
    """Adds to a total, as to a log-density. The inverse gives that back `error` too large."""

    def __init__(self, error):
        super().__init__()
        self.error, self.weight = error, nn.Parameter(torch.tensor(2.0))

    def function(self, x, total):
        return x * self.weight, total + 1e6

    def inverse(self, y, total):
        return y / self.weight, total - 1e6 + self.error


def accumulate(chain, start):
    x = torch.randn(8)
    with engine_runs():
        y, total = chain(x, torch.full((8,), start))
        actual = torch.autograd.grad((y + total).sum(), list(chain.parameters()))
    torch.testing.assert_close(actual, [2 * x.sum()] * 2)


def test_an_input_of_zeros_has_no_size_of_its_own_and_gets_no_warning(checks):
    accumulate(InvertibleSequential(Accumulating(1), Accumulating(0), keep_input=False), 0.0)


def test_the_report_of_a_small_input_does_not_silence_that_of_a_wrong_inverse(checks):
    chain = InvertibleSequential(Accumulating(1), Accumulating(0), keep_input=False)
    with pytest.warns(InversionWarning, match=r"layer 0\).*against its own size"):
        accumulate(chain, 1.0)
    chain[1].error = 1e4
    with pytest.warns(InversionWarning, match=r"layer 1\): input 1, rebuilt by the inverse, differs"):
        accumulate(chain, 1.0)


def test_a_layer_whose_inputs_come_from_two_chains():
    first, second, last = (InvertibleSequential(Wrong(), keep_input=False, tolerance=1e-4) for _ in range(3))
    a, b, weights = *torch.randn(2, 64, 8), [*first.parameters(), *second.parameters(), *last.parameters()]
    expected = written_out(last, written_out(first, a, b)[1], written_out(second, b, a)[1])
    with engine_runs(), pytest.warns(InversionWarning, match="of no use"):
        outputs = last(first(a.clone(), b.clone())[1], second(b.clone(), a.clone())[1])
        actual = torch.autograd.grad(outputs[1].square().sum(), weights)
    assert relative_error(actual, torch.autograd.grad(expected[1].square().sum(), weights)) < 1e-6


@pytest.mark.parametrize("kind", [Contracting, Wrong])
def test_once_backward_has_freed_the_chain_before_an_inverse_is_right_or_reported(kind):
    first = InvertibleSequential(Contracting(), keep_input=False, tolerance=1e-4)
    second, (a, b) = InvertibleSequential(kind(), kind(), keep_input=False, tolerance=1e-4), torch.randn(2, 64, 8)
    between, weights = first(a.clone(), b.clone()), list(second.parameters())
    early, late = between[1].sum(), second(*between)[1].square().sum()
    del between
    early.backward()
    if kind is Wrong:
        with pytest.raises(InversionError, match=r"Wrong.*rebuilt by the inverse"):
            torch.autograd.grad(late, weights)
    else:
        expected = torch.autograd.grad(written_out([*first, *second], a, b)[1].square().sum(), weights)
        assert relative_error(torch.autograd.grad(late, weights), expected) < 1e-5


# Mending reaches back across runs that the graph does not hold


class Swap(InvertibleModule):
    def function(self, a, b):
        return b, a

    inverse = function


class Detaching(Swap):
    def function(self, a, b):
        return b, a.detach()


def swapped(layer, **options):
    layers = [Contracting() for _ in range(60)]
    return InvertibleSequential(*layers[:2], layer, *layers[2:], tolerance=1e-4, **options)


def hooked(layer):
    layer.register_forward_hook(lambda *args: None)
    return layer


def nested(inner, outer, is_first):
    layers = [Contracting() for _ in range(60)]
    if is_first:
        layers[:3] = [InvertibleSequential(*layers[:3], budget=inner)]
    else:
        layers[2:] = [InvertibleSequential(*layers[2:], budget=inner)]
    return InvertibleSequential(*layers, budget=outer, tolerance=1e-4)


LINKS = {
    "a swap with a hook": lambda: swapped(hooked(Swap())),
    "a swap under a budget": lambda: swapped(Swap(), budget=20_000),
    "a detach under a budget": lambda: swapped(Detaching(), budget=20_000),
    "after an inner budget": lambda: nested(12_000, 0, is_first=True),
    "a budget in a budget": lambda: nested(12_000, 10**7, is_first=False),
}


@pytest.mark.parametrize("name", LINKS)
def test_mending_reaches_back_across(name):
    chain, inputs = LINKS[name](), torch.randn(2, 64, 8)
    twin = copy.deepcopy(chain)
    with engine_runs(fallback="budget" in name) as log:
        train(chain, *(each.clone() for each in inputs))
    with disabled():
        train(twin, *inputs)
    assert log.refilled > 50
    pairs = zip(of_type(chain, Contracting), of_type(twin, Contracting), strict=True)
    assert max(relative_error(gradients(one), gradients(two)) for one, two in pairs) < 1e-3


def test_swaps_that_are_runs_of_their_own_keep_no_input():
    def peak_with(hook):
        layers = [layer for _ in range(40) for layer in (AdditiveCoupling(mlp(8)), hook(Swap()))]
        chain, (a, b) = InvertibleSequential(*layers, tolerance=1e-2), torch.randn(2, large(256), 8)
        return peak(lambda: train(chain, a, b))

    assert peak_with(hooked) < 1.5 * peak_with(lambda layer: layer)


def test_a_loop_that_detaches_its_state_lets_go_of_its_earlier_runs(no_collector):
    chain = InvertibleSequential(AdditiveCoupling(mlp(8), mlp(8)), keep_input=False, tolerance=1e-4)
    before, state = sum(type(each) is Step for each in gc.get_objects()), torch.randn(4, 8)
    for _ in range(20):
        state = state.detach()
        state, output = chain(state, torch.randn(4, 8, requires_grad=True) * 2)
    assert output.requires_grad and 0 < sum(type(each) is Step for each in gc.get_objects()) - before <= 4
