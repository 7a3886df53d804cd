"""Loading diffusers pipelines. The model that ptq quantizes is a pipeline's denoiser."""

import inspect
import json
import sys
from collections.abc import Container, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ptq.errors import PtqError, explained, listing, needing
from ptq.execution.batches import device_of, float_dtype_of
from ptq.models import hub
from ptq.models.adapters import refuse_adapter_files
from ptq.models.hugging_face import from_pretrained
from ptq.models.prequantized import refuse_dropped_tensors, refuse_quantized

_INDEX = "model_index.json"
_DENOISERS = ("unet", "transformer")


@contextmanager
def _library() -> Iterator[Any]:
    """Import diffusers, and keep its logging quiet inside the `with` block."""
    with needing("diffusion", "a diffusers model"):
        import diffusers
    logging: Any = diffusers.utils.logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity(logging.CRITICAL)
    logging.disable_progress_bar()
    try:
        yield diffusers
    finally:
        logging.set_verbosity(verbosity)


def is_denoiser(model: nn.Module) -> bool:
    modeling = sys.modules.get("diffusers.models.modeling_utils")
    return modeling is not None and isinstance(model, modeling.ModelMixin)


def architecture_name(model: nn.Module, known: Container[str]) -> str | None:
    """The diffusers architecture that the model is or extends. None for any other model.

    A class outside diffusers counts if its name is `known`, as projects often copy a model's file.
    """
    if not is_denoiser(model):
        return None
    for cls in type(model).__mro__:
        if cls.__name__ in known or cls.__module__.startswith("diffusers."):
            return None if cls.__name__.endswith("Mixin") else cls.__name__
    return None


def pipeline_index(source: str) -> dict[str, Any] | None:
    """Read a pipeline's model_index.json from a folder or the hub. None if it is no pipeline."""
    path = Path(source, _INDEX)
    if not Path(source).is_dir():
        from huggingface_hub import hf_hub_download

        try:
            repository, revision = hub.split(source)
            path = Path(hf_hub_download(repository, _INDEX, revision=revision))
        except Exception:  # the caller reports the error from loading it with transformers
            return None
    with explained(f"cannot read {path}"):
        return dict(json.loads(path.read_bytes())) if path.is_file() else None


def denoiser_name(index: Any, source: str) -> str:
    """Which part of the pipeline is its denoiser: "unet" or "transformer"."""
    for name in _DENOISERS:
        if (index.get(name) or [None])[0]:
            return name
    raise PtqError(f"{source} has neither a unet nor a transformer to quantize")


def _model_class(diffusers: Any, name: str) -> Any:
    found = getattr(diffusers, name, None)
    if not (isinstance(found, type) and issubclass(found, diffusers.ModelMixin)):
        raise PtqError(f"this version of diffusers has no model {name!r}")
    return found


def _refuse_misread(source: str, part: str) -> None:
    """Raise if diffusers would take a part's codes for weights, or ignore its adapter."""
    refuse_adapter_files(source, part)
    refuse_quantized(source, part)


def load_denoiser(source: str, index: dict[str, Any], dtype: torch.dtype | None) -> nn.Module:
    name = denoiser_name(index, source)
    _refuse_misread(source, name)
    with _library() as diffusers, explained(f"cannot load the {name} of {source!r}"):
        model, info = from_pretrained(
            _model_class(diffusers, index[name][1]),
            source,
            subfolder=name,
            torch_dtype=dtype,
            output_loading_info=True,
        )
    refuse_dropped_tensors(source, model, info["unexpected_keys"])
    if missing := sorted(info["missing_keys"]):
        raise PtqError(f"the {name} of {source} has no weights for {listing(missing)}")
    vars(model)["name_or_path"] = source
    return model


def load_pipeline(source: str, denoiser: nn.Module) -> Any:
    """Load the rest of the pipeline around a denoiser that is already loaded."""
    if (index := pipeline_index(source)) is None:
        raise PtqError(f"prompts need the pipeline, and {source} is not one. Name it with --model.")
    for part, entry in index.items():
        is_present = isinstance(entry, list) and any(entry)
        if is_present and part != denoiser_name(index, source):
            _refuse_misread(source, part)
    with _library() as diffusers, explained(f"cannot load the pipeline {source!r}"):
        parts = {denoiser_name(index, source): denoiser, "torch_dtype": float_dtype_of(denoiser)}
        pipeline = from_pretrained(diffusers.DiffusionPipeline, source, **parts)
    if "prompt" not in inspect.signature(pipeline.__call__).parameters:
        raise PtqError(f"{type(pipeline).__name__} takes no prompt. Calibrate it from Python.")
    pipeline.set_progress_bar_config(disable=True)
    return pipeline.to(device_of(denoiser))


def build(name: str, config: Any) -> nn.Module:
    """Build a denoiser from its config, with its weights allocated but not initialized."""
    with _library() as diffusers:
        from diffusers.models.modeling_utils import no_init_weights

        with no_init_weights():
            return _model_class(diffusers, name).from_config(config)
