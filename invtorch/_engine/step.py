"""What is left of a call after forward, and how backward replays it (rules 4, 5 and 7)."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import backward, private, verify
from .backward import Pass
from .calls import Call
from .compiler import invoke
from .errors import InversionError, InversionWarning, describe, failed_replay
from .fingerprint import Fingerprint, Summary
from .layout import Layout, fills_storage, why_not_rebuild
from .reuse import ReuseCall, outline, take_match
from .run import Bijection, Run
from .scope import is_inside_step, state
from .settings import Undo, roll_back
from .snapshot import Snapshot
from .stream import Stream
from .tape import Diverged
from .trees import LONG, map_leaves, spread, tensors_in

Pairs = list[tuple[Fingerprint, Fingerprint]]
_numbers = itertools.count()
_NONE: dict[int, Any] = {}


class Step(Call):
    """A `Recording` fills it in. The graph holds it, through the hooks that unpack its slots."""

    left_by_call: Snapshot | None = None  # what the function stored for the inverse to read
    constants: Any = None  # the positional arguments that are no tensors, and the context; or None for neither
    layouts: Sequence[Any] = ()  # of the inputs, if the step needs them just as they were
    handed_on = _NONE  # for each input that it returns, the position among the outputs
    expected = _NONE  # the fingerprints of the inputs that are checked, by position
    inverts = True  # False if it has all its inputs
    checks_held = False  # True if the inverse rebuilds nothing but inputs that it has, which then have to vouch for it
    is_released = False
    is_filled = True  # whether its slots have their tensors

    # Inside a run, a step finds its outputs in the next step, which has rebuilt them as its inputs.
    later: Step | None = None
    inputs: Sequence[Any] | None = None
    is_rounded = False  # whether those differ from forward's by rounding
    # The first step of a run has streams for its inputs, by position. The dropped ones hold it, so it holds them weakly.
    held: dict[int, Stream] = _NONE
    dropped: dict[int, weakref.ref[Stream]] = _NONE
    # The last step has streams for its outputs.
    result: Any = None  # what the function returned, with a stream in place of each tensor
    sources: Sequence[Stream] = ()  # all the streams that a replay reads
    products: Sequence[Stream] = ()  # those of them that the run made, which no earlier run needs

    def __init__(self, bijection: Bijection, run: Run) -> None:
        self.bijection, self.layer, self.run, self.number = bijection, bijection.layer, run, next(_numbers)
        self.slots, self.reuses = [], []

    reuses: list[ReuseCall]

    def refill(self) -> None:
        backward.replay(self, fill=True)

    # What a pass calls

    def needs(self) -> Sequence[Any]:
        """The later steps that have dropped something that this one reads."""
        found = [self.later] if self.later is not None and self.later.inputs is None else []
        for stream in self.sources:
            if stream.value is None and not stream.is_here():
                found.append(stream.rebuilder)
        return found

    def rewind(self, current: Pass, fill: bool) -> None:
        undo: Undo = []
        run, later = self.run, self.later
        if run.settings is not current.settings:
            run.settings.apply(undo)
            current.settings = run.settings if fill and not undo else None
        options, compiler, caching = state.options, private.set_compiler(None), torch.is_autocast_cache_enabled()
        try:
            state.options = run.options
            torch.set_autocast_cache_enabled(False)
            outputs: Sequence[Any] = ()
            if self.inverts:
                outputs = spread(map_leaves(self._read, self.result, Stream)) if later is None else later.inputs  # type: ignore[assignment]
                inputs = self._rebuild(current, outputs, fill)
            else:
                inputs = self.inputs or [None] * len(self.layouts)
            if fill:
                self._fill(current, inputs, outputs)
        except BaseException as error:
            self.empty()
            if (explained := _explained(self.layer, error)) is error:
                raise
            raise explained from (None if isinstance(error, Diverged) else error)
        finally:
            state.options = options
            torch.set_autocast_cache_enabled(caching)
            private.set_compiler(compiler)
            if undo:
                roll_back(undo)
        for stream in self.products:
            stream.forget()
        if fill and current.is_last:
            self.release()
        elif later is not None and later.inverts:
            later.inputs = None

    def empty(self) -> None:
        """Drops the saved tensors."""
        self.is_filled = self.is_released
        for call in self.reuses:
            for slot in call.slots:
                slot.clear()
            call.is_filled, call.outcome = False, None
        for slot in (*self.slots, *[slot for slot, _, _ in self.views]) if self.slots else ():
            slot.clear()

    def release(self) -> None:
        """No replay can be needed again. The inputs stay as they are, and the graph frees each slot after its use."""
        for link in self.dropped.values():
            if (stream := link()) is not None:
                stream.rebuilder = None
        if self.later is not None and self.later.is_released:
            self.later.inputs = None
        for call in self.reuses:
            call.slots, call.snapshot, call.expected, call.outcome = [], None, (), None
            call.random = call.memories = call.samples = ()
        self.bijection = self.snapshot = self.left_by_call = self.constants = self.later = self.result = None
        self.slots = self.reuses = []
        self.random = self.memories = self.views = self.sources = self.products = ()
        self.held = self.dropped = _NONE
        self.inverts, self.is_released = False, True

    def reads(self) -> list[Tensor]:
        """The weights and other lasting tensors that a replay is known to use."""
        return [tensor for call in (self, *self.reuses) if call.snapshot for tensor in call.snapshot.tensors()]

    def _read(self, stream: Stream) -> Tensor:
        return stream.read(self.layer, "an output")

    def _context(self) -> dict[str, Any]:
        return map_leaves(lambda each: each, self.constants[1], limit=LONG)

    # The inverse

    def invert(self, outputs: Sequence[Any], fill: bool, pairs: Pairs | None) -> Sequence[Any]:
        """The inverse's results. `pairs` collects the fingerprints of what it passes to `reuse`."""
        bijection, unmatched, may_rerun = self.bijection, self.reuses.copy(), fill and self.has_gaps
        context = self._context() if self.constants else {}

        def on_reuse(fn: Any, args: Any, kwargs: Any) -> Any:
            tensors: list[Tensor] = []
            key = fn, outline(args, tensors), kwargs and outline(kwargs, tensors)
            if (call := take_match(unmatched, key, tensors, outputs)) is None:
                return _call_plainly(self, fn, args, kwargs)
            if pairs is not None:
                pairs.extend(call.pairs(tensors, outputs))
            result = call.repeat(fill, may_rerun, fn, args, kwargs, tensors)
            parts = [result] if type(result) is Tensor else tensors_in(result)
            given.append((call, parts, private.versions(parts)))
            return result.detach() if type(result) is Tensor else map_leaves(Tensor.detach, result)

        if not bijection.is_trusted:  # what it changes in place has to be noticed
            parts = outputs if self.later is not None else tensors_in(outputs)
            given: list[tuple[Any, list[Tensor], list[int]]] = [(None, parts, private.versions(parts))]
        undo: Undo = []
        inverse = bijection.inverse if self.left_by_call is None else functools.partial(self._inverse_as_left, undo)
        if not bijection.is_trusted:
            self.on_reuse = on_reuse
        elif len(unmatched) == 1:
            self.on_reuse = functools.partial(unmatched[0].repeat, fill, may_rerun)
        else:
            self.on_reuse = lambda *request: unmatched.pop().repeat(fill, may_rerun, *request)
        results = self.replay(inverse, outputs, context, False, False, undo)
        if bijection.is_trusted:
            return results if type(results) is list else spread(results)
        for call, parts, versions in given:
            if private.versions(parts) != versions:
                if call is None:
                    raise InversionError(
                        f"{describe(self.layer)}: the inverse changed its argument in place, and that is the "
                        "layer's output. Use out-of-place operations in the inverse."
                    )
                call.is_filled, call.outcome = False, None  # the call will have to be made once more
        if len(results := spread(results)) != len(self.layouts):
            raise InversionError(
                f"{describe(self.layer)}: the inverse returned {len(results)} values for {len(self.layouts)} "
                "positional arguments. Return one for each, and pass what is not to be rebuilt by keyword."
            )
        return results

    def _inverse_as_left(self, undo: Undo, /, *outputs: Any, **context: Any) -> Any:
        self.left_by_call.apply(undo, self.layer, with_generators=False)  # type: ignore[union-attr]
        return self.bijection.inverse(*outputs, **context)

    def _rebuild(self, current: Pass, outputs: Sequence[Any], fill: bool) -> Sequence[Any]:
        pairs: Pairs = []
        inputs = self.invert(outputs, fill, pairs if self.run.options.check else None)
        self.is_rounded = not self.bijection.is_lossless or self._reads_rounded_values()
        for index in self.held.keys() - self.handed_on.keys() if self.checks_held else ():
            if why_not_rebuild(kept := self.held[index].read(self.layer, "an input")) is None:
                pair = Fingerprint(kept.contiguous()), Fingerprint(inputs[index].contiguous())
                self._compare(current, f"input {index}, rebuilt by the inverse,", *pair, verify.INVERSE)
        if self.layouts:
            inputs = self._conform(inputs, outputs)
        for index, expected in self.expected.items():
            actual = Fingerprint(inputs[index], self.bijection.checks_bits and not self.is_rounded)
            self._compare(current, f"input {index}, rebuilt by the inverse,", expected, actual, verify.INVERSE)
        for expected, actual in pairs:
            self._compare(current, "what the inverse passed to `reuse`", expected, actual, verify.REUSE)
        if self.dropped:
            return self._return_inputs(current, list(inputs))
        if current.checks:
            current.judge(may_wait=False)
        self.inputs = inputs
        return inputs

    def _reads_rounded_values(self) -> bool:
        return (self.later is not None and self.later.is_rounded) or any(each.is_rounded for each in self.sources)

    def _conform(self, results: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
        """Makes sure that the inverse returned the right kinds of tensor, and lays them out as the inputs were."""
        inputs: list[Any] = []
        for index, layout in enumerate(self.layouts):
            if layout is None or index in self.held:
                inputs.append(None)
            elif layout.stride is None:  # one of the library's own layers has got a parameter or a subclass
                inputs.append(results[index])
            elif index in self.handed_on:
                inputs.append(layout.arrange(outputs[self.handed_on[index]]))
            else:
                inputs.append(self._conformed(index, layout, results[index]))
        return inputs

    def _conformed(self, index: int, layout: Layout, rebuilt: Any) -> Tensor:
        if not isinstance(rebuilt, Tensor):
            found = f"a {type(rebuilt).__name__}"
        elif rebuilt.shape != layout.shape or (rebuilt.dtype is not layout.dtype and not self.run.settings.autocast):
            found = f"shape {tuple(rebuilt.shape)} and dtype {rebuilt.dtype}"
        else:
            rebuilt = rebuilt.detach() if rebuilt.requires_grad else rebuilt
            is_alike = rebuilt.dtype is layout.dtype and rebuilt.stride() == layout.stride
            if is_alike and fills_storage(rebuilt) and not (rebuilt.is_conj() or rebuilt.is_neg()):
                return rebuilt
            return rebuilt.new_empty_strided(layout.shape, layout.stride, dtype=layout.dtype).copy_(rebuilt)  # type: ignore[arg-type]
        raise InversionError(
            f"{describe(self.layer)}: input {index} had shape {tuple(layout.shape)} and dtype {layout.dtype}, but "
            f"the inverse returned {found} for it. Fix the inverse, or set `keep_input=True`."
        )

    def _return_inputs(self, current: Pass, inputs: list[Any]) -> list[Any]:
        """Gives the run's inputs back to their streams. The caller's tensors get only values that have passed."""
        streams = {index: stream for index, link in self.dropped.items() if (stream := link()) is not None}
        if current.checks:
            current.judge(may_wait=any(stream.vacancy and stream.vacancy() for stream in streams.values()))
        for index, stream in streams.items():
            inputs[index], stream.is_rounded = stream.put(inputs[index], not current.overflowed), self.is_rounded
        return inputs

    # The slots

    def _fill(self, current: Pass, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        has_gaps = self.has_gaps
        for call in self.reuses:
            has_gaps = has_gaps or (call.has_gaps and not call.is_filled)
        if has_gaps or self.views:
            inputs = list(inputs)
            for index, stream in self.held.items():
                inputs[index] = stream.read(self.layer, "an input")
            self.fill_views([*inputs, *outputs])
            if has_gaps:
                self._check_outputs(current, self.rerun(inputs, fill=True))
        for call in (self, *self.reuses):
            for expected, actual in call.doubts:
                self._compare(current, "a tensor recomputed for backward", expected, actual, verify.UNTRACKED)
        if current.checks:
            current.judge(may_wait=False)
        self.is_filled = True

    def rerun(self, inputs: Sequence[Any], fill: bool) -> Any:
        """Calls the function again, and returns its outputs."""
        args = [
            layout.leaf(tensor) if layout else map_leaves(lambda each: each, self.constants[0][index], limit=LONG)
            for index, (layout, tensor) in enumerate(zip(self.layouts, inputs, strict=True))
        ]
        bijection, calls = self.bijection, iter(self.reuses)

        def on_reuse(fn: Any, args: Any, kwargs: Any) -> Any:
            if not (bijection.is_trusted or is_inside_step()):
                return _call_plainly(self, fn, args, kwargs)
            if (call := next(calls, None)) is None:
                raise Diverged("the tensors of one more `reuse` call", "none")
            if call.outcome is None:
                tensors: Any = None if bijection.is_trusted else []
                if (
                    tensors is not None
                    and (outline(args, tensors), kwargs and outline(kwargs, tensors)) != call.key[1:]
                ):
                    raise Diverged("the tensors of another `reuse` call", "those of its own")
                call.repeat(fill, True, fn, args, kwargs, tensors)
            outcome, call.outcome = call.outcome, None
            return outcome.take(undo)  # type: ignore[union-attr]

        undo: Undo = []
        self.on_reuse, context = on_reuse, self._context() if self.constants else {}
        result = self.replay(bijection.function, args, context, self.has_grad, fill, undo)
        if next(calls, None) is not None:
            raise Diverged("nothing", "the tensors of one more `reuse` call")
        return result[0] if bijection.has_side_output else result

    def _check_outputs(self, current: Pass, result: Any) -> None:
        """A step that kept its inputs has nothing else to vouch for the replay."""
        if not self.inverts and self.inputs is None:
            is_exact = self.bijection.checks_bits and not self._reads_rounded_values()
            for output, expected in zip(tensors_in(result), self.run.ends, strict=False):
                if expected and (actual := Fingerprint(output.detach(), is_exact)).count == expected.count:
                    self._compare(current, "the recomputed output", expected, actual, verify.UNTRACKED)

    def _compare(self, current: Pass, what: str, expected: Summary, actual: Summary, advice: str) -> None:
        """Hands a comparison to the judge, unless it plainly passes."""
        run, observer = self.run, self.run.options.observer
        if observer is None and expected.agrees_with(actual, verify.STREAM_LIMIT):
            return
        is_unmarked = self.random and self.inverts and not any(call.random for call in self.reuses)
        suspect = "The layer drew random numbers outside `reuse`." if is_unmarked else ""
        sources = [*filter(None, run.ends)] if self.inverts else ()
        check = verify.Check(self.layer, run.gauge, what, expected, actual, sources, suspect, advice, observer)
        current.checks.append(check)


def _call_plainly(call: Call, fn: Any, args: Any, kwargs: Any) -> Any:
    """A `reuse` call that matches none. The `reuse` calls inside it belong to it."""
    on_reuse, call.on_reuse = call.on_reuse, None
    try:
        return invoke(state.options.compiler, fn, args, kwargs)
    finally:
        call.on_reuse = on_reuse


def _explained(layer: Any, error: BaseException) -> BaseException:
    if isinstance(error, Diverged):
        return InversionError(
            f"{describe(layer)} took another path when it was replayed: it saved {error.args[0]} for backward, "
            f"where forward saved {error.args[1]}. {verify.UNTRACKED}"
        )
    is_clear = isinstance(error, (InversionError, InversionWarning, torch.OutOfMemoryError, MemoryError))
    return error if is_clear or not isinstance(error, Exception) else failed_replay(layer, error)
