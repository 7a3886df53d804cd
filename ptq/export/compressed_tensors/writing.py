"""The compressed-tensors format, which vLLM and transformers load."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from ptq.checkpoint.shards import write_shards
from ptq.equivalence import Verdict
from ptq.equivalence.readback import check_consumer, check_equal
from ptq.equivalence.verdict import Findings
from ptq.errors import PtqError, warn
from ptq.execution.batches import Batches, float_dtype_of
from ptq.execution.paging import is_paged, resident
from ptq.execution.signature import dtype_name
from ptq.export import features, state
from ptq.export.compressed_tensors.kv_cache import KV_SCHEME, kv_scales
from ptq.export.features import Feature
from ptq.files import PathLike
from ptq.layers import QuantLayer, parts_of, quant_layers
from ptq.models import hugging_face, processors
from ptq.models.architecture import describe, save_companions
from ptq.models.streaming import bytes_when_loaded

# vLLM runs each of these sets of siblings as one layer.
_FUSED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
_SHARD_BYTES = 2**28
_ACCEPTED = features.formats("e4m3fn", "int8")
_ACCEPTED |= {Feature.CHANNEL_SCALES, Feature.DYNAMIC, Feature.LONG_INTEGER_SUM}


def export_compressed_tensors(
    model: nn.Module, folder: PathLike, *, processor: Any = None, kv_cache: Batches | None = None
) -> Verdict:
    """Write a folder for vLLM or transformers, and check it by loading it.

    `processor` is as in `save`. `kv_cache` is data to calibrate the scales of an FP8 KV cache on.
    """
    folder, layers = Path(folder).expanduser(), quant_layers(model)
    _check_model(model, layers)
    extra = {} if kv_cache is None else kv_scales(model, kv_cache)
    with state.staged_export(model, folder, is_export) as new:
        save_companions(model, processor or processors.own_processor(model), new)
        config = json.loads((new / "config.json").read_text(encoding="utf-8"))
        config["architectures"] = [type(model).__name__]
        config["dtype"] = dtype_name(float_dtype_of(model))
        config["quantization_config"] = _config(model, layers, bool(extra))
        (new / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
        files = _write_weights(model, extra, new)
        return state.require_ok(_check(model, layers, extra, new, files), folder)


def is_export(folder: Path) -> bool:
    config = folder / "config.json"
    return config.is_file() and b'"compressed-tensors"' in config.read_bytes()


def _check_model(model: nn.Module, layers: Mapping[str, QuantLayer]) -> None:
    if describe(model) is None:
        raise PtqError(
            "compressed-tensors holds only a model that transformers builds from a config"
        )
    formats = [layer.record.weights.format for layer in layers.values()]
    others = [name for name, format in zip(layers, formats, strict=True) if format != formats[0]]
    problems = {
        "layers in different formats": others,
        "fused siblings that are not quantized alike": list(_unlike_siblings(model)),
    }
    recipe = "int8-vllm" if formats[0] == "int8" else "fp8-vllm"
    features.require(model, _ACCEPTED, "compressed-tensors", recipe, problems)


def _unlike_siblings(model: nn.Module) -> Iterator[str]:
    """Name the layers that vLLM would fuse, but whose inputs are not quantized the same way."""

    def scheme(layer: Any) -> Any:
        if not isinstance(layer, QuantLayer):
            return None
        return layer.record.inputs.granularity, layer.input_scale and layer.input_scale.item()

    for prefix, module in model.named_modules():
        for group in _FUSED:
            siblings = {name: m for name, m in module.named_children() if name in group}
            if len({scheme(sibling) for sibling in siblings.values()}) > 1:
                yield from (f"{prefix}.{name}" for name in siblings)


def _config(model: nn.Module, layers: Mapping[str, QuantLayer], kv_cache: bool) -> dict[str, Any]:
    integer = next(iter(layers.values())).record.weights.format == "int8"
    format = "int-quantized" if integer else "float-quantized"
    common = {"num_bits": 8, "type": "int" if integer else "float", "symmetric": True}
    groups = defaultdict(list)
    for name, layer in layers.items():
        groups[layer.record.inputs.granularity, layer.input_scale is None].append(name)
    schemes = [
        {
            "targets": names if len(groups) > 1 else ["Linear"],
            "weights": common | {"strategy": "channel", "dynamic": False},
            "input_activations": common | {"strategy": strategy, "dynamic": dynamic},
            "format": format,
        }
        for (strategy, dynamic), names in groups.items()
    ]
    return {
        "quant_method": "compressed-tensors",
        "format": format,
        "quantization_status": "compressed",
        "config_groups": {f"group_{index}": scheme for index, scheme in enumerate(schemes)},
        "ignore": [name for name, m in model.named_modules() if isinstance(m, nn.Linear)],
        "kv_cache_scheme": KV_SCHEME if kv_cache else None,
    }


def _layer_tensors(layer: QuantLayer) -> dict[str, Tensor | None]:
    # Write a scale for each channel even if all are equal. With per-tensor scales, vLLM would
    # round the weights again when it fuses layers.
    return {
        "weight": parts_of(layer).weight.codes,
        "weight_scale": layer.weight_scale.expand(layer.geometry.shape[0])[:, None],
        "input_scale": None if layer.input_scale is None else layer.input_scale.reshape(1),
        "bias": state.stock_bias(layer),
    }


def _write_weights(model: nn.Module, extra: dict[str, Tensor], folder: Path) -> dict[str, str]:
    """Write the shards, with an index if there are several. Returns each tensor's file name."""
    groups = chain([extra], state.tensors_by_module(model, _layer_tensors, repeat_tied=False))
    numbered = "model-{index:05}-of-{count:05}.safetensors"
    files = write_shards(groups, folder / "model.safetensors", numbered, _SHARD_BYTES)
    if len(shards := set(files.values())) > 1:
        total = bytes_when_loaded([folder / name for name in shards], dtype=None)
        listed = {"metadata": {"total_size": total}, "weight_map": files}
        (folder / "model.safetensors.index.json").write_text(json.dumps(listed, indent=2))
    return files


