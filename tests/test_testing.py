"""The arguments of `invtorch.testing`, and what a check leaves behind."""

import contextlib
import copy
import math

import pytest
import torch
from helpers import mlp, random_state, run_python
from hypothesis import find, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import invtorch
from invtorch.nn import ActNorm, AdditiveCoupling, Glow
from invtorch.testing import check_function, check_module, tensors

FEW = settings(max_examples=15)


def identity(x):
    return x.clone()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int8, torch.bool])
@settings(max_examples=25)
@given(data=st.data())
def test_tensors_keep_to_their_shape_dtype_and_range(dtype, data):
    x = data.draw(tensors((None, 9, None), dtype, 0.1, 3.3))
    assert x.dtype == dtype
    assert 1 <= x.size(0) <= 8 and x.size(1) == 9 and 1 <= x.size(2) <= 4
    assert x.double().min() >= 0.1 and x.double().max() <= 3.3


@pytest.mark.parametrize("value", [-10, 0, 10])
def test_tensors_reach_zero_and_the_bounds(value):
    x = find(tensors((None, 3)), lambda x: bool((x == value).any() and x.any()))
    assert x.shape == (1, 3) and x.count_nonzero() == 1


@pytest.mark.parametrize("shape", [(), (0, 3), (4, 3, 32, 32)])
@settings(max_examples=5)
@given(data=st.data())
def test_tensors_of_any_size(shape, data):
    assert data.draw(tensors(shape)).shape == shape


def test_sizes_are_independent_outside_a_check():
    first, second = find(st.tuples(tensors((None,)), tensors((None,))), lambda pair: len(pair[0]) != len(pair[1]))
    assert {len(first), len(second)} == {1, 2}


def test_inputs_and_context_share_their_sizes():
    seen, weight = set(), torch.rand(2, requires_grad=True)

    def shift(a, b, *, shaped, drawn, power, fixed, dims, sign=1):
        seen.add((len(a), len(b), len(shaped), len(drawn)))
        assert dims == (0, 1) and power in (1, 2) and torch.equal(fixed.float(), weight)
        return a + sign * (shaped**power + drawn) * fixed, b * 1

    context = {"shaped": (None, 2), "drawn": tensors((None, 1)), "power": st.integers(1, 2)}
    context |= {"fixed": weight, "dims": (0, 1)}
    check_function(
        shift,
        lambda *y, **c: shift(*y, **c, sign=-1),
        (None, 2),
        tensors((None, 3)),
        context=context,
        settings=settings(max_examples=25),
    )
    assert seen == {(size,) * 4 for size in range(1, 9)}
    assert weight.grad is None


def test_a_conditional_flow_passes():
    flow = Glow(1, levels=1, steps=1, hidden=4, cond_channels=2, dims=1)
    check_module(flow, (None, 1, 2), context={"cond": (None, 2)}, settings=FEW)


def test_a_failure_shows_every_input_and_the_context():
    with pytest.raises(AssertionError, match=r"(?s)input 1 back.*input 0, .*input 1, .*gain:\n +2$"):
        context = {"gain": st.integers(1, 5)}
        check_function(lambda a, b, gain: (a, b * gain), lambda a, b, gain: (a, b), (1,), (1,), context=context)


def test_the_range_is_honoured():
    check_function(torch.square, torch.sqrt, (None, 2), min_value=0, settings=FEW)
    check_function(torch.square, lambda y: -y.sqrt(), (None, 2), max_value=0, settings=FEW)
    with pytest.raises(AssertionError, match="square breaks the round-trip law"):
        check_function(torch.square, torch.sqrt, (None, 2))


@pytest.mark.parametrize(("inverse", "wider"), [(lambda y: y + 1e-3, "atol"), (lambda y: y * 1.001, "rtol")])
def test_the_tolerances_are_honoured(inverse, wider):
    check_function(identity, inverse, (None, 2), settings=FEW, **{wider: 1e-2})
    with pytest.raises(AssertionError, match="round-trip"):
        check_function(identity, inverse, (None, 2), settings=FEW)


def test_the_settings_are_honoured():
    def count(examples):
        seen = set()
        check_function(identity, lambda y: seen.add(repr(y)) or y, (3,), settings=settings(max_examples=examples))
        return len(seen)

    assert count(3) <= 3 < count(30)


