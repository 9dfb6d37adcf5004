"""`scan` against the same loop under plain autograd."""

import collections
import copy
import functools
import gc
import random
import re
import runpy
import weakref

import pytest
import torch
from helpers import ROOT, Counted, engine_runs, gradients, mlp, relative_error
from torch import nn

import invtorch
from benchmarks.wave import Wave, count_evaluations, python_bytes
from invtorch import InversionError, InversionWarning, reuse, scan
from invtorch._engine.steps import stretch
from invtorch._meter import peak_bytes


def loop(function, state, xs, **context):
    ys = []
    for x in xs:
        state, y = function(state, x, **context)
        ys.append(y)
    return state, torch.stack(ys)


# The wave


def peak_of(wave, method):
    return peak_bytes(lambda: wave.gradient(method), wave.speed.device)


@pytest.mark.parametrize(("damping", "evaluations"), [(0, 2.3), (0.2, 4), (0.6, 4)])
def test_a_wave(damping, evaluations):
    wave = Wave(32, 600, damping)
    with engine_runs():
        actual = wave.gradient("scan")
    assert relative_error([actual], [wave.gradient("plain autograd")]) < 1e-3
    assert 2 <= count_evaluations(lambda: wave.gradient("scan")) / 600 <= evaluations


def test_an_absorbing_boundary_takes_less_memory_than_square_root_checkpointing():
    wave = Wave(32, 600, 0.2)
    assert peak_of(wave, "scan") < peak_of(wave, "square-root checkpointing")


def test_without_a_tolerance_an_absorbing_boundary_is_reported():
    wave = Wave(32, 600, 0.2)
    traces = scan(wave.step, wave.back, (wave.rest, wave.rest.clone()), wave.pulse, tolerance=None)[1]
    with pytest.raises(InversionError, match=r"Wave\.step.*a `tolerance`"):
        traces.square().sum().backward()


def test_without_an_inverse_it_is_square_root_checkpointing(deterministic):
    wave = Wave(32, 100, 0.2)
    with engine_runs():
        actual = wave.gradient("scan, inverse=None")
    assert relative_error([actual], [wave.gradient("plain autograd")]) < 1e-6
    assert peak_of(wave, "scan, inverse=None") < 1.15 * peak_of(wave, "square-root checkpointing")


def test_the_memory_for_each_step():
    short, long = Wave(32, 48), Wave(32, 288)
    assert peak_of(long, "scan") - peak_of(short, "scan") < 240 * 512
    assert python_bytes(long) - python_bytes(short) < 240 * 1024


# A shared network


class Leapfrog(nn.Module):
    def __init__(self, *middle, through=reuse):
        super().__init__()
        self.f, self.g, self.through = mlp(4, *middle), mlp(4), through

    def step(self, state, x, rate):
        p = state["p"] + rate * self.through(self.f, state["q"]) + x
        q = state["q"] + rate * self.through(self.g, p)
        return {"q": q, "p": p}, q[0].sin()

    def back(self, state, x, rate):
        q = state["q"] - rate * self.through(self.g, state["p"])
        return {"p": state["p"] - rate * self.through(self.f, q) - x, "q": q}


def call(f, x):
    return f(x)


NETWORKS = {
    "steady": Leapfrog,
    "without reuse": lambda: Leapfrog(through=call),
    "dropout": lambda: Leapfrog(nn.Dropout(0.25)),
    "batch norm": lambda: Leapfrog(nn.BatchNorm1d(8)),
    "spectral norm": lambda: Leapfrog(nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))),
}
LOSSES = {
    "ys": lambda state, ys: ys.square().sum(),
    "state": lambda state, ys: state["q"].square().sum(),
    "both": lambda state, ys: ys[3].sum() + state["p"].sin().sum(),
}


def once(loss, leaves):
    return torch.autograd.grad(loss, leaves)


def twice(loss, leaves):
    return *torch.autograd.grad(loss, leaves[-1:], retain_graph=True), *torch.autograd.grad(loss.square(), leaves)


def second_order(loss, leaves):
    penalty = sum(each.square().sum() for each in torch.autograd.grad(loss, leaves, create_graph=True))
    return torch.autograd.grad(penalty, leaves)


