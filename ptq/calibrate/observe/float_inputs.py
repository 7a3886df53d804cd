"""What the layers of a block got in the float model, kept for sequential solving."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager

from torch import Tensor, nn

from ptq.calibrate.candidate import Candidate
from ptq.calibrate.walk.replay import Origin
from ptq.execution.hooks import sums_hooked
from ptq.execution.padding import real_rows
from ptq.execution.spool import Spool


class FloatInputs:
    """What each sequential layer got in the float model, to compare its drifted inputs with."""

    def __init__(self, paired: bool) -> None:
        """`paired` says that the block will get the same data again. A user's function may not."""
        self.paired, self.spool = paired, Spool()
        self.calls: dict[str, list[int | None]] = defaultdict(list)
        """For each layer, in the order that they first ran: where each call's input is spooled."""
        self.batches: dict[str, Counter[int]] = defaultdict(Counter)
        """How often each layer ran in each batch."""
        self.masks: dict[int, list[Tensor]] = {}
        """Each batch's token masks, as the block's first layer had them."""
        self.sums: dict[str, list[int]] = defaultdict(list)
        """Where each sum that a layer's output went into is spooled."""
        self._latest: tuple[Tensor, int] | None = None
        self._awaited: dict[nn.Module, tuple[str, Origin]] = {}

    def sums_watched(self, layers: Sequence[Candidate]) -> AbstractContextManager[None]:
        def keep(module: nn.Module, total: Tensor) -> None:
            if module in self._awaited:
                name, origin = self._awaited.pop(module)
                self.sums[name].append(len(self.spool))
                self.spool.append(real_rows(total, origin.masks))

        return sums_hooked([layer.module for layer in layers if self.is_kept(layer)], keep)

    def forget_from(self, batch: int) -> None:
        """Drop the calls of this batch and of all later ones."""
        for name, counts in self.batches.items():
            self.batches[name] = Counter({b: n for b, n in counts.items() if b < batch})
            del self.calls[name][self.batches[name].total() :]
            del self.sums[name][self.batches[name].total() :]

    def is_added(self, layer: Candidate) -> bool:
        """Whether the layer's every output was added to another tensor."""
        return self.is_kept(layer) and len(self.sums[layer.name]) == len(self.calls[layer.name])

    def is_kept(self, layer: Candidate) -> bool:
        """Whether its rows pair with float's. An expert's do not, since drift changes routes."""
        is_plain = self.paired and not (layer.routed or layer.geometry.spatial)
        return is_plain and layer.settings.weights.sequential

    def __call__(self, layer: Candidate, x: Tensor, origin: Origin) -> None:
        self.masks.setdefault(origin.batch, origin.masks)
        if (kept := self.is_kept(layer)) and (not self._latest or x is not self._latest[0]):
            self._latest = x, len(self.spool)  # siblings get the very same tensor
            self.spool.append(real_rows(x, origin.masks))
        self.calls[layer.name].append(self._latest[1] if kept and self._latest else None)
        self._awaited[layer.module] = layer.name, origin
        self.batches[layer.name][origin.batch] += 1
