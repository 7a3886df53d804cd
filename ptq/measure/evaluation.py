"""How far a quantized model is from the float one, with confidence intervals."""

import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ptq.errors import PtqError, VerificationError, warn
from ptq.execution.batches import Batch, Batches, call, collected, named_inputs, named_outputs
from ptq.execution.fixed_shapes import run_fitted
from ptq.execution.labels import UNLABELLED, labelled, marks_scored_tokens
from ptq.execution.patching import inference
from ptq.files import PathLike
from ptq.measure.sequences import Sequences
from ptq.models import past
from ptq.models.hugging_face import is_causal_language_model
from ptq.models.pooling import TOKEN_STATES, Pooling, pooling_of
from ptq.progress import bar

LARGE_KL, LOW_SQNR_DB = 0.1, 15.0
LOW_EMBEDDING_COSINE = 0.985  # what noise at LOW_SQNR_DB gives
_RESAMPLES = 2000
_DRAWN_AT_ONCE = 2**13  # samples
_CACHED = 2**17
# The config's ids for the tokens that hold the place of a picture or a sound in a text.
_PLACEHOLDERS = ("image_token_id", "video_token_id", "audio_token_id")

Terms = Iterator[tuple[str, Tensor, Tensor]]
"""Each metric's name, with its numerator and denominator for each sample."""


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
    """For a sentence encoder, the mean cosine between the two models' pooled embeddings."""

    def figures(self) -> dict[str, float]:
        """The metrics that apply and are finite."""
        numbers = {k: v for k, v in vars(self).items() if isinstance(v, int | float)}
        return {name: value for name, value in numbers.items() if math.isfinite(value)}


def far_from_float(figures: Mapping[str, float]) -> str | None:
    """Say in words why the quantized model is too far from float. None if it is close enough."""
    if "top1_agreement" in figures and (kl := figures.get("kl", math.inf)) > LARGE_KL:
        return f"KL {kl:.3g}, above {LARGE_KL}"
    if (cosine := figures.get("embedding_cosine", 1.0)) < LOW_EMBEDDING_COSINE:
        return f"embedding cosine {cosine:.4f}, below {LOW_EMBEDDING_COSINE}"
    if (sqnr := figures.get("sqnr_db", math.inf)) < LOW_SQNR_DB:
        return f"SQNR {sqnr:.1f} dB, below {LOW_SQNR_DB:g}"
    return None if figures.keys() & {"kl", "cosine"} else "its outputs are not finite"


def require_finite(found: Evaluation) -> Evaluation:
    if not all(math.isfinite(each) for each in (found.kl, found.cosine) if each is not None):
        raise VerificationError(
            "the quantized model's outputs, or the float model's, hold NaN or infinity. Check the "
            "data, and in float16 try --dtype bfloat16 or float32."
        )
    return found


def evaluate(
    model: nn.Module | PathLike,
    reference: nn.Module,
    batches: Batches,
    *,
    labels: Iterable[Tensor] | None = None,
    logits: str | None = None,
) -> Evaluation:
    """Compare a quantized model, or the path of its ONNX file, with the float `reference`.

    Class labels come from `labels`, one tensor for each batch, from a batch's "labels" key, or from
    (input, label) pairs. `logits` names the output that holds class scores: by default the one
    called `logits`, or an unnamed one if there are labels. Padding is left out.
    """
    return summed_up([sample_terms(model, reference, batches, labels, logits)])


def sample_terms(
    model: nn.Module | PathLike,
    reference: nn.Module,
    batches: Batches,
    labels: Iterable[Tensor] | None = None,
    logits: str | None = None,
) -> dict[str, Tensor]:
    """For each metric, the numerator and the denominator that each sample adds to it."""
    terms: dict[str, list[Tensor]] = defaultdict(list)
    with ExitStack() as stack:
        stack.enter_context(inference(reference))
        run = _runner(model, reference, stack)
        pairs = labelled(reference, bar("Comparing", collected(reference, batches)), labels)
        sequences, pooling = Sequences(reference), pooling_of(reference, model)
        for batch, targets in pairs:
            found = run(batch)
            for name, top, bottom in _terms(sequences, batch, found, targets, logits, pooling):
                terms[name].append(torch.stack([top.double(), bottom.double()], dim=1).cpu())
    return {name: torch.cat(parts) for name, parts in terms.items()}


