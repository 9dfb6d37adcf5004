"""Finds the outputs that stay until backward, because an operation lies between their run and the next."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..basics.brake import note_look
from ..steps.stream import Stream

_KEY = "invtorch outputs"
_numbers = itertools.count()


class _Output(NamedTuple):
    run: int  # Later runs have larger numbers.
    layer: str
    position: int  # among the outputs of its node in the graph
    stream: weakref.ref[Stream]


def mark_outputs(layer: str, tensors: Sequence[Tensor], streams: Sequence[Stream]) -> None:
    """Notes the end of a run in the graph itself, so that a branch which is dropped takes its notes along."""
    run = next(_numbers)
    for tensor, stream in zip(tensors, streams, strict=True):
        if tensor.grad_fn is not None:
            notes: Any = tensor.grad_fn.metadata
            notes.setdefault(_KEY, []).append(_Output(run, layer, tensor.output_nr, weakref.ref(stream)))


def left_over(results: Sequence[Tensor]) -> list[tuple[str, Tensor, bool]]:
    """The marked outputs that the graph of `results` holds: the layer, the values, and whether a later run follows."""
    edges = _edges_from([each.grad_fn for each in results], set())
    nodes: set[Any] = {each.grad_fn for each in results} | {node for node, _ in edges}
    marked = [(each, node) for node in nodes - {None} for each in node.metadata.get(_KEY, ()) if each.stream()]
    found, before_later_runs = [], set[Any]()
    for _, group in itertools.groupby(sorted(marked, key=lambda pair: -pair[0].run), lambda pair: pair[0].run):
        outputs = list(group)
        for each, node in outputs:
            if (values := each.stream().value) is not None:
                found.append((each.layer, values, (node, each.position) in before_later_runs))
        _edges_from([node for _, node in outputs], before_later_runs)
    return found[::-1]


def _edges_from(nodes: list[Any], edges: set[Any]) -> set[Any]:
    """Adds to `edges` all that lie between `nodes` and the leaves of the graph."""
    while nodes:
        note_look(latest := nodes.pop())
        new = set(getattr(latest, "next_functions", ())) - edges
        edges |= new
        nodes += [node for node, _ in new]
    return edges
