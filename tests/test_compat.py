"""Both compatibility layers, against the real libraries and against the weights that those saved."""

import copy
import inspect
import pickle
import warnings

import pytest
import torch
from fixtures.compat.compat_models import FOLDER, MODELS, SHAPE, conv
from helpers import Counted, gradients, mlp, peak, relative_error
from torch import nn
from torch.testing import assert_close

from invtorch import compat

each_model = pytest.mark.parametrize("name", MODELS)
each_library = pytest.mark.parametrize("name", ["memcnn", "revtorch"])
runs_memcnn = pytest.mark.filterwarnings("ignore:TypedStorage is deprecated")


def ours(name):
    return getattr(compat, name.partition("-")[0])


def theirs(name):
    with warnings.catch_warnings():  # importing MemCNN warns, and installs a filter
        warnings.simplefilter("ignore")
        return pytest.importorskip(name.partition("-")[0])


def stack(library, subnetworks):
    if hasattr(library, "ReversibleSequence"):
        return library.ReversibleSequence(nn.ModuleList(library.ReversibleBlock(f, g) for f, g in subnetworks))
    return nn.Sequential(*(library.InvertibleModuleWrapper(library.AdditiveCoupling(f, g)) for f, g in subnetworks))


@each_model
def test_saved_weights_load_and_give_the_saved_output(name, device):
    saved = torch.load(FOLDER / f"{name}.pt", map_location=device)
    model = MODELS[name](ours(name)).eval()
    model.load_state_dict(saved["state_dict"], strict=True)
    assert list(model.state_dict()) == list(saved["state_dict"])  # optimizer state goes by this order
    assert_close(model(saved["input"]), saved["output"])


@each_model
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_made_between_forward_and_backward_trains_alike(name, duplicate):
    model, x = MODELS[name](ours(name)), torch.randn(SHAPE)
    loss = model(x.clone()).square().sum()
    twin = duplicate(model)
    loss.backward()
    assert all(gradient is None for gradient in gradients(twin))
    twin(x).square().sum().backward()
    assert_close(gradients(twin), gradients(model))


@each_library
def test_names_and_signatures_are_the_real_ones(name):
    def arguments(target):
        parameters = inspect.signature(target).parameters.values()
        return [(each.name, each.default) for each in parameters if each.kind is not each.KEYWORD_ONLY]

    real = {key: value for key, value in vars(theirs(name)).items() if callable(value)}
    assert set(ours(name).__all__) == set(real)
    for key, value in real.items():
        assert arguments(getattr(ours(name), key)) == arguments(value)


@each_model
def test_attributes_are_the_real_ones(name):
    real, model = MODELS[name](theirs(name)), MODELS[name](ours(name))
    for path, module in real.named_modules():
        twin = model.get_submodule(path)
        assert type(twin).__name__ == type(module).__name__
        for key in vars(module).keys() - vars(nn.Module()).keys() - {"random_seeds"}:
            assert getattr(twin, key) == getattr(module, key)


@runs_memcnn
@each_model
@pytest.mark.parametrize("training", [False, True])
def test_outputs_are_the_real_ones(name, training):
    real, model = MODELS[name](theirs(name)).train(training), MODELS[name](ours(name)).train(training)
    model.load_state_dict(real.state_dict(), strict=True)
    x = torch.randn(SHAPE)
    assert torch.equal(model(x.clone()), real(x.clone()))
    if hasattr(real, "inverse"):
        assert torch.equal(model.inverse(x.clone()), real.inverse(x.clone()))
    assert_close(model.state_dict(), real.state_dict(), rtol=0, atol=0)


@runs_memcnn
@pytest.mark.parametrize(("name", "real_calls"), [("memcnn", 3), ("revtorch", 2)])
def test_gradients_are_the_real_ones_with_two_calls_of_each_subnetwork(name, real_calls):
    subnetworks = [(Counted(mlp(3).double()), Counted(mlp(3).double())) for _ in range(3)]
    x, found = torch.randn(5, 6, dtype=torch.float64, requires_grad=True), []
    for library, calls in ((theirs(name), real_calls), (ours(name), 2)):
        pairs = copy.deepcopy(subnetworks)
        model = stack(library, pairs)
        model(x.clone()).square().sum().backward()
        assert {each.calls for pair in pairs for each in pair} == {calls}
        found.append(gradients(model))
    assert relative_error(*found) < 1e-12


@runs_memcnn
@each_library
def test_peak_memory_is_no_higher_than_the_real_one(name):
    x = torch.randn(512, 64, requires_grad=True)

    def measure(library):
        model = stack(library, [(mlp(32), mlp(32)) for _ in range(8)])
        return peak(lambda: model(x.clone()).square().sum().backward())

    assert measure(ours(name)) <= measure(theirs(name))


@each_library
def test_peak_memory_is_flat_in_depth(name, device):
    x = torch.randn(512, 64)

    def measure(depth):
        model = stack(ours(name), [(mlp(32), mlp(32)) for _ in range(depth)])
        return peak(lambda: model(x.clone()).square().sum().backward(), device)

    assert measure(24) - measure(4) < x.nbytes


@each_library
@pytest.mark.parametrize("input_needs_grad", [False, True])
def test_dropout_and_batch_norm_train_as_in_plain_autograd(name, input_needs_grad, device):
    def subnetwork():
        return Counted(nn.Sequential(conv(), nn.Tanh(), nn.Dropout()).double())

    def plain(x):
        for f, g in twins:
            x1, x2 = (half.contiguous() for half in x.chunk(2, 1))
            y1 = x1 + f(x2)
            x = torch.cat([y1, x2 + g(y1)], 1)
        return x

    def step(model, pairs):
        torch.manual_seed(1)
        x = torch.randn(SHAPE, dtype=torch.float64, requires_grad=input_needs_grad)
        y = model(x)
        y.square().sum().backward()
        modules = nn.ModuleList(each for pair in pairs for each in pair)
        return y, x, x.grad, gradients(modules), modules.state_dict(), torch.rand(1)

    subnetworks = [(subnetwork(), subnetwork()) for _ in range(3)]
    twins = copy.deepcopy(subnetworks)
    assert_close(step(stack(ours(name), subnetworks), subnetworks), step(plain, twins), rtol=1e-10, atol=1e-10)
    assert {each.calls for pair in subnetworks for each in pair} == {2}


@each_library
def test_backward_runs_any_number_of_times(name):
    model = stack(ours(name), [(mlp(3), mlp(3)) for _ in range(3)]).double()
    loss = model(torch.randn(5, 6, dtype=torch.float64)).square().sum()
    once = torch.autograd.grad(loss, list(model.parameters()), retain_graph=True)
    for _ in range(3):
        loss.backward(retain_graph=True)
    assert relative_error(gradients(model), [3 * each for each in once]) < 1e-12


@each_library
@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor")  # Dynamo reads it after a graph break
def test_a_compiled_model_trains_and_recomputes(name):
    f, g, x = mlp(3), mlp(3), torch.randn(5, 6)
    model = stack(ours(name), [(f, g), (g, f)])
    expected = torch.autograd.grad(model(x.clone()).square().sum(), list(model.parameters()))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        y = torch.compile(model, backend="eager")(x.clone())
    y.square().sum().backward()
    assert not saved
    assert_close(gradients(model), list(expected))
