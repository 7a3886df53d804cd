"""Samples that are ready for a model, and a description of them for the user."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from ptq.execution.batches import Batch, float_dtype_of
from ptq.execution.labels import LABELS, UNLABELLED
from ptq.execution.spool import identity

Sample = dict[str, Tensor]
SCORED = "scored"
"""In a language model's sample: true at the masks, or at the tokens after a shared preamble."""

_TOKENS_SHOWN = 32


@dataclass(frozen=True)
class Reading:
    """How the samples were read."""

    encodings: list[str] = field(default_factory=list)
    columns: list[str] = field(default_factory=list)
    tokenizer: Any = None


@dataclass(frozen=True)
class Inputs:
    """Model inputs without their batch axis, and how to batch them."""

    items: list[Sample]
    batch_size: int
    pad_id: int = 0
    already_batched: bool = False
    """Each item is a whole batch of one, since a processor lays its pictures out in its own way."""
    fills_batches: bool = False
    """Whether a short last batch repeats its samples, for a graph with a fixed batch size."""
    transcripts: list[str | None] = field(default_factory=list)
    """For sound, what the data says that each item says."""
    reading: Reading = field(default_factory=Reading)

    def __len__(self) -> int:
        return len(self.items)

    def select(self, indices: Sequence[int]) -> "Inputs":
        transcripts = [self.transcripts[index] for index in indices if self.transcripts]
        return replace(self, items=[self.items[i] for i in indices], transcripts=transcripts)

    def identities(self) -> list[Hashable]:
        """For each sample, something that is equal only if the model gets the same inputs."""
        return [identity(item | {LABELS: None, SCORED: None}) for item in self.items]

    def tokens(self) -> int | None:
        """The number of tokens without padding, or None if the samples have no `input_ids`."""
        ids = [s.get("attention_mask", s["input_ids"] >= 0) for s in self.items if "input_ids" in s]
        return sum(int(mask.sum()) for mask in ids) if ids else None

    def pictures(self) -> int:
        """How many of the samples have a picture."""
        return sum("pixel_values" in item for item in self.items)

    def start(self) -> str:
        """The start of the first sample as the model gets it: its tokens, and its other shapes."""
        shown = []
        for name, tensor in self.items[0].items():
            if name.endswith("input_ids") and self.reading.tokenizer is not None:
                side = "decoder: " if name.startswith("decoder") else ""
                shown.append(side + _decoded(tensor.flatten().tolist(), self.reading.tokenizer))
            elif tensor.is_floating_point() or self.reading.tokenizer is None:
                shown.append(f"{name or 'input'} {list(tensor.shape)}")
        return " | ".join(shown)

    def batches(self, model: nn.Module) -> list[Batch]:
        return self._batches(model, {})

    def scored_batches(self, model: nn.Module) -> list[Batch]:
        """The batches to measure on. A language model's labels say which tokens count."""
        return self._batches(model, {SCORED: LABELS})

    def _batches(self, model: nn.Module, renamed: Mapping[str, str]) -> list[Batch]:
        dtype, size = float_dtype_of(model), 1 if self.already_batched else self.batch_size
        batches = []
        for start in range(0, len(self), size):
            group = self.items[start : start + size]
            group = (group * size)[:size] if self.fills_batches else group
            inputs = {name: self._stack(name, [s[name] for s in group]) for name in group[0]}
            inputs = {k: t.to(dtype) if t.is_floating_point() else t for k, t in inputs.items()}
            inputs = {renamed.get(k, k): t for k, t in inputs.items() if k != SCORED or renamed}
            batches.append(Batch((inputs.pop(""),) if "" in inputs else (), inputs))
        return batches

    def _stack(self, name: str, values: list[Tensor]) -> Tensor:
        if self.already_batched:
            return values[0]
        if values[0].dim() != 1:
            return torch.stack(values)
        # Pad on the right, so that each token has the position that it would have unbatched.
        padding = self.pad_id if name.endswith("input_ids") else UNLABELLED if name == LABELS else 0
        return pad_sequence(values, batch_first=True, padding_value=padding)


def _decoded(ids: list[int], tokenizer: Any) -> str:
    """With its special tokens. A long run of one token, as for a picture, is shown once."""
    runs = [(token, len(list(run))) for token, run in groupby(ids)]
    decode = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
    text, pending = "", list[int]()
    for token, count in runs[:_TOKENS_SHOWN]:
        pending += [token] * (count if count < 8 else 1)
        if count >= 8:
            text, pending = f"{text}{decode(pending)}(x{count})", []
    return text + decode(pending) + "..." * (len(runs) > _TOKENS_SHOWN)
