"""`ptq tune`: quantize a float model within an accuracy budget."""

import re
from contextlib import suppress
from typing import Annotated

from pydantic import ByteSize, TypeAdapter, ValidationError
from typer import Option

from ptq.commands import options as o
from ptq.commands import quantizing, tables
from ptq.commands.harness import Result
from ptq.errors import PtqError


def text(result: Result) -> str:
    rows = [*quantizing.rows(result), ["Checkpoint", result["checkpoint"]]]
    rows += [["Next", result["next"]]] * result["ok"]
    if result["max_size"] is None:
        figures = f"{result['limit']}, on {result['evaluation']['samples']} held-out samples"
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


@o.command(text, o.MODEL, o.DATA, o.LABELS, o.OWN_SAMPLES, o.STREAMING, on_ranks=True)
def main(
    shared: o.Shared,
    max_kl: Annotated[float | None, Option(help="The budget, as KL from float")] = None,
    min_cosine: Annotated[float | None, Option(help="Or as an embedding's cosine")] = None,
    max_score_error: Annotated[
        float | None, Option(help="Or as a single score's error, in standard deviations")
    ] = None,
    max_drop: Annotated[
        float | None, Option(help="Or as a fraction of float's accuracy, F1 or perplexity")
    ] = None,
    max_size: Annotated[
        str | None, Option(help="Or as the checkpoint's size, such as 1.5GB", metavar="SIZE")
    ] = None,
    target: o.TargetName = None,
    bits: o.Bits = None,
    recipe: o.RecipeName = None,
    changes: o.Changes = None,
    out: o.Out = None,
    held_out: o.HeldOut = None,
    logits: o.Logits = None,
    overwrite: o.Overwrite = False,
) -> Result:
    """Calibrate, with a budget in the place of the recipe's ceiling. Exits 1 if it is missed."""
    from ptq.calibrate.refine.budget import Budget

    budget = Budget(max_kl, max_drop, _bytes(max_size), min_cosine, max_score_error)
    job = quantizing.Job(recipe, changes, target, bits, out, overwrite, budget, held_out, logits)
    return quantizing.run(shared, job)
