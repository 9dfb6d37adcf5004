"""A replay's tensors are more than their values: which of them are one object, their attributes, their layout."""

import functools
import weakref

import pytest
import torch
from blocks import Plain, Rerun, Subclass, all_forms, assert_same, batch, loss
from helpers import engine_runs, mlp
from hypothesis import settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from invtorch import (
    InversionError,
    InvertibleModule,
    InvertibleSequential,
    convert,
    diagnose,
    disabled,
    invertible_checkpoint,
    reuse,
    scan,
)
from invtorch.nn import AdditiveCoupling
from invtorch.testing import check_module

not_simulated = pytest.mark.not_simulated("sparse and nested tensors")
compiles = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:The .grad attribute of a Tensor")


def gradients_of(program, make, *arguments):
    torch.manual_seed(0)
    module, x = make().double(), torch.randn(6, 2, 4, dtype=torch.float64, requires_grad=True)
    loss(program(module, x, *arguments)).backward()
    return x.grad, [each.grad for each in module.parameters()]


def assert_like_plain(program, make, ours, plain, tolerance=1e-12):
    """`program` takes `ours` as its last argument to use the engine, and `plain` for plain autograd."""
    with engine_runs():
        actual = gradients_of(program, make, ours)
    torch.testing.assert_close(actual, gradients_of(program, make, plain), rtol=tolerance, atol=tolerance)


# One tensor in several places


def call_plainly(function, inverse, *args, keep_input=False, **context):
    return function(*args, **context)


def added(f):
    """A function and its inverse, which add `f` of all other arguments to the first."""
    return (
        lambda x, *rest, **context: (x + f(*rest, **context)[0], *rest),
        lambda y, *rest, **context: (y - f(*rest, **context)[0], *rest),
    )


REPEATS = {
    "all three": lambda call, f, x, m: call(f, None, m, m, m, keep_input=True),
    "two of three": lambda call, f, x, m: call(f, None, x, m, m, keep_input=True),
    "two keywords": lambda call, f, x, m: call(f, None, x, key=m, value=m, keep_input=True),
    "input and keywords": lambda call, f, x, m: call(f, None, m, key=m, value=m, keep_input=True),
    "handed on": lambda call, f, x, m: call(*added(f), x, m, m, m),
    "reused": lambda call, f, x, m: call(*added(functools.partial(reuse, f)), x, m, key=m, value=m),
}


@pytest.mark.parametrize("needs_grad", [True, False])
@pytest.mark.parametrize("name", REPEATS)
def test_attention_sees_which_of_its_arguments_are_one_tensor(name, needs_grad):
    def program(attention, x, call):
        return REPEATS[name](call, attention, x.sin(), x.cos() if needs_grad else x.detach().cos())[0] * x

    make = functools.partial(nn.MultiheadAttention, 4, 2)
    assert_like_plain(program, make, ours=invertible_checkpoint, plain=call_plainly)


class Twice(InvertibleModule):
    def function(self, x):
        return (y := x.sinh()), y

    def inverse(self, y, _):
        return y.asinh()


class Attending(InvertibleModule):
    def __init__(self, call):
        super().__init__()
        self.attention, self.call = nn.MultiheadAttention(4, 2), call

    def function(self, key, value):
        return key, value, self.call(self.attention, key.cos(), key, value)[0]

    def inverse(self, key, value, _):
        return key, value


@pytest.mark.parametrize("call", [lambda f, *args: f(*args), reuse], ids=["directly", "reused"])
def test_attention_sees_that_the_layer_before_returned_one_tensor_twice(call):
    def program(chain, x, is_plain):
        return (chain[1].function(*chain[0].function(x)) if is_plain else chain(x * 1))[2]

    def make():
        return InvertibleSequential(Twice(), Attending(call), keep_input=False)

    assert_like_plain(program, make, ours=False, plain=True)


def test_an_argument_that_is_also_held_is_named_as_a_cause():
    attention, memory = nn.MultiheadAttention(4, 2), torch.randn(6, 2, 4)
    y, _ = invertible_checkpoint(
        lambda x, key: attention(x, key, memory), None, memory + 1, key=memory, keep_input=True
    )
    with pytest.raises(InversionError, match="pass it as an argument in both places"):
        y.sum().backward()


