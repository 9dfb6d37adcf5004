"""A training step that leaves its model and its arguments as they were."""

from __future__ import annotations

import contextlib
import random
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from . import _engine, _meter
from ._compare import fresh_leaf
from ._observer import Observer

R = TypeVar("R")


def _trained(output: Any) -> list[Tensor]:
    tensors = [each.abs() if each.is_complex() else each for each in _engine.tensors_in(output) if each.requires_grad]
    if not tensors:
        raise ValueError(
            "No output of the model needs a gradient, so there is no training step to measure. Only tuples, lists and "
            "dicts are searched for outputs: for any other result, pass `loss=`. If the model is frozen, unfreeze what "
            "you mean to train."
        )
    return tensors


def _mean_square(output: Any) -> Tensor:
    return torch.stack([each.float().square().mean() for each in _trained(output)]).sum()


def _randomly_weighted(output: Any) -> Tensor:
    """A loss for comparing gradients. The mean square would not do, since after a normalisation it is a constant."""
    generator, sums = torch.Generator().manual_seed(0), []
    for tensor in _trained(output):
        values = tensor.values() if tensor.is_nested else tensor
        weights = torch.randn(values.shape, generator=generator, device="cpu").to(values.device)
        sums.append((values.float() * weights).sum() / max(values.numel(), 1) ** 0.5)  # A mean underflows in float16.
    return torch.stack(sums).sum()


@contextlib.contextmanager
def _other_generators_rewound() -> Iterator[None]:
    """Python's and NumPy's, from which mixup and LayerDrop often draw."""
    with contextlib.ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        if (numpy := sys.modules.get("numpy")) is not None:
            undo.callback(numpy.random.set_state, numpy.random.get_state(legacy=False))
        yield


@contextlib.contextmanager
def _without_autocast_cache() -> Iterator[None]:
    """Switches off autocast's cache, with which plain autograd would sum a shared weight's gradients in 16 bits."""
    was_caching = torch.is_autocast_cache_enabled()
    try:
        torch.set_autocast_cache_enabled(False)
        yield
    finally:
        torch.set_autocast_cache_enabled(was_caching)


def _with_copies(copy_of: Callable[[Tensor], Tensor], tree: Any) -> Any:
    """Copies the tensors in `tree`. A container without any stays the same object, since the model may fill it."""
    if not _engine.tensors_in(tree):
        return tree
    if type(tree) in (tuple, list):
        return type(tree)(_with_copies(copy_of, each) for each in tree)
    if type(tree) is dict:
        return {key: _with_copies(copy_of, each) for key, each in tree.items()}
    return _engine.copy_tensors(copy_of, tree)


def _paths(model: Any, roots: list[tuple[Any, nn.Module]]) -> list[tuple[str, nn.Module]]:
    """The path of each module. Outside the model, it begins with a variable's name, numbered if several share that."""
    owner = getattr(model, "__self__", model)
    names = [
        "" if root is owner else name if isinstance(name, str) and name.isidentifier() else "module"
        for name, root in roots
    ]
    totals, numbers, memo = Counter(names), Counter[str](), set[nn.Module]()
    paths = []
    for name, (_, root) in zip(names, roots, strict=True):
        paths += root.named_modules(memo, f"{name}.{numbers[name]}" if totals[name] > 1 else name)
        numbers[name] += 1
    return paths


