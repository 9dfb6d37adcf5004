"""The laws that every layer obeys, each layer's formula, and its errors."""

import copy
import functools
import itertools
import math
import re

import pytest
import torch
from helpers import is_freed, relative_error
from layers import CASES, FIXTURES, dense
from torch import nn
from torch.testing import assert_close

import invtorch
from invtorch.nn import (
    ActNorm,
    AdditiveCoupling,
    AffineCoupling,
    Concat,
    Conv1x1,
    Glow,
    Haar,
    HINTCoupling,
    InvertibleLinear,
    LeakyReLU,
    Permute,
    Split,
    Squeeze,
)

pack = invtorch.InvertibleModule.pack
assert_same = functools.partial(assert_close, atol=1e-10, rtol=1e-10)

every_layer = pytest.mark.parametrize("name", CASES)
every_square_layer = pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.is_square])
both_directions = pytest.mark.parametrize("reverse", [False, True], ids=["forward", "reversed"])


def prepare(name, reverse=False, batch=2, dtype=torch.float64):
    """A trained layer in the given direction, with inputs and context for it."""
    layer, (inputs, context) = CASES[name].trained(dtype), CASES[name].draw(batch, dtype)
    if not reverse:
        return layer, inputs, context
    with torch.no_grad():
        return layer.reversed(), tuple(y.clone() for y in pack(layer(*inputs, **context))), context


def backpropagate(layer, inputs, context, logdet):
    """The results of a call, and the gradients of a loss that uses them all."""
    inputs = [x.clone().requires_grad_() for x in inputs]
    context = {key: value.clone().requires_grad_() for key, value in context.items()}
    results = layer(*(x.clone() for x in inputs), logdet=logdet, **context)
    results = (*pack(results[0]), results[1]) if logdet else pack(results)
    loss = sum((each.flatten() + torch.arange(each.numel())).sin().sum() for each in results)
    return results, torch.autograd.grad(loss, [*inputs, *context.values(), *layer.parameters()])


# Laws


@every_layer
@both_directions
@torch.no_grad()
def test_round_trip(name, reverse, device):
    layer, inputs, context = prepare(name, reverse)
    outputs = pack(layer(*inputs, **context))
    assert_same(pack(layer.function(*inputs, **context)), outputs)
    assert_same(pack(layer.inverse(*outputs, **context)), inputs)
    assert_same(pack(layer.reversed()(*outputs, **context)), inputs)


@every_square_layer
@both_directions
def test_log_determinant_is_the_jacobians(name, reverse, device):
    layer, inputs, context = prepare(name, reverse)

    def flat(tensors):
        return torch.cat([each.flatten(1) for each in pack(tensors)], 1)

    def summed_over_samples(x):  # which do not affect each other
        parts = x.split([each[0].numel() for each in inputs], 1)
        return flat(layer(*(part.view(like.shape) for part, like in zip(parts, inputs, strict=True)), **context)).sum(0)

    with invtorch.disabled():
        jacobians = torch.autograd.functional.jacobian(summed_over_samples, flat(inputs)).transpose(0, 1)
    expected = layer.function(*inputs, **context), jacobians.slogdet().logabsdet
    assert_same(layer(*(x.clone().requires_grad_() for x in inputs), logdet=True, **context), expected)
    with torch.no_grad():
        assert_same(layer(*inputs, logdet=True, **context), expected)


@every_layer
@both_directions
def test_gradients_are_plain_autograds(name, reverse, device):
    layer, inputs, context = prepare(name, reverse)
    for logdet in {False, CASES[name].is_square}:
        with invtorch.disabled():
            expected = backpropagate(layer, inputs, context, logdet)
        assert_same(backpropagate(layer, inputs, context, logdet), expected)


@every_square_layer
@both_directions
def test_input_is_freed_and_rebuilt(name, reverse, device):
    layer, originals, context = prepare(name, reverse)
    layer.keep_input = False
    for logdet in (False, True):
        inputs = tuple(x.clone().requires_grad_().clone() for x in originals)
        outputs = layer(*inputs, logdet=logdet, **context)
        outputs = pack(outputs[0] if logdet else outputs)
        assert is_freed(inputs[0])
        assert all(is_freed(x) or any(x.is_set_to(y) for y in outputs) for x in inputs)
        sum(y.square().sum() for y in outputs).backward()
        assert_same(inputs, originals)