def test_a_parameter_that_is_passed_and_held_gets_no_hook_from_a_replay():
    def program(f, x, call):
        def function(x, weight):
            weight.register_hook(lambda gradient: 2 * gradient)
            return (x @ weight + f(x)).sin()

        return call(function, None, x * 1, weight=f.weight, keep_input=True)

    make = functools.partial(nn.Linear, 4, 4)
    assert_like_plain(program, make, ours=invertible_checkpoint, plain=call_plainly)


class CrossAttention(nn.MultiheadAttention):
    def __init__(self):
        super().__init__(4, 2)

    def forward(self, x, key, value):
        return super().forward(x.view(6, -1, 4), key, value)[0].view_as(x)


@all_forms
def test_one_memory_as_key_and_value(form, device):
    def program(net):
        x = y = batch()
        memory = x[:5, None, :4].sin()
        for layer in net:
            y = layer(y * 1, key=memory, value=memory)
        loss(y).backward()
        return x.grad

    assert_same(form, program, subnet=CrossAttention)


class Comparing(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)

    def forward(self, x, key, value):
        return super().forward(x * key if x is key else x + key).tanh() * (2 if key is value else 3)


@compiles
@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.view_as(x), lambda x: torch.cat([x, x])[:6]])
def test_a_stream_that_is_context_too(view, is_compiled):
    def program(pair, x, is_plain):
        f, g = pair
        x = view(x.sin())
        if is_plain:
            y = x + f(x, x, x)
            return y * (x + g(y, x, x))
        f, g = (torch.compile(each, backend="eager") for each in pair) if is_compiled else pair
        return torch.mul(*AdditiveCoupling(f, g)(x, x, key=x, value=x))

    def make():
        return nn.ModuleList([Comparing(), Comparing()])

    torch.compiler.reset()
    assert_like_plain(program, make, ours=False, plain=True)


@compiles
@pytest.mark.parametrize("makes_two_views", [False, True])
def test_compiled_code_gets_one_view_three_times(makes_two_views):
    def program(f, x, is_plain):
        g = f if is_plain else torch.compile(f, backend="aot_eager")

        def function(x):
            a, b = x.chunk(2)
            return torch.cat([a + reuse(g, b, b, value=b), b])

        def inverse(y):
            a, b = y.chunk(2)
            return torch.cat([a - reuse(g, b, b, value=y[3:] if makes_two_views else b), b])

        return function(x.sin()) if is_plain else invertible_checkpoint(function, inverse, x.sin())

    torch.compiler.reset()
    assert_like_plain(program, Comparing, ours=False, plain=True)


class Levels(Comparing):
    def forward(self, x, key, levels):
        return super().forward(x, key, levels[-1]) * levels[0]


@compiles
@pytest.mark.parametrize("container", [list, tuple, lambda levels: {0: levels[0], -1: levels[1]}])
def test_compiled_code_gets_a_view_by_keyword_and_in_a_container(container):
    def program(f, x, is_plain):
        key = x.tanh().view_as(x)
        context = {"key": key, "levels": container([x.exp(), key])}
        if is_plain:
            return x.sin() + f(x.cos(), **context)
        return AdditiveCoupling(torch.compile(f, backend="aot_eager"))(x.sin(), x.cos(), **context)[0]

    torch.compiler.reset()
    assert_like_plain(program, Levels, ours=False, plain=True)


def test_backward_lets_go_of_a_tensor_that_was_given_in_several_places():
    f, x = Comparing(), torch.randn(6, 4, requires_grad=True).sin()
    storage = weakref.ref(x.untyped_storage())
    with engine_runs():
        y, _ = invertible_checkpoint(*added(functools.partial(reuse, f)), x.cos(), x, key=x, value=x)
        del x, _
        assert storage() is not None
        y.sum().backward()
    assert storage() is None


# Attributes


class Scaled(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)

    def forward(self, x, shift):
        return super().forward(x + shift).tanh() * getattr(shift, "scale", 1)


def with_scale(tensor):
    tensor.scale = 0.5
    return tensor


