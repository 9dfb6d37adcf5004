import pytest
from helpers import BARE_PYTEST, run_python


@pytest.mark.cpu_only  # the child goes through the devices
def test_freed_inputs_in_a_child_process(pytestconfig):
    files = "tests/freed_inputs.py", "tests/stopped_passes.py"
    child = run_python(*BARE_PYTEST, *files, f"--devices={pytestconfig.getoption('devices')}")
    assert child.returncode == 0, child.stdout + child.stderr
