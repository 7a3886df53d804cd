"""The files that go with a model's weights: its config, tokenizer, processor and licence.

People publish what ptq writes, and a model's folder may also hold its owner's data and credentials.
So each file is copied by its exact name, and local paths are taken out of the configs.
"""

import ast
import copy
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import nn

from ptq.errors import explained, warn
from ptq.execution.batches import float_dtype_of, is_graph
from ptq.models import diffusion, hub
from ptq.models.hugging_face import has_companions, is_transformers_model, quiet
from ptq.models.pooling import save_pooling
from ptq.models.published import sources_of
from ptq.models.stored_files import read_json

_TOKENIZER_CONFIG = "tokenizer_config.json"
_TEMPLATES = "additional_chat_templates"  # transformers loads every .jinja file in this folder
# Every class of tokenizer looks for these. Each class names the files of its vocabulary itself.
_TOKENIZER_FILES = (
    *(_TOKENIZER_CONFIG, "tokenizer.json", "special_tokens_map.json", "added_tokens.json"),
    *("tokenizer.model", "tekken.json", "tiktoken.model", "chat_template.jinja"),
)
_USUAL_VOCABULARIES = (
    *("vocab.json", "vocab.txt", "merges.txt", "bpe.codes", "normalizer.json", "spiece.model"),
    *("sentencepiece.bpe.model", "spm.model", "source.spm", "target.spm", "target_vocab.json"),
)
_PROCESSOR_CONFIGS = (
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
    "audio_tokenizer_config.json",
)
_LICENCES = tuple(
    f"{name}{suffix}"
    for name in (
        *("LICENSE", "LICENCE", "License", "license", "NOTICE", "Notice", "COPYING", "USE_POLICY"),
        *("LICENSE-MIT", "LICENSE-APACHE", "LICENSE-MODEL", "LICENSE-CODE", "MODEL_LICENSE"),
    )
    for suffix in ("", ".txt", ".md")
)
# What these keys hold is the model's own text, whatever it looks like: /home/feed may be a class.
_TEXT_KEY = re.compile(r"label|prompt|template|token(s|s_decoder)?$|^auto_map$")
_PATH_KEY = re.compile(r"^_?name_or_path$|(^|_)(file|dir|folder)s?$")
_PATH = re.compile(
    r"(^|[\s=\"'])(/[^/\s]+/|~[/\\]|\.\.?[/\\]|[A-Za-z]:[/\\]|\\\\|file://)"
    r"|\.(csv|tsv|jsonl?|txt|parquet|arrow|gz)$"
)


def save_companions(model: Any, processor: Any, folder: Path) -> None:
    """Write the config, the generation config, any pooling files, the processor and the licence.

    With no `processor`, the model's own tokenizer and processor files are copied as they are, since
    other versions of transformers cannot always read what this one writes.
    """
    with quiet():
        if is_transformers_model(model):
            if not type(model).__module__.startswith("transformers.") and model.is_remote_code():
                from transformers.dynamic_module_utils import custom_object_save

                custom_object_save(model, folder, config=model.config)
            config = copy.copy(model.config)
            config.dtype = float_dtype_of(model)  # it may have been cast
            config.save_pretrained(folder)
            save_pooling(model, folder)
            if model.can_generate():
                _save_generation_config(model, folder / "generation_config.json")
        elif is_graph(model):
            save_pooling(model, folder)
        elif diffusion.is_denoiser(model):
            model.save_config(folder)
        if processor is not None:
            processor.save_pretrained(folder)
    for home in _homes(model):
        if is_graph(model) and hasattr(model.config, "model_type"):
            _copy(["config.json"], home, folder)
        if has_companions(model):
            # One tokenizer's files are never mixed with another's.
            if not (folder / _TOKENIZER_CONFIG).exists():
                _copy(_tokenizer_files(home, model), home, folder)
            _copy(_processor_files(home), home, folder)
            if not hasattr(processor, "tokenizer"):  # this older file would beat its own template
                _copy(["chat_template.json"], home, folder)
        _copy(_LICENCES, home, folder)
    remove_local_paths(folder)


def copy_licence(model: nn.Module, folder: Path) -> None:
    for home in _homes(model):
        _copy(_LICENCES, home, folder)


def remove_local_paths(folder: Path) -> None:
    """Take local paths out of the folder's configs. A config that has none stays byte for byte."""
    for path in folder.rglob("*config*.json"):
        with explained(f"cannot read the model's {path.name}"):
            config = json.loads(path.read_bytes())
        if json.dumps(public := _without_paths(config, path.parent)) != json.dumps(config):
            path.write_text(json.dumps(public, indent=2, ensure_ascii=False) + "\n", "utf-8")


