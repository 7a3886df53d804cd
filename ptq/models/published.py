"""The files that a float model was published in: its tensors' names and dtypes, and the rest."""

import hashlib
import os
import shutil
import zipfile
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from ptq.errors import PtqError, explained
from ptq.execution.batches import float_dtype_of
from ptq.execution.signature import dtype_name, dtype_named
from ptq.execution.spool import raw_bytes
from ptq.layers.records import Published, record_of
from ptq.models import adapters
from ptq.models.hugging_face import is_transformers_model, quiet
from ptq.models.stored_files import find_weights

# Only files of these names are copied, because a model's folder may also hold its owner's data.
_TOKENIZER_FILES = (
    *("token*.json", "special_tokens_map.json", "added_tokens.json", "tekken.json", "*vocab.json"),
    *("vocab*.json", "vocab.txt", "merges.txt", "*.codes", "*.model", "*.model.v?", "*.spm"),
    *("*.tiktoken", "normalizer.json", "chat_template*", "additional_chat_templates/*"),
    "tokenization_*.py",
)
_OTHER_FILES = (
    *("*processor_config.json", "*processing_*.py", "feature_extraction_*.py"),
    *("LICENSE*", "NOTICE*"),
)
_FLOATS = ("float32", "bfloat16", "float16")


def source_name(model: nn.Module) -> str | None:
    """The folder or hub id that the float model, or its adapter, came from."""
    source = record_of(model).provenance.source or vars(model).get(adapters.MERGED_FROM)
    source = source or getattr(model, "name_or_path", None)
    return source if source and isinstance(source, str) else None


def local_folder(source: str | None) -> Path | None:
    """The model's folder, or the hub's cached copy of it. Nothing is downloaded."""
    from huggingface_hub import try_to_load_from_cache

    if not source:
        return None
    if os.path.isdir(folder := os.path.expanduser(source)):
        return Path(folder)
    with suppress(ValueError):  # the source is not a valid hub id
        for name in ("config.json", "model_index.json", adapters.CONFIG):
            if isinstance(cached := try_to_load_from_cache(source, name), str):
                return Path(cached).parent
    return None


def weight_files(model: nn.Module) -> list[Path]:
    """The float model's weight files, if they are on this machine. An adapter's are its base's."""
    folder = local_folder(source_name(model)) if is_transformers_model(model) else None
    with suppress(PtqError):  # the base, or a shard, is gone
        if folder and (folder / adapters.CONFIG).is_file():
            folder = local_folder(adapters.base_of(str(folder)))
        return find_weights(str(folder)) if folder else []
    return []


def stored_tensors(files: Collection[Path]) -> Iterator[tuple[str, Tensor]]:
    """Each tensor of the files with its name. It is mapped into memory, and read only when used."""
    for path in files:
        with explained(f"cannot read {path}"):
            if path.suffix == ".safetensors":
                with safe_open(path, "pt") as file:
                    yield from ((key, file.get_tensor(key)) for key in file.keys())  # noqa: SIM118
            else:
                state = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
                yield from ((k, t) for k, t in state.items() if isinstance(t, Tensor))


def read_published(files: Collection[Path]) -> Published | None:
    """Describe the weight files. None if there are none."""
    if not files:
        return None
    digest, dtypes, sizes = hashlib.sha256(), {}, Counter[str]()
    for key, tensor in stored_tensors(files):
        digest.update(key.encode() + raw_bytes(tensor.reshape(-1)[:16]))
        dtypes[key] = dtype_name(tensor.dtype)
        sizes[dtypes[key]] += tensor.numel()
    main: Any = max(_FLOATS, key=lambda name: sizes[name])
    return Published(dtype=main, tensors=dtypes, digest=digest.hexdigest()) if dtypes else None


def published_of(model: nn.Module) -> Published | None:
    """How the model was published: from its record, or else from its source's files."""
    return record_of(model).provenance.published or read_published(weight_files(model))


def published_tensors(model: nn.Module) -> dict[str, str] | None:
    published = published_of(model)
    return published.tensors if published else None


def published_dtype(model: nn.Module) -> torch.dtype:
    """The dtype to serve the model in: its source's if it was widened to float32, else its own."""
    own, published = float_dtype_of(model), published_of(model)
    return dtype_named(published.dtype) if published and own == torch.float32 else own


def copy_companions(model: nn.Module, folder: Path) -> None:
    """Copy the tokenizer, processor, template and licence files that `folder` does not have yet.

    They come, unchanged, from the checkpoint that the model was loaded from, or else its source.
    One tokenizer's files are never mixed with another's.
    """
    if not is_transformers_model(model):
        return
    for source in dict.fromkeys((getattr(model, "name_or_path", None), source_name(model))):
        if (home := _with_companions(source)) is None:
            continue
        has_tokenizer = (folder / "tokenizer_config.json").exists()
        patterns = _OTHER_FILES if has_tokenizer else (*_TOKENIZER_FILES, *_OTHER_FILES)
        for path in (*home.glob("*"), *home.glob("additional_chat_templates/*")):
            name = path.relative_to(home).as_posix()
            wanted = path.is_file() and any(fnmatchcase(name, pattern) for pattern in patterns)
            if wanted and not (folder / name).exists():
                with explained(f"cannot copy {path}", OSError):
                    (folder / name).parent.mkdir(exist_ok=True)
                    shutil.copyfile(path, folder / name)


def _with_companions(source: str | None) -> Path | None:
    """The source's local folder. A hub model's cache first gets the files that loading skipped."""
    from huggingface_hub import snapshot_download

    home = local_folder(source)
    if source and home and not os.path.isdir(os.path.expanduser(source)):
        with suppress(Exception):  # without the hub, the cache has what loading the model needed
            patterns = [*_TOKENIZER_FILES, *_OTHER_FILES]
            with quiet():
                snapshot_download(source, revision=home.name, allow_patterns=patterns)
    return home