class Causal(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)

    def forward(self, x, shift):
        heads = super().forward(x).view(1, 1, 6, -1)
        keys = torch.cat([heads, heads.sin()], 2)
        return scaled_dot_product_attention(heads, keys, keys, shift).view_as(x)


ATTRIBUTES = {
    "constant": (Scaled, lambda x: with_scale(torch.ones(4))),
    "activation": (Scaled, lambda x: with_scale(x.sum())),
    "causal bias": (Causal, lambda x: causal_lower_right(6, 12)),
}


@all_forms
@pytest.mark.parametrize("name", ATTRIBUTES)
def test_context_keeps_its_attributes(form, name):
    subnet, make = ATTRIBUTES[name]

    def program(net):
        x = y = batch()
        shift = make(x)
        for layer in net:
            y = layer(y * 1, shift=shift)
        loss(y).backward()
        return x.grad

    assert_same(form, program, subnet=subnet)


@compiles
def test_compiled_code_sees_the_attributes_of_a_view():
    def program(f, x, is_plain):
        shift = with_scale(x[0])
        if is_plain:
            return x.sin() + f(x.cos(), shift)
        return AdditiveCoupling(torch.compile(f, backend="eager"))(x.sin(), x.cos(), shift=shift)[0]

    assert_like_plain(program, Scaled, ours=False, plain=True)


@pytest.mark.parametrize("way", ["positional", "made in the layer"])
def test_a_causal_bias_that_is_not_context(way):
    def program(f, x, call):
        if way == "positional":
            return call(f, None, x.sin(), causal_lower_right(6, 12), keep_input=True)
        return call(*added(lambda x: [reuse(f, x, shift=causal_lower_right(6, 12))]), x.sin(), x.cos())[0]

    assert_like_plain(program, Causal, ours=invertible_checkpoint, plain=call_plainly)


@all_forms
def test_an_attribute_does_not_keep_the_graph_alive(form):
    layer, shift = form(Scaled(), Scaled()).double(), with_scale(torch.ones(4))
    shift.log = []
    y = layer(batch().sin(), shift=shift)
    shift.log.append(y.mean())
    storage = weakref.ref(shift.untyped_storage())
    del y, shift
    assert storage() is None


class Caching(Scaled):
    def forward(self, x, shift):
        if getattr(shift, "width", None) != 4:
            shift.table, shift.width = shift.cos(), 4
        return super().forward(x, shift.table)


@all_forms
def test_a_cache_on_a_context_tensor_is_not_parted_from_its_key(form):
    def program(net):
        y, shift = batch(), torch.ones(4)
        for layer in net:
            y = layer(y * 1, shift=shift)
        loss(y).backward()

    assert_same(form, program, subnet=Caching)


def test_an_attribute_that_a_replay_lacks_is_named_as_a_cause():
    shift = torch.ones(8)
    shift.gains = [2]
    y = invertible_checkpoint(lambda x, shift: (x * shift.gains[0]).sin(), None, batch(), shift=shift, keep_input=True)
    with pytest.raises(InversionError, match=r"'gains'.*pass its value by keyword: a replay gets copies"):
        y.sum().backward()


class Demanding(Scaled):
    """It needs an attribute of its context, and one of its weight."""

    def __init__(self):
        super().__init__()
        with_scale(self.weight)

    def forward(self, x, shift):
        return super().forward(x, shift) * shift.scale * self.weight.scale


@pytest.mark.parametrize(
    ("subnet", "make"), [(Demanding, lambda: with_scale(torch.ones(4))), (Causal, lambda: causal_lower_right(6, 12))]
)
def test_trial_runs_keep_attributes(subnet, make):
    layer, x = AdditiveCoupling(subnet(), subnet()), torch.randn(6, 8)
    assert layer.check_inverse(x, shift=make())
    assert diagnose(layer, x, shift=make()).gradient_error < 1e-5
    check_module(layer, st.just(x), context={"shift": make()}, settings=settings(max_examples=2))


class Propagating(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)

    def forward(self, x, shift):
        return (shift @ super().forward(x).flatten(1)).view_as(x).tanh()


