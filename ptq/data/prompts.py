"""Prompts for a diffusion pipeline, which become calls of its denoiser."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from ptq.data.inputs import Reading
from ptq.errors import explained
from ptq.execution.batches import Batch, calls_recorded, map_leaves
from ptq.models.diffusion import denoiser_name


@dataclass(frozen=True)
class Prompts:
    """Samples for a denoiser. Each prompt gives one batch for every denoising step."""

    items: list[tuple[int, str]]
    """Each prompt, with the seed of its noise."""
    pipeline: Any
    steps: int | None
    batch_size: int = 1
    reading: Reading = field(default_factory=Reading)

    def __len__(self) -> int:
        return len(self.items)

    def select(self, indices: Sequence[int]) -> "Prompts":
        return replace(self, items=[self.items[index] for index in indices])

    def identities(self) -> list[Hashable]:
        return [prompt for _, prompt in self.items]

    def tokens(self) -> None:
        return None

    def pictures(self) -> int:
        return 0

    def start(self) -> str:
        return self.items[0][1][:200]

    def batches(self, model: nn.Module) -> Iterator[Batch]:
        """Run the pipeline on each prompt with `model` as its denoiser, and yield its calls."""
        options: dict[str, Any] = {"output_type": "latent"}  # the decoder is not needed
        options |= {} if self.steps is None else {"num_inference_steps": self.steps}
        setattr(self.pipeline, denoiser_name(self.pipeline.config, "the pipeline"), model)
        for seed, prompt in self.items:
            noise = torch.Generator().manual_seed(seed)
            with calls_recorded(model) as calls, explained(f"the pipeline failed on {prompt!r}"):
                self.pipeline(prompt=prompt, generator=noise, **options)
            yield from map_leaves(torch.Tensor.cpu, calls)

    scored_batches = batches
