import copy
import dataclasses
import functools
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import gradients, is_freed, mlp, on_accelerator, peak, random_state, run_python
from torch import nn

import invtorch
from invtorch import InvertibleModule, InvertibleSequential, diagnose
from invtorch._advice import size
from invtorch._meter import peak_bytes
from invtorch.nn import ActNorm, AdditiveCoupling


def couplings(depth, *middle):
    return [AdditiveCoupling(mlp(8, *copy.deepcopy(middle)), mlp(8)) for _ in range(depth)]


def test_the_meter_counts_what_is_alive_at_once(device):
    def step():
        kept = torch.empty(1024)
        for _ in range(3):
            torch.empty(2048)
        return kept

    assert peak_bytes(step, device) == 3072 * 4


def test_the_figures_are_those_of_real_steps(device):
    net, x = InvertibleSequential(*couplings(12, nn.Dropout())), torch.randn(512, 16)
    result = diagnose(net, x, loss=torch.sum)
    assert list(result.peak_bytes) == list(result.seconds) == ["plain", "checkpoint", "invertible"]
    assert result.peak_bytes["plain"] > result.peak_bytes["checkpoint"] > result.peak_bytes["invertible"]
    real = peak(lambda: net(x).sum().backward(), device)  # On an accelerator it has samples, which `diagnose` skips.
    assert result.peak_bytes["invertible"] == pytest.approx(real, rel=0.05 * on_accelerator(), abs=0)
    assert 0 < result.gradient_error < 1e-5 and min(result.seconds.values()) > 0
    assert all(word in str(result) for word in ("invertible", "peak MiB", "11 AdditiveCoupling"))


def test_it_leaves_everything_as_it_was():
    net = nn.Sequential(ActNorm(16), *couplings(2, nn.BatchNorm1d(16), nn.Dropout()))
    head, x = nn.Linear(16, 1), torch.randn(32, 16, requires_grad=True)
    net[1].f[0].weight.grad = torch.ones(16, 8)

    def state():
        return net.state_dict(), gradients(net), gradients(head), x, x.grad, random_state()

    before, parameters = copy.deepcopy(state()), list(net.parameters())
    diagnose(net, x, loss=lambda y: head(y).sum())
    assert not is_freed(x) and all(a is b for a, b in zip(net.parameters(), parameters, strict=True))
    torch.testing.assert_close(state(), before, rtol=0, atol=0)


class Listed(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)
        self.listed = [self.weight]

    def forward(self, x, batch):
        return super().forward(x) + x @ self.listed[0] + batch.label


@pytest.mark.parametrize("has_grad", [False, True])
def test_it_leaves_listed_parameters_and_the_graph_of_the_context_alone(has_grad):
    grad = torch.ones(8, 8) if has_grad else None
    layer, encoder = AdditiveCoupling(Listed()), nn.Linear(3, 8)
    batch = SimpleNamespace(label=encoder(torch.randn(4, 3)).tanh())
    layer.f.weight.grad = copy.deepcopy(grad)
    assert diagnose(layer, torch.randn(4, 16), batch=batch).gradient_error < 1e-5
    torch.testing.assert_close(layer.f.weight.grad, grad, rtol=0, atol=0)
    assert encoder.weight.grad is None
    batch.label.sum().backward()
    assert encoder.weight.grad.any()


class Wrong(InvertibleModule):
    def function(self, x, factor):
        return (x * factor).sinh()

    def inverse(self, y, factor):
        return y.asinh()


def test_each_layer_has_its_error_and_the_reason_it_kept_its_input():
    layers = couplings(5)
    layers[1].keep_input, layers[2].checkpoint, layers[3].invertible = True, False, False
    result = diagnose(InvertibleSequential(*layers, Wrong()), torch.randn(32, 16), factor=0.5)
    reports = {name.split()[0]: report for name, report in result.layers.items()}
    assert [reports[name].kept for name in "12345"] == [
        "`keep_input=True`",
        "`checkpoint=False`",
        "`invertible=False`",
        None,
        None,
    ]
    assert reports["5"].error == pytest.approx(0.5, abs=1e-3) and result.gradient_error > 0.1


def test_an_input_that_something_else_holds_is_explained():
    net = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), invtorch.InvertibleLinear(4, 4))
    assert "holds its storage" in diagnose(net, torch.randn(3, 4)).layers["2 InvertibleLinear"].kept


def test_bad_input():
    with pytest.raises(TypeError, match="takes an nn"):
        diagnose(torch.ones(1), torch.ones(1))
    with pytest.raises(ValueError, match="needs a gradient"):
        diagnose(nn.Identity(), torch.ones(1))


