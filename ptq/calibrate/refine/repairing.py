"""The search for the cheapest moves that meet a limit. Each trial is solved and measured."""

import math
from bisect import bisect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, get_args

from ptq.calibrate.refine.judge import Judge, Trial, worst_trial
from ptq.calibrate.refine.moves import (
    Move,
    Place,
    allowed_repairs,
    last_moves,
    moved,
    ordered_moves,
    units,
    with_attention,
)
from ptq.calibrate.refine.sensitivity import Effect, effects
from ptq.calibrate.solution import Solution
from ptq.calibrate.solver import Solver
from ptq.layers.experts import expert_places
from ptq.layers.records import LayerRecord
from ptq.measure.ceiling import Standing
from ptq.models.provenance import size_in_bytes
from ptq.progress import log
from ptq.targets import Target

# The moves are chosen on the samples that measure them. So a result should be within the limit by
# the top of its interval, or else be within this share of it.
_MARGIN = 0.7
_AIM = 0.85  # of the limit, by that cautious measure
_MOST_OUT_OF_BITS = 0.5  # of the weights, to meet a ceiling


@dataclass(frozen=True)
class Patience:
    """How a search goes on, and when it may stop once it has met the limit."""

    near: float
    """It stops if the result is at least this share of the limit."""
    spare_cost: float
    """It stops if the moves that might be spared cost less than this share of the weights."""
    trials: int
    margin_cost: float = math.inf
    """Moves that cost more than this only have to meet the limit, with no margin."""
    step_cost: float = math.inf
    """A trial adds at most this cost, or as much as the one before had."""


QUICK, THOROUGH = Patience(1, 0.03, 6, 0.08, 0.1), Patience(0.8, 0.002, 7)


def cautious(standing: Standing) -> float:
    return min(standing.high, standing.value / _MARGIN)


class Repairer:
    """Ranks the layers of a first trial, and tries moves that all of `targets` accept."""

    def __init__(
        self, solver: Solver, judges: Sequence[Judge], first: Trial, targets: Sequence[Target]
    ) -> None:
        self.solver, self.judges, self.first, self.targets = solver, judges, first, targets
        self.experts = expert_places(solver.model)
        # Only rank 0 is sure to have the layers.
        self.records, self.moves = solver.calls.ranks.from_first(self._ranked)

    def to_meet_ceiling(self) -> tuple[Trial, list[Move]]:
        """The closest result with at least half of the weights still in the recipe's bits."""
        room = _MOST_OUT_OF_BITS * sum(record.own_weights for record in self.records.values())
        moves, gone = [], set[tuple[str, ...]]()
        for move in self.moves:
            leaves = move.to in ("eight_bit", "float") and move.layers not in gone
            weights = sum(self.records[name].own_weights for name in move.layers) * leaves
            if weights <= room:
                moves.append(move)
                gone |= {move.layers} if leaves else set()
                room -= weights
        return self._searched(moves, QUICK)

    def to_meet_budget(self) -> tuple[Trial, list[Move]]:
        return self._searched(self.moves[:-1], THOROUGH)  # the last would leave nothing quantized

    def to_fill(self, most_bytes: int) -> tuple[Trial, list[Move]]:
        """The best moves that leave the model within this size."""
        room = most_bytes - self.size_of(self.first.solution)
        # Attention in float would take no bytes, so it would always go, and undo the recipe's key.
        of_layers = [move for move in self.moves[:-1] if move.attention is None]
        while moves := _affordable(of_layers, room):
            trial = self._tried(moves)
            if (excess := self.size_of(trial.solution) - most_bytes) <= 0:
                return trial, moves
            # A move's size is that of its weights. Shifts and multipliers come on top.
            room = min(room, sum(move.size for move in moves)) - excess
        return self.first, []

    def size_of(self, solution: Solution) -> int:
        return self.solver.calls.ranks.from_first(lambda: size_with(solution))

    def _ranked(self) -> tuple[dict[str, LayerRecord], list[Move]]:
        solution = self.first.solution
        layers = solution.by_name()
        records = {name: layer.record for name, layer in layers.items()}
        dynamic = [n for n, r in records.items() if "dynamic" in allowed_repairs(r, self.targets)]
        found: dict[str, Effect] = {}
        for judge in self.judges:
            trial = self.first if judge is self.first.judge else judge.measure(solution)
            if trial and (trial is self.first or trial.standing.value > 1):
                batches, metric = judge.worst_batches(trial), trial.standing.metric
                found |= effects(solution, judge.meaning, batches, metric, dynamic)
        movers = units(records, solution.recipe, self.experts, self.targets)
        moves = ordered_moves(layers, movers, found, self.targets)
        attentions = solution.attention.modules if solution.attention else {}
        return records, with_attention(moves, attentions, found)

    def _tried(self, moves: Sequence[Move]) -> Trial:
        recipe = moved(self.first.solution.recipe, moves, self.experts)
        trial = worst_trial(self.judges, self.solver.again(recipe))
        assert trial is not None
        log.info(f"With {len(last_moves(moves))} layers changed: {trial.standing.words}")
        return trial

    def _searched(self, moves: list[Move], patience: Patience) -> tuple[Trial, list[Move]]:
        best, made, holds = self.first, 0, False

        def measure(count: int) -> float:
            nonlocal best, made, holds
            trial = self._tried(moves[:count])
            is_cheap = sum(move.cost for move in moves[:count]) <= patience.margin_cost
            found = cautious(trial.standing) if is_cheap else trial.standing.value
            # Once a result holds, the search only tries fewer moves.
            if found <= 1 or (not holds and trial.standing.value < best.standing.value):
                best, made, holds = trial, count, found <= 1
            return found

        total = sum(move.gain for move in self.moves)
        search(moves, total, cautious(self.first.standing), measure, patience)
        return best, moves[:made]


