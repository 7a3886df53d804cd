"""quant_params.json and params.safetensors, as Brevitas writes them and AMD's sharktank reads."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor, nn

from ptq.equivalence import Verdict
from ptq.equivalence.readback import check_equal
from ptq.equivalence.verdict import Findings
from ptq.export import limits, state
from ptq.files import PathLike
from ptq.formats import FORMATS
from ptq.layers import QuantLayer, quant_layers
from ptq.layers.quant_params import ENTRIES_FILE, WEIGHTS_FILE, read_entry


def export_quant_params(model: nn.Module, folder: PathLike) -> Verdict:
    """Write the two files, and check that they import to the same codes and scales."""
    folder, layers = Path(folder).expanduser(), quant_layers(model)
    integer = next(iter(layers.values())).record.weights.format == "int8"
    problems = limits.by_problem(model, _problems) | limits.restructured(model)
    limits.refuse_any("quant_params.json", "int8" if integer else "fp8-mi300", problems)
    with state.staged_export(model, folder, is_export) as new:
        modules = state.tensors_by_module(model, _layer_tensors, repeat_tied=True)
        tensors = {name: tensor for own in modules for name, tensor in own.items()}
        state.write_tensors(tensors, new / WEIGHTS_FILE)
        entries = {name: _entry(layer) for name, layer in layers.items()}
        (new / ENTRIES_FILE).write_text(json.dumps(entries), encoding="utf-8")
        return state.require(_check(layers, new), folder)


def is_export(folder: Path) -> bool:
    return (folder / ENTRIES_FILE).is_file()


def _problems(layer: QuantLayer) -> Iterator[str]:
    yield from limits.format_problems(layer, FORMATS)
    if layer.input_shift is not None:
        yield "a shift"
    if layer.input_scale is None:
        yield "a dynamic input scale"
    if layer.output_scale is not None and layer.output_scale.dim():
        yield "an output scale for each channel"


def _layer_tensors(layer: QuantLayer) -> dict[str, Tensor | None]:
    """The reader encodes the weight again. In float32, that gives back every code."""
    weight = layer._dequantized_weight()
    return {
        "weight": weight.T if layer.geometry.transposed else weight,
        "bias": layer._total_bias(),
    }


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
        weight = stored[f"{name}.weight"]
        weight = weight.T if layer.geometry.transposed else weight
        for key, found in read_entry(layer.geometry, weight, entries[name])[1].items():
            expected = getattr(layer, key)
            if found is not None and expected is not None and expected.numel() == 1:
                found = found.reshape(expected.shape)
            check_equal(findings, name, found, expected, key)
        check_equal(findings, name, stored.get(f"{name}.bias"), layer._total_bias(), "bias")
    return findings.verdict()
