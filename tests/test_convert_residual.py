"""`convert.residual` on plain PyTorch blocks. The oracle is the momentum network, written out."""

import collections
import contextlib
import copy
import functools
import gc
import io
import weakref

import pytest
import torch
from helpers import ROOT, Counted, engine_runs, large, mlp, overflow_is_reported, peak, relative_error
from torch import nn
from torch.utils.checkpoint import checkpoint

import invtorch
from benchmarks.waits import host_waits
from invtorch import InversionError, InversionWarning, convert
from invtorch._engine import current_queue
from invtorch._meter import added_bytes
from invtorch.convert import _lost
from invtorch.convert._packing import pack, unpack


class Block(nn.Module):
    def __init__(self, width=6, *middle):
        super().__init__()
        self.f = Counted(mlp(width, *middle))

    def forward(self, x, gain=1, *, shift=0):
        return x + gain * self.f(x + shift)


def stack(depth=4, kind=Block, dtype=torch.float64):
    return nn.Sequential(*(kind() for _ in range(depth))).to(dtype)


def data(dtype=torch.float64):
    return torch.randn(5, 6, dtype=dtype, requires_grad=True)


def momentum(blocks, x, bits=4):
    g, v = 2**-bits, 0
    for block in blocks:
        v = (1 - g) * (block(x) - x) + g * v
        x = x + v
    return x - v + v / (1 - g)


def outcome(run, model, *inputs):
    """The output, and then its gradients."""
    torch.manual_seed(1)
    y = run(*inputs)
    leaves = [each for each in (*inputs, *model.parameters()) if each.requires_grad]
    return [y.detach(), *torch.autograd.grad(y.sin().sum(), leaves, materialize_grads=True)]


def assert_converted_gives(expected, run, model, *inputs, bits=4):
    """It also has to give the very bits that it gives as plain autograd."""
    convert.residual(model, bits=bits)
    with engine_runs():
        actual = outcome(run, model, *inputs)
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-9)
    with invtorch.disabled():
        torch.testing.assert_close(actual, outcome(run, model, *inputs), rtol=0, atol=0)


def assert_exact(run, model, *inputs):
    with engine_runs():
        actual = outcome(run, model, *inputs)
    with invtorch.disabled():
        torch.testing.assert_close(actual, outcome(run, model, *inputs), rtol=0, atol=0)
    return actual


@pytest.mark.parametrize("bits", range(1, 9))
def test_it_is_the_momentum_network(bits):
    model, x = stack(kind=lambda: Block(6, nn.Dropout(0.2))), data()
    assert_converted_gives(outcome(lambda x: momentum(model, x, bits), model, x), model, model, x, bits=bits)


