"""Recovers the speed of sound in a medium from recorded traces, and saves a picture of it.

    pip install ".[examples]"
    python examples/wave_inversion.py

Sources and receivers stand in a ring around two hidden inclusions. Each iteration simulates the waves with `scan`, and
moves the model along the gradient of the misfit between simulated and recorded traces.
"""

import argparse
import math
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor

import invtorch

SIZE, BORDER = 64, 10  # in cells
BACKGROUND = 0.5  # the speed, in cells per step
SHOTS, RECEIVERS = 4, 32
State = tuple[Tensor, Tensor]  # the field one step ago and now, for each shot


def ring(count: int, turn: float) -> tuple[Tensor, Tensor]:
    angles = 2 * math.pi * (torch.arange(count) + turn) / count
    radius = SIZE / 2 - BORDER - 1
    return (SIZE / 2 + radius * angles.sin()).long(), (SIZE / 2 + radius * angles.cos()).long()


def laplacian(field: Tensor) -> Tensor:
    return field.roll(1, 1) + field.roll(-1, 1) + field.roll(1, 2) + field.roll(-1, 2) - 4 * field


class Survey:
    def __init__(self, steps: int) -> None:
        self.sources, self.receivers = torch.zeros(SHOTS, SIZE, SIZE), ring(RECEIVERS, 0)
        self.sources[(torch.arange(SHOTS), *ring(SHOTS, 0.5))] = 1
        # The border absorbs the waves. That makes the inverse unstable there, which `scan` mends.
        depth = (1 - torch.minimum(torch.arange(SIZE), torch.arange(SIZE).flip(0)) / BORDER).clamp(min=0)
        self.keep = 1 - 0.15 * torch.maximum(depth[:, None], depth) ** 2
        phase = (torch.arange(steps) - 22) / 7
        self.pulse = (1 - 2 * phase**2) * (-(phase**2)).exp()

    def step(self, state: State, pulse: Tensor, squared_speed: Tensor) -> tuple[State, Tensor]:
        before, now = state
        after = 2 * now - before + squared_speed * invtorch.reuse(laplacian, now) + pulse * self.sources
        return (now * self.keep, after * self.keep), after[(slice(None), *self.receivers)]

    def back(self, state: State, pulse: Tensor, squared_speed: Tensor) -> State:
        now, after = state[0] / self.keep, state[1] / self.keep
        return 2 * now - after + squared_speed * invtorch.reuse(laplacian, now) + pulse * self.sources, now

    def traces(self, speed: Tensor) -> Tensor:
        rest = torch.zeros_like(self.sources), torch.zeros_like(self.sources)
        return invtorch.scan(self.step, self.back, rest, self.pulse, squared_speed=speed**2)[1]


def true_speed() -> Tensor:
    rows, columns = torch.meshgrid(torch.arange(SIZE), torch.arange(SIZE), indexing="ij")
    fast = (rows - 26) ** 2 + (columns - 26) ** 2 < 6**2
    slow = ((rows - 39).abs() < 4) & ((columns - 37).abs() < 7)
    return BACKGROUND * (1 + 0.1 * fast - 0.1 * slow)


def plot(truth: Tensor, found: Tensor, recorded: Tensor, path: Path) -> None:
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    traces, *models = figure.subplots(1, 3)
    traces.imshow(recorded[:, 0].numpy(), aspect="auto", cmap="gray")
    traces.set(title="Recorded traces of one shot", xlabel="receiver", ylabel="step")
    for axes, speed, title in zip(models, (truth, found), ("True speed", "Recovered speed"), strict=True):
        image = axes.imshow(speed.numpy(), cmap="RdBu_r", vmin=0.88 * BACKGROUND, vmax=1.12 * BACKGROUND)
        for (rows, columns), marker in (ring(RECEIVERS, 0), "k."), (ring(SHOTS, 0.5), "y*"):
            axes.plot(columns.numpy(), rows.numpy(), marker)
        axes.set(title=title, xticks=[], yticks=[])
    figure.colorbar(image, ax=models, label="cells per step")
    figure.savefig(path, dpi=80)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--iterations", type=int, default=40)
    parser.add_argument("--steps", type=int, default=160, help="of each simulation")
    parser.add_argument("--out", type=Path, default=Path("wave.png"))
    options = parser.parse_args(arguments)

    survey, truth = Survey(options.steps), true_speed()
    recorded = survey.traces(truth)
    speed = torch.full_like(truth, BACKGROUND, requires_grad=True)
    optimizer = torch.optim.Adam([speed], lr=0.004)
    for iteration in range(1, options.iterations + 1):
        optimizer.zero_grad()
        misfit = (survey.traces(speed) - recorded).square().sum()
        misfit.backward()
        speed.grad *= survey.keep == 1  # the border is no part of the medium
        optimizer.step()
        if iteration in (1, options.iterations) or iteration % 10 == 0:
            error = (speed.detach() - truth).norm() / (truth - BACKGROUND).norm()
            print(f"iteration {iteration:3}: misfit {misfit.item():.3g}, error of the model {error:.2f}")
    plot(truth, speed.detach(), recorded, options.out)
    print(f"saved {options.out}")


if __name__ == "__main__":
    main()
