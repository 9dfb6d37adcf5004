"""Orders the replays of one backward pass, and keeps one step's worth of them in memory (rule 4)."""

from __future__ import annotations

import functools
import threading
import weakref
from bdb import BdbQuit
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from .. import private
from ..basics import accelerator
from ..basics.settings import Settings, Undo, call, enter, keep_backward_on_this_thread, roll_back
from ..basics.trees import map_leaves, spread
from ..checks import verify
from ..compiling.compiler import warn_of_compiled_autograd
from ..errors import InversionError, InversionWarning, describe, failed_replay, modified
from ..scope import state
from ..steps.step import Step
from ..steps.stream import Stream
from ..steps.tape import Diverged, Slot
from .inversion import rebuild
from .mending import Mender
from .rerun import fill_slots

_NEED_NO_EXPLAINING = InversionError, InversionWarning, torch.OutOfMemoryError, MemoryError, BdbQuit


class Pass(verify.Judge):
    """One backward pass, or one read of a freed tensor outside any. Each device runs its share on its own thread."""

    filled: Step | None = None  # the step whose slots are full, while the graph is retained
    mender: Mender | None = None
    settings: Settings | None = None  # a run's settings, once they are known to be in force already

    def __init__(self, in_backward: bool) -> None:
        super().__init__()
        self.in_backward, self.lock = in_backward, threading.RLock()
        self.frees_graph = in_backward and not private.graph_is_retained()  # no other pass can come the same way
        self.is_batched = in_backward and private.is_batched()
        self.never_finishes = in_backward and private.in_compiled_autograd()  # which skips backward's callbacks
        self.graph_trees = private.graph_trees()
        self.reached: dict[int, weakref.ref[Step]] = {}  # the step that was replayed most recently, by its run's id

    def settle(self) -> None:
        with self.lock:  # A freed tensor may ask for this, on any thread.
            super().settle()

    @private.never_compiled
    def finish(self) -> None:
        if self.filled is not None:
            with self.filled.run.gauge.lock:
                self.filled.empty()
            self.filled = None
        for link in self.reached.values():
            # A pass that stops inside a run leaves inputs for the next. One that the step hands on is the caller's
            # own tensor, which may be changed in the meantime.
            if (step := link()) is not None and step.inputs is not None:
                with step.run.gauge.lock, torch.inference_mode(False):
                    step.inputs = map_leaves(Tensor.clone, step.inputs)
        if not self.frees_graph:
            self._drop_what_others_left()
        self.report()
        if self.mender is not None:
            self.mender.warn()

    def _drop_what_others_left(self) -> None:
        """Over a retained graph, only the latest pass leaves inputs, and the one that has gone furthest.

        Otherwise a pass for each layer would leave the inputs of all.
        """
        reached: dict[verify.Gauge, weakref.WeakSet[Step]] = {}
        for step in filter(None, map(call, self.reached.values())):
            reached.setdefault(step.run.gauge, weakref.WeakSet()).add(step)
        for gauge, steps in reached.items():
            with gauge.lock:
                earlier = [*_last_reached.get(gauge, ())]
                steps.add(min([*earlier, *steps], key=attrgetter("number")))
                for step in set(earlier).difference(steps):
                    step.forget_inputs()
                _last_reached[gauge] = steps

    def report(self) -> None:
        if self.checks or self.to_raise:
            self.judge(may_wait=True)
        self.warn()


_passes: dict[int, weakref.ref[Pass]] = {}  # those that are under way, by autograd's number for them
_last_reached: weakref.WeakKeyDictionary[verify.Gauge, weakref.WeakSet[Step]] = weakref.WeakKeyDictionary()


@private.never_compiled
def unpack(step: Any, layer: Any, slot: Slot) -> Tensor:
    """The hook through which autograd gets a saved tensor back."""
    if step.saver is not None:  # The step's own code is taking gradients. `state.call` is unset on a device's thread.
        running = next((each for each in getattr(step, "reuses", ()) if each.saver is not None), step)
        running.takes_gradients = True
    try:
        tensor, version = slot
    except ValueError:
        with (current := current_pass()).lock, step.run.gauge.lock:  # or another thread might empty it again
            replay(step, fill=True, current=current)
            tensor, version = slot
    if private.saved_version(tensor) != version:
        raise modified(layer, "a tensor that backward needs")
    return tensor


@private.never_compiled
def replay(step: Step, fill: bool, gradients: Any = None, current: Pass | None = None) -> None:
    """Rebuilds the inputs of `step` and, with `fill`, its slots. Later steps go first, if need be.

    It also serves as a hook on the graph, which is why it takes `gradients`.
    """
    if current is None and ((link := _passes.get(private.backward_id())) is None or (current := link()) is None):
        current = current_pass()
    with current.lock, step.run.gauge.lock:  # always in this order
        if fill and step.is_filled:
            return
        if current.filled is not None and fill:
            current.filled.empty()
        if step.sources or (step.later is not None and step.later.inputs is None):
            for later in later_steps(step):
                _rewind(later, False, current)
        _rewind(step, fill, current)
        if not current.in_backward:
            current.finish()
        elif fill and not current.frees_graph:
            current.filled = step
        if current.never_finishes:
            current.report()


