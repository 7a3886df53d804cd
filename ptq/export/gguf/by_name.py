"""Placing the tensors of an architecture that ptq knows, by the `gguf` package's table of names."""

from collections.abc import Mapping
from typing import Any

import gguf
import torch
from torch import Tensor

from ptq.errors import PtqError
from ptq.export.gguf.weights import Placement, Source, Weight
from ptq.models.gguf_metadata import family_of

ROPE_DIVISORS = "rope_freqs.weight"


def placed_by_name(model: Any, weights: Mapping[str, Weight]) -> Placement:
    family, config = family_of(model), model.config
    code = next(code for code, name in gguf.MODEL_ARCH_NAMES.items() if name == family.name)
    names, placement = gguf.get_tensor_name_map(code, config.num_hidden_layers), {}
    for name, weight in weights.items():
        if (theirs := names.get_name(name, try_suffixes=(".weight", ".bias"))) is None:
            raise PtqError(f"llama.cpp's {family.name} has no tensor for {name}")
        rows = None
        if family.pairs_rows and (".attn_q." in theirs or ".attn_k." in theirs):
            is_query = ".attn_q." in theirs
            heads = config.num_attention_heads if is_query else config.num_key_value_heads
            rows = _in_pairs(weight.shape[0], heads)
        placement[theirs] = [Source(name, rows)]
    return placement


def _in_pairs(count: int, heads: int) -> Tensor:
    """transformers turns channel i of a head with channel i + half. Make those two neighbours."""
    return torch.arange(count).reshape(heads, 2, -1).mT.flatten()
