"""`tune`: choose which layers to move to dynamic scales, 8 bits or float, to meet a budget."""

import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, get_args

from torch import Tensor, nn

from ptq.calibrate import quantize
from ptq.calibrate.refine.moves import (
    Move,
    Place,
    affordable,
    fewest,
    halfway,
    moved,
    ordered_moves,
    places,
    units,
)
from ptq.calibrate.refine.sensitivity import sensitivities
from ptq.calibrate.whole_model import quantize_together
from ptq.errors import PtqError
from ptq.execution.batches import Batch, Batches, call, collected, named_outputs
from ptq.execution.held_out import kept_apart
from ptq.execution.labels import labelled
from ptq.execution.patching import inference, twin_of
from ptq.execution.precision import without_autocast
from ptq.layers import QuantEmbedding, QuantLayer, quant_embeddings, quant_layers, swap_layers
from ptq.layers.experts import experts_in, unstacked_twin
from ptq.layers.records import LayerRecord, amend_record
from ptq.measure.evaluation import Evaluation, evaluate, scores_name
from ptq.models.hugging_face import is_causal_language_model
from ptq.models.provenance import size_in_bytes
from ptq.progress import log
from ptq.recipe import Recipe, RecipeLike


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


@without_autocast()
def tune(
    model: nn.Module,
    batches: Batches,
    recipe: RecipeLike = "fp8-mi300",
    *,
    max_kl: float | None = None,
    max_drop: float | None = None,
    held_out: Batches | None = None,
    labels: Iterable[Tensor] | None = None,
    logits: str | None = None,
    max_size: int | None = None,
) -> Tuning:
    """Quantize in place within a budget, moving layers to dynamic scales, 8 bits or float.

    For `max_kl` or `max_drop`, a fraction of float's accuracy or perplexity, it moves as little as
    it can. For `max_size`, the bytes of the model's tensors, it gains as much as will fit.

    A third of `held_out` ranks the
    layers, and the rest measures the result. `held_out` defaults to the second half of `batches`.
    `labels` has one tensor for each held-out batch, and is otherwise as in `evaluate`.
    """
    budget, recipe = check_budget(max_kl, max_drop, max_size), Recipe.load(recipe)
    with inference(model):
        calibration, held = _split(model, batches, held_out, labels)
        logits = _logits(model, held[0][0], logits)
    cut = max(1, len(held) // 3)
    checked, targets = zip(*held[cut:], strict=True)
    has_labels = all(target is not None for target in targets)
    if max_drop is not None and not (has_labels or is_causal_language_model(model)):
        raise PtqError("a budget for the drop needs labelled data, or a causal language model")
    reference = twin_of(model)
    compare = partial(
        evaluate,
        reference=reference,
        batches=checked,
        labels=targets if has_labels else None,
        logits=logits,
    )
    loss = _kl if max_drop is None else _drop

    layered = unstacked_twin(reference)  # it has a float layer for each of the variants
    experts = experts_in(layered)
    variants, tables = _variants(reference, calibration, recipe, experts)
    records = {name: layers[0].record for name, layers in variants.items()}
    kls = sensitivities(layered, variants, [batch for batch, _ in held[:cut]], logits)
    movers = units({name: layers[0] for name, layers in variants.items()}, recipe, experts)
    moves, mixed = ordered_moves(movers, kls, variants), partial(_mixed, layered, variants, tables)

    def trial(build: Callable[[Sequence[Move]], nn.Module], count: int) -> float:
        found = compare(build(moves[:count]))
        log.info(f"With {len(places(moves[:count]))} layers moved: {loss(found)[0]:.4g}")
        return loss(found)[1]

    def calibrated(made: Sequence[Move]) -> nn.Module:
        return _trial(reference, calibration, moved(recipe, places(made), records, experts))

    settings = [recipe.settings_for([name]) for name in variants]
    if max_size is not None:
        where = places(affordable(moves, budget - size_in_bytes(mixed([]))))
    elif recipe.block_tuning_steps or any(each.weights.sequential for each in settings):
        # Each layer makes up for those before it, so every trial is a whole, slow calibration.
        where = places(moves[: fewest(moves, partial(trial, calibrated), budget, near=0.9)])
    else:
        # Search cheaply first, by mixing layers that are already quantized. Those are unfolded, so
        # if the recipe folds, continue the search with a full calibration for each trial.
        count = fewest(moves, partial(trial, mixed), budget)
        if any(each.smoothing.fold for each in settings):
            count = fewest(moves, partial(trial, calibrated), budget, start=count)
        where = places(moves[:count])
    variants.clear()

    final = moved(recipe, where, records, experts)
    evaluation = compare(quantize(model, calibration, final))
    amend_record(model, distance=evaluation.figures())
    measured = loss(evaluation)[0] if max_size is None else size_in_bytes(model)
    return Tuning(measured <= budget, measured, final, evaluation, **_tally(records, where))


def _tally(records: Mapping[str, LayerRecord], where: Mapping[str, Place]) -> dict[str, Any]:
    """The fields of `Tuning` that say which layers went to each place."""
    weights = {name: math.prod(record.geometry.shape) for name, record in records.items()}
    fields: dict[str, Any] = {}
    for place in get_args(Place):
        fields[f"{place}_layers"] = names = tuple(n for n in weights if where.get(n) == place)
        fields[f"{place}_share"] = sum(weights[name] for name in names) / sum(weights.values())
    return fields


def check_budget(max_kl: float | None, max_drop: float | None, max_size: int | None) -> float:
    """Require exactly one valid budget, and return it."""
    given = [budget for budget in (max_kl, max_drop, max_size) if budget is not None]
    if len(given) != 1:
        raise PtqError(
            "give one budget: --max-kl, --max-drop or --max-size (in Python, max_kl and so on)"
        )
    if not isinstance(given[0], int | float) or not 0 <= given[0] < math.inf:
        raise PtqError(f"a budget is a number, 0 or more; got {given[0]!r}")
    if max_drop is not None and max_drop >= 1:
        raise PtqError(f"the drop is a fraction, such as 0.01 for 1%; got {max_drop:g}")
    return given[0]


def _split(
    model: nn.Module, batches: Batches, held_out: Batches | None, labels: Any
) -> tuple[list[Batch], list[tuple[Batch, Any]]]:
    """Return the calibration batches, and the held-out batches, each with its labels."""
    given = list(labelled(model, collected(model, batches)))
    if held_out is not None:
        held = list(labelled(model, collected(model, held_out), labels))
    elif labels is not None:
        raise PtqError("labels belong to held_out, so pass that too")
    else:
        given, held = given[: len(given) // 2], given[len(given) // 2 :]
    used, held = kept_apart([batch for batch, _ in given], held, fewest=2, share=2)
    if not used or len(held) < 2:
        raise PtqError(
            "tuning needs at least one batch to calibrate on and two to hold out, all different; "
            f"there are {len(used)} and {len(held)}"
        )
    return used, held


def _logits(model: nn.Module, batch: Batch, asked: str | None) -> str:
    outputs = named_outputs(call(model, batch))
    if not outputs or (name := scores_name(outputs, asked, expected=True)) is None:
        raise PtqError(
            "tuning needs an output of class scores, named logits or chosen with --logits. "
            f"The model's outputs: {', '.join(outputs) or 'none'}"
        )
    return name


def _trial(model: nn.Module, batches: list[Batch], recipe: Recipe) -> nn.Module:
    """Quantize a copy of the model. The copy shares the model's float tensors."""
    quantize_together(twin := twin_of(model), batches, recipe, is_trial=True)
    return twin


def _variants(
    model: nn.Module, batches: list[Batch], recipe: Recipe, experts: Container[str]
) -> tuple[dict[str, list[QuantLayer]], dict[str, QuantEmbedding]]:
    """Quantize each layer twice: as the recipe says, and `halfway` to float.

    Whatever ties a layer to the others is turned off, so that each can be swapped into the float
    model alone. The quantized embeddings, which never move, are returned too.
    """
    keys = recipe.model_dump(mode="json")
    alone: dict[str, Any] = {"match": "*", "smoothing": {"fold": False, "fold_rotation": False}}
    alone |= {"fold_batchnorm": False, "weights": {"sequential": False}}
    plain = Recipe.load(keys | {"overrides": [*keys["overrides"], alone], "block_tuning_steps": 0})
    first = quant_layers(whole := _trial(model, batches, plain))
    records = {name: layer.record for name, layer in first.items()}
    where = {name: halfway(record)[0] for name, record in records.items()}
    second = quant_layers(_trial(model, batches, moved(plain, where, records, experts)))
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
    kept = [name for name in variants if where.get(name) != "float"]
    swap_layers(twin, {twin.get_submodule(name): variants[name][name in where] for name in kept})
    with_table = {
        name: e for name, e in tables.items() if where.get(e.record.tied_to or "") != "float"
    }
    swap_layers(twin, {twin.get_submodule(name): each for name, each in with_table.items()})
    return twin


def _kl(found: Evaluation) -> tuple[float, float]:
    """Return the KL to report, and the value that must meet the budget: its interval's top."""
    kl = math.nan if found.kl is None else found.kl
    top = found.intervals.get("kl", (kl, kl))[1]
    return kl, math.inf if math.isnan(top) else top


def _drop(found: Evaluation) -> tuple[float, float]:
    """Return the relative loss of perplexity or accuracy, as a pair like that of `_kl`."""
    if found.perplexity and found.float_perplexity:
        drop = found.perplexity / found.float_perplexity - 1
    elif found.accuracy is not None and found.float_accuracy:
        drop = 1 - found.accuracy / found.float_accuracy
    else:
        raise PtqError("the float model has no accuracy to drop: it gets no held-out label right")
    return drop, math.inf if math.isnan(drop) else drop
