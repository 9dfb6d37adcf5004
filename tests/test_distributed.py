import socket

import pytest
from helpers import BARE_PYTEST, run_python

pytestmark = pytest.mark.not_simulated("collectives")


def torchrun(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launch = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}".split()
    child = run_python(*launch, *arguments)
    assert child.returncode == 0, child.stdout + child.stderr


def test_the_demo_ddp_and_fsdp_on_two_processes(device, loopback):
    torchrun(*BARE_PYTEST, "-x", "--devices", device.type, "tests/ranks.py")
