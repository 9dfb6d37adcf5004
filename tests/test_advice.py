"""What `diagnose` advises, and that it helps."""

import copy
import functools
import re
import types

import pytest
import torch
from helpers import gradients, mlp, on_accelerator, unrounded_memory
from torch import nn

from benchmarks.wave import Wave
from invtorch import (
    InversionWarning,
    InvertibleLinear,
    InvertibleModule,
    InvertibleSequential,
    convert,
    diagnose,
    invertible_checkpoint,
    remember,
    scan,
)
from invtorch.nn import AdditiveCoupling, UNet


def chain(depth, make=lambda: mlp(8), **options):
    return InvertibleSequential(*(AdditiveCoupling(make(), make()) for _ in range(depth)), **options)


def test_a_head_that_holds_the_peak():
    net = nn.Sequential(chain(4), nn.Linear(16, 512), *(nn.Tanh() for _ in range(4)))
    first = diagnose(net, torch.randn(256, 16), loss=torch.sum).advice[0]
    assert (
        "above all 2.02 MiB that plain autograd saves outside the invertible layers, in 2 Tanh (0.5 MiB), 3 Tanh"
        in first
    )


@pytest.mark.parametrize("between", [lambda x: 0.9 * x, lambda x: x.roll(1, 1), nn.Dropout()])
def test_outputs_that_an_operation_between_two_layers_leaves_behind(between):
    layers, x = chain(17), torch.randn(4096, 16)

    def model(x):
        for layer in layers:
            x = layer(between(x))
        return x

    result = diagnose(model, x)
    assert (
        " 4 MiB in outputs that no invertible layer takes, returned by layers.0 AdditiveCoupling," in result.advice[0]
    )
    assert "move any operation or cast" in result.advice[0] and "The fixes above could free" in result.advice[-1]
    linked = diagnose(layers, x)
    assert "no invertible layer takes" not in linked.advice[0]
    assert linked.peak_bytes["invertible"] < result.peak_bytes["invertible"] / 3


def test_outputs_that_nested_exact_chains_leave_behind():
    chains = [InvertibleSequential(AdditiveCoupling(mlp(8), mlp(8), exact=True)) for _ in range(16)]
    net, x = InvertibleSequential(*chains).bfloat16(), torch.randn(4096, 16).bfloat16()
    result = diagnose(net, x)
    assert re.search(r"above all 3.75 MiB in outputs that no invertible layer takes.*`x.float\(\)`", result.advice[0])
    assert diagnose(net, x.float()).peak_bytes["invertible"] < result.peak_bytes["invertible"] / 3


def with_a_budget(chains, x):
    return InvertibleSequential(*chains, budget=2**21)(x)


@pytest.mark.parametrize(
    "model",
    [
        lambda chains, x: sum(each(x) for each in chains),
        lambda chains, x: [chains[0](x + shift) for shift in range(6)],
        lambda chains, x: chains[0](x) - sum(each(x).detach().mean() for each in chains[1:]),
        lambda chains, x: chains[1](chains[0](x).flip(1)),
        with_a_budget,
    ],
    ids=["an ensemble", "several views", "discarded branches", "two stages", "a budget"],
)
def test_layers_that_need_no_linking(model):
    chains = nn.ModuleList(chain(3) for _ in range(6))
    advice = diagnose(functools.partial(model, chains), torch.randn(4096, 16)).advice[0]
    assert "no invertible layer takes" not in advice and "other ways" not in advice


def test_temporaries_of_the_model_and_an_object_around_its_output_do_not_count_as_left_allocated():
    layers = chain(3)

    def head(x):
        wide = x.repeat(1, 64)
        return types.SimpleNamespace(logits=wide + x.sin().sum())

    advice = diagnose(lambda x: head(layers(x)), torch.randn(256, 16), loss=lambda out: out.logits.sum()).advice[0]
    assert "16 KiB that plain autograd saves" in advice and "other ways" not in advice


