"""Reads a number from a device without leaving the device idle."""

from torch import Tensor

from ..basics import accelerator
from ..checks import fingerprint


class Reading:
    """A scalar on its way to the host. Queue more work before you ask for it, and the device goes on with that."""

    def __init__(self, scalar: Tensor) -> None:
        self.is_free = fingerprint.reads_are_free(scalar)  # Then there is no reason to put it off.
        queue = accelerator.current_queue(scalar)
        self._scalar = scalar if queue is None else scalar.to("cpu", non_blocking=True)
        self._arrival = None if queue is None else queue.record_event()

    def value(self) -> int:
        """The number. It waits for the work that was queued before this was made, or for all if there is no queue."""
        if self._arrival is not None:
            self._arrival.synchronize()
        return int(self._scalar)
