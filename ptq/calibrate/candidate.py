"""A float layer that is about to be quantized."""

from dataclasses import dataclass
from typing import Any

import torch

from ptq.layers.experts import ExpertPlace
from ptq.layers.geometry import Geometry
from ptq.layers.records import Skipped
from ptq.recipe import LayerSettings


@dataclass(frozen=True)
class Candidate:
    """A float layer that the recipe selects, with its settings."""

    name: str
    module: Any
    geometry: Geometry
    settings: LayerSettings
    expert: ExpertPlace | None = None
    """Its place in a mixture of experts, if it has one."""
    input_group: str | None = None
    """Layers with the same group get the same static input scale, because a server fuses them."""
    weight_group: str | None = None
    """Likewise for a scale that covers a whole weight."""
    shares_input: bool = False
    """Whether layers with the same input get the same multiplier, even if it cannot fold."""
    tied_to_embedding: bool = False
    """Whether embeddings read its weight too. To them, every column matters alike."""
    served_in: torch.dtype | None = None
    """The dtype that a server will hold float tensors in. Folds have to be exact in it."""

    @property
    def routed(self) -> bool:
        """Whether the layer belongs to an expert, and so sees only the tokens routed to it."""
        return self.expert is not None

    @property
    def rounds_outputs(self) -> bool:
        """A runtime needs that to fuse a convolution. None fuses a transposed one."""
        is_fusable = self.geometry.spatial > 0 and not self.geometry.cropping
        return self.settings.quantize_conv_outputs and is_fusable

    def skipped(self, reason: str) -> Skipped:
        return Skipped(name=self.name, reason=reason, weights=self.module.weight.numel())
