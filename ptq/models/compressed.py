"""Loading a compressed-tensors folder with its consumers' own code. That needs the extra `vllm`."""

import io
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stderr
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ptq.errors import PtqError, explained
from ptq.models.hugging_face import config_of, quiet
from ptq.models.stored_files import read_json


def is_installed() -> bool:
    return find_spec("compressed_tensors") is not None


def require_installed() -> None:
    if not is_installed():
        raise PtqError("this needs compressed-tensors: pip install 'ptq-toolkit[vllm]'")


def builds_each_expert(stacked: nn.Module) -> bool:
    """Whether transformers gives this module a layer for each expert, in any quantized model."""
    from transformers.quantizers import base

    patch = getattr(base, "MODULES_TO_PATCH_FOR_QUANTIZATION", {}).get(type(stacked).__name__)
    return patch is not None and "compressed-tensors" in patch["quantization_methods"]


def takes_cache_scales(attention: nn.Module) -> bool:
    """Whether transformers would round this module's keys and values."""
    from compressed_tensors.quantization.lifecycle import initialize

    known = (
        getattr(initialize, "is_cached_attention_module", None) or initialize.is_attention_module
    )
    return bool(known(attention))


def load_model(
    folder: Path, like: Any, dtype: torch.dtype, tensors: Mapping[str, Tensor] | None = None
) -> tuple[Any, dict[str, Any]]:
    """The export as transformers loads it, with its weights unpacked, and transformers' report.

    `like` is a model of the same class. `tensors`, if given, stand in for those in the files.
    """
    options = {
        "dtype": dtype,
        "output_loading_info": True,
        "attn_implementation": like.config._attn_implementation,
    }
    with _as_consumer(f"transformers cannot load a quantized {type(like).__name__}"):
        if tensors is None:
            loaded, report = type(like).from_pretrained(folder, **options)
        else:
            settings = config_of(str(folder), like.is_remote_code())
            loaded, report = type(like).from_pretrained(
                None, config=settings, state_dict=dict(tensors), **options
            )
        loaded.hf_quantizer.compressor.decompress_model(loaded)
        config = read_json(str(folder), "config.json") or {}
        _complete(loaded, config["quantization_config"], dtype)
    return loaded, report


def load_layer(
    config: Mapping[str, Any], name: str, shape: tuple[int, ...], read: Callable[[str], Tensor]
) -> nn.Linear:
    """One layer of an export, as compressed-tensors builds and unpacks it, in float32.

    `config` is the `quantization_config`, `name` the layer's published name, and `read` gives each
    of its tensors by last name, or raises KeyError.
    """
    from compressed_tensors.compressors import compress_module, decompress_module
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    with _as_consumer(f"compressed-tensors cannot load {name}"):
        root = parent = nn.Module()
        *path, last = name.split(".")
        for step in path:
            parent.add_module(step, child := nn.Module())
            parent = child
        try:
            has_bias = read("bias") is not None
        except KeyError:
            has_bias = False
        layer = nn.Linear(shape[1], shape[0], has_bias, device="meta")
        parent.add_module(last, layer)
        known = {key: config[key] for key in QuantizationConfig.model_fields if key in config}
        apply_quantization_config(root, QuantizationConfig(**known | {"kv_cache_scheme": None}))
        compress_module(layer)
        for key, empty in layer.state_dict().items():
            if (tensor := read(key)).shape != empty.shape:
                raise PtqError(f"{name}.{key} is not of shape {list(empty.shape)}")
            widens = empty.dtype == torch.float32
            setattr(layer, key, nn.Parameter(tensor.float() if widens else tensor, False))
        decompress_module(layer)
        _complete(root, config, torch.float32)
    return layer


def _complete(model: nn.Module, config: Mapping[str, Any], dtype: torch.dtype) -> None:
    """Do the two things that vLLM does, and transformers leaves out.

    Block formats, and float experts, arrive in 16 bits whatever the model's dtype, so they are
    converted. Rotations are applied to the inputs; the weights hold their half already.
    """
    from compressed_tensors.transform import TransformConfig, apply_transform_config

    for parameter in model.parameters():
        if parameter.dtype in (torch.bfloat16, torch.float16):
            parameter.data = parameter.data.to(dtype)
    if config.get("transform_config"):
        transforms = TransformConfig.model_validate(config["transform_config"])
        for group in transforms.config_groups.values():
            group.apply = [step for step in group.apply if step.location == "input"]
        apply_transform_config(model, transforms)


@contextmanager
def _as_consumer(failure: str) -> Iterator[None]:
    """Run a consumer's code without its logging and progress bars, and explain any failure."""
    from loguru import logger

    logger.disable("compressed_tensors")
    try:
        with quiet(), redirect_stderr(io.StringIO()), explained(failure):
            yield
    finally:
        logger.enable("compressed_tensors")
