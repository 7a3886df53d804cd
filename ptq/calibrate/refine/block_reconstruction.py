"""Tuning a block's roundings and scales by gradient, so that it gives the float block's output.

GPTQ fits each layer alone. This also sees what attention and the activations make of the errors,
and what the blocks before have left in the residual stream.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ptq.calibrate.walk.blocks import Block
from ptq.calibrate.walk.calls import Run
from ptq.calibrate.walk.ranks import ProcessGroup
from ptq.calibrate.walk.stand_ins import StandIn, standing_in
from ptq.errors import explained
from ptq.execution.batches import named_tensors
from ptq.execution.padding import real_rows
from ptq.execution.spool import Spool
from ptq.layers import QuantLayer
from ptq.layers.base import with_codes
from ptq.measure.diagnosis import note
from ptq.numerics import scales
from ptq.numerics.codes import round_, step_at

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


class _Learner:
    """One layer's unrounded codes and scales."""

    def __init__(self, stand_in: StandIn) -> None:
        self.stand_in, self.weight = stand_in, stand_in.parts.weight
        scheme, codes = self.weight.scheme, self.weight.float_codes()
        self.codes, self.step = codes, step_at(codes, scheme.format)
        # Start within each code, leaning towards the float weight. The codes that GPTQ has moved
        # farthest are then the first to go back, unless the gradient holds them.
        away = stand_in.exact_weight() / self.weight.scales() - self.weight.centered(codes)
        self.moves = (2 * away / self.step).tanh_().mul_(0.499)
        # Below a power of two, a float format's codes are twice as dense.
        self.moves *= torch.where(self._rounded() == codes, 1.0, 0.5)
        self.growth = torch.zeros_like(self.weight.scale)
        # A scale for a whole tensor may be shared with other layers, and an INT8 bias lies on a
        # grid that the scale sets.
        has_grid = stand_in.parts.bias is not None and stand_in.parts.bias_step() is not None
        self.scales_move = bool(scheme.block_rows) and not (scheme.power_of_two or has_grid)

    def scale(self) -> Tensor:
        weight = self.weight
        grown = weight.scale * self.growth.exp()
        return scales.nearest(grown, weight.scheme.scale_format, weight.global_scale)

    def decode(self) -> Tensor:
        """Give the stand-in the present weight, and return it."""
        steps = self.weight.scheme.spread(self.scale(), self.weight.shape)
        self.stand_in.weight = (self.weight.centered(self._rounded()) * steps).requires_grad_()
        return self.stand_in.weight

    def take(self, gradient: Tensor) -> None:
        """Pass the weight's gradient straight through the rounding. Adam ignores its size."""
        self.moves.grad = gradient
        if self.scales_move:
            blocks = self.weight.scheme.blocks(gradient * self.stand_in.weight.detach())
            self.growth.grad = blocks.sum(dim=1).reshape(self.growth.shape)

    def applied_to(self, layer: QuantLayer) -> QuantLayer:
        return with_codes(layer, self._rounded(), None, self.scale())

    def _rounded(self) -> Tensor:
        return round_((self.moves * self.step).add_(self.codes), self.weight.scheme.format)


