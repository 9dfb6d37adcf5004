"""`invertible_checkpoint` and `reuse`."""

import collections

import pytest
import torch
from blocks import Plain, batch, freeing_forms, stack
from helpers import Counted, engine_runs, gradients, is_freed, mlp, relative_error
from torch import nn

import invtorch
from invtorch import invertible_checkpoint, reuse


def function(a, count, b, *, weight, cond):
    y = a * torch.exp(reuse(torch.tanh, b @ weight)) + count * cond
    return y, None, b.sinh()


def inverse(y, nothing, z, *, weight, cond):
    b = z.asinh()
    return (y - 3 * cond) / torch.exp(reuse(torch.tanh, b @ weight)), 3, b


@pytest.mark.parametrize("check", [torch.autograd.gradcheck, torch.autograd.gradgradcheck])
@pytest.mark.parametrize("copy", [torch.clone, lambda x: x], ids=["activations", "leaves"])
def test_gradcheck(check, copy, device):
    def call(a, b, weight, cond):
        y, nothing, z = invertible_checkpoint(function, inverse, copy(a), 3, copy(b), weight=weight, cond=cond)
        assert nothing is None
        return y, z

    assert check(call, [torch.randn(2, 2, dtype=torch.float64, requires_grad=True) for _ in range(4)])


def test_positional_tensors_are_freed_and_context_is_not(device):
    a, b, weight, cond = (torch.randn(2, 2, requires_grad=True) for _ in range(4))
    values = a.detach().clone(), b.detach().clone()
    y, _, z = invertible_checkpoint(function, inverse, a, 3, b, weight=weight, cond=cond)
    assert [is_freed(each) for each in (a, b, weight, cond)] == [True, True, False, False]
    storage = a.untyped_storage()
    (y + z).sum().backward()
    assert storage.nbytes() == 16 and not is_freed(b)
    torch.testing.assert_close((a, b, cond.grad), (*values, torch.full((2, 2), 3.0)))


Pair = collections.namedtuple("Pair", "first second")


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda y: (y,), lambda y: y),
        (lambda y: [y, 1], lambda y, _: y),
        (lambda y: Pair("a", y), lambda _, y: y),
        (lambda y: {"y": [y]}, lambda outputs: outputs["y"][0]),
    ],
)
def test_the_structure_of_the_output_is_kept(wrap, unwrap):
    x = batch()
    outputs = invertible_checkpoint(lambda x: wrap(x.sinh()), lambda *outputs: unwrap(*outputs).asinh(), x)
    assert is_freed(x) and type(outputs) is type(wrap(0))
    (unwrap(outputs) if isinstance(outputs, dict) else unwrap(*outputs)).sum().backward()
    torch.testing.assert_close(x.grad, x.cosh())


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.randn(2, 3, 4, 4).contiguous(memory_format=torch.channels_last),
        lambda: torch.randn(3, 4, dtype=torch.complex64) / 4,
        lambda: torch.randn(()),
        lambda: torch.randn(3, 4).bfloat16(),
    ],
)
def test_layouts_and_dtypes_come_back(make):
    x = make().requires_grad_()
    values, stride = x.detach().clone(), x.stride()
    y = invertible_checkpoint(lambda x: x * 2, lambda y: (y * 0.5).contiguous(), x)
    assert is_freed(x)
    y.backward(torch.ones_like(y))
    assert not is_freed(x) and torch.equal(x, values) and x.stride() == stride


def test_context_keeps_its_types_in_a_replay():
    packed, x = nn.utils.rnn.pack_padded_sequence(torch.ones(1, 1, 8), torch.tensor([1], device="cpu")), batch()

    def scale(size, packed):
        return size.numel() / nn.utils.rnn.pad_packed_sequence(packed)[0].sum()

    y = invertible_checkpoint(
        lambda x, **c: x * scale(**c), lambda y, **c: y / scale(**c), x, size=x.shape, packed=packed
    )
    y.sum().backward()
    assert torch.equal(x.grad, torch.full_like(x, 6))


