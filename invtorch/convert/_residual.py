"""Makes a stack of residual blocks reversible, while the model's own loop calls them.

The loop hands on only the hidden state, so the two exact streams wait beside it for the next block. Each call is a
run of its own, which links up with the one before. Thus nothing depends on which blocks are called, or in what order.
"""

from __future__ import annotations

import functools
import inspect
import warnings
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.utils.module_tracker import ModuleTracker

from .. import _engine
from .._grid import snap
from ._momentum import MomentumStep
from ._patch import Handle, Patch, apply, main_result

_TRACKER = ModuleTracker()  # which can tell whether backward is running
_MOST_ALIASES = 16  # that are followed from a block's input back to what the block before returned
_SWITCH_CHECKPOINTING_OFF = (
    "Switch the model's checkpointing off. In transformers, call `model.activation_checkpointing_disable()`, and give "
    "`Trainer` `activation_checkpointing=False`. Older versions have `gradient_checkpointing_disable` and "
    "`gradient_checkpointing` for those. TRL's trainers and PEFT's `prepare_model_for_kbit_training` switch it on by "
    "default."
)


def residual(blocks: nn.ModuleList | nn.Sequential, *, bits: int = 4) -> Handle:
    """With `f_k = block_k(x_k) - x_k` and `g = 2**-bits`, makes the blocks train as the reversible network

        v_k = (1 - g) f_k + g v_{k-1},   x_{k+1} = x_k + v_k

    in which the last block adds `v / (1 - g)`. That is close enough to the original to need no retraining, and keeps
    `bits` bits per element and block for backward. With gradients off, the blocks are the original ones, bit for bit.

    It is the momentum network of Sander et al., "Momentum Residual Neural Networks", with the side bits of Maclaurin
    et al., "Gradient-based Hyperparameter Optimization through Reversible Learning".

    Args:
        blocks: They are changed in place. Each takes the hidden state as its first argument, and returns one of the
            same shape, alone or first in a tuple.
        bits: From 1 to 8. Each one more halves the distance from the original network.

    Returns:
        A handle whose `remove()` restores the blocks.

    >>> blocks = nn.Sequential(*(nn.TransformerEncoderLayer(16, 2, 32, norm_first=True) for _ in range(4)))
    >>> handle = residual(blocks)
    >>> blocks(torch.randn(10, 2, 16)).sum().backward()
    >>> handle
    4 residual blocks, reversible with 4 bits per element and block
    >>> handle.remove()
    """
    if isinstance(bits, bool) or not isinstance(bits, int):
        raise TypeError(f"`bits` is a whole number from 1 to 8, not {bits!r}.")
    if not 1 <= bits <= 8:
        raise ValueError(f"`bits` is what a block keeps of each element, from 1 to 8, not {bits}. Try 4.")
    _require_blocks(blocks)
    stack, listed = Stack(bits), list(blocks)
    patches = [
        Patch(block, Block(stack, is_first=block is listed[0], is_last=listed.index(block) == len(listed) - 1))
        for block in blocks.children()  # once each
    ]
    count = f"{len(listed)} residual block{'s' * (len(listed) > 1)}"
    summary = f"{count}, reversible with {bits} bit{'s' * (bits > 1)} per element and block"
    return apply(blocks, patches, summary)


