"""A wrong or drifting inverse is noticed, and a failure leaves everything usable."""

import pickle

import pytest
import torch
from blocks import Plain, Subclass, all_forms, assert_same, batch, freeing_forms, loss, stack
from helpers import engine_runs, is_freed, mlp, on_accelerator, overflow_is_reported
from torch import nn

from invtorch import (
    InversionError,
    InversionWarning,
    InvertibleModule,
    InvertibleSequential,
    invertible_checkpoint,
    reuse,
)
from invtorch._engine.checks import fingerprint
from invtorch._engine.checks.fingerprint import Fingerprint
from invtorch._engine.checks.sample import Sample

pytestmark = pytest.mark.usefixtures("checks")


class Skewed(InvertibleModule):
    def __init__(self, skew, **options):
        super().__init__(**options)
        self.skew, self.weight = skew, nn.Parameter(torch.ones(()))

    def function(self, x):
        return x * self.weight

    def inverse(self, y):
        return self.skew(y / self.weight)


def train(layer, shape=(16, 64)):
    x = torch.randn(shape)
    layer(x).sum().backward()
    return x


def test_a_small_error_passes():
    assert not is_freed(train(Skewed(lambda x: x * 1.00009)))


@pytest.mark.parametrize("factor", [1.00012, 1.011, 1.24])
def test_a_moderate_error_warns_once_per_layer(factor):
    layers = Skewed(lambda x: x * factor), Skewed(lambda x: x * factor)
    with pytest.warns(InversionWarning, match=r"Skewed: input 0.*relative error") as caught:
        for layer in layers * 2:
            train(layer)
    assert len(caught) == 2


def test_a_large_error_names_the_layer_the_size_and_the_remedies():
    net = InvertibleSequential(Skewed(torch.clone), Skewed(torch.clone), Skewed(lambda x: x * 1.3))
    with pytest.raises(InversionError, match=r"Skewed \(layer 2\).*30\.0%") as caught:
        train(net)
    for remedy in ("fix the inverse", "`reuse`", "keep_input=True", "exact=True"):
        assert remedy in str(caught.value)


def test_wrong_values_never_reach_the_callers_tensor():
    x = torch.randn(4)
    y = Skewed(torch.neg)(x)
    with pytest.raises(InversionError):
        y.sum().backward()
    with pytest.raises(InversionError, match="fix the inverse"):
        x.clone()


@pytest.mark.parametrize("shape", [(4, 64), (32, 64), (2, 64, 16, 16), (1, 64, 7, 9), (8, 256, 4)])
def test_a_single_wrong_channel_is_noticed(shape):
    for channel in range(0, shape[1], 7):
        with pytest.warns(InversionWarning):
            train(Skewed(lambda x, channel=channel: x.index_fill(1, torch.tensor(channel), 0)), shape)


@pytest.mark.parametrize("size", [7, 1024, 1025, 4096, 100_003, 2**22 + 5])
@pytest.mark.parametrize("error", [torch.ones_like, torch.randn_like])
def test_fingerprints_estimate_the_relative_error(size, error):
    x = torch.randn(size)
    difference = 0.1 * error(x)
    pair = Fingerprint(x), Fingerprint(x + difference)
    fingerprint.fetch(pair)
    assert 0.6 < pair[0].error(pair[1]) / (difference.norm() / x.norm()) < 1.6


@pytest.mark.parametrize("size", [1004, 1005, 1254, 1255, 3000])
def test_a_fingerprint_covers_each_element_of_a_view_and_no_other(size):
    x = torch.ones(size + 2, dtype=torch.float64)
    prints = [Fingerprint((x + change)[1:-1]) for change in torch.eye(size + 2)] + [Fingerprint(x[1:-1])]
    fingerprint.fetch(prints)
    before, *errors, after = (prints[-1].error(each) * size**0.5 for each in prints[:-1])
    assert before == after == 0 and 0.4 < min(errors) < max(errors) < 2.5


def test_an_error_in_any_one_place_of_a_huge_tensor_shows():
    x = torch.ones(2**22 + 9000, dtype=torch.float64)
    for place in (0, 16380, 16381, 2**21, -16382, -16381, -9000, -1):
        wrong = x.clone()
        wrong[place] += 1
        pair = Fingerprint(x), Fingerprint(wrong)
        fingerprint.fetch(pair)
        assert 0.4 < pair[0].error(pair[1]) * len(x) ** 0.5 < 2.5


@pytest.mark.parametrize("rest", [0, 1, 125])
def test_an_error_at_the_very_end_shows_at_every_size(rest):
    for rows in range(5, 150):
        x = torch.ones(251 * rows + rest)
        wrong = torch.cat([x[:-251], 2 * x[-251:]])
        pair = Fingerprint(x), Fingerprint(wrong)
        fingerprint.fetch(pair)
        assert 0.5 < pair[0].error(pair[1]) / ((wrong - x).norm() / x.norm()) < 2