def test_integer_inputs():
    integers = tensors((None, 2), torch.int64)
    check_function(lambda x: x * 2, lambda y: y // 2, integers, settings=FEW)
    with pytest.raises(AssertionError, match="round-trip"):
        check_function(lambda x: x // 2, lambda y: y * 2, integers)


def test_a_closure_is_widened_and_put_back():
    linear = nn.Linear(2, 2, bias=False)
    weight = linear.weight = nn.Parameter(torch.tensor([[1, 1], [1, 1.0001]]))
    check_function(linear, lambda y: y @ linear.weight.inverse().T, (None, 2), settings=FEW)
    assert linear.weight is weight and weight.dtype == torch.float32 and weight.grad is None


@pytest.mark.parametrize("shape", [(None, 4), (None, 5)], ids=["passes", "fails"])
def test_the_module_is_left_as_it_was(shape):
    coupling = AdditiveCoupling(mlp(2, nn.BatchNorm1d(4), nn.Dropout()), mlp(2).eval())
    model = invtorch.InvertibleSequential(ActNorm(4), coupling)
    twin, parameters = copy.deepcopy(model), list(model.parameters())
    parameters[0].grad = torch.ones(4)
    random = random_state()
    with pytest.raises(AssertionError) if 5 in shape else contextlib.nullcontext():
        check_module(model, shape, settings=FEW)
    assert torch.equal(random_state(), random) and torch.get_default_dtype() == torch.float32
    assert all(now is before for now, before in zip(model.parameters(), parameters, strict=True))
    assert parameters[0].grad.tolist() == [1] * 4 and all(each.grad is None for each in parameters[1:])
    assert [each.training for each in model.modules()] == [each.training for each in twin.modules()]
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), atol=0, rtol=0)
    x = torch.randn(6, 4)
    assert torch.equal(model[0](x.clone()), twin[0](x.clone()))  # both have yet to see their first batch


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, invtorch.disabled])
def test_gradients_are_checked_in_any_mode(mode):
    def function(a, b):
        return a + invtorch.reuse(torch.cos, b * 1), b * 1

    with mode(), pytest.raises(AssertionError, match="gradient law"):
        check_function(function, lambda a, b: (a - invtorch.reuse(torch.cos, -b), b), (1,), (1,), settings=FEW)


@settings(max_examples=2, suppress_health_check=[])
@given(st.integers(1, 3))
def test_within_a_given_test(width):
    check_function(torch.sinh, torch.asinh, (None, width), settings=FEW)
    with pytest.raises(AssertionError, match=rf"shape \(7, {width}\)"):
        check_function(identity, lambda y: y + (len(y) == 7), (None, width))


def test_a_batch_that_is_always_too_small_fails():
    with pytest.raises(AssertionError, match="more than 1 value"):
        check_module(AdditiveCoupling(nn.BatchNorm1d(2)), (1, 4), settings=FEW)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: tensors(4), TypeError, "A shape is"),
        (lambda: tensors((-1, 4)), TypeError, "A shape is"),
        (lambda: tensors((4,), torch.complex64), TypeError, "`dtype` must be"),
        (lambda: tensors((4,), min_value=11), ValueError, "min_value <= max_value"),
        (lambda: tensors((4,), torch.int32, 0.2, 0.8), ValueError, "has no value"),
        (lambda: check_module(ActNorm(4)), TypeError, "Give a shape"),
        (lambda: check_module(ActNorm(4), torch.ones(2, 4)), TypeError, "A shape is"),
        (lambda: check_module(ActNorm(4), (2, 4), atol=-1), ValueError, "Tolerances"),
        (lambda: check_module(ActNorm(4), (2, 4), settings={}), TypeError, "hypothesis.settings"),
        (lambda: check_module(nn.ReLU(), (2, 4)), TypeError, "`inverse` method"),
        (lambda: check_module(AdditiveCoupling(nn.LazyLinear(2)), (2, 4)), ValueError, "lazy"),
        (lambda: check_function(torch.exp, (2, 4)), TypeError, "its inverse"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_hypothesis_is_needed_only_here():
    code = """
        import sys, invtorch
        assert "hypothesis" not in sys.modules
        sys.modules["hypothesis"] = None
        import invtorch.testing
    """
    assert "`pip install hypothesis`" in run_python("-c", code).stderr.splitlines()[-1]


def test_a_boolean_stream_is_checked():
    masks = tensors((None, 3), torch.bool)
    check_function(lambda x, mask: (2 * x, ~mask), lambda y, mask: (y / 2, ~mask), (None, 3), masks, settings=FEW)
    with pytest.raises(AssertionError, match="does not give input 1 back"):
        check_function(lambda x, mask: (2 * x, ~mask), lambda y, mask: (y / 2, mask), (None, 3), masks, settings=FEW)


def test_a_layers_own_assertion_is_the_cause():
    def function(x):
        assert x.ndim == 4
        return 2 * x

    with pytest.raises(AssertionError, match="It raised AssertionError") as caught:
        check_function(function, lambda y: y / 2, (None, 3), settings=FEW)
    assert type(caught.value.__cause__) is AssertionError


@pytest.mark.cpu_only
def test_the_log_determinant_of_a_complex_layer_is_checked():
    class CountsOnce(invtorch.InvertibleModule):
        def function(self, x):
            return 2j * x.conj()

        def inverse(self, y):
            return (y / 2j).conj()

        def log_det(self, x):
            return torch.full((len(x),), 3 * math.log(2))

    inputs = tensors((None, 3, 2)).map(torch.view_as_complex)
    check_module(invtorch.InvertibleLinear(3, 3, dtype=torch.complex64), inputs, settings=FEW)
    with pytest.raises(AssertionError, match=r"log-determinant.* is 2\.079\d*, not 4\.158"):
        check_module(CountsOnce(), inputs, settings=FEW)


class WithoutFloat64(TorchDispatchMode):
    """Refuses float64 except on the CPU, as Apple's MPS does."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.dtype is torch.float64 and not result.is_cpu:
            raise TypeError("This device has no float64.")
        return result


def test_a_device_without_float64(device):
    if device.type == "cpu":
        pytest.skip("the CPU has float64")

    class Wrong(AdditiveCoupling):
        def inverse(self, y):
            return y.clone()

    with WithoutFloat64():
        check_module(AdditiveCoupling(mlp(2)), (None, 4), settings=FEW)
        with pytest.raises(AssertionError, match="does not give input 0 back"):
            check_module(Wrong(mlp(2)), (None, 4), settings=FEW)