@every_layer
@both_directions
def test_state_dict_loads_into_a_fresh_layer(name, reverse, device):
    layer, inputs, context = prepare(name, reverse)
    fresh = CASES[name].build().double()
    fresh = fresh.reversed() if reverse else fresh
    fresh.load_state_dict(layer.state_dict())
    with torch.no_grad():
        assert_same(fresh(*inputs, **context), layer(*inputs, **context))


@every_layer
def test_saved_state_dict_still_loads(name, device):
    saved = torch.load(FIXTURES / f"{name}.pt", map_location=device, weights_only=True)
    layer = CASES[name].build().double()
    layer.load_state_dict(saved["state"])
    assert_same(layer(*saved["inputs"], **saved["context"]), saved["outputs"])


@pytest.mark.parametrize("name", invtorch.nn.__all__)
def test_every_layer_has_a_fixture_and_a_full_docstring(name):
    kind = getattr(invtorch.nn, name)
    assert any(type(CASES[path.stem].build()) is kind for path in FIXTURES.glob("*.pt"))
    assert "Shapes:" in kind.__doc__ and ">>>" in kind.__doc__ and re.search(r"\(20\d\d\)", kind.__doc__)


@every_layer
@both_directions
def test_empty_batch(name, reverse, device):
    layer, inputs, context = prepare(name, reverse, batch=0)
    results, grads = backpropagate(layer, inputs, context, CASES[name].is_square)
    assert all(len(each) == 0 for each in results)
    assert not any(grad.any() for grad in grads)


@every_layer
@both_directions
def test_autocast(name, reverse, device):
    if device.type == "cuda" and not torch.cuda.is_bf16_supported():
        pytest.skip("no bfloat16")
    layer, inputs, context = prepare(name, reverse, batch=8, dtype=torch.float32)

    def under_autocast(*inputs, **context):
        with torch.autocast(device.type, torch.bfloat16):
            return layer(*inputs, **context)

    under_autocast.parameters = layer.parameters
    results, grads = backpropagate(under_autocast, inputs, context, CASES[name].is_square)
    with invtorch.disabled():
        expected = backpropagate(under_autocast, inputs, context, CASES[name].is_square)
    assert all(each.dtype == torch.float32 for each in results)
    assert_close(results, expected[0])
    assert relative_error(grads, expected[1]) < torch.finfo(torch.bfloat16).eps


@every_layer
@both_directions
def test_unused_keyword(name, reverse):
    layer, inputs, context = prepare(name, reverse)
    with pytest.raises(TypeError, match="condition"):
        layer(*inputs, **context, condition=inputs[0])


@every_layer
def test_check_inverse_passes_in_float32(name, device):
    inputs, context = CASES[name].draw(64, torch.float32)
    assert CASES[name].build().check_inverse(*inputs, **context)


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda: Conv1x1(512), (4, 512, 4, 4)),
        (lambda: Conv1x1(512, orthogonal=True), (4, 512, 4, 4)),
        (lambda: InvertibleLinear(512, 512), (64, 512)),
        (lambda: InvertibleLinear(256, 512), (64, 256)),
        (lambda: HINTCoupling(16, nn.Linear), (256, 16)),
        (lambda: HINTCoupling(64, nn.Linear), (64, 64)),
        (lambda: Glow(3, 3, 8, 8), (4, 3, 16, 16)),
    ],
)
def test_check_inverse_passes_for_large_layers(build, shape, device):
    assert build().check_inverse(torch.randn(shape))


@pytest.mark.parametrize("name", ["hint_odd", "linear", "linear_tall", "permute", "glow_guided", "chain", "unet"])
@both_directions
@torch.no_grad()
def test_traces_into_one_graph(name, reverse):
    layer, inputs, context = prepare(name, reverse)
    context["logdet"] = CASES[name].is_square
    expected = layer.eval()(*inputs, **context)
    torch.compiler.reset()
    assert_same(torch.compile(layer, fullgraph=True, backend="eager")(*inputs, **context), expected)
    exported = torch.export.export(layer, inputs, context)
    assert_same(exported.module()(*inputs, **context), expected)
    assert ".stable" not in exported.graph_module.code  # ONNX has no such sort.


# Formulas


def affine(x, output, clamp=2.0):
    width = x.size(1)
    return x * torch.exp(clamp * torch.tanh(output[:, :width] / clamp)) + output[:, width:]


def actnorm_formula(layer, x):
    return ((x.movedim(1, -1) - layer.mean) / layer.std * layer.log_scale.exp() + layer.shift).movedim(-1, 1)


def additive_formula(layer, x):
    y1 = x[:, :2] + layer.f(x[:, 2:])
    return torch.cat([y1, x[:, 2:] + layer.g(y1)], 1)


