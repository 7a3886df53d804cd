"""A long start that samples share, such as a system prompt or a list of tools.

Cut at the usual length, such samples would all be the same. So a preamble does not count against
the length, and the distance from float is measured on what follows it.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

_FEWEST_TOKENS = 16  # a shorter start is shared by chance, or is just the template's
_MOST_TOKENS, _MOSTLY = 2**15, 0.8


def common_length(a: Sequence[int], b: Sequence[int]) -> int:
    return next(
        (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b))
    )


def lengths(samples: Sequence[list[int]], known: Sequence[int], length: int) -> list[int]:
    """Each sample's preamble: what is `known`, or the start that is mostly in other samples too.

    Mostly, because a date or a name inside a long prompt does not make the rest of it differ.
    """
    size = min(_FEWEST_TOKENS, length // 2 + 1)

    def runs(ids: tuple[int, ...]) -> list[int]:
        return [hash(ids[i : i + size]) for i in range(min(len(ids), _MOST_TOKENS) - size + 1)]

    distinct = {ids: runs(ids) for ids in map(tuple, samples)}
    holders = Counter(run for own in distinct.values() for run in set(own))

    def shared(ids: tuple[int, ...]) -> int:
        covered = end = found = 0
        is_shared = [holders[run] > 1 for run in distinct[ids]]
        for start, (this, following) in enumerate(pairwise([*is_shared, False])):
            if this:
                covered, end = covered + min(size, start + size - end), start + size
                if not following and _MOSTLY * end <= covered and end < len(ids):
                    found = end
        return found

    found = (max(shared(tuple(ids)), own) for ids, own in zip(samples, known, strict=True))
    return [n if size <= n < len(ids) else 0 for n, ids in zip(found, samples, strict=True)]


def kept_places(total: int, preamble: int, length: int, room: int) -> tuple[list[int], int]:
    """Which of a sample's `total` tokens to keep, and how many of those are the preamble's.

    Up to `length` tokens after the preamble are kept, and `room` in all. A preamble that would take
    over half of the room loses its middle.
    """
    own = min(total - preamble, length, max(room - preamble, -(-room // 2)))
    shared = min(preamble, room - own)
    head, tail = -(-shared // 2), shared // 2
    return [*range(head), *range(preamble - tail, preamble + own)], shared
