"""Where a checkpoint's float model lies on this machine.

A local path is private, so a checkpoint names its float model only if that is a hub id. The path is
kept in the user's cache instead, under a name made from the checkpoint's tensors, so that it is
still found after the checkpoint has been moved or copied.
"""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

from ptq.errors import PtqError, warn
from ptq.files import staged


def remember(digests: Iterable[str], source: str) -> None:
    """`digests` are those of the checkpoint's tensor files."""
    try:
        with staged(_link_file(digests)) as new:
            new.touch(0o600)
            new.write_bytes(os.fsencode(source))
    except PtqError as error:
        warn(f"{error}. So eval and finetune will need --model to find the float model.")


def recall(digests: Iterable[str]) -> str | None:
    path = _link_file(digests)
    return os.fsdecode(path.read_bytes()) if os.access(path, os.R_OK) else None


def _link_file(digests: Iterable[str]) -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(cache, "ptq", "sources", hashlib.sha256("".join(digests).encode()).hexdigest())
