"""Refusing a source that another tool has quantized, unless decoded.py can read it.

transformers and diffusers cast whatever they read to a float dtype, and drop the tensors that they
do not know. So they would take codes for weights, and lose the scales, without an error.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import nn

from ptq.errors import PtqError, explained, listing
from ptq.execution.signature import dtype_name
from ptq.layers.geometry import stock_class
from ptq.models.stored_files import find_file, find_weights, read_json

_CONFIG_KEYS = ("quantization_config", "compression_config", "quantization")
_TOOL_FILES = ("hf_quant_config.json", "quanto_qmap.json", "quantization_map.json")
# Float models have files of these names too, to describe an ONNX copy. Those have other keys.
_SHARED_FILES = ("quantize_config.json", "quant_config.json", "quantization_config.json")
_SHARED_FILE_KEYS = {"bits", "w_bit", "wbits", "quant_method", "quant_algo", "weight_quant_params"}
_SCALES = re.compile(r"(^|\.)(weight_scale(_inv|_2)?|scale_weight|weight_zero_point|qzeros|SCB)$")


def refuse_quantized(source: str, subfolder: str = "") -> None:
    """Raise if a model's config, its other files or its tensors show that it is quantized."""
    if sign := next(_signs(source, subfolder), None):
        raise _refusal(f"the {subfolder} of {source}" if subfolder else source, sign)


def refuse_codes(source: str, tensors: Mapping[str, torch.Tensor]) -> None:
    """Raise if decoding the source has left any codes or scales among its tensors."""
    types = {name: (dtype_name(t.dtype), t.dim()) for name, t in tensors.items()}
    if sign := next(_signs_in(types), None):
        raise _refusal(source, sign)


def refuse_dropped_tensors(source: str, model: nn.Module, unused: Iterable[str]) -> None:
    """Raise if a stored tensor that the model did not load is a layer's scale or its adapter."""
    layers = {name for name, module in model.named_modules() if stock_class(module)}
    names = sorted(unused)
    if adapters := [name for name in names if re.search(r"(^|[._])lora[._]", name)]:
        raise PtqError(
            f"{source} holds a LoRA adapter among its weights ({listing(adapters, 2)}), which "
            "would be ignored. Merge it first, or save it as a peft adapter."
        )
    for name in names:
        layer, _, last = name.rpartition(".")
        if layer in layers and re.search("scale|zero|quant", last):
            raise _refusal(source, f"it has the tensor {name}")


def _refusal(source: str, sign: str) -> PtqError:
    return PtqError(f"{source} is already quantized: {sign}. Start from the float model.")


def _signs(source: str, subfolder: str) -> Iterator[str]:
    """Yield each sign of quantization, with those that need no weights downloaded first."""
    for key in _quantization_keys(read_json(source, "config.json", subfolder) or {}):
        yield f"its config.json has {key}"
    for name in _TOOL_FILES:
        if find_file(source, name, subfolder):
            yield f"it has {name}"
    for name in _SHARED_FILES:
        if _SHARED_FILE_KEYS.intersection(read_json(source, name, subfolder) or ()):
            yield f"it has {name}"
    for path in find_weights(source, subfolder=subfolder):
        yield from _signs_in(_stored_types(path))


def _signs_in(types: Mapping[str, tuple[str, int]]) -> Iterator[str]:
    for name, (dtype, rank) in types.items():
        if _holds_codes(name, dtype, rank):
            yield f"{name} is stored as {dtype}"
        elif _SCALES.search(name):
            yield f"it has the tensor {name}"


def _quantization_keys(config: Mapping[str, Any]) -> Iterator[str]:
    """Yield the keys that describe a quantization, in a config or in the config of a part."""
    for key, value in config.items():
        if isinstance(value, dict) and value:
            yield from [key] if key in _CONFIG_KEYS else _quantization_keys(value)


def _stored_types(path: Path) -> dict[str, tuple[str, int]]:
    """Each tensor's dtype, as its file names it, and its rank. The values are not read."""
    with explained(f"cannot read {path}"):
        if path.suffix == ".safetensors":
            with safe_open(path, "pt") as file:
                slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
                return {name: (s.get_dtype(), len(s.get_shape())) for name, s in slices.items()}
        state = torch.load(path, map_location="meta", weights_only=True)
        return {
            name: (dtype_name(tensor.dtype), tensor.dim())
            for name, tensor in state.items()
            if isinstance(tensor, torch.Tensor)
        }


def _holds_codes(name: str, dtype: str, rank: int) -> bool:
    if re.match(r"(F|float)[468]|q", dtype):  # narrow floats, and torch's own quantized dtypes
        return True
    if not re.match(r"[IU]\d|u?int", dtype):
        return False
    # Float models store integers too: positions, indices, and attention masks of one byte each.
    is_byte_matrix = dtype.endswith("8") and rank > 1 and not name.endswith(("bias", "mask"))
    return is_byte_matrix or "weight" in name.rpartition(".")[2]
