"""Where a measured distance from float stands against a recipe's `quality`."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ptq.measure.estimates import Evaluation
from ptq.measure.terms import LEAST_SQNR, SINGLE_SCORE
from ptq.recipe.settings import Quality

WORST_SAMPLE = 5
"""The worst sample's cosine may be this many times as far from 1 as the mean may."""
_UNSEEN = 2  # a sample this many times as far off as the worst so far may still come
# A cosine is blind to an output's size, so its error's energy is bounded too. At the least cosine
# that energy is 2 (1 - cosine), and it may be this many times that.
_ENERGY = 2
# With fewer values, a good sample may lie near zero, where a cosine is noise. SQNR replaces it.
_FEWEST_VALUES = 8
_NOT_FINITE = "outputs that are not finite"


class Standing(NamedTuple):
    """A distance as a multiple of its limit, so that 1 is the limit, with its 95% interval.

    Each distance is one that grows in proportion to the energy of the rounding errors.
    """

    value: float
    low: float
    high: float
    words: str
    """The distance and its limit, for a message."""
    metric: str
    """The name of the terms that the distance comes from."""
    setting: str = ""
    """The change of the recipe that would accept this distance."""


def main_metric(found: Evaluation) -> str:
    names = {"kl": "kl", "embedding_cosine": "embedding_cosine", "score_error": SINGLE_SCORE}
    return next(
        (terms for key, terms in names.items() if getattr(found, key) is not None), "cosine"
    )


def standing(found: Evaluation, quality: Quality | None) -> Standing:
    """That of the limit which is passed by most, with an interval that covers every limit."""
    if not found.is_finite():
        return Standing(math.inf, math.inf, math.inf, _NOT_FINITE, main_metric(found))
    if not (each := list(_standings(found.figures(), found.intervals, quality or Quality()))):
        return Standing(0, 0, 0, "no ceiling applies", main_metric(found))
    return max(each)._replace(low=max(s.low for s in each), high=max(s.high for s in each))


def far_from_float(figures: Mapping[str, float], quality: Quality) -> str | None:
    """Say in words which limit these `Evaluation.figures` pass. None if they pass none."""
    if not (each := list(_standings(figures, {}, quality))):
        return _NOT_FINITE
    return max(each).words if max(each).value > 1 else None


def share_of_ceiling(figures: Mapping[str, float], quality: Quality | None) -> float:
    """How much of the nearest limit these `Evaluation.figures` take. Infinite if they have none."""
    return max((s.value for s in _standings(figures, {}, quality or Quality())), default=math.inf)


def in_limits(distance: float, limit: float) -> float:
    return math.inf if math.isnan(distance) else max(0, distance) / max(limit, 1e-30)


def _standings(
    figures: Mapping[str, float], intervals: Mapping[str, tuple[float, float]], quality: Quality
) -> Iterator[Standing]:
    def with_ends(name: str) -> tuple[float, ...]:
        return figures[name], *intervals.get(name, (figures[name],) * 2)

    if (most := quality.max_kl) is not None and "kl" in figures:
        kl, low, high = (in_limits(each, most) for each in with_ends("kl"))
        words = f"KL {figures['kl']:.3g}, against at most {most:g}"
        yield Standing(kl, low, high, words, "kl", f"quality.max_kl={1.2 * figures['kl']:.2g}")
    if (most := quality.max_score_error) is not None and "relative_score_error" in figures:
        error, low, high = (in_limits(e**2, most**2) for e in with_ends("relative_score_error"))
        found = figures["relative_score_error"]
        words = f"a score error of {found:.3g} standard deviations, against at most {most:g}"
        setting = f"quality.max_score_error={1.2 * found:.2g}"
        yield Standing(error, low, high, words, SINGLE_SCORE, setting)
    name = "embedding_cosine" if "embedding_cosine" in figures else "cosine"
    if (least := quality.min_cosine) is None or name not in figures:
        return

    def of_cosine(value: float, low: float, high: float, words: str, terms: str = name) -> Standing:
        accepted = max(0, math.floor(1e4 * (1 - 1.2 * value * (1 - least))) / 1e4)
        return Standing(value, low, high, words, terms, f"quality.min_cosine={accepted:g}")

    def of_sqnr(key: str, slack: float, terms: str) -> Standing:
        room = slack * 2 * max(1 - least, 1e-30)
        noise, high, low = (in_limits(10 ** (-each / 10), room) for each in with_ends(key))
        words = f"SQNR {figures[key]:.1f} dB{' in one output' * (key == LEAST_SQNR)}"
        words += f", against at least {-10 * math.log10(room):.1f}"
        return of_cosine(noise, low, high, words, terms)

    is_narrow = name == "cosine" and figures.get("output_width", math.inf) < _FEWEST_VALUES
    if name == "cosine" and "sqnr_db" in figures:
        yield of_sqnr("sqnr_db", 1 if is_narrow else _ENERGY, LEAST_SQNR if is_narrow else name)
    if name == "cosine" and LEAST_SQNR in figures:
        yield of_sqnr(LEAST_SQNR, _ENERGY, LEAST_SQNR)
    if is_narrow and "sqnr_db" in figures:
        return
    mean, high, low = (in_limits(1 - each, 1 - least) for each in with_ends(name))
    yield of_cosine(mean, low, high, f"cosine {figures[name]:.4f}, against at least {least:g}")
    if (cosine := figures.get(f"worst_{name}")) is not None:
        room = WORST_SAMPLE * (1 - least)
        worst = in_limits(1 - cosine, room)
        words = f"cosine {cosine:.4f} on the worst sample, against at least {1 - room:.4g}"
        yield of_cosine(worst, worst, _UNSEEN * worst, words)
