"""Finding the folder of a checkpoint that is named by a path or by a hub id."""

import os
from pathlib import Path

from ptq.checkpoint.manifest import MANIFEST, read_manifest
from ptq.errors import PtqError
from ptq.files import PathLike
from ptq.models import hub
from ptq.models.stored_files import find_file
from ptq.progress import log


def is_on_the_hub(name: PathLike) -> bool:
    """Whether it is `owner/name`. If `owner` is a folder here, it is a path with a typo instead."""
    owner, slash, _ = os.fspath(name).partition("/")
    return bool(slash) and hub.is_id(os.fspath(name)) and not os.path.exists(owner)


def located(name: PathLike, revision: str | None = None) -> Path:
    """The checkpoint's folder. For a hub id, it is downloaded into the hub's cache."""
    if not is_on_the_hub(name):
        if revision is not None:
            raise PtqError(f"--revision chooses a version of a hub id, and {name} is none")
        return Path(name).expanduser()
    source = hub.at_revision(os.fspath(name), revision)
    try:
        manifest = find_file(source, MANIFEST)
    except PtqError as error:
        raise PtqError(f"the checkpoint {name} does not exist here: {error}") from None
    if manifest is None:
        raise PtqError(
            f"the checkpoint {name} does not exist here, and the hub has none at {source}"
        )
    log.info(f"Fetching {source}")
    folder = manifest.parent  # it is named for its commit, which all the files have to come from
    for file in sorted(read_manifest(folder).own_files):
        find_file(f"{hub.split(source)[0]}@{folder.name}", file)
    return folder
