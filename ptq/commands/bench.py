"""`ptq bench`: time a checkpoint against float."""

from pathlib import Path
from typing import Annotated

from typer import Option

from ptq.commands import options as o
from ptq.commands import tables
from ptq.commands.harness import Result
from ptq.errors import PtqError


def text(result: Result) -> str:
    onnx, tokens = result["onnx"], f", {result['seq_len']} tokens" if result["seq_len"] else ""
    rows = [["Work", "Batch", "Mode", "Float ms", "File ms" if onnx else "QOp ms", "Speed-up"]]
    for row in result["timings"]:
        work = "generation, per token" if row["work"] == "generation" else row["work"]
        figures = (row[key] for key in ("float_ms", "qop_ms", "speedup"))
        cells = ["failed" if figure is None else f"{figure:.2f}" for figure in figures]
        mode = "ONNX Runtime" if onnx else "compiled" if row["compiled"] else "eager"
        rows.append([work, str(row["batch_size"]), mode, *cells])
    threads = f"{result['threads'] or 'default'} threads"
    summary = [["Timed on", f"{result['device']}, {threads}, {result['dtype']}{tokens}"]]
    if onnx:
        sizes = (tables.size(result[key]) for key in ("float_bytes", "onnx_bytes"))
        summary.append(["Size", " -> ".join(sizes)])
    return f"{tables.table(summary + tables.kernels(result))}\n\n{tables.table(rows)}"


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
    onnx: Annotated[
        Path | None, Option(help="Time this export in ONNX Runtime, against the float export")
    ] = None,
) -> Result:
    """Time a checkpoint in QOp, or its ONNX export, against float on this machine."""
    if onnx and fast_accum:
        raise PtqError("--fast-accum is for QOp in PyTorch, and does not apply to --onnx")
    from ptq.commands import opening, results
    from ptq.execution.batches import named_inputs
    from ptq.execution.limits import require_within_limits
    from ptq.execution.patching import inference
    from ptq.layers import set_mode
    from ptq.measure.benchmark import against_float, with_tokens

    options = opening.widened_if(onnx is not None, folder, shared.model)
    model, sizes = opening.open_checkpoint(folder, options), batch_size or (1, 8)
    example = opening.seeded_batch(model, folder, seed=0)
    inputs = named_inputs(model, example)
    largest = {(name, 0): max(sizes) for name, tensor in inputs.items() if tensor.dim()}
    with inference(model):
        require_within_limits(
            model, example, largest | ({("input_ids", 1): seq_len} if seq_len else {})
        )
    example = example if seq_len is None else with_tokens(model, example, seq_len)
    head = {"checkpoint": str(folder), "onnx": onnx and str(onnx)}
    if onnx:
        from ptq.export.onnx.speed import against_float_export

        return (
            head | {"kernels": []} | against_float_export(model, onnx.expanduser(), example, sizes)
        )
    set_mode(model, "qop", fast_accum=fast_accum)
    found = against_float(model, example, sizes, compiles=not no_compile)
    return head | {"kernels": results.kernels_of(model)} | found
