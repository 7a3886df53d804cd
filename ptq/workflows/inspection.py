"""`ptq inspect`."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from math import prod
from pathlib import Path
from typing import Any

import torch

from ptq import kernels
from ptq.calibrate.selection import select_layers
from ptq.checkpoint.manifest import check_files, read_manifest
from ptq.checkpoint.reading import tensor_names
from ptq.layers import swap_layers
from ptq.layers.base import demands
from ptq.layers.experts import unstacked
from ptq.layers.geometry import Geometry
from ptq.layers.records import LayerRecord, Skipped
from ptq.recipe import Recipe
from ptq.sources.models import ModelOptions, load_float_model


def inspect_checkpoint(folder: Path, device: torch.device) -> dict[str, Any]:
    manifest = read_manifest(folder)
    check_files(folder, manifest)
    tensors = tensor_names(folder, manifest)
    asymmetric = [name for name in manifest.layers if f"{name}.weight_zero_point" in tensors]
    return {
        "checkpoint": str(folder),
        "format_version": manifest.format_version,
        "source": manifest.provenance.source,
        "recipe": manifest.recipe,
        **_layers(manifest.layers, device, asymmetric),
        **coverage([record.geometry for record in manifest.layers.values()], manifest.skipped),
        "folding": folding(manifest.layers.values(), manifest.folded_norms),
        "float_bytes": manifest.provenance.float_bytes,
        "quantized_bytes": sum(file.bytes for file in manifest.tensor_files.values()),
    }


def inspect_plan(options: ModelOptions, recipe: Recipe) -> dict[str, Any]:
    """What the recipe would do to the model."""
    model = load_float_model(options)
    swap_layers(model, unstacked(model))
    layers, skipped = select_layers(model, recipe)
    records = {
        c.name: LayerRecord(
            geometry=c.geometry, weights=c.settings.weights, inputs=c.settings.inputs
        )
        for c in layers
    }
    listed = _layers(records, options.torch_device(), asymmetric=())
    for row, layer in zip(listed["layers"], layers, strict=True):
        row["alpha"] = None if (alpha := layer.settings.smoothing.alpha) == "none" else alpha
    return {
        "source": options.model,
        "recipe": recipe.model_dump(mode="json"),
        **listed,
        **coverage([layer.geometry for layer in layers], skipped),
    }


def coverage(quantized: Sequence[Geometry], skipped: Sequence[Skipped]) -> dict[str, Any]:
    weights = sum(prod(geometry.shape) for geometry in quantized)
    return {
        "layers_quantized": len(quantized),
        "weights_share": weights / max(1, weights + sum(layer.weights for layer in skipped)),
        "skipped": [layer.model_dump() for layer in skipped],
    }


def folding(layers: Iterable[LayerRecord], norms: Sequence[str]) -> dict[str, int] | None:
    smoothed = [r.statistics for r in layers if r.statistics and r.statistics.alpha is not None]
    folded = sum(statistics.folded_into is not None for statistics in smoothed)
    counts = {"folded": folded, "explicit": len(smoothed) - folded, "batchnorms": len(norms)}
    return counts if folded or norms else None


def kernel_summary(paths: Iterable[kernels.Path]) -> list[dict[str, Any]]:
    return [path._asdict() | {"layers": count} for path, count in Counter(paths).items()]


def _layers(
    records: Mapping[str, LayerRecord], device: torch.device, asymmetric: Sequence[str]
) -> dict[str, Any]:
    paths = {n: kernels.path_for(device, *demands(r, n in asymmetric)) for n, r in records.items()}
    rows = [
        {
            "name": name,
            "op": record.geometry.op,
            "shape": list(record.geometry.shape),
            "weights": record.weights.model_dump(),
            "inputs": record.inputs.model_dump(),
            "alpha": record.statistics and record.statistics.alpha,
            "folded_into": record.statistics and record.statistics.folded_into,
            "kernel": paths[name].kernel,
            "kernel_reason": paths[name].reason,
        }
        for name, record in records.items()
    ]
    return {"layers": rows, "kernels": kernel_summary(paths.values())}
