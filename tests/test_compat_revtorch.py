import pytest
import torch
from helpers import Counted, gradients, is_freed, mlp, relative_error
from torch import nn
from torch.testing import assert_close

import invtorch.compat.revtorch as rv


def blocks(count, **options):
    return nn.ModuleList(rv.ReversibleBlock(mlp(4), mlp(4), **options) for _ in range(count))


def plain(blocks, x):
    for block in blocks:
        x1, x2 = x.chunk(2, block.split_along_dim)
        y1 = x1 + block.f_block(x2)
        x = torch.cat([y1, x2 + block.g_block(y1)], block.split_along_dim)
    return x


def assert_trains_as_plain(model, blocks, shape):
    model.double()
    x = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    expected = torch.autograd.grad(plain(blocks, x).square().sum(), [x, *model.parameters()])
    model(x).square().sum().backward()
    assert relative_error([x.grad, *gradients(model)], expected) < 1e-12


@pytest.mark.parametrize("bare", [False, True])
@pytest.mark.parametrize("grad", [False, True])
def test_the_callers_input_is_kept(bare, grad, device):
    model = blocks(1)[0] if bare else rv.ReversibleSequence(blocks(3))
    x = torch.randn(5, 8, requires_grad=True) * 2
    before = x.detach().clone()
    with torch.set_grad_enabled(grad):
        y = model(x)
    assert not is_freed(x)
    if grad:
        y.sum().backward()
    assert torch.equal(x, before)


def test_a_block_trains_outside_a_sequence(device):
    (block,) = blocks(1)
    assert_trains_as_plain(block, [block], (5, 8))


@pytest.mark.parametrize(("dim", "shape"), [(0, (6, 4)), (1, (3, 6, 4)), (2, (3, 5, 8)), (-1, (5, 8))])
def test_any_dimension_splits(dim, shape):
    model = rv.ReversibleSequence(blocks(3, split_along_dim=dim))
    assert_trains_as_plain(model, model.reversible_blocks, shape)


def test_one_block_may_repeat():
    model = rv.ReversibleSequence([*blocks(1)] * 4)
    assert_trains_as_plain(model, model.reversible_blocks, (5, 8))


def test_later_changes_take_effect():
    given = blocks(1)
    model = rv.ReversibleSequence(given)
    given.extend(blocks(2))
    given[0].f_block, given[0].g_block, given[0].split_along_dim = mlp(8), mlp(8), 0
    assert_trains_as_plain(model, given, (6, 8))


def test_a_hook_on_a_block_sees_whole_tensors_once():
    model, x, seen = rv.ReversibleSequence(blocks(3)), torch.randn(5, 8), []
    model.reversible_blocks[1].register_forward_hook(lambda _, inputs, output: seen.append((*inputs, output)))
    model(x).sum().backward()
    assert_close(seen, [(plain(model.reversible_blocks[:1], x), plain(model.reversible_blocks[:2], x))])


@pytest.mark.parametrize("keep_input", [False, True])
def test_a_block_in_a_sequence_frees_its_input_unless_told_to_keep_it(keep_input):
    model, seen = rv.ReversibleSequence(blocks(2)), []
    model.reversible_blocks[1].keep_input = keep_input
    model.reversible_blocks[1].register_forward_pre_hook(lambda _, inputs: seen.extend(inputs))
    model(torch.randn(5, 8))
    assert is_freed(seen[0]) == (not keep_input)


def test_fix_random_seed_leaves_the_stream_to_the_user():
    model = rv.ReversibleSequence([rv.ReversibleBlock(mlp(4, nn.Dropout()), mlp(4), fix_random_seed=True)])
    x = torch.randn(5, 8)
    torch.manual_seed(1)
    expected = plain(model.reversible_blocks, x)
    torch.manual_seed(1)
    assert_close(model(x), expected)


def test_a_subclass_may_write_its_own_map():
    class Halved(rv.ReversibleBlock):
        def function(self, x):
            return super().function(x) / 2

        def inverse(self, y):
            return super().inverse(y * 2)

    block, x = Halved(Counted(mlp(4)), mlp(4)), torch.randn(5, 8)
    rv.ReversibleSequence([block, block])(x).square().sum().backward()
    assert block.f_block.calls == 4
    loss = (plain([block], plain([block], x) / 2) / 2).square().sum()
    assert_close(gradients(block), list(torch.autograd.grad(loss, list(block.parameters()))))


def test_a_sequence_refuses_what_it_cannot_run():
    class Custom(rv.ReversibleBlock):
        def backward_pass(self, y, dy, retain_graph):
            return y, dy

    with pytest.raises(TypeError, match="block 1, a Linear, is not a ReversibleBlock"):
        rv.ReversibleSequence(blocks(1).append(nn.Linear(8, 8)))
    with pytest.raises(TypeError, match="block 0, a Custom, has a `backward_pass`"):
        rv.ReversibleSequence([Custom(mlp(4), mlp(4))])
