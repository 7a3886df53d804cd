"""The passes over a block's data, and what they tell of each layer's input."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from math import prod
from typing import Any

import torch
from torch import Tensor

from ptq.calibrate.candidate import Candidate
from ptq.calibrate.observe.observers import Extremes, Hessian, Histogram, Reservoir, spread_keys
from ptq.calibrate.walk.blocks import Block, Observe, Origin, Replay
from ptq.calibrate.walk.ranks import ProcessGroup
from ptq.calibrate.walk.row_numbers import RowNumbers
from ptq.errors import PtqError, warn
from ptq.execution.padding import real_rows
from ptq.execution.spool import raw_bytes
from ptq.measure.diagnosis import excerpt
from ptq.measure.sequences import Sequences
from ptq.numerics.quantizer import InputTransform
from ptq.recipe.settings import Override

# Neighbouring patches overlap, so using more of them costs time and adds little information.
_MOST_PATCHES_OF_AN_IMAGE = 1024
_FEWEST_ROUTED_ROWS = 32  # an expert that saw fewer tokens gets dynamic scales
_STATE = ("extremes", "reservoir", "image_size", "example")  # what the ranks exchange
_LOUDEST = 8.0  # rows are damped to at most this many times the median norm


class Observed:
    """What the first pass saw of one layer's input."""

    def __init__(self, layer: Candidate) -> None:
        self.layer, settings = layer, layer.settings
        size = layer.geometry.in_channels, layer.module.weight.device
        self.extremes, self.reservoir = Extremes(*size), Reservoir()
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
            or settings.weights.rounding == "gptq"
        )

    def rows_of(self, x: Tensor, origin: Origin) -> Tensor:
        """The rows of one input, for `update`. The first input also gives the example."""
        if len(rows := _rows(self.layer, x, origin)):
            if self.example is None:
                self.example = excerpt(x, self.layer.geometry.spatial, origin.masks)
            self.image_size = tuple(x.shape[x.dim() - self.layer.geometry.spatial :])
        return rows

    def update(self, rows: Tensor, start: int, batch: int) -> None:
        """`start` counts the layer's rows before these, on all ranks."""
        self.extremes.update(rows, start)
        if self.wants_sample:
            self.reservoir.update(rows, start)
        if not self.extremes.is_finite():
            raise PtqError(
                f"the input of {self.layer.name} holds NaN or infinity in batch {batch} "
                f"(counting from 0). Check that data"
                + (", or calibrate in bfloat16 or float32." if rows.dtype == torch.float16 else ".")
            )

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

    def damping(self, rows: Tensor, taps: int = 1) -> Tensor:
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
    def shares(self) -> Tensor:
        """The weight of each row of the sample in an average. They sum to 1; outliers get less."""
        weights = self.damping(self.sample).square()
        return weights / weights.sum()

    @cached_property
    def mean(self) -> Tensor:
        return self.shares @ self.sample

    def power(self, shift: Tensor | None) -> Tensor:
        """Each channel's mean square about `centre`: how much it amplifies a weight's error."""
        return self._variance if self.layer.settings.bias_correction else self.power_about(shift)

    def power_about(self, centre: Tensor | None) -> Tensor:
        squares = self.sample.square() if centre is None else (self.sample - centre).square_()
        return self.shares @ squares

    @cached_property
    def _variance(self) -> Tensor:
        return self.power_about(self.mean)

    def peak_power(self) -> Tensor:
        """A floor for each channel's power: the mean square due to its largest value alone.

        Weights are fitted to typical rows, with outliers damped. The floor keeps that fit from
        sacrificing a rare, huge token, which may be missing from the sample although all the other
        tokens attend to it.
        """
        return self.extremes.amax.square() / self.extremes.rows

    def centre(self, shift: Tensor | None) -> Tensor | None:
        """The input for which the bias cancels the weight's rounding error. None means zero."""
        return self.mean if self.layer.settings.bias_correction else shift

    def coverage(self) -> Tensor:
        """For each kernel position, the share of outputs for which it reads data, not padding."""
        geometry = self.layer.geometry
        if not geometry.pads_with_zeros:
            return self.mean.new_ones(geometry.shape[2:])
        patches = geometry.patches(geometry.pad(self.mean.new_ones(1, *self.image_size)))
        return patches.reshape(-1, *geometry.shape[2:]).mean(dim=0)


def with_own_masks(block: Block, sequences: Sequences) -> Block:
    """The block, with each layer's input given only the masks of its own sequence."""

    def replay(plain: Replay, observe: Observe) -> None:
        def narrowed(layer: Candidate, x: Tensor, origin: Origin) -> None:
            if (masks := masks_of(layer.module, x)) is not None:
                observe(layer, x, origin._replace(masks=masks))

        with sequences.followed() as masks_of:
            plain(narrowed)

    drifted = block.drifted._replace(replay=partial(replay, block.drifted.replay))
    return block._replace(replay=partial(replay, block.replay), drifted=drifted)


