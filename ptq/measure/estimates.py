"""From each sample's terms to the metrics, with their intervals and their worst samples."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ptq.errors import PtqError
from ptq.measure.terms import LEAST_SQNR, SINGLE_SCORE
from ptq.progress import samples_in_words

_RESAMPLES = 2000
_DRAWN_AT_ONCE = 2**15  # samples
_WORST = 3
# These are means of errors, in which a few samples count for most. 0 or 1 stands for no error.
_NO_ERROR = {"kl": 0, "cosine": 1, "embedding_cosine": 1}
_LEAST_SPREAD = 0.01  # of the scores' size, so that scores which hardly differ have a spread too


@dataclass(frozen=True)
class Evaluation:
    """How a quantized model compares with its float reference.

    A metric is None where it does not apply. The float_... metrics are measured on the reference.
    """

    samples: int
    kl: float | None = None
    """The mean of KL(float ‖ quantized) over tokens or samples, in nats."""
    top1_agreement: float | None = None
    perplexity: float | None = None
    float_perplexity: float | None = None
    accuracy: float | None = None
    float_accuracy: float | None = None
    cosine: float | None = None
    sqnr_db: float | None = None
    intervals: dict[str, tuple[float, float]] = field(default_factory=dict)
    """95% bootstrap intervals over samples. Empty for a single sample."""
    embedding_cosine: float | None = None
    """For an encoder, the mean cosine between the two models' pooled embeddings."""
    score_error: float | None = None
    """For a model with a single score, its RMS difference from float's."""
    relative_score_error: float | None = None
    """That error, over the standard deviation of float's scores."""
    rank_correlation: float | None = None
    span_agreement: float | None = None
    """For extractive QA, the share of answers that are float's."""
    exact_match: float | None = None
    float_exact_match: float | None = None
    answer_f1: float | None = None
    float_answer_f1: float | None = None
    entity_agreement: float | None = None
    """For a tagger, the F1 of its entities against float's."""
    entity_f1: float | None = None
    float_entity_f1: float | None = None
    least_sqnr_db: float | None = None
    """With several outputs, the SQNR of the one that is worst off."""
    output_width: float | None = None
    """How many values a sample has for the cosine and the SQNR, on average."""
    worst: dict[str, list[tuple[int, float]]] = field(default_factory=dict)
    """For KL, the cosines and the score's error: the worst samples' indices, with their values."""
    own_samples: int = 0
    """How many of the samples were calibration's own, and not held out."""

    def figures(self) -> dict[str, float]:
        """The metrics that apply and are finite, and the worst sample's as worst_kl and so on."""
        numbers = {k: v for k, v in vars(self).items() if isinstance(v, int | float)}
        numbers |= {f"worst_{name}": samples[0][1] for name, samples in self.worst.items()}
        return {name: value for name, value in numbers.items() if math.isfinite(value)}

    def counted(self) -> str:
        """The samples that it was measured on, in words."""
        return samples_in_words(self.samples, self.own_samples)

    def is_finite(self) -> bool:
        distances = (self.kl, self.cosine, self.score_error)
        return all(math.isfinite(each) for each in distances if each is not None)


def summed_up(parts: Sequence[Mapping[str, Tensor]]) -> Evaluation:
    """The metrics of all the samples of several batches, given each batch's terms."""
    if not (names := dict.fromkeys(name for part in parts for name in part)):
        raise PtqError("cannot evaluate: there is no data, or the model has no float output")
    terms = {name: torch.cat([part[name] for part in parts if name in part]) for name in names}
    if each := [terms.pop(name) for name in names if name.startswith(LEAST_SQNR)]:
        terms[LEAST_SQNR] = min(
            each, key=lambda p: _ratio(LEAST_SQNR, p).nan_to_num(math.inf).item()
        )
    values: dict[str, Any] = {}
    intervals, worst = {}, {}
    for name, pairs in terms.items():
        if name not in ("sqnr_db", LEAST_SQNR, SINGLE_SCORE) and not pairs[:, 1].any():
            continue  # no labelled sample, or no token to predict
        metrics = _OF_SCORES if name == SINGLE_SCORE else {name: partial(_ratio, name)}
        for key, metric in metrics.items():
            values[key] = metric(pairs).item()
            if len(pairs) > 1 and name != "output_width":
                skewed = name in _NO_ERROR
                intervals[key] = _t_interval(name, pairs) if skewed else _interval(metric, pairs)
        if (errors := sample_errors(name, pairs)) is not None:
            indices = errors.argsort(descending=True, stable=True)[:_WORST].tolist()
            key = "score_error" if name == SINGLE_SCORE else name
            worst[key] = [(index, metrics[key](pairs[index, None]).item()) for index in indices]
    samples = max(map(len, terms.values()))
    return Evaluation(samples, intervals=intervals, worst=worst, **values)


