"""What kind of input a model takes, and the tokenizer or processor that makes it."""

import inspect
from contextlib import suppress
from typing import Any

from torch import nn

from ptq.errors import PtqError, explained, warn
from ptq.execution.batches import is_graph
from ptq.models import diffusion, hub
from ptq.models.decoding import writes_text
from ptq.models.hugging_face import from_pretrained, has_companions, is_transformers_model, quiet
from ptq.models.published import sources_of
from ptq.models.stored_files import find_file

_KINDS = {
    "pixel_values": "images",
    "input_values": "audio",
    "input_features": "audio",
    "audio_input_features": "audio",
}
_LOADERS = {
    "text": ("tokenizer", "AutoTokenizer"),
    "multimodal": ("tokenizer", "AutoTokenizer"),
    "images": ("image processor", "AutoImageProcessor"),
    "audio": ("feature extractor", "AutoFeatureExtractor"),
}


def load_processor(source: str, model: Any, trust_remote_code: bool, offline: bool = False) -> Any:
    """The tokenizer, processor or pipeline that makes the model's inputs.

    A model of speech, or of text with pictures or sound, gets its whole processor, if the source
    has all of its parts. Otherwise it gets the part that makes its main input.
    """
    import transformers

    kind, options = input_kind(model), {"trust_remote_code": trust_remote_code}
    if kind == "prompts":
        return diffusion.load_pipeline(source, model)
    if is_graph(model):
        source = _home_of_graph(source)
    (what, loader), options["local_files_only"] = _LOADERS[kind], offline
    with quiet(), explained(f"cannot load the {what} of {source!r}"):
        part = from_pretrained(getattr(transformers, loader), source, **options)
    if what == "tokenizer" and not _has_vocabulary(part):
        raise PtqError(f"{source} has no tokenizer files. Add them, or pass a file of tensors.")
    if kind == "multimodal" or (kind != "text" and writes_text(model)):
        try:
            with quiet(), explained(f"cannot load the whole processor of {source!r}"):
                whole = from_pretrained(transformers.AutoProcessor, source, **options)
        except PtqError as error:
            warn(f"{error}. Only its {what} is used.")
        else:
            return whole if _has_vocabulary(getattr(whole, "tokenizer", None)) else part
    return part


def _home_of_graph(source: str) -> str:
    home = str(hub.local_folder(source)) if hub.is_graph_file(source) else source
    names = (
        "tokenizer.json",
        "tokenizer_config.json",
        "vocab.txt",
        "vocab.json",
        "preprocessor_config.json",
    )
    if not any(find_file(home, name) for name in names):
        raise needs_tensors()
    return home


def needs_tensors() -> PtqError:
    return PtqError(
        "this model has no tokenizer or image processor, so --data has to be a file of "
        "tensors (.safetensors, .npz, .npy or .pt) that holds its inputs"
    )


def tokenizer_of(processor: Any) -> Any:
    """The tokenizer that a processor holds or is. None if there is none."""
    tokenizer = getattr(processor, "tokenizer", processor)
    return tokenizer if hasattr(tokenizer, "all_special_ids") else None


def own_tokenizer(model: nn.Module) -> Any:
    """The tokenizer that a transformers model was loaded beside, if it is on this machine."""
    for source in sources_of(model) if has_companions(model) else ():
        with suppress(PtqError):
            return tokenizer_of(load_processor(source, model, False, offline=True))
    return None


def _has_vocabulary(tokenizer: Any) -> bool:
    """Without its files, transformers builds a tokenizer that knows only the special tokens."""
    return tokenizer is not None and len(tokenizer) > len(set(tokenizer.all_special_ids))


def input_kind(model: nn.Module) -> str:
    """What the model takes: text, images, audio, multimodal, or a denoiser's prompts."""
    if diffusion.is_denoiser(model):
        return "prompts"
    if media_beside_text(model):
        return "multimodal"
    return _KINDS.get(getattr(model, "main_input_name", ""), "text")


def media_beside_text(model: nn.Module) -> tuple[str, ...]:
    """Which of `images` and `audio` a multimodal model takes. Empty for any other model."""
    names = inspect.signature(type(model).forward).parameters
    if not (is_transformers_model(model) and "input_ids" in names):
        return ()
    if getattr(model.config, "is_encoder_decoder", False):
        return ()
    return tuple(dict.fromkeys(kind for name, kind in _KINDS.items() if name in names))