@pytest.mark.parametrize("bits", range(1, 9))
@pytest.mark.parametrize("shape", [(), (0, 3), (3, 7), (4, 16)])
def test_packing_takes_only_the_bits(bits, shape):
    values = torch.randint(2**bits, shape).to(torch.uint8)
    fields = pack(values, bits)
    assert torch.equal(unpack(fields, bits, values.shape), values)
    assert sum(each.untyped_storage().nbytes() for each in fields) == -(-values.numel() // 8) * bits


def test_each_block_runs_twice():
    model = stack()
    convert.residual(model)
    model(data()).sum().backward()
    assert [block.f.calls for block in model] == [2] * 4


def test_with_gradients_off_and_after_remove_it_is_the_original():
    model, x = stack(), data()
    expected, keys, handle = outcome(model, model, x), list(model.state_dict()), convert.residual(model)
    assert list(model.state_dict()) == keys and not torch.equal(model(x), expected[0])
    for mode in torch.no_grad, torch.inference_mode:
        with mode():
            assert torch.equal(model(x), expected[0])
    handle.remove()
    torch.testing.assert_close(outcome(model, model, x), expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("scales", [1, 1e6, [1, 1, 1, 1, 250, 3e4]], ids=["small", "large", "outliers"])
def test_a_deep_stack_is_exact_in_any_precision_and_range(dtype, scales, checks):
    model = stack(16, dtype=dtype)
    x = (torch.randn(5, 6) * torch.tensor(scales)).clamp(-6e4, 6e4).to(dtype).requires_grad_()
    expected = outcome(lambda x: momentum(model, x), model, x)
    convert.residual(model)
    actual = assert_exact(model, model, x)
    assert actual[0].dtype is dtype and relative_error(actual[:1], expected[:1]) < max(8 * torch.finfo(dtype).eps, 1e-4)


@pytest.mark.cpu_only
@pytest.mark.parametrize("scales", [1, 1e6, [1, 1, 1, 1, 1, 3e4]], ids=["small", "large", "outliers"])
def test_a_block_reads_two_numbers_from_a_device_in_any_range_and_layout(scales):
    model, x = stack(5, dtype=torch.float32), torch.randn(6, 5).T * torch.tensor(scales)
    convert.residual(model)
    assert_exact(model, model, x.requires_grad_())
    assert not x.is_contiguous() and host_waits(lambda: model(x).sum().backward(), x.device) == 2 * len(model)


class Shift(nn.Module):
    def __init__(self, amount, limit=torch.inf):
        super().__init__()
        self.amount, self.limit = nn.Parameter(amount + torch.rand(64)), limit

    def forward(self, x):
        return (x + self.amount + 0.1 * x.sin()).clamp(-self.limit, self.limit)


@pytest.mark.parametrize(("start", "amounts"), [(-200, [1, 400, -1, 1]), (240, [1, 30, 1, 1]), (254, [1, 1, 1, 1])])
def test_either_sum_may_be_just_too_large(start, amounts, checks):
    model, x = nn.Sequential(*map(Shift, amounts)), (start + torch.rand(8, 64)).requires_grad_()
    expected = outcome(lambda x: momentum(model, x), model, x)
    convert.residual(model)
    torch.testing.assert_close(assert_exact(model, model, x), expected, rtol=1e-3, atol=5e-3)


def test_a_hidden_state_may_overflow_float16_if_the_next_blocks_input_does_not(checks):
    model = nn.Sequential(*(Shift(amount, limit=64504) for amount in (40000, 40000, -30000, 0))).half()
    x = torch.zeros(1, 64).half().requires_grad_()
    expected = momentum(copy.deepcopy(model).float(), x.float())
    convert.residual(model)
    assert model[:2](x).isinf().all()
    with engine_runs():
        (actual := model(x)).backward(torch.ones_like(x))
    torch.testing.assert_close(actual.float(), expected, rtol=2e-3, atol=0)
    assert x.grad.isfinite().all()


def test_an_overflow_gives_what_plain_autograd_gives():
    model, x = stack(6, dtype=torch.float32), data(torch.float32)
    model[2].f.inner[2].bias.data[0] = torch.inf
    convert.residual(model)
    with overflow_is_reported():
        actual = outcome(model, model, x)
    with invtorch.disabled():
        torch.testing.assert_close(actual, outcome(model, model, x), rtol=0, atol=0, equal_nan=True)
    assert not actual[0].isfinite().all()


def test_convolutions_with_batch_norm_keep_their_layout_and_update_their_statistics_once():
    class Convolution(nn.Sequential):
        def forward(self, x):
            return x + super().forward(x)

    model = stack(3, lambda: Convolution(nn.Conv2d(3, 3, 3, padding=1), nn.BatchNorm2d(3), nn.ReLU(inplace=True)))
    x, twin = torch.randn(2, 3, 4, 4).double().to(memory_format=torch.channels_last), copy.deepcopy(model)
    x[0, 1, 2, 3] = 1e5  # beyond the range of exact sums
    expected = outcome(lambda x: momentum(twin, x), twin, x)
    convert.residual(model)
    with engine_runs():
        actual = outcome(model, model, x)
    torch.testing.assert_close((actual, model.state_dict()), (expected, twin.state_dict()))
    assert actual[0].is_contiguous(memory_format=torch.channels_last)


def test_other_arguments_get_gradients_and_the_hidden_state_may_go_by_keyword():
    def run(x, gain, shift):
        for index, block in enumerate(model):
            x = block(x, gain, shift=shift) if index % 2 else block(gain=gain, x=x, shift=shift)
        return x

    def oracle(x, gain, shift):
        return momentum([lambda x, block=block: block(x, gain, shift=shift) for block in model], x)

    model, inputs = stack(), (data(), data(), data())
    assert_converted_gives(outcome(oracle, model, *inputs), run, model, *inputs)


Pair = collections.namedtuple("Pair", "hidden penalty")


@pytest.mark.parametrize("container", [tuple, list, Pair._make])
def test_a_block_may_return_more_than_the_hidden_state(container):
    class Penalised(Block):
        def forward(self, x):
            update = self.f(x)
            return container([x + update, update.square().mean()])

    def run(loop, x):
        def call(block, x):
            result = block(x)
            assert type(result) is type(container([0, 0]))
            penalties.append(result[1])
            return result[0]

        penalties = []
        return loop([lambda x, block=block: call(block, x) for block in model], x) + sum(penalties)

    model, x = stack(kind=Penalised), data()
    assert_converted_gives(outcome(lambda x: run(momentum, x), model, x), lambda x: run(in_turn, x), model, x)


def in_turn(blocks, x):
    for block in blocks:
        x = block(x)
    return x


@pytest.mark.parametrize("order", [[0, 2, 3], [1, 2], [0, 1], [2, 0, 1], [0, 1, 1, 2, 3], [2]], ids=str)
def test_the_blocks_that_are_called_make_the_network(order):
    model, x = stack(), data()
    called = [model[index] for index in order]
    assert_converted_gives(outcome(lambda x: momentum(called, x), model, x), lambda x: in_turn(called, x), model, x)


def test_the_last_block_ends_the_network_unless_it_is_shared():
    model, x = stack(), data()
    expected = outcome(lambda x: momentum(model, momentum(model, x)), model, x)
    assert_converted_gives(expected, lambda x: model(model(x)), model, x)
    model = nn.Sequential(*[Block().double()] * 4)
    assert_converted_gives(outcome(lambda x: momentum(model, x), model, x), model, model, x)


def test_blocks_in_reverse_order_get_no_warning():
    model, x = stack(), data()
    expected = outcome(lambda x: momentum(model[2::-1], momentum(model[3:], x)), model, x)
    assert_converted_gives(expected, model[::-1], model, x)


def test_a_model_that_has_grown_by_copies_is_converted_anew():
    model, x = stack(2), data()
    convert.residual(model)
    model.extend(copy.deepcopy(model))
    convert.remove(model)
    assert_converted_gives(outcome(lambda x: momentum(model, x), model, x), model, model, x)


def test_two_passes_may_take_turns(checks):
    def run(a, b):
        for block in model:
            a, b = block(a), block(b)
        return a * b

    model, inputs = stack(), (data(), data())
    expected = outcome(lambda a, b: momentum(model, a) * momentum(model, b), model, *inputs)
    assert_converted_gives(expected, run, model, *inputs)


@pytest.mark.parametrize("between", [torch.tanh, torch.detach, lambda x: x.detach().requires_grad_()])
def test_another_tensor_begins_a_new_network(between):
    model, x = stack(), data()
    expected = outcome(lambda x: momentum(model[2:], between(momentum(model[:2], x))), model, x)
    assert_converted_gives(expected, lambda x: model[2:](between(model[:2](x))), model, x)


def test_blocks_and_the_model_may_change_the_hidden_state_in_place():
    class InPlace(Block):
        def forward(self, x):
            x += self.f(x.clone())
            return x

    def oracle(x):
        blocks = [lambda x, block=block: block(x.clone()) for block in model]
        return momentum(blocks, x).relu()

    model, x = stack(kind=InPlace), data()
    assert_converted_gives(outcome(oracle, model, x), lambda x: model(x + 0).relu_(), model, x)


def with_edits(model, edit, after):
    """Calls the blocks, and has `edit` change the hidden state in place after those of the indices `after`."""

    def run(x, *more):
        for index, block in enumerate(model):
            x = block(x)
            if index in after:
                edit(x, *more)
        return x

    return run


def momentum_with_edits(model, shift, after, x):
    v = 0
    for index, block in enumerate(model):
        v = 15 / 16 * (block(x) - x) + v / 16
        x = x + v + (shift if index in after else 0)
    return x + v / 15


@pytest.mark.parametrize("is_tracked", [True, False])
def test_an_edit_between_blocks_is_added_to_the_stream(is_tracked, checks):
    model, inputs = stack(), (data(), data().requires_grad_(is_tracked))
    expected = outcome(lambda x, shift: momentum_with_edits(model, shift, [1], x), model, *inputs)
    run = with_edits(model, lambda x, shift: (x if is_tracked else x.data).add_(shift), [1])
    assert_converted_gives(expected, run, model, *inputs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("start", "shift"), [(0, 0.3), (0, 3e3), (3e3, -3e3), (200, 100), (-200, 400)])
def test_an_edit_is_undone_exactly_in_any_precision_and_range(dtype, start, shift, checks):
    model, column = stack(6, dtype=dtype), torch.eye(6, dtype=dtype)[2]
    x = (torch.randn(5, 6).to(dtype) + start * column).requires_grad_()
    expected = outcome(lambda x: momentum_with_edits(model, shift * column, [1, 3], x), model, x)
    convert.residual(model)
    actual = assert_exact(with_edits(model, lambda x: x.data.add_(shift * column), [1, 3]), model, x)
    assert relative_error(actual[:1], expected[:1]) < max(8 * torch.finfo(dtype).eps, 1e-4)


def test_an_edit_may_mask_with_minus_infinity(checks):
    class Attending(Block):
        def forward(self, x):
            return x + self.f(x.softmax(1))

    model, x = stack(2, Attending), data()
    convert.residual(model)
    run = with_edits(model, lambda x: x[:, 0].fill_(-torch.inf), [0])
    with invtorch.disabled():
        expected = run(x)
    with engine_runs(), overflow_is_reported():
        actual = outcome(run, model, x)[0]
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert expected[:, 1:].isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_blocks_may_return_another_dtype_than_the_streams_have(dtype, checks):
    class Casting(Block):
        def forward(self, x):
            return super().forward(x.float()).to(dtype)

    model, x = stack(kind=Casting, dtype=torch.float32), data(torch.float32)
    expected = outcome(lambda x: momentum_with_edits(model, 1, [1], x), model, x)
    convert.residual(model)
    actual = assert_exact(with_edits(model, lambda x: x.add_(1), [1]), model, x)
    assert actual[0].dtype is dtype and relative_error(actual[:1], expected[:1]) < max(8 * torch.finfo(dtype).eps, 1e-4)


def test_a_hidden_state_that_is_reshaped_in_place_begins_a_new_network():
    model, x = stack(), data()
    expected = outcome(lambda x: momentum(model[2:], momentum(model[:2], x)[:, None]), model, x)
    assert_converted_gives(expected, with_edits(model, lambda x: x.unsqueeze_(1), [1]), model, x)


def test_a_change_after_every_block_is_reported():
    model, x = stack(), data()
    blocks = [lambda x, block=block: block(x) / 2 for block in model]
    expected = outcome(lambda x: in_turn(blocks, x), model, x)
    with pytest.warns(InversionWarning, match="changes the hidden state between"):
        assert_converted_gives(expected, lambda x: in_turn(blocks, x), model, x)


def test_an_edit_after_every_block_is_reported(checks):
    model, x, after = stack(), data(), range(4)
    expected = outcome(lambda x: momentum_with_edits(model, 1, after, x), model, x)
    with pytest.warns(InversionWarning, match="changes the hidden state between"):
        assert_converted_gives(expected, with_edits(model, lambda x: x.add_(1), after), model, x)


def test_blocks_that_save_nothing_are_reported_once_from_their_second_call():
    class Clipping(Block):
        def forward(self, x):
            with torch.no_grad():
                next(self.parameters()).clamp_(-9, 9)
            return super().forward(x)

    model, x = stack(kind=Clipping), data()
    expected = outcome(lambda x: momentum(model, x), model, x)
    convert.residual(model)
    with engine_runs(fallback=True):
        outcome(model, model, x)
        with pytest.warns(InversionWarning, match="Clipping is converted.*changed a parameter") as caught:
            outcome(model, model, x)
        torch.testing.assert_close(outcome(model, model, x), expected)
    assert len(caught) == 1


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_hooks_fire_once_and_see_hidden_states_that_stay_valid_and_get_gradients(dtype):
    model, x, states, seen = stack(dtype=dtype), data(dtype), [], []
    convert.residual(model)
    expected, prefixes = outcome(model, model, x), [model[:count](x) for count in range(1, 5)]
    for block in model:
        block.register_forward_hook(lambda block, args, y: states.append(y))
        block.register_full_backward_hook(lambda block, *gradients: seen.append(block))
    with engine_runs():
        torch.testing.assert_close(outcome(model, model, x), expected, rtol=0, atol=0)
    assert seen == list(model)[::-1] and all(type(each) is torch.Tensor for each in states)
    torch.testing.assert_close(states, prefixes, rtol=0, atol=0)


@pytest.mark.parametrize("frozen", [slice(0, 2), slice(1, 3), slice(2, 4)], ids=str)
def test_frozen_blocks(frozen):
    model, x = stack(), data().detach()
    model[frozen].requires_grad_(False)
    assert_converted_gives(outcome(lambda x: momentum(model, x), model, x), model, model, x)


def test_double_backward_and_a_retained_graph():
    def penalty(run, x):
        return torch.autograd.grad(run(x).sin().sum(), x, create_graph=True)[0]

    model, x = stack(), data()
    expected = outcome(lambda x: penalty(lambda x: momentum(model, x), x), model, x)
    assert_converted_gives(expected, lambda x: penalty(model, x), model, x)


def test_function_transforms_and_the_meta_device():
    model, x = stack(), data()
    expected = outcome(lambda x: momentum(model, x), model, x)[1]
    convert.residual(model)
    with invtorch.disabled():
        torch.testing.assert_close(torch.vmap(torch.func.grad(lambda x: model(x).sin().sum()))(x), expected)
    assert model.to("meta")(x.to("meta")).shape == x.shape


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is")  # from inside PyTorch
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_forward_mode(dtype):
    model, inputs = stack(dtype=dtype), [(data(dtype).detach(),) for _ in range(2)]
    expected = torch.func.jvp(lambda x: momentum(model, x), *inputs)
    convert.residual(model)
    with invtorch.disabled():
        actual = torch.func.jvp(model, *inputs)
    assert actual[1].dtype is dtype and relative_error(actual, expected) < max(8 * torch.finfo(dtype).eps, 1e-4)


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "ignore:The .grad attribute")  # from inside Dynamo
def test_compiled():
    model, x = stack(2, lambda: nn.Linear(6, 6)), data()
    expected = outcome(lambda x: momentum(model, x), model, x)
    convert.residual(model)
    with engine_runs():
        actual = outcome(torch.compile(lambda x: in_turn(model, x), backend="aot_eager"), model, x)
    torch.testing.assert_close(actual, expected)


def test_a_converted_stack_can_be_a_subnetwork():
    model, x = stack(), torch.randn(5, 12).double()
    expected = outcome(lambda x: torch.cat([x[:, :6] + momentum(model, x[:, 6:]), x[:, 6:]], 1), model, x)
    assert_converted_gives(expected, invtorch.nn.AdditiveCoupling(model, keep_input=True), model, x)


def test_a_block_that_does_not_repeat_itself_is_reported():
    class Noisy(Block):
        def forward(self, x):
            return super().forward(x) + invtorch.replaying()

    model = stack(kind=Noisy)
    convert.residual(model)
    with pytest.raises(InversionError, match=r"Noisy \(layer 3\).*not deterministic"):
        model(data()).sum().backward()


def reloaded(model):
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, reloaded])
def test_a_copy_made_in_the_middle_of_a_pass_trains_alike(duplicate):
    model, x = stack(), data()
    expected, handle = outcome(lambda x: momentum(model, x, 3), model, x), convert.residual(model, bits=3)
    halfway = model[:2](x)
    twin = duplicate(model)
    handle.remove()
    nn.init.zeros_(next(model.parameters()))
    del halfway
    torch.testing.assert_close(assert_exact(twin, twin, x), expected)


