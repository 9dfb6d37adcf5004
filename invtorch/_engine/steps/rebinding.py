"""Code that gives an activation new data after autograd has saved it, as in `p.data = p.data.round()` (rule 1).

Autograd keeps the old data of an operation's own result, and follows the new data of an input. A hook gets the very
tensor in both cases. Telling them apart takes time, so the engine does it only for the first call of a module or a
function, for the first after a module has changed, and for all calls of code that turns out to need it.
"""

from torch import Tensor

from .. import private
from ..basics.brake import note_look
from ..basics.layout import is_plain, memory_of
from ..snapshots.snapshot import Snapshot
from ..snapshots.verdicts import NEVER_REBINDS, note
from .tape import Slot, Tape


def _is_result(tensor: Tensor) -> bool:
    note_look(tensor.grad_fn)
    return private.is_newest_result(tensor) and is_plain(tensor)


@private.never_compiled
def pack_as_autograd(tape: Tape, results: list[tuple[Slot, Tensor]], tensor: Tensor) -> Slot:
    """A hook for forward. The slot of a result gets an alias, and `results` gets the slot and the tensor."""
    tape.slots.append(slot := [tensor, private.saved_version(tensor)])
    if _is_result(tensor):
        slot[0] = tensor.detach()
        results.append((slot, tensor))
    return slot


def has_rebound(results: list[tuple[Slot, Tensor]]) -> bool:
    """Whether one of `results` has new data. The others go back into their slots.

    It empties the list, which the graph holds through the hook.
    """
    found = False
    while results:
        slot, tensor = results.pop()
        if memory_of(slot[0]) == memory_of(tensor):
            slot[0] = tensor
        else:
            found = True
    return found


def note_verdict(snapshot: Snapshot, rebinds: bool) -> None:
    """Decides whether later calls of the code that `snapshot` has found are to be tested too."""
    if snapshot.share is not None and not rebinds:
        snapshot.share()
    for each in snapshot.untested:
        note(NEVER_REBINDS, id(each), not rebinds and NEVER_REBINDS.get(id(each)) is not False, each)


@private.never_compiled
def append_as_autograd(saved: list[Tensor], tensor: Tensor) -> int:
    """A hook for a replay."""
    saved.append(tensor.detach() if _is_result(tensor) else tensor)
    return len(saved) - 1