def differentiate(net, run, loss=LOSSES["both"], backward=once, device="cpu", dtype=torch.float64):
    """The results, the gradients, the buffers and the next random number."""
    net = copy.deepcopy(net).to(device, dtype)
    torch.manual_seed(1)
    p, q, xs = (torch.randn(*shape, 6, 4, device=device, dtype=dtype, requires_grad=True) for shape in ((), (), (30,)))
    rate = torch.tensor(0.2, device=device, dtype=dtype, requires_grad=True)
    state, ys = run(net, {"p": p, "q": q}, xs / 10, rate)
    results = state["p"].detach().clone(), ys.detach()
    grads = backward(loss(state, ys), [p, q, xs, *net.f.parameters(), rate])
    return [*results, *grads, p, q, *net.buffers(), torch.rand(1, device=device)]


def plainly(net, state, xs, rate):
    return loop(net.step, state, xs, rate=rate)


def scanned(net, state, xs, rate, **options):
    return scan(net.step, net.back, state, xs, rate=rate, **options)


def without_inverse(net, state, xs, rate):
    return scan(net.step, None, state, xs, rate=rate)


def always_mended(net, state, xs, rate):
    return scanned(net, state, xs, rate, tolerance=0)


def only_reported(net, state, xs, rate):
    return scanned(net, state, xs, rate, tolerance=None)


@pytest.mark.filterwarnings("ignore:.*of no use")
@pytest.mark.parametrize("run", [scanned, without_inverse, always_mended, only_reported])
@pytest.mark.parametrize("network", NETWORKS)
def test_a_shared_network(network, run, device):
    net = NETWORKS[network]()
    with engine_runs():
        actual = differentiate(net, run, device=device)
    torch.testing.assert_close(actual, differentiate(net, plainly, device=device))


@pytest.mark.filterwarnings("ignore:.*of no use")
@pytest.mark.parametrize("run", [scanned, always_mended])
@pytest.mark.parametrize(("loss", "backward"), [("ys", once), ("state", once), ("both", twice), ("both", second_order)])
@pytest.mark.parametrize("network", ["steady", "dropout"])
def test_ways_to_differentiate(network, loss, backward, run):
    net = NETWORKS[network]()
    with engine_runs():
        actual = differentiate(net, run, LOSSES[loss], backward)
    torch.testing.assert_close(actual, differentiate(net, plainly, LOSSES[loss], backward))


@pytest.mark.parametrize("network", ["steady", "dropout"])
def test_autocast(network):
    def under_autocast(run):
        return torch.autocast("cpu", cache_enabled=False)(run)

    net = NETWORKS[network]()
    with engine_runs():
        actual = differentiate(net, under_autocast(scanned), dtype=torch.float32)
    assert relative_error(actual, differentiate(net, under_autocast(plainly), dtype=torch.float32)) < 1e-3


def test_an_optimizer_that_steps_during_backward():
    def train(run):
        net = copy.deepcopy(original)
        for weight in net.parameters():
            weight.register_post_accumulate_grad_hook(lambda weight: weight.data.sub_(weight.grad) is None or None)
        run(net, {"p": xs[0], "q": xs[1]}, xs, 0.1)[1].sum().backward()
        return gradients(net)

    original, xs = Leapfrog().double(), torch.randn(30, 6, 4, dtype=torch.float64)
    with engine_runs():
        actual = train(scanned)
    torch.testing.assert_close(actual, train(plainly))


def compare(function, inverse, *, length=40, fallback=False, **options):
    """On a pair of streams, with a weight that comes as context."""
    a, b, weight = (torch.randn(5, dtype=torch.float64, requires_grad=True) for _ in range(3))
    xs = torch.arange(length, dtype=torch.float64)

    def grads(run):
        torch.manual_seed(1)
        random.seed(1)
        state, ys = run(function, (a, b), xs, weight=weight)
        return torch.autograd.grad(ys.sin().sum() + state[0].sum(), [a, b, weight])

    with engine_runs(fallback):
        actual = grads(lambda function, state, xs, **context: scan(function, inverse, state, xs, **context, **options))
    torch.testing.assert_close(actual, grads(loop))


