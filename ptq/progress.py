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


def samples_in_words(samples: int, own: int) -> str:
    """What a distance was measured on. `own` of the samples were calibration's, not held out."""
    if own in (0, samples):
        return f"{samples} of calibration's own samples" if own else f"{samples} held-out samples"
    return f"{samples - own} held-out samples and {own} of calibration's own"


def launched_rank() -> int | None:
    """This process's rank, if torchrun started several."""
    several = int(os.environ.get("WORLD_SIZE", 1)) > 1 and "MASTER_ADDR" in os.environ
    return int(os.environ.get("RANK", 0)) if several else None