class Block:
    """What a converted block does in place of its `forward`. Stored models name this class and its attributes."""

    def __init__(self, stack: Stack, is_first: bool, is_last: bool) -> None:
        self.stack, self.is_first, self.is_last = stack, is_first, is_last

    def __call__(self, block: nn.Module, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        _refuse_checkpointing(block)
        _refuse_cache(block, args, kwargs)
        hidden, forward, args, kwargs = _split_arguments(block, forward, args, kwargs)
        recorder = _engine.Recorder(_engine.is_recording() and not hidden.is_meta)
        step = MomentumStep(block, forward, hidden.dtype, self.stack.bits, recorder.is_recording)
        streams = self.stack.take(hidden)
        if is_new := streams is None:
            streams = self.stack.begin(hidden, recorder.is_recording)
        else:
            streams = _go_on(step, hidden, *streams)
        (total, lag), result = recorder.step(step, streams, {"args": args, "kwargs": kwargs})
        del streams  # so that they go by themselves. The engine would have to empty and guard any that are still held.
        recorder.end_run()
        if recorder.is_recording:
            self.stack.note_change(self, hidden, is_new or step.edit is not None)
        if self.is_last and step.lost is not None:  # Each block settles the one before, and the last also its own.
            step.lost.settle()
        if step.left_plain_because:
            self.stack.note_plain_call(block, step.left_plain_because)
        hidden = total.to(main_result(result).dtype, copy=True)  # the model may keep it, or change it in place
        if not self.is_last:
            self.stack.set_aside(hidden, total.detach(), lag)
        if isinstance(result, Tensor):
            return hidden
        return getattr(result, "_make", type(result))([hidden, *result[1:]])  # a named tuple has `_make`


class Stack:
    """What the blocks share: the streams that go with each hidden state, until a block takes it or it is gone."""

    def __init__(self, bits: int) -> None:
        self.bits = bits
        self.waiting: dict[int, tuple[weakref.ref[Tensor], Tensor, Tensor]] = {}  # by the hidden state's id
        self.last_with_changed_input: Block | None = None  # the latest block, if the model changed its input
        self.plain_calls: Counter[tuple[int, bool]] = Counter()  # that saved no memory, by the block's id and mode
        self.knows_scale = False  # whether a first input has been held against the grid

    def __reduce__(self) -> Any:
        return Stack, (self.bits,)

    def set_aside(self, hidden: Tensor, total: Tensor, lag: Tensor) -> None:
        self.waiting[id(hidden)] = weakref.ref(hidden, functools.partial(self.waiting.pop, id(hidden))), total, lag

    def take(self, hidden: Tensor) -> tuple[Tensor, Tensor] | None:
        """The total and the lag that were set aside for `hidden`, if any."""
        key = id(hidden)
        if key not in self.waiting:
            key = next((key for key, (link, _, _) in self.waiting.copy().items() if _is_alias(hidden, link())), key)
        streams = self.waiting.pop(key)[1:] if key in self.waiting else None
        if streams is None or streams[0].shape != hidden.shape:  # It may be reshaped in place.
            return None
        return None if streams[1].requires_grad and hidden.grad_fn is None else streams  # or detached in place

    def begin(self, hidden: Tensor, is_recording: bool) -> tuple[Tensor, Tensor]:
        """The total and the lag of a new network."""
        total = hidden.to(torch.promote_types(hidden.dtype, torch.float32), copy=True)
        if is_recording and not self.knows_scale:
            _warn_if_unfit(total.detach())
            self.knows_scale = True
        return snap(total), torch.zeros_like(total)

    def note_plain_call(self, block: nn.Module, reason: str) -> None:
        """Warns, once for the stack, when a block saves no memory twice in one mode. Once may be to initialise."""
        if reason is _engine.reasons.NO_GRADIENT or max(self.plain_calls.values(), default=0) > 1:
            return
        self.plain_calls[key := (id(block), block.training)] += 1
        if self.plain_calls[key] > 1:
            warnings.warn(
                f"{type(block).__name__} is converted, but has twice kept all its activations, since {reason}. "
                f"{_engine.reasons.FIXES[reason]} Otherwise call `remove()` on the handle, and use checkpointing.",
                _engine.InversionWarning,
                stacklevel=2,
            )

    def note_change(self, block: Block, hidden: Tensor, is_changed: bool) -> None:
        """A change before a block costs memory. That is harmless now and then, but not before every block."""
        counts, before = is_changed and not block.is_first, self.last_with_changed_input
        self.last_with_changed_input = block if counts and not block.is_last else None  # It hands on no streams.
        if counts and before not in (None, block) and hidden.requires_grad and hidden.isfinite().all():
            warnings.warn(
                "The model changes the hidden state between one converted block and the next, so each block keeps "
                "more than it would under checkpointing. Move that change into the blocks, or call `remove()` on the "
                "handle and use checkpointing. If you have put new blocks between them, call `remove()` and convert "
                "again.",
                _engine.InversionWarning,
                stacklevel=2,
            )


def _warn_if_unfit(hidden: Tensor) -> None:
    if type(hidden) is not Tensor:
        warnings.warn(
            f"The first converted block gets a {type(hidden).__name__}, and only a plain tensor can be rebuilt. So the "
            "blocks keep more than they would under checkpointing. Pass them one, as `use_local_output=True` "
            "does under tensor parallelism, or call `remove()` on the handle and use checkpointing.",
            _engine.InversionWarning,
            stacklevel=2,
        )
    elif not hidden.isfinite().all():
        warnings.warn(
            "The first converted block gets a hidden state with an inf or a NaN. It stays in the sum of the updates, "
            "even if a block masks it. Replace such padding before the blocks, as with `masked_fill`.",
            _engine.InversionWarning,
            stacklevel=2,
        )
    elif (error := (snap(hidden.clone()) - hidden).norm() / hidden.norm()) > 0.01:
        warnings.warn(
            "The first converted block gets so small a hidden state that rounding it for exact sums changes it by "
            f"{error:.0%}. Leave out the blocks that run before it has grown, as in `residual(blocks[1:])`.",
            _engine.InversionWarning,
            stacklevel=2,
        )


def _is_alias(hidden: Tensor, returned: Tensor | None) -> bool:
    """Whether `hidden` is an alias of `returned` with a gradient to it, as FSDP and backward hooks hand a block."""
    if returned is None or hidden.is_meta or hidden.device != returned.device:
        return False
    try:
        if not hidden.is_set_to(returned):
            return False
    except RuntimeError:  # under `vmap`
        return False
    if not returned.requires_grad:
        return True
    nodes, wanted = {hidden.grad_fn}, get_gradient_edge(returned).node
    for _ in range(_MOST_ALIASES):
        if wanted in nodes:
            return True
        nodes = {node for each in nodes if each is not None for node, _ in each.next_functions}
    return False


def _go_on(step: MomentumStep, hidden: Tensor, total: Tensor, lag: Tensor) -> tuple[Tensor, Tensor]:
    """The inputs of `step`, from the streams that were set aside. The gradient of the total goes to `hidden`."""
    step.expect_edit(_difference(hidden.detach(), total.to(hidden.dtype)))
    if step.may_invert:
        return _WithValues.apply(hidden, total), lag
    copy = hidden.to(total.dtype, copy=True)  # which `torch.func` can transform too
    copy.detach().copy_(total)
    return copy, lag


def _difference(hidden: Tensor, returned: Tensor) -> Tensor:
    """How the model has edited `returned`. In float16 a finite total may be returned as an inf, which is no edit."""
    difference = hidden - returned
    return difference.masked_fill_(hidden == returned, 0) if hidden.dtype is torch.float16 else difference


class _WithValues(torch.autograd.Function):
    """Returns the very memory of `total`, by which the engine knows it, and sends the gradient to `hidden`."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, total: Tensor) -> Tensor:
        return total.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def _split_arguments(block: nn.Module, forward: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Tensor, Any, Any, Any]:
    """The hidden state, a `forward` that takes it first, and the other arguments."""
    if args:
        hidden, args = args[0], args[1:]
    else:
        name, kwargs = next(iter(inspect.signature(forward).parameters), ""), dict(kwargs)
        hidden, forward = kwargs.pop(name, None), functools.partial(_by_keyword, forward, name)
    if isinstance(hidden, Tensor) and hidden.is_nested:
        raise TypeError(
            f"{type(block).__name__} is converted, and got a nested tensor. Pad it, or evaluate under "
            "`torch.no_grad()`. If an `nn.TransformerEncoder` made it, set that one's `use_nested_tensor = False`."
        )
    if not (isinstance(hidden, Tensor) and hidden.is_floating_point()):
        found = f"a tensor of {hidden.dtype}" if isinstance(hidden, Tensor) else f"a {type(hidden).__name__}"
        raise TypeError(
            f"{type(block).__name__} is converted as a residual block, whose first argument is the hidden state: an "
            f"ordinary floating-point tensor. It got {found}. Call `remove()` on the handle, and convert only the "
            "residual blocks, as in `residual(blocks[1:-1])`."
        )
    return hidden, forward, args, kwargs


def _by_keyword(forward: Any, name: str, hidden: Tensor, /, **kwargs: Any) -> Any:
    return forward(**{name: hidden}, **kwargs)


def _require_blocks(blocks: Any) -> None:
    if not isinstance(blocks, (nn.ModuleList, nn.Sequential)):
        modules = blocks.named_modules() if isinstance(blocks, nn.Module) else ()
        lists = {path: each for path, each in modules if isinstance(each, (nn.ModuleList, nn.Sequential))}
        largest = max(lists, key=lambda path: len(list(lists[path].parameters())), default=None)
        fix = f"Pass the attribute that holds them, such as `.{largest}`." if largest else "Put them in one."
        raise TypeError(
            f"`residual` takes the nn.ModuleList or nn.Sequential of a model's blocks, not a {type(blocks).__name__}. "
            + fix
        )
    if not len(blocks):
        raise ValueError(f"`residual` got an empty {type(blocks).__name__}. Pass the one that holds the blocks.")
    for index, block in enumerate(blocks):
        if getattr(type(_engine.uncompiled(block)), "forward", nn.Module.forward) is nn.Module.forward:
            raise TypeError(
                f"Block {index} is a {type(block).__name__}, which has no `forward`, so the model cannot be calling "
                "it. Give each block one that returns its input plus an update."
            )
        _refuse_checkpointing(block)


def _refuse_checkpointing(block: nn.Module) -> None:
    """A checkpoint would keep the input that the conversion drops, and would rerun the block without its lag."""
    if getattr(block, "gradient_checkpointing", False):
        raise _engine.InversionError(
            f"{type(block).__name__} is checkpointed by the model, but a converted block recomputes itself, and the "
            f"two do not combine. {_SWITCH_CHECKPOINTING_OFF}"
        )
    if _TRACKER.is_bw and not _engine.replaying():
        raise _engine.InversionError(
            f"{type(block).__name__} is converted, and was called during backward, where it may compute another "
            "function than it did in forward. An adjoint solver makes such calls, and so does a cached contrastive "
            "loss: use the ordinary solver or loss, or call `remove()` on the handle. So does a checkpoint. "
            + _SWITCH_CHECKPOINTING_OFF
        )


def _refuse_cache(block: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
    """Raises if an argument is a cache of transformers. `use_cache=True` proves nothing, as encoders get it too."""
    if any(hasattr(type(each), "get_seq_length") for each in (*args, *kwargs.values())):
        raise _engine.InversionError(
            f"{type(block).__name__} is converted, and was called with gradients on and a cache. That would keep every "
            "block's keys and values, which take more memory than the conversion saves. To train, pass "
            "`use_cache=False`, or set `config.use_cache = False` on the part of the model that holds the blocks, such "
            "as `model`, `model.decoder` or `model.model.language_model`. To evaluate, use `torch.no_grad()`. "
            "Prefix tuning trains through the cache, so for that, call `remove()` on the handle."
        )
