"""Keeps PyTorch from overflowing the stack when it frees a graph of thousands of nodes.

From PyTorch 2.13, a node that Python has looked at, through `grad_fn`, frees the nodes before it by recursion. So
wherever the engine looks at many, it gives one a brake now and then. That holds the nodes before it, and frees them in
a loop. Unlike `grad_fn`, `is_leaf` does not look at the node.
"""

import itertools
import threading
from typing import Any

from .trees import tensors_in

SPACING = 251  # between brakes, in looks. It is a prime, so that steps which take turns all get some.
_KEY = "invtorch brake"
_looks = itertools.count(1)


class _Thread(threading.local):
    waiting: list[Any] | None = None  # the edges to let go of, while a brake's loop is running


class _Brake:
    thread = _Thread()  # Unlike a global, it is still there when Python shuts down.

    def __init__(self, edges: Any) -> None:
        self.edges = [edges]

    def __del__(self) -> None:
        if (waiting := self.thread.waiting) is not None:
            waiting.append(self.edges.pop())
            return
        try:
            self.thread.waiting = self.edges
            while self.edges:
                self.edges.pop()  # which may come to the next brake
        finally:
            self.thread.waiting = None


def note_look(node: Any) -> None:
    """To be called for each node of a graph that the engine looks at one by one."""
    if node is not None and not next(_looks) % SPACING:
        node.metadata[_KEY] = _Brake(node.next_functions)


def add_brakes(outputs: Any) -> None:
    """To be called for the outputs of one step in `SPACING`, which spares the others a call."""
    for output in tensors_in(outputs):
        if (node := output.grad_fn) is not None:
            node.metadata[_KEY] = _Brake(node.next_functions)  # type: ignore[index]
