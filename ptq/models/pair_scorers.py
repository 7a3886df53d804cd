"""Pairs that do not match, for a model that scores a pair of texts, such as a reranker.

Data sets list the pairs that match, and production scores mostly others. Those take the last layers
far outside the ranges that matching pairs show.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from ptq.execution.batches import Batch, named_inputs, with_tensors
from ptq.models.hugging_face import class_name, has_companions

_PER_TOKEN = ("input_ids", "attention_mask", "token_type_ids")


def gives_one_score(model: Any) -> bool:
    is_classifier = has_companions(model) and "SequenceClass" in class_name(model)
    return is_classifier and model.config.num_labels == 1


def with_unmatched_pairs(model: Any, batches: Iterable[Batch]) -> Iterator[Batch]:
    """The batches. For a scorer of pairs, every other one comes again with its texts mixed up."""
    seconds, is_due = list[Tensor](), True
    for batch in batches:
        yield batch
        inputs = named_inputs(model, batch) if gives_one_score(model) else {}
        if not (inputs and (pairs := _pairs(inputs, model.config))):
            continue
        # Each first text gets the second text of the sample before it.
        seconds = (seconds or [pairs[-1][1]])[-1:] + [second for _, second in pairs]
        if is_due:
            rows = [torch.cat([pair[0], seconds[i]], dim=1) for i, pair in enumerate(pairs)]
            yield with_tensors(batch, _replaced(inputs, rows, model.config).values())
        is_due = not is_due


def _pairs(inputs: dict[str, Tensor], config: Any) -> list[tuple[Tensor, Tensor]]:
    """Each sample's two texts, as rows of `_PER_TOKEN`. Empty unless all samples are pairs."""
    if (ids := inputs.get("input_ids")) is None or ids.dim() != 2:
        return []
    mask, types = (inputs.get(name) for name in _PER_TOKEN[1:])
    mask = torch.ones_like(ids) if mask is None else mask.to(ids)
    types = torch.zeros_like(ids) if types is None else types.to(ids)
    separators = (getattr(config, key, None) for key in ("sep_token_id", "eos_token_id"))
    separator, pairs = next((each for each in separators if isinstance(each, int)), -1), []
    for row in torch.stack([ids, mask, types], dim=1) if mask.shape == ids.shape else ():
        row = row[:, row[1] > 0]
        ends = row[2].diff() > 0 if row[2].any() else row[0, :-1] == separator
        if not (ends.any() and mask[:, 0].all()):  # a single text, or padding on the left
            return []
        cut = int(ends.nonzero()[0]) + 1
        pairs.append((row[:, :cut], row[:, cut:]))
    return pairs


def _replaced(inputs: dict[str, Tensor], rows: list[Tensor], config: Any) -> dict[str, Tensor]:
    """The inputs with these rows, at the length that they had. A cut row keeps its last token."""
    samples, length = inputs["input_ids"].shape
    new = rows[0].new_zeros(3, samples, length)
    new[0] = getattr(config, "pad_token_id", None) or 0
    for index, row in enumerate(rows):
        row = torch.cat([row[:, : min(length, row.shape[1]) - 1], row[:, -1:]], dim=1)
        new[:, index, : row.shape[1]] = row
    given = zip(_PER_TOKEN, new, strict=True)
    return inputs | {name: each.to(inputs[name]) for name, each in given if name in inputs}
