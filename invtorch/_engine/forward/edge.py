"""The edge of a run, where the caller's tensors come in and go out (rules 3 and 4)."""

from __future__ import annotations

import math
import weakref
from typing import Any

import torch
from torch import Tensor

from .. import private
from ..backward.rerun import recompute
from ..basics import accelerator, reasons
from ..basics.layout import Layout, SharedLayout, alias_of, fills_storage, is_plain, pin, why_not_rebuild
from ..basics.trees import map_leaves, spread, tensors_in
from ..checks.fingerprint import Fingerprint
from ..scope import Options, state
from ..steps.run import Bijection, Run
from ..steps.step import Step
from ..steps.stream import Stream
from .freed import Freed, Vacancy, why_not_free
from .recording import Recording


def published(tensor: Tensor) -> Stream | None:
    """The stream that `publish` noted on the storage of `tensor`, or None if it was taken or has no values."""
    link = getattr(tensor.untyped_storage(), "invtorch_stream", None) if is_plain(tensor) else None
    stream = link and link()
    return None if stream is None or stream.value is None else stream


def publish(tensor: Tensor, stream: Stream) -> None:
    if is_plain(tensor):
        tensor.untyped_storage().invtorch_stream = weakref.ref(stream)  # type: ignore[attr-defined]


def take(tensor: Tensor, layer: Any) -> Stream:
    """The stream of one of the caller's tensors. If an earlier run made the tensor, the two runs link up."""
    if type(tensor) is Freed:
        tensor.detach()  # which brings it back
    if (stream := published(tensor)) is None:
        return Stream(tensor)
    value: Any = stream.value
    is_current = value.dtype is tensor.dtype and private.version(tensor) == stream.version
    is_same = is_current and value.is_set_to(tensor)
    if stream.is_kept:
        return stream if is_same else _kept_with(stream, tensor)
    if not (is_same or (is_current and fills_storage(value) and fills_storage(tensor))):
        return Stream(tensor)
    del tensor.untyped_storage().invtorch_stream  # type: ignore[attr-defined]
    if is_same:
        return stream
    # The caller has reshaped it. A step of its own gives the old shape back.
    view = Stream(tensor)
    view.gauge = stream.gauge
    step = Step(layer, [], bijection=_Reshaping(value, layer), run=Run(state.options, tensor, stream.gauge))
    step.dropped, step.result, step.sources, step.products = {0: weakref.ref(stream)}, view, [view], [view]
    stream.value, stream.rebuilder = None, step
    return view


def _kept_with(stream: Stream, tensor: Tensor) -> Stream:
    """A kept stream for a tensor in the storage of a kept `stream`. To drop that tensor would free nothing."""
    other = Stream(tensor)
    other.gauge = stream.gauge
    other.keep(stream.kept_because)
    return other


class _Reshaping(Bijection):
    is_trusted = is_lossless = True

    def __init__(self, like: Tensor, layer: Any) -> None:
        self.shape, self.stride, self.layer = like.shape, like.stride(), layer

    def inverse(self, view: Tensor) -> Tensor:
        return view.as_strided(self.shape, self.stride)


class Lineage:
    """Keeps a run alive for mending, and the runs that it was made from.

    Links to earlier steps are weak (rule 4), and the graph holds no step whose results are detached or only handed
    on. So the nodes of a run's outputs hold this.
    """

    def __init__(self, first: Step, last: Step, before: Lineage | None) -> None:
        self.last = last
        self.first, self.before = first, before  # These are never read, only held.

    def can_serve(self, options: Options) -> bool:
        """Whether a run with `options` can count on it. A budget may still release the steps that wait for it."""
        return not self.last.is_released and self.last.run.options.budget in (None, options.budget)


