"""Progress bars on stderr, shown while the `ptq` logger is at INFO or below."""

import logging
import os
import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

log = logging.getLogger("ptq")


def bar(label: str, items: Iterable[Any] | None = None, total: int | None = None) -> "tqdm[Any]":
    return tqdm(
        items,
        desc=label,
        total=total,
        file=sys.stderr,
        leave=not sys.stderr.isatty(),
        mininterval=0.1 if sys.stderr.isatty() else 10,  # keep log files short
        disable=not log.isEnabledFor(logging.INFO),
    )


def launched_rank() -> int | None:
    """This process's rank, if torchrun started several."""
    several = int(os.environ.get("WORLD_SIZE", 1)) > 1 and "MASTER_ADDR" in os.environ
    return int(os.environ.get("RANK", 0)) if several else None
