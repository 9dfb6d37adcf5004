"""Whatever the shape of the graph and of the backward passes, and whatever is changed in place."""

import copy
import pickle

import pytest
import torch
from blocks import Closure, Plain, Subclass, all_forms, assert_same, batch, freeing_forms, loss, stack
from helpers import engine_runs, gradients, is_freed, mlp
from torch import nn
from torch.autograd import forward_ad

import invtorch
from invtorch import InversionError, InversionWarning, invertible_checkpoint


def no_input_gradient(net):
    loss(net(batch(requires_grad=False))).backward()


def leaf_input(net):
    x = batch()
    loss(net(x)).backward()
    return x, x.grad


def backward_in_inference_mode(net):
    x = batch()
    total = loss(net(x))
    with torch.inference_mode():
        total.backward()
        assert torch.is_inference_mode_enabled()
    return x + 0, x.grad


def view_made_without_gradients(net):
    x = batch()
    with torch.no_grad():
        view = x[:]
    loss(net(view)).backward()


def frozen_layers(net):
    net[0].requires_grad_(False)
    net[2].requires_grad_(False)
    no_input_gradient(net)


def three_backwards(net):
    value = loss(net(batch()))
    for retain in (True, True, False):
        value.backward(retain_graph=retain)


def autograd_grad(net):
    x = batch()
    return torch.autograd.grad(loss(net(x)), [x, *net.parameters()])


def backward_to_inputs(net):
    x = batch()
    loss(net(x)).backward(inputs=[x, *net[1].parameters()])
    return x.grad


def gradient_penalty(net):
    x = batch()
    y = net(x)
    (slope,) = torch.autograd.grad(loss(y), x, create_graph=True)
    (slope.square().sum() + y.sum()).backward()
    return x.grad


def several_losses(net):
    h, total = batch(), 0
    for block in net:
        h = block(h)
        total = total + loss(h)
    total.backward()


def loss_from_the_middle(net):
    h = net[0](batch())
    value = h.sum()
    net[1:](h)
    del h
    value.backward()


def later_half_then_earlier_half(net):
    h = net[0](batch())
    (slope,) = torch.autograd.grad(loss(net[1:](h)), h)
    h.backward(slope)


def interleaved_chains(net):
    a, b = batch(), batch()
    for block in net:
        a, b = block(a), block(b)
    loss(a).backward(retain_graph=True)
    loss(a * b).backward()


def hooks_on_a_freed_tensor(net):
    h, seen = batch() * 2, []
    y = net(h)
    h.retain_grad()
    h.register_hook(seen.append)
    loss(y).backward()
    return seen, h.grad


def batched_gradients(net):
    return torch.autograd.functional.jacobian(net, batch(), vectorize=True)


def forward_mode(net):
    def derivative(x):
        with forward_ad.dual_level():
            y, tangent = forward_ad.unpack_dual(net(forward_ad.make_dual(x, x.cos())))
        loss(y).backward()
        return tangent

    return derivative


def copied_between_forward_and_backward(net):
    y, x = net(batch()), batch()
    copies = copy.deepcopy(net), pickle.loads(pickle.dumps(net))
    loss(y).backward()
    for each in copies:
        loss(each(x)).backward()
    return [gradients(each) for each in copies]


def module_backward_hooks(net):
    seen = []
    for block in net:
        block.register_full_backward_hook(lambda module, inputs, outputs: seen.append(inputs[0]))
    loss(net(batch())).backward()
    return seen


def backward_under_disabled(net):
    y = net(batch())
    with invtorch.disabled():
        loss(y).backward()


@all_forms
@pytest.mark.parametrize(
    "program",
    [
        no_input_gradient,
        leaf_input,
        view_made_without_gradients,
        frozen_layers,
        three_backwards,
        autograd_grad,
        backward_to_inputs,
        gradient_penalty,
        several_losses,
        loss_from_the_middle,
        later_half_then_earlier_half,
        interleaved_chains,
        hooks_on_a_freed_tensor,
        batched_gradients,
        copied_between_forward_and_backward,
        module_backward_hooks,
        backward_under_disabled,
        backward_in_inference_mode,
    ],
)
def test_program(form, program, device):
    assert_same(form, program)