@pytest.mark.parametrize("is_leaf", [False, True])
def test_a_batch_object_stays_as_it_was(is_leaf):
    """Its tensors lie as deep as those of a heterogeneous graph, and the model binds a new one in their place."""
    net, source = nn.Sequential(*couplings(3)), torch.randn(32, 16, requires_grad=True)
    x = source if is_leaf else source * 2
    batch, values = SimpleNamespace(stores={"paper": SimpleNamespace(mapping={"x": x})}), x.detach().clone()

    def forward(batch):
        mapping = batch.stores["paper"].mapping
        mapping["x"] = net(mapping["x"])
        return mapping["x"]

    assert 0 < diagnose(forward, batch).gradient_error < 1e-5
    assert batch.stores["paper"].mapping["x"] is x and not is_freed(x) and torch.equal(x, values)
    assert source.grad is None


def test_the_loss_sees_a_list_that_the_model_fills():
    layer, terms = Wrong(), []

    def forward(x, terms):
        terms.append(x.square().sum())
        return layer(x * 1, factor=1.0)

    def loss(y):
        (term,) = terms
        return y.sum() + term

    assert diagnose(forward, torch.randn(4, 4, requires_grad=True), terms=terms, loss=loss).gradient_error < 1e-5
    assert terms == []


def run_all(layers, x):
    return functools.reduce(lambda x, layer: layer(x), layers, x)


class Trainer:
    def __init__(self, layers):
        self.model = nn.Sequential(*layers)

    def step(self, x):
        return self.model(x)


def hidden(layers):
    """No search follows a class."""
    holder = type("Holder", (), {"layers": layers})
    return lambda x: run_all(holder.layers, x)


@pytest.mark.parametrize(
    ("wrap", "last"),
    [
        (lambda layers: [Trainer(layers).step], "model.7"),
        (lambda layers: [functools.partial(run_all, nn.ModuleList(layers))], "module.7"),
        (lambda layers: [run_all, nn.ModuleList(layers)], "module.7"),
        (lambda layers: [lambda x: run_all(layers, x)], "layers.7"),
        (lambda layers: [hidden(layers)], "module.7"),
    ],
    ids=["method", "partial", "argument", "list", "hidden"],
)
def test_it_finds_the_modules_however_a_function_reaches_them(wrap, last):
    net, x = nn.Sequential(*couplings(8)).bfloat16(), torch.randn(256, 16).bfloat16()
    expected, result = diagnose(net, x), diagnose(*wrap(list(net)), x)
    assert result.gradient_error == pytest.approx(expected.gradient_error) and result.gradient_error > 1e-4
    assert len(result.layers) == 8 and f"{last} AdditiveCoupling" in result.layers
    assert gradients(net) == [None] * len(list(net.parameters()))


def test_a_final_normalisation_does_not_hide_the_error():
    net = nn.Sequential(InvertibleSequential(*couplings(24)), nn.LayerNorm(16)).bfloat16()
    x, labels = torch.randn(64, 16).bfloat16(), torch.randint(16, (64,))
    real = diagnose(net, x, loss=lambda y: nn.functional.cross_entropy(y.float(), labels)).gradient_error
    assert 1e-3 < real / 3 < diagnose(net, x).gradient_error < 3 * real


class Shuffled(nn.Module):
    """It drops layers and mixes samples, as `draw` decides."""

    def __init__(self, draw):
        super().__init__()
        self.draw, self.layers = draw, nn.ModuleList(couplings(12))

    def forward(self, x):
        x = x.lerp(x.flip(0), float(self.draw()))
        for layer in self.layers:
            x = layer(x) if self.draw() < 0.7 else x
        return x


@pytest.mark.parametrize("library", [random, np.random])
def test_every_mode_gets_the_same_numbers_from_python_and_numpy(library):
    library.seed(0)
    result = diagnose(Shuffled(library.random), torch.randn(64, 16))
    after = library.random()
    library.seed(0)
    assert after == library.random()
    assert result.gradient_errors["plain"] == 0 < result.gradient_error < 1e-5


def test_a_step_that_does_not_repeat_is_not_taken_for_drift():
    result = diagnose(Shuffled(np.random.default_rng(0).random), torch.randn(64, 16))
    assert result.gradient_errors["plain"] > 0.1
    assert "Two steps of plain autograd differ" in result.advice[-2] and "cannot be judged" in result.advice[-1]


def test_a_global_module_that_a_model_calls_is_left_as_it_was(monkeypatch):
    class Model(nn.Sequential):
        def forward(self, x):
            return globals()["HEAD"](super().forward(x))

    monkeypatch.setitem(globals(), "HEAD", head := nn.BatchNorm1d(16))
    assert diagnose(Model(*couplings(2)), torch.randn(8, 16)).gradient_error < 1e-5
    assert head.weight.grad is None and head.num_batches_tracked == 0


def test_it_runs_under_inference_mode():
    net = InvertibleSequential(*couplings(2))
    with torch.inference_mode():
        assert 0 < diagnose(net, torch.randn(8, 16)).gradient_error < 1e-5


def test_a_compiled_subnetwork_gets_no_warning_about_global_hooks():
    layer = AdditiveCoupling(torch.compile(mlp(8), backend="eager"), mlp(8))
    assert diagnose(InvertibleSequential(layer, *couplings(1)), torch.randn(8, 16)).gradient_error < 1e-5