class KeepsOnContext(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.slope = x.cos()
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.slope


class Hoarder(nn.Linear):
    """`hoard` keeps one tensor of the stream's size in a way that autograd does not see."""

    def __init__(self, hoard):
        super().__init__(8, 8)
        self.hoard = hoard
        self.register_buffer("seen", torch.zeros(1024, 8))

    def forward(self, x):
        return self.hoard(self, super().forward(x).tanh())


HOARDS = {
    "remember": lambda net, h: h * remember(torch.rand_like, h),
    "a function's context": lambda net, h: KeepsOnContext.apply(h),
    "a buffer": lambda net, h: h + net.seen.add_(0.1),
    "nothing": lambda net, h: h,
}


@pytest.mark.parametrize("way", HOARDS)
def test_memory_that_forward_leaves_in_other_ways(way):
    advice = diagnose(chain(16, lambda: Hoarder(HOARDS[way])), torch.randn(1024, 16)).advice[0]
    found = re.search(r"([\d.]+) MiB that forward leaves allocated in other ways. Look for", advice)
    if way == "nothing":
        assert "other ways" not in advice
    else:  # On a device, the checks count too.
        assert float(found[1]) == pytest.approx(1, rel=0.1 if on_accelerator() else 0)


def test_a_subnetwork_that_holds_the_peak():
    net = chain(4)
    net[2].g = nn.Sequential(nn.Linear(8, 256), *(nn.Tanh() for _ in range(8)), nn.Linear(256, 8))
    result = diagnose(net, torch.randn(256, 16))
    assert "above all 2 MiB for one step of 2 AdditiveCoupling, while it is recomputed" in result.advice[0]
    assert str(result).index("peak MiB") < str(result).index("The peak is")


@pytest.mark.parametrize(
    ("option", "value", "fix", "cure"),
    [
        ("keep_input", True, "Set `keep_input=False`", {"keep_input": False}),
        ("invertible", False, "set `invertible=True`", {"invertible": True}),
        ("checkpoint", False, "Set `invertible=True`", {"invertible": True}),
    ],
)
def test_kept_inputs_and_the_change_that_frees_them(option, value, fix, cure):
    net, x = chain(10), torch.randn(256, 16)
    for layer in net[2:8]:
        setattr(layer, option, value)
    before = diagnose(net, x)
    assert re.match(r"([2-7] AdditiveCoupling,? ){3}and 3 more kept [\d.]+ [KM]iB", before.advice[1])
    assert fix in before.advice[1] and "0 AdditiveCoupling kept only tensors that are held anyway" in before.advice[2]
    for layer in net:
        for name, wanted in cure.items():
            setattr(layer, name, wanted)
    after = diagnose(net, x)
    assert len(after.advice) == 3 and after.peak_bytes["invertible"] < 0.7 * before.peak_bytes["invertible"]


@pytest.mark.parametrize(
    ("make", "verdict"),
    [
        (lambda: nn.Sequential(nn.Linear(16, 16), nn.Tanh()), "No layer was checkpointed"),
        (lambda: nn.Sequential(chain(1), *(nn.Tanh() for _ in range(64))), "Plain autograd serves"),
        (
            lambda: chain(2, lambda: nn.Sequential(nn.Linear(8, 256), nn.Tanh(), nn.Linear(256, 8))),
            "Checkpointing serves",
        ),
        (lambda: chain(12), "well served as it is"),
    ],
)
def test_the_verdict(make, verdict):
    assert verdict in diagnose(make(), torch.randn(256, 16)).advice[-1]


def test_drift_in_16_bits_calls_for_exact_couplings():
    net, x = chain(16).bfloat16(), torch.randn(256, 16).bfloat16()
    assert "`exact=True` on the additive couplings gives an error of 0e+00" in diagnose(net, x).advice[-1]
    assert not any(layer.exact for layer in net)


def test_a_head_that_refuses_what_lone_exact_couplings_return():
    layers, head, x = chain(16).bfloat16(), nn.Linear(16, 4).bfloat16(), torch.randn(256, 16).bfloat16()
    assert re.search("raised with it: .*dtype.* put them in one", diagnose(nn.Sequential(*layers, head), x).advice[-2])
    assert not any(layer.exact for layer in layers)
    with unrounded_memory():
        assert "`exact=True` on the additive couplings serves" in diagnose(nn.Sequential(layers, head), x).advice[-1]


class Contracting(InvertibleModule):
    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.randn(16))

    def function(self, x):
        return (x / 2 + self.shift).asinh()

    def inverse(self, y):
        return (y.sinh() - self.shift) * 2


