"""Loading a compressed-tensors folder with its consumers' own code. That needs the extra `vllm`."""

import io
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, redirect_stderr
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ptq.errors import PtqError, explained
from ptq.models.hugging_face import config_of, quiet

REFUSAL = "not for "
"""How a key starts that is there to make some loader fail."""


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


def needs_weights(skeleton: Any, names: Iterable[str]) -> bool:
    """Whether the model's initialization, which loading runs too, reads these layers' `weight`.

    A packed layer has none. The skeleton is of no use afterwards.
    """
    for name in names:
        del skeleton.get_submodule(name).weight
    for module in skeleton.modules():
        module._is_hf_initialized = False
    try:
        skeleton.initialize_weights()
    except AttributeError:
        return True
    return False


def require_loadable(skeleton: Any, names: Iterable[str]) -> None:
    """Raise if transformers could not load the model with these layers quantized.

    It fails where one of its rules splits a float weight, as in DINOv2. The skeleton is changed.
    """
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.quantizers import AutoHfQuantizer

    for name in names:
        skeleton.get_submodule(name).weight_scale = nn.Parameter(torch.empty(1, device="meta"))
    config = {"quant_method": "compressed-tensors", "config_groups": {"FP8": ["Linear"]}}
    with _as_consumer(f"transformers cannot load a quantized {type(skeleton).__name__}"):
        quantizer = AutoHfQuantizer.from_config(config, pre_quantized=True)
        quantizer.validate_environment()
        get_model_conversion_mapping(skeleton, hf_quantizer=quantizer)


def load_model(
    folder: Path,
    like: Any,
    dtype: torch.dtype,
    tensors: Mapping[str, Tensor] | None = None,
    dequantize: bool = False,
) -> tuple[Any, dict[str, Any]]:
    """The export as transformers loads it, with its weights unpacked, and transformers' report.

    `like` is a model of the same class. `tensors`, if given, stand in for those in the files. With
    `dequantize`, the layers are plain float ones.
    """
    with _as_consumer(f"transformers cannot load a quantized {type(like).__name__}"):
        settings = config_of(str(folder), like.is_remote_code())
        config = _without_refusals(settings.quantization_config)
        settings.quantization_config = config | {"dequantize": dequantize}
        if dequantize and tensors and not any(".experts.0." in key for key in tensors):
            del settings.quantization_config  # nothing is left for a quantizer to do
        loaded, report = type(like).from_pretrained(
            folder if tensors is None else None,
            config=settings,
            state_dict=tensors and dict(tensors),
            dtype=dtype,
            output_loading_info=True,
            attn_implementation=like.config._attn_implementation,
        )
        if not dequantize:
            loaded.hf_quantizer.compressor.decompress_model(loaded)
        _complete(loaded, config, dtype)
    return loaded, report


def _without_refusals(config: Mapping[str, Any]) -> dict[str, Any]:
    """A `quantization_config` without the keys that keep other programs from loading it."""
    groups = {
        name: {key: value for key, value in group.items() if not key.startswith(REFUSAL)}
        for name, group in config["config_groups"].items()
        if not name.startswith(REFUSAL)
    }
    return {**config, "config_groups": groups}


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
        config = _without_refusals(config)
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