def affine_formula(layer, x):
    y1 = affine(x[:, :2], layer.f(x[:, 2:]), 0.5)
    return torch.cat([y1, affine(x[:, 2:], layer.g(y1), 0.5)], 1)


def hint_formula(layer, x):
    a, b, c, d = x.split(1, 1)
    y1 = torch.cat([a, affine(b, layer.first.subnet(a), 1.0)], 1)
    inner = torch.cat([c, affine(d, layer.second.subnet(c), 1.0)], 1)
    return torch.cat([y1, affine(inner, layer.subnet(x[:, :2]), 1.0)], 1)


def lu_formula(layer, x):
    eye = torch.eye(x.size(1), dtype=x.dtype)
    upper = layer.triangles.triu(1) + torch.diag(layer.sign * layer.log_scale.exp())
    return nn.functional.conv2d(x, (eye[layer.permutation] @ (layer.triangles.tril(-1) + eye) @ upper)[..., None, None])


def householder_formula(layer, x):
    for v in layer.reflections.flip(0):
        x = x - 2 * torch.einsum("i,j,njp->nip", v, v, x) / v.dot(v)
    return x


def squeeze_formula(layer, x):
    corners = itertools.product([slice(0, None, 2), slice(1, None, 2)], repeat=x.ndim - 2)
    return torch.stack([x[(..., *corner)] for corner in corners], 2).flatten(1, 2)


def haar_formula(layer, x):
    pair = torch.tensor([[1, 1], [1, -1]], dtype=x.dtype) / math.sqrt(2)
    axes, channels = x.ndim - 2, x.size(1)
    filters = functools.reduce(torch.kron, [pair] * axes).repeat(channels, 1).view(-1, 1, *[2] * axes)
    return getattr(nn.functional, f"conv{axes}d")(x, filters, stride=2, groups=channels)


def glow_formula(level, x):
    x = nn.functional.pixel_unshuffle(x, 2)
    for norm, mix, coupling in (level.step0, level.step1):
        x1, x2 = lu_formula(mix, actnorm_formula(norm, x)).chunk(2, 1)
        x = torch.cat([affine(x1, coupling.f(x2)), x2], 1)
    if hasattr(level, "coarser"):
        x = torch.cat([glow_formula(level.coarser.layer, x[:, :2]), x[:, 2:]], 1)
    return nn.functional.pixel_shuffle(x, 2)


FORMULAS = {
    **dict.fromkeys(["actnorm", "actnorm_vector", "actnorm_1d", "actnorm_3d"], actnorm_formula),
    **dict.fromkeys(["haar", "haar_1d", "haar_3d"], haar_formula),
    **dict.fromkeys(["squeeze", "squeeze_1d", "squeeze_3d"], squeeze_formula),
    "additive_half": lambda layer, x: torch.cat([x[:, :2] + layer.f(x[:, 2:]), x[:, 2:]], 1),
    "additive_odd": additive_formula,
    "affine_odd": affine_formula,
    "concat": lambda layer, a, b: torch.hstack([a, b]),
    "conv1x1": lu_formula,
    "conv1x1_orthogonal": householder_formula,
    "glow": glow_formula,
    "hint": hint_formula,
    "leaky_relu": lambda layer, x: torch.where(x > 0, x, x / 100),
    "linear_tall": lambda layer, x: x @ layer.weight.T + layer.bias,
    "permute": lambda layer, x: torch.stack([x[:, i] for i in layer.order], 1),
    "split": lambda layer, x: (x[:, :1], x[:, 1:]),
}


@pytest.mark.parametrize("name", FORMULAS)
@torch.no_grad()
def test_formula(name, device):
    layer, inputs, _ = prepare(name)
    assert_same(layer(*inputs), FORMULAS[name](layer, *inputs))


# What is particular to one layer


@both_directions
def test_actnorm_normalises_its_first_batch_only(reverse, device):
    layer = ActNorm(3).double()
    layer = layer.reversed() if reverse else layer
    x = 5 + torch.randn(16, 3, 4).double() * torch.tensor([[0.1], [1], [10]])
    y = layer(x.clone())
    assert_same(torch.std_mean(y, (0, 2), correction=0), (x.new_ones(3), x.new_zeros(3)))
    assert_same(layer(x[:1].clone()), y[:1])


