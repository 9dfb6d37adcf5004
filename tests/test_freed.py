import pytest
from helpers import BARE_PYTEST, run_python


@pytest.mark.cpu_only  # the child goes through the devices
def test_freed_inputs_in_a_child_process(pytestconfig):
    child = run_python(*BARE_PYTEST, "tests/freed_inputs.py", f"--devices={pytestconfig.getoption('devices')}")
    assert child.returncode == 0, child.stdout + child.stderr
