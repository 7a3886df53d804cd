"""`ptq export`: write a checkpoint in a runtime's format, and verify the result."""

import shlex
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from ptq.commands import options as o
from ptq.commands import tables, verify
from ptq.commands.harness import Result
from ptq.errors import PtqError
from ptq.files import data_file
from ptq.outputs import EXPORTS, VMFB, Output, graph_of, is_gguf, onnx_kind, record_in

if TYPE_CHECKING:
    from ptq.targets import Target

_RELEASE = {
    "oldest": "It loads in {title} {release} and later.",
    "checked": "Such exports were checked with {title} {release}. Older releases were not tried.",
    "read": "It follows the rules of {title} {release}, as read in its source or manual. "
    "Older releases may not load it.",
}


def text(result: Result) -> str:
    wrote = f"Wrote {result['out']} ({tables.size(result['bytes'])})."
    if result["onnx"] not in (None, result["out"]):
        wrote += f" It was compiled from {result['onnx']}, which the GPU does not need."
    if "loader" in result:
        wrote += f" Load it with Optimum's {result['loader']} (checked with optimum-onnx 0.1)."
    matches = f"It matches the checkpoint: {len(result['layers'])} checks passed."
    if judged := [each["check"] for each in result["layers"] if each["name"] == "llama.cpp"]:
        matches += f" llama.cpp has loaded it, and gives the same {' and '.join(judged)}."
    release = _RELEASE[result["runtime"]["evidence"]].format(**result["runtime"])
    release += f" There it {tables.gpus(result['gpus'])}." if result.get("gpus") else ""
    return "\n".join([wrote, matches, _distance(result), release, *verify.details(result)])


def _distance(result: Result) -> str:
    if not result["distance"]:
        command = f"ptq eval {shlex.quote(result['checkpoint'])} --data DATA"
        return f"Its distance from float was not measured. To measure it: {command}"
    before = f", before {' and '.join(result['changed_by'])}" if result["changed_by"] else ""
    found = tables.distance(result["distance"])
    return f"From float, when the checkpoint was made{before}: {found}."


def _destination(format: str | None, named: str | None, own: str | None) -> tuple[str, "Target"]:
    """The format to write, and the target that it is for. `own` is the checkpoint's target."""
    from ptq.targets import ONNXRUNTIME, TARGETS

    name = named or own or ONNXRUNTIME.name
    if name not in TARGETS and (named or not format):
        raise PtqError(f"the target {name!r} is not one of: {', '.join(TARGETS)}")
    format = format or TARGETS[name].export
    readers = {t.name: t for t in TARGETS.values() if t.export == format}
    readers = readers or {ONNXRUNTIME.name: ONNXRUNTIME}  # Optimum's folder is no target's default
    if named and named not in readers:
        raise PtqError(
            f"--target {named} reads {TARGETS[named].export}, and --format {format} is for "
            f"{', '.join(readers)}. Leave one of the two out."
        )
    return format, readers.get(name) or next(iter(readers.values()))


