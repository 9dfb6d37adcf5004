"""A training step as a CUDA graph."""

from collections.abc import Callable

import torch
from torch import nn

from invtorch._meter import peak_bytes


class Captured:
    """A call replays `step`. A replay allocates nothing, so `peak` is that of the capture."""

    def __init__(self, step: Callable[[], None], weights: nn.Module) -> None:
        self.graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            step()  # which prepares the stream's workspaces, and makes the gradients that the graph adds to
        self.gradients = {parameter: parameter.grad for parameter in weights.parameters()}

        def capture() -> None:
            with torch.cuda.graph(self.graph, stream=side):
                step()

        self.step = step  # holds the input, whose address the graph knows
        self.peak = peak_bytes(capture, side.device)

    def __call__(self) -> None:
        for parameter, gradient in self.gradients.items():
            if parameter.grad is not gradient:
                parameter.grad = gradient.zero_()
        self.graph.replay()
