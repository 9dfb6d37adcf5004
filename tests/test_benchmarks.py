"""The benchmark runs, and reports what it should. No test judges a time."""

import pytest
import torch
from helpers import run_python

from benchmarks import accuracy, measure, report, workloads


def test_the_command_writes_tables_and_a_plot(tmp_path):
    pytest.importorskip("matplotlib")
    child = run_python(
        "-m", "benchmarks", "--only", "tiny", "depth", "--depths", 2, 3, "--rounds", 2, "--out", tmp_path
    )
    assert child.returncode == 0, child.stderr
    assert (tmp_path / "results.md").read_text().count("| invtorch |") == 2
    assert (tmp_path / "memory-depth.png").read_bytes().startswith(b"\x89PNG")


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