def current_pass() -> Pass:
    """The backward pass that is under way, or a new `Pass` for a read outside backward.

    It takes no lock, since Ctrl-C could leave one held, and every other thread's backward would hang.
    """
    if (number := private.backward_id()) < 0:
        return Pass(in_backward=False)
    if number not in _passes:  # If two devices' threads both get here, both go on with the first one's pass.
        new = Pass(in_backward=True)
        if new.never_finishes:
            warn_of_compiled_autograd()
        private.after_backward(new.finish)  # which also keeps it alive
        _passes.setdefault(number, weakref.ref(new, functools.partial(_passes.pop, number)))
    return _passes[number]()  # type: ignore[return-value]


def later_steps(step: Step) -> list[Step]:
    """The steps that have to be replayed before `step` can be, last first."""
    found: set[Step] = set()
    unvisited = [step]
    while unvisited:
        needed = set(unvisited.pop().needs()) - found
        found |= needed
        unvisited += needed
    return sorted(found, key=attrgetter("number"), reverse=True)


def _rewind(step: Step, fill: bool, current: Pass) -> None:
    """Replays one step, whose outputs are at hand, in the settings of its run."""
    undo: Undo = []
    run, later = step.run, step.later
    if run.graph_offset and state.call is None:  # Inside another replay, the generators have been wound back.
        accelerator.require_same_graph(step.layer, run.generators, run.graph_offset)
    current.reached[id(run)] = weakref.ref(step)
    options, caching, compiler = state.options, torch.is_autocast_cache_enabled(), private.set_compiler(None)
    try:
        if run.settings is not current.settings or not fill:
            if torch.is_inference_mode_enabled():  # where a replay would save nothing
                enter(torch.inference_mode(False), undo)
            if current.is_batched:  # Only the gradients are batched. vmap would refuse a replay's random numbers.
                enter(private.outside_transforms(), undo)
            if not current.in_backward:  # A device's thread may be waiting for this read to end.
                keep_backward_on_this_thread(undo)
            run.settings.apply(undo)
            # If nothing had to be changed, the next steps with these settings can skip this block.
            current.settings = run.settings if fill and not undo else None
        for trees in current.graph_trees:
            enter(private.same_iteration(trees), undo)
        state.options = run.options
        torch.set_autocast_cache_enabled(False)
        outputs: Any = _last_outputs(step) if later is None else later.inputs
        if step.earlier is None or not _mend(step, outputs, fill, current):
            inputs = rebuild(step, outputs, fill, current) if step.inverts else step.inputs
            if fill:
                fill_slots(step, inputs or [None] * len(step.layouts), outputs, current)
    except BaseException as error:
        step.empty()
        if isinstance(error, _NEED_NO_EXPLAINING) or not isinstance(error, Exception):
            raise
        # An exception holds this frame. In a variable it would make a cycle, and the step's tensors would stay.
        raise _explained(step, error) from (None if isinstance(error, Diverged) else error)
    finally:
        state.options = options
        torch.set_autocast_cache_enabled(caching)
        private.set_compiler(compiler)
        if undo:
            roll_back(undo)
    for stream in step.products:
        stream.forget()
    if later is not None and later.inverts:
        later.inputs = None
    if current.frees_graph and (fill or not (step.slots or step.reuses)):
        step.release()


def _mend(step: Step, outputs: Sequence[Any], fill: bool, current: Pass) -> bool:
    current.mender = current.mender or Mender()
    return step.inverts and current.mender.rewind(step, outputs, fill, current)


def _last_outputs(step: Step) -> Sequence[Any]:
    return spread(map_leaves(lambda stream: stream.read(step.layer, "an output"), step.result, Stream))


def _explained(step: Step, error: Exception) -> InversionError:
    if isinstance(error, Diverged) and private.is_below_autograd():
        return InversionError(f"{describe(step.layer)} {verify.BELOW_AUTOGRAD}")
    snapshots = [each.snapshot for each in (step, *step.reuses) if each.snapshot is not None]
    suspects = verify.HOOKS * any(each.has_hooks for each in snapshots)
    if isinstance(error, Diverged):
        if step.run.options.compiler or any(each.has_compiled_code for each in snapshots):
            suspects += verify.COMPILED
        return InversionError(
            f"{describe(step.layer)} took another path when it was replayed: it saved {error.args[0]} for backward, "
            f"where forward saved {error.args[1]}. {suspects}{verify.ANOTHER_PATH}"
        )
    suspects += verify.GRADIENT_OF_REUSE * (step.takes_gradients and step.has_reuses())
    return failed_replay(step.layer, error, suspects)
