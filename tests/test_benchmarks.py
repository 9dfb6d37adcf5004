"""The benchmark runs, and reports what it should. No test judges a time."""

import sys

import pytest
import torch
from helpers import engine_runs

from benchmarks import __main__ as command
from benchmarks import accuracy, measure, report, resident, workloads
from benchmarks.full_size import FULL_SIZE

pytestmark = [pytest.mark.cpu_only, pytest.mark.filterwarnings("ignore:::(memcnn|revlib|revtorch)")]
SMALL = {"width": 64, "channels": 2, "hidden": 4, "blocks": 2, "steps": 2, "segment": 1, "batch": 2, "tokens": 4}
SMALL |= {"size": 8, "compiled": False}


def run(tmp_path, *arguments):
    command.main([*arguments, "--rounds", "2", "--out", str(tmp_path)])
    return (tmp_path / "results.md").read_text()


def shrunk(make):
    return lambda: make(**{name: SMALL[name] for name in make.keywords.keys() & SMALL.keys()})


def test_the_command_writes_tables_and_a_plot(tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    monkeypatch.setattr("benchmarks.overhead.SUBNETWORKS", 4)
    assert run(tmp_path, "--only", "tiny", "depth", "--depths", "1", "2").count("| invtorch |") == 2
    assert (tmp_path / "memory-depth.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("part", ["vit-b", "gpt-1k", "revnet-110", "conv-3d", "glow-32", "wave"])
def test_each_kind_of_full_size_model_in_small(part, tmp_path, monkeypatch):
    def seconds(step, device):
        assert not torch.overrides.has_torch_function((torch.ones(1),)), "a default device would slow the step"
        return 1

    monkeypatch.setattr(measure, "seconds", seconds)
    monkeypatch.setitem(FULL_SIZE, part, shrunk(FULL_SIZE[part]))
    rows = [line.strip("| ").split(" | ") for line in run(tmp_path, "--only", part, "--waits").splitlines()]
    errors, waits = ({row[0]: row[column] for row in rows if len(row) == 6} for column in (4, 5))
    assert float(errors["invtorch"]) < 0.02 and float(errors["checkpoint"]) == 0
    assert (waits["method"], waits["plain"], waits["invtorch"]) == ("host waits", "0", "1")
    assert waits.get("invtorch, exact", "2") == "2"


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_:FutureWarning")
def test_the_three_llamas_train_the_same_weights():
    pytest.importorskip("transformers")
    case = shrunk(FULL_SIZE["llama"])()
    plain, checkpointed = (measure.gradient(case.weights, case.steps[name]) for name in ("plain", "checkpoint"))
    with engine_runs():
        converted = measure.gradient(case.weights, case.steps["invtorch"])
    assert torch.equal(checkpointed, plain) and 0 < measure.relative_error(converted, plain) < 1


def test_cuda_gets_the_full_sizes_and_builds_them_on_the_device():
    assert set(command.default_parts(torch.device("cuda"))) >= FULL_SIZE.keys()
    assert not set(command.default_parts(torch.device("cpu"))) & FULL_SIZE.keys()
    case = command.build(FULL_SIZE["wave"], torch.device("meta"))
    assert case.weights.medium.is_meta and torch.ones(1).is_cpu


@pytest.mark.parametrize(
    ("error", "words"),
    [(torch.OutOfMemoryError(), "ran out of memory"), (ModuleNotFoundError(name="timm"), "timm is not installed")],
)
def test_a_part_that_cannot_run_is_skipped(error, words, tmp_path, monkeypatch):
    def fail():
        raise error

    monkeypatch.setitem(FULL_SIZE, "vit-b", fail)
    assert words in run(tmp_path, "--only", "vit-b")


def test_a_device_that_cannot_be_timed_is_refused(capsys):
    with pytest.raises(SystemExit):
        command.main(["--device", "meta"])
    assert "cannot use --device meta" in capsys.readouterr().err


def test_the_accuracy_table_has_each_precision(monkeypatch):
    monkeypatch.setattr(workloads, "is_missing", lambda method: method in accuracy.PEERS)
    monkeypatch.setattr(accuracy, "METHODS", ("invtorch", "invtorch, exact"))
    (full, _), (half, exact) = (accuracy.errors(each, 8, torch.device("cpu")) for each in ("float32", "bf16 weights"))
    assert float(exact) == 0 < float(full) < 1e-5 < float(half.removesuffix(", warns"))


def test_a_peer_that_is_not_installed_is_skipped(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    case = workloads.deep(2)
    monkeypatch.undo()
    results = measure.measure(case, 2, torch.device("cpu"))
    assert report.comparison(case, results).count("skipped: not installed") == 3
    assert results["plain"].error == 0 < results["invtorch"].error < 1e-5


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_process_memory_counts_what_a_step_keeps():
    # Plain autograd keeps four activations of 2 MiB for each of these blocks.
    mib, _ = resident.in_new_process(resident.chain, "plain", 4)
    assert mib > 4 * 4 * 2
