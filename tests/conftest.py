import contextlib
import gc
import itertools
import os
import sys
import warnings

import pytest
import simulation
import torch
from hypothesis import HealthCheck, settings
from imitation import imitate_accelerator

from invtorch._engine import private
from invtorch._engine.basics import accelerator
from invtorch._engine.checks import fingerprint, verify
from invtorch._engine.scope import state
from invtorch._engine.snapshots.search import forget_classes

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"  # for child processes, since the other cores are running tests too
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")  # Scalar C++ compiles in a fraction of the time.
torch.backends.cudnn.allow_tf32 = False
gc.set_threshold(50_000)  # Deep graphs and the compilers make many objects, and little garbage.

CHOOSE_THEIR_DEVICE = "test_accelerator", "test_cuda", "test_cuda_graphs", "test_private", "test_structure"


def pytest_addoption(parser):
    parser.addoption(
        "--devices",
        default="cpu,cuda" if torch.cuda.is_available() else "cpu",
        help="where each test runs, with commas between; `imitated` is the CPU, which the engine takes for a GPU, and "
        "`simulated` is a device in the host's memory, which needs a C++ compiler",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "cpu_only: the test is about the CPU, or about no device")
    config.addinivalue_line("markers", "not_simulated(what): the test needs something that the simulated device lacks")
    if simulation.NAME in config.getoption("devices", "cpu").split(","):
        simulation.register()


def pytest_generate_tests(metafunc):
    devices = metafunc.config.getoption("devices", "cpu").split(",")
    is_exempt = metafunc.module.__name__ in CHOOSE_THEIR_DEVICE
    if devices != ["cpu"] and not (is_exempt or metafunc.definition.get_closest_marker("cpu_only")):
        metafunc.parametrize("device", devices, indirect=True)


@pytest.fixture(autouse=True, scope="module")
def frozen_heap():
    """Hides what earlier tests have imported and cached from the collector, and from the search for a layer's path."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def no_overflow_so_far(monkeypatch):
    monkeypatch.setattr(verify, "_overflows_in_float16", itertools.count())


@pytest.fixture(autouse=True)
def no_graph_so_far(monkeypatch):
    monkeypatch.setattr(torch.cuda.graph, "default_capture_stream", None)
    monkeypatch.setattr(private.ownership, "has_captured", False)


@pytest.fixture(autouse=True)
def engine_leaves_no_trace():
    """Each test also shows that the engine puts back the switches that it sets for a call."""

    def switches():
        hooks = list(torch.nn.modules.module._global_forward_pre_hooks)
        of_pytorch = torch.is_autocast_cache_enabled(), torch.is_grad_enabled(), private.may_optimise_scripts()
        return *of_pytorch, hooks, private.saver(), state.options, state.call, state.is_watching

    before = switches()
    yield
    assert switches() == before


def allocate_cublas_workspaces(device):
    """A thread's first product allocates megabytes for good, which would count in the peak of any test that ran it."""

    def products(_=None):
        matrix = torch.ones(8, 8, device=device)
        matrix[0].addmm(matrix, matrix).mm(matrix)

    products()
    leaf = torch.ones((), device=device, requires_grad=True)
    leaf.register_hook(products)  # for backward's thread
    (2 * leaf).backward()


@pytest.fixture(autouse=True)
def device(request):
    """Every test runs on each of `--devices`, which is then the default device, unless it is marked `cpu_only`."""
    name = getattr(request, "param", "cpu")
    if name == simulation.NAME and (lack := request.node.get_closest_marker("not_simulated")):
        pytest.skip(f"the simulated device has no {lack.args[0]}")
    chosen = torch.device("cpu" if name == "imitated" else name)
    if chosen.type == "cuda":
        allocate_cublas_workspaces(chosen)
    with pytest.MonkeyPatch.context() as patch, contextlib.nullcontext() if name == "cpu" else chosen:
        if name == "imitated":
            imitate_accelerator(patch)
        yield chosen


@pytest.fixture(params=["at once", "deferred"])
def checks(request, monkeypatch):
    """Runs a test with both kinds. Deferred is how checks run on an accelerator."""
    if request.param == "deferred":
        monkeypatch.setattr(fingerprint, "reads_are_free", lambda tensor: False)
    return request.param


@pytest.fixture
def no_warning_so_far(monkeypatch):
    """For a warning that a process gets only once."""
    monkeypatch.setattr(sys.modules["invtorch._engine.scope"], "_warnings_given", set())


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def no_accelerator(monkeypatch):
    """Once another test has started one, each call on the CPU also reads its generator."""
    monkeypatch.setattr(accelerator, "_backend", lambda: None)


@pytest.fixture
def deterministic():
    """For comparisons of bits. By default, a GPU's scatters and convolutions' gradients add in any order."""
    torch.use_deterministic_algorithms(True, warn_only=True)  # A warning still fails the test.
    with warnings.catch_warnings():
        # Older versions ask for a setting that matters only if cuBLAS runs on several streams.
        warnings.filterwarnings("ignore", "Deterministic behavior was enabled.*CuBLAS")
        yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def patch_forward(monkeypatch):
    """Replaces the `forward` of a class, as if no layer had run yet."""
    forget_classes()
    yield lambda kind, forward: monkeypatch.setattr(kind, "forward", forward)
    forget_classes()


@pytest.fixture
def loopback(monkeypatch):
    """Keeps the traffic between ranks on this machine."""
    if not torch.distributed.is_available():
        pytest.skip("PyTorch was built without `torch.distributed`")
    if (interface := {"linux": "lo", "darwin": "lo0"}.get(sys.platform)) is None:
        pytest.skip("the name of this system's loopback interface is not known")
    for name in "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME":
        monkeypatch.setenv(name, interface)


@pytest.fixture
def process_group(loopback):
    """Of one rank. It outlives the test's DDP model: as its last owner, that could deadlock with Gloo's thread."""
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield
    gc.collect()
    torch.distributed.destroy_process_group()
