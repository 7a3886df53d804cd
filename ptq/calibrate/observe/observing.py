"""The passes over a block's data, and what they tell of each layer's input."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from torch import Tensor

from ptq.calibrate.candidate import Candidate
from ptq.calibrate.observe.observers import Hessian, Histogram
from ptq.calibrate.observe.statistics import InputStats
from ptq.calibrate.walk.blocks import Block, Observe, Origin, Replay
from ptq.calibrate.walk.ranks import ProcessGroup
from ptq.calibrate.walk.row_numbers import RowNumbers
from ptq.errors import warn
from ptq.execution.spool import raw_bytes
from ptq.measure.sequences import Sequences
from ptq.numerics.quantizer import InputTransform
from ptq.recipe.settings import Override

_FEWEST_ROUTED_ROWS = 32  # an expert that saw fewer tokens gets dynamic scales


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
) -> dict[str, InputStats]:
    """The first pass: gather each layer's input statistics. Layers with no input are left out."""

    def observe(layer: Candidate, x: Tensor, origin: Origin) -> None:
        if len(rows := seen[layer.name].rows_of(x, origin.masks)):
            seen[layer.name].take_example(x, origin.masks)
        numbered.add(layer.name, rows, origin.batch)
        also(layer, x, origin)

    seen = {layer.name: InputStats(layer) for layer in block.layers}
    numbered = RowNumbers(ranks, lambda name, *given: seen[name].update(*given))
    block.replay(observe)
    numbered.finish()
    parts = ranks.gather({name: o.state() for name, o in seen.items()})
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
    seen: Mapping[str, InputStats],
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
            histograms[layer.name].update(
                transforms[layer.name](seen[layer.name].rows_of(x, origin.masks))
            )
        if layer.name in hessians and x.numel():
            rows = seen[layer.name].hessian_rows(transforms[layer.name], x, origin.masks)
            hessians[layer.name].update(rows)

    if histograms or hessians:
        block.replay(observe)
    for name, histogram in histograms.items():
        ranks.add_up(histogram.counts, owners[name])
    for name, hessian in hessians.items():
        hessian.finish(ranks, owners[name])
    return histograms, hessians
