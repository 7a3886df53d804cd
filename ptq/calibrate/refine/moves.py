"""Ranking the moves of layers to finer schemes or float, and finding how many a budget needs."""

import glob
import math
from collections import defaultdict
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from ptq.layers import QuantLayer
from ptq.layers.records import LayerRecord
from ptq.models.provenance import size_in_bytes
from ptq.recipe import Recipe
from ptq.recipe.widening import in_eight_bits

DYNAMIC = {"granularity": "token", "scaling": "dynamic", "range": "max"}
_MOST_TRIALS = 6  # applies only once a trial has met the budget
_CLOSE_ENOUGH = 0.005  # stop when the undecided moves cost less than this share of the weights

Place = Literal["dynamic", "eight_bit", "float"]


class Move(NamedTuple):
    """A change of some layers to dynamic input scales, to 8 bits, or to float."""

    layers: tuple[str, ...]
    to: Place
    gain: float
    """The KL that the move is expected to remove."""
    cost: float
    """The share of the weights that it moves, times how far towards float they go.

    Dynamic scales count as half way. 8 bits count by the bytes that they add.
    """
    size: int = 0
    """The bytes that it adds."""


def halfway(record: LayerRecord) -> tuple[Place, dict[str, Any]]:
    """Where a layer can go short of float, and the override that takes it there."""
    change = in_eight_bits(record.weights, record.inputs)
    return ("eight_bit", change) if change else ("dynamic", {"inputs": DYNAMIC})


def units(
    layers: Mapping[str, QuantLayer], recipe: Recipe, experts: Container[str]
) -> list[tuple[str, ...]]:
    """Group the layers that must move together. Most layers move alone.

    With `smoothing.fold: only`, the layers of one module that share an input form a group, because
    a runtime fuses them. So do all the layers of each module named in `experts`: a server has one
    kernel for them.
    """
    groups: dict[Any, list[str]] = defaultdict(list)
    for name, layer in layers.items():
        seen = layer.record.statistics
        fused = recipe.settings_for([name]).smoothing.fold == "only"
        shared = (name.rpartition(".")[0], seen.first_sibling) if fused and seen else None
        groups[_experts_of(name, experts) or shared or name].append(name)
    return [tuple(names) for names in groups.values()]


def _experts_of(layer: str, experts: Container[str]) -> str | None:
    """The module of experts that holds a layer, which is named like `module.3.down_proj`."""
    module = layer.rsplit(".", 2)[0]
    return module if module in experts else None


def ordered_moves(
    movers: Sequence[tuple[str, ...]],
    kls: Mapping[str, Sequence[float]],
    variants: Mapping[str, Sequence[QuantLayer]],
) -> list[Move]:
    """List the possible moves, with the most gain for their cost first.

    `variants` and `kls` have two entries for each layer: as the recipe quantizes it, and `halfway`.
    The move halfway is offered only if it gains more for its cost than going on to float does.
    """
    moves, weights = (
        [],
        {name: math.prod(both[0].geometry.shape) for name, both in variants.items()},
    )
    for names in movers:
        first, second = (sum(kls[name][i] for name in names) for i in range(2))
        small, middle = (sum(size_in_bytes(variants[name][i]) for name in names) for i in range(2))
        large = sum(_float_bytes(variants[name][0]) for name in names)
        share = sum(weights[name] for name in names) / sum(weights.values())
        place, _ = halfway(variants[names[0]][0].record)
        way = 0.5 if place == "dynamic" else max(1, middle - small) / max(1, large - small)
        if way < 1 and (first - second) / way > second / (1 - way):
            moves.append(Move(names, place, first - second, share * way, middle - small))
            moves.append(Move(names, "float", second, share * (1 - way), large - middle))
        else:
            moves.append(Move(names, "float", first, share, large - small))
    return sorted(moves, key=lambda move: -move.gain / move.cost)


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
    experts: Container[str],
) -> Recipe:
    """The recipe with these layers in these places, through exclusions and overrides.

    Each module in `experts` gets one pattern, which also covers the experts that no token reached.
    """
    keys, patterns = recipe.model_dump(mode="json"), dict[str, str]()
    for name in where:
        module = _experts_of(name, experts)
        patterns[f"{glob.escape(module)}.*" if module else glob.escape(name)] = name
    for pattern, name in patterns.items():
        if where[name] == "float":
            keys["exclude"].append(pattern)
        else:
            keys["overrides"].append({"match": pattern} | halfway(records[name])[1])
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
    left = [sum(move.gain for move in moves[count:]) for count in range(len(moves) + 1)]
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
