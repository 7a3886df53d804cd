"""`export_onnx`: trace, expand the layers, write, verify, and only then put the file in place."""

from pathlib import Path
from typing import Any

import onnx_ir as ir
import onnx_ir.passes.common as passes
import torch
from torch import nn

import ptq
from ptq.equivalence import Verdict, verify
from ptq.equivalence.graph import mark_unused
from ptq.errors import PtqError, VerificationError, listing
from ptq.export.qdq_nodes import expand_placeholders
from ptq.export.tracing import trace
from ptq.files import PathLike, check_writable, staged
from ptq.layers import quant_layers
from ptq.progress import log
from ptq.running.batches import Batch, as_batch
from ptq.running.patching import inference
from ptq.sources.provenance import size_in_bytes

TARGETS = ("onnxruntime",)
_MOST_BYTES = 2**31 - 2**26  # protobuf's limit, less room for the nodes


def export_onnx(
    model: nn.Module, batch: Any, path: PathLike, target: str = "onnxruntime"
) -> Verdict:
    """Write a QDQ ONNX graph with dynamic batch and sequence axes, and return its verdict.

    `batch` is one example of the model's inputs. If an equivalence check fails, this raises
    `VerificationError` and leaves `path` as it was.
    """
    return export_verified(model, [as_batch(batch)], Path(path).expanduser(), target)


def export_verified(model: nn.Module, batches: list[Batch], path: Path, target: str) -> Verdict:
    """Trace on the first batch, and verify on all of them."""
    check_request(path, target)
    _check_model(model)
    with staged(path) as new:
        log.info("Tracing the model")
        ir.save(_build(model, batches[0]), new, format="protobuf")
        verdict = verify(model, batches, onnx=new)
        if not verdict.ok:
            message = f"the export is not equivalent to the model, so {path} was not written"
            raise VerificationError(f"{message}: {verdict}", verdict)
    return verdict


def check_request(path: Path, target: str) -> None:
    if target not in TARGETS:
        raise PtqError(f"the target {target!r} is not one of: {', '.join(TARGETS)}")
    if path.is_dir():
        raise PtqError(f"{path} is a folder. Name the file to write, such as {path / 'model.onnx'}")
    if (path.parent / "ptq.json").exists() and path.exists() and path.suffix != ".onnx":
        raise PtqError(f"will not overwrite {path}, which belongs to a checkpoint")
    check_writable(path)


def _check_model(model: nn.Module) -> None:
    layers = quant_layers(model)
    exportable = (torch.float32, torch.float16)
    if odd := [name for name, layer in layers.items() if layer.float_dtype not in exportable]:
        raise PtqError(
            f"ONNX Runtime cannot run {layers[odd[0]].float_dtype} ({listing(odd, 3)}). Export in "
            "float32, which keeps every code and scale: --dtype float32, or model.float()"
        )
    if (size := size_in_bytes(model)) > _MOST_BYTES:
        raise PtqError(f"the model is {size / 1e9:.1f} GB, and one ONNX file holds at most 2 GB")


def _build(model: nn.Module, batch: Batch) -> ir.Model:
    layers = quant_layers(model)
    with inference(model):
        onnx_model, calls = trace(model, layers, batch)
        present = expand_placeholders(onnx_model, layers)
    mark_unused(onnx_model, [call for call in calls if call not in present])
    passes.NameFixPass()(onnx_model)
    onnx_model.producer_name, onnx_model.producer_version = "ptq", ptq.__version__
    return onnx_model
