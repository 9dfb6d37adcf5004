"""A step returns whole tensors (rule 3).

A run has to keep an input that is a slice, and then ends after one step. So layers that hand each other slices, such as
the real part of a transform, would all keep their inputs.
"""

from collections.abc import Sequence
from typing import Any

from .layout import fills_storage, why_not_rebuild
from .trees import map_leaves


def without_slices(result: Any, outputs: Sequence[Any], inputs: Sequence[Any]) -> Any:
    """`result`, with a copy of each slice among its `outputs`, unless that is an input which it hands on."""
    handed_on = set(map(id, inputs))
    copies = {
        id(output): output.clone()
        for output in outputs
        if id(output) not in handed_on and why_not_rebuild(output) is None and not fills_storage(output)
    }
    return map_leaves(lambda tensor: copies.get(id(tensor), tensor), result) if copies else result
