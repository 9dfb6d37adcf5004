"""Makes the CPU behave towards the engine as a GPU does."""

import torch

from invtorch import _request
from invtorch._engine import private
from invtorch._engine.checks import fingerprint
from invtorch._engine.scope import state
from invtorch.convert import _layer

THREAD_LOCALS = state, _request.waiting, _layer._thread


def imitate_accelerator(patch):
    """Reads count as waits, so checks are deferred. Backward sees none of its caller's thread-local state."""
    run_backward = torch.autograd._engine_run_backward

    def as_on_the_devices_thread(*args, **kwargs):
        if private.backward_id() >= 0:  # A backward inside another stays on that one's thread.
            return run_backward(*args, **kwargs)
        callers = [vars(local).copy() for local in THREAD_LOCALS]
        try:
            for local in THREAD_LOCALS:
                vars(local).clear()
                local.__init__()
            return run_backward(*args, **kwargs)
        finally:
            for local, values in zip(THREAD_LOCALS, callers, strict=True):
                vars(local).clear()
                vars(local).update(values)

    patch.setattr(fingerprint, "reads_are_free", lambda tensor: False)
    patch.setattr(torch.autograd, "_engine_run_backward", as_on_the_devices_thread)
