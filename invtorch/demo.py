"""Trains a byte-level reversible transformer language model: `python -m invtorch.demo`."""

import argparse
import math
import os
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import Tensor, nn

import invtorch

WIDTH, HEADS, CONTEXT, BATCH = 64, 4, 64, 16


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        return self.out(nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


def feed_forward() -> nn.Module:
    return nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))


class LanguageModel(nn.Module):
    def __init__(self, depth: int, exact: bool = False, autocast: bool = False) -> None:
        super().__init__()
        self.autocast = autocast
        self.embedding = nn.Embedding(256, 2 * WIDTH)
        self.positions = nn.Parameter(torch.randn(CONTEXT, 2 * WIDTH) / 2)
        # This is all that makes the model reversible.
        self.blocks = invtorch.InvertibleSequential(
            *(invtorch.nn.AdditiveCoupling(Attention(), feed_forward(), dim=-1, exact=exact) for _ in range(depth))
        )
        self.head = nn.Sequential(nn.LayerNorm(2 * WIDTH), nn.Linear(2 * WIDTH, 256))

    def forward(self, tokens: Tensor) -> Tensor:
        with torch.autocast(tokens.device.type, torch.bfloat16, enabled=self.autocast):
            return self.head(self.blocks(self.embedding(tokens) + self.positions[: tokens.size(1)])).float()


def draw(text: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Windows of `text`, and the same windows one byte later."""
    windows = text.unfold(0, CONTEXT + 1, 1)[torch.randint(len(text) - CONTEXT, (count,))].long()
    return windows[:, :-1], windows[:, 1:]


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def train(model: nn.Module, text: Tensor, steps: int, quiet: bool = False) -> list[float]:
    optimizer = torch.optim.AdamW(model.parameters())
    losses = []
    for step in range(1, steps + 1):
        optimizer.param_groups[0]["lr"] = 6e-3 * min(step / 20, (steps + 1 - step) / steps)
        tokens, targets = draw(text, BATCH)
        loss = cross_entropy(model(tokens), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        if not quiet and (sys.stdout.isatty() or step % math.ceil(steps / 10) == 0):
            print(f"step {step}/{steps}  loss {losses[-1]:.3f}", end="\r" if sys.stdout.isatty() else "\n", flush=True)
    return losses


@torch.no_grad()
def sample(model: nn.Module, prompt: Tensor, length: int = 240) -> str:
    tokens = prompt.long()[None]
    for _ in range(length):
        probabilities = (model(tokens[:, -CONTEXT:])[:, -1] / 0.7).softmax(-1)
        tokens = torch.cat([tokens, torch.multinomial(probabilities, 1)], 1)
    return bytes(byte if 32 <= byte < 127 or byte == 10 else ord("?") for byte in tokens[0].tolist()).decode()


def read(path: Path | None) -> Tensor:
    """The text's bytes as UTF-8 with Unix line ends, however the file has them."""
    try:
        text = "\n".join(topics.values()) if path is None else path.read_text("utf-8-sig")
    except OSError as error:
        sys.exit(f"error: cannot read {path}: {error.strerror}")
    except UnicodeDecodeError as error:
        sys.exit(f"error: {path} is not UTF-8 text (byte {error.start}): save it as UTF-8")
    if "\0" in text:
        sys.exit(f"error: {path} is not UTF-8 text (it has NUL bytes): save it as UTF-8")
    data = bytearray(text.encode())
    if len(data) <= CONTEXT:
        sys.exit(f"error: {path} is {'too short' if data else 'empty'}: it needs more than {CONTEXT} bytes")
    return torch.frombuffer(data, dtype=torch.uint8)


def parse() -> argparse.Namespace:
    accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else "cpu"
    parser = argparse.ArgumentParser(prog="python -m invtorch.demo", description=__doc__)
    parser.add_argument("--text", type=Path, metavar="FILE", help="UTF-8 text (default: Python's documentation)")
    parser.add_argument("--depth", type=int, default=12, help="transformer blocks (default: %(default)s)")
    parser.add_argument("--steps", type=int, default=240, help="training steps (default: %(default)s)")
    parser.add_argument("--device", default=accelerator, help="(default: %(default)s)")
    parser.add_argument("--exact", action="store_true", help="give plain autograd's gradients bit for bit")
    parser.add_argument("--autocast", action="store_true", help="run the subnetworks in bfloat16")
    options = parser.parse_args()
    if min(options.depth, options.steps) < 1:
        sys.exit("error: --depth and --steps must be 1 or more")
    try:
        options.device = torch.empty(0, device=options.device).device
    except (AssertionError, RuntimeError) as error:
        sys.exit(f"error: cannot use --device {options.device}: {str(error).splitlines()[0]}")
    return options


def main() -> None:
    options = parse()
    device, rank = options.device, int(os.environ.get("RANK", 0))
    if dist.is_torchelastic_launched():
        if device.type != "cpu":
            device = torch.device(device.type, int(os.environ["LOCAL_RANK"]))
            torch.get_device_module(device).set_device(device)
        dist.init_process_group(dist.get_default_backend_for_device(device))
    text = read(options.text).to(device)
    torch.manual_seed(0)
    model = LanguageModel(options.depth, options.exact, options.autocast).to(device)
    tokens, targets = draw(text, 8 * BATCH)
    evaluate = torch.no_grad()(lambda: cross_entropy(model(tokens), targets).item())
    before = evaluate()
    torch.manual_seed(1 + rank)
    if dist.is_initialized():
        train(nn.parallel.DistributedDataParallel(model), text, options.steps, quiet=rank > 0)
        dist.destroy_process_group()
    else:
        train(model, text, options.steps)
    if rank == 0:
        entropy = torch.special.entr(torch.bincount(text.cpu().long()) / len(text)).sum()
        print(f"\nloss before {before:.3f}, after {evaluate():.3f} nats per byte (unigram entropy {entropy:.3f})")
        print(f"\nsample:\n{sample(model, text[:16])}\n\none step of {options.depth} blocks:")
        print(invtorch.diagnose(model, tokens[:BATCH], loss=lambda y: cross_entropy(y, targets[:BATCH])).summary())


if __name__ == "__main__":
    main()
