"""Loading transformers models, with their tokenizers and processors."""

import inspect
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ptq.errors import PtqError, cause, explained, listing
from ptq.execution.batches import float_dtype_of
from ptq.execution.patching import inference
from ptq.models import diffusion

_ONLY_FOR_TRAINING = ("masked_spec_embed", "mask_token")
_KINDS = {"pixel_values": "images", "input_values": "audio", "input_features": "audio"}
_DECODER_TOKENS = 48


@contextmanager
def quiet() -> Iterator[None]:
    """Silence transformers' logging. ptq reports the problems that matter in its own words."""
    from transformers.utils import logging

    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity(logging.CRITICAL)
    if not sys.stderr.isatty():
        logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def load_pretrained(source: str, dtype: torch.dtype | str, trust_remote_code: bool) -> nn.Module:
    """Load a float model as the class that its config names. No weight may be left random.

    A missing pooler is removed, and a missing weight that only training uses is set to zero. Any
    other missing weight is an error.
    """
    with quiet(), explained(f"cannot load the model {source!r}"):
        config = config_of(source, trust_remote_code)
        if getattr(config, "quantization_config", None):
            raise PtqError(f"{source} is already quantized. Start from the float model.")
        name = (config.architectures or ["AutoModel"])[0]
        model, info = model_class(config, name, source, trust_remote_code).from_pretrained(
            source, dtype=dtype, trust_remote_code=trust_remote_code, output_loading_info=True
        )
    missing = sorted(info["missing_keys"])
    if any(name.startswith("pooler.") for name in missing):
        model.pooler, missing = None, [n for n in missing if not n.startswith("pooler.")]
    for name in [name for name in missing if name.endswith(_ONLY_FOR_TRAINING)]:
        nn.init.zeros_(model.get_parameter(name))
        missing.remove(name)
    if missing:
        raise PtqError(
            f"{source} has no weights for {listing(missing)}, so {type(model).__name__} would "
            "get random ones. Check `architectures` in its config.json."
        )
    return model


def config_of(source: str, trust_remote_code: bool) -> Any:
    from transformers import AutoConfig

    try:
        return AutoConfig.from_pretrained(source, trust_remote_code=trust_remote_code)
    except ValueError as error:
        if "trust_remote_code" in str(error):
            raise needs_trust(source) from None
        raise
    except OSError as error:
        if os.path.isdir(source):
            raise
        raise PtqError(
            f"the model {source!r} is not a local folder, and the hub did not supply it: "
            f"{cause(error.__cause__ or error)[:200]}"
        ) from error


def needs_trust(source: str) -> PtqError:
    """The error for a model that cannot load without --trust-remote-code."""
    return PtqError(
        f"{source} needs code of its own to load. Read that code, and if you trust it, pass "
        "--trust-remote-code (in Python, trust_remote_code=True)."
    )


def model_class(config: Any, name: str, source: str, trust_remote_code: bool) -> Any:
    """The class that loads the architecture `name`. For trusted remote code, an Auto class."""
    import transformers

    own = getattr(transformers, name, None)
    is_model = isinstance(own, type) and issubclass(own, transformers.PreTrainedModel)
    for auto, target in (getattr(config, "auto_map", None) or {}).items():
        if auto.startswith("AutoModel") and str(target).endswith(f".{name}"):
            if trust_remote_code:
                return getattr(transformers, auto)
            if not is_model:
                raise needs_trust(source)
    if not is_model and name != "AutoModel":
        raise PtqError(f"{source} is a {name}, which this version of transformers does not have")
    return own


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


def load_compressed(folder: Path, like: Any) -> nn.Module:
    """A compressed-tensors export, as transformers loads it, with its weights unpacked."""
    with quiet(), redirect_stderr(io.StringIO()), explained("transformers cannot load the export"):
        loaded = type(like).from_pretrained(folder, dtype="auto")
        loaded.hf_quantizer.compressor.decompress_model(loaded)
    return loaded


def is_transformers_model(model: nn.Module) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(model, modeling.PreTrainedModel)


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


def is_causal_language_model(model: Any) -> bool:
    return (
        is_transformers_model(model)
        and model.can_generate()
        and not getattr(model.config, "is_encoder_decoder", False)
    )
