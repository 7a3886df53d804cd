"""Finding which layers to move to dynamic scales, 8 bits or float, to meet a budget."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, get_args

from torch import nn

from ptq.calibrate.held_out import Labelled
from ptq.calibrate.refine.moves import (
    Move,
    Place,
    affordable,
    fewest,
    halfway_places,
    moved,
    ordered_moves,
    places,
    units,
)
from ptq.calibrate.refine.sensitivity import sensitivities
from ptq.errors import PtqError
from ptq.execution.batches import Batch, call, named_outputs
from ptq.execution.patching import inference, twin_of
from ptq.layers import QuantEmbedding, QuantLayer, quant_embeddings, quant_layers, swap_layers
from ptq.layers.experts import ExpertPlace, expert_places, unstacked_twin
from ptq.layers.records import LayerRecord
from ptq.measure.evaluation import Evaluation, evaluate, scores_name
from ptq.models.hugging_face import is_causal_language_model
from ptq.models.provenance import size_in_bytes
from ptq.progress import log
from ptq.recipe import Recipe


@dataclass(frozen=True)
class Tuning:
    """The result of `tune`."""

    ok: bool
    """Whether `measured` is within the budget. If not, this is the closest result."""
    measured: float
    """The size in bytes; or the KL or the drop, on held-out data that did not rank the layers."""
    recipe: Recipe
    """The tuned recipe. With the same calibration batches, it reproduces the tuned model."""
    evaluation: Evaluation
    dynamic_layers: tuple[str, ...]
    float_layers: tuple[str, ...]
    dynamic_share: float
    """Each share is of the weights that the starting recipe quantizes."""
    float_share: float
    eight_bit_layers: tuple[str, ...] = ()
    """Those that the starting recipe has in 4 bits."""
    eight_bit_share: float = 0.0


@dataclass(frozen=True)
class Budget:
    """One limit: on the KL from float, on the drop in accuracy or perplexity, or on the size."""

    max_kl: float | None = None
    max_drop: float | None = None
    max_size: int | None = None

    def __post_init__(self) -> None:
        if sum(limit is not None for limit in vars(self).values()) != 1:
            raise PtqError(
                "give one budget: --max-kl, --max-drop or --max-size (in Python, max_kl and so on)"
            )
        if not isinstance(self.limit, int | float) or not 0 <= self.limit < math.inf:
            raise PtqError(f"a budget is a number, 0 or more; got {self.limit!r}")
        if self.max_drop is not None and self.max_drop >= 1:
            raise PtqError(f"the drop is a fraction, such as 0.01 for 1%; got {self.max_drop:g}")

    @property
    def limit(self) -> float:
        return next(limit for limit in vars(self).values() if limit is not None)

    def loss(self, found: Evaluation) -> tuple[float, float]:
        """The KL or the drop to report, and the cautious value that a trial has to keep within."""
        if self.max_drop is None:
            loss = math.nan if found.kl is None else found.kl
            top = found.intervals.get("kl", (loss, loss))[1]
        elif found.perplexity and found.float_perplexity:
            loss = top = found.perplexity / found.float_perplexity - 1
        elif found.accuracy is not None and found.float_accuracy:
            loss = top = 1 - found.accuracy / found.float_accuracy
        else:
            raise PtqError(
                "the float model has no accuracy to drop: it gets no held-out label right"
            )
        return loss, math.inf if math.isnan(top) else top


class Judge:
    """Held-out batches for a budget. A third of them rank the layers, and the rest measure."""

    def __init__(
        self, reference: nn.Module, held: Sequence[Labelled], budget: Budget, logits: str | None
    ) -> None:
        self.reference, self.budget, cut = reference, budget, max(1, len(held) // 3)
        self.logits = _logits(reference, held[0][0], logits)
        self.ranking = [batch for batch, _ in held[:cut]]
        self._batches, labels = zip(*held[cut:], strict=True)
        self._labels = labels if all(each is not None for each in labels) else None
        if budget.max_drop is not None and not (
            self._labels or is_causal_language_model(reference)
        ):
            raise PtqError("a budget for the drop needs labelled data, or a causal language model")

    def compare(self, model: nn.Module) -> Evaluation:
        return evaluate(
            model, self.reference, self._batches, labels=self._labels, logits=self.logits
        )


def within_budget(
    recipe: Recipe, judge: Judge, calibrated_copy: Callable[[Recipe], nn.Module]
) -> tuple[Recipe, dict[str, Any]]:
    """The recipe with the moves that the budget needs, and the fields of `Tuning` that list them.

    `calibrated_copy` quantizes a copy of the float model, as a trial.
    """
    reference, budget = judge.reference, judge.budget
    layered = unstacked_twin(reference)  # it has a float layer for each of the variants
    experts = expert_places(layered)
    variants, tables = _variants(calibrated_copy, recipe, experts)
    records = {name: layers[0].record for name, layers in variants.items()}
    kls = sensitivities(layered, variants, judge.ranking, judge.logits)
    movers = units({name: layers[0] for name, layers in variants.items()}, recipe, experts)
    moves = ordered_moves(movers, kls, variants, recipe)
    mixed = partial(_mixed, layered, variants, tables)

    def trial(build: Callable[[Sequence[Move]], nn.Module], count: int) -> float:
        found = judge.compare(build(moves[:count]))
        log.info(f"With {len(places(moves[:count]))} layers moved: {budget.loss(found)[0]:.4g}")
        return budget.loss(found)[1]

    def calibrated(made: Sequence[Move]) -> nn.Module:
        return calibrated_copy(moved(recipe, places(made), records, experts))

    settings = [recipe.settings_for([name]) for name in variants]
    if budget.max_size is not None:
        where = places(affordable(moves, budget.limit - size_in_bytes(mixed([]))))
    elif recipe.block_tuning_steps or any(each.weights.sequential for each in settings):
        # Each layer makes up for those before it, so every trial is a whole, slow calibration.
        where = places(moves[: fewest(moves, partial(trial, calibrated), budget.limit, near=0.9)])
    else:
        # Search cheaply first, by mixing layers that are already quantized. Those are unfolded, so
        # if the recipe folds, continue the search with a full calibration for each trial.
        count = fewest(moves, partial(trial, mixed), budget.limit)
        if any(each.smoothing.fold for each in settings):
            count = fewest(moves, partial(trial, calibrated), budget.limit, start=count)
        where = places(moves[:count])
    return moved(recipe, where, records, experts), _tally(records, where)


def _tally(records: Mapping[str, LayerRecord], where: Mapping[str, Place]) -> dict[str, Any]:
    """The fields of `Tuning` that say which layers went to each place."""
    weights = {name: math.prod(record.geometry.shape) for name, record in records.items()}
    fields: dict[str, Any] = {}
    for place in get_args(Place):
        fields[f"{place}_layers"] = names = tuple(n for n in weights if where.get(n) == place)
        fields[f"{place}_share"] = sum(weights[name] for name in names) / sum(weights.values())
    return fields


def _logits(model: nn.Module, batch: Batch, asked: str | None) -> str:
    with inference(model):
        outputs = named_outputs(call(model, batch))
    if not outputs or (name := scores_name(outputs, asked, expected=True)) is None:
        raise PtqError(
            "tuning needs an output of class scores, named logits or chosen with --logits. "
            f"The model's outputs: {', '.join(outputs) or 'none'}"
        )
    return name


def _variants(
    calibrated_copy: Callable[[Recipe], nn.Module],
    recipe: Recipe,
    experts: Mapping[str, ExpertPlace],
) -> tuple[dict[str, list[QuantLayer]], dict[str, QuantEmbedding]]:
    """Quantize each layer twice: as the recipe says, and `halfway` to float.

    Whatever ties a layer to the others is turned off, so that each can be swapped into the float
    model alone. The quantized embeddings, which never move, are returned too.
    """
    keys = recipe.model_dump(mode="json")
    alone: dict[str, Any] = {"match": "*", "smoothing": {"fold": False, "fold_rotation": False}}
    alone |= {"fold_batchnorm": False, "weights": {"sequential": False}}
    plain = Recipe.load(keys | {"overrides": [*keys["overrides"], alone], "block_tuning_steps": 0})
    first = quant_layers(whole := calibrated_copy(plain))
    records = {name: layer.record for name, layer in first.items()}
    second = first
    if where := halfway_places(records, recipe):
        second = quant_layers(calibrated_copy(moved(plain, where, records, experts)))
    return {name: [layer, second[name]] for name, layer in first.items()}, quant_embeddings(whole)


def _mixed(
    model: nn.Module,
    variants: Mapping[str, list[QuantLayer]],
    tables: Mapping[str, QuantEmbedding],
    moves: Sequence[Move],
) -> nn.Module:
    """Assemble the model that `moves` would give from the variants, without calibrating again.

    Calibration solves each layer on float inputs, so one layer's move does not change the others.
    Apart from folding, this is the model that the recipe from `moved` gives.
    """
    twin, where = twin_of(model), places(moves)
    kept: dict[str, nn.Module] = {
        name: both[name in where] for name, both in variants.items() if where.get(name) != "float"
    }
    kept |= {n: e for n, e in tables.items() if where.get(e.record.tied_to or "") != "float"}
    swap_layers(twin, {twin.get_submodule(name): layer for name, layer in kept.items()})
    return twin
