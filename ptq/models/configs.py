"""A model's config.json, for an export that needs no other file of the model's."""

from typing import Any

from ptq.models import diffusion
from ptq.models.hugging_face import is_transformers_model


def config_json(model: Any) -> str | None:
    """The file's text. None for a model that is neither transformers' nor diffusers'."""
    if is_transformers_model(model):
        return model.config.to_json_string()
    if diffusion.is_denoiser(model) and hasattr(model, "to_json_string"):
        return model.to_json_string()
    return None