def test_a_contracting_chain_calls_for_a_tolerance():
    net, x = InvertibleSequential(*(Contracting() for _ in range(60))), torch.randn(256, 16)
    assert "`tolerance=1e-5` on an `InvertibleSequential` or a `scan` serves" in diagnose(net, x).advice[-1]
    net.tolerance = 1e-5
    assert "well served" in diagnose(net, x).advice[-1]


@pytest.mark.parametrize(("tolerance", "verdict"), [(1e-4, "well served"), (None, "`tolerance=1e-5` on")])
def test_a_function_that_calls_scan(tolerance, verdict):
    wave = Wave(32, 200, 0.3)

    def traces(pulse):
        return scan(wave.step, wave.back, (wave.rest, wave.rest.clone()), pulse, tolerance=tolerance)[1]

    result = diagnose(traces, wave.pulse)
    assert result.peak_bytes["invertible"] < result.peak_bytes["plain"] / 3 and wave.speed.grad is None
    assert list(result.layers) == ["Wave.step"] and (result.gradient_error < 1e-3) == bool(tolerance)
    ours, checkpoint = result.peak_bytes["invertible"], result.peak_bytes["checkpoint"]
    assert ours < checkpoint
    # An accelerator replays several steps at once, which leaves so short a loop about where the verdict turns.
    is_about_equal = on_accelerator() and checkpoint <= 1.15 * ours
    assert ("Checkpointing serves this model better at this depth" if is_about_equal else verdict) in result.advice[-1]


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def test_a_converted_model():
    net = nn.Sequential(*(Residual(mlp(16)) for _ in range(12)))
    convert.residual(net)
    before = copy.deepcopy(net.state_dict())
    result = diagnose(net, torch.randn(256, 16))
    assert result.peak_bytes["invertible"] < result.peak_bytes["checkpoint"] and result.gradient_error == 0
    assert "11 Residual" in result.layers and "well served" in result.advice[-1]
    torch.testing.assert_close(net.state_dict(), before)
    assert gradients(net) == [None] * 48


def test_a_converted_flow_that_is_checkpointed_already():
    convert.flow(flow := pytest.importorskip("zuko").flows.MAF(8, transforms=8))
    advice = diagnose(lambda x: flow().log_prob(x), torch.randn(256, 8)).advice[-1]
    assert float(re.fullmatch(r"The conversion can only checkpoint .* takes ([\d.]+) times the memory.", advice)[1]) > 2


def test_edits_between_converted_blocks_are_named():
    net = nn.Sequential(*(Residual(mlp(16)) for _ in range(24)))
    convert.residual(net)
    for block in net[::2]:
        block.register_forward_hook(lambda block, args, hidden: hidden.add_(0.1))
    result = diagnose(net, torch.randn(256, 16))
    assert "0.188 MiB for changes in place" in result.advice[0]
    assert "Move them into the blocks" in result.advice[0] and result.gradient_error == 0
    assert "could free up to 0.188 MiB" in result.advice[-1]


def test_outputs_inside_an_object_are_named():
    f = mlp(8)

    def function(state):
        return types.SimpleNamespace(a=state.b, b=state.a + f(state.b))

    def inverse(state):
        return types.SimpleNamespace(a=state.b - f(state.a), b=state.a)

    def model(x):
        return invertible_checkpoint(function, inverse, types.SimpleNamespace(a=x, b=x)).b

    advice = " ".join(diagnose(model, torch.randn(256, 8)).advice)
    assert "only inside an object" in advice and "return them in a tuple" in advice


def test_a_linear_layer_that_projects():
    layer = InvertibleLinear(4, 8)
    assert "the layer projects it" in diagnose(layer.reversed(), torch.randn(16, 8)).advice[1]


class Scratching(nn.Linear):
    def forward(self, x):
        return super().forward(x) + x.detach().repeat(64, 1).mean(0)


def test_temporary_results_that_hold_the_peak():
    first = diagnose(chain(4, lambda: Scratching(8, 8)), torch.randn(256, 16)).advice[0]
    assert re.search(r"above all 0\.5\d* MiB for outputs, gradients and temporary results", first)
    assert "the loss" not in first


