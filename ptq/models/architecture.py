"""Describing a model so that its config rebuilds it, and rebuilding it."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

from ptq.errors import explained
from ptq.execution.batches import is_graph
from ptq.layers import QuantLayer, quant_embeddings
from ptq.layers.attention import QuantAttention
from ptq.layers.geometry import geometry_of, stock_class
from ptq.layers.records import record_of
from ptq.layers.rewrites import rewrites_in
from ptq.models import diffusion, kv_cache
from ptq.models.hugging_face import (
    config_of,
    from_pretrained,
    is_transformers_model,
    model_class,
    quiet,
)
from ptq.models.stored_files import find_file
from ptq.recipe.settings import Strict


class Architecture(Strict):
    """What rebuilds a model from its config.json, without its weights."""

    name: str
    """A class in the library, or in the model's remote code."""
    library: Literal["transformers", "diffusers", "onnx"] = "transformers"
    """An ONNX source is rebuilt from its skeleton, which is among the checkpoint's tensors."""
    remote_code: bool = False
    pooler: bool = True
    """False for an encoder that was saved without one."""
    # Only these two, because transformers may take another string for a kernel to download.
    attention: Literal["eager", "sdpa"] | None = None


def describe(model: Any) -> Architecture | None:
    """Describe how to rebuild the model from its config. None if that would build another model."""
    if is_graph(model):
        return Architecture(name="graph", library="onnx")
    home = type(model).__module__.partition(".")[0]
    if diffusion.is_denoiser(model) and home == "diffusers":
        architecture = Architecture(name=type(model).__name__, library="diffusers")
        with torch.device("meta"):
            stock = diffusion.build(architecture.name, model.config)
    elif is_transformers_model(model) and home in ("transformers", "transformers_modules"):
        architecture = Architecture(
            name=type(model).__name__,
            remote_code=home != "transformers",
            pooler=getattr(model, "pooler", True) is not None,
            attention=_attention_of(model),
        )
        stock = skeleton_of(model)
    else:
        return None
    record = record_of(model)
    changed = {
        *record.folded_norms,
        *rewrites_in(model),
        *(f"{name}.{kv_cache.CHILD}" for name in kv_cache.cache_scales(model)),
        *(name for name, m in model.named_modules() if isinstance(m, QuantAttention)),
        *["pooler"] * (not architecture.pooler),
    }
    ours, theirs = (dict(_structure(each, "", changed)) for each in (model, stock))
    for name, embedding in quant_embeddings(model).items():  # it stands for any class of embedding
        kind, _ = theirs.get(name) or (object, None)
        ours[name] = kind, [embedding.record.geometry.shape]
    return architecture if ours == theirs else None


def skeleton_of(model: Any) -> Any:
    """What a transformers model's config builds, with no memory for its weights."""
    config = type(model.config).from_dict(model.config.to_dict())
    with quiet(), torch.device("meta"):
        return type(model)._from_config(config, attn_implementation=_attention_of(model))


def _attention_of(model: Any) -> Any:
    attention = model.config._attn_implementation
    return attention if attention in ("eager", "sdpa") else None


def _structure(module: Any, name: str, left_out: set[str]) -> Iterator[tuple[str, Any]]:
    """Yield what identifies each module, so that two models' structures can be compared.

    A linear or convolution layer gives only its weight's shape, so that it matches its quantized
    version. Any other module gives its class and the shapes of its parameters.
    """
    if name in left_out:
        return
    if isinstance(module, QuantLayer) or stock_class(module):
        geometry = module.geometry if isinstance(module, QuantLayer) else geometry_of(module)
        yield name, geometry.shape
        return
    yield name, (type(module), [p.shape for p in module.parameters(recurse=False)])
    for key, child in module.named_children():
        yield from _structure(child, f"{name}.{key}".lstrip("."), left_out)


def rebuild(source: str, architecture: Architecture, dtype: torch.dtype | None) -> nn.Module:
    """Build the model from its config.json, with its weights allocated but not initialized."""
    folder = Path(source)
    if architecture.library == "diffusers":
        with explained(f"cannot build the model from {folder / 'config.json'}"):
            return diffusion.build(
                architecture.name, dict(json.loads((folder / "config.json").read_bytes()))
            )
    from transformers import GenerationConfig
    from transformers.initialization import no_init_weights

    with quiet(), explained(f"cannot build the model from {folder / 'config.json'}"):
        config = config_of(source, architecture.remote_code)
        cls = model_class(config, architecture.name, source, architecture.remote_code)
        options = {"dtype": dtype, "attn_implementation": architecture.attention}
        with no_init_weights():
            if architecture.remote_code:
                model = cls.from_config(config, trust_remote_code=True, **options)
            else:
                model = cls._from_config(config, experts_implementation=None, **options)
        if not architecture.pooler:
            model.pooler = None
    if model.can_generate() and (path := find_file(source, "generation_config.json")):
        with quiet(), explained(f"cannot read {path}"):
            model.generation_config = from_pretrained(GenerationConfig, source)
    return model