def summed_up(parts: list[dict[str, Tensor]]) -> Evaluation:
    """The metrics of all the samples that several calls of `sample_terms` have seen."""
    if not (names := dict.fromkeys(name for part in parts for name in part)):
        raise PtqError("cannot evaluate: there is no data, or the model has no float output")
    return _estimates({n: torch.cat([part[n] for part in parts if n in part]) for n in names})


def _runner(
    model: nn.Module | PathLike, reference: nn.Module, stack: ExitStack
) -> Callable[[Batch], dict[str, Tensor]]:
    """Make a function from a batch to the named outputs of the module or ONNX file."""
    if not isinstance(model, str | os.PathLike):
        stack.enter_context(inference(model))
        return lambda batch: named_outputs(call(model, batch))
    from ptq.execution.onnx_session import session_of_export

    if not (path := Path(model).expanduser()).is_file():
        raise PtqError(f"the ONNX file {path} does not exist")
    session = session_of_export(path)
    if any(name.startswith(f"{past.PAST}.") for name in session.inputs):
        return lambda batch: session.run(past.first_step(reference, batch, session.inputs))
    return lambda batch: run_fitted(session.run, session.inputs, named_inputs(reference, batch))


def scores_name(outputs: dict[str, Tensor], asked: str | None, expected: bool) -> str | None:
    """The name of the output that holds class scores, or None if no output does.

    That is `asked` if it is given, and by default "logits". If scores are `expected`, an unnamed
    output is taken to hold them.
    """
    if asked is not None and asked not in outputs:
        raise PtqError(f"the model has no output {asked!r}. Its outputs: {', '.join(outputs)}")
    unnamed = [name for name in outputs if expected and name.partition(".")[0] == "output"]
    name = asked or next(iter(unnamed), "logits")
    found = name in outputs and outputs[name].dim() > 1 and class_last(outputs[name]).shape[-1] > 1
    if asked is not None and not found:
        raise PtqError(f"the output {asked!r} is not [samples, ..., classes] with several classes")
    return name if found else None


def class_last(scores: Tensor) -> Tensor:
    """Reshape scores to [samples, positions, classes]. 4-D scores have their classes on axis 1."""
    scores = scores.movedim(1, -1) if scores.dim() == 4 else scores
    return scores.reshape(len(scores), -1, scores.shape[-1])


def real_positions(output: Tensor, masks: list[Tensor]) -> Tensor:
    """A [samples, positions] mask, false at padding, for a [samples, positions, ...] output."""
    fitting = [mask.to(output.device) for mask in masks if mask.shape == output.shape[:2]]
    return fitting[-1] if fitting else output.new_ones(output.shape[:2], dtype=torch.bool)