@all_forms
@pytest.mark.parametrize("way", ["is_grads_batched", "torch.vmap"])
@pytest.mark.parametrize("is_nested", [False, True])
def test_batched_gradients_through_dropout(form, way, is_nested, device):
    def run(form):
        def subnet():
            return form(mlp(2, nn.Dropout()), mlp(2)) if is_nested else mlp(4, nn.Dropout())

        torch.manual_seed(0)
        net, x = stack(form, subnet=subnet), batch()
        y, rows = net(x), torch.randn(3, 6, 8, dtype=torch.float64)
        if way == "is_grads_batched":
            return torch.autograd.grad(y, x, rows, is_grads_batched=True), torch.rand(3)
        return torch.vmap(lambda row: torch.autograd.grad(y, x, row))(rows), torch.rand(3)

    with engine_runs():
        actual = run(form)
    torch.testing.assert_close(actual, run(Plain), rtol=1e-9, atol=1e-9)


class Conditioned(nn.Linear):
    def forward(self, x, cond, mask, nothing, count, thing):
        return (super().forward(x) * cond["scale"]).masked_fill(mask, 0).tanh() * count * thing.real


def with_context(net, **context):
    h = batch()
    for block in net:
        h = block(h, mask=torch.rand(6, 4) < 0.3, nothing=None, count=2, thing=0.5 + 1j, **context)
    return loss(h)


@all_forms
def test_context_of_every_kind(form):
    def program(net):
        source = torch.randn(4, dtype=torch.float64, requires_grad=True)
        with_context(net, cond={"scale": source.sin()}).backward()
        return source.grad

    assert_same(form, program, subnet=lambda: Conditioned(4, 4))


@all_forms
@pytest.mark.parametrize("inner", [invtorch.nn.AdditiveCoupling, Subclass, Closure])
def test_nested_blocks(form, inner):
    def run(form, inner):
        torch.manual_seed(0)
        net = stack(form, subnet=lambda: inner(mlp(2, nn.Dropout()), mlp(2, nn.BatchNorm1d(4))))
        no_input_gradient(net)
        return gradients(net), list(net.buffers())

    torch.testing.assert_close(run(form, inner), run(Plain, Plain))


@all_forms
def test_a_subnetwork_that_takes_gradients_itself(form):
    class Force(nn.Linear):
        def forward(self, x):
            with torch.enable_grad():
                x = x if x.requires_grad else x.detach().requires_grad_()
                return torch.autograd.grad(super().forward(x).tanh().sum(), x, create_graph=True)[0]

    assert_same(form, leaf_input, subnet=lambda: Force(4, 4))


@pytest.mark.parametrize("keep_input", [False, True])
def test_a_gradient_through_reuse_names_the_fix(keep_input):
    energy = nn.Sequential(nn.Linear(4, 4), nn.Tanh())

    @torch.enable_grad()
    def force(q):
        q = q if q.requires_grad else q.detach().requires_grad_()
        return torch.autograd.grad(invtorch.reuse(energy, q).sum(), q, create_graph=True)[0]

    def kick(force, q, p):
        directions = lambda q, p: (q, p + force(q)), lambda q, p: (q, p - force(q))
        return invtorch.invertible_checkpoint(*directions, q * 1, p * 1, keep_input=keep_input)[1].square().sum()

    q, p = torch.randn(3, 4, requires_grad=True), torch.randn(3, 4)
    with pytest.raises(invtorch.InversionError, match=r"move `autograd\.grad` into the function"):
        kick(force, q, p).backward()
    leaves = [q, *energy.parameters()]
    with engine_runs():
        actual = torch.autograd.grad(kick(lambda q: invtorch.reuse(force, q), q, p), leaves)
    torch.testing.assert_close(actual, torch.autograd.grad((p + force(q)).square().sum(), leaves))


@all_forms
@pytest.mark.parametrize(
    "transform",
    [
        lambda net: torch.func.grad(lambda x: loss(net(x))),
        torch.func.jacrev,
        forward_mode,
        lambda net: lambda x: torch.vmap(net)(x[None]),
    ],
)
@pytest.mark.filterwarnings("ignore:`torch.jit.script`")
def test_torch_func_runs_plain_with_one_warning(form, transform, no_warning_so_far):
    with pytest.warns(InversionWarning, match="torch.func") as caught:
        assert_same(form, lambda net: transform(net)(batch()), fallback=True)
    assert [each.category for each in caught].count(InversionWarning) == 1


@pytest.mark.parametrize("keep_input", [False, True])
def test_reuse_on_a_view_made_without_gradients(keep_input):
    f, x = mlp(8).double(), batch()
    with torch.no_grad():
        b = x[:]
    expected = torch.autograd.grad(loss(x + f(b)), list(f.parameters()))
    y, _ = invtorch.nn.AdditiveCoupling(f, keep_input=keep_input)(x * 1, b)
    torch.testing.assert_close(torch.autograd.grad(loss(y), list(f.parameters())), expected)


