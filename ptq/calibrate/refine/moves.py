"""Ranking the moves of layers to finer schemes or float, and finding how many a budget needs."""

import glob
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, cast, get_args

from ptq.layers import QuantLayer
from ptq.layers.experts import ExpertPlace
from ptq.layers.records import LayerRecord
from ptq.models.provenance import size_in_bytes
from ptq.recipe import Recipe
from ptq.targets import target_of
from ptq.targets.repairs import Repair, repairs

_MOST_TRIALS = 6  # applies only once a trial has met the budget
_CLOSE_ENOUGH = 0.005  # stop when the undecided moves cost less than this share of the weights

Place = Literal["dynamic", "eight_bit", "float"]


class Move(NamedTuple):
    """A change of some layers to dynamic input scales, to 8 bits, or to float."""

    layers: tuple[str, ...]
    to: Place
    kl_removed: float
    """The KL that the move is expected to remove."""
    cost: float
    """The share of the weights that it moves, times how far towards float they go.

    Dynamic scales count as half way. 8 bits count by the bytes that they add.
    """
    size: int = 0
    """The bytes that it adds."""


def halfway(record: LayerRecord, recipe: Recipe) -> Repair | None:
    """The repair that takes a layer part of the way to float, if its target allows one.

    Of all the repairs, these are the ones that cost time or bytes, which a budget weighs.
    """
    allowed = repairs(record.weights, record.inputs, target_of(recipe))
    return next((repair for repair in allowed if repair.name in get_args(Place)), None)


def halfway_places(records: Mapping[str, LayerRecord], recipe: Recipe) -> dict[str, Place]:
    """Where `halfway` takes each of the layers that it can move."""
    found = {name: halfway(record, recipe) for name, record in records.items()}
    return {name: cast(Place, repair.name) for name, repair in found.items() if repair}


def units(
    layers: Mapping[str, QuantLayer], recipe: Recipe, experts: Mapping[str, ExpertPlace]
) -> list[tuple[str, ...]]:
    """Group the layers that must move together, since a runtime has one kernel for them.

    Those are the layers of one module of experts, the siblings that the target fuses and, with
    `smoothing.fold: only`, the layers of one module that share an input. Others move alone.
    """
    fused = target.fused_groups(layers) if (target := target_of(recipe)) else []
    first_of = {name: group[0] for group in fused for name in group}

    def key(name: str) -> Any:
        if name in experts:
            return experts[name].stack
        seen = layers[name].record.statistics
        if seen and recipe.settings_for([name]).smoothing.fold == "only":
            return name.rpartition(".")[0], seen.first_sibling
        return name

    groups: dict[Any, list[str]] = defaultdict(list)
    for name in layers:
        groups[key(first_of.get(name, name))].append(name)
    return [tuple(names) for names in groups.values()]


def pattern_for(layer: str, experts: Mapping[str, ExpertPlace]) -> str:
    """The pattern that moves a layer. A module's experts share one, even those without a token."""
    return f"{glob.escape(experts[layer].stack)}.*" if layer in experts else glob.escape(layer)


def ordered_moves(
    movers: Sequence[tuple[str, ...]],
    kls: Mapping[str, Sequence[float]],
    variants: Mapping[str, Sequence[QuantLayer]],
    recipe: Recipe,
) -> list[Move]:
    """List the possible moves, first those that remove the most KL for their cost.

    `variants` and `kls` have two entries for each layer: as the recipe quantizes it, and `halfway`.
    The move halfway is offered only if it removes more for its cost than going on to float does.
    """
    records = {name: both[0].record for name, both in variants.items()}
    weights = {name: math.prod(record.geometry.shape) for name, record in records.items()}
    moves, between = [], halfway_places(records, recipe)
    for names in movers:
        first, second = (sum(kls[name][i] for name in names) for i in range(2))
        small, middle = (sum(size_in_bytes(variants[name][i]) for name in names) for i in range(2))
        large = sum(_float_bytes(variants[name][0]) for name in names)
        share = sum(weights[name] for name in names) / sum(weights.values())
        place = next(filter(None, map(between.get, names)), None)
        way = 0.5 if place == "dynamic" else max(1, middle - small) / max(1, large - small)
        if place and way < 1 and (first - second) / way > second / (1 - way):
            moves.append(Move(names, place, first - second, share * way, middle - small))
            moves.append(Move(names, "float", second, share * (1 - way), large - middle))
        else:
            moves.append(Move(names, "float", first, share, large - small))
    return sorted(moves, key=lambda move: -move.kl_removed / move.cost)


def _float_bytes(layer: QuantLayer) -> int:
    biases = 0 if layer.bias is None else len(layer.bias)
    return (math.prod(layer.geometry.shape) + biases) * layer.float_dtype.itemsize


def affordable(moves: Sequence[Move], room: float) -> list[Move]:
    """The best of `moves` that together add at most `room` bytes, and leave something quantized."""
    made, passed_over = [], set[tuple[str, ...]]()
    for move in moves[:-1]:
        if move.size > room or move.layers in passed_over:
            passed_over.add(move.layers)  # its move to float would start from this one
        else:
            made.append(move)
            room -= move.size
    return made


def places(moves: Sequence[Move]) -> dict[str, Place]:
    """Where each moved layer ends up. A later move overrides an earlier one."""
    return {name: move.to for move in moves for name in move.layers}


def moved(
    recipe: Recipe,
    where: Mapping[str, Place],
    records: Mapping[str, LayerRecord],
    experts: Mapping[str, ExpertPlace],
) -> Recipe:
    """The recipe with these layers in these places, through exclusions and overrides."""
    keys = recipe.model_dump(mode="json")
    for pattern, name in {pattern_for(name, experts): name for name in where}.items():
        if where[name] == "float":
            keys["exclude"].append(pattern)
        elif repair := halfway(records[name], recipe):
            keys["overrides"].append({"match": pattern} | repair.override)
    return Recipe(**keys)


def fewest(
    moves: Sequence[Move],
    measure: Callable[[int], float],
    budget: float,
    start: int = 0,
    near: float = math.inf,
) -> int:
    """Search for how many of `moves`, in order, are needed to meet the budget.

    `measure(count)` is the loss after the first `count` moves. If no count meets the budget, this
    returns the closest that it tried. The last move is never made, since it would leave nothing
    quantized. A loss of at least `near` times the budget, and within it, ends the search early.
    """
    left = [sum(move.kl_removed for move in moves[count:]) for count in range(len(moves) + 1)]
    found = {len(moves): 0.0, start: measure(start)}
    low, high = start, start if found[start] <= budget else len(moves)
    while high - low > 1:
        close = sum(move.cost for move in moves[low + 1 : high]) < _CLOSE_ENOUGH
        close = close or found[high] >= near * budget
        if high < len(moves) and (close or len(found) > _MOST_TRIALS):
            break
        # Interpolate: the measured loss is nearly linear in the expected KL that is left.
        share = (budget - found[high]) / (found[low] - found[high])
        target = left[high] + share * (left[low] - left[high])
        count = next((c for c in range(low + 1, high) if left[c] <= target), high - 1)
        # If several trials have all missed the budget, interpolation is too timid: take larger
        # steps.
        if len(found) > _MOST_TRIALS - 2 and high == len(moves):
            count = max(count, min(high - 1, low + 2 * (low - start)))
        found[count] = measure(count)
        low, high = (low, count) if found[count] <= budget else (count, high)
    if high < len(moves):
        return high
    return min((count for count in found if count < high), key=lambda count: found[count])
