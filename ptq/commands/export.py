"""`ptq export`: write a checkpoint in a runtime's format, and verify the result."""

from pathlib import Path
from typing import Annotated

from typer import Option

from ptq.commands import options as o
from ptq.commands import tables, verify
from ptq.commands.harness import Result
from ptq.errors import PtqError
from ptq.files import data_file
from ptq.outputs import EXPORTS, Output, record_in


def text(result: Result) -> str:
    wrote = f"Wrote {result['out']} ({tables.size(result['bytes'])})."
    loader = f" Load it with Optimum's {result['loader']}." if "loader" in result else ""
    matches = f"It matches the checkpoint: {len(result['layers'])} checks passed."
    return "\n".join([wrote + loader, matches, *verify.details(result)])


@o.command(text, o.OPTIONAL_MODEL, o.DATA_TO_CHECK, o.STREAMING)
def main(
    shared: o.Shared,
    folder: o.Checkpoint,
    out: Annotated[Path, Option(help="The file or folder to write", metavar="PATH")],
    format: Annotated[str, Option(help=f"One of {', '.join(EXPORTS)}")] = "onnx",
    target: Annotated[
        str | None, Option(help="For ONNX: onnxruntime (default), iree, migraphx or tensorrt")
    ] = None,
    shape: Annotated[
        list[str] | None,
        Option(
            help="For ONNX: as in input_ids=1,128. A word is a dynamic axis", metavar="NAME=AXES"
        ),
    ] = None,
    with_past: Annotated[
        bool, Option("--with-past", help="For ONNX: take and return past keys and values")
    ] = False,
    kv_cache: Annotated[
        bool, Option("--kv-cache", help="For compressed-tensors: scale an FP8 cache on --data")
    ] = False,
    overwrite: o.Overwrite = False,
) -> Result:
    """Export a checkpoint for a runtime. The result appears only if it verifies."""
    if format not in EXPORTS:
        raise PtqError(f"the format {format!r} is not one of: {', '.join(EXPORTS)}")
    if format != "onnx" and (target or with_past or shape):
        raise PtqError("--shape, --target and --with-past go with --format onnx")
    if kv_cache and not (format == "compressed-tensors" and shared.optional_data):
        raise PtqError("--kv-cache goes with --format compressed-tensors and --data")
    from ptq.commands import opening, results
    from ptq.export.formats import FORMATS, Request
    from ptq.export.onnx.trace.axes import parse_shapes
    from ptq.export.onnx.writing import OnnxOptions
    from ptq.export.optimum.tasks import task_of
    from ptq.targets import onnx_target

    exporter, runtime = FORMATS[format], onnx_target(target or "onnxruntime")
    for_onnx = OnnxOptions(runtime, with_past, parse_shapes(shape or ()))
    inputs = opening.input_files(shared.model, shared.optional_data, folder)
    output = Output(out, EXPORTS[format], overwrite).checked(inputs)

    options = opening.streaming_if(exporter.streams, shared.model)
    model = opening.open_checkpoint(folder, options)
    batches = opening.check_batches(model, folder, shared) if exporter.traces or kv_cache else []
    own_dtype = options.torch_dtype() is not None
    verdict = exporter.write(model, Request(output, batches, for_onnx, own_dtype))
    record = record_in(out)
    files = [out / name for name in record.files] if record else [out, data_file(out)]
    fields = results.verdict_fields(folder, model, verdict, out if format == "onnx" else None)
    fields |= {"loader": task_of(model).loader} if format == "optimum" else {}
    return fields | {
        "format": format,
        "out": str(out),
        "target": runtime.name if format == "onnx" else None,
        "bytes": sum(file.stat().st_size for file in files if file.is_file()),
    }
