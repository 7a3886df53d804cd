"""Measuring a solution against float, on as many samples as it takes to decide."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ptq.calibrate.held_out import Labelled, MeasuringData
from ptq.calibrate.solution import Solution
from ptq.calibrate.walk.calls import quick_call
from ptq.calibrate.walk.own_calls import MOST_SAMPLES
from ptq.calibrate.walk.ranks import ALONE, ProcessGroup
from ptq.errors import PtqError
from ptq.execution.batches import Batch, named_outputs
from ptq.execution.paging import is_paged
from ptq.execution.patching import inference, seeded
from ptq.execution.precision import full_precision
from ptq.execution.resizing import batch_size
from ptq.measure.ceiling import Standing
from ptq.measure.diagnosis import InputFigures
from ptq.measure.estimates import Evaluation, sample_errors, summed_up
from ptq.measure.evaluation import not_finite
from ptq.measure.meaning import Meaning, Outputs
from ptq.measure.terms import LEAST_SQNR, batch_terms
from ptq.models.pair_scorers import gives_one_score, with_unmatched_pairs
from ptq.models.pooling import pooling_of
from ptq.progress import bar

FEWEST_SEQUENCES, FEWEST_SAMPLES = 8, 32
"""To pass on: if the samples have many predictions, as texts do, and otherwise."""
_MANY_PREDICTIONS = 8  # of a sample, for it to count as a sequence
_FEWEST_PREDICTIONS, _MOST_PREDICTIONS = 200, 2**14
_DOUBT = 3  # with too few samples, the truth may be this many times more or less than their mean
_KEPT_BYTES = 2**26  # of float's outputs, so that later trials need not compute them again
_SAMPLES_TO_RANK_ON, _SEQUENCES_TO_RANK_ON = 8, 4

Terms = dict[str, Tensor]


class Trial(NamedTuple):
    solution: Solution
    distance: Evaluation
    standing: Standing
    terms: list[Terms]
    """Of each batch that was measured."""
    judge: "Judge"


class Incomparable(PtqError):
    """The outputs of the float and the quantized model have no distance."""

    def __init__(self, why: str) -> None:
        self.why = why
        super().__init__(
            f"cannot tell whether the quantized model is good: {why}. Quantize the part that gives "
            "its scores, or set `quality: none` in the recipe and check the result yourself."
        )


def worst_trial(judges: Sequence["Judge"], solution: Solution) -> Trial | None:
    """The trial that is farthest from its limit, where each judge has one part of a model."""
    trials = [trial for judge in judges if (trial := judge.measure(solution))]
    return max(trials, key=lambda trial: trial.standing.value, default=None)


class _Lot(NamedTuple):
    """Batches that are measured together, before the judge looks whether it needs more."""

    indices: range
    is_own: bool


class Judge:
    """Runs the model in float and with a solution applied, and compares the two."""

    def __init__(
        self,
        model: nn.Module,
        data: MeasuringData,
        limit: Callable[[Evaluation], Standing],
        ranks: ProcessGroup,
    ) -> None:
        self.model, self.limit, self.ranks = model, limit, ranks
        self.meaning = Meaning(model, data.logits, pooling_of(model), data.may_be_scores)
        self._team = ALONE if is_paged(model) else ranks  # only rank 0 has streamed layers
        self._batches: list[Labelled] = []
        self._lots: list[_Lot] = []
        self._coming = self._drawn(data)
        self._passes_only_whole = data.passes_only_whole
        self._batches_seen = 0
        self._expected: dict[int, Outputs] = {}

    def measure(self, solution: Solution, whole: bool = False) -> Trial | None:
        """The solution's distance from float, on every rank. None if there is no sample.

        Samples are added until the interval decides, or with `whole` until there are no more.
        """
        if self._team is self.ranks:
            found = self._measured(solution, whole)
        else:
            found = self.ranks.from_first(lambda: self._measured(solution, whole))
        return found and Trial(solution, found[0], self.limit(found[0]), found[1], self)

    def batches_of(self, trial: Trial) -> list[Labelled]:
        return self._batches[: len(trial.terms)]

    def worst_batches(self, trial: Trial) -> list[Labelled]:
        """The batches that hold the worst samples, which show best where the error comes from."""
        metric, chosen, samples = trial.standing.metric, [], 0
        metric = "sqnr_db" if metric == LEAST_SQNR else metric
        errors = [sample_errors(metric, terms[metric]) for terms in trial.terms]
        worst = [0 if e is None else e.nan_to_num(math.inf).max().item() for e in errors]
        wanted = _SEQUENCES_TO_RANK_ON if _are_sequences(trial.terms) else _SAMPLES_TO_RANK_ON
        wanted = max(wanted, trial.distance.samples // 8)
        for index in sorted(range(len(worst)), key=lambda index: -worst[index]):
            if samples < wanted:
                chosen.append(self._batches[index])
                samples += len(trial.terms[index][metric])
        return chosen

    def _measured(self, solution: Solution, whole: bool) -> tuple[Evaluation, list[Terms]] | None:
        terms, found, own = list[Terms](), None, 0
        with bar("Measuring") as progress:
            for lot in self._each_lot():
                # Calibration's own samples flatter it, so they join only those that cannot decide.
                if found and lot.is_own and not own and self._is_decided(found, terms):
                    break
                new = self._terms(solution, lot, progress.update)
                terms, own = terms + new, own + _samples(new) * lot.is_own
                found = summed_up(terms)
                if not whole and self._may_stop(found, terms):
                    break
        self._batches_seen = max(self._batches_seen, len(terms))
        return (replace(found, own_samples=own), terms) if found else None

    def _may_stop(self, found: Evaluation, terms: list[Terms]) -> bool:
        is_past = self.limit(found).low > 1
        if self._passes_only_whole:
            return is_past and _are_enough(terms)
        if found.samples >= MOST_SAMPLES or _predictions(terms) >= _MOST_PREDICTIONS:
            return True
        if is_past and found.samples >= FEWEST_SEQUENCES:
            return True
        has_seen_all = len(terms) >= self._batches_seen  # even those that failed an earlier trial
        return has_seen_all and _are_enough(terms) and self._is_decided(found, terms)

    def _is_decided(self, found: Evaluation, terms: list[Terms]) -> bool:
        value, low, high, *_ = self.limit(found)
        if not _are_enough(terms):
            low, high = min(low, value / _DOUBT), max(high, value * _DOUBT)
        return low > 1 or high <= 1

    def _terms(
        self, solution: Solution, lot: _Lot, count_done: Callable[[int], object]
    ) -> list[Terms]:
        """Each batch's terms. The ranks take the batches in turns."""
        own, figures = {}, None
        with inference(solution.model), full_precision():
            if lot.indices.start == 0 and not lot.is_own:
                with solution.applied():
                    figures = InputFigures(self.model)
            for index in lot.indices[self._team.rank :: self._team.size]:
                batch, labels = self._batches[index]
                expected = self._float_outputs(index)
                with solution.applied(), figures.watched() if figures else nullcontext():
                    found = _outputs(solution.replacements.get(self.model, self.model), batch)
                _require_comparable(expected, found)
                own[index] = batch_terms(self.meaning, batch, labels, expected, found)
                del expected, found  # a language model's scores are large
                count_done(1)
            if figures:
                figures.record(self._team.gather)
        every = {index: terms for part in self._team.gather(own) for index, terms in part.items()}
        return [every[index] for index in lot.indices]

    def _float_outputs(self, index: int) -> Outputs:
        if index in self._expected:
            return self._expected[index]
        outputs = _outputs(self.model, self._batches[index][0])
        if any(tensor.isnan().any() for tensor in outputs.values() if tensor.is_floating_point()):
            raise not_finite()
        kept = (tensor for each in (*self._expected.values(), outputs) for tensor in each.values())
        if sum(tensor.nbytes for tensor in kept) <= _KEPT_BYTES:
            self._expected[index] = outputs
        return outputs

    def _each_lot(self) -> Iterator[_Lot]:
        for number in count():
            if number == len(self._lots):
                if (lot := next(self._coming, None)) is None:
                    return
                self._lots.append(lot)
            yield self._lots[number]

    def _drawn(self, data: MeasuringData) -> Iterator[_Lot]:
        """Lots that each double the samples so far. A batch is read only when its lot is needed."""
        samples, goal = 0, FEWEST_SEQUENCES
        streams: list[tuple[Iterable[Labelled], bool]] = [(data.held_out, False), (data.own, True)]
        for stream, is_own in streams:
            if gives_one_score(self.model):  # which takes no labels
                batches = with_unmatched_pairs(self.model, (batch for batch, _ in stream))
                stream = ((batch, None) for batch in batches)
            start = len(self._batches)
            # Calibration's own samples must not outvote the held-out ones.
            most = max(2 * samples, FEWEST_SAMPLES) if is_own and samples else math.inf
            for pair in stream:
                if samples >= most:
                    break
                self._batches.append(self.meaning.as_used(*pair))
                if (samples := samples + max(1, batch_size(pair[0]))) >= goal:
                    yield _Lot(range(start, len(self._batches)), is_own)
                    start, goal = len(self._batches), 2 * samples
            if start < len(self._batches):
                yield _Lot(range(start, len(self._batches)), is_own)


def _outputs(model: nn.Module, batch: Batch) -> Outputs:
    with seeded():  # a model that draws noise gets the same in both runs
        return named_outputs(quick_call(model, batch))


def _samples(terms: list[Terms]) -> int:
    return sum(max(map(len, each.values()), default=0) for each in terms)


def _predictions(terms: list[Terms]) -> int:
    return int(sum(each["kl"][:, 1].sum() for each in terms if "kl" in each))


def _are_sequences(terms: list[Terms]) -> bool:
    return _predictions(terms) >= _MANY_PREDICTIONS * _samples(terms)


def _are_enough(terms: list[Terms]) -> bool:
    are_many = _predictions(terms) >= _FEWEST_PREDICTIONS
    return _samples(terms) >= (FEWEST_SEQUENCES if are_many else FEWEST_SAMPLES)


def _require_comparable(expected: Outputs, found: Outputs) -> None:
    floats = {name: t for name, t in expected.items() if torch.is_floating_point(t) and t.numel()}
    changed = [n for n, t in floats.items() if n not in found or found[n].shape != t.shape]
    if changed or not floats:
        why = "it returns no float tensor"
        why = f"the shape of its output {changed[0]!r} depends on its values" if changed else why
        raise Incomparable(why)
