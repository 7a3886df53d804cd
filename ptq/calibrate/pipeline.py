"""The way from a float model to a quantized one, for Python and for every command.

run_pipeline         split the data, repair the recipe, calibrate, measure
  calibrate          select the layers, calibrate them, swap the results in
    over_blocks      the loop over the model's blocks (in walk/blocks.py)
      calibrate_block  observe, transform, solve, tune (in per_block.py)
"""

from collections.abc import Iterable
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from ptq.calibrate.held_out import split_batches
from ptq.calibrate.observe.outputs import calibrate_cache
from ptq.calibrate.per_block import calibrate_or_resume, check_weights
from ptq.calibrate.refine.mixed_precision import Budget, Judge, Tuning, within_budget
from ptq.calibrate.selection import Selection, require_float_model, select_layers, without_unreached
from ptq.calibrate.solve.embeddings import quantized_embeddings
from ptq.calibrate.transform.batchnorm import norms_merged
from ptq.calibrate.transform.folded import Folded
from ptq.calibrate.transform.proof import apply
from ptq.calibrate.walk.blocks import over_blocks
from ptq.calibrate.walk.calls import Calls
from ptq.calibrate.walk.journal import Journal
from ptq.calibrate.walk.ranks import ALONE, ProcessGroup
from ptq.errors import warnings_kept
from ptq.execution.batches import Batches, collected, require_module
from ptq.execution.paging import is_paged
from ptq.execution.patching import inference, twin_of
from ptq.execution.placement import placed
from ptq.execution.precision import full_precision, without_autocast
from ptq.layers import swap_layers
from ptq.layers.experts import settle, unstacked
from ptq.layers.records import ModelRecord, add_warnings, amend_record, attach_record
from ptq.layers.swap import Model, float_originals, swapped
from ptq.measure.diagnosis import measure_held_out
from ptq.measure.evaluation import Evaluation
from ptq.measure.routed import RoutedSequences
from ptq.models import kv_cache
from ptq.models.provenance import fingerprint, provenance_of, size_in_bytes
from ptq.models.rewriting import watch_weights
from ptq.recipe import Recipe, RecipeLike


