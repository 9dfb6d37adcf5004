"""What every conversion shares: patches that go on together, travel with the model, and come off again."""

import copy
import functools
import gc
import inspect
import io
import weakref

import pytest
import torch
from helpers import needs_torchscript
from torch import nn

from invtorch import convert
from invtorch.convert._patch import Patch, apply


def doubled(module, original, args, kwargs):
    return 2 * original(*args, **kwargs)


def double(model):
    return apply(model, [Patch(layer, doubled) for layer in model], "doubled")


def plus_one(original, x):
    return original(x) + 1


def reloaded(value):
    torch.save(value, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))


def test_only_calls_with_gradients_change_and_remove_restores_the_rest(model):
    x = torch.randn(3, 2)
    y, attributes, signature = model(x), dict(vars(model[0])), inspect.signature(model[0].forward)
    handle = double(model)
    assert torch.equal(model(x), 4 * y) and repr(handle) == "doubled"
    assert list(model.state_dict()) == ["0.weight", "1.weight"] and type(model[0]) is nn.Linear
    assert inspect.signature(model[0].forward) == signature
    with torch.no_grad():
        assert torch.equal(model(x), y)
    handle.remove()
    assert torch.equal(model(x), y) and vars(model[0]) == attributes and "removed" in repr(handle)
    double(model)
    handle.remove()  # is no longer about anything
    assert torch.equal(model(x), 4 * y)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, reloaded])
def test_a_copy_is_converted_and_has_its_own_weights(model, duplicate):
    x = torch.randn(3, 2)
    y, handle = model(x), double(model)
    twin, twins_handle = duplicate((model, handle))
    handle.remove()
    nn.init.zeros_(model[0].weight)
    assert torch.equal(twin(x), 4 * y)
    with pytest.raises(ValueError, match="already converted"):
        double(twin)
    twins_handle.remove()
    assert torch.equal(twin(x), y)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, reloaded])
def test_a_copy_is_restored_without_a_handle(model, duplicate):
    x = torch.randn(3, 2)
    y, names, handle = model(x), set(vars(model[0])), double(model)
    twin = duplicate(model)
    for _ in range(2):
        convert.remove(twin)
        assert torch.equal(twin(x), y) and set(vars(twin[0])) == names
    convert.remove(copy.copy(model[0]))
    assert torch.equal(model(x), 4 * y) and repr(handle) == "doubled"
    convert.remove(model)
    assert "removed" in repr(handle)
    double(model)
    handle.remove()  # is no longer about anything
    assert torch.equal(model(x), 4 * y)
    with pytest.raises(TypeError, match="not a Handle"):
        convert.remove(handle)


def test_a_refusal_converts_nothing(model):
    double(model[1:])
    with pytest.raises(ValueError, match=r"Linear \(at `1`\) is already converted.*remove\(\)"):
        double(model)
    assert "forward" not in vars(model[0])


@needs_torchscript
@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
def test_torchscript_is_refused(model):
    model[1] = torch.jit.script(model[1])
    with pytest.raises(TypeError, match="TorchScript"):
        double(model)
    assert "forward" not in vars(model[0])


def test_other_libraries_patches_stay(model):
    layer, x = model[0], torch.randn(3, 2)
    y = layer(x)
    layer.forward = before = functools.partial(plus_one, layer.forward)
    handle = double(model)
    assert torch.equal(layer(x), 2 * (y + 1))
    handle.remove()
    assert layer.forward is before
    handle = double(model)
    layer.forward = functools.update_wrapper(functools.partial(plus_one, layer.forward), layer.forward)
    with pytest.raises(ValueError, match="already converted"):
        double(model[:1])
    handle.remove()
    assert torch.equal(layer(x), y + 1 + 1)
    double(model)
    assert torch.equal(layer(x), 2 * (y + 1 + 1))
    layer.forward = functools.update_wrapper(functools.partial(plus_one, layer.forward), layer.forward)
    convert.remove(model)
    assert torch.equal(layer(x), y + 1 + 1 + 1)


def test_any_method_can_be_patched(model):
    apply(model, [Patch(model[0], doubled, "extra_repr")], "")
    assert model[0].extra_repr() == 2 * model[1].extra_repr()


def test_a_converted_model_is_freed_without_the_collector():
    model = nn.Sequential(nn.Linear(2, 2))
    handle, link, shallow = double(model), weakref.ref(model[0]), copy.copy(model[0])
    gc.disable()
    try:
        del model
        assert link() is None
    finally:
        gc.enable()
    with pytest.raises(ReferenceError, match="deepcopy"):
        shallow(torch.ones(2))
    handle.remove()


@pytest.mark.parametrize("hides_another_patch", [False, True])
@torch.no_grad()
def test_without_gradients_each_copy_compiles_to_one_graph_on_its_own_weights(model, hides_another_patch):
    twin, x = copy.deepcopy(model), torch.randn(3, 2)
    nn.init.eye_(twin[0].weight)
    torch.compiler.reset()
    call = torch.compile(lambda model, x: model(x), fullgraph=True, backend="eager")
    for each in (model, twin):
        if hides_another_patch:
            each[0].forward = functools.partial(plus_one, each[0].forward)
        y = each(x)
        double(each)
        assert torch.equal(call(each, x), y)
