"""Telling the user what repairs changed and cost, or why none was enough."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ptq.calibrate.refine.judge import Trial
from ptq.calibrate.refine.moves import Move
from ptq.calibrate.refine.repairing import Repairer, tally, work_share
from ptq.errors import QualityError, listing
from ptq.measure.estimates import Evaluation
from ptq.measure.evaluation import not_finite
from ptq.targets import TARGETS, Feature, Target
from ptq.targets.choosing import bits_of

_PLACES = {
    "adjusted": "got other settings",
    "dynamic": "got dynamic input scales",
    "eight_bit": "went to 8 bits",
    "float": "went to float",
}


@dataclass(frozen=True)
class Repairs:
    before: str = ""
    """The distance of the recipe as it was written, with its limit."""
    changes: tuple[str, ...] = ()
    """A line for each place that layers went to."""
    added_bytes: int = 0
    moves: dict[str, Any] = field(default_factory=lambda: tally({}, []))
    """The fields of `Tuning` that list the layers."""


def repairs_made(repairer: Repairer, best: Trial, moves: Sequence[Move]) -> Repairs:
    fields, changes = tally(repairer.records, moves), []
    for place, verb in _PLACES.items():
        if names := fields[f"{place}_layers"]:
            weights, work = fields[f"{place}_share"], work_share(repairer.records, names)
            shares = f"{weights:.1%} of the weights and {work:.1%} of their work"
            layers = f"{len(names)} layer{'s' * (len(names) > 1)}"
            changes.append(f"{layers}, with {shares}, {verb}: {listing(names, 3)}")
    if names := [move.attention for move in moves if move.attention is not None]:
        changes.append(f"The attention of {listing(names, 3)} went to float")
    added = repairer.size_of(best.solution) - repairer.size_of(repairer.first.solution)
    return Repairs(repairer.first.standing.words, tuple(changes), added, fields)


def described(repairs: Repairs, after: Evaluation | None) -> str:
    return (
        f"as written, the recipe gave {repairs.before}, so it was repaired. "
        f"{'. '.join(repairs.changes)}. That adds {max(0, repairs.added_bytes):,} bytes"
        + (f", and meets the ceiling on {after.counted()}." if after else ".")
    )


def past_the_ceiling(
    first: Trial, best: Trial, target: Target | None, kept: Sequence[Target]
) -> Exception:
    """The error for a model that no repair brings within its ceiling, with what would work."""
    if not best.distance.is_finite():
        return not_finite()
    recipe, ways = first.solution.recipe, []
    if bits_of(recipe) < 8:
        ways.append("8 bits (--bits 8)")
    if recipe.kv_cache:
        ways.append("a cache in float or in a finer format, since no repair changes the cache")
    if (
        not target
        and first.solution.replacements
        and any(Feature.DYNAMIC not in each.accepts for each in kept)
    ):
        freer = [t.name for t in kept if Feature.DYNAMIC in t.accepts and t.name in TARGETS]
        ways += [f"more kinds of repair, for one --target ({listing(freer)})"] * bool(freer)
    ways.append("more samples like production's")
    ways.append("`ptq tune`, which may leave more of the layers in float")
    closest = "" if best is first else f" The best repair gives {best.standing.words}."
    return QualityError(
        f"the quantized model is too far from float: {first.standing.words}, on "
        f"{first.distance.counted()}. It cannot be repaired with half of the weights still in "
        f"{bits_of(recipe)} bits.{closest} Nothing was changed or written. Try "
        f"{'; or '.join(ways)}. To accept the distance, --set {best.standing.setting}, or "
        "quality=none for the recipe as written."
    )
