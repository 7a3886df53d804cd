"""`ptq verify` and `ptq export`."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import nn

from ptq.equivalence import Verdict, verify
from ptq.export.onnx_file import check_request, export_verified
from ptq.layers import quant_layers
from ptq.sources.models import ModelOptions
from ptq.sources.sampling import DataOptions
from ptq.workflows.inspection import kernel_summary
from ptq.workflows.opening import check_batches, open_checkpoint


def verify_checkpoint(
    folder: Path, onnx: Path | None, options: ModelOptions, data: DataOptions | None, seed: int
) -> dict[str, Any]:
    model = open_checkpoint(folder, options)
    verdict = verify(model, check_batches(model, folder, options, data, seed), onnx)
    return {"checkpoint": str(folder), "onnx": onnx and str(onnx), **_fields(model, verdict)}


def export_checkpoint(
    folder: Path, out: Path, target: str, options: ModelOptions, data: DataOptions | None, seed: int
) -> dict[str, Any]:
    check_request(out, target)
    model = open_checkpoint(folder, options)
    verdict = export_verified(model, check_batches(model, folder, options, data, seed), out, target)
    written = {"onnx": str(out), "target": target, "bytes": out.stat().st_size}
    return {"checkpoint": str(folder), **written, **_fields(model, verdict)}


def _fields(model: nn.Module, verdict: Verdict) -> dict[str, Any]:
    return {
        "ok": verdict.ok,
        "layers": [asdict(record) for record in verdict.layers],
        "kernels": kernel_summary(layer._path() for layer in quant_layers(model).values()),
    }