@pytest.mark.parametrize("spoilt", [0, 1])
@pytest.mark.parametrize("scale", [0.01, 1, 100])
def test_the_quick_test_of_samples_passes_nothing_that_the_close_one_would_report(spoilt, scale):
    tensors, verdicts = [scale * torch.randn(4), scale * torch.randn(500)], set()
    for exponent in range(-30, 10):
        others = [each + 1.5**exponent * (index == spoilt) for index, each in enumerate(tensors)]
        fingerprint.fetch([expected := Sample(tensors, [0, 1]), actual := Sample(others, [0, 1])])
        verdicts.add(agrees := expected.agrees_with(actual, 0.01))
        assert expected.error(actual) <= 0.01 or not agrees
    assert verdicts == {True, False}


def test_an_inverse_that_returns_a_lazy_conjugate():
    x = torch.randn(5, dtype=torch.cfloat, requires_grad=True)
    values = x.detach().clone()
    invertible_checkpoint(lambda x: x.conj_physical() * 2, lambda y: (y / 2).conj(), x).abs().sum().backward()
    torch.testing.assert_close((x.detach(), x.grad), (values, 2 * values.sgn()))


@pytest.mark.parametrize("check", [True, False])
@pytest.mark.parametrize(
    ("skew", "message"),
    [
        (lambda x: (x, x), "2 values for 1 positional"),
        (lambda x: x[1:], r"shape \(15, 64\)"),
        (torch.Tensor.double, "float64"),
        (lambda x: None, "a NoneType"),
    ],
)
def test_a_wrong_count_shape_or_dtype(skew, message, check):
    with pytest.raises(InversionError, match=message):
        train(Skewed(skew, check=check))


def test_nan_from_a_finite_output_is_an_error():
    with pytest.raises(InversionError, match="fix the inverse"):
        train(Skewed(torch.log))


@pytest.mark.parametrize("in_chain", [False, True])
def test_check_false_skips_the_values(in_chain):
    layer = InvertibleSequential(Skewed(torch.neg), keep_input=False) if in_chain else Skewed(torch.neg)
    layer.check = False
    torch.manual_seed(1)
    rebuilt = train(layer)
    torch.manual_seed(1)
    assert torch.equal(rebuilt, -torch.randn(16, 64))


def test_an_input_of_zeros_is_no_false_alarm():
    x = torch.zeros(6, 8)
    loss(stack(Subclass, dtype=torch.float32)(x)).backward()
    assert x.abs().max() < 1e-6


class Masked(InvertibleModule):
    """Its inverse is a thousandth off, and it hands a mask on."""

    def function(self, x, mask):
        return 2 * x, mask

    def inverse(self, y, mask):
        return y / 2.002, mask


@pytest.mark.parametrize("chain", [InvertibleSequential, lambda *layers: lambda *args: layers[1](*layers[0](*args))])
@pytest.mark.parametrize("is_learned", [False, True])
def test_a_large_mask_that_is_handed_on_excuses_no_error(chain, is_learned):
    x, mask = torch.randn(4, 8, requires_grad=True), torch.full((4, 8), -1e9, requires_grad=is_learned)
    y, _ = chain(Masked(), Masked())(x * 1, mask * 1)
    with pytest.warns(InversionWarning, match="input 0"):
        y.sum().backward()


def test_reuse_on_other_values_is_an_error():
    def inverse(y):
        reuse(torch.tanh, y)
        return y / 3

    y = invertible_checkpoint(lambda x: x * 3 + 0 * reuse(torch.tanh, x), inverse, batch())
    with pytest.raises(InversionError, match="what the inverse passed to `reuse`"):
        y.sum().backward()


def test_reuse_calls_are_matched_by_value_in_any_order():
    def run(call):
        torch.manual_seed(0)
        f, inputs = mlp(8, nn.Dropout()).double(), (batch(), batch(), batch())
        outputs = call(
            lambda a, b, c: (a + reuse(f, b * 2) - 2 * reuse(f, c * 2), b, c),
            lambda y, b, c: (y - reuse(f, b * 2) + 2 * reuse(f, c * 2), b, c),
            *inputs,
        )
        return torch.autograd.grad(loss(outputs[0]), [*inputs, *f.parameters()])

    torch.testing.assert_close(run(invertible_checkpoint), run(lambda f, _, *args: f(*args)))


@freeing_forms
def test_an_overflow_makes_the_scaler_skip_the_step(form, checks, device):
    net = stack(form, dtype=torch.float32)
    for parameter in net[1].parameters():
        nn.init.constant_(parameter, 1e5)
    weights = [each.clone() for each in net.parameters()]
    optimizer, scaler = torch.optim.SGD(net.parameters(), lr=1), torch.amp.GradScaler(device.type, init_scale=4)
    x = batch(False, torch.float32)
    values = x.clone()
    with torch.autocast(device.type, torch.float16):
        y = net(x)
    assert not y.isfinite().all()
    scaler.scale(y.square().sum()).backward()
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2 and all(map(torch.equal, net.parameters(), weights))
    torch.testing.assert_close(x, values, atol=1e-3, rtol=0)


