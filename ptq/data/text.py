"""Text as token ids: windows of running text, or one sample for each row."""

import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ptq.data import chats, preambles
from ptq.data.examples import Example
from ptq.data.sampling import DataOptions, draw
from ptq.errors import PtqError, explained, warn
from ptq.execution.limits import most_positions
from ptq.models.processors import tokenizer_of

DEFAULT_SEQ_LEN = 512
MOST_WITH_PREAMBLE = 2048
"""Without --seq-len, a long system prompt may take a sample to this many tokens."""
_MOST_CHARACTERS_PER_TOKEN = 16


def position_limit(model: Any, tokenizer: Any) -> int:
    """The most tokens that the model takes."""
    positions, limit = most_positions(model), tokenizer.model_max_length
    # RoBERTa keeps two positions for itself, which only its tokenizer's limit shows. A limit
    # far below the model's is just the tokenizer's default for truncation.
    return limit if positions is None or positions - 2 <= limit <= positions else positions


def sequence_length(model: Any, tokenizer: Any, asked: int | None) -> int:
    """The tokens in a sample: `asked`, or else the default, within the model's limit."""
    limit = position_limit(model, tokenizer)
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
    before, after = special_ids(tokenizer)
    length = max(1, length - len(before) - len(after))
    generator = random.Random(options.seed) if options.shuffle else None
    cuts = [_cut(_without_special_ids(ids, before, []), length, generator) for ids in encoded]
    # Take one window from each passage before a second from any. The short ends of the passages are
    # joined into windows, which come last.
    pieces = [piece for turn in zip_longest(*cuts) for piece in turn if piece is not None]
    ends = [piece for piece in pieces if 0 < len(piece) < length]
    whole = [piece for piece in pieces if len(piece) == length]
    chosen = [*whole, *(torch.cat(ends).split(length) if ends else ())][:count]
    framed = (
        torch.tensor([*before, *_without_special_ids(ids.tolist(), before, after), *after])
        for ids in chosen
    )
    return [{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in framed]


def _cut(ids: list[int], length: int, generator: random.Random | None) -> list[Tensor]:
    """A passage's windows and short ends. With a `generator`, any token may be in the first."""
    tokens, spare = torch.tensor(ids, dtype=torch.int64), len(ids) % length
    if generator is None or len(ids) <= length:
        return list(tokens.split(length))
    start = generator.choice((0, spare))
    pieces = list(tokens[start:].split(length))
    generator.shuffle(pieces)
    return [*sorted(pieces, key=len, reverse=True), tokens[:start]]


def special_ids(tokenizer: Any) -> tuple[list[int], list[int]]:
    """The tokens that the tokenizer puts before a prompt, and after it."""
    encoded = tokenizer("a", return_special_tokens_mask=True)
    ids, added = encoded["input_ids"], encoded["special_tokens_mask"]
    start = added.index(0) if 0 in added else len(ids)
    return ids[:start], [
        i for i, is_added in zip(ids[start:], added[start:], strict=True) if is_added
    ]


def _without_special_ids(ids: list[int], before: list[int], after: list[int]) -> list[int]:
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


class Encoded(NamedTuple):
    inputs: Any
    """What the tokenizer gives."""
    preamble: int
    """How many of its tokens are a start that it shares with other samples."""


def encoded_rows(
    examples: Sequence[Example], tokenizer: Any, length: int, room: int
) -> list[Encoded]:
    """Each example in at most `length` tokens, or in `room` together with a long preamble."""
    wholes = [_tokenized(example, tokenizer, None) for example in examples]
    known = [_chat_preamble(example, tokenizer) for example in examples]
    shared = preambles.lengths([whole["input_ids"] for whole in wholes], known, length)
    closing, rows = special_ids(tokenizer)[1], []
    for example, whole, preamble in zip(examples, wholes, shared, strict=True):
        ids = whole["input_ids"]
        if len(ids) <= length:
            rows.append(Encoded(whole, preamble))
        elif not preamble or example.words or example.texts[1:]:
            rows.append(Encoded(_tokenized(example, tokenizer, length), 0))
        else:
            places, kept = preambles.kept_places(len(ids), preamble, length, room)
            if closing and ids[-len(closing) :] == closing:
                places[-len(closing) :] = range(len(ids) - len(closing), len(ids))
            if kept < preamble:
                warn(
                    f"the samples share a start that is too long for {room:,} tokens, such as a "
                    "system prompt, so its middle is left out. --seq-len sets the length."
                )
            rows.append(
                Encoded({key: [each[i] for i in places] for key, each in whole.items()}, kept)
            )
    return rows


def prompt_ids(prompt: str, processor: Any) -> tuple[Tensor, bool]:
    """A prompt's ids, of shape [1, tokens], and whether it went through a chat template."""
    tokenizer = tokenizer_of(processor)
    before, after = special_ids(tokenizer)
    text = _bare(prompt, *map(tokenizer.convert_ids_to_tokens, (before, after)))
    templated = next((each for each in (processor, tokenizer) if each.chat_template), None)
    if templated is not None:  # a processor's template takes a message as a list of parts
        content = text if templated is tokenizer else [{"type": "text", "text": text}]
        text, _ = chats.rendered([{"role": "user", "content": content}], None, templated)
    with explained(f"cannot tokenize {prompt[:60]!r}"):
        ids = tokenizer.encode(text, add_special_tokens=templated is None, verbose=False)
    if not ids:
        raise PtqError(f"the tokenizer makes no token of the prompt {prompt[:60]!r}")
    return torch.tensor([ids]), templated is not None


def _chat_preamble(example: Example, tokenizer: Any) -> int:
    """The tokens before a chat's first message. They count even if no two chats share them all."""

    def encode(turns: Sequence[chats.Turn]) -> list[int]:
        return _tokenized(replace(example, turns=tuple(turns)), tokenizer, None)["input_ids"]

    return chats.preamble_length(example.turns, encode)


def _tokenized(example: Example, tokenizer: Any, length: int | None) -> Any:
    """The tokenizer's encoding of a text, a pair of texts, or a chat."""
    texts, has_special_tokens = example.texts, False
    if example.turns:
        turns = [turn | {"content": chats.text_of(turn["content"])} for turn in example.turns]
        text, has_special_tokens = chats.rendered(turns, example.tools, tokenizer)
        texts = (text,)
    if not (has_special_tokens or example.words):
        before, after = map(tokenizer.convert_ids_to_tokens, special_ids(tokenizer))
        texts = tuple(_bare(text, before, after) for text in texts)
    with explained(f"cannot tokenize {texts[0][:60]!r}"):
        return tokenizer(
            *texts,
            truncation=length is not None,
            max_length=length,
            return_attention_mask=True,
            add_special_tokens=not has_special_tokens,
            verbose=False,
        )


def _bare(text: str, before: list[str], after: list[str]) -> str:
    """The text without the special tokens that the tokenizer is about to add."""
    bare = text
    for token in before:
        bare = bare.removeprefix(token).lstrip() if bare.startswith(token) else bare
    for token in reversed(after):
        bare = bare.removesuffix(token).rstrip() if bare.endswith(token) else bare
    return bare