def sample_errors(name: str, pairs: Tensor) -> Tensor | None:
    """How far each sample is from float, if the terms called `name` tell that."""
    if name == SINGLE_SCORE:
        return (pairs[:, 0] - pairs[:, 1]).abs()
    if name not in _NO_ERROR:
        return None
    return (pairs[:, 0] / pairs[:, 1] - _NO_ERROR[name]).abs().where(pairs[:, 1] > 0, -1)


def _ratio(name: str, pairs: Tensor) -> Tensor:
    ratio = pairs[..., 0].sum(dim=-1) / pairs[..., 1].sum(dim=-1)
    if name.endswith("sqnr_db"):
        return 10 * ratio.log10()
    return ratio.exp() if name.endswith("perplexity") else ratio


def _score_error(pairs: Tensor) -> Tensor:
    return (pairs[..., 0] - pairs[..., 1]).square().mean(dim=-1).sqrt()


def _relative_score_error(pairs: Tensor) -> Tensor:
    size, spread = pairs[..., 0].abs().mean(dim=-1), pairs[..., 0].std(dim=-1, correction=0)
    spread = spread.maximum(_LEAST_SPREAD * size) if pairs.shape[-2] > 1 else size
    return _score_error(pairs) / spread.clamp(min=1e-300)


def _rank_correlation(pairs: Tensor) -> Tensor:
    """Spearman's. Equal scores share the mean of their ranks."""
    scores = pairs.mT.contiguous()
    ordered = scores.sort().values
    ranks = torch.searchsorted(ordered, scores) + torch.searchsorted(ordered, scores, right=True)
    a, b = (ranks.double() - pairs.shape[-2]).unbind(dim=-2)
    return (a * b).sum(dim=-1) / (a.norm(dim=-1) * b.norm(dim=-1))


_OF_SCORES: dict[str, Callable[[Tensor], Tensor]] = {
    "score_error": _score_error,
    "relative_score_error": _relative_score_error,
    "rank_correlation": _rank_correlation,
}


def _interval(metric: Callable[[Tensor], Tensor], pairs: Tensor) -> tuple[float, float]:
    """The 95% bootstrap interval: the metric's spread over sets of samples drawn at random."""
    generator, count = torch.Generator().manual_seed(0), len(pairs)
    step, values = max(1, _DRAWN_AT_ONCE // count), []
    for done in range(0, _RESAMPLES, step):
        drawn = torch.randint(count, (min(step, _RESAMPLES - done), count), generator=generator)
        values.append(metric(pairs[drawn]))
    ends = pairs.new_tensor([0.025, 0.975])
    low, high = torch.cat(values).nanquantile(ends, interpolation="nearest").tolist()
    return low, high


def _t_interval(name: str, pairs: Tensor) -> tuple[float, float]:
    """The bootstrap-t interval, for a mean that rests on a few bad samples.

    A set that lacks those has both a low mean and a low standard error. Resampling the mean's
    error in units of its standard error allows for that, where the plain interval is too low.
    """

    def standard_error(some: Tensor) -> Tensor:
        residuals = some[..., 0] - _ratio(name, some)[..., None] * some[..., 1]
        return residuals.norm(dim=-1) / some[..., 1].sum(dim=-1)

    mean, error = _ratio(name, pairs).item(), standard_error(pairs).item()
    if len(pairs) < 8 or not error > 0:  # so few samples often give a set with no spread at all
        return _interval(partial(_ratio, name), pairs)
    low, high = _interval(lambda some: (_ratio(name, some) - mean) / standard_error(some), pairs)
    least, most = (0, math.inf) if name == "kl" else (-1, 1)
    return max(least, mean - high * error), min(most, mean - low * error)
