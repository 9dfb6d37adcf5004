"""Layers can be placed, reset, averaged and copied, and work with complex numbers and TorchScript subnetworks."""

import copy
import pickle

import pytest
import torch
from helpers import needs_torchscript
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.optim import swa_utils
from torch.testing import assert_close

import invtorch
from invtorch.nn import (
    ActNorm,
    AdditiveCoupling,
    AffineCoupling,
    Conv1x1,
    Glow,
    GroupCoupling,
    HINTCoupling,
    InvertibleLinear,
    Permute,
    Split,
    UNet,
)

# Each takes the type of its sizes and the keywords, and is followed by the shape of an input.
LAYERS = {
    "actnorm": (lambda n, **kw: ActNorm(n(4), **kw), (8, 4)),
    "conv1x1": (lambda n, **kw: Conv1x1(n(4), **kw), (8, 4, 2)),
    "householder": (lambda n, **kw: Conv1x1(n(4), orthogonal=True, **kw), (8, 4)),
    "linear": (lambda n, **kw: InvertibleLinear(n(4), n(4), **kw), (8, 4)),
    "permute": (lambda n, **kw: Permute(n(9), **kw), (8, 9)),
    "additive": (lambda n, **kw: AdditiveCoupling(nn.Sequential(nn.Linear(2, 2)), dim=n(1), **kw), (8, 4)),
    "affine": (lambda n, **kw: AffineCoupling(nn.Linear(2, 4), nn.Linear(2, 4), **kw), (8, 4)),
    "hint": (lambda n, **kw: HINTCoupling(n(4), nn.Linear, depth=n(2), **kw), (8, 4)),
    "glow": (lambda n, **kw: Glow(n(1), n(2), n(1), n(4), dims=n(2), **kw), (8, 1, 8, 8)),
    "group": (lambda n, **kw: GroupCoupling(nn.Linear(2, 2), nn.Linear(2, 2), dim=n(1), **kw), (8, 4)),
    "unet": (lambda n, **kw: UNet(n(2), n(2), n(1), dims=n(1), **kw), (8, 2, 5)),
}
every_layer = pytest.mark.parametrize(("build", "shape"), LAYERS.values(), ids=LAYERS)
both_permutations = pytest.mark.parametrize(("kind", "name"), [(Permute, "order"), (Conv1x1, "permutation")])


@torch.no_grad()
def spoil(layer):
    for tensor in layer.state_dict().values():
        tensor.fill_(float("nan") if tensor.is_floating_point() else 7)


# Construction and resetting


@every_layer
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("as_default", [False, True])
@torch.no_grad()
def test_dtype(build, shape, dtype, as_default):
    torch.set_default_dtype(dtype if as_default else torch.float32)
    try:
        layer = build(int) if as_default else build(int, dtype=dtype)
    finally:
        torch.set_default_dtype(torch.float32)
    assert {each.dtype for each in layer.state_dict().values()} <= {dtype, torch.int64}
    x = torch.randn(shape, dtype=dtype)
    assert_close(layer.inverse(layer(x)), x, atol=100 * torch.finfo(dtype).eps, rtol=0)


@every_layer
def test_numpy_sizes(build, shape):
    numpy, x = pytest.importorskip("numpy"), torch.randn(shape)
    layers = []
    for kind in (int, numpy.int64):
        torch.manual_seed(1)
        layers.append(build(kind))
    assert_close(layers[1](x.clone(), logdet=True), layers[0](x.clone(), logdet=True))
    assert not any(isinstance(value, numpy.generic) for each in layers[1].modules() for value in vars(each).values())
    assert type(Split(numpy.int32(2)).size) is int


def test_a_seed_gives_the_orthogonal_matrix_that_pytorch_draws():
    for layer in (lambda: InvertibleLinear(5, 5), lambda: Conv1x1(5)):
        torch.manual_seed(1)
        expected = nn.init.orthogonal_(torch.empty(5, 5)), torch.rand(1)
        torch.manual_seed(1)
        assert_close((layer().function(torch.eye(5)).T, torch.rand(1)), expected)


