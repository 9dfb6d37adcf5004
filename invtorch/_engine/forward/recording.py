"""Runs a step in forward, and notes what backward will need to replay it (rules 1, 2 and 7)."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from itertools import filterfalse
from operator import attrgetter
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from .. import private
from ..backward import passes
from ..basics import reasons
from ..basics.brake import SPACING, add_brakes
from ..basics.layout import Layout, SharedLayout, is_plain
from ..basics.settings import current_settings, generators
from ..basics.trees import other_leaves, spread, tensors_in
from ..checks import verify
from ..checks.fingerprint import Fingerprint
from ..compiling.compiler import call_compiled
from ..scope import is_inside_step, state
from ..snapshots.mentions import has_inverse
from ..snapshots.sharing import snapshot_of, snapshot_with
from ..snapshots.snapshot import Snapshot
from ..snapshots.verdicts import NEVER_REBINDS
from ..steps.reuse_calls import Identity, ReuseCall, call_plainly, key_of
from ..steps.run import Bijection, Run
from ..steps.step import Step

Sizes = dict[int, int]  # bytes, by the id of a storage
_TENSOR = frozenset({Tensor})
_device = attrgetter("device")


class Recording:
    """A step in forward. Making one runs the function, and until `drop` the graph holds all that it has saved."""

    layout_of: Callable[[Tensor], Layout] = Layout  # for the arguments of `reuse` calls

    def __init__(self, bijection: Bijection, run: Run, args: Any, context: dict[str, Any], layouts: Any = None) -> None:
        self.step = step = Step(bijection.layer, [])
        step.bijection, step.run = bijection, run
        self.bijection, self.unpack = bijection, functools.partial(passes.unpack, step, step.layer)
        self.args, self.tensors, self.context = args, args, context
        self.arguments: list[Any] = []  # the tensors that each `reuse` call got
        if layouts is not None:
            step.layouts = layouts
            self.tensors = args if all(layouts) else [each for each in args if isinstance(each, Tensor)]
        step.on_reuse = self._on_reuse if bijection.log is None else functools.partial(bijection.log.note, step)
        caching = torch.is_autocast_cache_enabled()
        try:
            torch.set_autocast_cache_enabled(False)  # it would hold a 16-bit copy of every layer's weights
            if bijection.is_trusted and self.tensors is args and not context:
                result = step.record_bare(bijection.function, args, context, self.unpack)
            else:
                result = self._record(args, context)
        except BaseException:
            step.on_reuse = None
            self.leave_as_plain(None)
            raise
        finally:
            torch.set_autocast_cache_enabled(caching)
        self.result = result
        self.main = main = result[0] if bijection.has_side_output else result
        self.outputs = main if type(main) is tuple else spread(main)
        if step.slots:
            step.seal(None, tensors_in((args, self.outputs)), run, bijection.log is not None)
        if not step.number % SPACING:
            add_brakes(self.outputs)

    def _record(self, args: Any, context: dict[str, Any]) -> Any:
        step, bijection, run = self.step, self.bijection, self.step.run
        self._take_snapshot(context)
        versions = None if bijection.is_trusted else private.versions(self.tensors)
        draws_as_run = step.generators is run.generators
        states = run.random_states if draws_as_run else None
        result = step.record(bijection.function, args, context, self.unpack, states)
        if not bijection.is_trusted:
            run.random_states = step.random_after if draws_as_run else None
        step.random_after = None
        snapshot = step.snapshot
        if snapshot and (snapshot.invertibles or snapshot.has_written) and (step.changed_state or snapshot.copies):
            step.after_call = snapshot.after_call()
        if versions is not None and private.versions(self.tensors) != versions:
            step.not_replayable_because = reasons.CHANGED_ARGUMENT
        if bijection.pace is not None:
            bijection.pace.observe(step, self.tensors)
        return result

    def _take_snapshot(self, context: dict[str, Any]) -> None:
        step, bijection = self.step, self.step.bijection
        constants = None
        if context or self.tensors is not self.args:
            constants = [None if isinstance(arg, Tensor) else arg for arg in self.args], context
        if bijection.is_trusted:
            step.snapshot = Snapshot(())
        elif bijection.pace is not None and bijection.log is not None and not bijection.pace.has_faltered:
            step.snapshot, step.generators = bijection.pace.snapshot, bijection.pace.generators
        else:
            layer = step.layer if has_inverse(step.layer) else None
            code = bijection.code or (bijection.function, bijection.inverse)
            step.snapshot = snapshot_with(layer, code, other_leaves(constants) if constants else ())
            step.generators = self._generators(step.snapshot)
        if constants:
            step.snapshot = step.snapshot.unshared()
            step.constants, aliases = step.snapshot.freeze(constants)
            if not aliases.keys().isdisjoint(map(id, self.args)) or any(map(vars, aliases.values())):
                self._use_one_alias(aliases)

    def _use_one_alias(self, aliases: dict[int, Tensor]) -> None:
        """Gives a replay one alias in every place, for a context tensor that is also an input or has attributes."""
        inputs = set(map(id, self.args))
        aliases = {key: alias for key, alias in aliases.items() if key in inputs or vars(alias)}

        def layout_of(tensor: Tensor) -> Layout:
            return SharedLayout(tensor, aliases[id(tensor)]) if id(tensor) in aliases else Layout(tensor)

        self.layout_of = layout_of
        if self.bijection.pace is not None:
            self.bijection.pace.has_attributes = True
        pairs = zip(self.args, self.step.layouts, strict=False)  # a step may have no layouts
        self.step.layouts = [layout_of(arg) if id(arg) in aliases else layout for arg, layout in pairs]

    def _generators(self, snapshot: Snapshot) -> Any:
        run = self.step.run
        if not self.step.bijection.replays_random:
            return ()
        if not run.devices or run.devices.issuperset(map(_device, snapshot.watched)):
            return run.generators
        return generators(run.devices.union([tensor.device for tensor in snapshot.watched if not tensor.is_cpu]))

    def _on_reuse(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        step, bijection = self.step, self.bijection
        if not (bijection.is_trusted or is_inside_step()):
            return call_plainly(step, fn, args, kwargs)
        run, call = step.run, ReuseCall(step.layer, [])
        tensors: Sequence[Tensor]
        if len(args) == 1 and not kwargs and type(args[0]) is Tensor and isinstance(fn, nn.Module):
            tensors, call.snapshot = args, snapshot_of(fn)
        else:
            tensors, others = [each for each in args if isinstance(each, Tensor)], other_leaves((*args, kwargs))
            # A search from a method of a layer would go through all of the layer, whose snapshot can be shared.
            owner = fn.__self__ if type(fn) is MethodType and has_inverse(fn.__self__) else fn
            module = next((each for each in (owner, *others) if isinstance(each, nn.Module)), None)
            call.snapshot = snapshot_with(module, (fn,), others)
            if owner is not fn and call.snapshot.has_user_code and not NEVER_REBINDS.get(id(fn.__func__)):
                call.snapshot = call.snapshot.unshared()  # What holds for one method of the layer need not for another.
                call.snapshot.untested.append(fn.__func__)
        if bijection.is_trusted:
            call.has_effects = False
        else:
            call.key, tensors = key_of(fn, args, kwargs, self.context)
            if (settings := current_settings(run.devices)) is not run.settings:
                call.settings = settings
        needs_only_cpu = bijection.replays_random and not run.devices  # This shortcut spares a Python call.
        call.generators = run.generators if needs_only_cpu else self._generators(call.snapshot)
        call.layouts, counted = list(map(self.layout_of, tensors)), list(filterfalse(Tensor.is_inference, tensors))
        versions = list(map(private.saved_version, counted))
        step.reuses.append(call)
        self.arguments.append(tensors)
        if (compiler := state.options.compiler) or call.snapshot.has_compiled_code:
            if len(tensors) > 1 and not bijection.is_trusted:
                call.note_repeats(tensors)
            fn, args, kwargs = call_compiled, (compiler, fn, args, kwargs), {}
        knows_states = bijection.is_trusted and call.generators is run.generators  # Nothing can have drawn since.
        result = call.record(fn, args, kwargs, self.unpack, run.random_states if knows_states else None)
        run.random_states, call.random_after = call.random_after if knows_states else None, None
        call.seal(result, tensors, run)
        if call.snapshot.copies:
            call.exempt_slots(call.snapshot.copies, ())
        if list(map(private.saved_version, counted)) != versions:
            step.not_replayable_because = reasons.CHANGED_ARGUMENT
        elif call.not_replayable_because:
            step.not_replayable_because = step.not_replayable_because or call.not_replayable_because
        return result

    def prepare(self) -> None:
        """Works out how the slots will be filled, once it is known whether the step inverts."""
        step = self.step
        if (step.slots or not step.inverts) and not step.layouts:
            step.layouts = list(map(Layout, self.args))
        if step.slots and step.bijection.log is None:  # a stretch always runs again
            lasting = {*step.snapshot.copies, *step.snapshot.stand_ins} if step.snapshot else ()
            if step.after_call is not None:
                lasting = {*lasting, *step.after_call.copies, *step.after_call.stand_ins}
            step.exempt_slots(lasting, [*self.args, *self.outputs] if step.inverts else self.args)
        if step.reuses and not step.bijection.is_trusted and step.inverts:
            self.note_reuse_arguments()

    def note_handed_on(self) -> dict[int, int]:
        handed_on = self.step.handed_on
        for index, arg in enumerate(self.args):
            for position, output in enumerate(self.outputs):
                if arg is output:
                    handed_on[index] = position
        return handed_on

    def note_reuse_arguments(self) -> None:
        step = self.step
        if step.run.options.check or len(step.reuses) > 1:
            for call, tensors in zip(step.reuses, self.arguments, strict=True):
                call.expected = list(map(self._expectation, tensors))

    def _expectation(self, tensor: Tensor) -> Fingerprint | int | Tensor | Identity:
        stand_ins = self.step.snapshot.stand_ins if self.step.snapshot else {}
        if not (is_plain(tensor) or type(tensor) is nn.Parameter) or tensor.layout is not torch.strided:
            return Identity(stand_ins.get(id(tensor), (None,))[0])
        for position, output in enumerate(self.outputs):
            if output is tensor:
                return position
        if type(tensor) is nn.Parameter or id(tensor) in stand_ins:
            return stand_ins.get(id(tensor), (tensor,))[0]
        return Fingerprint(tensor.detach())

    # The two ways to end

    def leave_as_plain(self, reason: str | None) -> None:
        """Leaves the step as plain autograd."""
        step = self.step
        if reason and step.run.options.observer is not None:
            saved = [slot[0] for call in (step, *step.reuses) for slot in call.slots if slot]
            step.run.options.observer.kept(step.layer, reason, saved)
        for call in (step, *step.reuses):
            call.keep_slots()
        step.release()

    def drop(self) -> None:
        """Empties the slots.

        Backward replays the step as soon as a gradient reaches one of its outputs, and not when it first needs a
        slot: by then a hook on a parameter's gradient may have moved the weights.
        """
        step = self.step
        step.empty()
        args, self.args, self.tensors, self.arguments, self.context = self.args, (), (), [], {}
        is_collective = step.snapshot is not None and step.snapshot.is_collective
        for call in step.reuses:
            is_collective = is_collective or call.snapshot.is_collective  # type: ignore[union-attr]
        if is_collective:
            self._keep_ranks_together()
            if any(call.snapshot.is_sharded for call in (step, *step.reuses) if call.snapshot):
                return  # FSDP gathers the weights in a hook of its own, so the first slot to be unpacked is the cue.
        old, hook = set(map(id, args)), functools.partial(passes.replay, step, True)
        is_flat = step.bijection.is_trusted or (
            self.result is self.outputs and _TENSOR.issuperset(map(type, self.outputs))
        )
        for output in self.outputs if is_flat else tensors_in(self.result):
            if id(output) not in old and (node := output.grad_fn) is not None:
                node.register_prehook(hook)

    def _keep_ranks_together(self) -> None:
        """Notes that replays communicate with other ranks. One that a rank made alone would wait for ever."""
        run, ranks = self.step.run, torch.distributed
        if ranks.is_available() and ranks.is_initialized() and ranks.get_world_size() > 1:
            run.gauge.is_collective = True
            if run.options.tolerance is not None and self.step.inverts:
                verify.warn(verify.RANKS_MAY_PART)

    def sizes(self, kept: Sequence[Tensor]) -> tuple[Sizes, Sizes]:
        """The sizes of the saved tensors and those of the arguments, as far as `drop` would free them."""
        step = self.step
        staying = {id(each.untyped_storage()) for each in (*kept, *step.reads()) if is_plain(each.detach())}

        def measure(tensors: list[Any]) -> Sizes:
            storages = [each.untyped_storage() for each in tensors if is_plain(each)]
            return {id(storage): storage.nbytes() for storage in storages if id(storage) not in staying}

        slots = [slot for call in (step, *step.reuses) for slot in call.slots] + [slot for slot, _, _ in step.views]
        return measure([slot[0] for slot in slots if slot]), measure([*self.tensors, *tensors_in(self.arguments)])

    def recomputed_bytes(self) -> int:
        """The bytes that the step saves, beyond its arguments."""
        return sum(self.sizes(self.tensors)[0].values())
