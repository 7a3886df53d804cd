"""Faults that are planted in copies of good exports, to show that the check can fail.

Each copy still loads. The first five faults were in ptq's own exports once.
"""

import json
import re
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from safetensors.torch import load_file, save_file
from torch import Tensor

from ptq.models.compressed import REFUSAL

Tensors = dict[str, Tensor]


class Fault(NamedTuple):
    name: str
    export: str
    loader: str
    """The one in which it has to be found."""
    plant: Callable[[Any, Tensors], None]
    """Changes the `quantization_config` or the tensors."""


def _name_rotations_exactly(config: Any, tensors: Tensors) -> None:
    names = [key.removesuffix(".weight_packed") for key in tensors if key.endswith("_packed")]
    for group in config["transform_config"]["config_groups"].values():
        for step in group["apply"]:
            step["targets"] = names


def _let_all_load(config: Any, _: Tensors) -> None:
    for keys in (config["config_groups"], config["config_groups"]["group_0"]):
        for key in [key for key in keys if key.startswith(REFUSAL)]:
            del keys[key]


def _drop(pattern: str, _: Any, tensors: Tensors) -> None:
    for key in [key for key in tensors if re.search(pattern, key)]:
        del tensors[key]


def _leave_inputs_in_float(config: Any, _: Tensors) -> None:
    config["config_groups"]["group_0"]["input_activations"] = None


def _enlarge(key: str, _: Any, tensors: Tensors) -> None:
    tensors[f"model.layers.1.{key}"] *= 1.02


def _swap(first: str, second: str, _: Any, tensors: Tensors) -> None:
    for key in [key for key in tensors if first in key]:
        other = key.replace(first, second)
        tensors[key], tensors[other] = tensors[other], tensors[key]


FAULTS = [
    Fault(
        "rotations by their published names",
        "Qwen3VLForConditionalGeneration/rotated",
        "vLLM",
        _name_rotations_exactly,
    ),
    Fault("a rotation that SGLang may load", "LlamaForCausalLM/rotated", "SGLang", _let_all_load),
    Fault(
        "a rotation that transformers may load",
        "LlamaForCausalLM/rotated",
        "transformers",
        _let_all_load,
    ),
    Fault("no scale for queries", "LlamaForCausalLM/cache", "vLLM", partial(_drop, "q_scale")),
    Fault(
        "no scales for the readers of a cache",
        "Gemma4ForCausalLM/cache",
        "vLLM",
        partial(_drop, r"\.[23]\.self_attn\.[kv]_scale"),
    ),
    Fault("another scheme", "LlamaForCausalLM/fp8-vllm-dynamic", "vLLM", _leave_inputs_in_float),
    Fault(
        "weight scales too large by a fiftieth",
        "LlamaForCausalLM/fp8-vllm",
        "SGLang",
        partial(_enlarge, "mlp.up_proj.weight_scale"),
    ),
    Fault(
        "an input scale too large by a fiftieth",
        "LlamaForCausalLM/fp8-vllm",
        "vLLM",
        partial(_enlarge, "self_attn.k_proj.input_scale"),
    ),
    Fault(
        "an expert with gate and up swapped",
        "GraniteMoeForCausalLM/int4",
        "vLLM",
        partial(_swap, "experts.1.gate_proj", "experts.1.up_proj"),
    ),
]


def plant(fault: Fault, root: Path) -> Path:
    """Copy the export with the fault in it, and return the copy."""
    source = root / fault.export
    shutil.copytree(source, folder := source.with_name(fault.name), dirs_exist_ok=True)
    shutil.copy(source.with_suffix(".pt"), folder.with_suffix(".pt"))
    config = json.loads((source / "config.json").read_text())
    tensors = load_file(source / "model.safetensors")
    fault.plant(config["quantization_config"], tensors)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder
