"""The fields that several commands' results share."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import nn

from ptq import kernels
from ptq.calibrate.serving import gpu_counts
from ptq.checkpoint.writing import write_checkpoint
from ptq.equivalence import Verdict
from ptq.layers import parts_of, quant_layers
from ptq.layers.embedding import embedding_records
from ptq.layers.records import (
    LayerRecord,
    QuantizedAttention,
    Skipped,
    amend_record,
    mean_bits,
    record_of,
)
from ptq.models.loading import ModelOptions
from ptq.models.provenance import size_in_bytes
from ptq.numerics.ggml_types import GGML_TYPES
from ptq.outputs import Output
from ptq.progress import log


def saved(model: nn.Module, options: ModelOptions, out: Output) -> dict[str, Any]:
    """Write the checkpoint, and return the fields that describe it."""
    record = record_of(model)
    if options.names_function:
        provenance = record.provenance.model_copy(update={"source": None, "from_function": True})
        amend_record(model, provenance=provenance)
    log.info(f"Writing {out.path}")
    write_checkpoint(model, out)
    layers = [layer.record for layer in quant_layers(model).values()]
    return {
        "checkpoint": str(out.path),
        **coverage([*layers, *embedding_records(model).values()], record.skipped),
        "attention": attention_fields(record.attention),
        "folding": folding(layers, record.folded_norms),
        "gpus": gpu_counts(model) if (record.recipe or {}).get("server") == "vllm" else None,
        "float_bytes": record.provenance.float_bytes,
        "quantized_bytes": size_in_bytes(model),
    }


def coverage(quantized: Collection[LayerRecord], skipped: Sequence[Skipped]) -> dict[str, Any]:
    """The fields that say how much of the model is quantized, and which layers are not."""
    weights = sum(record.own_weights for record in quantized)
    counts = sum((Counter({r.weights.format: r.own_weights}) for r in quantized), Counter[str]())
    return {
        "layers_quantized": len(quantized),
        "weights_share": weights / max(1, weights + sum(layer.weights for layer in skipped)),
        "bits_per_weight": mean_bits(quantized),
        "types": {name: counts[name] / weights for name in GGML_TYPES if counts[name]},
        "skipped": [layer.model_dump() for layer in skipped],
    }


def attention_fields(record: QuantizedAttention | None) -> dict[str, Any] | None:
    """Which modules' attention is quantized, and which is not. None if the recipe has none."""
    if record is None:
        return None
    modules = list(record.modules)
    return {"format": record.spec.format, "modules": modules, "in_float": record.in_float}


def folding(layers: Iterable[LayerRecord], norms: Sequence[str]) -> dict[str, int] | None:
    """Count folded and explicit multipliers, and merged BatchNorms. None if nothing was folded."""
    smoothed = [r.statistics for r in layers if r.statistics and r.statistics.alpha is not None]
    folded = sum(statistics.folded_into is not None for statistics in smoothed)
    counts = {"folded": folded, "explicit": len(smoothed) - folded, "batchnorms": len(norms)}
    return counts if folded or norms else None


def kernels_of(model: nn.Module) -> list[dict[str, Any]]:
    return kernel_summary(parts_of(layer).kernel() for layer in quant_layers(model).values())


def kernel_summary(choices: Iterable[kernels.Choice]) -> list[dict[str, Any]]:
    """One entry for each distinct kernel and reason, with its number of layers."""
    return [choice._asdict() | {"layers": count} for choice, count in Counter(choices).items()]


def verdict_fields(
    folder: Path, model: nn.Module, verdict: Verdict, onnx: Path | None
) -> dict[str, Any]:
    """The fields that report the equivalence checks, for `ptq verify` and `ptq export`."""
    from ptq.export.onnx.interface import Interface  # ONNX is slow to import

    interface = onnx and Interface.of_file(onnx)
    return {
        "checkpoint": str(folder),
        "onnx": onnx and str(onnx),
        "shapes": interface and interface.shapes,
        "conditions": interface and interface.in_words(),
        "iree": verdict.iree and asdict(verdict.iree),
        "ok": verdict.ok,
        "layers": [asdict(record) for record in verdict.layers],
        "skipped_checks": [asdict(skip) for skip in verdict.skipped],
        "kernels": kernels_of(model),
    }