def ring(layout):
    return lambda x: torch.eye(6, dtype=x.dtype).roll(1, 0).to_sparse(layout=layout)


@pytest.mark.filterwarnings("ignore:Sparse CS. tensor support")
@pytest.mark.parametrize(
    ("subnet", "make"),
    [
        *ATTRIBUTES.values(),
        *(pytest.param(Propagating, ring(each), marks=not_simulated) for each in (torch.sparse_coo, torch.sparse_csr)),
    ],
)
def test_the_context_of_a_loop(subnet, make):
    def turn(f, state, shift):
        return state[1], state[0] + 0.1 * reuse(f, state[1], shift)

    def program(f, x, is_plain):
        state, shift = (x.sin(), x.cos()), make(x)
        if is_plain:
            for _ in range(8):
                state = turn(f, state, shift)
        else:
            state, _ = scan(
                lambda state, _, shift: (turn(f, state, shift), None),
                lambda state, _, shift: (state[1] - 0.1 * reuse(f, state[0], shift), state[0]),
                state,
                steps=8,
                shift=shift,
            )
        return torch.mul(*state)

    assert_like_plain(program, subnet, ours=False, plain=True, tolerance=1e-9)


@not_simulated
@pytest.mark.parametrize("has_label", [False, True])
def test_two_reuse_calls_that_differ_only_in_a_sparse_tensor(has_label):
    def program(f, x, call):
        near, far = (torch.eye(6, dtype=x.dtype).roll(steps, 0).to_sparse() for steps in (1, 2))
        if has_label:
            near.label = "near"

        def both(x, near, far):
            return [reuse(f, x, near) * reuse(f, x, far).exp()]

        return call(*added(both), x.sin(), x.cos(), near=near, far=far)[0]

    assert_like_plain(program, Propagating, ours=invertible_checkpoint, plain=call_plainly)


class Residual(nn.Module):
    def __init__(self, f):
        super().__init__()
        self.f = f

    def forward(self, x, *args):
        return x + self.f(x, *args)


@pytest.mark.parametrize(
    ("subnet", "make"), [(Causal, lambda x: [causal_lower_right(6, 12)]), (CrossAttention, lambda x: [x.sin()] * 2)]
)
def test_the_arguments_of_converted_blocks(subnet, make):
    def program(blocks, x):
        convert.residual(blocks)
        args = make(x)
        for block in blocks:
            x = block(x, *args)
        return x

    def make_blocks():
        return nn.ModuleList(Residual(subnet()) for _ in range(3))

    with engine_runs():
        actual = gradients_of(program, make_blocks)
    with disabled():
        torch.testing.assert_close(actual, gradients_of(program, make_blocks), rtol=1e-12, atol=1e-12)


# Jagged tensors


class Jagged(nn.Module):
    """Attention within each of three packed sequences."""

    def __init__(self, source):
        super().__init__()
        self.f, self.source = mlp(4), source
        self.register_buffer("offsets", torch.tensor([0, 1, 4, 6]))

    def forward(self, x, offsets):
        offsets = {"context": offsets, "buffer": self.offsets, "computed": offsets + 0}[self.source]
        sequences = torch.nested.nested_tensor_from_jagged(x.contiguous(), offsets)
        heads = self.f(sequences).unflatten(-1, (2, 2)).transpose(1, 2)
        return scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).flatten(-2).values()


@not_simulated
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("form", [AdditiveCoupling, Subclass, Rerun])
@pytest.mark.parametrize("source", ["context", "buffer", "computed"])
def test_a_subnetwork_makes_jagged_tensors(form, source):
    def program(net):
        x = y = batch()
        offsets = torch.tensor([0, 2, 3, 6])
        for layer in net:
            y = layer(y * 1, offsets=offsets)
        loss(y).backward()
        return x.grad

    assert_same(form, program, subnet=lambda: Jagged(source), depth=2)


@not_simulated
def test_a_replay_with_another_number_of_sequences_is_an_error():
    splits = iter([[0, 2, 6], [0, 2, 4, 6]])

    def function(x):
        return torch.nested.nested_tensor_from_jagged(x, torch.tensor(next(splits))).sin().values()

    y = invertible_checkpoint(function, None, batch(), keep_input=True)
    with pytest.raises(InversionError, match="another path"):
        y.sum().backward()