@pytest.mark.parametrize("name", ["residual", "residual-for-replicas"])
def test_a_stored_model_keeps_opening(name):
    """Each file holds three linear layers, converted with 3 bits. The second also names `replicate`."""
    model, x = torch.load(ROOT / f"tests/fixtures/convert/{name}.pt", weights_only=False), data()
    model.to(x.device)
    layers = [lambda x, layer=layer: x @ layer.weight.T + layer.bias for layer in model]
    torch.testing.assert_close(assert_exact(model, model, x), outcome(lambda x: momentum(layers, x, 3), model, x))


@pytest.mark.parametrize("calls_the_last", [True, False])
def test_memory_grows_by_the_bits_alone(calls_the_last):
    def peak_at(depth):
        model, x = stack(depth + 1, lambda: Block(32), torch.float32), torch.randn(large(256), 32)
        convert.residual(model, bits=3)
        return peak(lambda: in_turn(model[1:] if calls_the_last else model[:-1], x).sum().backward())

    assert peak_at(12) - peak_at(4) == pytest.approx(8 * large(256) * 32 * 3 / 8, rel=0.1)


@pytest.mark.parametrize(("between", "kept"), [(lambda x: x, 0), (torch.Tensor.neg_, 1), (torch.neg, 2)])
@pytest.mark.filterwarnings("ignore:The model changes the hidden state")
def test_what_forward_keeps_for_an_operation_between_blocks(between, kept, checks):
    model, x, results = stack(6, lambda: Block(32), torch.float32), torch.randn(4096, 32), []
    convert.residual(model)
    blocks = [lambda x, block=block: between(block(x)) for block in model]
    in_turn(blocks, x).sum().backward()
    left = added_bytes(lambda: results.append(in_turn(blocks, x)), x.device) / x.nbytes
    assert left == pytest.approx(1 + 2 + 6 / 8 + 5 * kept, abs=0.2)  # with the result, the last streams and the bits


