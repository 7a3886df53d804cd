"""Drawing samples from a stream, in bounded memory."""

import heapq
import random
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import TypeVar

Item = TypeVar("Item")


@dataclass(frozen=True)
class DataOptions:
    """The options of every command that reads data."""

    data: str
    samples: int = 128
    seq_len: int | None = None
    batch_size: int | None = None
    column: str | None = None
    seed: int = 0
    shuffle: bool = True
    steps: int | None = None
    labelled: bool = False
    """Read class labels too, if the data has them."""
    label_column: str | None = None
    encoding: str | None = None
    """Of text files. By default it is found from their bytes."""


def draw(items: Iterable[Item], count: int, options: DataOptions) -> list[Item]:
    """Up to `count` items: the first ones, or a seeded draw across all of them, in random order.

    A larger count only adds items at the end, so holding more out leaves calibration as it was.
    """
    if not options.shuffle:
        return list(islice(items, count))
    generator = random.Random(options.seed)
    keyed = ((generator.random(), index, item) for index, item in enumerate(items))
    return [item for _, _, item in heapq.nsmallest(count, keyed)]


def spread(total: int, count: int, seed: int) -> list[int]:
    """Up to `count` indices below `total`, in order: a seeded one from each of as many parts."""
    count, generator = min(count, total), random.Random(seed)
    ends = (total * index // max(1, count) for index in range(count + 1))
    return [generator.randrange(start, stop) for start, stop in pairwise(ends)]
