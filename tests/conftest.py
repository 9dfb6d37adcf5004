import gc
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"  # for child processes, since the other cores are running tests too
torch.backends.cudnn.allow_tf32 = False


def pytest_collection_finish():
    gc.freeze()  # so that no collection goes through all that has been imported


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    """Also the default device for the test."""
    if request.param == "cpu":
        yield torch.device("cpu")
    else:
        with torch.device(request.param) as chosen:
            yield chosen