@pytest.mark.not_simulated("sparse tensors")
def test_sparse_tensors_pass_through():
    adjacency, x = torch.eye(6, dtype=torch.float64).flip(0).to_sparse(), batch()
    y = invertible_checkpoint(
        lambda x, a: (torch.sparse.mm(a, x).sinh(), a), lambda y, a: (torch.sparse.mm(a, y.asinh()), a), x, adjacency
    )[0]
    y.sum().backward()
    torch.testing.assert_close(x.grad, x.cosh())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, invtorch.disabled, None])
def test_a_plain_call_frees_nothing(mode):
    x = batch(requires_grad=mode is not None)
    with (mode or torch.enable_grad)():
        y = invertible_checkpoint(torch.sinh, torch.asinh, x)
    assert not is_freed(x) and torch.equal(y, x.sinh())


def test_disabled_nests_and_decorates():
    @invtorch.disabled()
    def call(x):
        with invtorch.disabled():
            pass
        return invertible_checkpoint(torch.sinh, torch.asinh, x)

    call(x := batch())
    assert not is_freed(x)
    invertible_checkpoint(torch.sinh, torch.asinh, x)
    assert is_freed(x)


def test_one_disabled_object_can_be_entered_twice():
    x, disabled = batch(), invtorch.disabled()
    with disabled:
        with disabled:
            pass
        invertible_checkpoint(torch.sinh, torch.asinh, x)
    assert not is_freed(x)
    invertible_checkpoint(torch.sinh, torch.asinh, x)
    assert is_freed(x)


def test_keep_input_gives_plain_autograds_bits():
    x, layer = batch(), mlp(8).double()
    expected = torch.autograd.grad(layer(x).sum(), [x, *layer.parameters()])
    y = invertible_checkpoint(layer, None, x, keep_input=True)
    assert not is_freed(x)
    assert all(map(torch.equal, torch.autograd.grad(y.sum(), [x, *layer.parameters()]), expected))


