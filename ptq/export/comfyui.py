"""One safetensors file, with FP8 linear layers as ComfyUI reads them."""

import json
from collections.abc import Mapping
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn

from ptq.checkpoint.shards import write_tensors
from ptq.equivalence import Verdict
from ptq.equivalence.readback import check_consumer, check_equal
from ptq.equivalence.verdict import Findings
from ptq.errors import warn
from ptq.export import features, state
from ptq.files import PathLike, check_file_destination, staged
from ptq.layers import QuantLayer, parts_of, quant_layers
from ptq.models.provenance import source_files

_ACCEPTED = features.formats("e4m3fn", "e5m2")


def export_comfyui(model: nn.Module, path: PathLike) -> Verdict:
    """Write the model's state dict, under its own names, and check it by reading it back."""
    path = Path(path).expanduser()
    features.require(model, _ACCEPTED, "ComfyUI", "fp8-comfyui")
    check_file_destination(path, source_files(model))
    with staged(path) as new:
        modules = state.tensors_by_module(model, _layer_tensors, repeat_tied=True)
        write_tensors({name: t for tensors in modules for name, t in tensors.items()}, new)
        return state.require_ok(_check(quant_layers(model), load_file(new)), path)


def _layer_tensors(layer: QuantLayer) -> dict[str, Tensor | None]:
    description = json.dumps({"format": f"float8_{layer.record.weights.format}"})
    return {
        "weight": parts_of(layer).weight.codes,
        "weight_scale": layer.weight_scale,
        "input_scale": layer.input_scale,
        "bias": state.stock_bias(layer),
        "comfy_quant": torch.tensor(list(description.encode()), dtype=torch.uint8),
    }


def _check(layers: Mapping[str, QuantLayer], stored: Mapping[str, Tensor]) -> Verdict:
    findings, installed = Findings(), find_spec("comfy_kitchen")
    if not installed:
        warn("comfy-kitchen is not installed, so its arithmetic did not check the export")
    for name, layer in layers.items():
        for key, expected in _layer_tensors(layer).items():
            check_equal(findings, name, stored.get(f"{name}.{key}"), expected, key)
        if installed:
            check_consumer(findings, name, layer, partial(_comfy_linear, stored, name))
    return findings.verdict()


def _comfy_linear(stored: Mapping[str, Tensor], name: str, x: Tensor) -> Tensor:
    """Compute a layer's output from the stored tensors, with ComfyUI's own FP8 conversions."""
    import comfy_kitchen as kitchen

    dtype = getattr(torch, json.loads(bytes(stored[f"{name}.comfy_quant"].tolist()))["format"])
    scale, bias = stored[f"{name}.input_scale"], stored.get(f"{name}.bias")
    operands = (
        (kitchen.quantize_per_tensor_fp8(x.float(), scale, dtype), scale),
        (stored[f"{name}.weight"], stored[f"{name}.weight_scale"]),
    )
    x, weight = (kitchen.dequantize_per_tensor_fp8(*pair, torch.float32) for pair in operands)
    return F.linear(x, weight, None if bias is None else bias.float())
