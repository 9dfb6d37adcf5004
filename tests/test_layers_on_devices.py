"""The built-in layers under TF32, and what they make the host wait for. The CPU imitates both."""

import contextlib
import functools

import pytest
import torch
from helpers import engine_runs, relative_error
from layers import CASES
from torch.utils._python_dispatch import TorchDispatchMode

import invtorch
from benchmarks.waits import imitated_device
from invtorch import InvertibleSequential
from invtorch._engine import spread
from invtorch.nn import ActNorm, Conv1x1, Glow, InvertibleLinear, _linear

pytestmark = pytest.mark.cpu_only
aten = torch.ops.aten


def in_tf32(x):
    """With 10 bits of mantissa."""
    if x.dtype is torch.complex64:
        return torch.complex(in_tf32(x.real), in_tf32(x.imag))
    if x.dtype is not torch.float32:
        return x
    mantissa, exponent = x.frexp()
    return ((mantissa * 2**11).round() / 2**11).ldexp(exponent)


class RoundedProducts(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.overloadpacket in (aten.mm, aten.bmm, aten.addmm, aten.baddbmm):
            args = (*args[:-2], *map(in_tf32, args[-2:]))
        return operator(*args, **(kwargs or {}))


@contextlib.contextmanager
def tf32():
    torch.set_float32_matmul_precision("high")
    try:
        with RoundedProducts():
            yield
    finally:
        torch.set_float32_matmul_precision("highest")


def chain(build):
    return InvertibleSequential(*(build() for _ in range(24)))


MODELS = {
    "lu": (lambda: chain(lambda: Conv1x1(8)), (4, 8, 5), torch.float32),
    "orthogonal": (lambda: chain(lambda: Conv1x1(8, orthogonal=True)), (16, 8), torch.float32),
    "linear": (lambda: chain(lambda: InvertibleLinear(8, 8)), (16, 8), torch.float32),
    "complex": (lambda: chain(lambda: InvertibleLinear(8, 8, dtype=torch.cfloat)), (16, 8), torch.cfloat),
    "tall": (lambda: InvertibleSequential(*(InvertibleLinear(n, n + 1) for n in range(8, 32))), (16, 8), torch.float32),
    "glow": (lambda: Glow(2, 2, 8, 4), (4, 2, 8, 8), torch.float32),
    "reversed glow": (lambda: Glow(2, 2, 8, 4).reversed(), (4, 2, 8, 8), torch.float32),
}


def gradient_error_under_tf32(name, tf32=tf32):
    build, shape, dtype = MODELS[name]
    net, x = build(), torch.randn(shape, dtype=dtype)
    with torch.no_grad():
        net(x)
        for parameter in net.parameters():
            parameter += 0.01 * torch.randn_like(parameter)

    def gradients():
        y = net(x)
        assert y.dtype is dtype
        found = torch.autograd.grad(y.real.sin().sum(), list(net.parameters()))
        return [torch.view_as_real(each.resolve_conj()) if each.is_complex() else each for each in found]

    with invtorch.disabled():
        expected = gradients()
    with tf32(), engine_runs():
        return relative_error(gradients(), expected)


@pytest.mark.parametrize("name", MODELS)
def test_tf32_leaves_the_gradients_of_float32(name):
    assert gradient_error_under_tf32(name) < 5e-5


def test_a_right_inverse_that_tf32_spoils_is_put_down_to_it():
    turn, x = torch.linalg.qr(torch.randn(8, 8))[0].requires_grad_(), torch.randn(16, 8)
    with tf32():
        expected = torch.autograd.grad(functools.reduce(torch.mm, [turn] * 20, x).sin().sum(), turn)
        with engine_runs(), pytest.warns(invtorch.InversionWarning, match="of no use.*the likely cause is TF32"):
            y = invtorch.scan(lambda x, _: (x @ turn, None), lambda y, _: y @ turn.T, x, steps=20)[0]
            assert relative_error(torch.autograd.grad(y.sin().sum(), turn), expected) < 1e-3


def test_the_imitation_spoils_a_layer_that_does_not_opt_out(monkeypatch):
    monkeypatch.setattr(_linear, "_products_are_rounded", lambda: False)
    assert gradient_error_under_tf32("lu") > 5e-4


@torch.no_grad()
def test_dynamo_traces_the_choice_of_precision():
    layer, x = Conv1x1(3), torch.randn(2, 3)
    compiled = torch.compile(layer, fullgraph=True, backend="eager")
    torch.set_float32_matmul_precision("high")
    try:
        assert torch.equal(compiled(x), layer(x))
        assert "float64" in torch.export.export(layer, (x,), strict=True).graph_module.code
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.skipif(torch.__version__ < (2, 9), reason="the setting is newer")
def test_tf32_is_noticed_when_it_is_set_for_one_backend():
    before, x = torch.backends.cuda.matmul.fp32_precision, torch.ones(1)
    assert _linear.without_tf32(x) is x
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    try:
        assert _linear.without_tf32(x).dtype is torch.float64
    finally:
        torch.backends.cuda.matmul.fp32_precision = before


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_no_layer_waits_for_the_device(name, reverse):
    """With the checks off, so that any wait is the layer's own."""
    case = CASES[name]
    layer, (inputs, context) = case.trained(), case.draw()
    layer.check = False
    if reverse:
        with torch.no_grad():
            layer, inputs = layer.reversed(), spread(layer(*inputs, **context))
    with imitated_device() as waits:
        for _ in range(2):  # the first step may look at a flag or a buffer
            waits.clear()
            result = layer(*(x.clone().requires_grad_() * 1 for x in inputs), logdet=case.is_square, **context)
            outputs = [*spread(result[0]), result[1]] if case.is_square else [result]
            sum(each.square().sum() for each in outputs).backward()
    assert waits == []


@pytest.mark.parametrize("history", ["first batch", "loaded", "eval"])
def test_actnorm_reads_its_flag_at_most_in_its_first_call(history):
    layer, x = ActNorm(3).train(history != "eval"), torch.randn(8, 3)
    if history == "loaded":
        layer.load_state_dict(CASES["actnorm"].trained(torch.float32).state_dict())
    with torch.no_grad(), imitated_device() as waits:
        layer(x)
        first = len(waits)
        layer(x)
    assert len(waits) == first and (first == 0) == (history == "eval")