def test_a_large_output_in_float16_is_no_drift():
    net = InvertibleSequential(*couplings(4)).half()
    small, large = (diagnose(net, torch.randn(rows, 16).half()).gradient_error for rows in (256, 8192))
    assert 0 < large < 2 * small


class Lossy(InvertibleModule):
    def function(self, x):
        return 2 * x

    def inverse(self, y):
        return y / 3


@pytest.mark.parametrize("container", [list, tuple, dict])
def test_it_finds_the_weights_in_a_long_container(container):
    net = InvertibleSequential(*couplings(9), Lossy())
    names = [name for name, _ in net.named_parameters()]
    weights = [each.detach().clone().requires_grad_() for each in net.parameters()]
    held = dict(enumerate(weights)) if container is dict else container(weights)

    def model(x):
        return torch.func.functional_call(net, {name: held[at] for at, name in enumerate(names)}, x)

    assert len(held) > 64
    assert diagnose(model, torch.randn(8, 16)).gradient_error > 0.1
    assert all(each.grad is None for each in weights)


def test_it_leaves_no_gradient_on_a_long_list_of_named_weights():
    net = InvertibleSequential(*couplings(9), Lossy())
    pairs = [(name, each.detach().clone().requires_grad_()) for name, each in net.named_parameters()]
    assert diagnose(lambda x: torch.func.functional_call(net, dict(pairs), x), torch.randn(8, 16)).gradient_error > 0.1
    assert all(each.grad is None for _, each in pairs)


def test_a_slice_of_a_data_set_is_copied_without_the_rest():
    holder, data = SimpleNamespace(), torch.randn(1000, 16)
    holder.batch = data[:4]
    with invtorch._engine.sandbox(holder):
        assert holder.batch.untyped_storage().nbytes() == holder.batch.nbytes
        assert torch.equal(holder.batch, data[:4])


@dataclasses.dataclass(slots=True, frozen=True)
class Sample:
    x: torch.Tensor


@dataclasses.dataclass(slots=True, frozen=True)
class Batch(Sample):
    samples: list[Sample]


def test_it_compares_the_gradients_of_tensors_in_slots_and_leaves_none():
    x, other = (torch.randn(8, 4, requires_grad=True) for _ in range(2))
    batch, layer = Batch(x, [Sample(other)]), Wrong()
    assert diagnose(lambda batch: layer(batch.x + batch.samples[0].x, factor=2.0), batch).gradient_error > 0.1
    assert x.grad is None and other.grad is None


def test_other_tensors_in_slots_are_not_copied():
    layer = couplings(1)[0]
    layer.sample = Sample(data := torch.randn(1000, 16))
    with invtorch._engine.sandbox(layer):
        assert layer.sample.x is data


def test_a_trial_copies_a_tensor_that_a_function_transform_has_left_behind():
    layer, x = couplings(1)[0], torch.randn(4, 16)
    torch.func.grad(lambda h: setattr(layer, "last", h.detach()) or h.sum())(x)
    assert layer.check_inverse(x)


@pytest.mark.cpu_only
def test_it_warns_that_it_ends_a_running_profiler():
    script = """
        import torch, invtorch
        layer = invtorch.nn.AdditiveCoupling(torch.nn.Linear(2, 2))
        with torch.profiler.profile():
            print(invtorch.diagnose(layer, torch.randn(3, 4)).peak_bytes["plain"] > 0)
    """
    result = run_python("-c", script)  # A profiler that was ended in this way could upset other tests.
    assert result.stdout == "True\n" and "Call `diagnose` before yours starts" in result.stderr


def test_a_tensor_that_is_given_twice_stays_one():
    layer, x, seen = couplings(1)[0], torch.randn(4, 16), set()
    diagnose(lambda query, key: seen.add(query is key) or layer(query), x, key=x)
    assert seen == {True}


@pytest.mark.cpu_only
def test_a_model_that_uses_function_transforms_beside_its_layers():
    net, head = InvertibleSequential(*couplings(8)), nn.Linear(16, 1)
    result = diagnose(lambda x: torch.func.grad(lambda h: head(h).tanh().sum())(net(x)), torch.randn(256, 16))
    assert result.peak_bytes["invertible"] < result.peak_bytes["plain"] / 2 and result.gradient_error < 1e-5


@pytest.mark.cpu_only
def test_a_complex_model_that_drifts_is_told_that_it_cannot_be_exact():
    net = InvertibleSequential(AdditiveCoupling(nn.Linear(4, 4, dtype=torch.complex64)), Lossy())
    assert "needs real floating-point streams" in " ".join(
        diagnose(net, torch.randn(8, 8, dtype=torch.complex64)).advice
    )


def test_large_sizes_are_readable():
    assert [size(each * 2**20) for each in (999, 1000, 1536)] == ["999 MiB", "0.977 GiB", "1.5 GiB"]


def test_a_loss_that_is_no_tensor_is_refused():
    with pytest.raises(TypeError, match=r"returned a NoneType.*labels"):
        diagnose(nn.Linear(2, 2), torch.randn(3, 2), loss=lambda output: None)
