from helpers import run_python


def test_freed_inputs_in_a_child_process():
    child = run_python("-m", "pytest", "-q", "-n0", "tests/freed_inputs.py")
    assert child.returncode == 0, child.stdout + child.stderr
