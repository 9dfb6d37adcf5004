import re
import runpy

import pytest
import torch
from helpers import ROOT

pytestmark = pytest.mark.cpu_only
pytest.importorskip("sklearn")
image = pytest.importorskip("matplotlib.image")


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(ROOT / "examples" / "glow_digits.py"))


def test_glow_digits_learns_and_saves_a_picture(example, tmp_path, capsys):
    example["main"](["--steps", "20", "--out", str(tmp_path / "digits.png")])
    printed = capsys.readouterr().out
    first = float(re.search(r"step +1/20: (\S+)", printed)[1])
    bits = {name: float(value) for name, value in re.findall(r"^  (\w+) +(\S+)$", printed, re.MULTILINE)}
    assert 0 < bits["histograms"] < bits["uniform"]
    assert 0 < bits["Glow"] < first - 0.2
    picture = image.imread(tmp_path / "digits.png")[..., 0]
    assert 0.02 < (picture[:, picture.shape[1] // 2 :] < 0.5).mean() < 0.5  # the share of ink among the samples


def test_logit_is_invertible_and_has_the_right_log_determinant(example):
    layer, x = example["Logit"](), 17 * torch.rand(3, 1, 8, 8, dtype=torch.float64, requires_grad=True)
    assert layer.check_inverse(x)
    (slopes,) = torch.autograd.grad(layer.function(x).sum(), x)
    torch.testing.assert_close(layer.log_det(x), slopes.log().flatten(1).sum(1))
