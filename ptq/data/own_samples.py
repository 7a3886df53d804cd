"""Calibration samples that a language model writes itself.

Data of one kind leaves the weights fitted to that kind. A model that starts from a random token
writes all the kinds that it knows: prose, code, lists, other languages. Each sample is several
short pieces, since those cover more ground than one long text, and are quicker to write.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from ptq.data import chats, text
from ptq.data.inputs import SCORED, Inputs
from ptq.errors import PtqError
from ptq.execution.labels import LABELS
from ptq.models.decoding import sampled
from ptq.models.hugging_face import is_causal_language_model
from ptq.progress import bar

_PIECE, _QUESTION = 64, 24  # tokens
_AT_ONCE = 64  # pieces, so the cache holds about as many tokens as eight samples of 512
_CHAT_EVERY = 4
_MARK = "QUESTION"


def require_writer(model: Any) -> None:
    if not (is_causal_language_model(model) and model.can_generate()):
        raise PtqError(
            "only a causal language model from transformers writes samples of its own, and "
            f"{type(model).__name__} is none. It needs data to calibrate on."
        )


def write(model: Any, tokenizer: Any, count: int, length: int, seed: int) -> Tensor:
    """[count, length] token ids. Without a tokenizer, the model's config names special tokens."""
    writer = _Writer(model, tokenizer, seed)
    start = text.special_ids(tokenizer)[0] if tokenizer else writer.start_without_tokenizer()
    heads = [torch.tensor(start, dtype=torch.int64)] * count
    piece = min(_PIECE, max(2, length - len(start)))
    frame = chat_frame(tokenizer, length)
    with bar("Writing samples", total=count * length) as writer.progress:
        if frame:
            heads[::_CHAT_EVERY] = writer.chats(chat_count(tokenizer, count, length), frame, length)
        missing = [max(0, length - len(head)) for head in heads]
        pieces = writer.pieces(-(-sum(missing) // piece), start, piece)[:, len(start) :]
    fillings = pieces.flatten()[: sum(missing)].split(missing)
    return torch.stack([torch.cat(parts)[:length] for parts in zip(heads, fillings, strict=True)])


def as_inputs(ids: Tensor, names: Collection[str], batch_size: int = 1) -> Inputs:
    """The samples, with a mask if the `names` of the user's inputs include one."""
    masks = {"attention_mask": torch.ones_like(ids[0])} if "attention_mask" in names else {}
    return Inputs([{"input_ids": row, **masks} for row in ids], batch_size)


def other_inputs(names: Collection[str]) -> list[str]:
    """Those inputs that the model's own samples would lack, such as pictures."""
    return sorted(set(names) - {"input_ids", "attention_mask", "token_type_ids", SCORED, LABELS})


def mixed(given: list[Any], own: list[Any]) -> list[Any]:
    """Both in a fixed random order, so that any part has some of each. The user's first stays."""
    rest = [*given[1:], *own]
    order = torch.randperm(len(rest), generator=torch.Generator().manual_seed(0))
    return [*given[:1], *(rest[index] for index in order.tolist())]


def chat_count(tokenizer: Any, count: int, length: int) -> int:
    """How many of the samples start with a chat."""
    return -(-count // _CHAT_EVERY) if chat_frame(tokenizer, length) else 0


def chat_frame(tokenizer: Any, length: int) -> tuple[list[int], list[int]] | None:
    """The template's tokens before and after a question. None if no answer would fit."""
    if not getattr(tokenizer, "chat_template", None):
        return None
    try:
        chat, _ = chats.rendered([{"role": "user", "content": _MARK}], None, tokenizer)
    except PtqError:  # it wants other messages than a question. The summary counts no chats
        return None
    before, found, after = chat.rpartition(_MARK)
    before, after = tokenizer([before, after], add_special_tokens=False)["input_ids"]
    return (before, after) if found and len(before + after) + _QUESTION < length else None


class _Writer:
    def __init__(self, model: Any, tokenizer: Any, seed: int) -> None:
        self.model, self.generator = model, torch.Generator().manual_seed(seed)
        self.progress: Any = None
        self.config = model.config.get_text_config(decoder=True)
        size = min(self.config.vocab_size, len(model.get_input_embeddings().weight))
        special = {*_special_ids(model.config), *_special_ids(self.config)}
        if tokenizer:  # a table may have rows to spare, and reserved tokens were never trained
            added = tokenizer.added_tokens_decoder.items()
            special |= {*tokenizer.all_special_ids, *(i for i, token in added if token.special)}
            special |= set(range(len(tokenizer), size))
        self.barred = sorted(special.intersection(range(size)))
        self.words = torch.tensor(sorted(set(range(size)) - special))

    def start_without_tokenizer(self) -> list[int]:
        start = getattr(self.config, "bos_token_id", None)
        return [start] if start in self.barred else []

    def pieces(self, count: int, start: list[int], size: int) -> Tensor:
        """`start`, and then `size` tokens of which the first is random."""
        firsts = self.words[torch.randint(len(self.words), (count, 1), generator=self.generator)]
        starts = torch.tensor(start, dtype=torch.int64).expand(count, -1)
        return self._continued(torch.cat([starts, firsts], dim=1), size - 1)

    def chats(self, count: int, frame: tuple[list[int], list[int]], length: int) -> Tensor:
        """The model writes the start of a user's message, and then answers it."""
        asked = self.pieces(count, frame[0], _QUESTION)
        asked = torch.cat([asked, torch.tensor(frame[1], dtype=torch.int64).expand(count, -1)], 1)
        return self._continued(asked, min(_PIECE, length - asked.shape[1]))

    def _continued(self, prompts: Tensor, size: int) -> Tensor:
        draws, parts = torch.rand(len(prompts), size, generator=self.generator), []
        at_once = max(1, _AT_ONCE * _PIECE // max(_PIECE, prompts.shape[1] + size))
        for start in range(0, len(prompts), at_once):
            rows = slice(start, start + at_once)
            parts.append(sampled(self.model, prompts[rows], draws[rows], self.barred))
            self.progress.update(draws[rows].numel())
        return torch.cat(parts) if parts else prompts


def _special_ids(config: Any) -> list[int]:
    """Such as the end of a text, or the place of a picture."""
    values = (v for k, v in vars(config).items() if k.endswith(("_token_id", "_token_index")))
    return [
        i
        for value in values
        for i in (value if isinstance(value, list) else [value])
        if i is not None
    ]