def _terms(
    sequences: Sequences,
    batch: Batch,
    found: dict[str, Tensor],
    labels: Any,
    logits: str | None,
    pooling: Pooling | None,
) -> Terms:
    """Run the reference on a batch, and compare the quantized model's outputs, `found`, with it.

    Here and in the functions below, `p` is the float scores and `q` is the quantized scores.
    """
    reference = sequences.model
    inputs = named_inputs(reference, batch)
    outputs = named_outputs(call(reference, batch))
    expected = {name: t for name, t in outputs.items() if t.is_floating_point() and t.numel()}
    if not expected:
        return
    for name, tensor in expected.items():
        if name not in found or found[name].shape != tensor.shape:
            raise PtqError(f"the two models differ in their output {name!r}: are they a pair?")
        found[name] = found[name].to(tensor.device)
    masks_at = sequences.masks_in(batch)

    def masks_of(name: str) -> list[Tensor]:
        return masks_at(name, 0, outputs[name] if outputs[name].dim() == 3 else None)

    if pooling is not None and TOKEN_STATES in expected:
        real = real_positions(expected[TOKEN_STATES], masks_of(TOKEN_STATES))
        cosine = _cosines(*(pooling(side[TOKEN_STATES], real) for side in (expected, found)))
        yield "embedding_cosine", cosine, torch.ones_like(cosine)
    elif pooling is not None:
        warn(f"no embedding cosine: {type(reference).__name__} gives no {TOKEN_STATES} to pool")
    if scores := scores_name(expected, logits, labels is not None):
        p, q = class_last(expected.pop(scores)), class_last(found[scores])
        # The scores already show the effect of the states before them, and decide the loss.
        shown = ("image_hidden_states", *["encoder_"] * ("decoder_input_ids" in inputs))
        expected = {name: t for name, t in expected.items() if not name.startswith(shown)}
        if labels is not None:
            expected.pop("loss", None)
        real = real_positions(p, masks_of(scores))
        if is_causal_language_model(reference) and "input_ids" in inputs:
            ids = _targets(reference, inputs["input_ids"]).to(p.device)
            if marks_scored_tokens(labels):
                real = real & labels.to(real.device)
            # The scores before a placeholder are never trained, and never read.
            is_read = F.pad(ids[:, 1:] != UNLABELLED, (0, 1), value=True)
            yield from _agreement(p, q, real & is_read if ids.shape == real.shape else real)
            yield from _perplexities(p, q, real, ids)
        else:
            yield from _agreement(p, q, real)
            if labels is not None:
                yield from _accuracies(p, q, real, torch.as_tensor(labels, device=p.device))
    elif labels is not None:
        warn("no accuracy: the data has labels, but no output is known to hold class scores")
    if expected:
        yield from _similarity(expected, found, masks_of)


