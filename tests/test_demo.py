import contextlib
import functools
import re

import pytest
import torch
from helpers import run_python

import invtorch
from invtorch import demo

pytestmark = pytest.mark.cpu_only


def losses(mode=contextlib.nullcontext, **options):
    torch.manual_seed(0)
    with mode():
        return torch.tensor(demo.train(demo.LanguageModel(2, **options), demo.read(None), 60, quiet=True))


def test_the_loss_falls_and_follows_plain_autograds(monkeypatch):
    monkeypatch.setattr(demo, "CONTEXT", 32)
    counts = torch.bincount(demo.read(None).long())
    entropy = torch.special.entr(counts / counts.sum()).sum()
    invertible = losses()
    assert invertible[-10:].mean() < entropy - 0.4
    torch.testing.assert_close(invertible, losses(invtorch.disabled), rtol=0, atol=1e-3)
    torch.testing.assert_close(invertible, losses(exact=True), rtol=0, atol=1e-2)


FLAGS = ["--depth", "2", "--steps", "3", "--device", "cpu"]
REPORT = re.compile(r"step 3/3.*loss before.*sample:.*plain.*checkpoint.*invertible", re.DOTALL)


def test_it_runs_with_no_warning_even_without_numpy():
    code = "import runpy, sys; sys.modules['numpy'] = None; runpy.run_module('invtorch.demo', run_name='__main__')"
    child = run_python("-c", code, *FLAGS)
    assert (child.returncode, child.stderr) == (0, "")
    assert REPORT.search(child.stdout) and not child.stdout.endswith("0.0e+00\n")


def test_exact_under_autocast_has_no_gradient_error(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["demo", *FLAGS, "--exact", "--autocast"])
    monkeypatch.setattr(demo, "BATCH", 2)
    monkeypatch.setattr(demo, "sample", functools.partial(demo.sample, length=8))
    demo.main()
    printed = capsys.readouterr()
    assert REPORT.search(printed.out) and printed.out.endswith("0.0e+00\n") and not printed.err


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read"),
        (b"", "is empty"),
        (b"short", "too short"),
        ("text ".encode("utf-16") * 20, "not UTF-8"),
        ("text ".encode("utf-16-le") * 20, "not UTF-8"),
    ],
)
def test_a_bad_file_gets_one_line(content, message, tmp_path):
    path = tmp_path / "text"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(SystemExit, match=rf"\Aerror: .*{message}.*\Z"):
        demo.read(path)


def test_a_file_reads_the_same_as_windows_saves_it(tmp_path):
    text = "naïve line\n" * 10
    (tmp_path / "text").write_text(text, "utf-8-sig", newline="\r\n")
    assert bytes(demo.read(tmp_path / "text").tolist()) == text.encode()


@pytest.mark.parametrize("flags", [["--steps", "0"], ["--device", "nothing"]])
def test_a_bad_flag_gets_one_line(flags, monkeypatch):
    monkeypatch.setattr("sys.argv", ["demo", *flags])
    with pytest.raises(SystemExit, match=rf"\Aerror: .*{flags[0]}.*\Z"):
        demo.parse()