def force(value, weight):
    return (value * weight).tanh() / 5


def forth(state, x, weight):
    return (state[1], state[0] + reuse(force, state[1], weight)), state[1]


def back(state, x, weight):
    return state[1] - reuse(force, state[0], weight), state[0]


def test_a_force_that_autograd_computes():
    def gradient(q, weight):
        with torch.enable_grad():
            q = q if q.requires_grad else q.detach().requires_grad_()
            return torch.autograd.grad((q * weight).cos().sum(), q, create_graph=True)[0] / 10

    compare(
        lambda state, x, weight: ((state[1], state[0] + reuse(gradient, state[1], weight)), state[1]),
        lambda state, x, weight: (state[1] - reuse(gradient, state[0], weight), state[0]),
    )


def test_a_function_that_differentiates_the_result_of_reuse_is_told_what_to_do():
    def energy(q, weight):
        return (q * weight).cos().sum()

    def push(state, x, weight):
        gradient = torch.autograd.grad(reuse(energy, state[1], weight), state[1], create_graph=True)[0]
        return (state[1], state[0] + gradient / 10), state[1]

    def pull(state, x, weight):
        reuse(energy, state[0], weight)
        return state[1] + weight * (state[0] * weight).sin() / 10, state[0]

    with pytest.raises(InversionError, match=r"move `autograd\.grad` into the function that it gives to `reuse`"):
        compare(push, pull)


@pytest.mark.parametrize("tolerance", [1e-4, None])
def test_a_loop_that_becomes_random_on_the_way(tolerance):
    def noise(x):
        return torch.randn(5, dtype=torch.float64) if x % 20 == 17 else 0

    compare(
        lambda state, x, weight: forth((state[0] + noise(x), state[1]), x, weight),
        lambda state, x, weight: back((state[0], state[1] - noise(x)), x, weight),
        fallback=True,
        tolerance=tolerance,
    )


def test_remember():
    def draw():
        return invtorch.remember(random.random)

    compare(
        lambda state, x, weight: forth(state, x, weight * draw()),
        lambda state, x, weight: back(state, x, weight * draw()),
    )


def test_an_inverse_that_changes_the_result_of_reuse_in_place():
    compare(forth, lambda state, x, weight: (reuse(force, state[0], weight).neg_().add_(state[1]), state[0]))


def test_an_inverse_that_changes_an_argument_of_reuse_in_place_afterwards():
    def push(state, x, weight):
        q = state[0] + state[1] / 1000
        p = state[1] + reuse(force, q, weight)
        return (q + p / 1000, p), p

    def pull(state, x, weight):
        q = state[0] - state[1] / 1000
        p = state[1] - reuse(force, q, weight)
        return q.sub_(p / 1000), p

    compare(push, pull)


def test_a_state_that_changes_and_changes_back_in_another_stretch(monkeypatch):
    def step(state, x, weight):
        nonlocal gain
        gain = 3 if x == 3 else 1 if x == 14 else gain
        return forth(state, x, weight)[0], (gain * state[1]).sin() * gain

    gain = 1
    monkeypatch.setattr(stretch, "_ROOM", 2000)  # for stretches of a few turns
    monkeypatch.setattr(stretch, "_ROOM_ON_ACCELERATOR", 2000)
    compare(step, back, fallback=True)


@pytest.mark.filterwarnings("ignore:.*of no use")
@pytest.mark.parametrize("cut", [0, 25, 41])
def test_truncated_backpropagation_through_an_inverse_that_drifts(cut):
    def step(state, x):
        w, v = (each.detach() if x == cut else each for each in state)
        v = v / 4 - (w * rate).sin()
        return (w + v / 10, v), x

    def undo(state, x):
        w = state[0] - state[1] / 10
        return w, (state[1] + (w * rate).sin()) * 4

    rate, start = torch.rand(5, dtype=torch.float64, requires_grad=True), torch.randn(2, 5, dtype=torch.float64)
    with engine_runs():
        actual = torch.autograd.grad(scan(step, undo, tuple(start), torch.arange(80), tolerance=1e-9)[0][0].sum(), rate)
    torch.testing.assert_close(actual, torch.autograd.grad(loop(step, start, torch.arange(80))[0][0].sum(), rate))


