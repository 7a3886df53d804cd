"""The moves that bring layers closer to float, in the order of their gain for their cost."""

import glob
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from ptq.calibrate.refine.sensitivity import Effect
from ptq.layers.experts import ExpertPlace
from ptq.layers.records import LayerRecord
from ptq.recipe import Recipe
from ptq.recipe.settings import LayerSettings, merge
from ptq.targets import Target
from ptq.targets.repairs import Repair, repairs

Place = Literal["adjusted", "dynamic", "eight_bit", "float"]
"""Where a layer can go. An adjusted one has other settings, in the same formats and scaling."""

# What a move costs, as a share of going to float. 8 bits cost by the bytes that they add.
_COSTS = {"gptq": 0.1, "channel_scales": 0.1, "shift": 0.03, "align": 0.02, "dynamic": 0.3}
# The shares of an operand's error that are expected to be left. Each trial measures what really is.
_LEFT = {"gptq": 0.6, "channel_scales": 0.6, "shift": 0.8, "align": 0.88, "eight_bit": 0.03}
_ATTENTION_COST = 0.2  # of all of a model's attention in float, which has no weights to count
_GPTQ_ROWS = 4  # for each column of the weight. With fewer, GPTQ gains nothing on new data


class Move(NamedTuple):
    """A step of some layers to a place, from the place that their last move took them to."""

    layers: tuple[str, ...]
    to: Place
    gain: float
    """The part of the layers' `Effect` that it is expected to remove."""
    cost: float
    """The share of the weights that it moves, times how far towards float they go."""
    size: int = 0
    """The bytes that it adds."""
    override: Mapping[str, Any] = {}
    attention: str | None = None
    """In place of layers, the module whose attention goes to float."""


def units(
    records: Mapping[str, LayerRecord],
    recipe: Recipe,
    experts: Mapping[str, ExpertPlace],
    targets: Sequence[Target],
) -> list[tuple[str, ...]]:
    """Group the layers that must move together, since a runtime has one kernel for them.

    Those are the layers of one module of experts, the siblings that a target fuses, the holders of
    one table and, with `smoothing.fold: only`, the layers of one module that share an input.
    """
    fused = [group for target in targets for group in target.fused_groups(records)]
    first_of = {name: group[0] for group in fused for name in group}
    first_of |= {n: r.tied_to for n, r in records.items() if getattr(r, "tied_to", None)}  # type: ignore[attr-defined]

    def key(name: str) -> Any:
        if name in experts:
            return experts[name].stack
        seen = records[name].statistics
        if seen and recipe.settings_for([name]).smoothing.fold == "only":
            return name.rpartition(".")[0], seen.first_sibling
        return name

    groups: dict[Any, list[str]] = defaultdict(list)
    for name in records:
        groups[key(first_of.get(name, name))].append(name)
    return [tuple(names) for names in groups.values()]


def pattern_for(layer: str, experts: Mapping[str, ExpertPlace]) -> str:
    """The pattern that moves a layer. A module's experts share one, even those without a token."""
    return f"{glob.escape(experts[layer].stack)}.*" if layer in experts else glob.escape(layer)


def allowed_repairs(record: LayerRecord, targets: Sequence[Target]) -> dict[str, Repair]:
    """By name, the repairs of a layer that all the targets accept. An embedding has none."""
    found = repairs(record.weights, record.inputs, None) if record.statistics else []
    unfit = {"shift"} if record.geometry.pads_with_zeros else set()
    if record.statistics and record.statistics.rows < _GPTQ_ROWS * record.geometry.reduction:
        unfit.add("gptq")
    return {r.name: r for r in found if r.name not in unfit and all(map(r.suits, targets))}