@not_simulated
@pytest.mark.parametrize("exact", [False, True])
def test_jagged_streams(exact):
    def program(pair, x, is_plain):
        values = x.flatten(1)
        if is_plain:
            return Plain(*pair)(values)
        streams = [each.contiguous() for each in values.chunk(2, 1)]
        offsets = torch.tensor([0, 2, 3, 6])
        streams = [torch.nested.nested_tensor_from_jagged(each, offsets) for each in streams]
        outputs = InvertibleSequential(AdditiveCoupling(*pair, dim=-1, exact=exact))(*streams)
        return torch.cat([each.values() for each in outputs], 1)

    def make():
        return nn.ModuleList([mlp(4), mlp(4)])

    assert_like_plain(program, make, ours=False, plain=True, tolerance=1e-9)


# Other odd tensors


@all_forms
@pytest.mark.parametrize("kind", [torch.Tensor, type("Tagged", (torch.Tensor,), {})])
@pytest.mark.parametrize("is_revived", [False, True])
def test_a_view_made_without_gradients(form, is_revived, kind):
    def program(net):
        x = y = batch()
        with torch.no_grad():
            key = x[:, :4].as_subclass(kind)
        if is_revived:
            key.requires_grad_()
        for layer in net:
            y = layer(y * 1, key=key)
        loss(y).backward()
        return x.grad, key.grad

    assert_same(form, program, subnet=Gated)


class Gated(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)

    def forward(self, x, key):
        return (super().forward(x) * key).as_subclass(torch.Tensor)


@all_forms
def test_a_buffer_that_is_still_on_the_meta_device(form):
    def subnet():
        f = mlp(4)
        f.register_buffer("unused", torch.empty(2, 2, device="meta"))
        return f

    def program(net):
        loss(net(batch())).backward()
        for module in net.modules():
            if hasattr(module, "unused"):
                del module.unused

    assert_same(form, program, subnet=subnet)


@pytest.mark.parametrize(
    ("forward", "backward"),
    [
        (lambda b: b[:1].expand_as(b), lambda b: b[:1].repeat(len(b), 1)),
        (lambda b: b.round(), lambda b: b.round().float()),
    ],
    ids=["expanded", "another dtype"],
)
def test_the_inverse_may_pass_reuse_the_same_values_in_another_form(forward, backward):
    def function(a, b):
        return b, a + reuse(f, forward(b))

    f, a, b = mlp(8).double(), batch(), batch()
    with engine_runs():
        outputs = invertible_checkpoint(function, lambda b, y: (y - reuse(f, backward(b)), b), a * 1, b * 1)
        actual = torch.autograd.grad(sum(map(loss, outputs)), leaves := [a, b, *f.parameters()])
    torch.testing.assert_close(actual, torch.autograd.grad(sum(map(loss, function(a, b))), leaves))


def test_a_function_makes_an_argument_that_it_got_twice_require_a_gradient():
    def force(position, same):
        return torch.autograd.grad((position.requires_grad_() * same * weight).sin().sum(), same, create_graph=True)[0]

    weight, x = batch(), batch(requires_grad=False)
    expected = torch.autograd.grad(force(*[x.clone()] * 2).sum(), weight)
    with engine_runs():
        total = invertible_checkpoint(force, None, x, x, keep_input=True).sum()
        for _ in range(2):
            torch.testing.assert_close(torch.autograd.grad(total, weight, retain_graph=True), expected)


def test_a_trial_run_has_a_copy_of_a_tensor_that_a_weight_holds():
    class Masked(nn.Linear):
        def forward(self, x):
            self.weight.uses.add_(1)
            return nn.functional.linear(x, self.weight * self.weight.mask).tanh()

    layer, x = AdditiveCoupling(Masked(4, 4, bias=False)), torch.randn(6, 8)
    layer.f.weight.mask, layer.f.weight.uses = torch.ones(4, 4).tril(), torch.zeros(())
    assert layer.check_inverse(x) and diagnose(layer, x).gradient_error < 1e-5
    assert layer.f.weight.uses == 0