def test_a_large_part_of_the_state_does_not_excuse_drift_in_a_small_one():
    def step(state, x):
        q, p, time = state
        p = 0.9 * p - stiffness * q / 10 + x
        return (q + p / 10, p, time + 1), q

    def undo(state, x):
        q, p, time = state
        return q - p / 10, (p + stiffness * (q - p / 10) / 10 - x) / 0.9, time - 1

    stiffness, xs = torch.ones(16, requires_grad=True), 1e-4 * torch.randn(300, 16)
    start = torch.zeros(16), torch.zeros(16), torch.zeros(())
    with engine_runs():
        actual = torch.autograd.grad(scan(step, undo, start, xs)[1].square().sum(), stiffness)
    assert relative_error(actual, torch.autograd.grad(loop(step, start, xs)[1].square().sum(), stiffness)) < 1e-4


def test_the_last_state_counts_for_the_size_of_each_part():
    def step(state, x):
        return (state[0], state[1] + x * reuse(f, weight)), x

    f, weight, xs = Counted(nn.Tanh()), torch.randn(5, requires_grad=True), 2.0 ** torch.arange(-17, 1)
    with engine_runs():
        last, _ = scan(step, lambda state, x: (state[0], state[1] - x * reuse(f, weight)), (7, torch.zeros(5)), xs)
        last[1].sum().backward()
    torch.testing.assert_close(weight.grad, xs.sum() * weight.cosh() ** -2)
    assert f.calls == 2 * len(xs)


def broken(state, x, weight):
    raise ZeroDivisionError("no way back")


def crosswise(state, x, weight):
    reuse(force, state[1], weight)
    return state[1] - force(state[0], weight), state[0]


@pytest.mark.parametrize(
    ("inverse", "how"),
    [
        (lambda state, x, weight: state, "relative error"),
        (lambda state, x, weight: (state[0] * torch.nan, state[1]), "relative error of inf"),
        (broken, "raised ZeroDivisionError: no way back"),
        (crosswise, "recomputed.*`reuse` marks a call that"),
    ],
)
def test_a_wrong_inverse_gives_right_gradients_and_one_warning(inverse, how):
    with pytest.warns(InversionWarning, match=f"the inverse is of no use.*{how}") as caught:
        compare(lambda state, x, weight: forth(state, x, weight), inverse, length=150)
    assert len(caught) == 1


def test_without_a_tolerance_reuse_on_other_values_is_reported():
    with pytest.raises(InversionError, match="reuse"):
        compare(forth, crosswise, tolerance=None)


# Trees


Point = collections.namedtuple("Point", "position count time")


def test_trees_of_every_kind():
    def step(state, x):
        point = Point(state.position * x["gain"] + x["shift"][0], state.count + 1, state.time + 0.5)
        return point, {"square": point.position**2, "more": [None, point.count, point.time]}

    def undo(state, x):
        return Point((state.position - x["shift"][0]) / x["gain"], state.count - 1, state.time - 0.5)

    start, gain, shift = (torch.rand(*shape).add(0.6).requires_grad_() for shape in ((3,), (30,), (30, 3)))
    with engine_runs():
        last, ys = scan(step, undo, Point(start, torch.tensor(0), 0.0), {"gain": gain, "shift": [shift]})
        actual = torch.autograd.grad(ys["square"].sum(), [start, gain, shift])
    _, squares = loop(lambda h, x: (h * x[0] + x[1], (h * x[0] + x[1]) ** 2), start, zip(gain, shift, strict=True))
    assert relative_error(actual, torch.autograd.grad(squares.sum(), [start, gain, shift])) < 1e-4
    assert type(last) is Point and last.count == 30 and last.time == 15
    assert ys["more"][0] is None and ys["more"][1].tolist() == list(range(1, 31)) and ys["more"][2][-1] == 15


def test_steps_in_place_of_xs():
    start = torch.ones(2, requires_grad=True)
    with engine_runs():
        last, ys = scan(
            lambda h, x: (h.sinh() if x is None else None, None), lambda h, x: h.asinh(), start / 4, steps=15
        )
        (actual,) = torch.autograd.grad(last.sum(), start)
    expected = loop(lambda h, x: (h.sinh(), h), start / 4, range(15))[0]
    assert ys is None and torch.equal(last, expected)
    torch.testing.assert_close(actual, torch.autograd.grad(expected.sum(), start)[0])


