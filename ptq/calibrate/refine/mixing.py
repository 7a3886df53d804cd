"""Choosing one of ggml's types for each layer, so that a number of bytes does the most good.

A quick draft has every layer in the smallest type that it may take. One backward pass then tells
how much each layer's error adds to the model's (sensitivity.py). In another type, that effect
shrinks as the type's rounding noise does. The bytes go where they remove the most.
"""

from collections import Counter
from collections.abc import Mapping
from functools import partial
from math import gcd
from typing import Any, NamedTuple

from ptq.calibrate.held_out import MeasuringData, by_part
from ptq.calibrate.refine.judge import Judge
from ptq.calibrate.refine.moves import pattern_for, units
from ptq.calibrate.refine.repairing import size_with
from ptq.calibrate.refine.sensitivity import Effect, effects
from ptq.calibrate.selection import select_layers
from ptq.calibrate.solution import Solution
from ptq.calibrate.solver import Solver
from ptq.calibrate.walk.ranks import ALONE
from ptq.errors import PtqError
from ptq.layers.experts import expert_places
from ptq.layers.records import EmbeddingRecord, LayerRecord, ModelRecord
from ptq.measure.ceiling import Standing, main_metric
from ptq.models.gguf_metadata import bytes_beyond_tensors
from ptq.models.hugging_face import is_transformers_model
from ptq.numerics.ggml_types import GGML_TYPES, BlockType
from ptq.progress import log
from ptq.recipe import Recipe
from ptq.recipe.patterns import matches
from ptq.targets.llama_cpp import type_in_mix

_SMALLEST = next(iter(GGML_TYPES))
_SPARE_BYTES = 1024  # for the keys that ptq's files have, and llama.cpp's lack


class Unit(NamedTuple):
    """Layers that get one type, such as a head and its tied embedding."""

    names: tuple[str, ...]
    width: int
    """A number that divides the length of each layer's rows."""
    weights: int
    effect: float
    """On the distance from float, for each unit of a type's noise."""


def require_mixable(model: Any, recipe: Recipe) -> None:
    if recipe.mix and not is_transformers_model(model):
        raise PtqError("llama.cpp's mixes are for a model of transformers. Set `mix: none`.")


def solved_in_a_mix(
    solver: Solver, recipe: Recipe, record: ModelRecord, most_bytes: int | None
) -> Solution:
    """Solve the recipe within the bytes of its `mix`, or else within a file of `most_bytes`."""
    if most_bytes is not None:
        tables = [f"embeddings.format={_SMALLEST}"] * bool(recipe.embeddings)
        recipe = Recipe.load(recipe, [f"weights.format={_SMALLEST}", *tables])
    quick = ["weights.rounding=sampled"] * (recipe.weights.rounding == "gptq")
    drafted = Recipe.load(recipe, [*quick, "block_tuning_steps=0"])
    log.info("Drafting, to see which layers gain most from more bits")
    draft = solver.first(drafted, select_layers(solver.model, drafted), record)
    keys = solver.calls.ranks.from_first(partial(_mixed_keys, solver, draft, recipe, most_bytes))
    del draft  # its layers would stay in memory
    solver.check_folds(solution := solver.again(Recipe(**keys)))
    return solution


