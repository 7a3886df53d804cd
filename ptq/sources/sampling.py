"""Drawing samples from a stream, in bounded memory."""

import random
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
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


def draw(items: Iterable[Item], count: int, options: DataOptions) -> list[Item]:
    """Up to `count` items: the first ones, or a seeded draw across all of them, in random order."""
    stream = iter(items)
    chosen = list(islice(stream, count))
    if options.shuffle:
        generator = random.Random(options.seed)
        for seen, item in enumerate(stream, start=count + 1):
            if (slot := generator.randrange(seen)) < count:
                chosen[slot] = item
        generator.shuffle(chosen)
    return chosen
