"""What kind of input a model takes, and the tokenizer or processor that makes it."""

import inspect
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from ptq.errors import PtqError, explained
from ptq.execution.batches import float_dtype_of
from ptq.execution.patching import inference
from ptq.models import diffusion
from ptq.models.hugging_face import is_transformers_model, quiet

_KINDS = {"pixel_values": "images", "input_values": "audio", "input_features": "audio"}
_DECODER_TOKENS = 48


def load_processor(source: str, model: Any, trust_remote_code: bool, offline: bool = False) -> Any:
    """The tokenizer, processor or pipeline that makes the model's main input."""
    import transformers

    kind = input_kind(model)
    if kind == "prompts":
        return diffusion.load_pipeline(source, model)
    what, name = {
        "text": ("tokenizer", "AutoTokenizer"),
        "images": ("image processor", "AutoImageProcessor"),
        "audio": ("feature extractor", "AutoFeatureExtractor"),
    }[kind]
    auto = getattr(transformers, name)
    with quiet(), explained(f"cannot load the {what} of {source!r}"):
        processor = auto.from_pretrained(
            source, trust_remote_code=trust_remote_code, local_files_only=offline
        )
    # Without its files, transformers builds a tokenizer that knows only the special tokens.
    if kind == "text" and len(processor) <= len(set(processor.all_special_ids)):
        raise PtqError(f"{source} has no tokenizer files. Add them, or pass a file of tensors.")
    return processor


def own_processor(model: nn.Module) -> Any:
    """The tokenizer or processor from the model's own source, or None. Never downloads."""
    with suppress(PtqError):  # a model built from a config has none
        if is_transformers_model(model) and (source := getattr(model, "name_or_path", None)):
            return load_processor(source, model, False, offline=True)
    return None


def input_kind(model: nn.Module) -> str:
    """What the model takes: "text", "images", "audio" or, for a denoiser, "prompts"."""
    if diffusion.is_denoiser(model):
        return "prompts"
    return _KINDS.get(getattr(model, "main_input_name", ""), "text")


def decoder_inputs(model: Any, sample: dict[str, Tensor]) -> dict[str, Tensor]:
    """Make realistic decoder inputs for one sample. Empty unless the model is an encoder-decoder.

    They are the model's own greedy answer to the sample. A model that cannot generate gets the
    sample's ids, shifted right.
    """
    if not getattr(model.config, "is_encoder_decoder", False):
        return {}
    names = inspect.signature(model.forward).parameters
    start = torch.tensor([getattr(model.config, "decoder_start_token_id", None) or 0])
    if not model.can_generate():
        ids = torch.cat([start, sample.get("input_ids", start)[:-1]])
    else:
        from transformers import GenerationMixin

        dtype, config = float_dtype_of(model), model.config
        batch = {
            k: t[None].to(model.device, dtype if t.is_floating_point() else None)
            for k, t in sample.items()
        }
        limits = (
            getattr(config, k, None) for k in ("max_target_positions", "max_position_embeddings")
        )
        most = min([_DECODER_TOKENS, *filter(None, limits)]) - 1
        options = {"max_new_tokens": most, "min_length": 0, "num_beams": 1, "do_sample": False}
        with quiet(), inference(model), explained("the model cannot generate its decoder's input"):
            # The base method, since a model's own may strip the tokens that start the answer.
            answer: Any = GenerationMixin.generate(model, **batch, **options)
        ids = getattr(answer, "sequences", answer)[0].cpu()
    inputs = {"decoder_input_ids": ids, "decoder_attention_mask": torch.ones_like(ids)}
    return {name: tensor for name, tensor in inputs.items() if name in names}