class OpenRun:
    """A run in forward. It holds the caller's tensors until it ends, so an exception leaves them intact."""

    first: Step
    last: Recording
    maker: Lineage | None = None  # under a tolerance: of the run that made its inputs
    positions: dict[int, int]  # see `Step`
    overflowed = False  # whether an input of a step is known to have an inf or a NaN
    first_offset: int | None = None  # of the generators, if the run is being captured

    def __init__(self, bijection: Bijection, args: tuple[Any, ...], options: Options) -> None:
        layer = bijection.layer
        self.streams: dict[int, Stream] = {}  # of the tensors in `args`, by position
        self.layouts: list[Any] = [None] * len(args)
        self.args, self.options, gauge = args, options, None
        if is_captured := accelerator.is_capturing():
            options = _for_capture(options)
        self.taken: dict[int, Stream] = {}  # the same streams, by the id of the tensor
        taken = self.taken
        for index, arg in enumerate(args):
            if isinstance(arg, Tensor):
                self.streams[index] = stream = taken.get(id(arg)) or take(arg, layer)
                self.layouts[index] = Layout(arg)
                if id(arg) in taken:
                    self._note_repeat(arg, stream)
                taken[id(arg)] = stream
                if gauge is None:
                    gauge = stream.gauge
                elif stream.gauge is not None and stream.gauge.lock is not gauge.lock:
                    gauge.share_lock(stream.gauge)
                if is_captured and is_plain(arg):
                    pin(arg, reasons.PINNED)  # A refill could give it another address.
                if not stream.is_kept and (reason := self._why_keep(arg, bijection, options)):
                    stream.keep(reason)
        if options.tolerance is not None:
            self._find_maker()
        self.run = Run(options, args, gauge)
        if is_captured:
            self.first_offset = accelerator.random_offset(self.run.generators)
        if gauge is None and type(layer).__weakrefoffset__:  # A few built-in callables take no weak reference.
            self.run.gauge.first_layer = weakref.ref(layer)

    def _note_repeat(self, tensor: Tensor, stream: Stream) -> None:
        stream.keep(reasons.GIVEN_TWICE)
        shared = SharedLayout(tensor, alias_of(tensor))
        self.layouts = [shared if arg is tensor else each for arg, each in zip(self.args, self.layouts, strict=True)]

    @staticmethod
    def _why_keep(tensor: Tensor, bijection: Bijection, options: Options) -> str | None:
        if not options.invertible or bijection.inverse is None:
            return reasons.NOT_INVERTIBLE
        if reason := why_not_rebuild(tensor):
            return reason
        if private.is_parameter(tensor):
            return reasons.NOT_PLAIN
        if not fills_storage(tensor):
            return reasons.SLICE
        # An activation that cannot be freed is dropped all the same, and goes when its other holders do.
        return None if tensor.grad_fn is not None else _why_not_free(tensor, options)

    def _find_maker(self) -> None:
        """Finds the earlier run that can make the inputs again, under a tolerance. Inputs from elsewhere are kept.

        If no input from that run is in a graph, all are kept. Otherwise a loop that detaches its state would hold every
        run so far.
        """
        self.positions = {}
        in_graph = [each.maker[0] for at, each in self.streams.items() if each.maker and self.args[at].grad_fn]
        for index, stream in self.streams.items():
            if stream.is_kept:
                continue
            link, position = stream.maker or (None, 0)
            maker = link() if link and link in in_graph else None
            if maker is not None and self.maker in (None, maker) and maker.can_serve(self.options):
                self.maker, self.positions[index] = maker, position
            else:
                stream.keep(reasons.START_OF_MENDING)

    def _extend_lineage(self) -> weakref.ref[Lineage] | None:
        """Returns a link to the run's lineage, or None if the run has made no node that could hold it."""
        lineage, link = Lineage(self.first, self.last.step, self.maker), None
        for output in tensors_in(self.last.result):
            if output.grad_fn is not None and id(output) not in self.taken:
                output.grad_fn.metadata["invtorch"], link = lineage, weakref.ref(lineage)  # type: ignore[index]
        return link

    def begin(self, recording: Recording) -> None:
        """Decides which inputs the first step has to rebuild, and takes their fingerprints."""
        self.first = step = recording.step
        handed_on, options = recording.note_handed_on(), self.run.options
        step.inverts = False
        if options.tolerance is not None:
            step.earlier, step.positions = None if self.maker is None else weakref.ref(self.maker.last), self.positions
        if options.observer is not None:
            options.observer.ran(step.bijection, recording.recomputed_bytes())
        for index, stream in self.streams.items():
            if not stream.is_kept and options.check:
                step.expected[index] = self._fingerprint(self.args[index], stream, step.bijection.checks_bits)
                if index not in handed_on or step.bijection.is_trusted:  # A mask that is passed along sets no scale.
                    self.run.gauge.fingerprints.append(step.expected[index])
                if reason := self._overflow_risk(self.args[index], step.expected[index]):
                    stream.keep(reason)
            if options.observer is not None and stream.kept_because:
                options.observer.kept(step.layer, stream.kept_because, [self.args[index]])
            if stream.is_kept:
                self._hold(index)
            elif index not in handed_on:
                step.inverts = True

    def can_go_on(self) -> bool:
        """Whether the run can take more steps after its first."""
        step = self.first
        if any(index in step.handed_on for index in step.held):  # only a first step can hold an input exactly
            return False
        # A trusted inverse costs no more than a rerun, so use it even if it only returns inputs that were handed on.
        is_cheap = step.bijection.is_trusted and not step.bijection.checks_bits
        if is_cheap and not step.inverts and len(step.held) < len(self.streams):
            step.inverts = True
        return step.inverts

    def _hold(self, index: int) -> None:
        self.first.held[index] = stream = self.streams[index]
        self.first.expected.pop(index, None)
        self.first.sources, stream.kept_because = [*self.first.sources, stream], None

    def _fingerprint(self, tensor: Tensor, stream: Stream, with_bits: bool) -> Fingerprint:
        """The stream's fingerprint. It is cached, since one run's output is the next one's input."""
        if stream.fingerprint is None or (with_bits and not stream.fingerprint.is_exact):
            stream.fingerprint = Fingerprint(stream.value, with_bits)  # type: ignore[arg-type]
            self.run.gauge.dtypes |= {tensor.dtype}
        return stream.fingerprint

    def _overflow_risk(self, tensor: Tensor, fingerprint: Fingerprint) -> str | None:
        """The reason to keep an input that has an inf or a NaN, or may have. Nothing can be rebuilt from those."""
        if fingerprint.pending is None:
            return reasons.NOT_FINITE if fingerprint.overflowed else None
        if tensor.grad_fn is None and torch.float16 in (tensor.dtype, *self.run.settings.autocast):
            return reasons.MAY_OVERFLOW
        return None

    def end(self, is_stale: bool = False) -> None:
        """Gives the last step streams for its outputs. They are stale if the step after it has changed one in place."""
        first, last, run = self.first, self.last.step, self.run
        streams = self.taken.copy()
        inputs, ends = set(streams.values()), []
        outputs: list[Stream] = []
        lineage = None if run.options.tolerance is None else self._extend_lineage()

        def stream_of(tensor: Tensor) -> Stream:
            if (stream := streams.get(id(tensor))) is None:
                stream = streams[id(tensor)] = Stream(tensor)
                if is_stale:
                    stream.version = -1  # No tensor has that version, so a read raises that it was modified.
                if (base := private.base(tensor)) is not None:  # to drop a view of a kept tensor would free nothing
                    kept = (self.args[index] for index, each in first.held.items() if each.is_kept)
                    stream.is_kept = any(private.root(each) is base for each in kept)
            is_checked = run.options.check and why_not_rebuild(tensor) is None
            ends.append(self._fingerprint(tensor, stream, self.last.bijection.checks_bits) if is_checked else None)
            if is_checked and stream not in inputs:
                run.gauge.fingerprints.append(ends[-1])  # type: ignore[arg-type]
            stream.gauge = run.gauge
            if lineage is not None:
                stream.maker = lineage, len(outputs)
            elif run.options.tolerance is None:  # Under one, a stream that is only handed on keeps its maker.
                stream.maker = None
            publish(tensor, stream)
            outputs.append(stream)
            return stream

        result = map_leaves(stream_of, self.last.main)
        run.ends, run.random_states, self.outputs = ends, None, outputs
        if self.first_offset is not None and (offset := accelerator.random_offset(run.generators)) > self.first_offset:
            run.graph_offset = offset
        for index, stream in self.streams.items():
            if stream in outputs and index not in first.held:
                self._hold(index)
        if first is last and len(first.held) == len(self.streams):
            first.inverts = False
        self.overflowed |= not math.isfinite(sum([each.length for each in ends if each and each.pending is None]))
        if self.overflowed and first.inverts and not is_stale:
            self._keep_all_inputs()
        last.result = None
        if last.inverts or last.views:
            last.result, last.sources = result, [*last.sources, *outputs]
            if run.options.observer is not None:
                run.options.observer.returned(last.layer, tensors_in(self.last.main), outputs)
        if last.result is not None or run.options.tolerance is not None:  # the next run has to find their maker
            last.products = [each for each in outputs if each not in inputs]

    def _keep_all_inputs(self) -> None:
        """Makes the run fall back on ordinary checkpointing, since an overflow cannot be inverted."""
        first, observer = self.first, self.run.options.observer
        for index in self.streams.keys() - first.held.keys():
            self._hold(index)
        if observer is not None:
            observer.kept(first.layer, reasons.OUTPUT_NOT_FINITE, tensors_in(self.args))
        first.inverts, step, inputs = False, first, self.args
        while (later := step.later) is not None:
            step.layouts = step.layouts or list(map(Layout, inputs))
            inputs = spread(recompute(step, inputs))
            later.inputs, later.inverts, step = map_leaves(Tensor.detach, inputs), False, later
        step.layouts = step.layouts or list(map(Layout, inputs))

    def kept_tensors(self) -> list[Tensor]:
        return [self.args[index] for index, stream in self.first.held.items() if stream.is_kept]

    def drop_inputs(self) -> None:
        """Lets go of the inputs that the run can rebuild, and frees those that only the caller holds."""
        first, options = self.first, self.run.options
        dropped = {index: each for index, each in self.streams.items() if first.inverts and index not in first.held}
        first.dropped = {index: weakref.ref(stream) for index, stream in dropped.items()}
        for index, stream in dropped.items():
            stream.original = weakref.ref(self.args[index])
        self.args = ()  # a tensor that lives on after this is one that the caller holds
        for stream in dropped.values():
            data, stream.value, stream.rebuilder = stream.value, None, first
            if type(tensor := stream.original()) is Tensor and data is not None:  # type: ignore[misc]
                # `is_sole_owner` allows one alias, so make a new one and let go of the stream's. If a backward that
                # raised still holds the stream's, the test finds two, and the tensor is not freed.
                data = data.detach()
                reason = reasons.COLLECTIVE if self.run.gauge.is_collective else _why_not_free(tensor, options)
                if reason is None:
                    Vacancy(tensor, data, stream)
                elif options.observer is not None:
                    options.observer.kept(first.layer, reason, [tensor])


def _for_capture(options: Options) -> Options:
    """The options for a run in a CUDA graph. That runs without Python, so nobody would read its checks."""
    if options.tolerance is not None:
        accelerator.refuse_capture("`tolerance`", "Set `tolerance=None`")
    return options._replace(check=False)


def _why_not_free(tensor: Tensor, options: Options) -> str | None:
    return reasons.COMPILED if options.compiler else why_not_free(tensor)