def fitted_batches(count: int) -> int:
    """How many of `count` batches the weights may be fitted to. The rest judge the tuning.

    GPTQ must not see those either, or its solution would win by having been fitted to them.
    """
    return count if count < _FEWEST_BATCHES else count - -(-count // _HELD_OUT)


def tune_block(
    block: Block,
    layers: Mapping[str, QuantLayer],
    stand_ins: Mapping[str, StandIn],
    masks: Mapping[int, list[Tensor]],
    steps: int,
    ranks: ProcessGroup,
) -> dict[str, QuantLayer]:
    """The layers after tuning, or as they were if that does no better on the held-out rows.

    `masks` has each batch's token masks. The stand-ins are left with the weights that were kept.
    """
    generator = torch.Generator().manual_seed(0)
    with closing(Spool()) as expected:
        targets = _targets(block, masks, expected)
        if not all(ranks.gather(any(target.training for target in targets))):
            return dict(layers)
        start = {name: stand_in.weight for name, stand_in in stand_ins.items()}
        with standing_in(stand_ins):
            before = _held_out_loss(targets, expected, ranks)
            # Sorted, because all ranks have to add up their gradients in one order.
            learners = {name: _Learner(stand_ins[name]) for name in sorted(layers)}
            _train([*learners.values()], _steps(targets, generator), expected, steps, ranks)
            for learner in learners.values():
                learner.decode().requires_grad_(False)
            after = _held_out_loss(targets, expected, ranks)
            better = after < before
    tuned = {n: learners[n].applied_to(layer) if better else layer for n, layer in layers.items()}
    for name, layer in tuned.items():
        note(layer, tuned=better)
        stand_ins[name].weight = stand_ins[name].weight if better else start[name]
    return tuned


def _train(
    learners: Sequence[_Learner],
    data: Iterator[list[_Target]],
    expected: Spool,
    steps: int,
    ranks: ProcessGroup,
) -> None:
    reaches = {"moves": _CODE_REACH, "growth": _SCALE_REACH}
    groups = [
        {"params": [getattr(learner, key) for learner in learners], "lr": 2 * reach / steps}
        for key, reach in reaches.items()
    ]
    adam = torch.optim.Adam(groups, betas=(0.8, 0.95), eps=1e-20, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(adam, 1.0, 0.0, steps)
    for targets in islice(data, steps):
        weights = [learner.decode() for learner in learners]
        with torch.enable_grad(), explained("tuning a block needs its gradient", RuntimeError):
            for target in targets:
                loss = _losses(target, expected)[: target.training].sum()
                if loss.requires_grad:
                    loss.backward(inputs=weights)
        for learner, weight in zip(learners, weights, strict=True):
            gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad
            learner.take(ranks.total(gradient.contiguous()).nan_to_num_(0, 0, 0))
        adam.step()
        schedule.step()


def _losses(target: _Target, expected: Spool) -> Tensor:
    """Each row's squared error, relative to the float row, as a norm will see it.

    So one huge token does not outweigh all the others. A small row is measured against the median.
    """
    found, wanted = _rows(target.run(), target.masks), expected[target.batch]
    sizes = wanted.square().sum(dim=1)
    return (found - wanted).square().sum(dim=1) / sizes.clamp(min=sizes.median() + 1e-30)


def _held_out_loss(targets: Sequence[_Target], expected: Spool, ranks: ProcessGroup) -> float:
    held = (_losses(t, expected)[t.training :] for t in targets if t.training < t.rows)
    return sum(ranks.gather(sum(float(losses.sum()) for losses in held)))


def _targets(block: Block, masks: Mapping[int, list[Tensor]], expected: Spool) -> list[_Target]:
    """Run the float block, and put its outputs' rows in `expected`. The last rows are held out."""
    sizes = []
    for index, (_, output) in enumerate(block.runs_with_outputs()):
        expected.append(rows := _rows(output, masks.get(index, [])))
        sizes.append(len(rows))
    targets, fitted = [], fitted_batches(len(sizes))
    for index, (run, size) in enumerate(zip(block.drifted.runs(), sizes, strict=False)):
        training = size * (_HELD_OUT - 1) // _HELD_OUT if fitted == len(sizes) else size
        targets.append(_Target(index, run, masks.get(index, []), training * (index < fitted), size))
    return targets


def _steps(targets: Sequence[_Target], generator: torch.Generator) -> Iterator[list[_Target]]:
    """Endless steps, each of enough batches to have `_ROWS_IN_A_STEP` rows if there are so many."""
    usable, step = [target for target in targets if target.training], []
    while True:
        for index in torch.randperm(len(usable), generator=generator).tolist():
            step.append(usable[index])
            if sum(t.training for t in step) >= _ROWS_IN_A_STEP or len(step) == len(usable):
                yield step
                step = []


def _rows(output: Any, masks: list[Tensor]) -> Tensor:
    """A block's main output as [tokens or images, values], without the padding."""
    floats = [t for t in named_tensors(output).values() if t.is_floating_point() and t.dim()]
    if not floats:
        return torch.zeros(0, 1)
    return (floats[0].flatten(1) if floats[0].dim() > 3 else real_rows(floats[0], masks)).float()
