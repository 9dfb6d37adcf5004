"""Trains a small Glow to write the digit it is asked for, and saves a picture of samples.

    pip install ".[examples]"
    python examples/glow_digits.py

The 8x8 images come with scikit-learn. They are from the UCI data set "Optical Recognition of Handwritten Digits",
by E. Alpaydin and C. Kaynak.
"""

import argparse
import math
from pathlib import Path

import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import Tensor

import invtorch

SHADES = 17  # a pixel is a whole number from 0 to 16
HELD_OUT = 297


class Logit(invtorch.InvertibleModule):
    """Stretches the pixels' range, with a margin, over all real numbers."""

    margin = 0.02

    def function(self, x: Tensor) -> Tensor:
        return ((x + self.margin) / (SHADES + 2 * self.margin)).logit()

    def inverse(self, y: Tensor) -> Tensor:
        return y.sigmoid() * (SHADES + 2 * self.margin) - self.margin

    def log_det(self, x: Tensor) -> Tensor:
        slope = 1 / (x + self.margin) + 1 / (SHADES + self.margin - x)
        return slope.log().sum((1, 2, 3))


def dequantise(images: Tensor) -> Tensor:
    """Spreads each shade over a unit interval, for a density could pile up without bound on whole numbers."""
    return images + torch.rand_like(images)


def one_hot(values: Tensor, classes: int = 10) -> Tensor:
    return torch.nn.functional.one_hot(values.long(), classes).float()


def bits_per_dim(flow: invtorch.InvertibleModule, x: Tensor, labels: Tensor) -> Tensor:
    """By the change of variables, log p(x) = log N(z) + log |det J|."""
    z, logdet = flow(x, cond=one_hot(labels), logdet=True)
    log_p = logdet - 0.5 * (z.square() + math.log(2 * math.pi)).sum((1, 2, 3))
    return -log_p.mean() / (64 * math.log(2))


def histogram_bits_per_dim(train: Tensor, train_labels: Tensor, x: Tensor, labels: Tensor) -> Tensor:
    """The baseline: independent pixels, each with a smoothed histogram of its shades for every digit."""
    counts = 0.5 + torch.einsum("nd,nps->dps", one_hot(train_labels), one_hot(train.flatten(1), SHADES))
    log_p = (counts / counts.sum(2, keepdim=True)).log2()
    return -(log_p[labels] * one_hot(x.flatten(1), SHADES)).sum(2).mean()


def save_picture(path: str, panels: dict[str, Tensor]) -> None:
    """Each panel has 100 images, ten to a row."""
    figure = Figure(figsize=(8, 4.4), layout="constrained", dpi=120)
    for axes, (title, images) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        grid = torch.nn.functional.pad(images, [1] * 4).view(10, 10, 10, 10).transpose(1, 2).reshape(100, 100)
        axes.imshow(grid.cpu().numpy(), cmap="gray_r", vmin=0, vmax=SHADES - 1)
        axes.set(title=title, xticks=[], yticks=[])
    figure.savefig(path)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=1000, help="training steps (default: %(default)s)")
    parser.add_argument("--out", default="digits.png", help="where to save the picture (default: %(default)s)")
    parser.add_argument("--device", default="cpu", help="such as cuda (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="for the split and the training (default: %(default)s)")
    args = parser.parse_args(argv)
    if not Path(args.out).parent.is_dir():
        parser.error(f"--out: there is no folder {Path(args.out).parent}")
    torch.manual_seed(args.seed)

    digits = load_digits()
    order = torch.randperm(len(digits.images)).numpy()
    images = torch.tensor(digits.images[order], dtype=torch.float32, device=args.device).unsqueeze(1)
    labels = torch.tensor(digits.target[order], dtype=torch.long, device=args.device)
    train, train_labels = images[HELD_OUT:], labels[HELD_OUT:]
    test, test_labels = images[:HELD_OUT], labels[:HELD_OUT]

    glow = invtorch.nn.Glow(1, levels=2, steps=4, hidden=32, cond_channels=10)
    flow = invtorch.InvertibleSequential(Logit(), glow).to(args.device)
    optimizer = torch.optim.AdamW(flow.parameters(), lr=5e-3, weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)
    for step in range(1, args.steps + 1):
        batch = torch.randint(len(train), (64,))
        loss = bits_per_dim(flow, dequantise(train[batch]), train_labels[batch])
        optimizer.zero_grad()
        loss.backward()  # rebuilds each layer's input from its output
        torch.nn.utils.clip_grad_norm_(flow.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        if step == 1 or step % 100 == 0:
            print(f"step {step:5}/{args.steps}: {loss.item():.2f} bits per dimension", flush=True)

    with torch.no_grad():
        print("Held-out bits per dimension, given the label (lower is better):")
        print(f"  uniform     {math.log2(SHADES):.2f}")
        print(f"  histograms  {histogram_bits_per_dim(train, train_labels, test, test_labels):.2f}")
        print(f"  Glow        {bits_per_dim(flow.eval(), dequantise(test), test_labels):.2f}")

        # Sampling is the flow run the other way. Narrower noise gives cleaner, less varied digits.
        wanted = torch.arange(10, device=args.device).repeat(10)
        noise = 0.8 * torch.randn(100, 1, 8, 8, device=args.device)
        samples = flow.reversed()(noise, cond=one_hot(wanted)).floor().clamp(0, SHADES - 1)
    real = torch.stack([train[train_labels == digit][:10] for digit in range(10)], 1).flatten(0, 1)
    save_picture(args.out, {"Training data": real, "Samples": samples})
    print(f"Saved {args.out}")


if __name__ == "__main__":
    main()
