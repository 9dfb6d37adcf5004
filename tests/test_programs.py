import textwrap

import pytest
from helpers import run_python

pytestmark = pytest.mark.cpu_only


def run_with_programs(code):
    """In a child, since `configure` changes settings of the whole process."""
    start = "import sys; sys.path.insert(0, 'tests'); import programs; programs.configure()"
    return run_python("-c", start + textwrap.dedent(code))


@pytest.mark.parametrize("options", [[], ["--imitated"]], ids=["as it is", "as an accelerator"])
def test_drawn_programs_agree_with_plain_autograd(options):
    child = run_python("tests/programs.py", 150, *options)
    assert child.returncode == 0, child.stderr
    tally = {word: int(number) for word, number in (line.split(": ") for line in child.stdout.splitlines())}
    assert tally["programs"] == 150
    assert tally["compared"] > 120
    assert tally["freed an input"] > 48


def test_only_a_program_that_blows_up_is_excused():
    """The two vocabularies differ here by a factor, which stands for rounding or for a fault."""
    code = """
        setup = ["m = n = Linear(4, 4)", "k = m", "pass", "a, b, c, p = [data(True) for _ in range(4)]"]
        for factor, line in (1 + 1e-15, "see((a * factor * 1e12).sin())"), (1 + 1e-7, "see(a * factor)"):
            programs.PLAIN["factor"], programs.INVERTIBLE["factor"] = 1, factor
            print(*programs.check([*setup, line]))
    """
    child = run_with_programs(code)
    assert child.stdout == "ill-conditioned\n" and "see(a * factor) is off by" in child.stderr


def test_a_leak_counts_unless_it_is_pytorchs_own():
    code = """
        setup = ["m = n = Linear(4, 4)", "k = m", "pass", "a, b, c, p = [data(True) * 1 for _ in range(4)]"]
        for line in "a.retain_grad(); gradient(loss(a.square()), [a], create_graph=True)", "m.kept = m(a)":
            print(programs.interpret(programs.INVERTIBLE, [*setup, line]).leaks > 0)
    """
    child = run_with_programs(code)
    assert child.stdout.split() == ["False", "True"], child.stderr


def test_the_oracle_rounds_exact_streams_to_their_grid():
    """Otherwise a deep program would magnify half a step of the grid into a false alarm."""
    code = """
        setup = ["m = n = Additive(Net(2, 2), exact=True)", "k = m", "pass", "a = b = c = p = data(True)"]
        print(*programs.check([*setup, "see((m(a * 1) * 1e12).sin())", "see((m.reversed()(a * 1) * 1e12).sin())"]))
    """
    child = run_with_programs(code)
    assert child.stdout == "compared\n", child.stderr
