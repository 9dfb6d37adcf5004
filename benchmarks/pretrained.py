"""Measures `convert.residual` on models from transformers, for the tables in `docs/pretrained.md`.

    python -m benchmarks.pretrained [--only fidelity exactness memory time] [--models gpt2 smollm2 vit bert]

It downloads the pretrained models, about 1.6 GB. The text is Python's own reference manual (`pydoc_data.topics`, by the
Python Software Foundation). The two photographs come with scikit-learn, from the Flickr pages of danielbuechele and
vultilion (CC BY 2.0).
"""

import argparse
import contextlib
import copy
import random
import time
import warnings
from collections.abc import Iterator
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from torch import Tensor, nn

import invtorch
from invtorch import convert
from invtorch._meter import peak_bytes

from .measure import Result
from .report import print_header, print_row

MODELS = {
    "gpt2": ("openai-community/gpt2", "AutoModelForCausalLM"),
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM"),
    "vit": ("google/vit-base-patch16-224", "AutoModelForImageClassification"),
    "bert": ("google-bert/bert-base-uncased", "AutoModelForMaskedLM"),
}
METHODS = "plain", "checkpointing", "converted"
Batch = dict[str, Tensor]
Gradient = tuple[Tensor, ...]


def load(name: str) -> Any:
    path, kind = MODELS[name]
    model = getattr(transformers, kind).from_pretrained(path, dtype=torch.float32)
    model.config.use_cache = False
    return model


def blocks_of(model: nn.Module) -> nn.ModuleList:
    return next(each for each in model.modules() if isinstance(each, nn.ModuleList))


