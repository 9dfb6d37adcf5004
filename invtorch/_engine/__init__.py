"""The engine: autograd's own graph, with the saved tensors taken out and put back on demand.

It imports no layer. A *step* is one call of a function that has an inverse. A *run* is a list of steps that feed each
other, and a lone call is a run of one. An input of a step is

    dropped      if the step lets go of it, to rebuild it in backward
    freed        if it is dropped, and its storage is emptied too, since the caller still has the tensor
    handed on    if the step returns it as one of its outputs
    held         if the first step of a run holds on to it, because it is kept or the run returns it
    kept         if no run may drop it

The code refers to these rules by number.

1. Keep the real graph. A step runs once, with gradients on, and autograd saves its tensors into slots (`steps.tape`).
2. Drop only when the step is over. A step that cannot be replayed, or that fits the budget, keeps its slots and is
   plain autograd (`forward.recording`, `forward.budget`).
3. Inside a run, an input is dropped by letting go of it (`forward.recorder`). Only the caller's own tensors, at the
   edge of a run, are resized and guarded (`forward.edge`, `forward.freed`, `forward.optimizers`).
4. Strong links point forwards: from a dropped input to the step that rebuilds it, and on to the next (`steps.step`).
   So reference counting frees everything, and backward follows the links with a loop (`backward.passes`).
5. Recompute only what is missing. The inverse's `reuse` calls fill the slots that the same calls had in forward
   (`backward.inversion`). The function runs again only if slots are still empty after that (`backward.rerun`).
6. A replay sees what forward saw, and leaves no trace (`steps.calls`). That holds for modules (`snapshots`), global
   settings (`basics.settings`), the layout of its arguments (`basics.layout`) and compiled code (`compiling`).
7. Compare every replay with a few numbers taken in forward, and warn or raise in one place (`checks`).
8. Under a tolerance, recompute an input that fails that comparison, from an earlier one (`backward.mending`).
   A loop makes one step of several turns (`steps.stretch`).

Each folder imports only from those above it in this list:

    private      Every private PyTorch name
    basics       Trees and layouts of tensors, global settings, and what an accelerator adds
    checks       Fingerprints and samples, and the verdict on them
    snapshots    The state that a call depends on
    compiling    Compiled code in a replay
    steps        What forward leaves for backward
    backward     Replays the steps
    forward      Records the steps, and hooks their replays into the graph
    inspection   Trial runs and measurements, which no ordinary step needs

The files beside this one define the names that users import. A stored model may name them, so they never move. Of
these files, the folders import only `errors` and `scope`, and `private` imports none.

To follow one call, read `steps.run` and `steps.step` for what it leaves behind. Then read `checkpoint`,
`forward.recorder`, `forward.recording` and `forward.edge`, and last `backward.passes` and `backward.inversion`.
"""

from .backward.flow_bijection import FlowBijection
from .basics import reasons
from .basics.accelerator import current_queue
from .basics.trees import map_leaves, spread, tensors_in
from .checkpoint import checkpoint, invertible_checkpoint
from .compiling.compiler import must_leave_graph, outside_graph
from .errors import InversionError, InversionWarning, describe, public_name, refuse_backward
from .forward import optimizers  # which installs its hook
from .forward.budget import Budget
from .forward.deferral import Asking, Deferral, read, refuse_capture
from .forward.reading import Reading
from .forward.recorder import Recorder
from .inspection.census import Census
from .inspection.leftovers import left_over, mark_outputs
from .inspection.round_trip import RoundTrip, round_trip
from .inspection.sandbox import (
    copy_tensors,
    held_modules,
    held_tensors,
    holds_compiled_code,
    sandbox,
    sandbox_of_called,
    sandbox_of_data,
)
from .inspection.savings import Savings, note_plain_call
from .inspection.watching import AfterEachOperation
from .private import (
    REPLICATE,
    KeepsBufferDtype,
    allocations,
    backward_id,
    children,
    forget_inverse,
    has_cache,
    is_bare_call,
    is_profiling,
    runs_code_before_forward,
    uncompiled,
    weight_dtype,
)
from .remembering import remember, replaying
from .reuse import reuse
from .scope import LaterCheckpoints, disabled, is_recording, require_tolerance, scope
from .steps.run import Bijection
from .steps.stretch import Pace, ReuseLog
