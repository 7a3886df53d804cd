"""A long start that samples share, such as a system prompt or a list of tools.

Cut at the usual length, such samples would all be the same. So a preamble does not count against
the length, and the distance from float is measured on what follows it.
"""

from collections.abc import Sequence
from itertools import pairwise

_FEWEST_TOKENS = 16  # a shorter start is shared by chance, or is just the template's


def common_length(a: Sequence[int], b: Sequence[int]) -> int:
    return next(
        (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b))
    )


def lengths(samples: Sequence[list[int]], known: Sequence[int], length: int) -> list[int]:
    """Each sample's preamble: the most that it shares with a different one, or what is `known`."""
    shared = dict.fromkeys(map(tuple, samples), 0)
    for a, b in pairwise(sorted(shared)):  # once sorted, a sample shares most with a neighbour
        count = common_length(a, b)
        shared[a], shared[b] = max(shared[a], count), max(shared[b], count)
    found = (max(shared[tuple(ids)], own) for ids, own in zip(samples, known, strict=True))
    fewest = min(_FEWEST_TOKENS, length // 2 + 1)
    return [n if fewest <= n < len(ids) else 0 for n, ids in zip(found, samples, strict=True)]


def kept_places(total: int, preamble: int, length: int, room: int) -> tuple[list[int], int]:
    """Which of a sample's `total` tokens to keep, and how many of those are the preamble's.

    Up to `length` tokens after the preamble are kept, and `room` in all. A preamble that would take
    over half of the room loses its middle.
    """
    own = min(total - preamble, length, max(room - preamble, -(-room // 2)))
    shared = min(preamble, room - own)
    head, tail = -(-shared // 2), shared // 2
    return [*range(head), *range(preamble - tail, preamble + own)], shared
