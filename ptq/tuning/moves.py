"""Ranking the moves of layers to dynamic scales or float, and finding how many a budget needs."""

import glob
from collections import defaultdict
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from ptq.layers import QuantLayer
from ptq.recipe import Recipe

DYNAMIC = {"granularity": "token", "scaling": "dynamic", "range": "max"}
_MOST_TRIALS = 6  # applies only once a trial has met the budget
_CLOSE_ENOUGH = 0.005  # stop when the undecided moves cost less than this share of the weights

Place = Literal["dynamic", "float"]


class Move(NamedTuple):
    """A change of some layers to dynamic input scales, or to float."""

    layers: tuple[str, ...]
    to: Place
    gain: float
    """The KL that the move is expected to remove."""
    cost: float
    """The share of the weights that it moves. Dynamic scales count as half way to float."""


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
    weights: Mapping[str, int],
) -> list[Move]:
    """List the possible moves, with the most gain for their cost first.

    `kls` has two KLs for each layer: as the recipe quantizes it, and with dynamic scales. A move to
    dynamic scales is offered only if it removes more than half of the KL.
    """
    moves, total = [], sum(weights.values())
    for names in movers:
        static, dynamic = (sum(kls[name][variant] for name in names) for variant in range(2))
        share = sum(weights[name] for name in names) / total
        if static - dynamic > dynamic:
            moves.append(Move(names, "dynamic", static - dynamic, share / 2))
            moves.append(Move(names, "float", dynamic, share / 2))
        else:
            moves.append(Move(names, "float", static, share))
    return sorted(moves, key=lambda move: -move.gain / move.cost)


def places(moves: Sequence[Move]) -> dict[str, Place]:
    """Where each moved layer ends up. A later move overrides an earlier one."""
    return {name: move.to for move in moves for name in move.layers}


def moved(recipe: Recipe, moves: Sequence[Move], experts: Container[str]) -> Recipe:
    """The recipe with the moves added, as exclusions and overrides.

    Each module in `experts` gets one pattern, which also covers the experts that no token reached.
    """
    keys, patterns = recipe.model_dump(mode="json"), dict[str, Place]()
    for name, place in places(moves).items():
        module = _experts_of(name, experts)
        patterns[f"{glob.escape(module)}.*" if module else glob.escape(name)] = place
    for pattern, place in patterns.items():
        if place == "float":
            keys["exclude"].append(pattern)
        else:
            keys["overrides"].append({"match": pattern, "inputs": DYNAMIC})
    return Recipe(**keys)


def fewest(
    moves: Sequence[Move], measure: Callable[[int], float], budget: float, start: int = 0
) -> int:
    """Search for how many of `moves`, in order, are needed to meet the budget.

    `measure(count)` is the loss after the first `count` moves. If no count meets the budget, this
    returns the closest that it tried. The last move is never made, since it would leave nothing
    quantized.
    """
    left = [sum(move.gain for move in moves[count:]) for count in range(len(moves) + 1)]
    found = {len(moves): 0.0, start: measure(start)}
    low, high = start, start if found[start] <= budget else len(moves)
    while high - low > 1:
        close = sum(move.cost for move in moves[low + 1 : high]) < _CLOSE_ENOUGH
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
