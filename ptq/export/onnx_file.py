"""`export_onnx`: trace, expand the layers, write, verify, and only then put the file in place."""

import os
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import onnx_ir as ir
import onnx_ir.passes.common as passes
import torch
from torch import nn

import ptq
from ptq.equivalence import Verdict, verify
from ptq.equivalence.graph import mark
from ptq.equivalence.targets import Target, target_named
from ptq.errors import PtqError, listing
from ptq.export import limits
from ptq.export.qdq_nodes import expand_placeholders
from ptq.export.state import require
from ptq.export.tracing import trace
from ptq.files import PathLike, check_file_destination, staged
from ptq.layers import QuantLayer, quant_layers
from ptq.progress import log
from ptq.running.batches import Batch, as_batch
from ptq.running.patching import inference
from ptq.running.resizing import resized
from ptq.sources import past

_MOST_BYTES = 2**31 - 2**26  # protobuf's limit, less room for the nodes


def export_onnx(
    model: nn.Module,
    batch: Any,
    path: PathLike,
    target: str = "onnxruntime",
    *,
    with_past: bool = False,
) -> Verdict:
    """Write a QDQ ONNX graph with dynamic batch and sequence axes, and return its verdict.

    `batch` is one example of the model's inputs. `with_past` gives a decoder past keys and values.
    Weights past 2 GB go into a second file, `path` with `.data` added. If an equivalence check
    fails, this raises `VerificationError` and leaves `path` as it was.
    """
    return export_verified(model, [as_batch(batch)], Path(path).expanduser(), target, with_past)


def export_verified(
    model: nn.Module, batches: list[Batch], path: Path, target: str, with_past: bool = False
) -> Verdict:
    """Trace on the first batch, and verify on all of them."""
    check_file_destination(path)
    _check_model(model, target_named(target))
    with staged(path) as new:
        log.info("Tracing the model")
        data = _write(_build(model, batches[0], target_named(target), with_past), new)
        verdict = require(verify(model, batches, onnx=new), path)
        if data.exists():  # an old graph must never be left beside new weights
            path.resolve().unlink(missing_ok=True)
            os.replace(data, path.resolve().with_name(data.name))
    return verdict


def _write(model: ir.Model, path: Path) -> Path:
    """Returns where the weights are if they needed a file of their own."""
    tensors = (value.const_value for value in model.graph.initializers.values())
    large = sum(tensor.nbytes for tensor in tensors if tensor is not None) > _MOST_BYTES
    data = path.with_name(f"{path.name}.data")
    ir.save(model, path, format="protobuf", external_data=data.name if large else None)
    return data


def _check_model(model: nn.Module, target: Target) -> None:
    layers = quant_layers(model)
    limits.refuse_experts(model)
    exportable = (torch.float32, torch.float16)
    if odd := [name for name, layer in layers.items() if layer.float_dtype not in exportable]:
        raise PtqError(
            f"ONNX Runtime cannot run {layers[odd[0]].float_dtype} ({listing(odd, 3)}). Export in "
            "float32, which keeps every code and scale: --dtype float32, or model.float()"
        )
    problems = limits.by_problem(model, partial(_problems, target))
    formats = {name: layer.record.weights.format for name, layer in layers.items()}
    if not target.mixes_in_a_graph and len(set(formats.values())) > 1:
        problems["INT8 and FP8 in one graph"] = [n for n, f in formats.items() if f == "int8"]
    limits.refuse_any(target.name, f"{target.recipe} or int8", problems)


def _problems(target: Target, layer: QuantLayer) -> Iterator[str]:
    record = layer.record
    for format in {record.inputs.format, record.weights.format, record.output_format}:
        if format and not target.stored_as(format):
            yield f"the format {format}"
    if record.inputs.format != record.weights.format and not target.mixes_in_a_layer:
        yield "inputs and weights in different formats"
    if layer.weight_zero_point is not None and not target.zero_points:
        yield "a zero point"


def _build(model: nn.Module, batch: Batch, target: Target, with_past: bool) -> ir.Model:
    layers = quant_layers(model)
    with inference(model), ExitStack() as stack:
        if with_past:
            ids, _ = past.tokens_of(model, batch)
            stack.enter_context(past.with_past(model))
            # Batch, past and new tokens all differ in size, so that no two are taken for one axis.
            ids = resized(resized(ids, 0, 2), 1, 8)
            mask = torch.ones_like(ids)
            batch = past.step(ids, mask, 5, 8, past.present_of(model, ids, mask))
        onnx_model, calls = trace(model, layers, batch)
        present = expand_placeholders(onnx_model, layers, target)
    mark(onnx_model, target, unused=[call for call in calls if call not in present])
    passes.NameFixPass()(onnx_model)
    onnx_model.producer_name, onnx_model.producer_version = "ptq", ptq.__version__
    return onnx_model
