"""What a step is made of, and what the steps of a run have in common."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..basics import accelerator
from ..basics.settings import Devices, current_settings, generators
from ..basics.trees import tensors_in
from ..checks.fingerprint import Fingerprint
from ..checks.verify import Gauge
from ..scope import Options


class Bijection:
    """A function and its inverse. Each flag is a promise that spares the engine work, or asks it for more."""

    inverse: Any = None  # Without one, a step keeps its inputs.

    has_side_output = False  # The function returns `(outputs, more)`, and the inverse takes the outputs alone.
    # The inverse is right, and makes the same `reuse` calls last first. Outside those calls, neither direction reads a
    # module or a setting, draws random numbers or changes anything in place.
    is_trusted = False
    is_lossless = False  # The inverse restores every bit.
    checks_bits = False  # Backward is to make sure that it has.
    replays_random = True  # A replay draws the same random numbers as forward.

    # Under a tolerance
    is_foreign = False  # It is another library's, so it is judged by its inputs' own size, and mended in silence.
    is_on_trial = False  # The engine sets this while it tries the inverse.

    code: Sequence[Any] = ()  # the user's functions, if `function` and `inverse` only wrap them
    pace: Any = None  # for a part of a loop that has an inverse: the loop's `Pace`
    log: Any = None  # for several turns of any loop: their `ReuseLog`

    def __init__(self, function: Any, inverse: Any, layer: Any) -> None:
        """`layer` is the module or function that reports are to name."""
        self.function, self.inverse, self.layer = function, inverse, layer

    def note_left_plain(self, reason: str) -> None:
        """The engine calls this if it cannot replay the call, for one of the `reasons`."""

    def stored(self) -> dict[str, Any]:
        """The tensors that the function has left for the inverse, by the reason. Only `diagnose` asks."""
        return {}


class Run:
    """What the steps of a run share, such as its settings. It holds no step, since each step holds it."""

    ends: Sequence[Fingerprint | None] = ()  # of the last outputs, which everything is rebuilt from
    signatures: Sequence[Any] = ()  # of the tensors that the latest call saved; equal calls share the list
    random_states: list[bytes] | None = None  # of `generators` after the latest call, while the run is open
    graph_offset = 0  # where the run left the devices' generators, if it drew from them in a CUDA graph

    def __init__(self, options: Options, inputs: Any, gauge: Gauge | None) -> None:
        self.options, self.takes_samples = options, options.check and options.observer is None
        devices = frozenset([tensor.device for tensor in tensors_in(inputs) if not tensor.is_cpu])
        self.devices: Devices = devices or accelerator.devices_in_use()  # The code may move a CPU's tensors there.
        self.is_on_cpu = not devices
        self.settings, self.generators = current_settings(self.devices), generators(self.devices)
        self.gauge = gauge = gauge or Gauge()
        gauge.dtypes |= self.settings.autocast
        gauge.rounds_products |= self.settings.rounds_on_devices if devices else self.settings.rounds_on_cpu