@o.command(text, o.OPTIONAL_MODEL, o.DATA_TO_CHECK, o.STREAMING)
def main(
    shared: o.Shared,
    folder: o.Checkpoint,
    out: Annotated[
        Path, Option(help="The file or folder to write. For iree, also a .vmfb", metavar="PATH")
    ],
    format: Annotated[
        str | None, Option(help=f"One of {', '.join(EXPORTS)}. Default: the target's")
    ] = None,
    target: Annotated[
        str | None,
        Option(
            help="What will run it: onnxruntime, iree, migraphx, tensorrt, vllm, llama.cpp, "
            "comfyui or sharktank. Default: calibrate's --target, else onnxruntime"
        ),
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
    last_token: Annotated[
        bool, Option("--last-token", help="With --with-past: score only the last token")
    ] = False,
    kv_cache: Annotated[
        bool, Option("--kv-cache", help="For compressed-tensors: scale an FP8 cache on --data")
    ] = False,
    template: Annotated[
        Path | None,
        Option(help="For GGUF: the float model, from llama.cpp's converter", metavar="F16.gguf"),
    ] = None,
    overwrite: o.Overwrite = False,
) -> Result:
    """Export a checkpoint for a runtime. The result appears only if it verifies."""
    if format is not None and format not in EXPORTS:
        raise PtqError(f"the format {format!r} is not one of: {', '.join(EXPORTS)}")
    import torch

    from ptq.checkpoint.manifest import read_manifest
    from ptq.commands import opening, results
    from ptq.export.formats import FORMATS, Request
    from ptq.export.onnx.iree.binary import require_compiler
    from ptq.export.onnx.releases import oldest_release
    from ptq.export.onnx.trace.axes import parse_shapes
    from ptq.export.onnx.writing import OnnxOptions
    from ptq.export.optimum.tasks import task_of
    from ptq.targets import IREE, ONNXRUNTIME, OnnxTarget

    manifest = read_manifest(folder)
    format = format or ("gguf" if is_gguf(out) and not target else None)
    format, runtime = _destination(format, target, manifest.target)
    this = f"and this export is {format}, for {runtime.title}"
    if format != "onnx" and (with_past or shape or last_token):
        raise PtqError(f"--last-token, --shape and --with-past go with --format onnx, {this}")
    if template and format != "gguf":
        raise PtqError(f"--template goes with a .gguf file, {this}")
    if kv_cache and not (format == "compressed-tensors" and shared.optional_data):
        raise PtqError("--kv-cache goes with --format compressed-tensors and --data")
    exporter, graph_for = (
        FORMATS[format],
        runtime if isinstance(runtime, OnnxTarget) else ONNXRUNTIME,
    )
    own_dtype = (dtype := shared.model.torch_dtype()) is not None
    options = opening.streaming_if(exporter.streams, shared.model)
    half: bool | torch.dtype = not own_dtype
    if runtime is IREE and dtype == torch.bfloat16:  # its inputs and outputs stay in float32
        options, half = replace(options, dtype="float32"), torch.bfloat16
    shapes = parse_shapes(shape or ())
    for_onnx = OnnxOptions(graph_for, with_past, shapes, last_token=last_token, half=half)
    kind = onnx_kind(out) if format == "onnx" else EXPORTS[format]
    graph = graph_of(out) if kind == VMFB else out
    inputs = opening.input_files(shared.model, shared.optional_data, folder)
    output = Output(out, kind, overwrite).checked(inputs)
    if exporter.traces:
        opening.prepare_to_check_graphs(folder)
    if kind == VMFB:
        require_compiler(output, graph_for)

    # With a template, --model is the float model to check it against.
    own = replace(options, model=None) if template and manifest.architecture else options
    model = opening.open_checkpoint(folder, opening.widened_if(exporter.traces, folder, own))
    batches = opening.check_batches(model, folder, shared) if exporter.traces or kv_cache else []
    float_model = partial(opening.open_source, folder, options)
    request = Request(output, batches, for_onnx, own_dtype, template, float_model)
    verdict = exporter.write(model, request)
    record = record_in(out)
    files = [out / name for name in record.files] if record else [out, data_file(out)]
    graphs = [file for file in files if file == out or file.suffix == ".onnx"]
    fields = results.verdict_fields(folder, model, verdict, graph if format == "onnx" else None)
    fields |= {"loader": task_of(model).loader} if format == "optimum" else {}
    fields |= {"gpus": results.gpu_counts(model)} if format == "compressed-tensors" else {}
    distance = manifest.distance or {}
    return fields | {
        "format": format,
        "out": str(out),
        "target": runtime.name,
        "bytes": sum(file.stat().st_size for file in files if file.is_file()),
        "distance": {k: int(v) if k.endswith("samples") else v for k, v in distance.items()}
        or None,
        "changed_by": ["--dtype"] * own_dtype + ["--kv-cache"] * kv_cache,
        "runtime": {
            "title": runtime.title,
            "release": runtime.release or oldest_release(*graphs),
            "evidence": runtime.evidence,
        },
    }
