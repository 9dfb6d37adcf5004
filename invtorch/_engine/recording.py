"""Runs a call in forward, then sheds what its frame can rebuild (rules 1, 2, 4 and 5)."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from . import private
from .budget import Sizes
from .calls import Call, Request
from .cell import Cell, View, storage_id
from .errors import Label
from .fingerprint import Fingerprint
from .frame import Claim, Frame, Options
from .freed import Vacancy, why_not_free
from .scope import inside_frame, state
from .snapshot import Snapshot

_CHANGED = "an argument was changed in place"


class Recording:
    """Until `shed`, the graph holds all that plain autograd's would, and knows nothing of the frame."""

    def __init__(self, function: Callable[..., Any], inverse: Any, options: Options) -> None:
        owner = getattr(function, "__self__", None) if options.layer is None else options.layer
        label = Label(owner if isinstance(owner, nn.Module) else function, state.place)
        self.frame = Frame(function, inverse if state.invertible else None, label, options)
        self.options = options
        self.held: list[View] = []  # context, and inputs that are kept by choice
        self.inputs: dict[int, tuple[View, weakref.ref[Tensor], bool]] = {}  # the others; is it an activation?
        self.outputs: list[View] = []
        self.nodes: list[Any] = []  # of the outputs
        self.needs_grad = False
        self.devices: set[torch.device] = set()  # besides the CPU

    def run(self, args: tuple[Any, ...], context: dict[str, Any]) -> Any:
        frame, options = self.frame, self.options
        frame.context = private.map_leaves(self._hold, context)
        frame.args = [self._take(index, arg) for index, arg in enumerate(args)]
        caching = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)  # it would hold a low-precision copy of every layer's weights
        try:
            if not options.stateless:
                roots = options.layer, frame.function, frame.inverse, *args
                frame.snapshot = Snapshot(roots, context, self.devices, options.rng)
            call = functools.partial(frame.function, *args, **context)
            result = inside_frame(lambda: frame.tape.record(call), self._reuse, frame.compiler)
            if options.stateless:  # it needs autocast and the other switches, which any snapshot has
                frame.snapshot = frame.calls[0].snapshot if frame.calls else Snapshot((), {}, self.devices, False)
            else:
                frame.snapshot.close()
        finally:
            torch.set_autocast_cache_enabled(caching)
        frame.outputs = private.map_leaves(self._give, result[0] if options.extra else result)
        if options.extra:
            self.needs_grad |= any(tensor.requires_grad for tensor in private.tensors_in(result[1]))
        return result

    def _hold(self, tensor: Tensor) -> View:
        self.held.append(View.of(tensor))
        if not tensor.is_cpu:
            self.devices.add(tensor.device)
        return self.held[-1]

    def _take(self, index: int, arg: Any) -> Any:
        if not isinstance(arg, Tensor):
            return private.map_leaves(self._hold, arg)
        view = View.of(arg, shared=True)
        if self.frame.inverse is None or view.layout.storage in state.kept:
            self.report("`invertible=False`" if self.frame.inverse is None else "`keep_input=True`")
        elif view.layout.storage is None or private.is_parameter(arg):
            self.report("it is a parameter, or not a plain dense tensor")
        else:
            view.cell.last_use = self.frame.number
            self.inputs[index] = view, weakref.ref(arg), arg.grad_fn is not None
            if not arg.is_cpu:
                self.devices.add(arg.device)
            return view
        return self._hold(arg)

    def _give(self, tensor: Tensor) -> View:
        self.outputs.append(View.of(tensor, shared=True))
        self.nodes.append(tensor.grad_fn)
        self.needs_grad |= tensor.requires_grad
        return self.outputs[-1]

    def _reuse(self, request: Request) -> Any:
        call = Call(self.frame.label, request, self.devices, self.options.rng, trust=self.options.stateless)
        versions = private.versions(request.tensors)
        result = call.tape.record(request.make)
        call.snapshot.close(None if self.options.stateless else self.frame.snapshot)
        if private.versions(request.tensors) != versions:
            call.snapshot.one_off = _CHANGED
        self.frame.calls.append(call)
        self.frame.tapes.append(call.tape)
        return result

    def report(self, reason: str | None) -> None:
        if self.frame.observer is not None:
            self.frame.observer.ran(self.frame.label.layer, reason)

    def _held_storages(self) -> set[int | None]:
        """Those that stay in memory whatever the frame does."""
        held = self.frame.snapshot.storages.union([view.layout.storage for view in self.held])
        for call in self.frame.calls:
            held |= call.snapshot.storages
        held.discard(None)
        return held

    def sizes(self) -> tuple[Sizes, Sizes]:
        """Of the saved tensors, and of the arguments, as far as `shed` would free them."""
        held = self._held_storages()

        def measure(tensors: list[Any]) -> Sizes:
            plain = [(storage_id(tensor), tensor) for tensor in tensors]
            return {key: each.untyped_storage().nbytes() for key, each in plain if key and key not in held}

        views: list[Any] = [view for view, _, _ in self.inputs.values()]
        views += [view for call in self.frame.calls for view in call.arguments]
        saved = [slot.tensor for tape in self.frame.tapes for slot in tape.live()]
        return measure(saved), measure([view.cell.peek() for view in views])

    def why_not_replayable(self) -> str | None:
        reason = self.frame.snapshot.one_off
        views: list[Any] = self.held + self.outputs + [view for view, _, _ in self.inputs.values()]
        for call in self.frame.calls:
            reason = reason or call.snapshot.one_off
            views += call.arguments
        return _CHANGED if any(map(View.is_stale, views)) else reason

    def shed(self) -> None:
        """Drops the saved tensors and releases the inputs, where that is safe."""
        frame = self.frame
        if reason := self.why_not_replayable():
            return self.report(reason)
        held = self._held_storages()
        outputs = {view.layout.storage: view.cell for view in self.outputs if view.layout.storage}
        inputs = {view.layout.storage: view.cell for view, _, _ in self.inputs.values()}
        for call in frame.calls:
            call.shed(outputs, held)
        cells = inputs | outputs
        slots = [slot for tape in frame.tapes if tape.slots for slot in tape.shed(frame, cells, held)]
        has_gaps = None in [slot.view for slot in slots]
        if frame.check and (has_gaps or self.inputs):
            frame.fingerprints = [self._fingerprint(view) for view in self.outputs]
        for index in self.inputs:
            self.report(self._release(index, outputs, held))
        frame.sources = [view.cell for index, (view, _, _) in self.inputs.items() if index not in frame.claims]
        if not frame.claims:
            frame.outputs = None
            for call in frame.calls:
                call.arguments.clear()
            for slot in slots if not has_gaps else ():
                slot.frame = None
            return None
        frame.sources += outputs.values()
        frame.products = [cell for storage, cell in outputs.items() if storage not in inputs]
        if not (has_gaps or any(slot.view and slot.view.cell.frame is frame for slot in slots)):
            # No slot will ask for a replay, but backward still has to restore the inputs.
            for view, node in zip(self.outputs, self.nodes, strict=True):
                if node is not None and view.layout.storage not in inputs:
                    node.register_prehook(frame.on_backward)
        return None

    def _fingerprint(self, view: View) -> Fingerprint | None:
        """One that covers a whole cell is kept there, for the output of one frame is the next one's input."""
        if view.layout.storage is None or not (view.layout.dtype.is_floating_point or view.layout.dtype.is_complex):
            return None
        is_whole, known = view.layout.is_whole, view.cell.fingerprint
        if is_whole and known is not None and known.exact == self.options.exact:
            return known
        fingerprint = Fingerprint(view.read(self.frame.label, "an output"), self.options.exact)
        if is_whole:
            view.cell.fingerprint = fingerprint
        return fingerprint

    def _release(self, index: int, outputs: dict[Any, Cell], held: set[int | None]) -> str | None:
        """Hands an input to the frame to rebuild, or says why it is kept."""
        frame = self.frame
        view, original, is_activation = self.inputs[index]
        cell, layout, tensor = view.cell, view.layout, original()
        if layout.storage in outputs:  # a later frame can still release it
            return None if self.options.stateless else "an output shares its storage"
        uses = [other.layout.storage for other, _, _ in self.inputs.values()].count(layout.storage)
        if layout.storage in held or uses > 1 or cell.last_use != frame.number:
            return "the call gets it in more than one way"
        if not (layout.dtype.is_floating_point or layout.dtype.is_complex):
            return "it is not a floating-point tensor"
        if not layout.is_whole:
            return "it is a slice of a larger tensor, or expanded, or empty"
        fingerprint = self._fingerprint(view) if frame.check else None
        if any(each is not None and each.overflowed for each in (fingerprint, *frame.fingerprints)):
            return "it, or an output, is not finite"
        is_unchecked_data = not is_activation and fingerprint is not None and not fingerprint.is_ready
        if is_unchecked_data and torch.float16 in {layout.dtype, *frame.snapshot.ambient.autocast}:
            return "float16 may overflow, which on this device shows only in backward"
        reason = None
        if tensor is not None and not self.options.internal:
            reason = "it comes from compiled code" if frame.compiler else why_not_free(tensor)
            if reason is None:
                Vacancy(tensor, cell)
        if reason is None or is_activation:  # an activation that is held elsewhere goes when its holders do
            frame.args[index] = frame.claims[index] = Claim(weakref.ref(cell), layout, fingerprint)
            cell.value, cell.frame, cell.original, cell.layout = None, frame, original, layout
        return reason
