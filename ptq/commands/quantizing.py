"""What `calibrate` and `tune` share: from the options to a checkpoint, and the words for it."""

import shlex
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ptq.commands import feeding, tables
from ptq.commands import options as o
from ptq.commands.harness import Result
from ptq.errors import PtqError, warnings_kept
from ptq.outputs import EXPORTS

if TYPE_CHECKING:
    from ptq.calibrate.refine.budget import Budget
    from ptq.targets import Target

# tune measures on all of these. A window of text is hundreds of predictions, so it needs fewer.
_TUNING_WINDOWS, _TUNING_SAMPLES = 24, 384


@dataclass(frozen=True)
class Job:
    recipe: str | None
    changes: list[str] | None
    target: str | None
    bits: int | None
    out: Path | None
    overwrite: bool
    budget: "Budget | None" = None
    held_out: int | None = None
    logits: str | None = None


def run(shared: o.Shared, job: Job) -> Result:
    """Quantize the model, and write its checkpoint. Only rank 0 has a result."""
    from ptq.targets import LLAMA_CPP, target_of
    from ptq.targets.choosing import (
        bits_of,
        chosen_recipe,
        recipe_name,
        target_named,
    )

    target = target_named(job.target)
    has_size = bool(job.budget and job.budget.max_size is not None)
    name = recipe_name(target, job.bits, has_size) if job.recipe is None else job.recipe
    recipe = chosen_recipe(name, target, job.bits, job.changes or ())
    from ptq.calibrate.pipeline import run_pipeline, tuning_of
    from ptq.calibrate.walk.journal import journal_for
    from ptq.calibrate.walk.ranks import launched_ranks
    from ptq.checkpoint.manifest import FILE_WARNING
    from ptq.checkpoint.writing import RECIPE_FILE
    from ptq.commands import opening, results
    from ptq.commands.own_data import Writing
    from ptq.execution.batches import is_graph
    from ptq.execution.paging import is_paged
    from ptq.layers.records import add_warnings
    from ptq.models.gguf_metadata import check_exportable

    path = job.out or shared.default_out(name, "-tuned" if job.budget else "")
    options = opening.streaming_if(True, shared.model)
    output = opening.new_checkpoint(path, job.overwrite, options, shared.optional_data, name)
    with ExitStack() as stack:
        with launched_ranks(options.torch_device()) as ranks:
            journal = None if ranks.rank else stack.enter_context(journal_for(path))
            with warnings_kept() as loading_warnings:
                model = opening.open_float_model(options, shared.optional_data)
                if job.out is None:
                    opening.refuse_another_models(output, model)
                given = shared.optional_data and _split(model, options, shared, job)
            if given and is_graph(model):
                from ptq.models.graphs.proof import require_same_as_its_file

                require_same_as_its_file(model, given[0].used.batches(model)[0])
            if target_of(recipe) is LLAMA_CPP:  # before the model spends minutes writing samples
                check_exportable(model)
            if journal:
                stack.enter_context(journal.cleared_unless_worth_resuming(is_paged(model)))
            writing = Writing(model, options, shared, ranks, journal)
            if given:
                split, data = given
                batches, own = writing.added_to(split.used, recipe)
            else:
                split, own = writing.in_place_of_data()
                batches, data = split.used.batches(model), split.measuring_data(model, None, 0)
            outcome = run_pipeline(model, batches, recipe, data, target, job.budget, ranks, journal)
        if ranks.rank:
            return {}
        if loading_warnings:  # these may name private paths, so store only that there were some
            add_warnings(model, FILE_WARNING)
        result = results.saved(model, options, output) | split.counts()
    if job.budget:
        tuning = tuning_of(model, job.budget, outcome)
        result |= vars(job.budget) | vars(tuning) | {"evaluation": asdict(tuning.evaluation)}
        del result["recipe"]
        if (bits := bits_of(outcome.recipe)) != bits_of(recipe) and not result["types"]:  # to fit
            name = recipe_name(target or target_of(recipe), bits)
    repairs = outcome.repairs if outcome.repairs and outcome.repairs.changes else None
    flags = ["--model", str(options.model)] if options.names_function else []
    runtime, more = (target, []) if target else _likely_export(model, target_of(recipe))
    return result | {
        "recipe_name": name,
        "recipe_file": str(path / RECIPE_FILE),
        "target": target and target.name,
        "fed": feeding.fields(model, split.used),
        "own_samples": own._asdict(),
        "distance": outcome.distance and asdict(outcome.distance),
        "limit": outcome.limit,
        "repairs": repairs and asdict(repairs),
        "streamed": is_paged(model),
        "resumed": bool(journal and journal.resumed),
        "ranks": ranks.size,
        "next": _export_command(path, runtime, flags + more),
    }


