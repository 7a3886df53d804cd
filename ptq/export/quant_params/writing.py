"""quant_params.json and params.safetensors, as Brevitas writes them and AMD's sharktank reads."""

import json
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor, nn

from ptq.checkpoint.shards import write_tensors
from ptq.equivalence import Findings, Verdict
from ptq.equivalence.readback import check_equal
from ptq.errors import PtqError, listing
from ptq.execution.precision import without_autocast
from ptq.export import features, state
from ptq.export.quant_params import sharktank
from ptq.export.quant_params.attention import attention_entries, read_attention
from ptq.files import PathLike
from ptq.layers import QuantLayer, parts_of, quant_layers
from ptq.layers.attention import CHILD, quant_attentions
from ptq.layers.quant_params import ENTRIES_FILE, WEIGHTS_FILE, read_entry
from ptq.models.companions import copy_licence, remove_local_paths
from ptq.models.configs import config_json
from ptq.models.diffusion import is_denoiser
from ptq.models.provenance import source_files
from ptq.numerics.formats import FORMATS
from ptq.outputs import QUANT_PARAMS, Output
from ptq.targets import SHARKTANK


def export_quant_params(model: nn.Module, folder: PathLike, *, overwrite: bool = False) -> Verdict:
    """Write the folder, and check that it imports to the same codes and scales."""
    return export_verified(model, Output.at(folder, QUANT_PARAMS, overwrite))


@without_autocast()
def export_verified(model: nn.Module, output: Output) -> Verdict:
    layers = quant_layers(model)
    features.require(model, SHARKTANK)
    spelled_out = [name for name, own in quant_attentions(model).items() if own.layout.spelled_out]
    if spelled_out:
        raise PtqError(
            "sharktank has quantized attention only as scaled_dot_product_attention, and that of "
            f"{listing(spelled_out, 3)} is spelled out. Calibrate the model with that function, or "
            "with `attention: none` in the recipe."
        )
    sharktank.require_read_rightly(layers)
    sharktank.require_biases_in_range(layers)
    sharktank.warn_of_failures(layers)
    with output.checked(source_files(model)).written() as new:
        # sharktank's importer needs a config.json, so a model without one gets an empty one.
        (new / "config.json").write_text(config_json(model) or "{}", encoding="utf-8")
        remove_local_paths(new)
        copy_licence(model, new)
        found = state.tensors_by_module(model, _layer_tensors).items()
        modules = [(name, own) for name, own in found if not name.endswith(CHILD)]
        tensors = {f"{name}.{k}".lstrip("."): t for name, own in modules for k, t in own.items()}
        if is_denoiser(model):  # sharktank's UNet fails if its tensors differ in dtype
            tensors = {k: t.float() if t.is_floating_point() else t for k, t in tensors.items()}
        write_tensors(tensors, new / WEIGHTS_FILE)
        entries = {name: _entry(layer) for name, layer in layers.items()} | attention_entries(model)
        (new / ENTRIES_FILE).write_text(json.dumps(entries), encoding="utf-8")
        return state.require_ok(_check(model, layers, new), output.path)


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
    for key, value in ("weight_scale", layer.weight_scale), ("weight_zp", layer.weight_zero_point):
        # sharktank takes a single value only as a scalar, even that of a layer with one output.
        put(key, None if value is None else value.squeeze(), [-1, 1, *[1] * geometry.spatial])
    if layer.weight_zero_point is not None:
        entry["weight_zp_dtype"] = str(layer.weight_zero_point.dtype)
    if layer.input_scale is not None:
        put("input_scale", layer.input_scale, [])
        put("input_zp", layer.input_scale * 0, [])
        entry["input_zp_dtype"] = str(FORMATS[layer.record.inputs.format].dtype)
    return entry


def _check(model: nn.Module, layers: dict[str, QuantLayer], folder: Path) -> Verdict:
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
    imported, _ = read_attention(model, entries)
    for name, attention in quant_attentions(model).items():
        theirs = (
            imported.modules[name].state_dict() if imported and name in imported.modules else {}
        )
        for key, expected in attention.state_dict().items():
            check_equal(findings, name, theirs.get(key), expected, key)
    return findings.verdict()