def test_a_gradient_inside_the_model_is_named():
    net = chain(4)

    def forces(x):
        return torch.autograd.grad(net(x).square().sum(), x, create_graph=True)[0]

    assert "in a gradient taken with `create_graph" in diagnose(forces, torch.randn(256, 16).requires_grad_()).advice[0]


def with_relus():
    return nn.Sequential(*(each for layer in chain(12) for each in (layer, nn.ReLU())))


@pytest.mark.parametrize(
    ("make", "rival", "fix"),
    [
        (lambda: UNet(4, 2, 3, dims=1, checkpoint=False), "plain autograd", "Set `invertible=True`"),
        (lambda: UNet(4, 2, 3, dims=1, invertible=False), "checkpointing", "set `invertible=True`"),
        (with_relus, "checkpointing", "as ReLU and tanh do"),
    ],
)
def test_what_holds_the_layers_back_is_not_blamed_on_the_method(make, rival, fix):
    net = make()
    advice = diagnose(net, torch.randn(8, 4, 128) if isinstance(net, UNet) else torch.randn(256, 16)).advice
    assert f"saves nothing over {rival}. The changes above" in advice[-1] and fix in advice[1]


def test_what_a_chain_and_its_layers_both_keep_is_counted_once():
    net = chain(6)
    for layer in (net, *net):
        layer.checkpoint = False
    result = diagnose(net, torch.randn(256, 16))
    avoidable = float(re.search(r"bear on ([\d.]+) MiB", result.advice[-1])[1]) * 2**20
    assert 0.5 * result.peak_bytes["plain"] < avoidable < result.peak_bytes["plain"]


def test_inputs_that_cost_little_are_not_blamed_for_a_shallow_model():
    def wide():
        return nn.Sequential(nn.Linear(8, 128), nn.Tanh(), nn.Linear(128, 8))

    x = torch.randn(256, 16)
    shallow, deep = (diagnose(nn.Sequential(chain(depth, wide), chain(depth, wide)), x) for depth in (1, 32))
    assert "Checkpointing serves this model better at this depth" in shallow.advice[-1]
    assert "well served" in deep.advice[-1]


@pytest.mark.parametrize("is_converted", [False, True])
def test_elements_that_are_too_large_for_exact_sums(is_converted):
    if is_converted:
        convert.residual(net := nn.Sequential(*(Residual(mlp(16)) for _ in range(12))))
    else:
        net = InvertibleSequential(*(AdditiveCoupling(nn.Linear(8, 8), nn.Linear(8, 8), exact=True) for _ in range(12)))
    x = torch.randn(256, 16)
    with unrounded_memory():
        before, after = diagnose(net, x * 1e4), diagnose(net, x)
    assert re.search(r"above all [\d.]+ [KM]iB for elements that are too large.*Scale the input", before.advice[0])
    assert "too large" not in after.advice[0] and ("bits that each converted block" in after.advice[0]) == is_converted
    assert after.peak_bytes["invertible"] < 0.7 * before.peak_bytes["invertible"] and "well served" in after.advice[-1]


def test_a_lone_layer_needs_a_chain_for_a_tolerance():
    layers, x = [Contracting() for _ in range(60)], torch.randn(256, 16)
    assert "on a new `InvertibleSequential` around the layers serves" in diagnose(nn.Sequential(*layers), x).advice[-1]


def test_a_tolerance_that_no_inverse_meets_is_not_advised_and_its_warning_is_not_used_up():
    net, x = chain(16).bfloat16(), torch.randn(256, 16).bfloat16()
    assert "tolerance=1e-5" not in diagnose(net, x).advice[-1]
    net.tolerance = 1e-5
    assert "is of no use within the `tolerance`" in diagnose(net, x).advice[-1]
    with pytest.warns(InversionWarning, match="of no use"):
        net(x).sum().backward()


def test_gradients_that_are_never_finite():
    advice = diagnose(chain(12), torch.randn(256, 16), loss=lambda y: y.sqrt().sum()).advice
    assert "not finite under plain autograd either" in advice[-1]


