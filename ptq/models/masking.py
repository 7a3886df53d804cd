"""Masks for a masked language model, which is used on masked tokens and on no others."""

import zlib
from typing import Any

import torch
from torch import Tensor

from ptq.models.hugging_face import class_name, has_companions

_SHARE = 0.15  # of the tokens, as in BERT's training


def is_masked_language_model(model: Any) -> bool:
    return has_companions(model) and class_name(model).endswith("ForMaskedLM")


def with_masks(ids: Tensor, mask_id: int, special_ids: list[int]) -> Tensor:
    """One sample's ids with some of them masked, unless it has masks already.

    The ids seed the draw, so that equal samples stay equal.
    """
    if (ids == mask_id).any():
        return ids
    words = (~torch.isin(ids.cpu(), torch.tensor(special_ids))).nonzero()[:, 0]
    generator = torch.Generator().manual_seed(zlib.crc32(str(ids.cpu()[words].tolist()).encode()))
    order = torch.randperm(len(words), generator=generator)
    chosen = words[order[: max(1, round(_SHARE * len(words)))]]
    return ids.index_fill(0, chosen.to(ids.device), mask_id)
