"""Keeping some of the calls that a user's function makes, to measure the quantized model on."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from torch import Tensor, nn

from ptq.calibrate.observe.observers import spread_keys
from ptq.execution.batches import Batch, calls_watched, map_leaves
from ptq.execution.resizing import batch_size

MOST_SAMPLES = 128
"""The most samples that a ceiling is decided on."""


class OwnCalls:
    """An even sample of the calls of the model.

    A function may call only a part, as `encode` or `model.forward(x)` does. The outermost part that
    it calls then stands for the model, if that holds most of the weights of `layers`.
    """

    def __init__(self, model: nn.Module, layers: Collection[nn.Module]) -> None:
        sizes = {layer: sum(p.numel() for p in layer.parameters()) for layer in layers}
        self.called: nn.Module | None = None
        self._parts = [model]
        for part in self._parts:  # this grows, by the child that holds most of the weights
            held = {c: sum(sizes.get(m, 0) for m in c.modules()) for c in part.children()}
            most = [c for c, n in held.items() if 2 * n > sum(sizes.values()) and c not in sizes]
            self._parts += most[:1]
        self._kept: dict[float, Batch] = {}
        self._count = 0

    def batches(self) -> list[Batch]:
        """In such an order that the first few are an even sample too."""
        return [self._kept[key] for key in sorted(self._kept)]

    @contextmanager
    def watched(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for part in self._parts:
                hooks.enter_context(calls_watched(part, partial(self._see, part)))
            yield

    def _see(self, part: nn.Module, batch: Batch) -> None:
        if self.called is None or self._parts.index(part) < self._parts.index(self.called):
            self.called, self._kept = part, {}
        # A cache is changed by each call. So only a prompt can be run again, without its cache.
        caches = {k: v for k, v in batch.kwargs.items() if hasattr(v, "get_seq_length")}
        if part is not self.called or any(cache.get_seq_length() for cache in caches.values()):
            return
        dropped = (*caches, "use_cache", "logits_to_keep") if caches else ()
        kwargs = {key: value for key, value in batch.kwargs.items() if key not in dropped}
        key, self._count = spread_keys(self._count, 1).item(), self._count + 1
        self._kept[key] = map_leaves(Tensor.clone, Batch(batch.args, kwargs))
        if (len(self._kept) - 1) * max(1, batch_size(batch)) >= MOST_SAMPLES:
            del self._kept[max(self._kept)]