@every_layer
@pytest.mark.parametrize("chosen", [slice(None), slice(None, None, -1), slice(1)], ids=["down", "up", "top"])
@pytest.mark.parametrize("by_keyword", [False, True])
def test_the_meta_device_recipe(build, shape, chosen, by_keyword, device):
    with torch.device("cpu" if by_keyword else "meta"):
        layer = build(int, device="meta") if by_keyword else build(int)
    assert all(each.is_meta for each in layer.state_dict().values())
    spoil(layer.to_empty(device=device))
    for module in list(layer.modules())[chosen]:
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()
    for key, value in layer.state_dict().items():
        assert value.isfinite().all()
        if value.dtype == torch.int64:
            assert sorted(value.tolist()) == [index * 2**24 for index in range(len(value))]
        if ".f.4." in key or key.endswith("initialized"):
            assert not value.any()
        if ".f.0." in key:
            assert value.all()
    assert layer.check_inverse(torch.randn(shape))


def test_a_reset_actnorm_waits_for_a_first_batch():
    layer, x = ActNorm(3), 5 + 3 * torch.randn(64, 3)
    layer(torch.randn(8, 3))
    spoil(layer)
    layer.reset_parameters()
    assert_close(layer(x.clone()), (x - x.mean(0)) / x.std(0, correction=0))


def test_a_subnetwork_has_the_last_word_on_its_parts():
    class StartsAtOne(nn.Sequential):
        def reset_parameters(self):
            nn.init.ones_(self[0].weight)

    layer = AdditiveCoupling(StartsAtOne(nn.Linear(2, 2)), torch.tanh)
    spoil(layer)
    layer.reset_parameters()
    assert layer.f[0].weight.tolist() == [[1, 1], [1, 1]] and layer.f[0].bias.isfinite().all()


def test_a_reset_glow_zeroes_a_plain_last_convolution():
    flow = Glow(1, 1, 1, 4)
    flow.step0.coupling.f[4] = last = nn.Conv2d(4, 4, 3, padding=1)
    flow.reset_parameters()
    assert not last.weight.any() and not last.bias.any()


# TorchScript subnetworks


class Scaled(nn.Module):
    def forward(self, x, scale):
        return x.tanh() * scale


def scaled(x, scale):
    return x.tanh() * scale


@needs_torchscript
@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    ("build", "takes_scale"),
    [
        (lambda: torch.jit.trace(nn.Tanh(), torch.ones(2)), False),
        (lambda: torch.jit.script(nn.Tanh()), False),
        (lambda: torch.Tensor.tanh, False),
        (lambda: torch.jit.trace(Scaled(), (torch.ones(2), torch.ones(2))), True),
        (lambda: torch.jit.script(Scaled()), True),
        (lambda: torch.jit.script(scaled), True),
    ],
)
def test_context_reaches_the_scripted_subnetworks_that_take_it(build, takes_scale):
    layer = AdditiveCoupling(build(), Scaled())
    x, scale = torch.randn(3, 4, requires_grad=True), torch.randn(2, requires_grad=True)
    y1 = x[:, :2] + x[:, 2:].tanh() * (scale if takes_scale else 1)
    expected = torch.cat([y1, x[:, 2:] + y1.tanh() * scale], 1)
    y = layer(x.clone(), scale=scale)
    assert_close(y, expected)
    assert_close(*(torch.autograd.grad(each.square().sum(), [x, scale]) for each in (y, expected)))
    with pytest.raises(TypeError, match="'x', which nothing in it takes"):
        layer(x.clone(), scale=scale, x=scale)


# Complex numbers


@pytest.mark.parametrize("features", [4, 6])
@pytest.mark.parametrize("dtype", [torch.cfloat, torch.cdouble])
def test_complex_linear(features, dtype):
    layer = InvertibleLinear(4, features, dtype=dtype)
    assert_close(layer.weight.mH @ layer.weight, torch.eye(4, dtype=dtype))
    assert layer.weight.imag.all()
    with torch.no_grad():
        layer.weight.mul_(1 + 0.2 * torch.randn_like(layer.weight))
        layer.bias.normal_()
    x = torch.randn(3, 4, dtype=dtype, requires_grad=True)
    expected = x @ layer.weight.T + layer.bias
    assert_close(layer.inverse(expected), x)
    results = layer(x.clone()), expected
    grads = [torch.autograd.grad((y.real * y.imag).sum(), [x, layer.weight, layer.bias]) for y in results]
    assert_close(*grads, atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:Complex modules")
@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, torch.cdouble) for name in ("actnorm", "conv1x1", "householder", "linear", "affine", "hint")]
    + [(name, torch.float64) for name in ("actnorm", "conv1x1")],
)
def test_a_complex_input_has_the_log_determinant_of_its_real_and_imaginary_parts(name, dtype):
    build, shape = LAYERS[name]
    layer, x = build(int, dtype=dtype), 0.3 * torch.randn(shape, dtype=torch.cdouble)
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    y, logdet = layer(x.clone(), logdet=True)
    assert_close(layer.inverse(y), x)

    def as_real_map(parts):
        return torch.view_as_real(layer.function(torch.view_as_complex(parts.view(1, *shape[1:], 2)))).flatten()

    jacobians = [torch.autograd.functional.jacobian(as_real_map, torch.view_as_real(each).flatten()) for each in x]
    assert_close(logdet, torch.stack(jacobians).slogdet().logabsdet)