def ordered_moves(
    layers: Mapping[str, Any],
    movers: Sequence[tuple[str, ...]],
    effects: Mapping[str, Effect],
    targets: Sequence[Target],
) -> list[Move]:
    """Every unit's moves on its way to float, first those that gain most for their cost.

    A place on the way is left out if going straight to a later one gains more for its cost.
    """
    total, moves = sum(layer.record.own_weights for layer in layers.values()), []
    for names in movers:
        own = [effects.get(name, Effect()) for name in names]
        effect = Effect(*map(sum, zip(*own, strict=True)))
        share = sum(layers[name].record.own_weights for name in names) / total
        places = list(_places([layers[name] for name in names], effect, targets))
        at = _Stop("float", effect.total, 0, 0, {})
        while ahead := [stop for stop in places if stop.way > at.way]:
            to = max(ahead, key=lambda s: ((at.left - s.left) / (s.way - at.way), s.way))
            cost, size = share * (to.way - at.way), to.size - at.size
            moves.append(Move(names, to.place, at.left - to.left, cost, size, to.override))
            at = to
    return sorted(moves, key=lambda move: -move.gain / move.cost)


def with_attention(
    moves: Sequence[Move], names: Collection[str], effects: Mapping[str, Effect]
) -> list[Move]:
    """The layers' moves, and among them one to float for each of these modules' attention."""
    cost = _ATTENTION_COST / max(1, len(names))
    own = [Move((), "float", effects.get(n, Effect()).total, cost, attention=n) for n in names]
    # The move that leaves no layer quantized stays the last.
    return [*sorted([*moves[:-1], *own], key=lambda move: -move.gain / move.cost), *moves[-1:]]


class _Stop(NamedTuple):
    """A unit at one place: the effect that is left, how far it has gone, and the bytes added."""

    place: Place
    left: float
    way: float
    size: int
    override: Mapping[str, Any]


def _places(layers: Sequence[Any], effect: Effect, targets: Sequence[Target]) -> Iterator[_Stop]:
    records: list[LayerRecord] = [layer.record for layer in layers]
    now = sum(map(_bytes, records))
    in_float = sum(layer.record.own_weights * layer.float_dtype.itemsize for layer in layers) - now
    yield _Stop("float", 0, 1, in_float, {})
    each = [allowed_repairs(record, targets) for record in records]
    shared = {name: r for name, r in each[0].items() if all(e.get(name) == r for e in each)}
    if repair := shared.pop("eight_bit", None):
        added = sum(_bytes(record, repair.override) for record in records) - now
        if 0 < added < in_float:
            left = _LEFT["eight_bit"] * effect.total
            yield _Stop("eight_bit", left, added / in_float, added, repair.override)
    if repair := shared.pop("dynamic", None):
        yield _Stop("dynamic", effect.if_dynamic, _COSTS["dynamic"], 0, repair.override)
    if shared:
        override, kept = dict[str, Any](), {"weights": 1.0, "inputs": 1.0}
        for repair in shared.values():
            override = merge(override, repair.override)
            side = "weights" if "weights" in repair.override else "inputs"
            kept[side] = min(kept[side], _LEFT[repair.name])
        of_weights = min(effect.of_weights, effect.total)
        left = of_weights * kept["weights"] + (effect.total - of_weights) * kept["inputs"]
        yield _Stop("adjusted", left, max(_COSTS[name] for name in shared), 0, override)


def _bytes(record: LayerRecord, override: Mapping[str, Any] | None = None) -> int:
    """What the layer's weight takes, as it is or with an override."""
    if override:
        changed = LayerSettings(**merge(record.model_dump(include={"weights", "inputs"}), override))
        record = record.model_copy(update={"weights": changed.weights})
    return math.ceil(record.own_weights * record.bits_per_weight() / 8)


def last_moves(moves: Sequence[Move]) -> dict[str, Move]:
    """The move that says where each moved layer ends up."""
    return {name: move for move in moves for name in move.layers}


def moved(recipe: Recipe, moves: Sequence[Move], experts: Mapping[str, ExpertPlace]) -> Recipe:
    """The recipe with these moves made, through exclusions and overrides."""
    keys = recipe.model_dump(mode="json")
    for pattern, move in {pattern_for(n, experts): m for n, m in last_moves(moves).items()}.items():
        if move.to == "float":
            keys["exclude"].append(pattern)
        else:
            keys["overrides"].append({"match": pattern, **move.override})
    for move in moves:
        if move.attention is not None:  # the model's own name is empty, which no pattern may be
            keys["attention"]["exclude"].append(glob.escape(move.attention) or "re:")
    return Recipe(**keys)
