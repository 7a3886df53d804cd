"""Text as token ids: windows of running text, or one sample for each row."""

from collections.abc import Iterable, Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ptq.errors import PtqError
from ptq.files import open_text
from ptq.sources.sampling import DataOptions, draw

DEFAULT_SEQ_LEN = 512
_MOST_CHARACTERS_PER_TOKEN = 16


def sequence_length(model: Any, tokenizer: Any, asked: int | None) -> int:
    config = getattr(model, "config", None)
    positions = getattr(config, "max_position_embeddings", None)
    positions = positions if isinstance(positions, int) and positions > 0 else None
    # RoBERTa keeps two positions for itself, which only its tokenizer's limit shows. A limit
    # far below the model's is just the tokenizer's default for truncation.
    limit = tokenizer.model_max_length
    if positions is not None and not positions - 2 <= limit <= positions:
        limit = positions
    if asked is not None and asked > limit:
        raise PtqError(f"--seq-len {asked} is past the model's limit of {limit} tokens")
    return asked or min(DEFAULT_SEQ_LEN, limit)


def lines_of(path: Path) -> Iterator[str]:
    with open_text(path) as file:
        yield from filter(None, map(str.strip, file))


def windows(
    path: Path, tokenizer: Any, length: int, count: int, options: DataOptions
) -> list[dict[str, Tensor]]:
    """Windows of running text, with no special tokens. Unshuffled, they follow each other."""
    # Only `count` passages are tokenized, each long enough for a window, however long the file.
    passages = draw(_passages(path, length * _MOST_CHARACTERS_PER_TOKEN), count + 1, options)
    texts = [
        text for text in (passages if options.shuffle else ["".join(passages)]) if text.strip()
    ]
    if not texts:
        return []
    encoded = tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
    cuts = [torch.tensor(ids, dtype=torch.int64).split(length) for ids in encoded]
    # One window of each passage before a second of any, and last their ends, joined.
    pieces = [piece for turn in zip_longest(*cuts) for piece in turn if piece is not None]
    ends = [piece for piece in pieces if 0 < len(piece) < length]
    whole = [piece for piece in pieces if len(piece) == length]
    chosen = [*whole, *(torch.cat(ends).split(length) if ends else ())][:count]
    return [{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in chosen]


def _passages(path: Path, size: int) -> Iterator[str]:
    with open_text(path) as file:
        while passage := file.read(size):
            yield passage + file.readline(size)


def tokenized(texts: Iterable[str], tokenizer: Any, length: int) -> list[dict[str, Tensor]]:
    encoded = (
        tokenizer(text, truncation=True, max_length=length, return_attention_mask=True)
        for text in texts
    )
    return [
        {name: torch.tensor(values, dtype=torch.int64) for name, values in sample.items()}
        for sample in encoded
    ]
