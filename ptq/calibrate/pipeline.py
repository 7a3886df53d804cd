"""The way from a float model to a quantized one, for Python and for every command.

run_pipeline           calibrate, measure, repair while past the limit, apply
  Solver               one recipe's layers, apart from the model (in solver.py)
    over_blocks        the loop over the model's blocks (in walk/blocks.py)
      calibrate_block  observe, transform, solve, tune (in per_block.py)
  solved_in_a_mix      for llama.cpp, a draft first chooses each layer's type (in refine/mixing.py)
  Judge                the distance from float (in refine/judge.py)
  Repairer             rank the layers, and try moves (in refine/repairing.py)
"""

from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from torch import Tensor, nn

from ptq.calibrate.exports import exports_of, require_accepted
from ptq.calibrate.held_out import MeasuringData, by_part, given_data, split_batches
from ptq.calibrate.refine.budget import Budget, Tuning
from ptq.calibrate.refine.judge import Incomparable, Judge, Trial, worst_trial
from ptq.calibrate.refine.mixing import require_mixable, solved_in_a_mix
from ptq.calibrate.refine.outcome import Repairs, described, past_the_ceiling, repairs_made
from ptq.calibrate.refine.repairing import Repairer, cautious, size_with
from ptq.calibrate.selection import require_float_model, select_layers, warn_of_float_weights
from ptq.calibrate.solution import Solution
from ptq.calibrate.solver import Solver
from ptq.calibrate.transform.proof import require_unchanged_by
from ptq.calibrate.walk.journal import Journal
from ptq.calibrate.walk.ranks import ALONE, ProcessGroup
from ptq.errors import warn, warnings_kept
from ptq.execution.batches import Batches, require_module
from ptq.execution.paging import is_paged
from ptq.execution.placement import placed
from ptq.execution.precision import without_autocast
from ptq.layers.geometry import of_fixed_geometry, stock_class
from ptq.layers.records import ModelRecord, amend_record, attach_record
from ptq.layers.rewrites import rewritten, settle
from ptq.layers.swap import Model, float_originals, swapped
from ptq.measure.ceiling import standing
from ptq.measure.estimates import Evaluation
from ptq.measure.evaluation import require_finite
from ptq.models.gguf_metadata import bytes_beyond_tensors, check_exportable
from ptq.models.provenance import fingerprint, provenance_of, size_in_bytes
from ptq.numerics.ggml_types import GGML_TYPES
from ptq.progress import log
from ptq.recipe import Recipe, RecipeLike
from ptq.targets import LLAMA_CPP, Target, target_of
from ptq.targets.choosing import chosen_recipe, in_fewer_bits, recipe_name, target_named


def quantize(
    model: Model,
    batches: Batches,
    recipe: RecipeLike | None = None,
    *,
    target: str | None = None,
    bits: int | None = None,
    held_out: Batches | None = None,
    own_samples: int = 0,
) -> Model:
    """Calibrate on `batches` and swap in quantized layers. Returns the same model, in QDQ mode.

    `batches` is an iterable of tensors, of tuples or lists (positional arguments), of mappings
    (keyword arguments) or of (input, label) pairs; or else a function that takes the model and runs
    it, and may be called more than once. `recipe` is a built-in name, a YAML file, a dict or a
    `Recipe`. Without one, `target` and `bits` choose it, and without those it is fp8-mi300.

    The result is measured on `held_out`, or else on some of `batches`. If it is past the recipe's
    `quality`, it is repaired, with a warning that says how, or else a `VerificationError` is
    raised. If this raises, the model is as it was.

    A causal language model writes `own_samples` further samples, so that the result also suits
    other kinds of text than those in `batches`.
    """
    runtime = target_named(target)
    resolved = chosen_recipe(recipe, runtime, bits)
    data = given_data(model, held_out)
    if own_samples != 0:
        from ptq.calibrate.own_batches import with_own_samples  # the readers of data load slowly

        batches, data = with_own_samples(model, batches, data, own_samples)
    outcome = run_pipeline(model, batches, resolved, data, runtime)
    if outcome.repairs:
        warn(described(outcome.repairs, outcome.distance))
    warn_of_float_weights(model)
    return model


