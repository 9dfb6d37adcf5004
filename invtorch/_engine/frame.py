"""What is left of a call after forward, and how it is replayed (rules 1, 3 and 7)."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from . import private, verify
from .backward import Pass
from .calls import Call, Request, take_match
from .cell import Cell, Layout, View, fills_storage, like_forward, resolve
from .errors import InversionError, Label
from .fingerprint import Fingerprint
from .scope import inside_frame, state
from .snapshot import Snapshot
from .tape import Tape

_numbers = itertools.count()


class Options(NamedTuple):
    """How one call is checkpointed, beyond what `scope` says."""

    layer: nn.Module | None = None  # that the call belongs to
    rng: bool = True  # replay random numbers
    extra: bool = False  # the function returns `(outputs, extra)`, and the inverse takes the outputs alone
    exact: bool = False  # the inverse restores every bit
    # Only its `reuse` calls depend on more than the arguments. The inverse repeats them, and changes nothing in place.
    stateless: bool = False
    internal: bool = False  # the inputs are the layer's own temporaries: to drop them is to free them
    always: bool = False  # free the inputs even if nothing needs a gradient


class Claim(NamedTuple):
    """An input that the frame released, and so has to rebuild."""

    cell: weakref.ref[Cell]
    layout: Layout
    fingerprint: Fingerprint | None


class Frame:
    """`Recording` fills it in. Every tensor in `args`, `context` and `outputs` is a `View` or a `Claim`."""

    args: list[Any]
    context: dict[str, Any]
    outputs: Any
    snapshot: Snapshot

    def __init__(self, function: Callable[..., Any], inverse: Any, label: Label, options: Options) -> None:
        self.function, self.inverse, self.label, self.options = function, inverse, label, options
        self.number = next(_numbers)
        self.check, self.observer, self.compiler = state.check, state.observer, state.compiler
        self.tape = Tape(label)
        self.calls: list[Call] = []
        self.tapes = [self.tape]  # with those of the calls
        self.claims: dict[int, Claim] = {}  # by position
        self.sources: list[Cell] = []  # the shared cells that a replay reads
        self.products: list[Cell] = []  # those of them that this call made, which no earlier frame needs
        self.fingerprints: list[Fingerprint | None] = []  # of the outputs
        self.is_spent = False

    def needs(self) -> set[Frame]:
        """The later frames that have to be replayed before this one."""
        return {cell.frame for cell in self.sources if cell.frame is not None and cell.peek() is None}

    def forget(self) -> None:
        """Drops what the last replay needed and made, apart from the inputs."""
        if not self.is_spent:
            for tape in self.tapes:
                tape.clear()
            for cell in self.products:
                cell.forget()

    @private.never_compiled
    def on_backward(self, gradients: Any) -> None:
        if not self.is_spent:
            with Pass.current() as current:
                current.replay(self, fill=True)

    def replay(self, current: Pass, fill: bool) -> None:
        compiler = private.set_compiler(None)
        try:
            inputs = self._rebuild(current, fill) if self.claims else {}
            if fill and any(map(Tape.has_gaps, self.tapes)):
                self._rerun(current, inputs)
            for tape in self.tapes:
                if tape.samples and fill and self.observer is None:
                    self._check_samples(current, tape)
        finally:
            private.set_compiler(compiler)
            for call in self.calls:
                call.result = call.versions = None
        if fill and current.is_last:
            self._spend()

    def _spend(self) -> None:
        """No backward can come this way again, so the inputs stay and the outputs go."""
        for cell in self._claimed().values():
            cell.frame = None
        vars(self).clear()
        self.is_spent = True

    def _claimed(self) -> dict[int, Cell]:
        return {index: cell for index, claim in self.claims.items() if (cell := claim.cell()) and cell.frame is self}

    def _run(self, call: Callable[[], Any], reuse: Callable[..., Any], fill: bool) -> Any:
        def replay() -> Any:
            if self.options.stateless:
                return self.snapshot.ambient.replay(lambda: self.tape.replay(call, fill))
            return self.snapshot.replay(self.label, lambda: self.tape.replay(call, fill))

        return inside_frame(replay if fill or not self.options.stateless else call, reuse, self.compiler)

    # The inverse

    def invert(self, fill: bool, pairs: list[tuple[Fingerprint, Fingerprint]] | None) -> tuple[Any, ...]:
        """The inverse's results. `pairs` collects the fingerprints of its `reuse` calls' arguments."""
        given: list[Tensor] = []  # to be watched for changes

        def give(view: View) -> Tensor:
            output = view.read(self.label, "an output")
            if not self.options.stateless:
                given.append(output := output.detach())
            return output

        outputs = private.map_leaves(give, self.outputs, View)
        outputs = outputs if isinstance(outputs, (tuple, list)) else (outputs,)
        versions = given and private.versions(given)
        context = resolve(self.context, self.label, "a context tensor")
        unmatched = list(self.calls)

        def reuse(request: Request) -> Any:
            call = take_match(unmatched, request)
            if call is None:
                return request.make()
            if pairs is not None and call.arguments:
                pairs.extend(call.compare(request))
            return call.remember(call.replay(request, fill))

        def inverse() -> Any:
            if not torch.is_grad_enabled():
                return self.inverse(*outputs, **context)
            with torch.no_grad():
                return self.inverse(*outputs, **context)

        results = self._run(inverse, reuse, fill=False)
        if given and versions != private.versions(given):
            raise InversionError(
                f"{self.label}: the inverse changed its argument in place, and that is the layer's output. "
                "Use out-of-place operations in the inverse."
            )
        results = tuple(results) if isinstance(results, (tuple, list)) else (results,)
        if len(results) != len(self.args):
            raise InversionError(
                f"{self.label}: the inverse returned {len(results)} values for {len(self.args)} positional "
                "arguments. Return one for each, and pass what is not to be rebuilt by keyword."
            )
        for call in self.calls:
            call.forget_if_changed()
        return results

    def _rebuild(self, current: Pass, fill: bool) -> dict[int, Tensor]:
        pairs: list[tuple[Fingerprint, Fingerprint]] = []
        results = self.invert(fill, pairs if self.check else None)
        inputs = {}
        for index, (_, layout, expected) in self.claims.items():
            rebuilt = verify.conform(self.label, index, results[index], layout, bool(self.snapshot.ambient.autocast))
            rebuilt = layout.arrange(rebuilt.detach())
            inputs[index] = rebuilt = rebuilt if fills_storage(rebuilt) else rebuilt.clone()
            if expected is not None:
                actual = Fingerprint(rebuilt, expected.exact)
                self._check(current, f"input {index}, rebuilt by the inverse,", verify.INVERSE, expected, actual)
        for expected, actual in pairs:
            self._check(current, "what the inverse passed to `reuse`", verify.REUSE, expected, actual)
        cells = self._claimed()
        # The caller's own tensor is refilled only with values that have passed.
        if current.checks:
            current.verify(now=any(cell.vacancy and cell.vacancy() for cell in cells.values()))
        for index, cell in cells.items():
            inputs[index] = cell.put(inputs[index], not current.overflowed)
        return inputs

    def _check(self, current: Pass, what: str, remedies: str, expected: Fingerprint, actual: Fingerprint) -> None:
        if actual.is_ready and self.observer is None and verify.is_close(expected, actual, verify.STRICT):
            return
        snapshots = [self.snapshot, *(call.snapshot for call in self.calls)]
        suspects = sorted({each for snapshot in snapshots for each in snapshot.bindings.switches})
        if self.snapshot.ambient.random and not any(snapshot.ambient.random for snapshot in snapshots[1:]):
            suspects.append("The layer drew random numbers outside `reuse`.")
        hints = suspects + sorted({each for snapshot in snapshots for each in snapshot.bindings.counters})
        is_precise = not self.snapshot.ambient.autocast and expected.is_precise
        check = verify.Check(
            self.label,
            what,
            expected,
            actual,
            sources=[each for each in self.fingerprints if each is not None] if self.claims else [],
            advice=" ".join([*hints, verify.EXACT if expected.exact else remedies]),
            warn_above=verify.STRICT if hints and is_precise else verify.WARN_ABOVE,
            raise_above=verify.WARN_ABOVE if suspects else verify.RAISE_ABOVE,
            observer=self.observer,
        )
        current.checks.append(check)

    def _check_samples(self, current: Pass, tape: Tape) -> None:
        for expected, actual in tape.compare():
            if not expected.is_plainly(actual):
                is_precise = actual.is_precise and not self.snapshot.ambient.autocast
                current.checks.append(verify.sample_check(self.label, expected, actual, is_precise))
                current.verify(now=False)

    # The rerun

    def _rerun(self, current: Pass, inputs: dict[int, Tensor]) -> None:
        args = [
            like_forward(inputs[index], arg.layout) if index in inputs else resolve(arg, self.label, "an input")
            for index, arg in enumerate(self.args)
        ]
        context = resolve(self.context, self.label, "a context tensor")
        calls = iter(self.calls)

        def reuse(request: Request) -> Any:
            call = next(calls, None)
            if call is None:
                raise self.tape.diverged("the tensors of one more `reuse` call", "none")
            result = call.replay(request, fill=True) if call.versions is None else call.result
            call.snapshot.skip()
            return result

        result = self._run(lambda: self.function(*args, **context), reuse, fill=True)
        if any(map(Tape.has_gaps, self.tapes)):
            raise self.tape.diverged("nothing", "the tensors of one more `reuse` call")
        if not self.claims:  # or else the inputs have vouched for the replay
            outputs = private.tensors_in(result[0] if self.options.extra else result)
            for output, expected in zip(outputs, self.fingerprints, strict=False):
                if expected is not None:
                    actual = Fingerprint(output.detach(), expected.exact)
                    self._check(current, "the recomputed output", verify.RERUN, expected, actual)
            current.verify(now=False)
