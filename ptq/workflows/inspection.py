"""`ptq inspect`."""

from collections.abc import Iterable, Sequence
from math import prod
from pathlib import Path
from typing import Any

from ptq.calibrate.selection import select_layers
from ptq.checkpoint.manifest import check_files, read_manifest
from ptq.layers.geometry import Geometry
from ptq.layers.records import LayerRecord, Skipped
from ptq.recipe import InputSpec, Recipe, WeightSpec
from ptq.sources.models import ModelOptions, load_float_model


def inspect_checkpoint(folder: Path) -> dict[str, Any]:
    manifest = read_manifest(folder)
    check_files(folder, manifest)
    return {
        "checkpoint": str(folder),
        "format_version": manifest.format_version,
        "source": manifest.provenance.source,
        "recipe": manifest.recipe,
        "layers": [
            _layer(name, r.geometry, r.weights, r.inputs, r.statistics and r.statistics.alpha)
            | {"folded_into": r.statistics and r.statistics.folded_into}
            for name, r in manifest.layers.items()
        ],
        **coverage([record.geometry for record in manifest.layers.values()], manifest.skipped),
        "folding": folding(manifest.layers.values(), manifest.folded_norms),
        "float_bytes": manifest.provenance.float_bytes,
        "quantized_bytes": sum(file.bytes for file in manifest.tensor_files.values()),
    }


def inspect_plan(options: ModelOptions, recipe: Recipe) -> dict[str, Any]:
    """What the recipe would do to the model."""
    layers, skipped = select_layers(load_float_model(options), recipe)
    return {
        "source": options.model,
        "recipe": recipe.model_dump(mode="json"),
        "layers": [
            _layer(
                c.name,
                c.geometry,
                c.settings.weights,
                c.settings.inputs,
                c.settings.smoothing.alpha,
            )
            for c in layers
        ],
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


def _layer(
    name: str, geometry: Geometry, weights: WeightSpec, inputs: InputSpec, alpha: Any
) -> dict[str, Any]:
    return {
        "name": name,
        "op": geometry.op,
        "shape": list(geometry.shape),
        "weights": weights.model_dump(),
        "inputs": inputs.model_dump(),
        "alpha": None if alpha == "none" else alpha,
        "folded_into": None,
    }
