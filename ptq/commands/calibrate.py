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
) -> Result:
    """Calibrate a model on some data, quantize it, and write a checkpoint."""
    resolved, out = ptq.Recipe.load(recipe, changes or ()), out or shared.default_out(recipe)
    from ptq.calibrate.journal import journal_for
    from ptq.calibrate.ranks import ALONE, launched_ranks
    from ptq.calibrate.whole_model import quantize_together
    from ptq.checkpoint import check_destination
    from ptq.commands import opening, results, splitting
    from ptq.execution import paging, patching
    from ptq.layers.records import amend_record
    from ptq.measure.diagnosis import measure_held_out
    from ptq.models.diffusion import is_denoiser

    options, data = opening.streaming_if(True, shared.model), shared.data
    with warnings_kept() as messages, ExitStack() as stack:
        with launched_ranks(options.torch_device()) as ranks:
            if not ranks.rank:
                check_destination(out, opening.input_files(options, data))
            journal = None if ranks.rank else stack.enter_context(journal_for(out))
            model = opening.open_float_model(options, data)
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
                held = list(split.held_out.batches(reference))[team.rank :: team.size]
                distance = measure_held_out(model, reference, held, team.gather)
        if ranks.rank:
            return {}
        amend_record(model, warnings=tuple(messages))
        return (
            results.saved(model, options, out)
            | split.counts()
            | {
                "fed": feeding.fields(model, split.used),
                "distance": distance and asdict(distance),
                "streamed": paging.is_paged(model),
                "resumed": bool(journal and journal.resumed),
                "ranks": ranks.size,
            }
        )
