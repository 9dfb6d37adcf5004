"""The engine: autograd's own graph, with the saved tensors taken out and put back on demand.

It knows nothing of layers. A *step* is one call of a function that has an inverse. A *run* is a list of steps that
feed each other, and a lone call is a run of one. The code refers to these rules by number.

1. Keep the real graph. A step runs once, with gradients on, and autograd saves its tensors into slots (`tape`).
2. Drop only when the step is over. A step that cannot be replayed, or that fits the budget, keeps its slots and is
   plain autograd (`recording`, `budget`).
3. Inside a run, an input is dropped by letting go of it (`recorder`). Only the caller's own tensors, at the edge of
   a run, are resized and guarded (`edge`, `stream`, `freed`).
4. Links point forwards only: from a dropped input to the step that rebuilds it, and on to the next step (`step`).
   So reference counting frees everything, and backward follows the links with a loop (`backward`).
5. Recompute only what is missing. The inverse's `reuse` calls fill the slots that the same calls had in forward
   (`inversion`, `reuse`). The function runs again only if slots are still empty after that (`rerun`, `pairing`).
6. A replay sees what forward saw, and leaves no trace (`calls`, `snapshot`, `search`, `mentions`, `settings`).
   Its arguments are like forward's (`layout`, `attributes`), and so is its compiled code (`compiler`, `proxies`).
   Calls of a module that has not changed skip the search (`sharing`).
7. Compare every replay with a few numbers taken in forward (`fingerprint`), and judge it in one place (`verify`).
8. Under a tolerance, recompute an input that fails that comparison, from an earlier one (`trial`, `mending`,
   `witness`). A loop makes one step of several turns (`stretch`).

Every private PyTorch name is in `private`. What only a device needs is in `accelerator`, `deferral` and `reading`, and
what only `diagnose` needs is in `census` and `leftovers`.
"""

from . import reasons
from .accelerator import current_stream
from .budget import Budget
from .census import Census
from .checkpoint import checkpoint, invertible_checkpoint, round_trip
from .compiler import must_leave_graph, outside_graph
from .deferral import Asking, Deferral, read, refuse_capture
from .errors import InversionError, InversionWarning, describe, public_name, refuse_backward
from .leftovers import left_over, mark_outputs
from .private import (
    allocations,
    backward_id,
    children,
    is_bare_call,
    runs_code_before_forward,
    uncompiled,
    weight_dtype,
)
from .reading import Reading
from .recorder import Recorder
from .remembering import remember, replaying
from .reuse import reuse
from .run import Bijection
from .sandbox import (
    copy_tensors,
    held_modules,
    held_tensors,
    holds_compiled_code,
    sandbox,
    sandbox_of_called,
    sandbox_of_data,
)
from .savings import Savings, note_plain_call
from .scope import LaterCheckpoints, disabled, is_recording, require_tolerance, scope
from .stretch import Pace, ReuseLog
from .trees import map_leaves, spread, tensors_in
from .watching import AfterEachOperation
from .witness import FlowBijection

__all__ = [
    "AfterEachOperation",
    "Asking",
    "Bijection",
    "Budget",
    "Census",
    "Deferral",
    "FlowBijection",
    "InversionError",
    "InversionWarning",
    "LaterCheckpoints",
    "Pace",
    "Reading",
    "Recorder",
    "ReuseLog",
    "Savings",
    "allocations",
    "backward_id",
    "checkpoint",
    "children",
    "copy_tensors",
    "current_stream",
    "describe",
    "disabled",
    "held_modules",
    "held_tensors",
    "holds_compiled_code",
    "invertible_checkpoint",
    "is_bare_call",
    "is_recording",
    "left_over",
    "map_leaves",
    "mark_outputs",
    "must_leave_graph",
    "note_plain_call",
    "outside_graph",
    "public_name",
    "read",
    "reasons",
    "refuse_backward",
    "refuse_capture",
    "remember",
    "replaying",
    "require_tolerance",
    "reuse",
    "round_trip",
    "runs_code_before_forward",
    "sandbox",
    "sandbox_of_called",
    "sandbox_of_data",
    "scope",
    "spread",
    "tensors_in",
    "uncompiled",
    "weight_dtype",
]
