"""A recipe's quantized layers, and the other changes that go with them, apart from the model."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import nn

from ptq.calibrate.selection import Selection
from ptq.calibrate.transform.batchnorm import Pairs
from ptq.calibrate.transform.folded import Folded
from ptq.calibrate.transform.proof import apply
from ptq.calibrate.walk.results import BlockResult
from ptq.execution.patching import undone
from ptq.layers import swap_layers
from ptq.layers.attention import CalibratedAttention
from ptq.models import kv_cache
from ptq.recipe import Recipe


@dataclass(frozen=True, eq=False)
class Solution:
    """The model stays in float until one of these is applied, so several can be tried on it."""

    model: nn.Module
    recipe: Recipe
    selection: Selection
    replacements: dict[nn.Module, Any]
    """The quantized layer or embedding for each float one."""
    folded: Folded
    norms: Pairs
    cache_scales: dict[str, Any]
    blocks: list[BlockResult]
    """Held here so that the next solution can reuse them."""
    attention: CalibratedAttention | None

    def apply(self) -> None:
        apply(self.folded.edits)
        merged = {norm: nn.Identity() for norm in self.norms.values()}
        swap_layers(self.model, self.replacements | merged)
        if self.recipe.kv_cache:
            kv_cache.quantize_caches(self.model, self.recipe.kv_cache, self.cache_scales)
        if self.attention:
            self.attention.apply(self.model)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """The model is quantized while this is open, and in float again afterwards."""
        with undone(self.model):
            self.apply()
            yield

    def by_name(self) -> dict[str, Any]:
        """The quantized layers and embeddings. Call this while the model is in float."""
        names = self.model.named_modules()
        return {name: self.replacements[m] for name, m in names if m in self.replacements}
