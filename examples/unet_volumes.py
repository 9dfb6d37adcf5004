"""Trains a 3-D U-Net to tell balls from tubes in noisy volumes, and saves a picture of slices.

    pip install ".[examples]"
    python examples/unet_volumes.py

The volumes are synthetic. Both shapes are equally bright, and a tube often looks round in a slice, so the network
has to use a wide view in all three dimensions.
"""

import argparse
from pathlib import Path

import torch
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from torch import Tensor, nn

import invtorch

CLASSES = "background", "ball", "tube"
CHANNELS = 8
NOISE = 0.5  # against a brightness of 1


def draw_labels(sizes: list[int]) -> Tensor:
    """One volume of class numbers, with two straight tubes and three balls."""
    points = torch.cartesian_prod(*map(torch.arange, sizes)).view(*sizes, 3)
    labels = torch.zeros(sizes, dtype=torch.long)
    for kind in "tube", "tube", "ball", "ball", "ball":
        offsets = points - torch.tensor(sizes) * (0.1 + 0.8 * torch.rand(3))
        if kind == "tube":
            axis = nn.functional.normalize(torch.randn(3), dim=0)
            offsets = offsets - (offsets @ axis)[..., None] * axis
        radius = (1.5 if kind == "tube" else 3.5) + torch.rand(())
        labels[offsets.norm(dim=-1) < radius] = CLASSES.index(kind)
    return labels


def draw_batch(count: int, sizes: list[int], device: str) -> tuple[Tensor, Tensor]:
    labels = torch.stack([draw_labels(sizes) for _ in range(count)])
    volumes = (labels > 0) + NOISE * torch.randn(labels.shape)
    return volumes[:, None].to(device), labels.to(device)


def dice(predicted: Tensor, labels: Tensor) -> Tensor:
    """The overlap for each class, from 0 to 1. `predicted` has a channel of probabilities for each."""
    truth = one_hot(labels)
    return 2 * (predicted * truth).sum((0, 2, 3, 4)) / (predicted + truth).sum((0, 2, 3, 4)).clamp(min=1)


def one_hot(labels: Tensor) -> Tensor:
    return nn.functional.one_hot(labels, len(CLASSES)).movedim(-1, 1).float()


def save_picture(path: str, volumes: Tensor, labels: Tensor, predicted: Tensor) -> None:
    """A column for each volume, with the slice that has the most of both shapes."""
    figure = Figure(figsize=(8, 4.4), layout="constrained", dpi=120)
    grid = figure.subplots(3, len(volumes))
    colours = {"cmap": ListedColormap(["white", "tab:orange", "tab:blue"]), "vmin": 0, "vmax": 2}
    for column, volume, truth, guess in zip(grid.T, volumes.cpu(), labels.cpu(), predicted.cpu(), strict=True):
        depth = ((truth == 1).sum((1, 2)) * (truth == 2).sum((1, 2))).argmax()
        column[0].imshow(volume[0, depth].numpy(), cmap="gray", vmin=-1, vmax=2)
        column[1].imshow(truth[depth].numpy(), **colours)
        column[2].imshow(guess[depth].numpy(), **colours)
    for row, title in zip(grid, ["Input", "Truth", "U-Net"], strict=True):
        row[0].set_ylabel(title)
    for axes in grid.flat:
        axes.set(xticks=[], yticks=[])
    figure.suptitle("Slices of held-out volumes: balls in orange, tubes in blue", fontsize="medium")
    figure.savefig(path)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=400, help="training steps (default: %(default)s)")
    parser.add_argument("--size", type=int, nargs=3, default=[21, 24, 23], help="of a volume (default: %(default)s)")
    parser.add_argument("--out", default="volumes.png", help="where to save the picture (default: %(default)s)")
    parser.add_argument("--device", default="cpu", help="such as cuda (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="for the data and the training (default: %(default)s)")
    args = parser.parse_args(argv)
    if not Path(args.out).parent.is_dir():
        parser.error(f"--out: there is no folder {Path(args.out).parent}")
    if args.steps < 1 or min(args.size) < 4:
        parser.error("--steps must be 1 or more, and each --size 4 or more")
    torch.manual_seed(args.seed)

    # The U-Net keeps its number of channels, so ordinary layers lead into it and out of it.
    model = nn.Sequential(
        nn.Conv3d(1, CHANNELS, 3, padding=1),
        invtorch.nn.UNet(CHANNELS, levels=3, steps=1, dims=3),
        nn.Conv3d(CHANNELS, len(CLASSES), 1),
    ).to(args.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)
    for step in range(1, args.steps + 1):
        volumes, labels = draw_batch(2, args.size, args.device)
        logits = model(volumes)
        loss = nn.functional.cross_entropy(logits, labels) + 1 - dice(logits.softmax(1), labels).mean()
        optimizer.zero_grad()
        loss.backward()  # rebuilds each coupling's input, and each skip, from the output
        optimizer.step()
        schedule.step()
        if step == 1 or step % 50 == 0:
            print(f"step {step:4}/{args.steps}: loss {loss.item():.3f}", flush=True)

    volumes, labels = draw_batch(24, args.size, args.device)
    with torch.no_grad():
        predicted = model.eval()(volumes).argmax(1)
    print(f"Dice overlap on {len(volumes)} held-out volumes (1 is perfect):")
    for name, score in zip(CLASSES, dice(one_hot(predicted), labels), strict=True):
        print(f"  {name:<12}{score:.2f}")
    save_picture(args.out, volumes[:6], labels[:6], predicted[:6])
    print(f"Saved {args.out}")


if __name__ == "__main__":
    main()
