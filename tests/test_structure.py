"""What keeps the engine cheap and easy to change: few Python calls, and imports that point one way."""

import ast
import functools
import gc
import graphlib
import importlib.util
import re
from operator import attrgetter
from unittest import mock

import pytest
import torch
from helpers import ROOT, engine_runs, is_freed
from torch import nn

import invtorch
from benchmarks.overhead import SUBNETWORKS, Half, overhead, python_calls
from benchmarks.wave import Wave
from invtorch._engine.checks import fingerprint
from invtorch._engine.snapshots.search import Search
from invtorch._engine.steps.step import Step

pytestmark = pytest.mark.usefixtures("no_accelerator")


@pytest.mark.parametrize(
    ("name", "most"),
    [
        ("invtorch", 100),
        ("invtorch, exact", 220.5),
        ("own layers in a chain", 170),
        ("own layers, alone", 300),
        ("bare functions", 300),
    ],
)
def test_python_calls_for_each_subnetwork(name, most):
    step = overhead(with_peers=False).steps[name]
    with engine_runs():
        step()
    gc.collect()
    assert 30 < python_calls(step) <= most


@pytest.mark.parametrize(("name", "most"), [("invtorch", 125), ("own layers in a chain", 215)])
def test_python_calls_when_the_checks_wait_on_a_device(name, most, monkeypatch):
    monkeypatch.setattr(fingerprint, "reads_are_free", attrgetter("is_meta"))
    step = overhead(with_peers=False).steps[name]
    with engine_runs():
        step()
    gc.collect()
    assert 100 < python_calls(step) <= most


def test_a_buffer_does_not_bring_back_the_search_of_its_subnetwork():
    def cost_of_a_buffer(modules):
        calls = []
        for has_buffer in (False, True):
            f = nn.Sequential(nn.Linear(2, 2), *(nn.Identity() for _ in range(modules)))
            if has_buffer:
                f[0].register_buffer("table", torch.ones(2))
            layer = invtorch.nn.AdditiveCoupling(f)
            gc.collect()
            calls.append(python_calls(lambda layer=layer: layer(torch.ones(1, 4)).sum().backward()))
        return calls[1] - calls[0]

    assert 0 < cost_of_a_buffer(20) == cost_of_a_buffer(1)


class ThroughMethod(Half):
    def update(self, b):
        return self.net(b)

    def function(self, a, b):
        return b, a + invtorch.reuse(self.update, b)

    def inverse(self, b, y):
        return y - invtorch.reuse(self.update, b), b


def test_a_layer_that_reuses_its_own_method_is_not_searched_again():
    layer = ThroughMethod(nn.Linear(2, 2))

    def step():
        sum(layer(torch.ones(1, 2), torch.ones(1, 2))).sum().backward()

    gc.collect()
    step()
    with engine_runs(), mock.patch.object(Search, "module", side_effect=AssertionError):
        step()


def test_python_calls_for_each_step_of_a_scan():
    wave = Wave(16, 601)
    with engine_runs():
        wave.gradient("scan")
    gc.collect()
    assert 20 < python_calls(lambda: wave.gradient("scan")) * SUBNETWORKS / 601 <= 60


class Logging(nn.Linear):
    def forward(self, x):
        self.log.append({"step": len(self.log)})
        return super().forward(x)


def test_a_log_costs_no_python_work_for_each_item():
    def calls(length):
        f = Logging(2, 2)
        f.log = [{"step": step} for step in range(length)]
        layer = invtorch.nn.AdditiveCoupling(f)
        count = python_calls(lambda: layer(torch.ones(1, 4)).sum().backward())
        assert len(f.log) == length + 3
        return count

    assert calls(10_000) <= calls(100) <= calls(10)


def test_the_optimizer_steps_of_one_backward_look_at_each_step_once():
    layers = nn.Sequential(*(invtorch.nn.AdditiveCoupling(nn.Linear(2, 2)) for _ in range(20)))
    optimizers = {weight: torch.optim.SGD([weight]) for weight in layers.parameters()}
    for weight in optimizers:
        weight.register_post_accumulate_grad_hook(lambda weight: optimizers[weight].step())
    y = layers(x := torch.ones(1, 4))
    assert is_freed(x)
    with mock.patch.object(Step, "reads", autospec=True, side_effect=Step.reads) as reads:
        y.sum().backward()
    steps = [each.args[0] for each in reads.call_args_list]
    assert len(layers) < len(steps) == len(set(steps))


def imports_of(path):
    """Every module of the package that a file imports, for types or inside a function too."""
    package = ".".join(path.relative_to(ROOT).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{each.name}" if f"{base}.{each.name}" in MODULES else base for each in node.names)


MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "invtorch").rglob("*.py")
}
IMPORTS = {name: set(imports_of(path)) & MODULES.keys() for name, path in MODULES.items()}


def test_there_is_no_import_cycle():
    order = list(graphlib.TopologicalSorter(IMPORTS).static_order())
    private, step, layers = (
        order.index(f"invtorch.{name}") for name in ("_engine.private", "_engine.steps.step", "nn")
    )
    assert private < step < layers


def test_the_engine_knows_nothing_of_layers():
    imported = set().union(*(IMPORTS[name] for name in MODULES if name.startswith("invtorch._engine")))
    assert imported and all(each.startswith("invtorch._engine") for each in imported)


def test_a_folder_of_the_engine_imports_only_from_those_listed_before_it():
    @functools.cache
    def reached_from(name):
        return set().union(IMPORTS[name], *map(reached_from, IMPORTS[name]))

    listed = re.findall(r"^    (\w+)  +[A-Z]", invtorch._engine.__doc__, re.MULTILINE)
    assert set(listed) == {path.parent.name for path in (ROOT / "invtorch/_engine").glob("*/__init__.py")}
    ranks = {name: rank for rank, folder in enumerate(listed) for name in MODULES if f"_engine.{folder}." in f"{name}."}
    for name, rank in ranks.items():
        assert not [each for each in reached_from(name) if ranks.get(each, rank) > rank], name
