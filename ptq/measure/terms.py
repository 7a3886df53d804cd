"""What each sample of a batch adds to each metric.

`p` is the float model's reading or scores, and `q` is the quantized model's.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ptq.errors import PtqError, warn
from ptq.execution.batches import Batch, named_inputs
from ptq.execution.labels import UNLABELLED, marks_scored_tokens
from ptq.measure.meaning import SPAN_ENDS, Meaning, Outputs, Reading
from ptq.measure.spans import Terms, answer_terms, entity_terms
from ptq.models.hugging_face import class_name

SINGLE_SCORE = "single_score"
"""Its two terms are float's score and the quantized model's, from which several metrics follow."""
LEAST_SQNR = "least_sqnr_db"
"""With several outputs, each has terms of its own, under this name and its number."""
_CACHED = 2**17


def batch_terms(
    meaning: Meaning, batch: Batch, labels: Any, expected: Outputs, found: Outputs
) -> dict[str, Tensor]:
    """For each metric, a numerator and a denominator for each sample, as [samples, 2]."""
    p, q = meaning.read(batch, labels, expected, found)
    inputs, terms = named_inputs(meaning.model, batch), list(_similarity(p, q))
    labels = None if marks_scored_tokens(labels) else labels
    if p.scores is not None and q.scores is not None and p.scored is not None:
        terms += _agreement(p.scores, q.scores, p.scored)
        if SPAN_ENDS[0] in expected and "input_ids" in inputs and not meaning.logits:
            terms += answer_terms(p.scores, q.scores, inputs, labels, meaning.tokenizer)
        elif (ids := meaning.predicted_ids(inputs)) is not None:
            terms += _perplexities(p.scores, q.scores, p.scored, ids.to(p.scored.device))
        else:
            terms += _classes(p.scores, q.scores, p.scored, labels, meaning.model)
    elif labels is not None:
        warn("no accuracy: the data has labels, but no output is known to hold class scores")
    return {name: torch.stack([t.cpu().double() for t in pair], dim=1) for name, *pair in terms}


def _agreement(p: Tensor, q: Tensor, scored: Tensor) -> Terms:
    def kl(a: Tensor, b: Tensor) -> Tensor:
        a, b = a.float().log_softmax(-1), b.float().log_softmax(-1)
        terms = b.neg_().add_(a).mul_(a.exp())
        if terms.is_cpu and not (total := terms.sum(dim=-1)).isnan().any():
            return total
        return terms.masked_fill_(a == -math.inf, 0).sum(dim=-1)  # classes that float rules out

    def total(a: Tensor, b: Tensor, kept: Tensor) -> Tensor:
        if a.is_cpu:  # a few positions at a time, so that they stay in the cache
            a, b = (a, b) if kept.all() else (a[kept], b[kept])
            kls = torch.cat([*map(kl, a.split(step), b.split(step))])
        else:  # picking the positions would make the host wait
            kls = kl(a, b).where(kept, 0)
        return kls.sum(dtype=torch.float64).clamp(min=0)

    step, count = max(1, _CACHED // p.shape[-1]), scored.sum(dim=1)
    yield "kl", torch.stack([*map(total, p, q, scored)]), count
    yield "top1_agreement", ((_top(p) == _top(q)) & scored).sum(dim=1), count


def _top(scores: Tensor) -> Tensor:
    """`argmax`. On a CPU, NumPy's is ten times as fast."""
    if scores.is_cpu and scores.dtype == torch.float32:
        return torch.from_numpy(scores.detach().numpy().argmax(axis=-1))
    return scores.argmax(dim=-1)


def _perplexities(p: Tensor, q: Tensor, scored: Tensor, ids: Tensor) -> Terms:
    if ids.shape != scored.shape:
        return
    # A token is real if it is scored itself, or if a placeholder follows it.
    is_real = scored | F.pad(ids[:, 1:] == UNLABELLED, (0, 1))
    predicted = scored[:, :-1] & is_real[:, 1:]
    targets = ids[:, 1:].masked_fill(~predicted, UNLABELLED)
    for name, scores in (("float_perplexity", p), ("perplexity", q)):
        pairs = zip(scores, targets, strict=True)
        losses = [F.cross_entropy(s[:-1].float(), t, reduction="sum") for s, t in pairs]
        yield name, torch.stack(losses), predicted.sum(dim=1)


def _classes(p: Tensor, q: Tensor, scored: Tensor, labels: Any, model: Any) -> Terms:
    """Accuracy if there are labels, and the F1 of a tagger's entities."""
    if labels is not None:
        labels = torch.as_tensor(labels, device=p.device)
        if labels.numel() != scored.numel() or labels.is_floating_point():
            raise PtqError(
                f"the labels are {labels.dtype} {list(labels.shape)}; "
                f"expected one class index for each of {scored.numel()} predictions"
            )
        labels = labels.reshape(scored.shape)
        known = scored & (labels >= 0)
        if (largest := int(labels.max())) >= p.shape[-1]:
            raise PtqError(f"a label is {largest}, and the model has {p.shape[-1]} classes")
        for name, scores in (("float_accuracy", p), ("accuracy", q)):
            yield name, ((scores.argmax(-1) == labels) & known).sum(dim=1), known.sum(dim=1)
    if class_name(model).endswith("TokenClassification"):
        tags = getattr(getattr(model, "config", None), "id2label", {})
        if "O" in tags.values():  # the tag for a token outside any entity
            yield from entity_terms(_top(p), _top(q), scored, labels, tags)


def _similarity(p: Reading, q: Reading) -> Terms:
    if p.embedding is not None and q.embedding is not None:
        cosine = _cosines(p.embedding.double(), q.embedding.double())
        yield "embedding_cosine", cosine, torch.ones_like(cosine)
    if p.others is None or q.others is None:
        return
    ruled_out = p.others.isinf() & (p.others == q.others)  # as a masked score is, in both models
    a, b = (side.masked_fill(ruled_out, 0).double() for side in (p.others, q.others))
    if p.is_single_score:  # the cosine of two numbers is only their sign
        yield SINGLE_SCORE, a[:, 0], b[:, 0]
    else:
        yield "cosine", (cosine := _cosines(a, b)), torch.ones_like(cosine)
    yield "sqnr_db", a.square().sum(dim=1), (a - b).square().sum(dim=1)
    yield "output_width", a.new_full([len(a)], a.shape[1]), a.new_ones(len(a))
    parts = zip(a.split(p.widths, dim=1), b.split(p.widths, dim=1), strict=True)
    for number, (x, y) in enumerate(parts) if len(p.widths) > 1 else ():
        yield f"{LEAST_SQNR}.{number}", x.square().sum(dim=1), (x - y).square().sum(dim=1)


def _cosines(a: Tensor, b: Tensor) -> Tensor:
    """The cosine between each row of `a` and that of `b`. Equal rows give 1, even if all zero."""
    return torch.where((a == b).all(dim=1), 1, F.cosine_similarity(a, b, eps=1e-300))
