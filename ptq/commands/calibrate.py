"""`ptq calibrate`: quantize a float model on some data, and write a checkpoint."""

from contextlib import ExitStack
from dataclasses import asdict

import ptq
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
    resolved, path = ptq.Recipe.load(recipe, changes or ()), out or shared.default_out(recipe)
    from ptq.calibrate.walk.journal import journal_for
    from ptq.calibrate.walk.ranks import ALONE, launched_ranks
    from ptq.calibrate.whole_model import quantize_together
    from ptq.checkpoint.manifest import FILE_WARNING
    from ptq.commands import opening, results, splitting
    from ptq.execution import paging, patching
    from ptq.layers.records import amend_record, record_of
    from ptq.measure.diagnosis import measure_held_out
    from ptq.models.diffusion import is_denoiser

    options, data = opening.streaming_if(True, shared.model), shared.data
    output = opening.new_checkpoint(path, overwrite, options, data, recipe)
    with ExitStack() as stack:
        with launched_ranks(options.torch_device()) as ranks:
            journal = None if ranks.rank else stack.enter_context(journal_for(path))
            with warnings_kept() as about_files:
                model = opening.open_float_model(options, data)
                if out is None:
                    opening.refuse_another_models(output, model)
                # One prompt is enough for a denoiser, since it gives dozens of calls.
                held_out = 1 if is_denoiser(model) else min(_HELD_OUT, data.samples)
                split = splitting.split_samples(model, options, data, held_out, share=8)
            reference, streamed = patching.twin_of(model), paging.is_paged(model)
            if journal:
                stack.enter_context(journal.cleared_unless_worth_resuming(streamed))
            quantize_together(model, split.used.batches(reference), resolved, ranks, journal)
            # The ranks share the held-out samples, unless only rank 0 has kept the layers.
            team = ALONE if streamed else ranks
            if ranks.rank == team.rank:
                held = list(split.held_out.scored_batches(reference))[team.rank :: team.size]
                with warnings_kept() as about_distance:
                    distance = measure_held_out(model, reference, held, team.gather)
        if ranks.rank:
            return {}
        stored = (*record_of(model).warnings, *about_distance, *[FILE_WARNING] * bool(about_files))
        amend_record(model, warnings=tuple(dict.fromkeys(stored)))
        return (
            results.saved(model, options, output)
            | split.counts()
            | {
                "fed": feeding.fields(model, split.used),
                "distance": distance and asdict(distance),
                "streamed": paging.is_paged(model),
                "resumed": bool(journal and journal.resumed),
                "ranks": ranks.size,
            }
        )