def _check(
    model: nn.Module,
    layers: Mapping[str, QuantLayer],
    extra: Mapping[str, Tensor],
    folder: Path,
    files: Mapping[str, str],
) -> Verdict:
    """Read the layers' tensors back and, where possible, load the export with transformers."""
    findings = Findings()
    for name, layer in layers.items():
        with resident([layer.weight_codes]):
            for key, expected in _layer_tensors(layer).items():
                check_equal(findings, name, _read(folder, files, f"{name}.{key}"), expected, key)
    if is_paged(model) or not find_spec("compressed_tensors"):
        why = "the model is streamed" if is_paged(model) else "compressed-tensors is not installed"
        warn(f"{why}, so the export was read back, but not loaded by transformers")
        return findings.verdict()
    loaded = hugging_face.load_compressed(folder, model)
    theirs = loaded.state_dict()
    for name, tensor in (model.state_dict() | dict(extra)).items():
        if name.rpartition(".")[0] not in layers:
            found = theirs.get(name)
            expected = tensor if found is None else tensor.to(found.dtype)
            check_equal(findings, re.sub(r"\.\w+$", "", name), found, expected, name)
    with torch.no_grad():
        for name, layer in layers.items():
            # For a dynamic INT8 scale, compressed-tensors divides by 127.5, where vLLM and ptq
            # divide by 127. So those layers get some slack.
            own_scale = layer.input_scale is None and layer.record.inputs.format == "int8"
            check_consumer(findings, name, layer, loaded.get_submodule(name), 0.02 * own_scale)
    return findings.verdict()


def _read(folder: Path, files: Mapping[str, str], name: str) -> Tensor | None:
    if name not in files:
        return None
    with safe_open(folder / files[name], "pt") as file:
        return file.get_tensor(name)
