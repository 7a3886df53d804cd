"""Deciding which of a model's modules make up each module in the file, or refusing the model."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from ptq.errors import PtqError, explained, listing, warn
from ptq.export.comfyui import transformer_layouts
from ptq.export.comfyui.layouts import Config, Layout, Source
from ptq.export.comfyui.unet_layout import unet
from ptq.layers import QuantLayer, quant_layers
from ptq.models import diffusion

_TRANSFORMERS: dict[str, Callable[[Config], Layout]] = {
    "FluxTransformer2DModel": transformer_layouts.flux,
    "Flux2Transformer2DModel": transformer_layouts.flux2,
    "SD3Transformer2DModel": transformer_layouts.sd3,
    "QwenImageTransformer2DModel": transformer_layouts.qwen_image,
    "HiDreamImageTransformer2DModel": transformer_layouts.hidream,
    "ErnieImageTransformer2DModel": transformer_layouts.ernie_image,
    "Kandinsky5Transformer3DModel": transformer_layouts.kandinsky5,
}
_UNET = "UNet2DConditionModel"
_KNOWN = (*_TRANSFORMERS, _UNET)


def layout_of(model: nn.Module) -> Layout:
    """The layout with just the modules that this model has. Refuses what ComfyUI would misread."""
    layout = _architecture_layout(model)
    owners = dict.fromkeys(key.rpartition(".")[0] for key in model.state_dict())
    if not layout.modules:
        return layout._replace(modules={name: Source((name,)) for name in owners})
    modules = {k: v for k, v in layout.modules.items() if all(part in owners for part in v.parts)}
    placed = {part for source in modules.values() for part in source.parts}
    if extra := [name for name in owners if name not in placed]:
        raise PtqError(
            f"ComfyUI's version of {type(model).__name__} has no place for {listing(extra, 3)}. "
            "Quantize the model as it is published, with adapters merged and projections unfused."
        )
    _require_shared_scales(modules, quant_layers(model))
    return layout._replace(modules=modules)


def _architecture_layout(model: Any) -> Layout:
    name = diffusion.architecture_name(model, _KNOWN)
    if name is None:
        _refuse_wrapped(model)
        return Layout()
    config, layout = dict(model.config), None
    config["out_channels"] = config.get("out_channels") or config.get("in_channels")
    with explained(f"the config of this {name} lacks one of diffusers' keys", KeyError):
        if name in _TRANSFORMERS:
            layout = _TRANSFORMERS[name](config)
        elif name == _UNET:
            layout = unet(config, dict(model.named_modules()))
    if layout is None:
        raise PtqError(
            f"cannot export this {name} for ComfyUI, which would drop its scales or not recognize "
            "it under diffusers' names. ptq knows its names for the UNets of SD 1, SD 2 and SDXL, "
            f"and for {', '.join(_TRANSFORMERS)}."
        )
    # A file that ComfyUI fails to load misleads nobody, and a custom node may still read it.
    if sizes := _differences(config, layout.sizes):
        warn(f"ComfyUI's own loader will fail on this {name}, because it assumes {sizes}")
    elif settings := _differences(config, layout.settings):
        raise PtqError(f"ComfyUI would compute this {name} wrongly, because it assumes {settings}")
    return layout


def _refuse_wrapped(model: nn.Module) -> None:
    """ComfyUI strips a prefix such as `model.`, finds diffusers' names, and drops the scales."""
    for name, module in model.named_modules():
        inner = diffusion.architecture_name(module, _KNOWN)
        if inner in _KNOWN and any(isinstance(m, QuantLayer) for m in module.modules()):
            raise PtqError(
                f"ComfyUI cannot read the scales of the {inner} inside this "
                f"{type(model).__name__}. Export its module {name} instead."
            )


def _differences(config: Config, assumed: Config) -> str:
    found = {k: list(v) if isinstance(v, tuple) else v for k, v in config.items()}
    return "; ".join(
        f"that {key} is {value}, not {found.get(key)}"
        for key, value in assumed.items()
        if found.get(key) != value
    )


def _require_shared_scales(modules: Mapping[str, Source], layers: Mapping[str, QuantLayer]) -> None:
    """A fused tensor has one format and one pair of scales. Rescaling a part would round twice."""
    for name, source in modules.items():
        parts = [layers[part] for part in source.parts if part in layers]
        fusion = f"ComfyUI fuses {listing(source.parts)} into {name}"
        if 0 < len(parts) < len(source.parts):
            raise PtqError(
                f"{fusion}, but only some of them are quantized. Quantize them all, or calibrate "
                f"again with this in the recipe: `exclude: {json.dumps(source.parts)}`"
            )
        if len({part.record.weights.format for part in parts}) > 1:
            raise PtqError(
                f"{fusion}, but their formats differ. Calibrate again with `overrides` that match "
                "all of them or none."
            )
        for key in ("weight_scale", "input_scale"):
            scales = [getattr(part, key) for part in parts]
            if not all(torch.equal(scale, scales[0]) for scale in scales):
                raise PtqError(
                    f"{fusion}, which has one {key}, but theirs differ. Calibrate again with "
                    "`server: comfyui` in the recipe, as fp8-comfyui has."
                )