@pytest.mark.parametrize("fails", [False, True])
def test_an_unfinished_pass_leaves_nothing_behind(fails, checks):
    model, x = stack(), data()
    convert.residual(model)
    link = weakref.ref(x)
    gc.disable()
    try:
        with contextlib.suppress(TypeError):
            model[2](model[:2](x), "no gain" if fails else 1)
        del x
        assert link() is None and not model[0].forward.call.stack.waiting
    finally:
        gc.enable()


def test_passes_that_stop_short_leave_no_memory_and_no_growing_list(checks):
    model, x = stack(4, lambda: Block(32), torch.float32), torch.randn(large(256), 32)
    convert.residual(model)

    def passes():
        for _ in range(5):
            model[:3](x)

    passes()
    assert added_bytes(lambda: (passes(), model(x)), x.device) == 0 == added_bytes(passes, x.device)
    assert len(_lost._unsettled[current_queue(x)]) <= 1


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_the_models_own_checkpointing_is_refused(is_reentrant):
    model = stack()
    convert.residual(model)
    blocks = [lambda x, block=block: block(x).tanh() for block in model[:2]]
    y = in_turn([lambda x, block=block: checkpoint(block, x, use_reentrant=is_reentrant) for block in blocks], data())
    with pytest.raises(InversionError, match="Switch the model's checkpointing off"):
        y.sum().backward()