def test_actnorm_normalises_a_complex_batch():
    x = 2 + 3j + 4 * torch.randn(64, 3, dtype=torch.cfloat)
    assert_close(ActNorm(3, dtype=torch.cfloat)(x.clone()), (x - x.mean(0)) / x.std(0, correction=0))


# Averaging and copying


def build_flow():
    return invtorch.InvertibleSequential(ActNorm(12), Permute(12), Conv1x1(12), Glow(12, 1, 1, 4, dims=1))


def assert_works_like(model, source):
    """The model is in training mode, so it would differ if an ActNorm took this batch for its first."""
    x = torch.randn(4, 12, 4)
    assert_close(model(x, logdet=True), source(x, logdet=True), atol=1e-3, rtol=1e-3)


@pytest.fixture
def source():
    flow = build_flow()
    flow(3 + 2 * torch.randn(32, 12, 4))
    return flow


@pytest.mark.parametrize("use_buffers", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"avg_fn": swa_utils.get_swa_avg_fn()},
        {"avg_fn": swa_utils.get_ema_avg_fn(0.9)},
        {"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.9)},
    ],
    ids=["default", "swa", "ema", "multi_ema"],
)
def test_averaged_model(source, use_buffers, options, device):
    if use_buffers and not options and device.type != "cpu":
        pytest.skip("there the default is the multi-tensor function, which refuses any integer buffer")
    average = swa_utils.AveragedModel(build_flow(), use_buffers=use_buffers, **options)
    for _ in range(30):
        average.update_parameters(source)
    assert_works_like(average, source)


def test_averaged_model_with_the_multi_tensor_swa(source):
    """With `use_buffers=True`, this function refuses any model with an integer buffer."""
    average = swa_utils.AveragedModel(build_flow(), multi_avg_fn=swa_utils.get_swa_multi_avg_fn())
    for _ in range(3):
        average.update_parameters(source)
    assert_works_like(average, source)


UPDATES = {
    "copy": lambda old, new: old.copy_(new),
    "average": lambda old, new: old.copy_(0.7 * old + 0.3 * new),
    "average in data": lambda old, new: old.data.copy_(0.7 * old.data + 0.3 * new.data),
    "average as data": lambda old, new: setattr(old, "data", (0.7 * old.data + 0.3 * new.data).to(old.dtype)),
    "lerp or copy": lambda old, new: old.lerp_(new, 0.3) if old.is_floating_point() else old.copy_(new),
}


@pytest.mark.parametrize("update", UPDATES)
@pytest.mark.parametrize("by_state_dict", [False, True])
@torch.no_grad()
def test_updates_by_hand(source, update, by_state_dict):
    def tensors(model):
        return model.state_dict(keep_vars=True).values() if by_state_dict else [*model.parameters(), *model.buffers()]

    model = build_flow()
    for _ in range(60):
        for old, new in zip(tensors(model), tensors(source), strict=True):
            UPDATES[update](old, new)
    assert_works_like(model, source)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("is_plain", [False, True])
