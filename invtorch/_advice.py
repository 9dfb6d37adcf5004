"""Puts what `diagnose` has measured into words."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ._engine.reasons import FIXES

_ACCURATE = 1e-3  # a gradient error that needs no remedy
_ABOUT_EQUAL = 1.15  # for peaks


class Trial(NamedTuple):
    """A training step with one remedy applied."""

    remedy: str
    peak: int
    error: float
    drifts: bool  # whether backward would report that

    def is_sound(self) -> bool:
        return self.error <= _ACCURATE and not self.drifts


def size(number: float) -> str:
    return f"{number / 2**20:.3g} MiB" if number >= 2**20 / 10 else f"{number / 2**10:.3g} KiB"


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def about_the_peak(peak: int, outside: Counter[str], kept: int, recomputed: Counter[str]) -> str:
    """`outside` is what ordinary modules and the loss save, and `recomputed` what one step of each layer does."""
    parts = [(kept, "in inputs that layers kept", "See below.")]
    if outside := +outside:
        names = _some([f"{name} ({size(number)})" for name, number in outside.most_common()])
        fix = "Make that invertible or checkpoint it. A head and its loss can run in chunks."
        parts.append((outside.total(), f"that plain autograd saves outside the invertible layers, in {names}", fix))
    for name, number in recomputed.most_common(1):
        fix = "That does not grow with depth, and only a smaller batch or smaller steps would lower it."
        parts.append((number, f"for one step of {name}, while it is recomputed", fix))
    parts = sorted((part for part in parts if part[0]), reverse=True)
    sentences = [f"The peak is {size(peak)}."]
    sentences += [f"Backward needs above all {size(number)} {what}. {fix}" for number, what, fix in parts[:1]]
    sentences += [f"It also needs {size(number)} {what}." for number, what, _ in parts[1:]]
    if peak > sum(number for number, _, _ in parts):
        sentences.append("The rest is outputs, gradients and temporary results.")
    return " ".join(sentences)


def about_kept_inputs(reasons: Mapping[str, str], sizes: Counter[str]) -> list[str]:
    """A sentence or two for each reason, the most costly first."""
    layers: dict[tuple[str, bool], list[str]] = {}
    for name in sorted(reasons, key=lambda name: -sizes[name]):
        layers.setdefault((reasons[name], bool(sizes[name])), []).append(name)
    return [
        f"{_some(names)} kept {size(sum(sizes[name] for name in names))}: {reason}. {FIXES[reason]}"
        if is_costly
        else f"{_some(names)} kept only tensors that are held anyway: {reason}."
        for (reason, is_costly), names in layers.items()
    ]


def about_the_method(peaks: Mapping[str, int], as_it_is: Trial, trials: Sequence[Trial]) -> str:
    plain, checkpoint, ours = peaks["plain"], peaks["checkpoint"], peaks["invertible"]
    if plain <= _ABOUT_EQUAL * min(ours, checkpoint):
        return "Plain autograd serves this model better: it takes about as little memory, and recomputes nothing."
    use_checkpointing = (
        f"Ordinary checkpointing (`invertible=False`, or `inverse=None` for `scan`) takes {size(checkpoint)}, and "
        "rebuilds no input."
    )
    if checkpoint <= _ABOUT_EQUAL * ours:
        return f"Checkpointing serves this model better, until it is deeper. {use_checkpointing}"
    if as_it_is.is_sound():
        return (
            f"The model is well served as it is: checkpointing takes {checkpoint / max(ours, 1):.1f} times the memory, "
            "and the gradients need neither `exact=True` nor a `tolerance`."
        )
    cures = sorted((each for each in trials if each.is_sound() and each.peak < checkpoint), key=lambda t: t.peak)
    found = [f"{each.remedy} gives an error of {each.error:.0e} in {size(each.peak)}." for each in cures]
    best = f"{cures[0].remedy} serves" if cures else "Checkpointing serves"
    fault = f"The gradients are off by {as_it_is.error:.0e}" + ", and backward would report drift" * as_it_is.drifts
    return " ".join([f"{fault}. {best} this model better.", *found, use_checkpointing])