def quantize(model: Model, batches: Batches, recipe: RecipeLike = "fp8-mi300") -> Model:
    """Calibrate on `batches` and swap in quantized layers. Returns the same model, in QDQ mode.

    `batches` is an iterable of tensors, of tuples or lists (positional arguments), of mappings
    (keyword arguments) or of (input, label) pairs; or else a function that takes the model and runs
    it, and may be called more than once. `recipe` is a built-in name, a YAML file, a dict or a
    `Recipe`.

    If this raises, the model is as it was.
    """
    run_pipeline(model, batches, Recipe.load(recipe))
    return model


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

    A third of `held_out` ranks the layers, and the rest measures the result. `held_out` defaults to
    the second half of `batches`. `labels` has one tensor for each held-out batch, and is otherwise
    as in `evaluate`.
    """
    budget = Budget(max_kl, max_drop, max_size)
    final, distance, moves = run_pipeline(
        model, batches, Recipe.load(recipe), held_out, budget, labels, logits
    )
    assert distance is not None
    measured = budget.loss(distance)[0] if max_size is None else size_in_bytes(model)
    return Tuning(measured <= budget.limit, measured, final, distance, **moves)


class Outcome(NamedTuple):
    recipe: Recipe
    """The recipe that was applied, with any repairs."""
    distance: Evaluation | None
    """From float, on the held-out data, if there was any."""
    moves: dict[str, Any]
    """The fields of `Tuning` that say which layers the repairs moved."""


@without_autocast()
def run_pipeline(
    model: nn.Module,
    batches: Batches,
    recipe: Recipe,
    held_out: Batches | None = None,
    budget: Budget | None = None,
    labels: Iterable[Tensor] | None = None,
    logits: str | None = None,
    ranks: ProcessGroup = ALONE,
    journal: Journal | None = None,
) -> Outcome:
    """Quantize the model in place. With neither `held_out` nor a `budget`, nothing is measured.

    All ranks have to pass the same batches, and only rank 0 has the journal.
    """
    # 1. Split. A budget cannot do without held-out data, so it takes some if none is given.
    judge, measure = None, None
    if budget:
        batches, held = split_batches(model, batches, held_out, share=2, fewest=2, labels=labels)
        judge = Judge(twin_of(model), held, budget, logits)
    elif held_out is not None:
        measure = partial(_measure, model, twin_of(model), held_out, ranks)

    # 2. Repair: with a budget, search for a recipe that meets it. Every kind of repair belongs
    # here. Trials calibrate and measure copies, since the model itself can be quantized only once.
    moves: dict[str, Any] = {}
    if judge:
        trial = partial(_calibrated_copy, judge.reference, batches)
        recipe, moves = within_budget(recipe, judge, trial)

    # 3. Calibrate.
    calibrate(model, batches, recipe, ranks, journal)

    # 4. Measure.
    if judge:
        distance = judge.compare(model)
        amend_record(model, distance=distance.figures())
        return Outcome(recipe, distance, moves)
    return Outcome(recipe, measure() if measure else None, moves)


def calibrate(
    model: nn.Module,
    batches: Batches,
    recipe: Recipe,
    ranks: ProcessGroup = ALONE,
    journal: Journal | None = None,
    is_trial: bool = False,
) -> None:
    """Apply the recipe as it is. If the model is streamed, only rank 0's ends up quantized.

    `is_trial` says that the model will never be saved, so its weights need no fingerprint.
    """
    require_module(model)
    with warnings_kept() as messages, placed(model), swapped(model, float_originals(model)):
        experts = unstacked(model)
        require_float_model(model)
        provenance, weights = provenance_of(model), list(model.parameters())
        with swapped(model, experts):
            selection = select_layers(model, recipe)
            hashed = {} if is_trial else {"fingerprint": fingerprint(weights)}
            provenance = provenance.model_copy(update=hashed)
            keys = recipe.model_dump(mode="json")
            record = ModelRecord(recipe=keys, provenance=provenance)
            _calibrate_selection(model, batches, selection, recipe, record, ranks, journal)
    amend_record(model, warnings=tuple(messages), unstacked_experts=settle(model, experts))


def _calibrate_selection(
    model: nn.Module,
    batches: Batches,
    selection: Selection,
    recipe: Recipe,
    record: ModelRecord,
    ranks: ProcessGroup,
    journal: Journal | None,
) -> None:
    """Calibrate the selection, and swap it in. `record` is completed and attached."""
    candidates, steps, cache = selection.layers, recipe.block_tuning_steps, recipe.kv_cache
    check_weights([] if is_paged(model) else candidates)  # else each block checks its own
    if cache:
        kv_cache.require_attentions(model)
    settings, modules = [c.settings for c in candidates], [c.module for c in candidates]
    folds = any(s.smoothing.fold or s.smoothing.fold_rotation or s.fold_batchnorm for s in settings)
    follows_drift = steps > 0 or any(each.weights.sequential for each in settings)
    keeps_calls = bool(folds or cache or steps)  # these run the whole model again
    needs_identity = journal is not None or ranks.size > 1  # to tell that two runs are the same
    sequences = RoutedSequences(model, modules, recipe.expert_tokens == "all")
    refuse_if_rewritten = watch_weights(model, modules)

    with (
        inference(model),
        full_precision(),
        closing(Calls(batches, sequences, ranks, keeps_calls, hashed=needs_identity)) as calls,
    ):
        run = calls.identity(record) if needs_identity else {}
        if journal:
            journal.begin(run)
        with norms_merged(candidates, calls) as norms:
            work = partial(calibrate_or_resume, ranks=ranks, journal=journal, tuning_steps=steps)
            results = over_blocks(work, calls, candidates, follows_drift)
            folded = Folded.merged(result.folded for result in results)
            folded.check(calls)
            cache_scales = calibrate_cache(cache, calls, folded, ranks) if cache else {}
        refuse_if_rewritten(calls.run_first)
    if ranks.rank and is_paged(model):
        return

    # Until here, the model is still the float one.
    solved = {name: layer for result in results for name, layer in result.layers.items()}
    selection = without_unreached(selection, solved, recipe)
    merged = tuple(name for name, module in model.named_modules() if module in norms)
    layers = {layer.module: solved[layer.name] for layer in selection.layers}
    embeddings = quantized_embeddings(selection.tables, layers)
    apply(folded.edits)
    swap_layers(model, layers | embeddings | {norm: nn.Identity() for norm in norms})
    attach_record(model, record)
    if cache:
        kv_cache.quantize_caches(model, cache, cache_scales)
    skipped = tuple(selection.skipped)
    amend_record(model, skipped=skipped, folded_norms=merged, signature=calls.signature())


def _calibrated_copy(model: nn.Module, batches: Batches, recipe: Recipe) -> nn.Module:
    """A quantized copy of the model, for a trial. It shares the model's float tensors."""
    calibrate(twin := twin_of(model), batches, recipe, is_trial=True)
    return twin


def _measure(
    model: nn.Module, reference: nn.Module, held_out: Batches, ranks: ProcessGroup
) -> Evaluation | None:
    """Record the distance from float, and any warning about it. The ranks share the batches."""
    team = ALONE if is_paged(reference) else ranks  # when streaming, only rank 0 has the layers
    if ranks.rank != team.rank:
        return None
    own = list(collected(reference, held_out))[team.rank :: team.size]
    with warnings_kept() as messages:
        distance = measure_held_out(model, reference, own, team.gather)
    add_warnings(model, *messages)
    return distance
