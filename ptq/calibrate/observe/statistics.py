"""The statistics of one layer's input, from which its transform and scales are chosen."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from math import prod
from typing import Any

import torch
from torch import Tensor

from ptq.calibrate.candidate import Candidate
from ptq.calibrate.observe.observers import Extremes, Reservoir, spread_keys
from ptq.execution.padding import real_rows
from ptq.measure.diagnosis import excerpt
from ptq.numerics.quantizer import InputTransform

# Neighbouring patches overlap, so using more of them costs time and adds little information.
_MOST_PATCHES_OF_AN_IMAGE = 1024
_QUIETEST, _CLEARLY_FARTHER = 0.01, 1.2
_TABLE_POWER = 2.0  # in medians of the channels' power
_LOUDEST = 8.0  # rows are damped to at most this many times the median norm


class InputStats:
    """What the first pass saw of one layer's input."""

    def __init__(self, layer: Candidate) -> None:
        self.candidate, settings = layer, layer.settings
        size = layer.geometry.in_channels, layer.module.weight.device
        self.extremes, self.reservoir = Extremes(*size), Reservoir()
        self.finite_updates = self.extremes.low.new_zeros((), dtype=torch.int64)
        """How many updates came before any NaN or infinity. Reading it waits for the device."""
        self.image_size: tuple[int, ...] = ()
        self.example: Tensor | None = None
        self.first_sibling = layer.name
        """Siblings are the layers that get the same input, such as q, k and v."""
        self.wants_sample = (
            settings.smoothing.alpha == "auto"
            or settings.is_fine_grained()
            or settings.bias_correction
            or settings.inputs.shift
            or settings.weights.range == "weighted"
            or settings.weights.rounding != "nearest"
        )

    def rows_of(self, x: Tensor, masks: list[Tensor]) -> Tensor:
        """An input as [tokens or pixels, channels], without the padding."""
        return real_rows(self.candidate.geometry.channels_last(x), masks)

    def take_example(self, x: Tensor, masks: list[Tensor]) -> None:
        """Note the input's size, and keep a part of the first input to measure errors on."""
        spatial = self.candidate.geometry.spatial
        if self.example is None:
            self.example = excerpt(x, spatial, masks)
        self.image_size = tuple(x.shape[x.dim() - spatial :])

    def update(self, rows: Tensor, start: int) -> None:
        """`start` counts the layer's rows before these, on all ranks."""
        self.extremes.update(rows, start)
        if self.wants_sample:
            self.reservoir.update(rows, start)
        self.finite_updates += self.extremes.is_finite()

    def state(self) -> dict[str, Any]:
        """What this rank has observed, for `merge`."""
        return {key: vars(self)[key] for key in ("extremes", "reservoir", "image_size", "example")}

    def merge(self, states: Sequence[Mapping[str, Any]]) -> None:
        """Replace this rank's observations with those of all ranks, merged alike on every rank."""
        first, *others = [state for state in states if state["extremes"].rows] or states
        vars(self).update(first)
        for other in others:
            self.extremes.merge(other["extremes"])
            self.reservoir.merge(other["reservoir"])

    @cached_property
    def sample(self) -> Tensor:
        """The reservoir's rows. Any prefix of them is an even sample too."""
        return self.reservoir.sample()

    def outlier_factors(self, rows: Tensor, taps: int = 1) -> Tensor:
        """A factor for each row that scales outliers down to a few times the typical norm.

        A sequence's first token can have a million times the energy of the other tokens, and would
        otherwise dominate a mean or a Hessian.
        """
        norms = torch.linalg.vector_norm(rows, dim=1)
        return (self._loudest_norm * taps**0.5 / norms).nan_to_num_(1.0).clamp_(max=1)

    @cached_property
    def _loudest_norm(self) -> Tensor:
        norms = torch.linalg.vector_norm(self.sample, dim=1)
        return _LOUDEST * norms.where(norms > 0, torch.nan).nanmedian()

    @cached_property
    def row_weights(self) -> Tensor:
        """The weight of each row of the sample in an average. They sum to 1; outliers get less."""
        weights = self.outlier_factors(self.sample).square()
        return weights / weights.sum()

    @cached_property
    def mean(self) -> Tensor:
        return self.row_weights @ self.sample

    def is_mean_typical(self) -> bool:
        """Whether the rows are nearer to their mean than to zero, each measured by its own size.

        Bias correction and a shift trade an error that grows with a row for one that is the same
        in all rows. That ruins very quiet rows, such as the pauses in speech, once a norm scales
        them up. And the mean of a few rows is mostly noise.
        """
        rows, count = self.sample, self.extremes.rows
        sizes = rows.square().sum(dim=1)
        distances = (sizes - 2 * rows @ self.mean + self.mean.square().sum()).clamp(min=0)
        ratios = distances / sizes.maximum(_QUIETEST**2 * sizes.mean()).clamp(min=1e-30)
        # Each row has pulled the mean towards itself, which the last factor undoes.
        return count > 1 and ratios.mean().item() * (count / (count - 1)) ** 2 < _CLEARLY_FARTHER

    def power(self, shift: Tensor | None) -> Tensor:
        """Each channel's mean square about `centre`: how much it amplifies a weight's error."""
        return (
            self._variance if self.candidate.settings.bias_correction else self.power_about(shift)
        )

    def power_about(self, centre: Tensor | None) -> Tensor:
        squares = self.sample.square() if centre is None else (self.sample - centre).square_()
        return self.row_weights @ squares

    @cached_property
    def _variance(self) -> Tensor:
        return self.power_about(self.mean)

    def peak_power(self) -> Tensor:
        """A floor for each channel's power: the mean square due to its largest value alone.

        Weights are fitted to typical rows, with outliers damped. The floor keeps that fit from
        sacrificing a rare, huge token, which may be missing from the sample although all the other
        tokens attend to it. An embedding that is tied to the layer reads every column alike, so
        there the floor is at least a typical channel's power too.
        """
        floor = self.extremes.amax.square() / self.extremes.rows
        if self.candidate.tied_to_embedding:
            return floor.maximum(_TABLE_POWER * self.power_about(None).median())
        return floor

    def centre(self, shift: Tensor | None) -> Tensor | None:
        """The input for which the bias cancels the weight's rounding error. None means zero."""
        return self.mean if self.candidate.settings.bias_correction else shift

    def coverage(self) -> Tensor:
        """For each kernel position, the share of outputs for which it reads data, not padding."""
        geometry = self.candidate.geometry
        if not geometry.pads_with_zeros:
            return self.mean.new_ones(geometry.shape[2:])
        patches = geometry.patches(self.mean.new_ones(1, *self.image_size))
        return patches.reshape(-1, *geometry.shape[2:]).mean(dim=0)

    def hessian_rows(self, transform: InputTransform, x: Tensor, masks: list[Tensor]) -> Tensor:
        """The rows for a Hessian: tokens or convolution patches, centred, smoothed and damped."""
        geometry = self.candidate.geometry
        taps = prod(geometry.shape[2:])
        if geometry.spatial:
            images = x.reshape(-1, *x.shape[-1 - geometry.spatial :])
            patches = geometry.patches(images)
            positions = patches.shape[1 : 1 + geometry.spatial]
            keys = spread_keys(0, prod(positions), x.device)
            chosen = keys.argsort()[:_MOST_PATCHES_OF_AN_IMAGE]
            places = (chosen // prod(positions[i + 1 :]) % n for i, n in enumerate(positions))
            index: Any = (slice(None), *places)
            rows = patches[index].flatten(0, 1).flatten(1).float()
            if masks:  # a patch that touches padding is left out
                real = torch.stack(masks).any(dim=0).to(x.device)
                touched = geometry.patches((~real)[:, None].float())[index]
                rows = rows[touched.flatten(0, 1).flatten(1).amax(dim=1) == 0]
        else:
            rows = self.rows_of(x, masks).float()
        factors = self.outlier_factors(rows, taps)
        if (centre := self.centre(transform.shift)) is not None:
            rows = rows - (centre[:, None] * self.coverage().flatten()).flatten()
        if transform.mul is not None:  # a row has `taps` consecutive values for each channel
            rows = rows * transform.mul.repeat_interleave(taps)
        return rows * factors[:, None]