@pytest.mark.parametrize(
    "use",
    [
        lambda layer, x: layer.eval()(x),
        lambda layer, x: layer(x[:0]),
        lambda layer, x: layer(x / 0),
        lambda layer, x: invtorch.InvertibleSequential(layer).check_inverse(x),
        lambda layer, x: (layer(x), layer.load_state_dict(ActNorm(3).state_dict())),
    ],
    ids=["eval", "empty", "infinite", "check_inverse", "reloaded"],
)
def test_actnorm_still_waits_for_a_training_batch(use, device):
    layer, x = ActNorm(3), 5 + torch.randn(16, 3)
    use(layer, torch.randn(16, 3))
    assert_close(layer.train()(x.clone()), ActNorm(3)(x))


@torch.no_grad()
def test_actnorm_initialises_inside_a_compiled_graph():
    layer, x = ActNorm(3), 5 + torch.randn(16, 3)
    compiled = torch.compile(copy.deepcopy(layer), fullgraph=True, backend="eager")
    assert_close([compiled(x), compiled(2 * x)], [layer(x), layer(2 * x)])


@pytest.mark.parametrize("value", [0.0, 0.1, 1000.1])
def test_actnorm_does_not_scale_a_constant_channel(value, device):
    assert ActNorm(1)(torch.full((777, 1), value), logdet=True)[1].eq(0).all()


@pytest.mark.parametrize("orthogonal", [False, True])
@torch.no_grad()
def test_conv1x1_starts_orthogonal_and_survives_weight_decay(orthogonal, device):
    layer, eye = Conv1x1(6, orthogonal=orthogonal), torch.eye(6)
    for _ in range(2):
        assert_close(layer(eye) @ layer(eye).T, eye)
        for parameter in layer.parameters():
            parameter.zero_()


def test_hint_has_a_dense_triangular_jacobian_whose_diagonal_is_clamped(device):
    layer = HINTCoupling(11, nn.Linear, clamp=1.5).double()
    jacobian = torch.autograd.functional.jacobian(layer.function, torch.randn(1, 11).double()).view(11, 11)
    assert torch.equal(jacobian != 0, torch.ones(11, 11).tril().bool())
    for name, parameter in layer.named_parameters():
        nn.init.constant_(parameter, 100 if name.endswith("bias") else 0)
    jacobian = torch.autograd.functional.jacobian(layer.function, torch.randn(1, 11).double()).view(11, 11)
    assert jacobian.diagonal().log().max().item() == pytest.approx(1.5)


def test_log_determinant_of_half_precision_does_not_overflow(device):
    logdet = LeakyReLU(0.5)(-torch.ones(1, 100_000, dtype=torch.float16), logdet=True)[1]
    assert logdet.item() == pytest.approx(100_000 * math.log(0.5))


def test_glow_infers_shapes_on_the_meta_device():
    z, logdet = Glow(3, 2, 1, 4).to("meta")(torch.empty(2, 3, 8, 8, device="meta"), logdet=True)
    assert (z.shape, logdet.shape) == ((2, 3, 8, 8), (2,))


# Errors


def call(layer, *shapes, **context):
    def mistake():
        device = torch.get_default_device()
        keywords = {name: each.to(device) if torch.is_tensor(each) else each for name, each in context.items()}
        return copy.deepcopy(layer).to(device)(*(torch.randn(shape) for shape in shapes), **keywords)

    return mistake


