"""Backward and the optimizer inside `torch.compile`, and compiled autograd."""

import warnings

import pytest
import torch
from blocks import Plain, Subclass, assert_same, batch, freeing_forms, loss, stack
from helpers import engine_runs, gradients, is_freed

from invtorch import InversionError, InversionWarning, InvertibleSequential
from invtorch.nn import AdditiveCoupling

# PyTorch's compilers use deprecated parts of PyTorch, and read `.grad` of the activations that they trace.
pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:The .grad attribute of a Tensor"),
    pytest.mark.usefixtures("checks"),
]


@pytest.fixture
def traced(monkeypatch):
    """The names of the engine's functions that Dynamo has begun to compile."""
    torch.compiler.reset()
    names, compile_frame = set(), torch._dynamo.convert_frame._compile

    def spy(code, *args, **kwargs):
        if "_engine" in code.co_filename:
            names.add(code.co_name)
        return compile_frame(code, *args, **kwargs)

    monkeypatch.setattr(torch._dynamo.convert_frame, "_compile", spy)
    return names


def compiled(function):
    return torch.compile(function, backend="aot_eager")


def test_forward_and_backward_inside_one_compiled_function(traced):
    net, oracle, x = InvertibleSequential(*stack(AdditiveCoupling)), stack(Plain), batch()
    oracle.load_state_dict(net.state_dict())
    with engine_runs():
        compiled(lambda x: loss(net(x)).backward())(x)
    loss(oracle(x)).backward()
    torch.testing.assert_close(gradients(net), gradients(oracle))
    assert traced == {"outside_graph", "_subnetwork"}


@freeing_forms
@pytest.mark.parametrize("retain_graph", [False, True])
def test_backward_inside_a_compiled_function_refills_the_input(form, retain_graph, traced):
    def program(net):
        x = 2 * batch()
        result = loss(net(x))
        assert is_freed(x) or type(net[0]) is Plain
        compiled(lambda: result.backward(retain_graph=retain_graph))()
        assert not is_freed(x)
        return x

    assert_same(form, program)
    assert not traced


def test_a_compiled_optimizer_rebuilds_a_freed_tensor_first(traced):
    net, values = stack(Subclass), batch(requires_grad=False)
    optimizer = torch.optim.SGD(net.parameters(), lr=1)
    step = compiled(lambda: optimizer.step())
    loss(net(values.clone())).backward()
    step()  # which is compiled while nothing is freed
    for _ in range(2):
        net(x := values.clone())
        assert is_freed(x)
        step()
        torch.testing.assert_close(x, values)
    assert all("_before_step" in name for name in traced)


@pytest.fixture
def compiled_autograd(no_warning_so_far):
    """Backward runs as the graph that it has captured. To compile that too would take a minute."""
    warnings.filterwarnings("ignore", "Compiled autograd holds on")
    torch.compiler.reset()
    with torch._dynamo.compiled_autograd._enable(lambda graph: graph):
        yield


def off_by(factor):
    class Off(Subclass):
        def inverse(self, y):
            return factor * super().inverse(y)

    return Off


@freeing_forms
def test_compiled_autograd_gives_plain_gradients_and_refills_the_input(form, compiled_autograd):
    def program(net):
        loss(net(x := 2 * batch())).backward()
        assert not is_freed(x)
        return x

    assert_same(form, program)


def test_compiled_autograd_says_once_that_it_saves_no_memory(compiled_autograd):
    net = stack(Subclass)
    with pytest.warns(InversionWarning, match="compiled_autograd = False") as caught:
        loss(net(batch())).backward()  # The capture reads this freed leaf, and so starts the replays.
    with warnings.catch_warnings(record=True) as later:
        warnings.simplefilter("always", InversionWarning)
        loss(net(batch())).backward()
    caught = [*caught, *later]
    assert [each.category for each in caught].count(InversionWarning) == 1


def test_compiled_autograd_reports_a_wrong_inverse(compiled_autograd):
    with pytest.raises(InversionError, match="rebuilt by the inverse"):
        loss(InvertibleSequential(*stack(off_by(2), depth=2))(batch())).backward()


def test_compiled_autograd_reports_drift(compiled_autograd):
    with pytest.warns(InversionWarning, match="differs from forward's"):
        loss(InvertibleSequential(*stack(off_by(1.005), depth=2))(batch())).backward()


def test_compiled_autograd_mends_drift(compiled_autograd):
    def program(net):
        chain = net if type(net[0]) is Plain else InvertibleSequential(*net, tolerance=1e-9)
        loss(chain(batch())).backward()

    assert_same(off_by(1.005), program, depth=6)


def test_compiled_autograd_warns_that_it_loses_second_derivatives(compiled_autograd):
    x = batch()
    with pytest.warns(InversionWarning) as caught:
        torch.autograd.grad(loss(stack(Subclass)(x)), x, create_graph=True)
    assert sum("second derivatives" in str(each.message) for each in caught) == 1
