"""CUDA graphs for the CPU: a capture notes PyTorch's operators, and a replay runs them on the same memory.

Unlike a real capture, this one also computes. It has no memory pools, and no streams.
"""

import contextlib
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from invtorch._engine.basics import accelerator

READS = torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape


def same_memory(tensor):
    """Autograd knows nothing of it."""
    if tensor._is_zerotensor():
        return tensor
    return tensor.new_empty(0).set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())


class Graph:
    def __init__(self, **options):
        self.operations = []

    @torch.no_grad()
    def replay(self):
        """Operators that began from one random state in the capture begin from one state again."""
        states = {}
        for operator, state, args, kwargs, results in self.operations:
            with torch.random.fork_rng(devices=[]) if state in states else contextlib.nullcontext():
                if state is not None:
                    torch.set_rng_state(states.setdefault(state, torch.get_rng_state()))
                for old, new in zip(tree_leaves(results), tree_leaves(operator(*args, **kwargs)), strict=True):
                    if isinstance(old, Tensor):
                        old.copy_(new)


class Capture(TorchDispatchMode):
    """A replay of the engine brings forward's modes back, so one object serves all graphs."""

    graph = None

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        is_random = torch.Tag.nondeterministic_seeded in operator.tags
        state = bytes(torch.get_rng_state().tolist()) if is_random else None
        results = operator(*args, **(kwargs := kwargs or {}))
        if self.graph is not None and not operator.is_view:
            assert not set(READS) & set(operator.tags), f"{operator} reads from the device"
            self.graph.operations.append(
                (operator, state, *tree_map_only(Tensor, same_memory, (args, kwargs, results)))
            )
        return results


def imitate_graphs(patch):
    capture = Capture()

    @contextlib.contextmanager
    def capturing(graph, **options):
        if options.get("stream") is None:
            capturing.default_capture_stream = mock.Mock()
        for hook in getattr(torch.cuda.graphs, "_global_capture_start_hooks", {}).values():
            hook(graph)
        with mock.patch.object(capture, "graph", graph), capture:
            yield

    patch.setattr(accelerator, "is_capturing", lambda: capture.graph is not None)
    idle = dict.fromkeys(["Stream", "current_stream", "stream", "synchronize", "graph_pool_handle"], mock.MagicMock())
    for name, value in {**idle, "CUDAGraph": Graph, "graph": capturing}.items():
        for module in torch.cuda, torch.cuda.graphs:
            patch.setattr(module, name, value, raising=False)
