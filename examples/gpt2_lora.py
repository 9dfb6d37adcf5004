"""Fine-tunes GPT-2 with LoRA three times: with plain autograd, with checkpointing, and with `convert.residual`.

    pip install transformers peft
    python examples/gpt2_lora.py

It downloads GPT-2 (550 MB), and takes a few minutes on one CPU core. The text is Python's own reference manual, by the
Python Software Foundation, which comes with Python as `pydoc_data.topics`.
"""

import argparse
import copy
import itertools
import os
import time
import warnings
from collections.abc import Callable
from pydoc_data.topics import topics

import peft
import torch
import transformers
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import invtorch.convert

METHODS = "plain", "checkpointing", "converted"
HELD_OUT = 8  # passages


def passages(tokenizer: Callable, length: int) -> Tensor:
    """The manual in shuffled rows of `length + 1` tokens. Its topics overlap, so each paragraph is taken only once."""
    paragraphs = dict.fromkeys(" ".join(each.split()) for topic in topics.values() for each in topic.split("\n\n"))
    ids = torch.tensor(tokenizer("\n".join(paragraphs)).input_ids).unfold(0, length + 1, length + 1)
    return ids[torch.randperm(len(ids), generator=torch.Generator().manual_seed(0))]


def loss_of(model: nn.Module, ids: Tensor, chunk: int = 32) -> Tensor:
    """The logits of all tokens at once would take more memory than the blocks, so the head runs on a few at a time."""

    def total(hidden: Tensor, targets: Tensor) -> Tensor:
        return nn.functional.cross_entropy(model.lm_head(hidden), targets, reduction="sum")

    hidden, targets = model.transformer(ids[:, :-1], use_cache=False)[0].flatten(0, 1), ids[:, 1:].flatten()
    chunks = zip(hidden.split(chunk), targets.split(chunk), strict=True)
    return sum(checkpoint(total, *each, use_reentrant=False) for each in chunks) / len(targets)


@torch.no_grad()
def evaluate(model: nn.Module, ids: Tensor) -> float:
    """With gradients off, a converted model is the original network."""
    return loss_of(model.eval(), ids, chunk=256).item()


def peak_mib(step: Callable[[], None]) -> float:
    """The most that the CPU's allocator holds during `step()`, beyond what it held before."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs its start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    events = [each for each in profile.kineto_results.events() if each.name() == "[memory]"]
    events.sort(key=lambda each: each.start_ns())
    return max(itertools.accumulate(each.nbytes() for each in events)) / 2**20


def fine_tune(model: nn.Module, method: str, batches: list[Tensor]) -> tuple[float, float]:
    """Returns the peak memory of a step, and its median CPU time."""
    torch.manual_seed(0)  # the same adapters and dropout for each method
    peft.inject_adapter_in_model(peft.LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True), model)
    if method == "checkpointing":
        model.gradient_checkpointing_enable({"use_reentrant": False})
    elif method == "converted":
        invtorch.convert.residual(model.transformer.h)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=3e-3)
    model.train()
    times = []
    for ids in batches:
        start = time.process_time()
        loss_of(model, ids).backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        times.append(time.process_time() - start)
    return peak_mib(lambda: loss_of(model, batches[0]).backward()), sorted(times)[len(times) // 2]


def compare(pretrained: nn.Module, text: Tensor, options: argparse.Namespace) -> None:
    held_out, training = text[:HELD_OUT], text[HELD_OUT:].split(options.batch)
    batches = list(itertools.islice(itertools.cycle(training), options.steps))
    print(f"Held-out loss before: {evaluate(pretrained, held_out):.3f}")
    print(f"{'':<15}{'peak MiB':>10}{'s per step':>12}{'held-out loss':>15}")
    for method in options.methods:
        model = copy.deepcopy(pretrained)
        peak, seconds = fine_tune(model, method, batches)
        print(f"{method:<15}{peak:>10.1f}{seconds:>12.2f}{evaluate(model, held_out):>15.3f}", flush=True)


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    def positive(text: str) -> int:
        if int(text) < 1:
            raise ValueError
        return int(text)

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="openai-community/gpt2", help="a GPT-2 of any size: its name, or a folder")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--steps", type=positive, default=12)
    parser.add_argument("--batch", type=positive, default=2)
    parser.add_argument("--length", type=positive, default=128)
    return parser.parse_args(arguments)


def main() -> None:
    options = parse()
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.filterwarnings("ignore", "`gradient_checkpointing_", FutureWarning)  # its new name is in few versions
    text = passages(transformers.AutoTokenizer.from_pretrained(options.model), options.length)
    compare(transformers.GPT2LMHeadModel.from_pretrained(options.model), text, options)


if __name__ == "__main__":
    main()
