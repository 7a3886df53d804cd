"""Hub ids and the hub's cache. A hub id at a revision is written `owner/name@revision`."""

import os
import re
from pathlib import Path

from ptq.errors import PtqError

DESCRIPTIONS = ("config.json", "model_index.json", "adapter_config.json")
"""Every model has one of these files."""


def is_graph_file(source: str) -> bool:
    return source.lower().endswith(".onnx") and not os.path.isdir(os.path.expanduser(source))


def is_id(source: str) -> bool:
    """Whether `source` has the form of a hub id, and is no path on this machine."""
    return bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?(@\S+)?", source)) and not os.path.exists(source)


def at_revision(source: str, revision: str | None) -> str:
    if revision is None:
        return source
    if not is_id(source):
        raise PtqError(f"--revision chooses a version of a hub id, and {source} is none")
    if not is_id(pinned := f"{source}@{revision}"):
        raise PtqError(f"--revision is a branch, a tag or a commit; got {revision!r}")
    return pinned


def split(source: str) -> tuple[str, str | None]:
    """The folder or hub id, and the revision, as the hub's clients take them."""
    name, _, revision = source.partition("@") if is_id(source) else (source, "", "")
    return name, revision or None


def cached(source: str, name: str) -> Path | None:
    """One of a hub model's files, if it has been downloaded."""
    from huggingface_hub import try_to_load_from_cache
    from huggingface_hub.errors import HFValidationError

    repository, revision = split(source)
    try:
        found = try_to_load_from_cache(repository, name, revision=revision)
    except HFValidationError:
        return None
    return Path(found) if isinstance(found, str) else None


def local_folder(source: str | None) -> Path | None:
    """The model's folder, or the hub's cached copy of it. Nothing is downloaded.

    For an ONNX file it is the folder with its config and its tokenizer, which may be one higher.
    """
    if not source:
        return None
    if os.path.isdir(folder := os.path.expanduser(source)):
        return Path(folder)
    if is_graph_file(source) and os.path.isfile(folder):
        own = Path(os.path.abspath(folder)).parent
        return own.parent if own.name == "onnx" and not (own / "config.json").exists() else own
    files = (cached(source, name) for name in DESCRIPTIONS if is_id(source))
    return next((file.parent for file in files if file), None)


def is_downloaded(source: str) -> bool:
    """Whether `source` is surely a hub id. A relative path that is gone looks just like one."""
    return is_id(source) and local_folder(source) is not None


def snapshots(source: str) -> list[Path]:
    """The cached folders of all the revisions of a hub id."""
    from huggingface_hub import constants

    repository = Path(constants.HF_HUB_CACHE, f"models--{source.replace('/', '--')}")
    return sorted((repository / "snapshots").glob("*"))