def test_an_input_is_never_refilled_with_the_nan_of_an_overflow(checks):
    x = torch.ones(3)
    y = invertible_checkpoint(lambda x, c: x * c, lambda y, c: y / c, x, c=torch.tensor(torch.inf, requires_grad=True))
    with overflow_is_reported():
        y.sum().backward()
    if on_accelerator():
        with pytest.raises(InversionError, match="overflowed"):
            x.clone()
    else:
        assert torch.equal(x, torch.ones(3))


FAILURES = {"armed": set()}


class Failing(nn.Module):
    def forward(self, x):
        if self in FAILURES["armed"]:
            raise ZeroDivisionError
        return x


@all_forms
@pytest.mark.parametrize("when", ["forward", "backward"])
def test_an_exception_inside_a_block(form, when):
    def program(net):
        x, failing = batch(), [each for each in net[1].modules() if isinstance(each, Failing)][1]
        values = x.detach().clone()
        if when == "forward":
            FAILURES["armed"].add(failing)
            with pytest.raises(ZeroDivisionError):
                net(x)
        else:
            y = net(x)
            FAILURES["armed"].add(failing)
            if type(net[0]) is not Plain:
                with pytest.raises(ZeroDivisionError) as caught:
                    loss(y).backward()
                assert isinstance(caught.value, InversionError)
        FAILURES["armed"].clear()
        torch.testing.assert_close(x.detach(), values)
        net.zero_grad()
        loss(net(x)).backward()

    assert_same(form, program, subnet=lambda: mlp(4, nn.BatchNorm1d(8), nn.Dropout(), Failing()))


class Coded(Exception):
    def __init__(self, code):
        self.code = code

    def __str__(self):
        return f"code {self.code:d}"


class CodedRuntimeError(RuntimeError):
    def __init__(self, code):
        super().__init__(f"code {code:d}")
        self.code = code


@pytest.mark.parametrize(
    "make",
    [
        lambda: Coded(3),
        lambda: CodedRuntimeError(3),
        lambda: KeyError("gain"),
        lambda: FileNotFoundError(2, "no table"),
        lambda: UnicodeDecodeError("ascii", b"\xff", 0, 1, "no text"),
    ],
)
def test_the_explanation_survives_any_class_of_exception(make):
    def inverse(y):
        raise make()

    original = make()
    with pytest.raises(type(original)) as caught:
        invertible_checkpoint(lambda x: x.sinh(), inverse, batch() * 1).sum().backward()
    assert vars(caught.value) == vars(original)
    for error in caught.value, pickle.loads(pickle.dumps(caught.value)):  # as a pool of processes hands it on
        assert isinstance(error, InversionError)
        assert f"raised {type(original).__name__} when backward replayed it: {original}." in str(error)


def test_drift_is_reported_to_a_read_outside_backward_too(checks):
    x = batch() * 1
    y = invertible_checkpoint(lambda x: x.sinh(), lambda y: 1.01 * y.asinh(), x)
    with pytest.warns(InversionWarning, match="input 0, rebuilt by the inverse"):
        torch.testing.assert_close(x, 1.01 * y.asinh())


def test_autocast_does_not_round_a_fingerprint(device):
    x = torch.randn(64, 64)
    with torch.autocast(device.type, torch.bfloat16):
        inside = Fingerprint(x)
    fingerprint.fetch([inside, outside := Fingerprint(x)])
    assert outside.error(inside) == 0


class Squash(InvertibleModule):
    def function(self, x):
        return x.tanh()

    def inverse(self, y):
        return (y * (1 - 1e-12)).atanh()


class Mask(InvertibleModule):
    def __init__(self):
        super().__init__()
        self.mask = torch.tensor([torch.inf] + 7 * [0])

    def function(self, x):
        return x.sinh() + self.mask

    def inverse(self, y):
        return (y - self.mask).asinh()


def test_an_inf_that_a_later_layer_squashes_is_not_inverted_or_is_named():
    def gradient():
        with engine_runs():
            return torch.autograd.grad(chain(x * 1).sum(), x)

    x, chain = batch() / 2, InvertibleSequential(Mask(), Squash(), keep_input=False)
    if on_accelerator():  # where forward does not know of it
        with pytest.raises(InversionError, match=r"Mask.*an inf or a NaN.*`invertible=False`"):
            gradient()
        chain[0].invertible = False
        with pytest.warns(InversionWarning, match=r"Squash.*cannot be checked.*`keep_input=True`"):
            gradient()
        chain[1].keep_input = True
    torch.testing.assert_close(gradient(), torch.autograd.grad((x.sinh() + chain[0].mask).tanh().sum(), x))


def test_an_input_with_an_inf_is_kept_where_forward_knows_of_it():
    x = Mask().function(batch())
    y = Squash()(x)
    assert is_freed(x) is on_accelerator() and y.isfinite().all()
