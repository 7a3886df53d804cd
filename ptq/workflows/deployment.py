"""`ptq verify`, `ptq export`, `ptq import` and `ptq report`."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import onnx_ir as ir
from torch import nn

from ptq import export
from ptq.checkpoint import check_destination
from ptq.diagnosis import inputs_measured
from ptq.equivalence import Verdict, verify
from ptq.equivalence.interface import Interface
from ptq.equivalence.targets import target_named
from ptq.errors import PtqError
from ptq.export import quant_params, vllm
from ptq.export.axes import parse_shapes
from ptq.export.onnx_file import OnnxOptions, data_file, export_verified
from ptq.export.state import check_folder_destination
from ptq.files import check_file_destination
from ptq.importing import import_quant_params
from ptq.layers import quant_layers
from ptq.layers.records import amend_record, record_of
from ptq.report import write_report
from ptq.running.batches import as_batch, call
from ptq.running.patching import inference
from ptq.running.signature import record_signature
from ptq.sources.data import read_samples
from ptq.sources.models import ModelOptions, load_float_model
from ptq.sources.sampling import DataOptions
from ptq.workflows.calibration import finish
from ptq.workflows.inspection import kernel_summary
from ptq.workflows.opening import check_batches, input_files, open_checkpoint, processor_loader

FORMATS = ("onnx", "compressed-tensors", "quant-params", "comfyui")


@dataclass(frozen=True)
class ExportOptions:
    format: str
    target: str | None
    with_past: bool
    kv_cache: bool
    shapes: Sequence[str]

    def for_onnx(self) -> OnnxOptions:
        target = target_named(self.target or "onnxruntime")
        return OnnxOptions(target, self.with_past, parse_shapes(self.shapes))

    def check(self, has_data: bool) -> None:
        if self.format not in FORMATS:
            raise PtqError(f"the format {self.format!r} is not one of: {', '.join(FORMATS)}")
        if self.format != "onnx" and (self.target or self.with_past or self.shapes):
            raise PtqError("--shape, --target and --with-past go with --format onnx")
        if self.kv_cache and not (self.format == "compressed-tensors" and has_data):
            raise PtqError("--kv-cache goes with --format compressed-tensors and --data")
        self.for_onnx()


def verify_checkpoint(
    folder: Path,
    onnx: Path | None,
    provider: str | None,
    options: ModelOptions,
    data: DataOptions | None,
    seed: int,
) -> dict[str, Any]:
    model = open_checkpoint(folder, _streaming_if(onnx is None, options))
    batches = check_batches(model, folder, options, data, seed)
    verdict = verify(model, batches, onnx, provider=provider)
    return {"checkpoint": str(folder), "onnx": onnx and str(onnx), **_fields(model, verdict, onnx)}


def export_checkpoint(
    folder: Path,
    out: Path,
    asked: ExportOptions,
    options: ModelOptions,
    data: DataOptions | None,
    seed: int,
) -> dict[str, Any]:
    asked.check(data is not None)
    inputs = input_files(options, data, folder)
    if asked.format in ("onnx", "comfyui"):
        check_file_destination(out, inputs)
    else:
        is_export = quant_params.is_export if asked.format == "quant-params" else vllm.is_export
        check_folder_destination(out, is_export, inputs)
    options = _streaming_if(asked.format == "compressed-tensors", options)
    model, target = open_checkpoint(folder, options), None
    if asked.format == "onnx":
        batches = check_batches(model, folder, options, data, seed)
        target = asked.for_onnx().target.name
        verdict = export_verified(model, batches, out, asked.for_onnx())
    elif asked.format == "compressed-tensors":
        kv_cache = check_batches(model, folder, options, data, seed) if asked.kv_cache else None
        verdict = export.export_compressed_tensors(model, out, kv_cache=kv_cache)
    else:
        write = export.export_comfyui if asked.format == "comfyui" else export.export_quant_params
        verdict = write(model, out)
    files = [*out.iterdir()] if out.is_dir() else [out, data_file(out)]
    return {
        "checkpoint": str(folder),
        "format": asked.format,
        "out": str(out),
        "onnx": target and str(out),
        "target": target,
        "bytes": sum(file.stat().st_size for file in files if file.is_file()),
        **_fields(model, verdict, out if target else None),
    }


def report_checkpoint(
    folder: Path,
    out: Path,
    onnx: Path | None,
    options: ModelOptions,
    data: DataOptions | None,
    seed: int,
) -> dict[str, Any]:
    graph = [] if onnx is None else [onnx.expanduser(), data_file(onnx.expanduser())]
    check_file_destination(out, chain(graph, input_files(options, data, folder)))
    model, batches = open_checkpoint(folder, options), None
    if data is not None or record_of(model).signature is not None:
        batches = check_batches(model, folder, options, data, seed)
    if data is not None and batches:
        with inference(model), inputs_measured(model):
            for batch in batches:
                call(model, batch)
    verdict = write_report(model, out, batches, onnx)
    return {"checkpoint": str(folder), "report": str(out), "ok": verdict is None or verdict.ok}


def import_checkpoint(
    source: Path, out: Path, options: ModelOptions, data: DataOptions | None, skip: bool
) -> dict[str, Any]:
    check_destination(out, input_files(options, data))
    model = import_quant_params(source, load_float_model(options), skip_unsupported=skip)
    example = getattr(model, "dummy_inputs", None)
    if data is not None:
        processor = processor_loader(model, getattr(model, "name_or_path", None), options)
        example = next(iter(read_samples(model, processor, data, 2).batches(model)))
    if example and (data or getattr(model, "main_input_name", None) in example):
        signature = record_signature(model, as_batch(example))
        amend_record(model, signature=signature)
    return finish(model, None, options, out)


def _streaming_if(possible: bool, options: ModelOptions) -> ModelOptions:
    if options.low_memory and not possible:
        raise PtqError("--low-memory works for the per-layer check and for compressed-tensors only")
    return replace(options, low_memory=options.low_memory or (None if possible else False))


def _fields(model: nn.Module, verdict: Verdict, onnx: Path | None) -> dict[str, Any]:
    interface = onnx and Interface.of(ir.load(onnx.expanduser(), format="protobuf"))
    return {
        "shapes": interface and interface.shapes,
        "conditions": interface and interface.in_words(),
        "iree": verdict.iree and asdict(verdict.iree),
        "ok": verdict.ok,
        "layers": [asdict(record) for record in verdict.layers],
        "kernels": kernel_summary(layer._path() for layer in quant_layers(model).values()),
    }
