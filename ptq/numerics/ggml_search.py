"""Choosing the scales of ggml's blocks, for the least squared error.

First each group gets the step and the offset that suit it best. The block's `d` and `m` are then
set so that the largest of those can be stored. Last, each group tries the integers `s` and `t`
around its own choice. Every tensor of weights here is [groups, weights in a group].
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ptq.numerics import scales
from ptq.numerics.constants import constant
from ptq.numerics.ggml_types import BlockType

Errors = Callable[[Tensor, Tensor], Tensor]
"""From the weights and some [trials, groups] steps, each group's squared error in codes."""

# How far a group's extreme weight may lie past the last code, in steps.
_OVERSHOOTS = [quarters / 4 for quarters in range(-4, 13)]
_OVERSHOOTS_AT_EACH_END = [0.0, 0.25, 0.5, 0.75, 1.0, 1.5, 2.25, -0.25]
_NEAR_S, _NEAR_T = [0.0, -1.0, 1.0, -2.0, 2.0], [0.0, -1.0, 1.0]
_SMALLEST_STEP = 2.0**-24  # float16's


def block_scales(weights: Tensor, kind: BlockType, errors: Errors | None) -> tuple[Tensor, Tensor]:
    """Each block's floats, and its integers. Without `errors`, the codes just span each group."""
    if kind.has_offset:
        step, offset = _with_offset(weights, kind, errors)
    else:
        step, offset = _signed(weights, kind, errors), None
    if kind.multiples is None:
        floats = [_nonzero_float16(step), *([] if offset is None else [offset])]
        return torch.stack(floats, dim=1), weights.new_empty(len(weights), 0)

    (lowest, largest), count = kind.multiples, kind.block // kind.group
    d = _nonzero_float16(_extreme(step.reshape(-1, count)) / (lowest or largest))
    unit = d.repeat_interleave(count)
    s = ((step / unit).round() + _column(_NEAR_S, errors, step)).clamp(lowest, largest)
    s = s.where(s != 0, 1.0)  # a step of zero could not be divided by
    if offset is None:
        chosen, _ = _best(weights, [s * unit], None, errors)
        return d[:, None], _picked(s, chosen).reshape(-1, count)
    m = _nonzero_float16(-offset.reshape(-1, count).amin(dim=1) / largest).abs()
    offset_unit = -m.repeat_interleave(count)
    t = ((offset / offset_unit).round() + _column(_NEAR_T, errors, step)).clamp(0, largest)
    of_s, of_t = _best(weights, [s * unit] * len(t), t * offset_unit, errors)
    integers = [_picked(s, of_s).reshape(-1, count), _picked(t, of_t).reshape(-1, count)]
    return torch.stack([d, m], dim=1), torch.cat(integers, dim=1)


def _signed(weights: Tensor, kind: BlockType, errors: Errors | None) -> Tensor:
    """Each group's step, with the sign that puts its extreme weight among the negative codes.

    There are more of those. A table's two ends differ in their spacing too, so both are tried.
    """
    overshoots, levels = _column(_OVERSHOOTS, errors, weights), kind.levels
    ends = kind.lowest - overshoots * (levels[1] - levels[0] if levels else 1)
    if levels and errors:
        ends = torch.cat([ends, levels[-1] + overshoots * (levels[-1] - levels[-2])])
    steps = _extreme(weights) / ends
    steps = steps.abs().clamp(min=_SMALLEST_STEP).copysign(steps)
    return _picked(steps, _best(weights, [steps], None, errors)[0])


def _with_offset(weights: Tensor, kind: BlockType, errors: Errors | None) -> tuple[Tensor, Tensor]:
    """Each group's step, and the value of its code 0."""
    low, high = weights.aminmax(dim=1)
    ceiling = 0 if kind.multiples else torch.inf  # -m·t is never positive
    low = low.clamp(max=ceiling)
    allowed = [each for each in _OVERSHOOTS_AT_EACH_END if each <= kind.largest / 3]
    cuts = _column(allowed, errors, weights) * ((high - low) / kind.largest)
    offsets = (low + cuts).clamp(max=ceiling).clamp(-65504, 65504).half().float()
    steps = ((high - cuts - offsets[:, None]) / kind.largest).clamp(min=_SMALLEST_STEP)
    of_step, of_offset = _best(weights, steps.unbind(), offsets, errors)
    step = _picked(steps.flatten(0, 1), of_offset * len(cuts) + of_step)
    return step, _picked(offsets, of_offset)


def _best(
    weights: Tensor, steps: Sequence[Tensor], offsets: Tensor | None, errors: Errors | None
) -> tuple[Tensor, Tensor]:
    """For each group, the index of its best step and that of its best offset.

    `steps` has the [trials, groups] to try with each of the `offsets`.
    """
    if errors is None:
        return (first := weights.new_zeros(len(weights), dtype=torch.int64)), first
    shifted = [weights] if offsets is None else (weights - each[:, None] for each in offsets)
    unit = steps[0][0]  # so that no square underflows
    found = [errors(w, own) * (own / unit).square() for w, own in zip(shifted, steps, strict=True)]
    best = torch.cat(found).min(dim=0).indices
    return best % len(steps[0]), best // len(steps[0])


def _column(trials: list[float], errors: Errors | None, like: Tensor) -> Tensor:
    return constant(trials if errors else [0.0], like)[:, None]


def _picked(trials: Tensor, index: Tensor) -> Tensor:
    return trials.gather(0, index[None])[0]


def _extreme(rows: Tensor) -> Tensor:
    """Each row's value of the largest magnitude."""
    low, high = rows.aminmax(dim=1)
    return high.where(high > -low, low)


def _nonzero_float16(values: Tensor) -> Tensor:
    return scales.nearest(values.abs(), "float16", None).copysign(values)
