"""`finetune`: distil the float model into the quantized one, with rounding in the forward pass."""

import math
import random
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice

import torch
from torch import Tensor, nn

from ptq.calibrate.held_out import split_batches
from ptq.calibrate.refine.learner import Learner, adam
from ptq.calibrate.refine.rerounding import rerounded
from ptq.errors import PtqError, explained, warn
from ptq.execution.batches import Batch, Batches, call, named_outputs, require_module
from ptq.execution.labels import with_scored_tokens
from ptq.execution.padding import real_rows
from ptq.execution.patching import inference, patched, twin_of
from ptq.execution.precision import without_autocast
from ptq.layers import QuantLayer, quant_layers, swap_layers
from ptq.layers.records import amend_record
from ptq.layers.rewrites import rewritten_twin
from ptq.measure.estimates import Evaluation
from ptq.measure.evaluation import evaluate
from ptq.measure.meaning import class_last, real_positions, scores_name
from ptq.measure.sequences import Sequences
from ptq.progress import bar, log

STEPS = 100
_CHECKS = 4  # evaluations on the held-out data during the training steps
# The default learning rate is _RATE, and up to ten times that for a distance from float over _NEAR.
_RATE, _NEAR = 0.05, 0.01


@dataclass(frozen=True)
class Finetuning:
    """The result of `finetune`."""

    before: Evaluation
    after: Evaluation
    """`before` and `after` are both measured on the held-out data."""
    rerounded: bool
    """Whether rounding the weights again, before the first step, made the model better."""
    best_step: int
    """The training step whose layers were kept, or 0 if no step made the model better."""


@without_autocast()
def finetune(
    model: nn.Module,
    reference: nn.Module,
    batches: Batches,
    *,
    held_out: Batches | None = None,
    steps: int = STEPS,
    learning_rate: float | None = None,
    logits: str | None = None,
    seed: int = 0,
) -> Finetuning:
    """Train a quantized model's codes and biases towards the float `reference`, in place.

    The weights are first rounded again on all of `batches`. Then each step takes one batch. The
    model ends as its best version on `held_out`, by default the last eighth of `batches`.
    `logits` is as in `evaluate`. If this raises, the model is as it was.
    """
    check_schedule(steps, learning_rate)
    layers = quant_layers(model)
    require_module(reference)
    if any(isinstance(module, QuantLayer) for module in reference.modules()):
        raise PtqError("the reference is quantized. It has to be the float model.")
    data, pairs = split_batches(reference, batches, held_out, share=8, fewest=1)
    held = [batch if held_out is None else with_scored_tokens(batch, y) for batch, y in pairs]
    before = best = evaluate(model, reference, held, logits=logits)
    if not math.isfinite(_distance(before)):
        raise PtqError("cannot fine-tune: the model's outputs on the held-out data are not finite")

    originals, best_step, best_model = dict(rewritten_twin(reference).named_modules()), 0, model

    def kept(label: str, new: Mapping[str, QuantLayer]) -> bool:
        """Evaluate the model with the `new` layers, and keep that version if it is the best yet."""
        nonlocal best, best_model
        trial = twin_of(model)
        swap_layers(trial, {trial.get_submodule(name): layer for name, layer in new.items()})
        found = evaluate(trial, reference, held, logits=logits)
        log.info(f"{label}: {_distance(found):.4g} from float, at first {_distance(before):.4g}")
        if better := _distance(found) < _distance(best):
            best, best_model = found, trial
        return better

    was_rerounded = kept("Rounded again", rerounded(model, originals, data))
    rate = learning_rate or _RATE * min(10, max(1, _distance(best) / _NEAR) ** 0.5)
    generator = torch.Generator().manual_seed(seed)
    student, starts = best_model, quant_layers(best_model)
    learners = {name: Learner(q, originals.get(name), generator) for name, q in starts.items()}
    loss = partial(_loss, student, Sequences(reference), logits=logits)
    for step in _train(student, learners.values(), loss, _epochs(data, seed), steps, rate):
        if step * _CHECKS // steps > (step - 1) * _CHECKS // steps:
            trained = {name: learner.quantized() for name, learner in learners.items()}
            best_step = step if kept(f"Step {step}", trained) else best_step
    if best is before:
        warn("fine-tuning found nothing better on the held-out data, so the model is as it was")
    swap_layers(model, {layer: best_model.get_submodule(name) for name, layer in layers.items()})
    amend_record(model, distance=best.figures())
    return Finetuning(before, best, was_rerounded, best_step)


def _train(
    model: nn.Module,
    learners: Collection[Learner],
    loss: Callable[[Batch], Tensor],
    batches: Iterator[Batch],
    steps: int,
    rate: float,
) -> Iterator[int]:
    """Take the steps, and yield each one's number. Only the learners change, not the model."""
    groups = [group for learner in learners for group in learner.groups(rate)]
    take_step = adam(groups, (0.9, 0.99), steps, warm_up=max(1, steps // 10))
    parameters = [parameter for group in groups for parameter in group["params"]]
    forwards = [(learner.layer, learner.forward) for learner in learners]
    for step, batch in enumerate(bar("Fine-tuning", islice(batches, steps), steps), 1):
        with (
            inference(model),
            patched("forward", forwards),
            torch.enable_grad(),
            explained("fine-tuning needs a gradient", RuntimeError),
        ):
            loss(batch).backward(inputs=parameters)
        gradients = [p.grad for p in parameters if p.grad is not None]
        if not torch.nn.utils.get_total_norm(gradients, math.inf).isfinite():
            raise PtqError(f"the gradient holds NaN or infinity at step {step}. Check the data.")
        take_step()
        yield step


def check_schedule(steps: int, learning_rate: float | None) -> None:
    if not isinstance(steps, int) or steps < 1:
        raise PtqError(f"the steps are a whole number, 1 or more; got {steps!r}")
    if learning_rate is not None and not 0 < learning_rate < math.inf:
        raise PtqError(f"the learning rate is a positive number; got {learning_rate!r}")


def _epochs(data: Sequence[Batch], seed: int) -> Iterator[Batch]:
    generator = random.Random(seed)
    while True:
        yield from generator.sample(data, len(data))


def _loss(model: nn.Module, sequences: Sequences, batch: Batch, logits: str | None) -> Tensor:
    """KL where there are class scores, and otherwise the relative squared error."""
    reference = sequences.model
    with inference(reference):
        expected = named_outputs(call(reference, batch))
    masks_of, found = sequences.masks_in(batch), named_outputs(call(model, batch))
    expected = {n: t.to(found[n].device) for n, t in expected.items() if t.is_floating_point()}
    if name := scores_name(expected, logits, expected=False):
        p, q = (class_last(side[name]).float().log_softmax(-1) for side in (expected, found))
        # The cross-entropy differs from KL by a constant, so it has the same gradient.
        losses = -(p.exp_() * q.clamp(min=-1e30)).sum(dim=-1)
        return losses[real_positions(q, masks_of(name))].mean()
    a, b = (
        torch.cat([real_rows(side[name].float(), masks_of(name)).flatten() for name in expected])
        for side in (expected, found)
    )
    return (a - b).square().sum() / a.square().sum().clamp(min=1e-30)


def _distance(found: Evaluation) -> float:
    """The distance that training lowers: KL, or else the relative squared error."""
    if found.kl is not None:
        return found.kl
    return math.nan if found.sqnr_db is None else 10 ** (-found.sqnr_db / 10)
