"""Keeping some of the calls that a user's function makes, to measure the quantized model on."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import nn

from ptq.calibrate.observe.observers import spread_keys
from ptq.execution.batches import Batch, calls_watched, replayable
from ptq.execution.resizing import batch_size

MOST_SAMPLES = 128
"""The most samples that a ceiling is decided on."""


class OwnCalls:
    """An even sample of the function's calls of the model, and of its parts.

    A function may call parts itself: `generate` calls an encoder, and `get_text_features` a tower.
    Each such part that holds some of `layers` is measured as a model of its own.
    """

    def __init__(self, model: nn.Module, layers: Collection[nn.Module]) -> None:
        wanted = set(layers)
        self._holders = [m for m in model.modules() if m is model or wanted & {*m.modules()}]
        self._kept = defaultdict[nn.Module, dict[float, Batch]](dict)
        self._counts, self._depth = Counter[nn.Module](), 0

    def by_part(self) -> dict[nn.Module, list[Batch]]:
        """Each part's calls, in such an order that the first few are an even sample too."""
        return {part: [kept[key] for key in sorted(kept)] for part, kept in self._kept.items()}

    @contextmanager
    def watched(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for part in self._holders:
                hooks.enter_context(calls_watched(part, partial(self._enter, part)))
                hooks.enter_context(part.register_forward_hook(self._leave, always_call=True))
            yield

    def _enter(self, part: nn.Module, batch: Batch) -> None:
        self._depth += 1
        if self._depth > 1 or (copy := replayable(batch)) is None:
            return
        kept = self._kept[part]
        kept[spread_keys(self._counts[part], 1).item()] = copy
        self._counts[part] += 1
        if (len(kept) - 1) * max(1, batch_size(batch)) >= MOST_SAMPLES:
            del kept[max(kept)]

    def _leave(self, *_: Any) -> None:
        self._depth -= 1