def test_a_call_from_an_adjoint_solver_is_refused():
    model, y = stack(), data() * 1
    convert.residual(model)
    y.register_hook(torch.enable_grad()(lambda gradient: model(gradient)))
    with pytest.raises(InversionError, match=r"called during backward.*adjoint solver"):
        y.sum().backward()


def test_other_weights_through_functional_call():
    model, x = stack(), data()
    other = copy.deepcopy(model)
    for weight in other.parameters():
        weight.data *= 1.1
    expected = outcome(lambda x: momentum(other, x), other, x)
    convert.residual(model)
    with engine_runs():
        actual = outcome(lambda x: torch.func.functional_call(model, dict(other.named_parameters()), x), other, x)
    torch.testing.assert_close(actual, expected)


def test_a_checkpoint_of_just_the_block_is_harmless():
    model, x = stack(), data()
    blocks = [lambda x, block=block: checkpoint(block, x, use_reentrant=False) for block in model]
    expected = outcome(lambda x: momentum(model, x), model, x)
    convert.residual(model)
    with engine_runs():
        torch.testing.assert_close(outcome(lambda x: in_turn(blocks, x), model, x), expected)


@pytest.mark.parametrize(
    ("block", "x", "error", "message"),
    [
        (nn.Linear(6, 3), torch.ones(2, 6), ValueError, r"Linear was given .* \(2, 6\), and returned .* \(2, 3\)"),
        (nn.Linear(6, 1), torch.ones(2, 6), ValueError, "keep their shape"),
        (nn.Embedding(6, 6), torch.ones(2).long(), TypeError, "It got a tensor of torch.int64"),
        (nn.Identity(), {"x": torch.ones(2)}, TypeError, "It got a dict"),
    ],
)
def test_a_block_that_is_not_residual_is_reported_and_can_be_restored(block, x, error, message):
    handle = convert.residual(nn.ModuleList([block]))
    with pytest.raises(error, match=message):
        block(x)
    handle.remove()
    block(x)


