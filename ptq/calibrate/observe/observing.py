"""The passes over a block's data, and what they tell of each layer's input."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ptq.calibrate.candidate import Candidate
from ptq.calibrate.layer_progress import LayerProgress
from ptq.calibrate.observe.observers import Hessian, Histogram
from ptq.calibrate.observe.statistics import InputStats
from ptq.calibrate.walk.ranks import ALONE, ProcessGroup, RowNumbers
from ptq.calibrate.walk.replay import Block, Observe, Origin
from ptq.errors import PtqError, warn
from ptq.execution.spool import raw_bytes
from ptq.recipe.settings import InputSpec, Override, Smoothing, WeightSpec
from ptq.targets.repairs import PER_TOKEN

_FEWEST_ROUTED_ROWS = 32  # an expert that saw fewer tokens gets these settings, which need no data
_UNFITTED = Override(
    match="*",
    inputs=InputSpec.model_validate({**PER_TOKEN, "shift": False}),
    weights=WeightSpec(rounding="nearest", range="max", sequential=False, guided=False),
    smoothing=Smoothing(alpha="none"),
    bias_correction=False,
)
_UNCENTRED = Override(match="*", inputs=InputSpec(shift=False), bias_correction=False)


def observe_inputs(
    block: Block, ranks: ProcessGroup = ALONE, on_input: Observe = lambda *_: None
) -> list[LayerProgress]:
    """The first pass: gather each layer's input statistics. Layers with no input are left out."""

    def observe(layer: Candidate, x: Tensor, origin: Origin) -> None:
        if len(rows := by_name[layer.name].rows_of(x, origin.masks)):
            by_name[layer.name].take_example(x, origin.masks)
        numbered.add(layer.name, rows, origin.batch)
        on_input(layer, x, origin)

    def update(name: str, rows: Tensor, start: int, batch: int) -> None:
        by_name[name].update(rows, start)
        updates.append((name, batch))

    by_name = {layer.name: InputStats(layer) for layer in block.layers}
    numbered, updates = RowNumbers(ranks, update), list[tuple[str, int]]()
    try:
        block.replay(observe)
        numbered.finish()
    finally:  # if the model has failed, a NaN may be why
        _require_finite(by_name, updates, block.dtype)
    parts = ranks.gather({name: stats.state() for name, stats in by_name.items()})
    by_input: dict[bytes, str] = {}
    for name, stats in by_name.items():
        stats.merge([part[name] for part in parts])
        # Identify siblings by their maxima: only layers with the same input have the same maximum
        # in every channel and every fold of the rows.
        stats.first_sibling = by_input.setdefault(bytes(raw_bytes(stats.extremes.high)), name)
        if stats.candidate.routed and 0 < stats.extremes.rows < _FEWEST_ROUTED_ROWS:
            few = f"under {_FEWEST_ROUTED_ROWS} tokens"
            warn(f"experts that got {few} in calibration have dynamic scales")
            settings = stats.candidate.settings.overridden(_UNFITTED).settled()
            stats.candidate = replace(stats.candidate, settings=settings)
        settings = stats.candidate.settings
        centres = stats.extremes.rows and (settings.bias_correction or settings.inputs.shift)
        if centres and not stats.is_mean_typical():
            stats.candidate = replace(stats.candidate, settings=settings.overridden(_UNCENTRED))
    return [LayerProgress(stats) for stats in by_name.values() if stats.extremes.rows]


def _require_finite(
    stats: Mapping[str, InputStats], updates: Sequence[tuple[str, int]], dtype: torch.dtype
) -> None:
    """Name the first of the `updates`, each a layer and a batch, that had NaN or infinity."""
    finite = {name: int(each.finite_updates) for name, each in stats.items()}
    for name, batch in updates:
        if not finite[name]:
            raise PtqError(
                f"the input of {name} holds NaN or infinity in batch {batch} (counting from 0). "
                "Check that data"
                + (", or calibrate in bfloat16 or float32." if dtype == torch.float16 else ".")
            )
        finite[name] -= 1


def observe_transformed(
    block: Block, layers: Sequence[LayerProgress], ranks: ProcessGroup = ALONE
) -> None:
    """The second pass: the `histogram` and `hessian` of each transformed input that needs them."""
    for layer in layers:
        settings, geometry = layer.candidate.settings, layer.candidate.geometry
        largest = layer.stats.extremes.after(layer.plan.transform).max()
        if settings.inputs.range != "max" and largest > 0:
            layer.histogram = Histogram(largest)
        if settings.weights.rounding == "gptq" and not settings.weights.sequential:
            layer.hessian = Hessian(geometry.groups, geometry.reduction, largest.device)
    wanted = {layer.name: layer for layer in layers if layer.histogram or layer.hessian}

    def observe(candidate: Candidate, x: Tensor, origin: Origin) -> None:
        if layer := wanted.get(candidate.name):
            stats, transform = layer.stats, layer.plan.transform
            if layer.histogram:
                layer.histogram.update(transform(stats.rows_of(x, origin.masks)))
            if layer.hessian and x.numel():
                layer.hessian.update(stats.hessian_rows(transform, x, origin.masks))

    if wanted:
        block.replay(observe)
    for layer in layers:
        if layer.histogram:
            ranks.add_up(layer.histogram.counts, layer.owner)
        if layer.hessian:
            layer.hessian.finish(ranks, layer.owner)
