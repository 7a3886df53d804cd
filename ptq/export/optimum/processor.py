"""The tokenizer or processor of an Optimum folder, in files that transformers 4 can load.

The float model's own files are best, since most were written by version 4. Files that version 5
wrote, there or in the checkpoint, are converted.
"""

import json
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from ptq.errors import PtqError, explained, warn
from ptq.export.optimum.config import Json, write_json
from ptq.layers.records import record_of
from ptq.models import processors
from ptq.models.hugging_face import quiet
from ptq.models.published import sources_of
from ptq.models.stored_files import find_file
from ptq.progress import log

_TOKENIZER, _PROCESSOR = "tokenizer_config.json", "processor_config.json"
_PREPROCESSOR = "preprocessor_config.json"
# A tokenizer's class names the files of its vocabulary itself.
_FILES = [_TOKENIZER, _PROCESSOR, _PREPROCESSOR, "tokenizer.json", "special_tokens_map.json"]
_FILES += ["added_tokens.json", "chat_template.jinja", "chat_template.json"]
_TOKENIZER_SETTINGS = ("special_tokens_map", "chat_template", "padding_side", "model_max_length")


def write_processor(model: Any, processor: Any, folder: Path) -> None:
    """Write `processor`, or else the model's own: from the float model, or from the checkpoint."""
    own = processor or _saved_processor(model)
    source = record_of(model).provenance.source
    if processor is None and source and (files := _source_files(model, source, own)):
        for name, path in files.items():
            shutil.copyfile(path, folder / name)
    elif own is not None:
        log.info("Converting the tokenizer or processor for transformers 4")
        with quiet(), explained(f"cannot save the {type(own).__name__}"):
            own.save_pretrained(folder)
    else:
        where = f"the checkpoint has none, nor has {source}" if source else "the model has none"
        warn(
            f"the folder lacks a tokenizer or processor: {where}. Copy their files into it, or "
            "pass processor= to ptq.export_optimum."
        )
    _convert_tokenizer(folder)
    _convert_preprocessor(folder)


def _saved_processor(model: Any) -> Any:
    """The processor beside the files that the model was loaded from, if they have one."""
    with suppress(PtqError):
        for source in sources_of(model)[:1]:
            return processors.load_processor(source, model, False, offline=True)
    return None


def _source_files(model: Any, source: str, own: Any) -> dict[str, Path]:
    """The float model's files. Empty if it is gone, or if they differ from `own` in meaning."""
    with suppress(PtqError):
        theirs = processors.load_processor(source, model, False, offline=True)
        if own is None or _meaning(theirs) == _meaning(own):
            vocabulary = getattr(processors.tokenizer_of(theirs), "vocab_files_names", {})
            found = {name: find_file(source, name) for name in (*_FILES, *vocabulary.values())}
            return {name: path for name, path in found.items() if path}
    return {}


def _meaning(processor: Any) -> list[Any]:
    """What a user might have changed before saving a checkpoint: tokens, templates and sizes."""
    found = []
    if (tokenizer := processors.tokenizer_of(processor)) is not None:
        found += [tokenizer.get_vocab(), *(getattr(tokenizer, k) for k in _TOKENIZER_SETTINGS)]
    for name in ("feature_extractor", "image_processor"):
        part = getattr(processor, name, processor)
        if part is not tokenizer and (part is not processor or tokenizer is None):
            found.append(json.loads(part.to_json_string()) | {"processor_class": None})
    return found


def _read(path: Path) -> Json:
    with explained(f"cannot read {path.name} of the tokenizer or processor"):
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}


def _convert_tokenizer(folder: Path) -> None:
    old = _read(folder / _TOKENIZER)
    config = dict(old)
    if isinstance(config.get("extra_special_tokens"), list):  # version 4 wants a dict there
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    named = dict(config.pop("model_specific_special_tokens", None) or {})
    if space := named.pop("word_delimiter_token", None):  # decoding would skip it, if special
        added = config.get("added_tokens_decoder", {}).items()
        config["added_tokens_decoder"] = {i: t for i, t in added if t["content"] != space}
    if named:
        config["extra_special_tokens"] = named
    if config.get("tokenizer_class") == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
        # In version 4 this class also returns token_type_ids, which `generate` refuses.
        config.setdefault("model_input_names", ["input_ids", "attention_mask"])
    if config != old:
        write_json(folder / _TOKENIZER, config)


def _convert_preprocessor(folder: Path) -> None:
    """Version 5 keeps the settings for images and sound inside the processor's file."""
    whole, old = _read(folder / _PROCESSOR), _read(folder / _PREPROCESSOR)
    config = dict(old)
    for key in ("feature_extractor", "image_processor"):
        if isinstance(whole.get(key), dict):
            config = whole.pop(key) | {"processor_class": whole.get("processor_class")}
            write_json(folder / _PROCESSOR, whole)
    if name := config.get("image_processor_type"):
        config["image_processor_type"] = name.removesuffix("Pil")
    if config != old:
        write_json(folder / _PREPROCESSOR, config)