def _split(model: Any, options: Any, shared: o.Shared, job: Job) -> tuple[Any, Any]:
    """The samples, split into calibration's and others, and the data to measure on."""
    from ptq.calibrate.held_out import MeasuringData, split_samples
    from ptq.calibrate.refine.judge import FEWEST_SAMPLES, FEWEST_SEQUENCES
    from ptq.commands.opening import sample_reader
    from ptq.execution.labels import labelled
    from ptq.models.decoding import writes_text
    from ptq.models.diffusion import is_denoiser
    from ptq.models.hugging_face import is_causal_language_model, is_transformers_model

    data = replace(shared.data, labelled=bool(job.budget and job.budget.max_drop is not None))
    read = sample_reader(model, options, data)
    if is_denoiser(model):  # one prompt gives dozens of calls
        count, further = job.held_out or 1, None
    elif job.budget:
        usual = _TUNING_WINDOWS if is_causal_language_model(model) else _TUNING_SAMPLES
        count, further = job.held_out or usual, None
    else:
        writes = is_causal_language_model(model) or (
            is_transformers_model(model) and writes_text(model)
        )
        count, further = FEWEST_SEQUENCES if writes else FEWEST_SAMPLES, read
    split = split_samples(read, data, count, share=2 if job.budget else 8, insist=True)
    if not job.budget:
        return split, split.measuring_data(model, further, data.samples + count)
    if not split.held_out.items:
        raise PtqError(f"a budget needs samples to hold out, and {data.data} has none to spare")
    held = labelled(model, split.held_out.scored_batches(model))
    return split, MeasuringData(list(held), logits=job.logits)


def _likely_export(model: Any, server: "Target | None") -> tuple["Target | None", list[str]]:
    """For a checkpoint with no target: the one that its recipe is for, or ONNX, and the flags."""
    from ptq.models.diffusion import is_denoiser
    from ptq.models.hugging_face import is_causal_language_model

    suits = {
        "vllm": is_causal_language_model(model) and model.can_generate(),
        "comfyui": is_denoiser(model),
    }
    if server and suits.get(server.name, server.export == "gguf"):
        return server, ["--target", server.name]
    return None, []


def _export_command(checkpoint: Path, target: "Target | None", flags: list[str]) -> str:
    suffixes = EXPORTS[target.export if target else "onnx"].suffixes
    folder = str(checkpoint if checkpoint.name not in ("", "..") else checkpoint.resolve())
    folder = f"./{folder}" if folder.startswith("-") else folder
    out = folder + (suffixes[0] if suffixes else f"-{target and target.name}")
    return shlex.join(["ptq", "export", folder, *flags, "--out", out])


def rows(result: Result) -> list[list[str]]:
    """The summary's rows, from what was fed to what was written."""
    blind = [["Vision tower", "stayed in float, as the data has no pictures"]]
    for_target = f", for {result['target']}" if result["target"] else ""
    repaired = []
    if repairs := result["repairs"]:
        repaired = [["As written", repairs["before"]]]
        repaired += [["Changed", change] for change in repairs["changes"]]
        added = repairs["added_bytes"]
        cost = f"{tables.size(added)} more" if added > 0 else "no more bytes"
        repaired.append(["Cost", f"{cost}. {result['recipe_file']} has the changes"])
    return [
        ["Recipe", result["recipe_name"] + for_target],
        ["Calibrated on", feeding.counts(result["fed"])],
        *feeding.own_rows(result["own_samples"]),
        *feeding.rows(result["fed"]),
        *(blind if result["fed"]["pictures"] == 0 else []),
        *repaired,
        *tables.coverage(result),
    ]
