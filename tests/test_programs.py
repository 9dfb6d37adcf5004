import pytest
from helpers import run_python

pytestmark = pytest.mark.cpu_only


@pytest.mark.parametrize("options", [[], ["--imitated"]], ids=["as it is", "as an accelerator"])
def test_drawn_programs_agree_with_plain_autograd(options):
    child = run_python("tests/programs.py", 150, *options)
    assert child.returncode == 0, child.stderr
    tally = {word: int(number) for word, number in (line.split(": ") for line in child.stdout.splitlines())}
    assert tally["programs"] == 150
    assert tally["compared"] > 120
    assert tally["freed an input"] > 48