def tune(
    model: nn.Module,
    batches: Batches,
    recipe: RecipeLike | None = None,
    *,
    max_kl: float | None = None,
    max_drop: float | None = None,
    held_out: Batches | None = None,
    labels: Iterable[Tensor] | None = None,
    logits: str | None = None,
    max_size: int | None = None,
    min_cosine: float | None = None,
    max_score_error: float | None = None,
    target: str | None = None,
    bits: int | None = None,
) -> Tuning:
    """Quantize in place, with one budget in the place of the recipe's `quality`.

    For a limit on the distance, or for `max_drop`, a fraction of float's accuracy or perplexity, it
    moves as little as it can. For `max_size`, the bytes of the model's tensors, it gains as much as
    will fit. If the budget is missed, the model is the closest result.

    `held_out` defaults to the second half of `batches`. `labels` has one tensor for each held-out
    batch, and is otherwise as in `evaluate`.
    """
    budget = Budget(max_kl, max_drop, max_size, min_cosine, max_score_error)
    runtime = target_named(target)
    recipe = recipe_name(runtime, bits, max_size is not None) if recipe is None else recipe
    resolved = chosen_recipe(recipe, runtime, bits)
    batches, held = split_batches(model, batches, held_out, share=2, fewest=2, labels=labels)
    data = MeasuringData(held, logits=logits)
    outcome = run_pipeline(model, batches, resolved, data, runtime, budget)
    warn_of_float_weights(model)
    return tuning_of(model, budget, outcome)


class Outcome(NamedTuple):
    recipe: Recipe
    """The recipe that was applied, with any repairs."""
    distance: Evaluation | None
    """From float. None if it was not measured."""
    repairs: Repairs | None
    limit: str | None
    """The distance that comes nearest to its limit, and that limit, in words."""


def tuning_of(model: nn.Module, budget: Budget, outcome: Outcome) -> Tuning:
    recipe, distance, repairs, _ = outcome
    assert distance is not None
    size, moves = size_in_bytes(model), (repairs or Repairs()).moves
    if budget.max_size is not None:
        size += bytes_beyond_tensors(model) if _chooses_types(recipe, budget) else 0
        return Tuning(size <= budget.max_size, size, recipe, distance, **moves)
    ok = budget.standing(distance).value <= 1
    return Tuning(ok, budget.measured(distance), recipe, distance, **moves)


@without_autocast()
def run_pipeline(
    model: nn.Module,
    batches: Batches,
    recipe: Recipe,
    data: MeasuringData,
    target: Target | None = None,
    budget: Budget | None = None,
    ranks: ProcessGroup = ALONE,
    journal: Journal | None = None,
) -> Outcome:
    """Quantize the model in place, or raise and leave it as it was.

    All ranks have to pass the same batches and data, and only rank 0 has the journal. If the model
    is streamed, only rank 0's ends up quantized.
    """
    require_module(model)
    with warnings_kept() as messages, placed(model), swapped(model, float_originals(model)):
        runtime = target or target_of(recipe)
        stand_ins = rewritten(model, runtime.accepts if runtime else None, recipe.exclude)
        require_float_model(model)
        provenance, weights = provenance_of(model), list(model.parameters())
        with swapped(model, stand_ins), of_fixed_geometry(filter(stock_class, model.modules())):
            # 1. Select the layers, and read the batches.
            selection = select_layers(model, recipe, for_target=bool(target))
            if target:
                require_accepted(model, selection, recipe, target)
            require_mixable(model, recipe)
            if target_of(recipe) is LLAMA_CPP:
                check_exportable(model)
            provenance = provenance.model_copy(update={"fingerprint": fingerprint(weights)})
            keys, name = recipe.model_dump(mode="json"), target.name if target else None
            record = ModelRecord(recipe=keys, target=name, provenance=provenance)
            with closing(Solver(model, batches, selection, recipe, ranks, journal)) as solver:
                require_unchanged_by(stand_ins, solver.calls)

                # 2. Calibrate. The model stays in float.
                if recipe.mix or _chooses_types(recipe, budget):
                    most_bytes = budget.max_size if budget else None
                    solution = solved_in_a_mix(solver, recipe, record, most_bytes)
                else:
                    solution = solver.first(recipe, selection, record)

                # 3. Measure, and repair while the result is past the ceiling or the budget.
                distance, repairs = None, None
                if budget:
                    solution, distance, repairs = _within(budget, solver, solution, data, target)
                elif recipe.quality or data.held_out or data.function:
                    solution, distance, repairs = _gated(solver, solution, data, target)
                if repairs:
                    solver.check_folds(solution)

            # 4. Apply.
            if not (ranks.rank and is_paged(model)):
                record = record.model_copy(update={"signature": solver.calls.signature()})
                _apply(solution, record, distance, repairs)
    settle(model, stand_ins, edited={module for module, _ in solution.folded.edits})
    amend_record(model, warnings=tuple(messages))
    limit = budget.standing if budget else partial(standing, quality=recipe.quality)
    words = limit(distance).words if distance and (budget or recipe.quality) else None
    return Outcome(solution.recipe, distance, repairs, words)


