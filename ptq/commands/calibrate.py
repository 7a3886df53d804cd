"""`ptq calibrate`: quantize a float model on some data, and write a checkpoint."""

from contextlib import ExitStack
from dataclasses import asdict

from ptq.commands import feeding, tables
from ptq.commands import options as o
from ptq.commands.harness import Result
from ptq.errors import warnings_kept

_HELD_OUT = 8


def text(result: Result) -> str:
    blind = [["Vision tower", "stayed in float, as the data has no pictures"]]
    return tables.table(
        [
            ["Calibrated on", feeding.counts(result["fed"])],
            *feeding.rows(result["fed"]),
            *(blind if result["fed"]["pictures"] == 0 else []),
            *tables.coverage(result),
            ["From float", tables.distance(result["distance"])],
            ["Checkpoint", result["checkpoint"]],
        ]
    )


@o.command(text, o.MODEL, o.DATA, o.STREAMING, on_ranks=True)
def main(
    shared: o.Shared,
    recipe: o.RecipeName = o.DEFAULT_RECIPE,
    changes: o.Changes = None,
    out: o.Out = None,
    overwrite: o.Overwrite = False,
) -> Result:
    """Calibrate a model on some data, quantize it, and write a checkpoint."""
    from ptq.recipe import Recipe

    resolved, path = Recipe.load(recipe, changes or ()), out or shared.default_out(recipe)
    from ptq.calibrate.held_out import split_samples
    from ptq.calibrate.pipeline import run_pipeline
    from ptq.calibrate.walk.journal import journal_for
    from ptq.calibrate.walk.ranks import launched_ranks
    from ptq.checkpoint.manifest import FILE_WARNING
    from ptq.commands import opening, results
    from ptq.execution import paging, patching
    from ptq.layers.records import add_warnings
    from ptq.models.diffusion import is_denoiser

    options, data = opening.streaming_if(True, shared.model), shared.data
    output = opening.new_checkpoint(path, overwrite, options, data, recipe)
    with ExitStack() as stack:
        with launched_ranks(options.torch_device()) as ranks:
            journal = None if ranks.rank else stack.enter_context(journal_for(path))
            with warnings_kept() as loading_warnings:
                model = opening.open_float_model(options, data)
                if out is None:
                    opening.refuse_another_models(output, model)
                # One prompt is enough for a denoiser, since it gives dozens of calls.
                held_out = 1 if is_denoiser(model) else min(_HELD_OUT, data.samples)
                read = opening.sample_reader(model, options, data)
                split = split_samples(read, data, held_out, share=8)
            if journal:
                stack.enter_context(journal.cleared_unless_worth_resuming(paging.is_paged(model)))
            source = patching.twin_of(model)  # a denoiser's batches come from running it in float
            batches, held = split.used.batches(source), split.held_out.scored_batches(source)
            outcome = run_pipeline(model, batches, resolved, held, ranks=ranks, journal=journal)
        if ranks.rank:
            return {}
        if loading_warnings:  # these may name private paths, so store only that there were some
            add_warnings(model, FILE_WARNING)
        return (
            results.saved(model, options, output)
            | split.counts()
            | {
                "fed": feeding.fields(model, split.used),
                "distance": outcome.distance and asdict(outcome.distance),
                "streamed": paging.is_paged(model),
                "resumed": bool(journal and journal.resumed),
                "ranks": ranks.size,
            }
        )
