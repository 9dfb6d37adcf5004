"""Keeps PyTorch from overflowing the stack when it frees a graph of thousands of steps.

From PyTorch 2.13, a node that Python has looked at frees the nodes before it by recursion, and the engine looks at the
outputs of each step. So now and then a node gets a brake, which holds the nodes before it, and frees them in a loop.
"""

import threading
from typing import Any

from ..basics.trees import tensors_in

SPACING = 251  # in steps. It is a prime, so that steps which take turns all get some.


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


def add_brakes(outputs: Any) -> None:
    for output in tensors_in(outputs):
        if (node := output.grad_fn) is not None:
            node.metadata["invtorch brake"] = _Brake(node.next_functions)  # type: ignore[index]
