"""`ptq tune`: quantize a float model within an accuracy budget."""

from dataclasses import asdict, replace
from typing import Annotated, Any

from typer import Option

import ptq
from ptq.commands import options as o
from ptq.commands import tables
from ptq.commands.harness import Result
from ptq.errors import listing

# A language model needs fewer held-out samples, since a window of text is hundreds of predictions.
_HELD_OUT_WINDOWS, _HELD_OUT_SAMPLES = 24, 384


def text(result: Result) -> str:
    rows = [["Calibrated on", f"{result['samples']} samples"]]
    for place, label in (("dynamic", "Moved to dynamic"), ("float", "Moved to float")):
        names = result[f"{place}_layers"]
        some = f": {listing(names, 3)}" if names else ""
        share = f"{result[f'{place}_share']:.1%} of the recipe's weights"
        rows.append([label, f"{len(names)} layers, {share}{some}"])
    rows += [*tables.coverage(result), ["Checkpoint", result["checkpoint"]]]
    rows.append(["Recipe", result["recipe_file"]])
    what, key = ("KL", "max_kl") if result["max_drop"] is None else ("drop", "max_drop")
    outcome = "Within the budget:" if result["ok"] else "Budget NOT met. The closest result has"
    return (
        f"{tables.table(rows)}\n\n{tables.metrics(result['evaluation'])}\n\n"
        f"{outcome} {what} {result['measured']:.4g} against {result[key]:g}, "
        f"on {result['evaluation']['samples']} held-out samples."
    )


@o.command(text, o.MODEL, o.DATA, o.LABELS)
def main(
    shared: o.Shared,
    max_kl: Annotated[float | None, Option(help="The budget, as KL from float")] = None,
    max_drop: Annotated[
        float | None, Option(help="Or as a fraction of float's accuracy or perplexity")
    ] = None,
    recipe: o.RecipeName = o.DEFAULT_RECIPE,
    changes: o.Changes = None,
    out: o.Out = None,
    held_out: o.HeldOut = None,
    logits: o.Logits = None,
) -> Result:
    """Move the fewest weights to dynamic scales or float that meet a budget. Exits 1 if none do."""
    resolved = ptq.Recipe.load(recipe, changes or ())
    from ptq.checkpoint.writing import RECIPE_FILE, check_destination
    from ptq.commands import opening, results, splitting
    from ptq.models.hugging_face import is_causal_language_model
    from ptq.tuning.budget import check_budget

    options, data = shared.model, replace(shared.data, labelled=max_drop is not None)
    check_budget(max_kl, max_drop)
    out = out or shared.default_out(recipe, "-tuned")
    check_destination(out, opening.input_files(options, data))
    model = opening.open_float_model(options, data)
    usual = _HELD_OUT_WINDOWS if is_causal_language_model(model) else _HELD_OUT_SAMPLES
    split = splitting.split_samples(model, options, data, held_out or usual, share=2, insist=True)
    size = max(1, min(split.held_out.batch_size, len(split.held_out) // 3))
    held = replace(split.held_out, batch_size=size).batches(model)
    budget: dict[str, Any] = {"max_kl": max_kl, "max_drop": max_drop}
    tuning = ptq.tune(
        model, split.used.batches(model), resolved, held_out=held, logits=logits, **budget
    )
    fields = {key: value for key, value in asdict(tuning).items() if key != "recipe"}
    saved = results.saved(model, options, out) | split.counts()
    return saved | budget | fields | {"recipe_file": str(out / RECIPE_FILE)}