def _agreement(p: Tensor, q: Tensor, real: Tensor) -> Terms:
    def kl(a: Tensor, b: Tensor) -> Tensor:
        a, b = a.float().log_softmax(-1), b.float().log_softmax(-1)
        terms = b.neg_().add_(a).mul_(a.exp())
        if (total := terms.sum(dim=-1)).isnan().any():  # a class that float rules out adds nothing
            total = terms.masked_fill_(a == -math.inf, 0).sum(dim=-1)
        return total

    # A CPU takes a few positions at a time, so that they stay in its cache.
    step, count = max(1, _CACHED // p.shape[-1]) if p.is_cpu else p.shape[1], real.sum(dim=1)
    kls = [torch.cat([*map(kl, a.split(step), b.split(step))]) for a, b in zip(p, q, strict=True)]
    yield "kl", torch.stack(kls).where(real, 0).sum(dim=1, dtype=torch.float64).clamp(min=0), count
    yield "top1_agreement", ((_top(p) == _top(q)) & real).sum(dim=1), count


def _top(scores: Tensor) -> Tensor:
    """`argmax`. On a CPU, NumPy's is ten times as fast."""
    if scores.is_cpu and scores.dtype == torch.float32:
        return torch.from_numpy(scores.detach().numpy().argmax(axis=-1))
    return scores.argmax(dim=-1)


def _targets(model: nn.Module, ids: Tensor) -> Tensor:
    """The ids, with UNLABELLED for placeholders, which the model is never asked to predict."""
    for name in _PLACEHOLDERS:
        if (placeholder := getattr(model.config, name, None)) is not None:
            ids = ids.masked_fill(ids == placeholder, UNLABELLED)
    return ids


def _perplexities(p: Tensor, q: Tensor, real: Tensor, ids: Tensor) -> Terms:
    if ids.shape != real.shape:
        return
    predicted = real[:, :-1] & real[:, 1:] & (ids[:, 1:] != UNLABELLED)
    targets = ids[:, 1:].masked_fill(~predicted, UNLABELLED)
    for name, scores in (("float_perplexity", p), ("perplexity", q)):
        pairs = zip(scores, targets, strict=True)
        losses = [F.cross_entropy(s[:-1].float(), t, reduction="sum") for s, t in pairs]
        yield name, torch.stack(losses), predicted.sum(dim=1)


def _accuracies(p: Tensor, q: Tensor, real: Tensor, labels: Tensor) -> Terms:
    if labels.numel() != real.numel() or labels.is_floating_point():
        raise PtqError(
            f"the labels are {labels.dtype} {list(labels.shape)}; "
            f"expected one class index for each of {real.numel()} predictions"
        )
    labels = labels.reshape(real.shape)
    known = real & (labels >= 0)
    if (largest := int(labels.max())) >= p.shape[-1]:
        raise PtqError(f"a label is {largest}, and the model has {p.shape[-1]} classes")
    for name, scores in (("float_accuracy", p), ("accuracy", q)):
        yield name, ((scores.argmax(-1) == labels) & known).sum(dim=1), known.sum(dim=1)


def _similarity(
    expected: dict[str, Tensor], found: dict[str, Tensor], masks_of: Callable[[str], list[Tensor]]
) -> Terms:
    """Cosine and SQNR, with each sample's outputs taken together as one vector."""
    sizes = {len(t) for t in map(torch.atleast_1d, expected.values())}
    samples = sizes.pop() if len(sizes) == 1 else 1

    def flat(tensor: Tensor, masks: list[Tensor]) -> Tensor:
        if tensor.dim() == 3:
            tensor = torch.where(real_positions(tensor, masks)[..., None], tensor, 0)
        return tensor.reshape(samples, -1).double()

    a, b = (
        torch.cat([flat(side[name], masks_of(name)) for name in expected], dim=1)
        for side in (expected, found)
    )
    ruled_out = a.isinf() & (a == b)  # as a masked score is, in both models
    a, b = a.masked_fill_(ruled_out, 0), b.masked_fill_(ruled_out, 0)
    cosine = _cosines(a, b)
    yield "cosine", cosine, torch.ones_like(cosine)
    yield "sqnr_db", a.square().sum(dim=1), (a - b).square().sum(dim=1)


def _cosines(a: Tensor, b: Tensor) -> Tensor:
    """The cosine between each row of `a` and that of `b`. Equal rows give 1, even if all zero."""
    return torch.where((a == b).all(dim=1), 1, F.cosine_similarity(a, b, eps=1e-300))


def _estimates(terms: dict[str, Tensor]) -> Evaluation:
    """Turn the per-sample numerators and denominators into metrics with bootstrap intervals."""
    values: dict[str, Any] = {}
    intervals = {}
    for name, pairs in terms.items():
        if name != "sqnr_db" and not pairs[:, 1].any():
            continue  # no labelled sample, or no token to predict
        values[name] = _metric(name, pairs.sum(dim=0)).item()
        if len(pairs) > 1:
            intervals[name] = _interval(name, pairs)
    return Evaluation(samples=max(map(len, terms.values())), intervals=intervals, **values)


def _interval(name: str, pairs: Tensor) -> tuple[float, float]:
    """The 95% bootstrap interval: the metric's spread over sets of samples drawn at random."""
    generator, count = torch.Generator().manual_seed(0), len(pairs)
    step, totals = max(1, _DRAWN_AT_ONCE // count), []
    for done in range(0, _RESAMPLES, step):
        drawn = torch.randint(count, (min(step, _RESAMPLES - done), count), generator=generator)
        totals.append(pairs[drawn].sum(dim=1))
    ends = pairs.new_tensor([0.025, 0.975])
    low, high = _metric(name, torch.cat(totals)).nanquantile(ends, interpolation="nearest").tolist()
    return low, high


def _metric(name: str, totals: Tensor) -> Tensor:
    ratio = totals[..., 0] / totals[..., 1]
    if name == "sqnr_db":
        return 10 * ratio.log10()
    return ratio.exp() if name.endswith("perplexity") else ratio