@pytest.mark.parametrize("options", [{"steps": 0}, {"xs": torch.ones(0, 3)}])
def test_zero_steps_return_the_state(options):
    state = (torch.ones(1),)
    assert scan(broken, broken, state, **options) == (state, None)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, invtorch.disabled])
def test_where_nothing_is_recorded_it_is_a_plain_loop(mode):
    state, xs, weight = (torch.randn(5), torch.randn(5)), torch.arange(20.0), torch.randn(5, requires_grad=True)
    with mode(), engine_runs(fallback=True):
        actual = scan(forth, back, state, xs, weight=weight)
    torch.testing.assert_close(actual, loop(forth, state, xs, weight=weight))


def test_a_dropped_result_frees_all_without_the_collector():
    seen = []

    def watched(state, x, weight):
        seen.append(weakref.ref(state[1].untyped_storage()))
        return forth(state, x, weight)

    gc.disable()
    try:
        for backward in (False, True):
            ys = scan(watched, back, (torch.ones(5), torch.ones(5)), steps=40, weight=torch.ones(5).requires_grad_())[1]
            if backward:
                ys.sum().backward(retain_graph=True)
            del ys
            assert len(seen) >= 40 and not any(link() is not None for link in seen)
    finally:
        gc.enable()


PAIR = torch.ones(2), torch.ones(2)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"xs": (torch.ones(3), torch.ones(4))}, ValueError, r"one length.*\[3, 4\]"),
        ({"xs": None}, ValueError, "Pass `xs`, or `steps`"),
        ({"xs": [1, 2]}, TypeError, "each leaf must be a tensor"),
        ({"xs": torch.ones(())}, TypeError, "each leaf must be a tensor"),
        ({"steps": 4}, ValueError, "`steps` is 4, but `xs` has length 3"),
        ({"xs": None, "steps": -1}, ValueError, "whole number"),
        ({"xs": None, "steps": 2.5}, ValueError, "whole number"),
        ({"xs": None, "steps": True}, ValueError, "whole number"),
        ({"function": lambda h, x: ((h, h), x)}, ValueError, r"went from a tensor of shape \(2,\) to 2 items"),
        ({"function": lambda h, x: (h[:1], x)}, ValueError, r"shape \(2,\) to a tensor of shape \(1,\)"),
        ({"function": lambda h, x: (h + 1, h if x else None)}, ValueError, "`y` went from None to a tensor"),
        ({"state": PAIR, "function": lambda h, x: ((h[0], h[1][:1]), x)}, ValueError, r"item 1 of .* shape \(1,\)"),
        ({"state": PAIR, "function": lambda h, x: (h[:1], x)}, ValueError, "from 2 items to 1 items"),
        ({"state": PAIR, "function": lambda h, x: (h[0], x)}, ValueError, "from 2 items to a tensor"),
        ({"state": {"h": 1}, "function": lambda h, x: ({"c": 1}, x)}, ValueError, r"\['h'\] to a dict of \['c'\]"),
        ({"state": {"h": 1}, "function": lambda h, x: (1, x)}, ValueError, r"\['h'\] to a number"),
        ({"function": lambda h, x: h}, TypeError, "must return a pair.*a Tensor"),
        ({"function": lambda h, x: (h, h, h)}, TypeError, "must return a pair.*3 values"),
        ({"state": {"h": object()}}, TypeError, "item 'h' of the state is a"),
        ({"inverse": torch.ones(2)}, TypeError, "its inverse or None"),
        ({"tolerance": -1e-4}, ValueError, "0 or more"),
        ({"tolerance": float("nan")}, ValueError, "0 or more"),
        ({"tolerance": "tight"}, TypeError, "relative error"),
    ],
)
def test_bad_input(change, error, message):
    start = torch.ones(2, requires_grad=True)
    arguments = {"function": lambda h, x: (h + x, h), "inverse": lambda h, x: h - x, "xs": torch.arange(3.0)}
    with pytest.raises(error, match=message):
        scan(**{**arguments, "state": start, **change})
    assert start.tolist() == [1, 1]


