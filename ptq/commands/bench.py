"""`ptq bench`: time a checkpoint against float."""

from typing import Annotated

from typer import Option

import ptq
from ptq.commands import options as o
from ptq.commands import tables
from ptq.commands.harness import Result


def text(result: Result) -> str:
    rows = [["Work", "Batch", "Mode", "Float ms", "QOp ms", "Speed-up"]]
    for row in result["timings"]:
        work = "generation, per token" if row["work"] == "generation" else row["work"]
        figures = (row[key] for key in ("float_ms", "qop_ms", "speedup"))
        cells = ["failed" if figure is None else f"{figure:.2f}" for figure in figures]
        rows.append(
            [work, str(row["batch_size"]), "compiled" if row["compiled"] else "eager", *cells]
        )
    tokens = f", {result['seq_len']} tokens" if result["seq_len"] else ""
    where = f"{result['device']}, {result['threads']} threads, {result['dtype']}{tokens}"
    return f"{tables.table([['Timed on', where], *tables.kernels(result)])}\n\n{tables.table(rows)}"


@o.command(text, o.OPTIONAL_MODEL)
def main(
    shared: o.Shared,
    folder: o.Checkpoint,
    batch_size: Annotated[
        list[int] | None, Option(help="Repeat it for several. Default: 1 and 8", min=1)
    ] = None,
    seq_len: Annotated[
        int | None, Option(help="Tokens in a prompt. Default: as calibrated", min=1)
    ] = None,
    no_compile: Annotated[bool, Option("--no-compile", help="Time eager mode only")] = False,
    fast_accum: Annotated[
        bool, Option("--fast-accum", help="Let FP8 hardware sum with fewer bits")
    ] = False,
) -> Result:
    """Time a checkpoint in QOp against float on this machine, eager and compiled."""
    from ptq.commands import opening, results
    from ptq.measure.benchmark import against_float

    model = ptq.set_mode(
        opening.open_checkpoint(folder, shared.model), "qop", fast_accum=fast_accum
    )
    example = opening.seeded_batch(model, folder, seed=0)
    found = against_float(model, example, batch_size or (1, 8), seq_len, compiles=not no_compile)
    return {"checkpoint": str(folder), "kernels": results.kernels_of(model)} | found
