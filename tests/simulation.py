"""Builds the device "simulated" of `simulation.cpp`. It becomes the process's accelerator, for good."""

import contextlib
import hashlib
import subprocess
import types
from pathlib import Path

import torch

from invtorch._engine.basics import accelerator

NAME = "simulated"
SOURCE = Path(__file__).with_suffix(".cpp")


def build():
    """It takes about a minute, once for each version of the source and of PyTorch."""
    digest = hashlib.sha256(SOURCE.read_bytes()).hexdigest()[:12]
    library, root = (
        SOURCE.parent.parent / "build" / f"{NAME}-{torch.__version__}-{digest}.so",
        Path(torch.__file__).parent,
    )
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        options = "-std=c++20", "-shared", "-fPIC", f"-I{root}/include", f"-L{root}/lib", "-lc10", "-ltorch_cpu"
        subprocess.run(["c++", SOURCE, *options, "-o", library.with_suffix(".part")], check=True)
        library.with_suffix(".part").rename(library)
    return library


def register():
    torch.utils.rename_privateuse1_backend(NAME)
    torch.ops.load_library(build())
    native, module = torch.ops.simulation, types.ModuleType(NAME)
    module.is_available = module.is_initialized = lambda: True
    module.device_count, module.current_device = lambda: 1, lambda: 0
    module.device = lambda device: contextlib.nullcontext()
    module.synchronize = lambda device=None: None
    module._initialized, module._is_in_bad_fork = True, lambda: False
    module.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
    module.get_rng_state = lambda device=None: native.get_rng_state()
    module.set_rng_state = lambda state, device=None: native.set_rng_state(state)
    module.manual_seed_all = lambda seed: native.set_rng_state(torch.Generator().manual_seed(seed + 1).get_state())
    module.rounds = True  # each tensor up to 512 bytes
    module.memory_allocated = lambda device=None: native.allocated(module.rounds)
    module.max_memory_allocated = lambda device=None: native.peak(module.rounds)
    module.reset_peak_memory_stats = lambda device=None: native.reset_peak()
    torch._register_device_module(NAME, module)
    accelerator.WITH_QUEUES.add(NAME)