@pytest.mark.parametrize("is_averaged", [False, True])
def test_loading_a_state_dict(source, assign, is_plain, is_averaged):
    state, model = source.state_dict(), build_flow()
    if is_plain:
        state = {key: value // 2**24 if value.dtype == torch.int64 else value for key, value in state.items()}
        state.update({key: value.bool() for key, value in state.items() if key.endswith("initialized")})
    if is_averaged:
        state = {key: sum([value / 7] * 7) for key, value in state.items()}
    model.load_state_dict(state, assign=assign)
    assert_close(model.state_dict(), source.state_dict())
    assert_works_like(model, source)


@both_permutations
def test_a_wide_permutation_survives_averaging_in_bfloat16(kind, name):
    layer = kind(600)
    expected = getattr(layer, name).tolist()
    average = swa_utils.AveragedModel(layer.bfloat16(), use_buffers=True, avg_fn=swa_utils.get_ema_avg_fn(0.999))
    for _ in range(50):
        average.update_parameters(layer)
    assert getattr(average.module, name).tolist() == expected and sorted(expected) == list(range(600))


@both_permutations
def test_a_permutation_is_read_and_assigned_as_plain_indices(kind, name):
    layer = kind(3)
    setattr(layer, name, torch.tensor([2, 0, 1]))
    torch.func.functional_call(layer, dict(layer.named_buffers()), torch.ones(1, 3))
    assert_close(getattr(layer, name), torch.tensor([2, 0, 1]))
    assert layer.state_dict()[name].tolist() == [2 * 2**24, 0, 2**24]
    if kind is Permute:
        assert layer(torch.tensor([[10.0, 11.0, 12.0]])).tolist() == [[12, 10, 11]]


@pytest.mark.parametrize(
    ("dtype", "most"), [(torch.float16, 1), (torch.bfloat16, 257), (torch.int32, 128), (torch.int16, 1)]
)
def test_a_permutation_loads_after_a_cast_unless_that_has_spoilt_it(dtype, most):
    def load(channels, cast):
        source, target = Permute(channels), Permute(channels)
        target.load_state_dict({"order": cast(source)})
        assert_close(target.order, source.order)

    load(100, lambda source: source.order.to(dtype))  # plain indices
    load(most, lambda source: source.state_dict()["order"].to(dtype))
    with pytest.raises(ValueError, match="`order` has overflowed"):
        load(most + 1, lambda source: source.state_dict()["order"].to(dtype))


@pytest.mark.cpu_only
def test_a_permutation_loads_without_being_read():
    with FakeTensorMode():
        assert not Permute(8).load_state_dict(Permute(8).state_dict()).missing_keys


def test_a_pickle_with_plain_indices_and_a_boolean_flag_is_converted(source):
    plain = copy.deepcopy(source)
    plain[0].initialized = torch.tensor(True)
    for buffer in plain.buffers():
        if buffer.dtype == torch.int64:
            buffer //= 2**24
    assert_close(pickle.loads(pickle.dumps(plain)).state_dict(), source.state_dict())


# A first batch that was too small


@pytest.mark.parametrize("reverse", [False, True])
def test_actnorm_blames_a_tiny_first_batch_until_it_is_reset(reverse):
    layer = ActNorm(1)
    assert layer._likely_cause() is None
    (layer.reversed() if reverse else layer)(torch.tensor([[0.0], [0.02]]))
    assert "only 2 values per channel, and scales a channel by a factor of 100." in layer._likely_cause()
    assert "`reset_parameters()`" in layer._likely_cause()
    layer.reset_parameters()
    assert layer._likely_cause() is None


@pytest.mark.parametrize(("count", "size"), [(2, 1.0), (1000, 1e-3)])
def test_actnorm_does_not_blame_a_mild_scale_or_a_large_batch(count, size):
    layer = ActNorm(1)
    layer(torch.linspace(-size, size, count)[:, None])
    assert layer._likely_cause() is None


@both_permutations
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_a_permutation_survives_a_cast_of_all_buffers(kind, name, dtype):
    model = nn.Sequential(layer := kind(300))
    before = getattr(layer, name)
    model.type(dtype)
    assert torch.equal(getattr(layer, name), before) and layer.state_dict()[name].dtype is torch.int64


@pytest.mark.parametrize("kind", [Permute, Conv1x1])
def test_an_average_of_two_permutations_is_the_same_after_loading_or_export(kind):
    layer, loaded, x = kind(48), kind(48), torch.randn(2, 48)
    (stored,) = (each for each in layer.buffers() if not each.is_floating_point())
    stored.copy_((stored + stored.flip(0)) // 2)  # Each value comes twice.
    loaded.load_state_dict(layer.state_dict())
    assert_close([loaded.function(x), loaded.inverse(x)], [layer.function(x), layer.inverse(x)])
    with torch.no_grad():
        assert_close(torch.export.export(layer, (x,)).module()(x), layer.function(x))
