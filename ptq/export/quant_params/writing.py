"""quant_params.json and params.safetensors, as Brevitas writes them and AMD's sharktank reads."""

import json
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor, nn

from ptq.checkpoint.shards import write_tensors
from ptq.equivalence import Verdict
from ptq.equivalence.readback import check_equal
from ptq.equivalence.verdict import Findings
from ptq.export import features, state
from ptq.export.features import Feature
from ptq.files import PathLike
from ptq.layers import QuantLayer, parts_of, quant_layers
from ptq.layers.quant_params import ENTRIES_FILE, WEIGHTS_FILE, read_entry
from ptq.numerics.formats import FORMATS

_ACCEPTED = features.formats("e4m3fnuz", "e4m3fn", "e5m2", "e5m2fnuz", "int8")
_ACCEPTED |= {Feature.OTHER_OPERATOR, Feature.LONG_INTEGER_SUM}
_ACCEPTED |= {Feature.CHANNEL_SCALES, Feature.ZERO_POINT, Feature.MULTIPLIER, Feature.OUTPUT_SCALE}
_ACCEPTED |= {Feature.ADDED_BIAS, Feature.HALF_BIAS}


def export_quant_params(model: nn.Module, folder: PathLike) -> Verdict:
    """Write the two files, and check that they import to the same codes and scales."""
    folder, layers = Path(folder).expanduser(), quant_layers(model)
    integer = next(iter(layers.values())).record.weights.format == "int8"
    features.require(model, _ACCEPTED, ENTRIES_FILE, "int8" if integer else "fp8-mi300")
    with state.staged_export(model, folder, is_export) as new:
        modules = state.tensors_by_module(model, _layer_tensors, repeat_tied=True)
        tensors = {name: tensor for own in modules for name, tensor in own.items()}
        write_tensors(tensors, new / WEIGHTS_FILE)
        entries = {name: _entry(layer) for name, layer in layers.items()}
        (new / ENTRIES_FILE).write_text(json.dumps(entries), encoding="utf-8")
        return state.require_ok(_check(layers, new), folder)


def is_export(folder: Path) -> bool:
    return (folder / ENTRIES_FILE).is_file()


def _layer_tensors(layer: QuantLayer) -> dict[str, Tensor | None]:
    """The format stores float weights. In float32, the reader rounds them to the same codes."""
    parts = parts_of(layer)
    return {"weight": layer.geometry.stock_layout(parts.weight.dequantize()), "bias": parts.bias}


def _entry(layer: QuantLayer) -> dict[str, Any]:
    geometry, entry = layer.geometry, dict[str, Any]()
    channels = [1, -1, *[1] * geometry.spatial] if geometry.spatial else [1, 1, -1]

    def put(key: str, value: Tensor | None, shape: list[int]) -> None:
        if value is not None:
            entry[key] = value.float().tolist()
            entry[f"{key}_shape"] = list(value.reshape(shape).shape) if value.dim() else []

    put("smoothquant_mul", layer.input_mul, channels)
    put("weight_scale", layer.weight_scale, [-1, 1, *[1] * geometry.spatial])
    put("weight_zp", layer.weight_zero_point, [-1, 1, *[1] * geometry.spatial])
    for side, scale, format in (
        ("input", layer.input_scale, layer.record.inputs.format),
        ("output", layer.output_scale, layer.record.output_format),
    ):
        if scale is not None and format is not None:
            put(f"{side}_scale", scale, [])
            put(f"{side}_zp", scale * 0, [])
            entry[f"{side}_zp_dtype"] = str(FORMATS[format].dtype)
    return entry


def _check(layers: dict[str, QuantLayer], folder: Path) -> Verdict:
    findings, stored = Findings(), load_file(folder / WEIGHTS_FILE)
    entries = json.loads((folder / ENTRIES_FILE).read_bytes())
    for name, layer in layers.items():
        weight = layer.geometry.stock_layout(stored[f"{name}.weight"])
        for key, found in read_entry(layer.geometry, weight, entries[name])[1].items():
            expected = getattr(layer, key)
            if found is not None and expected is not None and expected.numel() == 1:
                found = found.reshape(expected.shape)
            check_equal(findings, name, found, expected, key)
        check_equal(findings, name, stored.get(f"{name}.bias"), parts_of(layer).bias, "bias")
    return findings.verdict()
