"""What the engine has learnt from a first call, so that later calls need not be looked at as closely (rule 6).

The tables go by `id`, which a search can look up without a Python call.
"""

import weakref
from typing import Any

from .mentions import referent

# The names of the frozen parameters that a module writes, by its id and its `training` flag. See `frozen`.
WRITTEN: dict[tuple[int, bool], frozenset[str]] = {}
# By the id of a module, a method or a function's code: True if it gives no saved activation new data, False if it
# has ever done so, and None if it is to be tested again. See `steps.rebinding`.
NEVER_REBINDS: dict[int, bool | None] = {}


def note(table: dict[Any, Any], key: Any, verdict: Any, subject: Any) -> None:
    """Enters a verdict, for as long as its `subject` lives."""
    subject = referent(subject) if type(subject) in weakref.ProxyTypes else subject
    if not type(subject).__weakrefoffset__:  # as for mypyc's methods. Each call of one then counts as its first.
        return
    if key not in table:
        weakref.finalize(subject, table.pop, key, None)
    table[key] = verdict