@pytest.mark.parametrize(
    ("mistake", "sizes"),
    [
        (call(Squeeze(), (2, 3, 4, 5)), ["(2, 3, 4, 5)"]),
        (call(Squeeze(), (2, 4)), ["(2, 4)"]),
        (call(Haar(), (2, 3, 7)), ["(2, 3, 7)"]),
        (call(Haar().reversed(), (2, 6, 4, 4)), ["(2, 6, 4, 4)"]),
        (call(AdditiveCoupling(dense(3, 1)), (2, 6)), ["(2, 3)", "(2, 1)"]),
        (call(AdditiveCoupling(dense(3, 1), exact=True), (2, 6)), ["(2, 3)", "(2, 1)"]),
        (call(AdditiveCoupling(dense(3, 3)), (2, 1)), ["dimension 1", "(2, 1)"]),
        (call(AdditiveCoupling(dense(3, 3), dim=2), (2, 6)), ["dimension 2", "(2, 6)"]),
        (call(AffineCoupling(dense(3, 3)), (2, 6)), ["(2, 6)", "(2, 3)"]),
        (call(AffineCoupling(dense(3, 6), dense(3, 2)).reversed(), (2, 6)), ["`g`", "(2, 6)", "(2, 2)"]),
        (call(HINTCoupling(6, lambda i, o: dense(i, 1)), (2, 6)), ["(2, 2)", "(2, 1)"]),
        (call(HINTCoupling(6, nn.RNN), (2, 6)), ["(2, 2)", "a tuple"]),
        (call(HINTCoupling(6, dense), (2, 5)), ["6 channels", "(2, 5)"]),
        (call(ActNorm(3), (2, 1, 4)), ["3 channels", "(2, 1, 4)"]),
        (call(ActNorm(3).eval(), (2, 1, 4)), ["3 channels", "(2, 1, 4)"]),
        (call(Conv1x1(3), (2, 4)), ["3 channels", "(2, 4)"]),
        (call(Permute(3), (2, 4)), ["3 channels", "(2, 4)"]),
        (call(Split(3), (2, 3)), ["cut 3", "(2, 3)"]),
        (call(Concat(3), (2, 2), (2, 3)), ["size 3", "(2, 2)"]),
        (call(Concat(3), (2, 3), (2, 0)), ["(2, 0)"]),
        (call(InvertibleLinear(3, 5), (2, 4)), ["3 features", "(2, 4)"]),
        (call(InvertibleLinear(3, 5), (2, 3), logdet=True), ["3 to 5"]),
        (call(InvertibleLinear(3, 3), (3,), logdet=True), ["(3,)"]),
        (call(Glow(1, 2, 1, 2), (2, 1, 4, 6)), ["multiples of 4", "(2, 1, 4, 6)"]),
        (call(Glow(1, 1, 1, 2, cond_channels=3), (2, 1, 4, 4), cond=torch.ones(2, 5)), ["(2, 3)", "(2, 5)"]),
        (lambda: LeakyReLU(0), ["negative_slope", "not 0"]),
        (lambda: LeakyReLU(-0.5), ["negative_slope", "not -0.5"]),
        (lambda: InvertibleLinear(5, 3), ["5 features to 3"]),
        (lambda: AffineCoupling(dense(1, 2), clamp=0), ["clamp", "not 0"]),
        (lambda: HINTCoupling(1, dense), ["not 1"]),
        (lambda: HINTCoupling(4, dense, depth=0), ["depth", "not 0"]),
        (lambda: Glow(1, 0, 1, 2), ["levels", "not 0"]),
        (lambda: Glow(1, 1, 1, 2, dims=4), ["dims", "not 4"]),
    ],
)
def test_wrong_sizes_are_named(mistake, sizes):
    with pytest.raises(ValueError, match=".*".join(map(re.escape, sizes))):
        mistake()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: AdditiveCoupling(3), "takes subnetworks, but `f` is a int"),
        (call(AdditiveCoupling(dense(3, 3)), (2, 3), (2, 3), (2, 3)), "one tensor or two streams"),
        (lambda: AdditiveCoupling(nn.Identity(), exact=True)(torch.ones(2, 6).long()), "floating-point streams"),
        (lambda: invtorch.InvertibleWrapper(torch.sin), "For a pair of functions, use `invertible_checkpoint`"),
    ],
)
def test_wrong_types_are_named(mistake, message):
    with pytest.raises(TypeError, match=message):
        mistake()


@every_square_layer
def test_the_methods_for_a_log_determinant_give_what_the_call_does(name):
    layer, inputs, context = prepare(name)
    outputs, log_det = layer(*inputs, logdet=True, **context)
    if name != "user_function_and_log_det":  # which has no `log_det`
        assert_same(layer.log_det(*inputs, **context), log_det)
    assert_same(layer.function_and_log_det(*inputs, **context), (outputs, log_det))
    rebuilt, inverse_log_det = layer.inverse_and_log_det(*pack(outputs), **context)
    assert_same([*pack(rebuilt), inverse_log_det], [*inputs, -log_det])


def test_an_image_of_bytes_is_converted_or_refused():
    image = torch.tensor([[[[200, 100], [0, 255]]]], dtype=torch.uint8)
    torch.testing.assert_close(Haar()(image), Haar()(image.float()))
    with pytest.raises(TypeError, match=r"floating-point input, not torch.uint8.*`x.float\(\)`"):
        Conv1x1(3)(torch.ones(2, 3, 4, 4, dtype=torch.uint8))


def test_check_inverse_says_that_16_bits_are_too_few():
    layer = invtorch.nn.AdditiveCoupling(nn.Linear(4, 4), nn.Linear(4, 4))
    with pytest.raises(AssertionError, match="try the layer in float32"):
        layer.bfloat16().check_inverse(torch.randn(64, 8).bfloat16())
    assert layer.float().check_inverse(torch.randn(64, 8))
