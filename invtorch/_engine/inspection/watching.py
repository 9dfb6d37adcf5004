"""Calls a function after each operation of a training step."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..basics.brake import note_look
from ..basics.trees import tensors_in


class AfterEachOperation(TorchFunctionMode):
    """Calls `callback` after each PyTorch call in forward and in a replay, and after the backward of each."""

    def __init__(self, callback: Callable[[], None]) -> None:
        super().__init__()
        self.callback = callback

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if not torch.compiler.is_compiling():
            self.callback()
            for tensor in tensors_in(result):
                if (node := tensor.grad_fn) is not None:
                    note_look(node)
                    node.register_hook(lambda *gradients: self.callback())
        return result