def test_an_inverse_that_returns_another_shape_in_the_middle_of_a_stretch():
    def inverse(h, x):
        return (h - x).reshape((1, 2) if x == 6 else (2,))

    last, _ = scan(lambda h, x: (h + x, None), inverse, torch.zeros(2).requires_grad_(), torch.arange(12.0))
    with pytest.raises(InversionError, match=r"must return the state alone.*shape \(1, 2\)"):
        last.sum().backward()


@pytest.mark.parametrize("steps", [2, 3, 12])
def test_an_inverse_that_returns_a_pair(steps):
    last, _ = scan(
        lambda h, x: (h.sinh(), None), lambda h, x: (h.asinh(), None), torch.zeros(2).requires_grad_(), steps=steps
    )
    with pytest.raises(InversionError, match="must return the state alone"):
        last.sum().backward()


@pytest.mark.cpu_only
def test_the_example_finds_the_medium(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    example = runpy.run_path(str(ROOT / "examples" / "wave_inversion.py"))
    with engine_runs():
        example["main"](["--iterations", "4", "--steps", "110", "--out", str(tmp_path / "wave.png")])
    first, last = map(float, re.findall(r"misfit (\S+),", capsys.readouterr().out))
    assert last < 0.8 * first and (tmp_path / "wave.png").stat().st_size > 10_000


def test_a_right_inverse_that_magnifies_rounding_hears_of_the_stretch():
    h, xs = torch.randn(8, requires_grad=True), torch.randn(101, 8)
    y, _ = scan(lambda h, x: (h / 2 + x, None), lambda h, x: (h - x) * 2, h, xs)
    with pytest.warns(InversionWarning, match="of no use.*after a stretch of up to 20 steps"):
        y.square().sum().backward()
    torch.testing.assert_close(h.grad * 2.0**100, y.detach())


@pytest.mark.parametrize("dim", [0, 1])
def test_a_small_part_of_a_tensor_that_a_large_one_dwarfs_is_mended_or_reported(dim):
    """An epidemic, whose few cases the inverse loses in the rounding of the population."""
    population, rates = 1e7, torch.tensor([0.4, 0.25, 0.2], requires_grad=True)

    def day(state, _):
        healthy, exposed, ill = state.unbind(dim)
        new = rates[0] * healthy * ill / population
        onsets = rates[1] * (exposed + new)
        return torch.stack([healthy - new, exposed + new - onsets, (ill + onsets) * (1 - rates[2])], dim), onsets

    def day_before(state, _):
        healthy, exposed, ill = state.unbind(dim)
        exposed = exposed / (1 - rates[1])
        ill = ill / (1 - rates[2]) - rates[1] * exposed
        healthy = healthy / (1 - (share := rates[0] * ill / population))
        return torch.stack([healthy, exposed - share * healthy, ill], dim)

    def gradient(onsets):
        return torch.autograd.grad((onsets.log() - 3).square().mean(), rates)

    start = state = torch.stack([torch.full((2,), population), torch.tensor([10.0, 8]), torch.tensor([10.0, 12])], dim)
    expected = []
    for _ in range(30):
        state, onsets = day(state, None)
        expected.append(onsets)
    with engine_runs():
        actual = gradient(scan(day, day_before, start, steps=30)[1])
    assert relative_error(actual, gradient(torch.stack(expected))) < 1e-3
    with pytest.warns(InversionWarning, match="a tensor recomputed for backward differs.*may be off"):
        gradient(scan(day, day_before, start, steps=30, tolerance=None)[1])


@pytest.mark.parametrize("tolerance", [None, 1e-4])
def test_a_sum_that_starts_from_zero_raises_no_alarm_in_large_units(tolerance):
    stiffness, start = torch.ones(4, requires_grad=True), (torch.linspace(50, 100, 4), *torch.zeros(2, 4))

    def step(state, counts):
        v = state[1] - 0.05 * stiffness * state[0]
        q = state[0] + 0.05 * v
        return (q, v, state[2] + counts * q * q), None

    def back(state, counts):
        q = state[0] - 0.05 * state[1]
        return q, state[1] + 0.05 * stiffness * q, state[2] - counts * state[0] * state[0]

    counts = (torch.arange(20) >= 5).float()
    expected = functools.reduce(lambda state, x: step(state, x)[0], counts, start)[2].sum()
    with engine_runs():
        actual = torch.autograd.grad(scan(step, back, start, counts, tolerance=tolerance)[0][2].sum(), stiffness)
    assert relative_error(actual, torch.autograd.grad(expected, stiffness)) < 1e-5


def test_each_y_is_as_it_was_when_its_step_returned_it():
    total = torch.zeros(())
    with torch.no_grad():
        assert scan(lambda h, x: (h, total.add_(x)), None, total.clone(), torch.ones(4))[1].tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize("base", [dict, list, tuple])
def test_xs_that_it_cannot_slice_are_refused(base):
    xs = type("Batch", (base,), {})({"u": torch.ones(5, 2)} if base is dict else [torch.ones(5, 2)])
    with pytest.raises(TypeError, match="cannot slice your own subclass"):
        scan(lambda h, x: (h, None), None, torch.zeros(()), xs)


def test_a_state_with_a_default_keeps_it():
    def step(state, x):
        return collections.defaultdict(float, h=state["h"].sinh() + state.default_factory()), None

    h = torch.tensor([0.1, 0.2], requires_grad=True)
    with engine_runs():
        last, _ = scan(step, lambda state, x: {"h": state["h"].asinh()}, collections.defaultdict(float, h=h), steps=3)
        actual = torch.autograd.grad(last["h"].sum(), h)
    torch.testing.assert_close(actual, torch.autograd.grad(h.sinh().sinh().sinh().sum(), h))


class Tally(collections.defaultdict):
    pass


class Attributes(dict):
    def __init__(self, items):
        super().__init__(items)
        self.__dict__ = self


@pytest.mark.parametrize("make", [lambda h: Tally(float, h=h), lambda h: Attributes({"h": h})])
def test_a_subclass_that_can_be_made_from_its_items_is_a_state_and_a_y(make):
    def step(state, x):
        return make(state["h"].sinh()), state

    h = torch.tensor([0.1, 0.2], requires_grad=True)
    with engine_runs():
        last, ys = scan(step, lambda state, x: make(state["h"].asinh()), make(h), steps=2)
        actual = torch.autograd.grad(last["h"].sum() + ys["h"].sum(), h)
    assert type(last) is type(ys) is type(make(h))
    torch.testing.assert_close(actual, torch.autograd.grad((h + h.sinh() + h.sinh().sinh()).sum(), h))


class Named(dict):
    def __init__(self, h):
        super().__init__(h=h)


class Keywords(dict):
    def __init__(self, **items):
        super().__init__(items)


class Spread(list):
    def __init__(self, *items):
        super().__init__(items)


@pytest.mark.parametrize("name", ["the state", "`y`"])
@pytest.mark.parametrize("make", [Named, lambda h: Keywords(h=h), Spread, lambda h: Spread(h, h)])
def test_a_subclass_whose_constructor_takes_something_else_is_refused(make, name):
    h = torch.ones(2, requires_grad=True)
    state, y = (make(h), None) if name == "the state" else (h, make(h))
    with pytest.raises(TypeError, match=f"rebuild {name} from its items.*Use a named tuple"):
        scan(lambda state, x: (state, y), None, state, steps=2)


@pytest.mark.parametrize("inverse", [None, lambda h, _: h.asinh()], ids=["recomputed", "inverted"])
def test_a_step_that_fills_a_record_in_place_is_warned_of_once(inverse):
    frames, start = torch.zeros(9, 4), torch.full((4,), 0.1, requires_grad=True)

    def step(h, t):
        frames[t] = h.detach()
        return h.sinh(), None

    with pytest.warns(InversionWarning, match="keeps its activations.*return its values") as caught:
        actual = torch.autograd.grad(scan(step, inverse, start, torch.arange(9))[0].sum(), start)
    assert len(caught) == 1
    h = start
    for _ in range(9):
        h = h.sinh()
    torch.testing.assert_close(actual, torch.autograd.grad(h.sum(), start))