@pytest.mark.parametrize(
    ("spoil", "options", "error", "message"),
    [
        *[(lambda model: model, {"bits": bits}, ValueError, "from 1 to 8") for bits in (0, -1, 9)],
        *[(lambda model: model, {"bits": bits}, TypeError, "whole number") for bits in (4.0, True, "4", None)],
        (list, {}, TypeError, "not a list"),
        (lambda model: nn.ModuleDict({"stem": stack(1), "layers": model}), {}, TypeError, r"such as `\.layers`"),
        (lambda model: model[:0], {}, ValueError, "empty"),
        (lambda model: model.append(nn.ModuleList()), {}, TypeError, "Block 4 is a ModuleList"),
        (lambda model: nn.ModuleList([*model, None]), {}, TypeError, "Block 4 is a NoneType"),
        (lambda model: convert.residual(model[2:]) and model, {}, ValueError, "already converted"),
    ],
)
def test_bad_arguments_convert_nothing(spoil, options, error, message):
    model = stack()
    with pytest.raises(error, match=message):
        convert.residual(spoil(model), **options)
    assert "forward" not in vars(model[0])


@pytest.mark.cpu_only
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_frozen_encoder_that_nests_its_input_is_told_the_fix():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    encoder, x = nn.TransformerEncoder(layer, 3).eval().requires_grad_(False), torch.randn(2, 4, 8)
    padding = torch.tensor([[False] * 4, [False, False, True, True]])
    expected = momentum([functools.partial(each, src_key_padding_mask=padding) for each in encoder.layers], x)
    convert.residual(encoder.layers)
    with pytest.raises(TypeError, match=r"nested tensor.*`use_nested_tensor = False`"):
        encoder(x, src_key_padding_mask=padding)
    encoder.use_nested_tensor = False
    torch.testing.assert_close(encoder(x, src_key_padding_mask=padding), expected, rtol=0, atol=1e-3)