def search(
    moves: Sequence[Move],
    total: float,
    first: float,
    measure: Callable[[int], float],
    patience: Patience,
) -> None:
    """Call `measure(count)` until it is known about how many of `moves` bring it to 1 or less.

    `first` is its value with no move, and `total` the expected effect of all the layers.
    """
    left = [max(0, total - gain) for gain in accumulate((m.gain for m in moves), initial=0)]
    costs = list(accumulate((move.cost for move in moves), initial=0.0))
    found, low, high = {0: first}, 0, None
    while low < len(moves) and (high is None or high - low > 1):
        # The distance is nearly in proportion to the expected effect that is left.
        if high is None:
            aim = _AIM / 2 ** max(0, len(found) - 2)  # ever bolder, while the trials fall short
            most = costs[low] + max(costs[low], patience.step_cost)
            goal, last = left[low] * aim / found[low], max(low + 1, bisect(costs, most) - 1)
        else:
            spare = costs[high] - costs[low + 1]
            is_near = found[high] >= patience.near or spare < patience.spare_cost
            if is_near or len(found) > patience.trials:
                return
            share = (1 + patience.near) / 2 - found[high]
            share = min(0.9, max(0.1, share / (found[low] - found[high])))
            goal, last = left[high] + share * (left[low] - left[high]), high - 1
        count = next((c for c in range(low + 1, last) if left[c] <= goal), last)
        found[count] = measure(count)
        low, high = (low, count) if found[count] <= 1 else (count, high)


def _affordable(moves: Sequence[Move], room: float) -> list[Move]:
    """The best of `moves` that together add at most `room` bytes."""
    made, passed_over = [], set[tuple[str, ...]]()
    for move in moves:
        if move.size > room or move.layers in passed_over:
            passed_over.add(move.layers)  # its next move would start from this one
        else:
            made.append(move)
            room -= move.size
    return made


def size_with(solution: Solution) -> int:
    with solution.applied():
        return size_in_bytes(solution.model)


def tally(records: Mapping[str, LayerRecord], moves: Sequence[Move]) -> dict[str, Any]:
    """Which layers went to each place, and their shares of the weights, as `Tuning` has them."""
    weights = {name: record.own_weights for name, record in records.items()}
    fields: dict[str, Any] = {}
    where = {name: move.to for name, move in last_moves(moves).items()}
    for place in get_args(Place):
        fields[f"{place}_layers"] = names = tuple(n for n in weights if where.get(n) == place)
        fields[f"{place}_share"] = sum(weights[n] for n in names) / max(1, sum(weights.values()))
    return fields


def work_share(records: Mapping[str, LayerRecord], names: Sequence[str]) -> float:
    """The share of the layers' multiply-adds that these layers do, on calibration's samples."""
    work = {
        name: r.statistics.rows * r.own_weights / math.prod(r.geometry.stride)
        for name, r in records.items()
        if r.statistics
    }
    return sum(work.get(name, 0) for name in names) / max(1, sum(work.values()))
