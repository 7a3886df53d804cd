"""Writing the file for ComfyUI, and checking it by reading it back."""

import json
from collections.abc import Mapping
from functools import partial
from importlib.util import find_spec

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn

from ptq.checkpoint.shards import write_tensors
from ptq.equivalence import Findings, Verdict
from ptq.equivalence.readback import check_consumer, check_equal
from ptq.errors import warn
from ptq.execution.precision import without_autocast
from ptq.export import features, state
from ptq.export.comfyui.layouts import Layout
from ptq.export.comfyui.planning import layout_of
from ptq.files import PathLike
from ptq.layers import QuantLayer, parts_of, quant_layers
from ptq.models.provenance import source_files
from ptq.outputs import COMFYUI, SEAL, Output
from ptq.targets import comfyui

# These have a row for each output. A layer's other tensors are the same in all its fused parts.
_BY_ROW = ("weight", "bias")
_KEYS = (*_BY_ROW, "weight_scale", "input_scale", "comfy_quant")


def export_comfyui(model: nn.Module, path: PathLike, *, overwrite: bool = False) -> Verdict:
    """Write the model for ComfyUI, and check the file by reading it back.

    A diffusers model gets ComfyUI's names and fused tensors. Any other keeps its own names.
    """
    return export_verified(model, Output.at(path, COMFYUI, overwrite))


@without_autocast()
def export_verified(model: nn.Module, output: Output) -> Verdict:
    features.require(model, comfyui.COMFYUI)
    layout = layout_of(model)
    with output.checked(source_files(model)).written() as new:
        write_tensors(_file_tensors(model, layout), new, {"ptq": SEAL})
        return state.require_ok(_check(model, layout, load_file(new)), output.path)


def _file_tensors(model: nn.Module, layout: Layout) -> dict[str, Tensor]:
    own = state.tensors_by_module(model, _layer_tensors)
    stored = {marker: torch.empty(0) for marker in layout.markers}
    for name, source in layout.modules.items():
        for key, tensor in own.get(source.parts[0], {}).items():
            if key in _BY_ROW and len(source.parts) > 1:
                tensor = torch.cat([own[part][key] for part in source.parts])
            if key in _BY_ROW and source.swapped:
                tensor = _swap_halves(tensor)
            stored[f"{name}.{source.weight_key if key == 'weight' else key}".lstrip(".")] = tensor
    return stored


def _layer_tensors(layer: QuantLayer) -> dict[str, Tensor | None]:
    description = json.dumps({"format": f"float8_{layer.record.weights.format}"})
    return {
        "weight": parts_of(layer).weight.codes,
        "weight_scale": layer.weight_scale,
        "input_scale": layer.input_scale,
        "bias": state.stock_bias(layer),
        "comfy_quant": torch.tensor(list(description.encode()), dtype=torch.uint8),
    }


def _swap_halves(rows: Tensor) -> Tensor:
    return torch.cat(rows.chunk(2)[::-1])


def _check(model: nn.Module, layout: Layout, stored: Mapping[str, Tensor]) -> Verdict:
    layers, findings, installed = quant_layers(model), Findings(), find_spec("comfy_kitchen")
    if not installed:
        findings.skip("consumer", reason := "comfy-kitchen is not installed", len(layers))
        warn(f"{reason}, so its arithmetic did not check the export")
    for theirs, source in layout.modules.items():
        for name in (part for part in source.parts if part in layers):
            # Cut this layer's rows out of the stored module, which may fuse several layers.
            found = {key: stored[f"{theirs}.{key}"] for key in _KEYS if f"{theirs}.{key}" in stored}
            heights = [layers[part].geometry.shape[0] for part in source.parts]
            for key in found.keys() & _BY_ROW:
                rows = _swap_halves(found[key]) if source.swapped else found[key]
                found[key] = rows.split(heights)[source.parts.index(name)]
            for key, expected in _layer_tensors(layers[name]).items():
                check_equal(findings, name, found.get(key), expected, key)
            if installed:
                check_consumer(findings, name, layers[name], partial(_comfy_linear, found))
    return findings.verdict()


def _comfy_linear(tensors: Mapping[str, Tensor], x: Tensor) -> Tensor:
    """Compute a layer's output from its stored tensors, with ComfyUI's own FP8 conversions."""
    import comfy_kitchen as kitchen

    dtype = getattr(torch, json.loads(bytes(tensors["comfy_quant"].tolist()))["format"])
    scale, bias = tensors["input_scale"], tensors.get("bias")
    operands = (
        (kitchen.quantize_per_tensor_fp8(x.float(), scale, dtype), scale),
        (tensors["weight"], tensors["weight_scale"]),
    )
    x, weight = (kitchen.dequantize_per_tensor_fp8(*pair, torch.float32) for pair in operands)
    return F.linear(x, weight, None if bias is None else bias.float())