def _chooses_types(recipe: Recipe, budget: Budget | None) -> bool:
    """Whether the budget is a GGUF file's size, which is met by a mix and not by repairs."""
    return bool(budget and budget.max_size is not None and recipe.weights.format in GGML_TYPES)


_Result = tuple[Solution, Evaluation | None, Repairs | None]


def _gated(solver: Solver, first: Solution, data: MeasuringData, target: Target | None) -> _Result:
    """The solution if it is within its recipe's ceiling, or else a repair that is. Or raise."""
    recipe, calls = first.recipe, solver.calls
    limit = partial(standing, quality=recipe.quality)
    judges = [Judge(part, own, limit, calls.ranks) for part, own in by_part(data, calls).items()]
    try:
        trial = worst_trial(judges, first)
    except Incomparable as error:
        if recipe.quality:
            raise
        warn(f"the distance from float is not measured: {error.why}")
        trial = None
    if trial is None:
        return first, None, None
    if recipe.quality:
        log.info(f"Measured {trial.standing.words}, on {trial.distance.counted()}")
    if recipe.quality is None or trial.standing.value <= 1:
        return first, require_finite(trial.distance), None
    targets = [target] if target else exports_of(first.selection, recipe)
    repairer = Repairer(solver, judges, trial, targets)
    best, moves = repairer.to_meet_ceiling()
    if best.standing.value > 1:
        raise past_the_ceiling(trial, best, target, targets)
    return best.solution, best.distance, repairs_made(repairer, best, moves)


def _within(
    budget: Budget, solver: Solver, first: Solution, data: MeasuringData, target: Target | None
) -> _Result:
    """The cheapest solution that meets the budget, or else the closest."""
    calls, target = solver.calls, target or target_of(first.recipe)
    data = replace(data, may_be_scores=budget.is_for_classes, passes_only_whole=True)
    judge = Judge(solver.model, data, budget.standing, calls.ranks)
    size = calls.ranks.from_first(lambda: size_with(first))
    most = None if _chooses_types(first.recipe, budget) else budget.max_size
    if size > (most or size) and (lower := in_fewer_bits(first.recipe, target)):
        log.info(f"The recipe takes {size:,} bytes. Trying 4 bits, without its overrides")
        smaller = solver.again(lower)
        first = smaller if calls.ranks.from_first(lambda: size_with(smaller)) < size else first
    trial: Trial = judge.measure(first, whole=True)  # type: ignore[assignment]
    best, repairs = trial, None
    if most is not None or cautious(trial.standing) > 1:
        repairer = Repairer(solver, [judge], trial, [target] if target else [])
        best, moves = repairer.to_meet_budget() if most is None else repairer.to_fill(most)
        repairs = repairs_made(repairer, best, moves)
        if best.distance.samples < trial.distance.samples:  # it stopped once it was past the budget
            best = judge.measure(best.solution, whole=True) or best
    # The budget stood in for the ceiling. Calibrating with this recipe must not repair it further.
    recipe = best.solution.recipe.model_copy(update={"quality": None})
    return replace(best.solution, recipe=recipe), require_finite(best.distance), repairs


def _apply(
    solution: Solution, record: ModelRecord, distance: Evaluation | None, repairs: Repairs | None
) -> None:
    model, floats = solution.model, repairs.moves["float_layers"] if repairs else ()
    merged = [name for name, m in model.named_modules() if m in solution.norms.values()]
    why = {"reason": "moved to float, to bring the model closer to it"}
    skipped = [
        s.model_copy(update=why) if s.name in floats else s for s in solution.selection.skipped
    ]
    attach_record(model, record)
    solution.apply()
    amend_record(
        model,
        recipe=solution.recipe.model_dump(mode="json"),
        skipped=tuple(skipped),
        folded_norms=tuple(merged),
        distance=distance and distance.figures(),
    )