def batches(name: str, model: Any, count: int, size: int = 2, length: int = 128) -> list[Batch]:
    """Passages spread evenly over the manual, or crops of photographs with the original model's labels."""
    torch.manual_seed(0)
    if name == "vit":
        from sklearn.datasets import load_sample_images

        photos = torch.stack([torch.tensor(each) for each in load_sample_images().images]).movedim(3, 1) / 127.5 - 1
        corners = torch.randint(200, (count, 2)).tolist()
        crops = [photos[..., top : top + 224, 2 * left : 2 * left + 224] for top, left in corners]
        with torch.no_grad():
            return [{"pixel_values": each, "labels": model(each).logits.argmax(1)} for each in crops]
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODELS[name][0])
    text = " ".join(" ".join(topics.values()).split())
    starts = range(0, len(text), len(text) // (count * size) + 1)
    passages = [text[start : start + 10 * length] for start in starts]
    ids = tokenizer(passages, truncation=True, max_length=length, return_tensors="pt").input_ids
    labels = ids
    if name == "bert":
        is_masked = torch.rand(ids.shape) < 0.15
        is_masked[:, [0, -1]] = False
        ids, labels = ids.masked_fill(is_masked, tokenizer.mask_token_id), ids.masked_fill(~is_masked, -100)
    return [{"input_ids": a, "labels": b} for a, b in zip(ids.split(size), labels.split(size), strict=True)]


@contextlib.contextmanager
def using(method: str, model: Any, bits: int = 4) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        if method == "checkpointing":
            model.gradient_checkpointing_enable()
            undo.callback(model.gradient_checkpointing_disable)
        elif method == "converted":
            undo.callback(convert.residual(blocks_of(model), bits=bits).remove)
        yield


def loss_and_gradient(model: Any, batch: Batch) -> tuple[float, Gradient]:
    loss = model(**batch).loss
    return loss.item(), torch.autograd.grad(loss, list(model.parameters()))


def fidelity(options: argparse.Namespace) -> None:
    """How far the converted model is from the original, with dropout off."""
    print_header("model", "bits", "original's loss", "change of loss", "gradient's distance")
    for name in options.models:
        model = load(name).eval()
        found: dict[int, list[tuple[float, float, float]]] = {bits: [] for bits in options.bits}
        for batch in batches(name, model, options.batches):
            loss, expected = loss_and_gradient(model, batch)
            for bits in options.bits:
                with using("converted", model, bits):
                    new_loss, actual = loss_and_gradient(model, batch)
                found[bits].append((loss, new_loss - loss, distance(actual, expected)))
        for bits, results in found.items():
            losses, changes, distances = zip(*results, strict=True)
            print_row(name, bits, span(losses, ".2f"), span(changes, "+.3f"), span(distances, ".3f"))


def exactness(options: argparse.Namespace) -> None:
    """What has to be the same bit for bit, in training mode."""
    print_header("model", "gradient equals that under `disabled()`", "with gradients off, output equals the original's")
    for name in options.models:
        model = load(name)
        (batch,), outputs, gradients = batches(name, model, 1), [], []
        for method, scope in ("plain", invtorch.disabled), ("converted", contextlib.nullcontext):
            with using(method, model.train()), torch.no_grad():
                torch.manual_seed(0)
                outputs.append(model(**batch).logits)
            with using("converted", model), scope():
                torch.manual_seed(0)
                gradients.append(loss_and_gradient(model, batch)[1])
        print_row(name, all(map(torch.equal, *gradients)), torch.equal(*outputs))


def distance(actual: Gradient, expected: Gradient) -> float:
    error = sum((a - b).square_().sum().item() for a, b in zip(actual, expected, strict=True))
    return (error / sum(each.square().sum().item() for each in expected)) ** 0.5


def span(values: Any, form: str) -> str:
    return f"{min(values):{form}} to {max(values):{form}}"


def peak_mib(model: Any, method: str, batch: Batch) -> float:
    with using(method, model):
        model(**batch).loss.backward()  # so that the parameters' gradients exist
        return peak_bytes(lambda: model(**batch).loss.backward(), torch.device("cpu")) / 2**20


def memory(options: argparse.Namespace) -> None:
    """The peak of a step of a random Llama of width 64, on a batch of 8 x 128."""
    print_header("blocks", *(f"{method}, MiB" for method in METHODS), "converted / checkpointing")
    ids = torch.randint(256, (8, 128))
    for depth in 12, 48, 96:
        sizes = {"hidden_size": 64, "intermediate_size": 172, "num_attention_heads": 4, "vocab_size": 256}
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=depth, **sizes))
        model.config.use_cache = False
        peaks = [peak_mib(copy.deepcopy(model), method, {"input_ids": ids, "labels": ids}) for method in METHODS]
        print_row(depth, *(f"{peak:.1f}" for peak in peaks), f"{peaks[2] / peaks[1]:.2f}")


def timing(options: argparse.Namespace) -> None:
    """The CPU time of a step without the head, which would hide the difference."""
    print_header("model", "checkpointing, s", "converted / checkpointing", "quartiles")
    for name in options.models:
        model = load(name)
        inputs = next(iter(batches(name, model, 1)[0].values()))
        results, order = {method: Result(0, None) for method in METHODS[1:]}, random.Random(0)
        for is_warm in [False] + [True] * options.rounds:
            for method in order.sample(list(results), len(results)):
                with using(method, model.train()):
                    start = time.thread_time()
                    model.base_model(inputs)[0].square().mean().backward()
                    results[method].times += [time.thread_time() - start] * is_warm
        low, median, high = results["converted"].ratio(results["checkpointing"])
        print_row(name, f"{min(results['checkpointing'].times):.2f}", f"{median:.2f}", span((low, high), ".2f"))


def main(arguments: list[str] | None = None) -> None:
    parts = {"fidelity": fidelity, "exactness": exactness, "memory": memory, "time": timing}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--bits", nargs="+", type=int, default=[2, 4, 8], help="for fidelity")
    parser.add_argument("--batches", type=int, default=4, help="for fidelity")
    parser.add_argument("--rounds", type=int, default=9, help="for time")
    options = parser.parse_args(arguments)
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.filterwarnings("ignore", "`gradient_checkpointing_", FutureWarning)  # its new name is in few versions
    for part in options.only:
        parts[part](options)


if __name__ == "__main__":
    main()
