"""Which ONNX file `--model` names. Nothing here imports ONNX, which is slow."""

import os
from pathlib import Path

from ptq.errors import PtqError, listing
from ptq.models import hub
from ptq.models.stored_files import find_file
from ptq.outputs import sealed_files

_USUAL = ("model.onnx", "onnx/model.onnx")


def graph_name(source: str) -> str | None:
    """The name of the one float graph in a folder or a hub repository. None if it has no graph."""
    if usual := next((name for name in _USUAL if find_file(source, name)), None):
        return usual
    names = sorted(name for name in _files_in(source) if hub.is_graph_file(name))
    if len(names) > 1:
        how = "Name" if os.path.isdir(source) else "Download it, and name"
        raise PtqError(
            f"{source} has several ONNX files: {listing(names, 8)}. {how} one as --model."
        )
    return names[0] if names else None


def _files_in(source: str) -> list[str]:
    """For a folder, those that may be its graph. ptq's own exports are not."""
    from huggingface_hub import constants, list_repo_files

    if os.path.isdir(source) or constants.HF_HUB_OFFLINE:
        folder = hub.local_folder(source)
        paths = (*folder.glob("*"), *folder.glob("onnx/*")) if folder else ()
        own = (path for path in paths if hub.is_graph_file(path.name) and not sealed_files(path))
        return [path.relative_to(str(folder)).as_posix() for path in own]
    repository, revision = hub.split(source)
    try:
        return list_repo_files(repository, revision=revision)
    except Exception:  # the caller has an error of its own, on the weights that it did not find
        return []


def local_graph(source: str) -> Path | None:
    """The file that `source` names, or a folder's graph. Nothing is downloaded."""
    if hub.is_graph_file(source):
        return path if (path := Path(source).expanduser()).is_file() else None
    folder = hub.local_folder(source)
    name = folder and graph_name(str(folder))
    return folder / name if folder and name else None