class Step:
    """Forward and backward, on copies of the inputs."""

    def __init__(self, model: Any, inputs: Any, context: Any, loss: Callable[[Any], Tensor] | None) -> None:
        self.model, self.loss = model, loss
        self.arguments = list(inputs), context  # A sandbox cannot replace the items of a tuple.
        self.roots = _engine.held_modules(model, inputs, context)
        # To find the modules that are called takes a hook, and Dynamo would compile the model once more for that.
        if not (isinstance(model, nn.Module) and _engine.holds_compiled_code(model)):
            self._add_called_modules()
        self.modules = _paths(model, self.roots)
        with self._fresh_arguments() as (_, leaves):
            devices = [each.device for each in (*leaves, *self._weights()) if not each.is_cpu]
        self.device = devices[0] if devices else torch.device("cpu")

    def _add_called_modules(self) -> None:
        """Runs the model once, to find the modules that it calls and that none of its variables leads to."""
        with (
            self.apart(is_disabled=True),
            self._fresh_arguments() as ((inputs, context), _),
            _engine.sandbox_of_called(root for _, root in self.roots) as called,
        ):
            self.model(*inputs, **context)
        self.roots += [("module", module) for module in called]

    def _held(self) -> list[Tensor]:
        found = _engine.held_tensors(self.model, *[root for _, root in self.roots])
        return list({id(tensor): tensor for _, tensor, _ in found}.values())

    def _weights(self) -> list[Tensor]:
        return [each for each in self._held() if each.is_leaf]

    @contextlib.contextmanager
    def apart(self, **options: Any) -> Iterator[None]:
        """A block that runs with the engine's `options`, and leaves the model as it was."""
        roots = self.model, self.loss, *self.arguments, *[root for _, root in self.roots]
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            _engine.sandbox(*roots),
            _other_generators_rewound(),
            _engine.scope(**options),
        ):
            for weight in self._weights():
                weight.grad = None
            yield

    @contextlib.contextmanager
    def _fresh_arguments(self) -> Iterator[tuple[Any, list[Tensor]]]:
        """Yields copies of the inputs and the context for one step, and a list of all the tensors in them."""
        copies: dict[int, Tensor] = {}

        def copy_once(tensor: Tensor) -> Tensor:
            """A tensor that is given twice stays one, since attention asks whether `query is key`."""
            if id(tensor) not in copies:
                leaf = fresh_leaf(tensor)
                copies[id(tensor)] = copies[id(leaf)] = leaf
            return copies[id(tensor)]

        arguments = _with_copies(copy_once, self.arguments)
        with _engine.sandbox_of_data(arguments, copy_once) as leaves:
            yield arguments, leaves

    def _train(self, inputs: Any, context: Any, default_loss: Callable[[Any], Tensor] = _mean_square) -> None:
        value = (self.loss or default_loss)(self.model(*inputs, **context))
        if not hasattr(value, "backward"):
            raise TypeError(
                f"`loss` must return a tensor, but it returned a {type(value).__name__}. If the model computes the "
                "loss itself, pass it the labels, as in `diagnose(model, x, labels=y, loss=lambda out: out.loss)`."
            )
        with torch.autocast(value.device.type, enabled=False):
            value.backward()

    def measure(self, meter: Callable[[Callable[[], None], torch.device], R]) -> R:
        with self._fresh_arguments() as (arguments, _):
            return meter(lambda: self._train(*arguments), self.device)

    def gradients(self) -> dict[int, Tensor]:
        """The gradients of one step, by the position of each weight or input that gets one."""
        with self._fresh_arguments() as ((inputs, context), leaves), _without_autocast_cache():
            self._train(inputs, context, _randomly_weighted)
            grads = [each.grad for each in (*self._weights(), *leaves)]
        return {
            position: each.to("cpu", torch.promote_types(each.dtype, torch.float32), copy=True)
            for position, each in enumerate(grads)
            if each is not None
        }

    def take_census(self) -> Observer:
        """Counts the memory that a second forward pass leaves, since the first may initialise a layer."""
        try:
            return self._take_census(with_hooks=True)
        except RuntimeError as error:
            if "saved tensor hooks" not in str(error):  # `torch.func` refuses them
                raise
        return self._take_census(with_hooks=False)

    def _take_census(self, with_hooks: bool) -> Observer:
        """Without hooks, it cannot tell who has saved a tensor outside the layers."""
        with self.apart(observer=Observer(self.modules)):
            with self._fresh_arguments() as (arguments, _):
                self._train(*arguments)
            with self._fresh_arguments() as ((inputs, context), leaves):
                census = _engine.Census([*leaves, *self._held()])
                observer = Observer(self.modules, census)
                results: list[Any] = []

                def forward() -> None:
                    output = self.model(*inputs, **context)  # What the default loss would save does not count.
                    results.append(output if self.loss is None else self.loss(output))

                hooks = census.of_plain_autograd(observer.saved_outside) if with_hooks else contextlib.nullcontext()
                with _engine.scope(observer=observer), hooks:
                    allocated = _meter.added_bytes(forward, self.device)
        observer.count_the_rest(results, allocated)
        return observer