VIEWS = {
    "a slice": lambda h: h[:1],
    "all of it": lambda h: h[:],
    "an expanded row": lambda h: h[:1].expand_as(h),
    "another dtype": lambda h: torch.view_as_complex(h.view(-1, 2)),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("order", [1, -1])
def test_keep_input_holds_for_inputs_that_share_memory(view, order):
    class Product(invtorch.InvertibleModule):
        def function(self, a, b):
            return a.abs().sum() * b.abs().sum()

        def inverse(self, y):
            raise AssertionError("No input has to be rebuilt.")

    def gradient(product):
        h = x.tanh()
        y = product(*(h, view(h))[::order])
        del h
        return torch.autograd.grad(y, x)[0]

    x = batch()
    with engine_runs():
        actual = gradient(Product(keep_input=True))
    assert torch.equal(actual, gradient(lambda a, b: a.abs().sum() * b.abs().sum()))


def test_the_arguments_are_checked_early():
    with pytest.raises(TypeError, match="a function, its inverse and then the inputs"):
        invertible_checkpoint(torch.sinh, batch())


def test_meta_tensors_give_shapes():
    with torch.device("meta"):
        assert stack(invtorch.nn.AdditiveCoupling)(batch()).shape == (6, 8)


@freeing_forms
def test_a_hundred_couplings_in_float32(form, device):
    def run(form):
        torch.manual_seed(0)
        net = stack(form, depth=100, subnet=lambda: mlp(16), dtype=torch.float32)
        net(torch.randn(32, 32)).square().mean().backward()
        return gradients(net)

    pairs = zip(run(form), run(Plain), strict=True)
    assert max(relative_error([actual], [expected]) for actual, expected in pairs) < 1e-4


@freeing_forms
@pytest.mark.parametrize("backward", [lambda y, x: y.backward(), torch.autograd.grad])
def test_each_subnetwork_runs_twice(form, backward):
    net, x = stack(form, subnet=lambda: Counted(mlp(4, nn.Dropout(), nn.BatchNorm1d(8)))), batch()
    backward(net(x).sum(), x)
    assert [each.calls for each in net.modules() if isinstance(each, Counted)] == [2] * 6


@pytest.mark.parametrize(
    ("function", "inverse", "runs"),
    [
        (lambda x, w: x @ w.T, lambda y, w: y @ w.T.inverse(), 1),
        (lambda x, w: ((x[:, :4] * w[0, :4]).sum() * 0 + x).exp(), lambda y, w: y.log(), 1),
        (lambda x, w: x * w[0].exp(), lambda y, w: y / w[0].exp(), 2),
    ],
)
def test_a_function_reruns_only_for_what_is_missing(function, inverse, runs):
    weight, calls, x = nn.Parameter(torch.randn(8, 8, dtype=torch.float64)), [], batch()
    expected = torch.autograd.grad(function(x, weight).square().sum(), [x, weight])
    y = invertible_checkpoint(lambda x: calls.append(1) or function(x, weight), lambda y: inverse(y, weight), x)
    assert is_freed(x)
    torch.testing.assert_close(torch.autograd.grad(y.square().sum(), [x, weight]), expected)
    assert len(calls) == runs


def test_a_torch_distributions_transform():
    transform, x = torch.distributions.SoftplusTransform(), batch()
    y = invertible_checkpoint(transform, transform.inv, x)
    assert is_freed(x)
    y.sum().backward()
    torch.testing.assert_close(x.grad, x.sigmoid())


RESULTS = {
    "a view of a larger tensor": lambda x: torch.cat([x, x])[: len(x)],
    "transposed": lambda x: x.t().contiguous().t(),
    "in a graph": lambda x: x.requires_grad_(),
    "conjugated": lambda x: x.conj().resolve_conj().conj(),
    "negated": lambda x: torch._neg_view(-x),
}


@pytest.mark.parametrize("disguise", RESULTS.values(), ids=RESULTS)
def test_an_inverse_may_return_its_values_in_any_form(disguise):
    leaf = torch.randn(5, 3, dtype=torch.complex128, requires_grad=True) / 4
    x = leaf * 1
    with engine_runs():
        y = invertible_checkpoint(torch.sinh, lambda y: disguise(y.asinh()), x)
        assert is_freed(x)
        actual = torch.autograd.grad(y.abs().sum(), leaf)
    torch.testing.assert_close(actual, torch.autograd.grad(leaf.sinh().abs().sum(), leaf))
    torch.testing.assert_close(x, leaf)
    assert x.untyped_storage().nbytes() == x.nbytes


def test_under_autocast_an_inverse_may_return_another_dtype(device):
    leaf = torch.randint(8, (5, 3)).float().requires_grad_()
    x = leaf * 1
    with engine_runs():
        with torch.autocast(device.type, torch.bfloat16):
            y = invertible_checkpoint(torch.square, lambda y: y.sqrt().bfloat16(), x)
        y.sum().backward()
    torch.testing.assert_close([x, leaf.grad], [leaf, 2 * leaf])


@pytest.mark.parametrize("view", [torch.conj, torch._neg_view])
def test_an_input_with_a_conjugate_or_negative_bit(view):
    leaf = torch.randn(5, 3, dtype=torch.complex128, requires_grad=True) / 4
    x = view(leaf * 1)
    with engine_runs():
        actual = torch.autograd.grad(invertible_checkpoint(torch.sinh, torch.asinh, x).real.sum(), leaf)
    torch.testing.assert_close([x, *actual], [view(leaf), *torch.autograd.grad(view(leaf).sinh().real.sum(), leaf)])


def test_an_input_that_is_not_freed_and_then_changes_is_rebuilt_and_left_alone():
    leaf = torch.randn(5, 3, dtype=torch.float64, requires_grad=True)
    x = leaf * 1
    alias = x.detach()
    with engine_runs():
        y = invertible_checkpoint(lambda x: (2 * x).sinh(), lambda y: y.asinh() / 2, x)
        alias.zero_()
        y.sum().backward()
    torch.testing.assert_close(leaf.grad, 2 * (2 * leaf.detach()).cosh())
    assert not x.any()
