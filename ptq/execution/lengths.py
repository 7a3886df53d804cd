"""Comparing two runs of a graph that rounds numbers to lengths, as a voice does its durations.

The least error can move such a number past a whole one. The two outputs then differ in length, and
all that follows is shifted. So the second run takes the first's whole numbers, where its own
numbers were close to the first's. A larger difference stays, and shows.
"""

from collections import deque
from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar

from torch import Tensor

Result = TypeVar("Result")
_Hook = Callable[[Tensor, Tensor], Tensor]

_HOOK: ContextVar[_Hook | None] = ContextVar("rounding", default=None)


def to_whole(rounding: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """A graph's Ceil, Floor or Round."""
    hook = _HOOK.get()
    return hook(x, rounding(x)) if hook else rounding(x)


def with_lengths_of(first: Callable[[], object], second: Callable[[], Result]) -> Result:
    """Run both, and return what the second gives with the first's roundings."""
    made = deque[tuple[Tensor, Tensor]]()

    def record(x: Tensor, whole: Tensor) -> Tensor:
        made.append((x, whole))
        return whole

    def follow(x: Tensor, whole: Tensor) -> Tensor:
        theirs, their_whole = made.popleft() if made else (x, whole)
        is_alike = theirs.shape == x.shape
        return their_whole.where(x.isclose(theirs, rtol=0.1, atol=1), whole) if is_alike else whole

    _hooked(record, first)
    return _hooked(follow, second)


def _hooked(hook: _Hook, run: Callable[[], Result]) -> Result:
    token = _HOOK.set(hook)
    try:
        return run()
    finally:
        _HOOK.reset(token)
