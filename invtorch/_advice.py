"""Puts what `diagnose` has measured into words."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ._engine.basics.reasons import FIXES, NESTED
from ._observer import Observer

_ACCURATE = 1e-3  # a gradient error that needs no remedy
_ABOUT_EQUAL = 1.15  # for peaks
_LARGE_SHARE = 0.2  # of a peak

NOT_FINITE = "The gradients are not finite under plain autograd either. Fix that first, and diagnose the model again."
NO_LAYER = (
    "No layer was checkpointed, so all three modes are the same step. If the model has invertible layers, they ran as "
    "plain autograd, as they do under `disabled()` or `torch.func`, or in a flow that is too shallow to gain. If it "
    "has none, call `convert.flow` on a normalizing flow or `convert.residual` on a stack of residual blocks, or build "
    "it from `invtorch.nn`, and diagnose it again."
)
_TEST_THE_INVERSE = (
    "With `tolerance=1e-5`, the inverse of {} is of no use even on exact outputs. If you wrote it, test it with "
    "`testing.check_module` or `testing.check_function`. "
)
_LINK_UP = (
    "An output is freed only if the next invertible layer gets that very tensor. So move any operation or cast between "
    "two of them into a layer, or make it invertible."
)
_STAY_WIDE = " Each exact chain or `UNet` casts back to an input of 16 bits, so give the first of them `x.float()`."
_COARSE_GRID = "Exact couplings round the streams, which changes the model if those are far below 0.01."
_LOOK_FOR = (
    "Look for streams that a layer gets in a list or a dict, context or `xs` that forward computes, "
    "large results of `remember`, buffers that change, and tensors "
    "that a module, a hook or an `autograd.Function` stores."
)


class Trial(NamedTuple):
    """A training step with one remedy applied."""

    remedy: str
    peak: int
    error: float
    complaint: str  # what backward would report
    noise: float  # the error of one step of plain autograd against another
    useless_inverse: str = ""  # the layer whose inverse a `tolerance` could not use, in full precision

    def is_sound(self) -> bool:
        return self.error <= max(_ACCURATE, 3 * self.noise) and not self.complaint


def size(number: float) -> str:
    if number >= 999.5 * 2**20:  # Three digits of MiB end there.
        return f"{number / 2**30:.3g} GiB"
    return f"{number / 2**20:.3g} MiB" if number >= 2**20 / 10 else f"{number / 2**10:.3g} KiB"


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _about_a_step(name: str, counts: Observer) -> str:
    if inner := counts.nested.get(name):
        cause = f"It includes all that {_some([*inner])} saves, since {NESTED}."
        return f"That shrinks with the batch. {cause} {FIXES[NESTED]}"
    if counts.stretches.get(name):
        return "That does not grow with the length of the loop, which sizes its stretches to a fixed budget."
    if name in counts.stretches:
        return "Without an inverse, that grows with the square root of the length of the loop."
    return "That does not grow with depth. A smaller batch, or a subnetwork that saves less, would lower it."


def _parts_of(peak: int, counts: Observer) -> list[tuple[int, str, str]]:
    """The bytes, what they are for, and what would lower them. The largest comes first."""
    parts = [(counts.kept_bytes.total(), "in inputs that layers kept", "See below.")]
    if outside := +counts.outside:
        names = _some([f"{name} ({size(number)})" for name, number in outside.most_common()])
        fix = "Make that invertible or checkpoint it. A head and its loss can run in chunks."
        parts.append((outside.total(), f"that plain autograd saves outside the invertible layers, in {names}", fix))
    if direct := +counts.direct:
        fix = "Call `layer(x)` or `layer.reversed()(y)` instead, which take `logdet=True` too."
        parts.append((direct.total(), f"in direct calls of {_some([*direct])}, which are plain autograd", fix))
    if left_over := +counts.left_over:
        what = f"in outputs that no invertible layer takes, returned by {_some([*left_over])}"
        parts.append((left_over.total(), what, _LINK_UP + _STAY_WIDE * counts.has_exact_couplings))
    if counts.unexplained >= _LARGE_SHARE * peak:
        parts.append((counts.unexplained, "that forward leaves allocated in other ways", _LOOK_FOR))
    for reason, number in counts.stored.items():
        parts.append((number, f"for {reason}", f"That grows with depth. {FIXES[reason]}"))
    for name, number in counts.recomputed.most_common(1):
        what = "one stretch" if name in counts.stretches else "one step"
        parts.append((number, f"for {what} of {name}, while it is recomputed", _about_a_step(name, counts)))
    rest = peak - sum(number for number, _, _ in parts)
    parts.append((rest, "for outputs, gradients and temporary results", "Those shrink with the input and the widths."))
    return sorted((part for part in parts if part[0] > 0), reverse=True)


def about_the_peak(peak: int, counts: Observer) -> str:
    sentences = [f"The peak is {size(peak)}."]
    for index, (number, what, fix) in enumerate(_parts_of(peak, counts)):
        sentences.append(f"{'It also needs' if index else 'Backward needs above all'} {size(number)} {what}.")
        if index == 0 or number >= _LARGE_SHARE * peak:
            sentences.append(fix)
    return " ".join(sentences)


def about_kept_inputs(reasons: Mapping[str, str], sizes: Counter[str]) -> list[str]:
    """A sentence or two for each reason, the most costly first."""
    layers: dict[tuple[str, bool], list[str]] = {}
    for name in sorted(reasons, key=lambda name: -sizes[name]):
        layers.setdefault((reasons[name], bool(sizes[name])), []).append(name)
    paragraphs = []
    for (reason, is_costly), names in layers.items():
        what = size(sum(sizes[name] for name in names)) if is_costly else "only tensors that are held anyway"
        fix = FIXES[reason] if is_costly or len(names) > 1 else ""  # Some layer has to begin with the caller's input.
        paragraphs.append(f"{_some(names)} kept {what}: {reason}. {fix}".strip())
    return paragraphs


def about_noise(noise: float) -> list[str]:
    paragraph = (
        f"Two steps of plain autograd differ by {noise:.0e}, which hides any smaller error. "
        "Seed the model's own generators in each call, or try `torch.use_deterministic_algorithms(True)`."
    )
    return [paragraph] if noise > _ACCURATE else []


def about_a_flow_without_inverses(peaks: Mapping[str, int]) -> str:
    times = peaks["plain"] / max(peaks["invertible"], 1)
    return f"The conversion can only checkpoint this flow. Plain autograd takes {times:.1f} times the memory."


def about_refused_exactness(error: Exception) -> str:
    cause = str(error).partition("\n")[0].rstrip(".")
    return (
        f"`exact=True` may serve best of all, but the model raised with it: {cause}. If that is about a dtype: exact "
        "couplings return float32 unless an `InvertibleSequential` holds them, so put them in one. And a subnetwork "
        "gets the dtype of its first parameter, so cast inside one that needs another."
    )


def about_the_method(peaks: Mapping[str, int], avoidable: int, as_it_is: Trial, trials: Sequence[Trial]) -> str:
    """`avoidable` is the bytes that layers keep or store for a reason that the user can remove."""
    how_far, joint = (f"off by {as_it_is.error:.0e}", "and") if as_it_is.error else ("right", "but")
    complaint = as_it_is.complaint and f", {joint} backward would report {as_it_is.complaint}"
    fault = "" if as_it_is.is_sound() else f"The gradients are {how_far}{complaint}. "
    fault += "".join(_TEST_THE_INVERSE.format(each.useless_inverse) for each in trials if each.useless_inverse)
    return fault + _best_method(peaks, avoidable, as_it_is, trials)


def _best_method(peaks: Mapping[str, int], avoidable: int, as_it_is: Trial, trials: Sequence[Trial]) -> str:
    plain, checkpoint, ours = peaks["plain"], peaks["checkpoint"], peaks["invertible"]
    is_plain_as_small = plain <= _ABOUT_EQUAL * min(ours, checkpoint)
    if avoidable >= _LARGE_SHARE * ours and (is_plain_as_small or checkpoint <= _ABOUT_EQUAL * ours):
        rival = "plain autograd" if is_plain_as_small else "checkpointing"
        return (
            f"As it is set up, the model saves nothing over {rival}. The changes above bear on {size(avoidable)} of "
            "what it keeps. Make them, and diagnose it again."
        )
    if is_plain_as_small:
        return "Plain autograd serves this model better: it takes about as little memory, and recomputes nothing."
    use_checkpointing = (
        "Ordinary checkpointing (`invertible=False`, `inverse=None` for `scan`, or `torch.utils.checkpoint` in place "
        f"of a conversion or of MemCNN's wrapper) takes {size(checkpoint)}, and rebuilds no input."
    )
    if checkpoint <= _ABOUT_EQUAL * ours:
        return f"Checkpointing serves this model better at this depth. {use_checkpointing} Its peak grows with depth."
    saving = f"checkpointing takes {checkpoint / max(ours, 1):.1f} times the memory"
    if as_it_is.is_sound() and as_it_is.error > _ACCURATE:
        return f"The gradients cannot be judged until the step repeats. As to memory, {saving}."
    if as_it_is.is_sound() and avoidable >= _LARGE_SHARE * ours:
        return f"The gradients are accurate, and {saving}. The fixes above could free up to {size(avoidable)}."
    if as_it_is.is_sound():
        return (
            f"The model is well served as it is: {saving}, "
            "and the gradients are accurate, so no `exact=True` or `tolerance` has to be added."
        )
    cures = sorted((each for each in trials if each.is_sound() and each.peak < checkpoint), key=lambda t: t.peak)
    found = [f"{each.remedy} gives an error of {each.error:.0e} in {size(each.peak)}." for each in cures]
    found += [_COARSE_GRID] * any(each.remedy.startswith("`exact") for each in cures)
    best = f"{cures[0].remedy} serves" if cures else "Checkpointing serves"
    return " ".join([f"{best} this model better.", *found, use_checkpointing])