def _without_paths(config: Any, folder: Path, key: str = "") -> Any:
    if _TEXT_KEY.search(key):
        return config
    if isinstance(config, dict):
        kept = (
            k for k in config if not (_is_path(k, config[k], folder) or _is_path("", k, folder))
        )
        return {k: _without_paths(config[k], folder, k) for k in kept}
    if isinstance(config, list):
        items = (item for item in config if not _is_path(key, item, folder))
        return [_without_paths(item, folder, key) for item in items]
    return config


def _is_path(key: str, value: Any, folder: Path) -> bool:
    """Whether the setting names a place on this machine, and not one of the output's own files."""
    if not (isinstance(value, str) and value) or _TEXT_KEY.search(key):
        return False
    if Path(value).name == value and os.path.isfile(folder / value):
        return False
    exists = len(Path(value).parts) > 1 and os.path.exists(value)
    return bool(_PATH_KEY.search(key) or _PATH.search(value) or exists)


def _save_generation_config(model: Any, path: Path) -> None:
    """Copy the model's own file, unless its generation config has changed since it was loaded."""
    from transformers import GenerationConfig

    model.generation_config.to_json_file(path)
    home = hub.local_folder(next(iter(sources_of(model)), None))
    if home and (own := home / path.name).is_file():
        with suppress(OSError, ValueError):  # a file that was not loaded either
            if GenerationConfig.from_pretrained(home) == model.generation_config:
                path.write_bytes(own.read_bytes())


def _homes(model: nn.Module) -> Iterator[Path]:
    """The checkpoint that the model was loaded from, and then its float model's folder."""
    for source in sources_of(model):
        if home := hub.local_folder(source):
            if hub.is_id(source):
                _download_companions(source, home.name)
            yield home


def _download_companions(source: str, commit: str) -> None:
    """Loading a model downloads only the files that it reads, so the cache may lack the licence."""
    from huggingface_hub import constants, snapshot_download

    names = [*_TOKENIZER_FILES, *_USUAL_VOCABULARIES, *_PROCESSOR_CONFIGS, *_LICENCES]
    names += ["chat_template.json", f"{_TEMPLATES}/*.jinja"]
    try:
        if not constants.HF_HUB_OFFLINE:
            with quiet():
                snapshot_download(hub.split(source)[0], revision=commit, allow_patterns=names)
    except Exception:
        warn(f"the hub cannot be reached, so only the cached files of {source} are copied")


def _tokenizer_files(home: Path, model: Any) -> Iterator[str]:
    config = read_json(str(home), _TOKENIZER_CONFIG) or {}
    yield from _TOKENIZER_FILES
    yield from (Path(name).name for name in config.get("fast_tokenizer_files") or ())
    yield from _vocabulary_files(config.get("tokenizer_class"), model.config)
    yield from (f"{_TEMPLATES}/{path.name}" for path in (home / _TEMPLATES).glob("*.jinja"))
    yield from _own_code(home, config)


def _vocabulary_files(class_name: str | None, config: Any) -> Iterable[str]:
    import transformers

    name = class_name or getattr(config, "tokenizer_class", None)
    try:
        if not name:
            mapping: Any = transformers.TOKENIZER_MAPPING
            return mapping[type(config)].vocab_files_names.values()
        cls = getattr(transformers, name, None) or getattr(transformers, name.removesuffix("Fast"))
        return cls.vocab_files_names.values()
    except (AttributeError, KeyError, ImportError):  # the class is remote code, or needs a library
        return _USUAL_VOCABULARIES


def _processor_files(home: Path) -> Iterator[str]:
    for name in _PROCESSOR_CONFIGS:
        yield from (name, *_own_code(home, read_json(str(home), name) or {}))


def _own_code(home: Path, config: dict[str, Any]) -> Iterator[str]:
    """The remote code that a config names, what it imports, and the vocabularies that it names."""
    from transformers.dynamic_module_utils import get_relative_import_files

    classes = re.findall(r'"(\w+)\.\w+"', json.dumps(config.get("auto_map")))
    for module in (path for name in classes if (path := home / f"{name}.py").is_file()):
        with explained(f"cannot read {module}"):
            for path in (module, *map(Path, get_relative_import_files(module))):
                yield path.relative_to(home).as_posix()
                yield from _vocabularies_named_in(ast.parse(path.read_bytes()))


def _vocabularies_named_in(code: ast.AST) -> Iterator[str]:
    """The values of a tokenizer's `vocab_files_names`, found without running its code."""
    for node in (node for node in ast.walk(code) if isinstance(node, ast.Assign)):
        if "vocab_files_names" in ast.dump(node.targets[0]).lower():
            texts = (each.value for each in ast.walk(node.value) if isinstance(each, ast.Constant))
            yield from (text for text in texts if isinstance(text, str) and Path(text).name == text)


def _copy(names: Iterable[str], home: Path, folder: Path) -> None:
    """Copy those of these files that `home` has, and `folder` does not have yet."""
    for name in names:
        if (home / name).is_file() and not (folder / name).exists():
            with explained(f"cannot copy {home / name}", OSError):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(home / name, folder / name)
