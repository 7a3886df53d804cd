"""Rotations that fold into two weights, and so cost nothing at run time.

Where one linear layer's outputs reach another's inputs through nothing but a weighted sum, as
attention's values do, rotating the first's rows and the second's columns keeps the output, and
spreads outliers. The pairs come from the search for folds, and each is proven like any fold.
"""

from collections.abc import Iterator, Mapping
from functools import lru_cache, partial, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ptq.calibrate.transform.folding import Prover
from ptq.calibrate.transform.proof import Edits, edited, proven
from ptq.calibrate.walk.ranks import ProcessGroup
from ptq.calibrate.walk.replay import Block
from ptq.layers.geometry import geometry_of
from ptq.numerics.quantizer import rotate

_SIZES = (128, 64, 32, 16, 8, 4)  # the largest that stays within a head is the first to hold


class Rotation(NamedTuple):
    """Modules go by name, so that it can cross ranks."""

    producer: str
    start: int
    stop: int
    """The producer's output channels from `start` to `stop` are rotated."""
    consumers: tuple[str, ...]
    size: int

    def on_outputs(self, y: Tensor) -> Tensor:
        part = rotate(y[..., self.start : self.stop].float(), self.size).to(y.dtype)
        return torch.cat([y[..., : self.start], part, y[..., self.stop :]], dim=-1)

    def on_inputs(self, x: Tensor) -> Tensor:
        return rotate(x.float(), self.size).to(x.dtype)

    def edits(self, model: nn.Module, earlier: Edits) -> Edits:
        edits: Edits = {}
        for name in (self.producer, *self.consumers):
            module: Any = model.get_submodule(name)
            layout = geometry_of(module).stock_layout
            weight = layout(earlier.get((module, "weight"), module.weight).float())
            if name != self.producer:
                edits[module, "weight"] = layout(self.on_inputs(weight))
                continue
            edits[module, "weight"] = layout(self.on_outputs(weight.T).T).contiguous()
            if module.bias is not None:
                edits[module, "bias"] = self.on_outputs(module.bias.float())
        return edits


def proven_rotations(block: Block, ranks: ProcessGroup) -> tuple[list[Rotation], Edits]:
    """The block's rotations that keep its output on every batch, and the weights with them."""
    wanted = {c.module: c for c in block.layers if c.settings.smoothing.fold_rotation}
    proposals = ranks.from_first(lambda: [*_proposals(block, wanted)]) if wanted else []
    if proposals:  # the next block gets the unrotated block's outputs, as it does after resuming
        block.pass_on()

    @lru_cache(maxsize=1)  # the last set to be tried is the one that is kept
    def edits(*rotations: Rotation) -> Edits:
        return reduce(lambda done, each: done | each.edits(block.model, done), rotations, Edits())

    runs = block.runs_with_outputs
    sound = proven(proposals, lambda r: partial(edited, edits(*r)), runs, ranks, block.dtype)
    return sound, edits(*sound)


def _proposals(block: Block, wanted: Mapping[nn.Module, Any]) -> Iterator[Rotation]:
    prover = Prover(block)
    for fold in prover.folds():
        layers = [wanted.get(module) for module in (fold.producer.module, *fold.consumers)]
        if not all(layer and not layer.geometry.spatial for layer in layers):
            continue
        producer, *consumers = filter(None, layers)
        narrow = producer.served_in not in (None, torch.float32)
        if narrow and producer.module.bias is not None:  # a rotated bias would not be exact
            continue
        channels, names = fold.producer.channels, tuple(layer.name for layer in consumers)
        for size in (size for size in _SIZES if len(channels) % size == 0):
            rotation = Rotation(producer.name, channels.start, channels.stop, names, size)
            if prover.holds(rotation.edits(block.model, {})):
                yield rotation
                break
