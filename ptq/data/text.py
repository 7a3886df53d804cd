"""Text as token ids: windows of running text, or one sample for each row."""

from collections.abc import Iterable, Iterator
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from ptq.data import chats
from ptq.data.examples import Example
from ptq.data.sampling import DataOptions, draw
from ptq.errors import PtqError, explained

DEFAULT_SEQ_LEN = 512
_MOST_CHARACTERS_PER_TOKEN = 16


def sequence_length(model: Any, tokenizer: Any, asked: int | None) -> int:
    """The tokens in a sample: `asked`, or else the default, within the model's limit."""
    config = getattr(model, "config", None)
    config = config.get_text_config() if hasattr(config, "vision_config") else config  # type: ignore[union-attr]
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
    """Cut running text into up to `count` windows of `length` tokens.

    Each has the special tokens that the tokenizer gives a prompt. Without shuffling, the
    windows are consecutive.
    """
    # However long the file is, only `count` + 1 passages are tokenized, each enough for a window.
    passages = draw(_passages(lines, length * _MOST_CHARACTERS_PER_TOKEN), count + 1, options)
    texts = [
        text for text in (passages if options.shuffle else ["".join(passages)]) if text.strip()
    ]
    if not texts:
        return []
    encoded = tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
    before, after = _special_ids(tokenizer)
    length = max(1, length - len(before) - len(after))
    cuts = [
        torch.tensor(_within(ids, before, []), dtype=torch.int64).split(length) for ids in encoded
    ]
    # Take one window from each passage before a second from any. The short ends of the passages are
    # joined into windows, which come last.
    pieces = [piece for turn in zip_longest(*cuts) for piece in turn if piece is not None]
    ends = [piece for piece in pieces if 0 < len(piece) < length]
    whole = [piece for piece in pieces if len(piece) == length]
    chosen = [*whole, *(torch.cat(ends).split(length) if ends else ())][:count]
    framed = (
        torch.tensor([*before, *_within(ids.tolist(), before, after), *after]) for ids in chosen
    )
    return [{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in framed]


def _special_ids(tokenizer: Any) -> tuple[list[int], list[int]]:
    """The tokens that the tokenizer puts before a prompt, and after it."""
    encoded = tokenizer("a", return_special_tokens_mask=True)
    ids, added = encoded["input_ids"], encoded["special_tokens_mask"]
    start = added.index(0) if 0 in added else len(ids)
    return ids[:start], [
        i for i, is_added in zip(ids[start:], added[start:], strict=True) if is_added
    ]


def _within(ids: list[int], before: list[int], after: list[int]) -> list[int]:
    """The ids without these special tokens at their ends, where the text has them already."""
    ids = ids[len(before) :] if ids[: len(before)] == before else ids
    return ids[: -len(after)] if after and ids[-len(after) :] == after else ids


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


def tokenized(example: Example, tokenizer: Any, length: int) -> Any:
    """The tokenizer's encoding of a text, a pair of texts, or a chat."""
    texts, has_special_tokens = example.texts, False
    if example.turns:
        turns = [turn | {"content": chats.text_of(turn["content"])} for turn in example.turns]
        text, has_special_tokens = chats.rendered(turns, example.tools, tokenizer)
        texts = (text,)
    if not (has_special_tokens or example.words):
        before, after = map(tokenizer.convert_ids_to_tokens, _special_ids(tokenizer))
        texts = tuple(_bare(text, before, after) for text in texts)
    with explained(f"cannot tokenize {texts[0][:60]!r}"):
        return tokenizer(
            *texts,
            truncation=True,
            max_length=length,
            return_attention_mask=True,
            add_special_tokens=not has_special_tokens,
        )


def _bare(text: str, before: list[str], after: list[str]) -> str:
    """The text without the special tokens that the tokenizer is about to add."""
    bare = text
    for token in before:
        bare = bare.removeprefix(token).lstrip() if bare.startswith(token) else bare
    for token in reversed(after):
        bare = bare.removesuffix(token).rstrip() if bare.endswith(token) else bare
    return bare
