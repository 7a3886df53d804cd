"""Tuning a block's roundings and scales by gradient, so that it gives the float block's output.

GPTQ fits each layer alone. This also sees what attention and the activations make of the errors,
and what the blocks before have left in the residual stream.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from ptq.calibrate.held_out import used_count
from ptq.calibrate.layer_progress import LayerProgress
from ptq.calibrate.refine.learner import BlockLearner, adam
from ptq.calibrate.walk.calls import Run
from ptq.calibrate.walk.ranks import ProcessGroup
from ptq.calibrate.walk.replay import Block, output_rows
from ptq.calibrate.walk.stand_ins import standing_in
from ptq.errors import warn
from ptq.execution.backward import attempted_backward
from ptq.execution.spool import Spool
from ptq.measure.diagnosis import note

_HELD_OUT = 8  # one batch in this many is kept out of tuning, to judge the result by
_FEWEST_BATCHES = 4  # with fewer, that share of each batch's rows is kept out instead
_ROWS_IN_A_STEP = 512
# How far a code, in steps of its grid, and the logarithm of a scale can move over a whole run.
_CODE_REACH, _SCALE_REACH = 0.5, 0.1


class _Target(NamedTuple):
    """One batch: how to run the quantized block on it, and how its output's rows are split."""

    batch: int
    run: Run
    masks: list[Tensor]
    training: int
    """The rows before this one are tuned on, and the rest are held out."""
    rows: int


def fitted_batches(count: int) -> int:
    """How many of `count` batches the weights may be fitted to. The rest judge the tuning.

    GPTQ must not see those either, or its solution would win by having been fitted to them.
    """
    return count if count < _FEWEST_BATCHES else used_count(count, _HELD_OUT)


def tune_block(
    block: Block,
    layers: Sequence[LayerProgress],
    masks: Mapping[int, list[Tensor]],
    steps: int,
    ranks: ProcessGroup,
) -> None:
    """Replace each layer's `result` with a tuned one, if that does better on the held-out rows.

    `masks` has each batch's token masks.
    """
    if block.module is None and block.runner.finished:
        return  # the layers outside a model's blocks have no output of their own to match
    with closing(block.new_spool()) as expected:
        targets = _targets(block, masks, expected)
        if not all(ranks.gather(any(target.training for target in targets))):
            return
        # Sorted, because all ranks have to add up their gradients in one order.
        layers = sorted(layers, key=lambda layer: layer.name)
        with standing_in(layer.stand_in for layer in layers):
            before = _held_out_loss(targets, expected, ranks)
            learners = [BlockLearner(layer.stand_in) for layer in layers]
            trained = _train(learners, _steps(targets), expected, steps, ranks)
            for learner in learners:
                learner.decode().requires_grad_(False)
            better = trained and _held_out_loss(targets, expected, ranks) < before
    for layer, learner in zip(layers, learners, strict=True):
        layer.result = learner.applied_to(layer.result) if better else layer.result
        note(layer.result, tuned=better)


def _train(
    learners: Sequence[BlockLearner],
    data: Iterator[list[_Target]],
    expected: Spool,
    steps: int,
    ranks: ProcessGroup,
) -> bool:
    """Returns False, with a warning, if the block gives no gradient."""
    groups = [
        {"params": [learner.moves for learner in learners], "lr": 2 * _CODE_REACH / steps},
        {"params": [learner.growth for learner in learners], "lr": 2 * _SCALE_REACH / steps},
    ]
    take_step = adam(groups, (0.8, 0.95), steps)
    for targets in islice(data, steps):
        weights, failures = [learner.decode() for learner in learners], list[str]()
        with attempted_backward(failures):
            for target in targets:
                loss = _losses(target, expected)[: target.training].sum()
                if loss.requires_grad:
                    loss.backward(inputs=weights)
        if failures := [each for own in ranks.gather(failures) for each in own]:
            warn(f"a block that gives no gradient is not tuned: {failures[0]}")
            return False
        for learner, weight in zip(learners, weights, strict=True):
            gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad
            learner.take_gradient(ranks.add_up(gradient.contiguous()).nan_to_num_(0, 0, 0))
        take_step()
    return True


def _losses(target: _Target, expected: Spool) -> Tensor:
    """Each row's squared error, relative to the float row, as a norm will see it.

    So one huge token does not outweigh all the others. A small row is measured against the median.
    """
    found, wanted = output_rows(target.run(), target.masks), expected[target.batch]
    sizes = wanted.square().sum(dim=1)
    return (found - wanted).square().sum(dim=1) / sizes.clamp(min=sizes.median() + 1e-30)


def _held_out_loss(targets: Sequence[_Target], expected: Spool, ranks: ProcessGroup) -> float:
    held = (_losses(t, expected)[t.training :] for t in targets if t.training < t.rows)
    return sum(ranks.gather(sum(float(losses.sum()) for losses in held)))


def _targets(block: Block, masks: Mapping[int, list[Tensor]], expected: Spool) -> list[_Target]:
    """Run the float block, and put its outputs' rows in `expected`. The last rows are held out."""
    sizes = []
    for index, (_, output) in enumerate(block.runs_with_outputs()):
        expected.append(rows := output_rows(output, masks.get(index, [])))
        sizes.append(len(rows))
    targets, fitted = [], fitted_batches(len(sizes))
    for index, (run, size) in enumerate(zip(block.runs(quantized=True), sizes, strict=True)):
        training = used_count(size, _HELD_OUT) if fitted == len(sizes) else size
        targets.append(_Target(index, run, masks.get(index, []), training * (index < fitted), size))
    return targets


def _steps(targets: Sequence[_Target]) -> Iterator[list[_Target]]:
    """Endless steps, each of enough batches to have `_ROWS_IN_A_STEP` rows if there are so many."""
    generator = torch.Generator().manual_seed(0)
    usable, step = [target for target in targets if target.training], []
    while True:
        for index in torch.randperm(len(usable), generator=generator).tolist():
            step.append(usable[index])
            if sum(t.training for t in step) >= _ROWS_IN_A_STEP or len(step) == len(usable):
                yield step
                step = []