def observe_inputs(
    block: Block, ranks: ProcessGroup, also: Observe = lambda *_: None
) -> dict[str, Observed]:
    """The first pass: gather each layer's input statistics. Layers with no input are left out."""

    def observe(layer: Candidate, x: Tensor, origin: Origin) -> None:
        numbered.add(layer.name, seen[layer.name].rows_of(x, origin), origin.batch)
        also(layer, x, origin)

    seen = {layer.name: Observed(layer) for layer in block.layers}
    numbered = RowNumbers(ranks, lambda name, *given: seen[name].update(*given))
    block.replay(observe)
    numbered.finish()
    parts = ranks.gather({name: {k: vars(o)[k] for k in _STATE} for name, o in seen.items()})
    by_input: dict[bytes, str] = {}
    for name, observed in seen.items():
        observed.merge([part[name] for part in parts])
        # Identify siblings by their maxima: only layers with the same input have the same maximum
        # in every channel and every fold of the rows.
        observed.first_sibling = by_input.setdefault(bytes(raw_bytes(observed.extremes.high)), name)
        if observed.layer.routed and 0 < observed.extremes.rows < _FEWEST_ROUTED_ROWS:
            observed.layer = _made_dynamic(observed.layer)
    return {name: observed for name, observed in seen.items() if observed.extremes.rows}


def _made_dynamic(layer: Candidate) -> Candidate:
    """The layer with settings that need no calibration data, for an expert that got too little."""
    warn(f"experts that got under {_FEWEST_ROUTED_ROWS} tokens in calibration have dynamic scales")
    inputs = {"granularity": "token", "scaling": "dynamic", "range": "max", "shift": False}
    keys = {
        "inputs": inputs,
        "weights": {"rounding": "nearest", "range": "max", "sequential": False},
    }
    unfitted = Override(match="*", smoothing={"alpha": "none"}, bias_correction=False, **keys)  # type: ignore[arg-type]
    return replace(layer, settings=layer.settings.overridden(unfitted).settled())


def observe_smoothed(
    block: Block,
    seen: Mapping[str, Observed],
    transforms: Mapping[str, InputTransform],
    ranks: ProcessGroup,
    owners: Mapping[str, int],
) -> tuple[dict[str, Histogram], dict[str, Hessian]]:
    """The second pass: histograms and Hessians of the smoothed inputs, for layers that need them.

    A layer's totals are complete only on the rank that `owners` names for it.
    """
    histograms, hessians = {}, {}
    for name, observed in seen.items():
        settings, geometry = observed.layer.settings, observed.layer.geometry
        largest = observed.extremes.after(transforms[name]).max()
        if settings.inputs.range != "max" and largest > 0:
            histograms[name] = Histogram(largest)
        if settings.weights.rounding == "gptq" and not settings.weights.sequential:
            hessians[name] = Hessian(geometry.groups, geometry.reduction, largest.device)

    def observe(layer: Candidate, x: Tensor, origin: Origin) -> None:
        if layer.name in histograms:
            histograms[layer.name].update(transforms[layer.name](_rows(layer, x, origin)))
        if layer.name in hessians and x.numel():
            rows = operands(seen[layer.name], transforms[layer.name], x, origin)
            hessians[layer.name].update(rows)

    if histograms or hessians:
        block.replay(observe)
    for name, histogram in histograms.items():
        ranks.add_up(histogram.counts, owners[name])
    for name, hessian in hessians.items():
        hessian.finish(ranks, owners[name])
    return histograms, hessians


def _rows(layer: Candidate, x: Tensor, origin: Origin) -> Tensor:
    """A layer's input as [tokens or pixels, channels], without the padding."""
    return real_rows(layer.geometry.channels_last(x), origin.masks)


def operands(seen: Observed, transform: InputTransform, x: Tensor, origin: Origin) -> Tensor:
    """The rows for a Hessian: tokens or convolution patches, centred, smoothed and damped."""
    geometry = seen.layer.geometry
    taps = prod(geometry.shape[2:])
    if geometry.spatial:
        images = x.reshape(-1, *x.shape[-1 - geometry.spatial :])
        patches = geometry.patches(geometry.pad(images))
        positions = patches.shape[1 : 1 + geometry.spatial]
        chosen = spread_keys(0, prod(positions)).argsort()[:_MOST_PATCHES_OF_AN_IMAGE]
        index: Any = (slice(None), *torch.unravel_index(chosen, positions))
        rows = patches[index].flatten(0, 1).flatten(1).float()
        if origin.masks:  # a patch that touches padding is left out
            real = torch.stack(origin.masks).any(dim=0).to(x.device)
            touched = geometry.patches(geometry.pad((~real)[:, None].float()))[index]
            rows = rows[touched.flatten(0, 1).flatten(1).amax(dim=1) == 0]
    else:
        rows = _rows(seen.layer, x, origin).float()
    damping = seen.damping(rows, taps)
    if (centre := seen.centre(transform.shift)) is not None:
        rows = rows - (centre[:, None] * seen.coverage().flatten()).flatten()
    return transform.on_patches(rows, taps) * damping[:, None]