def _mixed_keys(
    solver: Solver, draft: Solution, recipe: Recipe, most_bytes: int | None
) -> dict[str, Any]:
    """The recipe with an override for each layer that gets another type, and so with no `mix`."""
    model, experts = solver.model, expert_places(solver.model)
    every = {name: layer.record for name, layer in draft.by_name().items()}
    records = {name: r for name, r in every.items() if r.weights.format in GGML_TYPES}
    if most_bytes is None:
        room = _room_in_mix(model, records, str(recipe.mix))
    else:
        room = most_bytes - size_with(draft) - bytes_beyond_tensors(model)
    found = _effects(solver, draft) if room > 0 else {}
    pins = [each.match for each in recipe.overrides if "format" in each.weights.model_fields_set]
    start = {}
    for names in units(records, recipe, experts, []):
        kinds = [GGML_TYPES[records[name].weights.format] for name in names]
        # A module's experts have layers of two widths, which may have started in different types.
        for kind in dict.fromkeys(kinds):
            own = tuple(name for name, each in zip(names, kinds, strict=True) if each == kind)
            # A layer whose format an override sets is given no effect, so it keeps that format.
            is_pinned = any(matches(pattern, own) for pattern in pins)
            start[_unit(own, records, {} if is_pinned else found, kind)] = kind
    chosen = allotted(start, room)

    keys: dict[str, Any] = recipe.model_dump(mode="json") | {"mix": None}
    if most_bytes is not None and chosen:  # the file is named after its usual type
        counts = sum(
            (Counter({t.name: unit.weights}) for unit, t in chosen.items()), Counter[str]()
        )
        keys["weights"]["format"] = counts.most_common(1)[0][0]
    overrides = {}
    for unit, kind in chosen.items():
        for name in unit.names if kind != start[unit] or most_bytes is not None else ():
            if not isinstance(own_record := records[name], EmbeddingRecord):
                end = f".{experts[name].projection}" if name in experts else ""
                overrides[pattern_for(name, experts) + end] = {"format": kind.name}
            elif own_record.tied_to is None:
                keys["embeddings"]["format"] = kind.name
    keys["overrides"] += [{"match": match, "weights": own} for match, own in overrides.items()]
    return keys


def allotted(start: Mapping[Unit, BlockType], room: float) -> dict[Unit, BlockType]:
    """Each unit's type, once `room` more bytes are spent: each time on the most gain for a byte."""
    chosen = dict(start)

    def best_step(unit: Unit) -> tuple[float, float, BlockType]:
        """The gain for each byte, the bytes, and the type. No gain if no larger type fits."""
        now, steps = chosen[unit], [(0.0, 0.0, chosen[unit])]
        for kind in GGML_TYPES.values():
            added = (kind.bits_per_weight - now.bits_per_weight) * unit.weights / 8
            if 0 < added <= room and unit.width % kind.block == 0:
                steps.append((unit.effect * (now.noise - kind.noise) / added, added, kind))
        return max(steps, key=lambda step: step[0])

    steps = {unit: best_step(unit) for unit in chosen}
    while steps and steps[unit := max(steps, key=lambda each: steps[each][0])][0] > 0:
        _, added, kind = steps[unit]
        if added <= room:  # else others have used up the room since this step was found
            chosen[unit], room = kind, room - added
        steps[unit] = best_step(unit)
    return chosen


def _unit(
    names: tuple[str, ...],
    records: Mapping[str, LayerRecord],
    found: Mapping[str, Effect],
    kind: BlockType,
) -> Unit:
    own = [records[name] for name in names]
    effect = sum(found.get(name, Effect()).total for name in names) / kind.noise
    width = gcd(*(record.geometry.reduction for record in own))
    return Unit(names, width, sum(record.own_weights for record in own), effect)


def _room_in_mix(model: Any, records: Mapping[str, LayerRecord], mix: str) -> float:
    """The bytes that these layers have in llama.cpp's mix, beyond those that they have now."""
    config = model.config.get_text_config(decoder=True)
    queries = getattr(config, "num_attention_heads", 1)
    per_key = queries // (getattr(config, "num_key_value_heads", None) or queries)
    head = model.get_output_embeddings()
    bits = 0.0
    for name, record in records.items():
        is_head = model.get_submodule(name) is head
        kind = type_in_mix(mix, name, is_head, config.num_hidden_layers, per_key)
        theirs = kind.for_width(record.geometry.reduction)
        bits += ((theirs or kind).bits_per_weight - record.bits_per_weight()) * record.own_weights
    return bits / 8 - _SPARE_BYTES


def _effects(solver: Solver, draft: Solution) -> dict[str, Effect]:
    """On a few of calibration's own samples, so that the held-out ones can still judge."""
    found: dict[str, Effect] = {}
    for part, data in by_part(MeasuringData(), solver.calls).items():
        judge = Judge(part, data, lambda d: Standing(0, 0, 0, "", main_metric(d)), ALONE)
        if trial := judge.measure(draft):
            batches = judge.batches_of(trial)
            found |= effects(draft, judge.meaning, batches, trial.standing.metric, ())
    return found
