"""Text as token ids: windows of running text, or one sample for each row."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from ptq.data.sampling import DataOptions, draw
from ptq.errors import PtqError, explained

DEFAULT_SEQ_LEN = 512
_MOST_CHARACTERS_PER_TOKEN = 16
_ROLES = {"human": "user", "gpt": "assistant"}  # as ShareGPT files have them


def sequence_length(model: Any, tokenizer: Any, asked: int | None) -> int:
    """The tokens in a sample: `asked`, or else the default, within the model's limit."""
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


def windows(
    lines: Iterable[str], tokenizer: Any, length: int, count: int, options: DataOptions
) -> list[dict[str, Tensor]]:
    """Cut running text into up to `count` windows of `length` tokens, with no special tokens.

    Without shuffling, the windows are consecutive.
    """
    # However long the file is, only `count` + 1 passages are tokenized, each enough for a window.
    passages = draw(_passages(lines, length * _MOST_CHARACTERS_PER_TOKEN), count + 1, options)
    texts = [
        text for text in (passages if options.shuffle else ["".join(passages)]) if text.strip()
    ]
    if not texts:
        return []
    encoded = tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
    cuts = [torch.tensor(ids, dtype=torch.int64).split(length) for ids in encoded]
    # Take one window from each passage before a second from any. The short ends of the passages are
    # joined into windows, which come last.
    pieces = [piece for turn in zip_longest(*cuts) for piece in turn if piece is not None]
    ends = [piece for piece in pieces if 0 < len(piece) < length]
    whole = [piece for piece in pieces if len(piece) == length]
    chosen = [*whole, *(torch.cat(ends).split(length) if ends else ())][:count]
    return [{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in chosen]


def _passages(lines: Iterable[str], size: int) -> Iterator[str]:
    """Regroup lines into passages of at least `size` characters. The last may be shorter."""
    passage = ""
    for line in lines:
        for start in range(0, len(line), size):
            passage += line[start : start + size]
            if len(passage) >= size:
                yield passage
                passage = ""
    yield passage


def tokenized(value: Any, tokenizer: Any, length: int) -> dict[str, Tensor]:
    """Tokenize one sample: a text, a tuple of two texts, or a list of chat messages."""
    is_chat = isinstance(value, list)
    texts = (
        (_chat(value, tokenizer),) if is_chat else value if isinstance(value, tuple) else (value,)
    )
    with explained(f"cannot tokenize {str(value)[:60]!r}"):
        encoded = tokenizer(
            *texts,
            truncation=True,
            max_length=length,
            return_attention_mask=True,
            add_special_tokens=not is_chat,  # a chat template adds its own
        )
    return {name: torch.tensor(values, dtype=torch.int64) for name, values in encoded.items()}


def _chat(turns: list[Mapping[str, Any]], tokenizer: Any) -> str:
    if not getattr(tokenizer, "chat_template", None):
        raise PtqError("the data holds chat messages, and the model's tokenizer has no template")
    with explained(f"the model's chat template fails on {str(turns)[:80]}"):
        messages = [
            t if "role" in t else {"role": _ROLES.get(t["from"], t["from"]), "content": t["value"]}
            for t in turns
        ]
        return tokenizer.apply_chat_template(messages, tokenize=False)
