"""The metrics of models that mark spans of their input: answers to questions, and entities."""

import re
import string
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ptq.errors import PtqError

_LONGEST_ANSWER = 30  # tokens
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)

Terms = Iterator[tuple[str, Tensor, Tensor]]
"""Each metric's name, with its numerator and denominator for each sample."""


def answer_terms(
    p: Tensor, q: Tensor, inputs: Mapping[str, Tensor], labels: Any, tokenizer: Any
) -> Terms:
    """Compare the best spans of float's scores `p` and the quantized `q`: [samples, 2, tokens].

    A row of `labels` has the first and the last token of each right answer, and then negative
    numbers. The span (0, 0) means that there is no answer.
    """
    ids = inputs["input_ids"].cpu()
    context = _context(ids, inputs.get("token_type_ids"), tokenizer)
    spans = {"float_": _best_spans(p, context), "": _best_spans(q, context)}
    same = torch.tensor([a == b for a, b in zip(*spans.values(), strict=True)])
    yield "span_agreement", same, torch.ones_like(same)
    if labels is None and inputs.keys() >= {"start_positions", "end_positions"}:
        labels = torch.stack([inputs["start_positions"], inputs["end_positions"]], dim=1)
    if labels is None:
        return
    if (labels := torch.as_tensor(labels).cpu()).numel() % (2 * len(ids)):
        raise PtqError("the labels have to be the first and the last token of each answer")
    answers = [
        [_words(row, span, tokenizer) for span in given if span[0] >= 0]
        for row, given in zip(ids, labels.reshape(len(ids), -1, 2).tolist(), strict=True)
    ]
    known = torch.tensor(list(map(bool, answers)))
    for prefix, found in spans.items():
        said = [_words(row, span, tokenizer) for row, span in zip(ids, found, strict=True)]
        pairs = list(zip(said, answers, strict=True))
        overlaps = [max((_f1(own, each) for each in right), default=0.0) for own, right in pairs]
        yield f"{prefix}exact_match", torch.tensor([own in right for own, right in pairs]), known
        yield f"{prefix}answer_f1", torch.tensor(overlaps), known


def _context(ids: Tensor, types: Tensor | None, tokenizer: Any) -> Tensor:
    """Where an answer may lie: in the second text of the pair, if that can be told."""
    if types is not None and types.any():
        return types.cpu() > 0
    if (separator := getattr(tokenizer, "sep_token_id", None)) is None:
        return torch.ones_like(ids, dtype=torch.bool)
    return ((ids == separator).cumsum(dim=1) > 0) & (ids != separator)


def _best_spans(scores: Tensor, context: Tensor) -> list[tuple[int, int]]:
    starts, ends = scores.float().cpu().unbind(dim=1)
    allowed = (context[:, :, None] & context[:, None]).triu().tril(_LONGEST_ANSWER - 1)
    allowed[:, 0, 0] = True
    best = (starts[:, :, None] + ends[:, None]).where(allowed, -torch.inf).flatten(1).argmax(dim=1)
    return [divmod(place, context.shape[1]) for place in best.tolist()]


def _words(ids: Tensor, span: Sequence[int], tokenizer: Any) -> list[Any]:
    """A span's words as SQuAD compares them. Without a tokenizer, its ids stand for them."""
    tokens = ids[span[0] : span[1] + 1].tolist() if span[1] else []
    if tokenizer is None:
        return tokens
    text = tokenizer.decode(tokens, skip_special_tokens=True).lower().translate(_NO_PUNCTUATION)
    return re.sub(r"\b(a|an|the)\b", " ", text).split()


def _f1(found: list[Any], right: list[Any]) -> float:
    shared = (Counter(found) & Counter(right)).total()
    return 2 * shared / (len(found) + len(right)) if found or right else 1.0


def entity_terms(
    p: Tensor, q: Tensor, real: Tensor, labels: Tensor | None, tags: Mapping[int, str]
) -> Terms:
    """The F1 of whole entities: against the labels, and of the quantized model's against float's.

    All are [samples, tokens], and hold the indices of `tags`.
    """
    real = real if labels is None else real & (labels >= 0)

    def entities(indices: Tensor) -> list[set[tuple[int, int, str]]]:
        rows = zip(indices.cpu(), real.cpu(), strict=True)
        return [_entities([tags.get(i, "O") for i in row[kept].tolist()]) for row, kept in rows]

    pairs = {"entity_agreement": (p, q)}
    if labels is not None:
        pairs |= {"float_entity_f1": (labels, p), "entity_f1": (labels, q)}
    for name, (right, found) in pairs.items():
        sets = list(zip(entities(right), entities(found), strict=True))
        shared, marked = [2 * len(a & b) for a, b in sets], [len(a) + len(b) for a, b in sets]
        yield name, torch.tensor(shared), torch.tensor(marked)


def _entities(tags: list[str]) -> set[tuple[int, int, str]]:
    """Each entity's first place, last place and type, from tags such as B-PER, I-PER and O."""
    found, is_open = list[tuple[int, int, str]](), False
    for place, tag in enumerate(tags):
        mark, kind = (tag[0], tag[2:]) if re.match(r"[BIESLU][-_]", tag) else ("I", tag)
        if is_open and mark in "IEL" and found[-1][2] == kind:
            found[-1] = (found[-1][0], place, kind)
        elif tag != "O":
            found.append((place, place, kind))
        is_open = tag != "O" and mark in "BI"
    return set(found)