def test_the_comparison_fails_if_the_engine_does_not_run():
    with invtorch.disabled(), pytest.raises(AssertionError, match="the engine did not do the work"):
        assert_same(Subclass, leaf_input)
    with pytest.raises(AssertionError, match="expected to fall back"):
        assert_same(Subclass, leaf_input, fallback=True)


def test_a_second_backward_is_refused_as_in_plain_autograd():
    value = loss(stack(Subclass)(batch()))
    value.backward()
    with pytest.raises(RuntimeError, match="a second time"):
        value.backward()


# Changes in place


@freeing_forms
@pytest.mark.parametrize("where", [0, 2])
def test_an_output_changed_in_place_is_an_error(form, where):
    h = batch()
    for index, block in enumerate(stack(form)):
        h = block(h)
        h = h.relu_() if index == where else h
    with pytest.raises(InversionError, match=r"an output was modified.*out-of-place"):
        loss(h).backward()


def test_an_output_changed_after_a_gradient_of_it_is_an_error_in_double_backward():
    weight = torch.tensor(0.5, requires_grad=True)

    def coupling(x, sign=1):
        kept, moved = x.chunk(2, 1)
        return torch.cat([kept, moved + sign * invtorch.reuse(torch.mul, kept, weight).tanh()], 1)

    y = invtorch.invertible_checkpoint(coupling, lambda y: coupling(y, -1), batch())
    (gradient,) = torch.autograd.grad(y.sum(), weight, create_graph=True)
    y.detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        gradient.backward()


@all_forms
@pytest.mark.parametrize("name", ["weight", "bias"])
def test_a_parameter_changed_in_place_is_an_error(form, name):
    net = stack(form)
    y = net(batch())
    with torch.no_grad():
        next(each for key, each in net[1].named_parameters() if key.endswith(name)).add_(1e-4)
    with pytest.raises(InversionError, match="was modified by an inplace operation"):
        loss(y).backward()


@all_forms
def test_context_changed_in_place_is_an_error(form):
    scale = torch.ones(4, dtype=torch.float64)
    value = with_context(stack(form, subnet=lambda: Conditioned(4, 4)), cond={"scale": scale})
    scale += 1e-4
    with pytest.raises(InversionError, match="was modified by an inplace operation"):
        value.backward()


def test_a_tensor_in_a_closure_changed_in_place_is_an_error():
    shift = torch.zeros(6, 8)
    y = invertible_checkpoint(lambda x: (x + shift).sinh(), lambda y: y.asinh() - shift, batch())
    shift += 1e-4
    with pytest.raises(InversionError, match="`shift`"):
        loss(y).backward()


def test_a_function_that_changes_its_input_runs_as_plain_autograd():
    x = batch()
    h = x * 1
    y = invertible_checkpoint(lambda h: h.mul_(2).sinh(), lambda y: y.asinh() / 2, h)
    assert not is_freed(h)
    y.sum().backward()
    torch.testing.assert_close((h, x.grad), (2 * x, 2 * (2 * x).cosh()))


def test_a_saved_tensor_changed_inside_the_function_is_refused_as_in_plain_autograd():
    y = invertible_checkpoint(lambda x: x.exp().add_(1), lambda y: (y - 1).log(), batch())
    with pytest.raises(InversionError, match="a tensor that backward needs was modified"):
        y.sum().backward()


def test_an_inverse_that_changes_the_output_is_an_error():
    y = invertible_checkpoint(torch.sinh, torch.Tensor.asinh_, batch())
    with pytest.raises(InversionError, match="the inverse changed its argument in place"):
        y.sum().backward()


def test_an_inverse_may_work_in_place_on_what_reuse_returns():
    b = batch()
    function = lambda a, b: (b, a + invtorch.reuse(torch.tanh, b))  # noqa: E731
    _, y = invertible_checkpoint(function, lambda b, y: (invtorch.reuse(torch.tanh, b).neg_().add_(y), b), batch(), b)
    y.sum().backward()
    torch.testing.assert_close(b.grad, 1 - b.tanh().square())


def test_a_layer_that_changes_the_output_of_the_one_before_in_its_chain():
    class InPlace(invtorch.InvertibleModule):
        def function(self, x):
            return x.mul_(2)

        def inverse(self, y):
            return y / 2

    y = invtorch.InvertibleSequential(Subclass(mlp(4), mlp(4)), InPlace(), keep_input=False).double()(batch())
    with pytest.raises(InversionError, match=r"Subclass.*an output.*modified"):
        loss(y).backward()