def test_wrong_gradients_are_named_even_where_plain_autograd_is_the_better_method():
    scale = nn.Parameter(torch.tensor(2.0))
    result = diagnose(lambda x: invertible_checkpoint(lambda x: x * scale, lambda y: y, x), torch.randn(4))
    assert re.match("The gradients are off by 1e.00.* Plain autograd serves", result.advice[-1])


@pytest.mark.parametrize("is_wrong", [False, True])
def test_a_wrong_inverse_is_told_from_drift(is_wrong):
    scale = nn.Parameter(torch.tensor(0.5))

    def model(x):
        for _ in range(32):
            x = invertible_checkpoint(lambda x: x * scale + 1, lambda y: (y + 1 if is_wrong else y - 1) / scale, x)
        return x

    verdict = diagnose(model, torch.randn(256, 16)).advice[-1]
    assert verdict.startswith("The gradients are") and ("test it with `testing.check_module`" in verdict) is is_wrong


def test_an_inverse_that_only_rounds_in_16_bits_is_not_suspected():
    net = chain(48, lambda: nn.Linear(8, 8)).bfloat16()
    verdict = diagnose(net, torch.randn(256, 16).bfloat16()).advice[-1]
    assert verdict.startswith("The gradients are") and "test it with" not in verdict


def test_the_flag_of_the_chain_is_named_too():
    net = chain(10)
    net.invertible = False
    assert "and on any chain around it" in diagnose(net, torch.randn(256, 16)).advice[1]


class Around(InvertibleModule):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def function(self, x):
        return self.inner(x)

    def inverse(self, y):
        return self.inner.inverse(y)


@pytest.mark.parametrize("form", ["layer", "scan"])
def test_a_chain_inside_a_step_is_named_and_the_fix_helps(form):
    inner, x = chain(8), torch.randn(4096, 16)

    def loop(x):
        return scan(lambda x, _: (inner(x), None), lambda x, _: inner.inverse(x), x, steps=2)[0]

    result = diagnose(loop if form == "scan" else InvertibleSequential(*[Around(inner)] * 2), x)
    (name,) = [name for name, each in result.layers.items() if "runs inside a step" in (each.kept or "")]
    assert name.endswith("inner InvertibleSequential")
    assert re.search(f"all that {name} saves.*`InvertibleSequential\\(\\*\\[layer\\] \\* steps\\)`", result.advice[0])
    assert "does not grow" not in result.advice[0] and "Make them, and diagnose it again" in result.advice[-1]
    fixed = diagnose(InvertibleSequential(*[inner] * 2), x)
    assert fixed.peak_bytes["invertible"] < result.peak_bytes["invertible"] / 3


def test_a_stretch_is_not_called_a_step():
    net = mlp(8)

    def loop(a, b, has_inverse=True):
        there, back = (lambda s, _: ((s[1], s[0] + net(s[1])), None)), lambda s, _: (s[1] - net(s[0]), s[0])
        return scan(there, back if has_inverse else None, (a, b), steps=41)[0]

    advice = diagnose(loop, *torch.randn(2, 256, 8)).advice[0]
    assert "for one stretch of" in advice and "fixed budget" in advice and "smaller batch" not in advice
    assert "square root" in diagnose(loop, *torch.randn(2, 256, 8), has_inverse=False).advice[0]


def test_a_direct_call_of_the_inverse_is_named_and_the_fix_helps():
    net, x = chain(8), torch.randn(1024, 16)
    result = diagnose(lambda x: net.inverse(net(x) * 2), x)
    assert re.search(r"above all .* direct calls of `inverse` of net Inv.*`layer.reversed\(\)\(y\)`", result.advice[0])
    fixed = diagnose(lambda x: net.reversed()(net(x) * 2), x)
    assert "direct" not in fixed.advice[0] and fixed.peak_bytes["invertible"] < result.peak_bytes["invertible"] / 2


def test_the_rounding_of_autocasts_cache_is_not_held_against_a_shared_weight():
    net, x = InvertibleSequential(*[AdditiveCoupling(mlp(8), mlp(8))] * 20), torch.randn(64, 16)
    with torch.autocast(x.device.type, torch.bfloat16):
        assert diagnose(net, x).gradient_errors["checkpoint"] < 1e-5
        assert torch.is_autocast_cache_enabled()