def test_a_hidden_state_that_is_too_small_for_the_grid_is_warned_of_once():
    model, x = stack(dtype=torch.float32), data(torch.float32) / 1e4
    expected = outcome(lambda x: momentum(model[1:], model[0](x)), model, x)
    handle = convert.residual(model)
    with pytest.warns(InversionWarning, match=r"changes it by \d%.*`residual\(blocks\[1:\]\)`") as caught:
        model(x), model(x)
    assert len(caught) == 1
    handle.remove()
    convert.residual(model[1:])
    with engine_runs():
        assert relative_error(outcome(model, model, x), expected) < 1e-4


CUTS = {
    "in place": lambda h: h.detach_(),
    "a view of a new leaf": lambda h: h.detach().requires_grad_().view(5, 6),
}


@pytest.mark.parametrize("cut", CUTS.values(), ids=CUTS)
def test_no_gradient_passes_a_detach_between_blocks(cut):
    def run(x):
        held = model[:2](x)
        return model[2:](cut(held))

    model, x = stack(), data()
    expected = outcome(lambda x: momentum(model[2:], momentum(model[:2], x).detach()), model, x)
    assert not expected[1].any()
    assert_converted_gives(expected, run, model, x)


def test_a_view_of_a_hidden_state_that_was_made_a_leaf_goes_on_with_the_network():
    model, x = stack(), data().detach()
    model[:2].requires_grad_(False)
    expected, weights = momentum(model, x), list(model[2:].parameters())
    convert.residual(model)
    with engine_runs():
        actual = model[2:](model[:2](x).requires_grad_().view(5, 6))
        gradients = torch.autograd.grad(actual.sum(), weights)
    torch.testing.assert_close([actual, gradients], [expected, torch.autograd.grad(expected.sum(), weights)])


def test_the_hidden_state_is_laid_out_as_a_block_returns_it():
    class PostNorm(nn.LayerNorm):
        def forward(self, x):
            return super().forward(x + x.sin())

    model, x = stack(kind=lambda: PostNorm(6)), torch.randn(3, 5, 6, dtype=torch.float64, requires_grad=True)
    expected = outcome(lambda x: momentum(model, x.transpose(0, 1)).reshape(15, 6), model, x)
    assert_converted_gives(expected, lambda x: model(x.transpose(0, 1)).view(15, 6), model, x)


def test_padding_of_nan_is_reported():
    model, x = stack(), data().index_fill(0, torch.tensor(4), torch.nan)
    convert.residual(model)
    with pytest.warns(InversionWarning, match="an inf or a NaN.*Replace such padding"):
        model(x)


@pytest.mark.cpu_only
def test_per_sample_gradients_when_the_model_changes_the_hidden_state():
    def total(x):
        for block in blocks:
            x = block(x + 1)
        return x.sum()

    convert.residual(blocks := stack(3))
    with invtorch.disabled():
        actual = torch.func.vmap(torch.func.grad(total))(x := data())
        torch.testing.assert_close(actual, torch.autograd.grad(total(x), x)[0])
