"""Choosing each layer's shift, multiplier and range.

A candidate is scored by the squared error that it adds to the layer's output, in three parts:
rounding the input, clipping it, and rounding the weight. Errors in different channels are taken to
be independent, so each part is a sum over channels, and no candidate costs a matmul.

Clipping is scored on held-out rows: a cross-validation fold of `Extremes`. The rows that set a
range are never clipped by it, so scoring on those would always favour the tightest range.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from ptq.calibrate.observe.statistics import InputStats
from ptq.calibrate.transform.smoothing import InputPlan, multiplier
from ptq.layers.geometry import float_weight
from ptq.numerics.codes import round_
from ptq.numerics.constants import constant
from ptq.numerics.formats import FORMATS, Format, format_named
from ptq.numerics.quantizer import InputTransform

# Each list is in order of preference, which settles near ties.
_ALPHAS = (0.5, 0.65, 0.8, 0.35, 0.95)
_CAPS = (1.0, 0.99, 0.9)
_INTEGER_HEADROOMS = (1.0, 1.25, 1.6, 2.0, 2.5, 0.8, 0.63, 0.5)
_FLOAT_HEADROOMS = (2.0, 4.0, 1.0)  # FP8's error is relative, so headroom is nearly free
_NEAR_TIE = 1.02
_OCTAVE_STEPS = [2 ** (-step / 12) for step in range(12)]
_CLEARLY_LESS = 0.8
# Clipping error counts this many times over. One large error in one token hurts a model more than
# the same energy spread thinly, and new data strays farther than a held-out fold does.
_CLIPPING_WEIGHT = 10.0
_MOST_ROWS = 512  # of a weight, for estimating its rounding error
_TYPICAL_ROWS = 32
_AMPLE_ROWS = 1024
_PART_WITH_GPTQ, _FAR_BELOW = 0.3, 2
_TABLE_NOISE = 2.0  # a multiplier may make a tied embedding's rounding error this many times larger


class LayerErrorModel:
    """A layer that a multiplier is chosen for, with estimates of its quantization error.

    Layers may share a multiplier. This layer's input channel c uses element `index[c]` of it.
    `index` is given only when the multiplier is folded into an earlier module.
    """

    def __init__(self, stats: InputStats, index: Tensor | None = None) -> None:
        self.stats = stats
        self.geometry, self.settings = stats.candidate.geometry, stats.candidate.settings
        self.format = format_named(self.settings.inputs.format)
        high, low = stats.extremes.high, stats.extremes.low
        self.index = torch.arange(high.shape[1], device=high.device) if index is None else index
        self.mul_size = high.shape[1] if index is None else int(index.max()) + 1
        # In `top`, `bottom` and `self.amax`, row f leaves fold f out. The last row covers all data.
        top, bottom = _leave_one_out_max(high), -_leave_one_out_max(-low)
        inputs, centres = self.settings.inputs, torch.zeros_like(top)
        # No shift with zero padding: the bias would undo it at padded positions too, which were
        # never shifted.
        shifts = inputs.shift and not self.geometry.pads_with_zeros
        if stats.candidate.shares_input:  # see `Target.shares_inputs`
            can_shift = index is not None or stats.candidate.tied_to_embedding
            shifts = shifts and can_shift and not self.geometry.spatial
        if shifts:
            # Integer steps are even, so centre on the midpoint, for the narrowest range. Otherwise
            # centre on the mean, for the smallest values: FP8's error is relative.
            even = self.format.is_integer and inputs.scaling == "static" and inputs.range == "max"
            centres = (top + bottom) / 2 if even else stats.mean.expand_as(top)
        self.shift = centres[-1].clone() if shifts else None
        self.amax = torch.maximum(top - centres, centres - bottom)
        self.held_out = torch.stack([high - centres[:-1], centres[:-1] - low])

    @cached_property
    def weight(self) -> Tensor:
        return float_weight(self.stats.candidate.module, self.geometry)

    @cached_property
    def energy(self) -> Tensor:
        return self.geometry.column_energy(self.weight)

    @cached_property
    def power(self) -> Tensor:
        return self.stats.power(self.shift)

    @property
    def headrooms(self) -> tuple[float, ...]:
        """The ranges to try, as multiples of the smoothed input's maximum."""
        inputs = self.settings.inputs
        if inputs.scaling == "dynamic" or inputs.range != "max":
            return (1.0,)
        return _INTEGER_HEADROOMS if self.format.is_integer else _FLOAT_HEADROOMS

    @property
    def can_align(self) -> bool:
        """Whether `_align_to_fp8_grid` is for this input: static FP8, if asked or if it is free."""
        inputs = self.settings.inputs
        is_plain = inputs.scaling == "static" and inputs.range == "max" and not inputs.power_of_two
        is_wanted = inputs.align or bool(self.settings.smoothing.fold)
        return is_plain and is_wanted and not self.format.is_integer

    def limit_for_tied_embedding(self, mul: Tensor) -> Tensor:
        """Weaken `mul` if an embedding shares this weight, so that its rows stay accurate.

        A row's step is set by its largest smoothed weight, and the embedding multiplies each
        column's error by `mul` again.
        """
        if not self.stats.candidate.tied_to_embedding:
            return mul
        mul, sizes = mul.clamp(max=_TABLE_NOISE * mul[-1].median()), self._magnitudes[0]
        for power in (1.0, 0.8, 0.6, 0.4, 0.2):
            part = mul[-1] ** power
            noise = (sizes / part).amax(dim=1).norm() * part.square().mean().sqrt()
            if noise <= _TABLE_NOISE * sizes.amax(dim=1).norm():
                return mul**power
        return torch.ones_like(mul)

    def measured_error(self, mul: Tensor, scale: Tensor) -> Tensor:
        """Each channel's part of the output's error, from really rounding the sample."""
        x, steps = InputTransform(self.shift)(self.stats.sample), scale / mul[self.index]
        lost = round_(x / steps, self.format).mul_(steps).sub_(x)
        return self.stats.row_weights @ lost.square_() * self.energy

    def error(self, mul: Tensor, headroom: Tensor) -> Tensor:
        """The output's estimated squared error under `mul`, for each value in `headroom`.

        `mul` has a row for each row of `amax`.
        """
        mul, is_static = mul[:, self.index], self.settings.inputs.scaling == "static"
        inputs = self._static_error if is_static else self._dynamic_error
        return inputs(mul, headroom) + self._weight_error(mul[-1]) + self._relative_error

    def _static_error(self, mul: Tensor, headroom: Tensor) -> Tensor:
        # Each channel's range, in its own units: [headroom, fold, channel].
        limits = headroom[:, None, None] * ((self.amax * mul).amax(dim=1, keepdim=True) / mul)
        held_out = (self.held_out - limits[:, None, :-1]).clamp_(min=0).square_().sum(dim=(1, 2))
        # A fold shows only its most extreme value, which understates what a narrow range clips.
        sampled = (self._tails - limits[:, -1:]).clamp_(min=0).square_().sum(dim=1)
        clipped = torch.maximum(
            held_out / self.stats.extremes.rows, sampled / len(self.stats.sample)
        )
        return (self._rounding(limits[:, -1:]) + _CLIPPING_WEIGHT * clipped) @ self.energy

    def _dynamic_error(self, mul: Tensor, headroom: Tensor) -> Tensor:
        rows = self._centred(self.stats.sample[:_TYPICAL_ROWS])
        if self.settings.inputs.granularity == "tensor" or self.geometry.spatial:
            rows = self.amax[-1:]
        limits = (rows * mul[-1]).amax(dim=1, keepdim=True) / mul[-1]
        return (self._rounding(limits[None]) @ self.energy).expand_as(headroom)

    def _rounding(self, limits: Tensor) -> Tensor:
        """Each channel's rounding noise from the format's evenly spaced codes near zero.

        A value's squared error is capped at its own square, since at worst it rounds to zero.
        """
        noise = _even_noise(limits, self.format)
        return torch.minimum(self._typical_squares, noise).mean(dim=1)

    def _weight_error(self, mul: Tensor) -> Tensor:
        spec, (groups, rows, _) = self.settings.weights, self._magnitudes.shape
        limits = (self._magnitudes / mul.reshape(groups, 1, -1)).amax(dim=2)
        if spec.granularity == "tensor":
            limits = limits.max().expand(groups, rows)
        noise = _even_noise(limits, FORMATS[spec.format]).mean(dim=1)
        power = (self.power * mul.square()).reshape(groups, -1).sum(dim=1)
        weights_per_column = prod(self.geometry.shape) / self.geometry.in_channels
        return noise @ power * weights_per_column

    @cached_property
    def _relative_error(self) -> Tensor:
        """FP8's error on normal values. No candidate changes it, but it widens the near ties."""
        inputs, weights = (FORMATS[s.format] for s in (self.settings.inputs, self.settings.weights))
        of_inputs = _relative_noise(inputs) * self.stats.power_about(self.shift)
        return (of_inputs + _relative_noise(weights) * self.power) @ self.energy

    def _centred(self, rows: Tensor) -> Tensor:
        return InputTransform(self.shift)(rows).abs()

    @cached_property
    def _tails(self) -> Tensor:
        return torch.stack(
            [self._centred(part).amax(dim=0) for part in self.stats.sample.chunk(16)]
        )

    @cached_property
    def _typical_squares(self) -> Tensor:
        return self.stats.sample[:_TYPICAL_ROWS].square()

    @cached_property
    def _magnitudes(self) -> Tensor:
        grouped = self.geometry.grouped(self.weight)
        return grouped[:, :: -(-grouped.shape[1] // _MOST_ROWS)].abs().amax(dim=3)


class _Option(NamedTuple):
    """One way to smooth. `mul` has a row for each row of `LayerErrorModel.amax`."""

    mul: Tensor
    alpha: float | None = None
    cap: float = 1.0
    headroom: float = 1.0


def choose(layers: Sequence[LayerErrorModel], smooth: bool = True) -> list[InputPlan]:
    """An `InputPlan` for each layer, all with one shared multiplier and headroom.

    With `smooth=False`, the layers get no multiplier.
    """
    alpha = layers[0].settings.smoothing.alpha
    amax = _combined(layers, [c.amax for c in layers], "amax")
    best = _Option(torch.ones_like(amax))

    def limited(option: _Option) -> _Option:
        for layer in layers:
            option = option._replace(mul=layer.limit_for_tied_embedding(option.mul))
        return option

    if any(c.settings.is_fine_grained() for c in layers):
        best = limited(_balanced(layers, alpha)) if alpha != "none" and smooth else best
    elif alpha == "auto":
        options = map(limited, _smoothed(layers, amax)) if smooth else ()
        best = _search(layers, [best, *options])
        if smooth and all(c.can_align and not c.stats.candidate.tied_to_embedding for c in layers):
            best = _align_to_fp8_grid(layers, best, amax[-1])
    elif alpha != "none" and smooth:
        columns = _combined(layers, [c.geometry.column_max(c.weight) for c in layers], "amax")
        best = limited(_Option(multiplier(amax[-1], columns, alpha)[None], alpha))
    plans = []
    for layer in layers:
        mul = None if best.alpha is None else best.mul[-1][layer.index]
        transform = InputTransform(layer.shift, mul, layer.settings.inputs.rotation)
        plans.append(InputPlan(transform, best.alpha, best.cap, best.headroom))
    return plans


def _balanced(layers: Sequence[LayerErrorModel], alpha: float | str) -> _Option:
    """The multiplier for scales by group, whose rounding noise follows each group's typical size.

    The output's error is then the product of the input's power and the weight's, each summed over a
    group. That is least when the two are in proportion, which is alpha 0.5 on root mean squares.
    GPTQ already spares the strong inputs, so for weights alone `auto` goes only part of the way.
    """
    powers = _combined(layers, [c.power.maximum(c.stats.peak_power()) for c in layers], "amax")
    columns = _combined(layers, [c.energy for c in layers], "sum")
    fixed = 0.5 if isinstance(alpha, str) else alpha
    mul = multiplier(powers.sqrt(), columns.sqrt(), fixed)
    only_gptq = all(c.format.bits == 32 and c.settings.weights.rounding == "gptq" for c in layers)
    if alpha == "auto" and only_gptq:
        # A column far below the others rounds to zero, and GPTQ cannot make up for that. Raising it
        # to their size costs them nothing, so there the multiplier may go further.
        typical, part = mul.median(), mul**_PART_WITH_GPTQ
        raised = (mul / typical).maximum((columns / columns.median()).sqrt().nan_to_num(1))
        raised = raised * typical**_PART_WITH_GPTQ
        mul = raised.where(raised < part / _FAR_BELOW, part)
    return _Option(mul[None], fixed)


def _search(layers: Sequence[LayerErrorModel], options: Sequence[_Option]) -> _Option:
    """The first option, with the first headroom, whose error is near the least."""
    allowed = {c.headrooms for c in layers}
    headrooms = allowed.pop() if len(allowed) == 1 else (1.0,)
    factors = constant(headrooms, options[0].mul)
    scores = [torch.stack([c.error(option.mul, factors) for c in layers]) for option in options]
    errors = torch.stack(scores).sum(dim=1).nan_to_num(torch.inf)
    good = errors.flatten() <= errors.min() * _NEAR_TIE
    option, headroom = divmod(int(good.int().argmax()), len(headrooms))
    return options[option]._replace(headroom=headrooms[headroom])


def _align_to_fp8_grid(layers: Sequence[LayerErrorModel], option: _Option, amax: Tensor) -> _Option:
    """Adjust each channel's multiplier by under an octave, to where its values round best.

    A model's strongest channels are often nearly constant. FP8's codes are twice as close, for
    their size, at the top of an octave, and such a channel may even sit on one of them.
    """
    mul, fmt = option.mul[-1], layers[0].format
    limit = (amax * mul).max() * option.headroom
    factors = constant(_OCTAVE_STEPS, mul)
    trials = ([c.measured_error(mul * f, limit / fmt.largest) for c in layers] for f in factors)
    errors = torch.stack([_combined(layers, each, "sum") for each in trials])
    least, chosen = errors.min(dim=0)
    clear = least < _CLEARLY_LESS * errors[0]  # a smaller improvement may be the sample's luck
    if not least.where(clear, errors[0]).sum() * _NEAR_TIE < errors[0].sum():
        return option
    mul = mul * factors[chosen * clear]
    return _Option(mul[None], option.alpha or 0.0, option.cap, float(limit / (amax * mul).max()))


def _smoothed(layers: Sequence[LayerErrorModel], amax: Tensor) -> Iterator[_Option]:
    """The options to try: every alpha with every cap."""
    # An input's rounding noise is multiplied by a whole weight column, so use the column's norm,
    # not its maximum.
    columns = _combined(layers, [c.energy for c in layers], "sum").sqrt()
    # A few rows understate some channels' ranges by far, and scaling those up would clip them.
    doubt = max(1, _AMPLE_ROWS / min(c.stats.extremes.rows for c in layers)) ** 0.5
    amax = (amax * doubt).minimum(amax.amax(dim=1, keepdim=True))
    for alpha in _ALPHAS:
        mul = multiplier(amax, columns, alpha)
        tops = (amax * mul).quantile(constant(_CAPS, amax), dim=1, keepdim=True)
        for cap, top in zip(_CAPS, tops, strict=True):
            yield _Option(torch.where((amax * mul > top) & (top > 0), top / amax, mul), alpha, cap)


def _combined(layers: Sequence[LayerErrorModel], values: Sequence[Tensor], how: str) -> Tensor:
    """Combine the layers' per-channel values into one for each channel of their multiplier.

    `how` is "amax" or "sum". The values must not be negative.
    """
    size = max(c.mul_size for c in layers)
    total = values[0].new_zeros(*values[0].shape[:-1], size)
    for layer, value in zip(layers, values, strict=True):
        total.scatter_reduce_(-1, layer.index.expand_as(value), value, how)
    return total


def _leave_one_out_max(folds: Tensor) -> Tensor:
    """Row f is the maximum over all folds but f. One more row has the maximum over them all."""
    first, second = folds.topk(2, dim=0).values
    second = second.where(second.isfinite(), first)  # so few rows that they fill only one fold
    return torch.cat([torch.where(folds == first, second, first), first[None]])


def _even_noise(limits: Tensor, fmt: Format) -> Tensor:
    """The variance of rounding to the format's smallest step, when its range ends at `limits`."""
    return (limits * (fmt.smallest_step / fmt.largest)).square() / 12


def _relative_noise(fmt: Format) -> float:
    """The variance of rounding a normal FP8 value, over its square, averaged across an octave."""
    return 0.0 if fmt.is_integer else 0.045 / fmt.steps_per_octave**2
