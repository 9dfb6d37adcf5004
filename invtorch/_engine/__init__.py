"""The engine: autograd's own graph, with the saved tensors taken out and put back on demand.

It knows nothing of layers. The code refers to these rules by number.

1. Keep the real graph. A call runs once, with gradients on, and autograd saves into slots (`tape`). What is
   needed to replay the call lives in one frame (`frame`), never on a module.
2. Drop only when the call is over. Until then every slot holds its tensor, so a call that cannot be
   replayed, or that fits the budget (`budget`), is simply left as plain autograd.
3. Recompute only what is missing. A saved view of an input or output is recorded as that view (`cell`).
   Slots inside `reuse` are filled by the inverse's matching call (`calls`). Any others, by a rerun.
4. Links run one way: from a released input to the frame that can rebuild it, and on to that frame's
   outputs. Reference counting frees everything, and chains are walked with a loop (`backward`).
5. Resize only a storage that nobody else holds, and rebuild it as soon as anything touches it (`freed`).
6. A replay sees what forward saw, and leaves no trace (`reach`, `snapshot`, `bindings`, `ambient`).
7. Verify. Hooks switch off autograd's version check, so it is done here, and every replay is compared with
   a fingerprint taken in forward (`fingerprint`, `sample`, `verify`).

Every private PyTorch name is in `private`.
"""

from .budget import Budget
from .calls import reuse
from .checkpoint import checkpoint, invertible_checkpoint, round_trip
from .compiler import must_leave_graph, outside_graph
from .errors import InversionError, InversionWarning
from .frame import Options
from .private import allocations, children, has_hooks, map_leaves, tensors_in, uncompiled
from .reach import Reach
from .sandbox import sandbox
from .scope import disabled, is_recording, releases, scope
from .verify import Observer

__all__ = [
    "Budget",
    "InversionError",
    "InversionWarning",
    "Observer",
    "Options",
    "Reach",
    "allocations",
    "checkpoint",
    "children",
    "disabled",
    "has_hooks",
    "invertible_checkpoint",
    "is_recording",
    "map_leaves",
    "must_leave_graph",
    "outside_graph",
    "releases",
    "reuse",
    "round_trip",
    "sandbox",
    "scope",
    "tensors_in",
    "uncompiled",
]
