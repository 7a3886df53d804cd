"""`ptq tune`: quantize a float model within an accuracy budget."""

import re
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Annotated, Any

from pydantic import ByteSize, TypeAdapter, ValidationError
from typer import Option

from ptq.commands import options as o
from ptq.commands import tables
from ptq.commands.harness import Result
from ptq.errors import PtqError, listing

# A language model needs fewer held-out samples, since a window of text is hundreds of predictions.
_HELD_OUT_WINDOWS, _HELD_OUT_SAMPLES = 24, 384


def text(result: Result) -> str:
    rows = [["Calibrated on", f"{result['samples']} samples"]]
    for place, label in (("dynamic", "dynamic"), ("eight_bit", "8 bits"), ("float", "float")):
        names = result[f"{place}_layers"]
        some = f": {listing(names, 3)}" if names else ""
        share = f"{result[f'{place}_share']:.1%} of the recipe's weights"
        if names or place == "float":
            rows.append([f"Moved to {label}", f"{len(names)} layers, {share}{some}"])
    rows += [*tables.coverage(result), ["Checkpoint", result["checkpoint"]]]
    rows.append(["Recipe", result["recipe_file"]])
    if result["max_size"] is None:
        what, key = ("KL", "max_kl") if result["max_drop"] is None else ("drop", "max_drop")
        samples = f"on {result['evaluation']['samples']} held-out samples"
        figures = f"{what} {result['measured']:.4g} against {result[key]:g}, {samples}"
    else:
        figures = (
            f"size {tables.size(result['measured'])} against {tables.size(result['max_size'])}"
        )
    outcome = "Within the budget:" if result["ok"] else "Budget NOT met. The closest result has"
    return f"{tables.table(rows)}\n\n{tables.metrics(result['evaluation'])}\n\n{outcome} {figures}."


def _bytes(size: str | None) -> int | None:
    if size is None:
        return None
    if re.fullmatch(r"[\d.]+\s*[a-zA-Z]*", size.strip()):  # pydantic would read 1,5GB as 1 byte
        with suppress(ValidationError):
            return int(TypeAdapter(ByteSize).validate_python(size))
    raise PtqError(f"--max-size takes a size such as 800MB or 1.5GB; got {size!r}")


@o.command(text, o.MODEL, o.DATA, o.LABELS)
def main(
    shared: o.Shared,
    max_kl: Annotated[float | None, Option(help="The budget, as KL from float")] = None,
    max_drop: Annotated[
        float | None, Option(help="Or as a fraction of float's accuracy or perplexity")
    ] = None,
    max_size: Annotated[
        str | None, Option(help="Or as the checkpoint's size, such as 1.5GB", metavar="SIZE")
    ] = None,
    recipe: o.RecipeName = o.DEFAULT_RECIPE,
    changes: o.Changes = None,
    out: o.Out = None,
    held_out: o.HeldOut = None,
    logits: o.Logits = None,
    overwrite: o.Overwrite = False,
) -> Result:
    """Move layers to dynamic scales, 8 bits or float, to meet a budget. Exits 1 if it is missed."""
    from ptq.recipe import Recipe

    resolved = Recipe.load(recipe, changes or ())
    from ptq.calibrate.held_out import split_samples
    from ptq.calibrate.pipeline import tune
    from ptq.calibrate.refine.mixed_precision import Budget
    from ptq.checkpoint.writing import RECIPE_FILE
    from ptq.commands import opening, results
    from ptq.measure.evaluation import require_finite
    from ptq.models.hugging_face import is_causal_language_model

    options, data = shared.model, replace(shared.data, labelled=max_drop is not None)
    budget: dict[str, Any] = {"max_kl": max_kl, "max_drop": max_drop, "max_size": _bytes(max_size)}
    Budget(**budget)  # refuse a bad one before the model is loaded
    path = out or shared.default_out(recipe, "-tuned")
    output = opening.new_checkpoint(path, overwrite, options, data, recipe)
    model = opening.open_float_model(options, data)
    if out is None:
        opening.refuse_another_models(output, model)
    usual = _HELD_OUT_WINDOWS if is_causal_language_model(model) else _HELD_OUT_SAMPLES
    read = opening.sample_reader(model, options, data)
    split = split_samples(read, data, held_out or usual, share=2, insist=True)
    size = max(1, min(split.held_out.batch_size, len(split.held_out) // 3))
    held = replace(split.held_out, batch_size=size).scored_batches(model)
    tuning = tune(
        model, split.used.batches(model), resolved, held_out=held, logits=logits, **budget
    )
    require_finite(tuning.evaluation)
    fields = {key: value for key, value in asdict(tuning).items() if key != "recipe"}
    saved = results.saved(model, options, output) | split.counts()
    return saved | budget | fields | {"recipe_file": str(path / RECIPE_FILE)}
