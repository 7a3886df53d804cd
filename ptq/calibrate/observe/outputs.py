"""Scales for the activations that are not a layer's input: convolutions' outputs, and a KV cache.

Integer runtimes need an output's scale in order to fuse a convolution.
"""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn

from ptq.calibrate.layer_progress import LayerProgress
from ptq.calibrate.transform.folded import Folded
from ptq.calibrate.transform.proof import unchanged
from ptq.calibrate.walk.calls import Calls
from ptq.calibrate.walk.ranks import ProcessGroup
from ptq.calibrate.walk.replay import Block
from ptq.execution.hooks import outputs_hooked
from ptq.execution.padding import real_rows, stretched
from ptq.execution.patching import left_as_it_was
from ptq.layers.records import scheme_of
from ptq.models.kv_cache import Scales, calibrated_scales
from ptq.numerics.activation_ranges import ActivationRanges
from ptq.progress import bar
from ptq.recipe.settings import CacheSpec

# A channel's range gets headroom, because its maximum comes from few values. It also has a floor,
# as a share of the widest channel's, because a quiet channel may be larger on other data.
_HEADROOM, _NARROWEST = 1.5, 1 / 32


def quantize_outputs(block: Block, layers: Sequence[LayerProgress], ranks: ProcessGroup) -> None:
    """Give an output scale to the `result` of each layer whose settings ask for one."""
    wanted = {layer.candidate.module: layer for layer in layers if layer.candidate.rounds_outputs}
    if not wanted:
        return
    observed = _ranges(block, wanted)
    observed.merge(ranks.gather)
    rectified = ranks.from_first(lambda: _rectified(block, wanted))
    for progress, may_clip in zip(wanted.values(), rectified, strict=True):
        low, high = observed.ends[progress.name]
        amax = high if may_clip else torch.maximum(high, -low)
        layer, spec = progress.result, progress.result.record.inputs
        if amax.max() > 0:
            shared = _next_input_scale(amax.max(), spec.format, layers)
            ranges = _HEADROOM * amax.clamp(min=_NARROWEST * amax.max())
            own = scheme_of(spec).scale_for(ranges)
            layer.output_scale = own if shared is None else shared.clone()
            layer.record = layer.record.model_copy(update={"output_format": spec.format})


def _rectified(block: Block, modules: Iterable[nn.Module]) -> list[bool]:
    """For each module, whether a ReLU after it changes nothing, so its negative values may clip."""
    expected, found = block.probe(), []
    for module in modules:
        with outputs_hooked([module], lambda _, y: y.relu()):
            found.append(unchanged(block.probe(), expected, block.dtype))
    return found


def _ranges(block: Block, layers: Mapping[nn.Module, LayerProgress]) -> ActivationRanges:
    found = ActivationRanges()
    masks: dict[nn.Module, list[Tensor]] = {}  # of each layer's latest input

    def observe(module: nn.Module, y: Tensor) -> None:
        if y.numel():
            geometry, factors = layers[module].candidate.geometry, layers[module].output_mul
            y = y.float() if factors is None else y.float() * geometry.on_channels(factors)
            own = [stretched(mask, y.shape[2:]) for mask in masks.get(module, ())]
            found.update(layers[module].candidate.name, real_rows(geometry.channels_last(y), own))

    with outputs_hooked(layers, observe):
        block.replay(lambda layer, _, origin: masks.update({layer.module: origin.masks}))
    return found


def _next_input_scale(amax: Tensor, format: str, layers: Sequence[LayerProgress]) -> Tensor | None:
    """The input scale of a layer that appears to read this output unchanged, or None.

    Using that scale for the output too avoids a second rounding. The layer is recognized by having
    the same maximum.
    """
    for layer in (each.result for each in layers):
        plain = layer.input_mul is None and layer.input_shift is None
        statistics = layer.record.statistics
        same = statistics and abs(statistics.smoothed_max / amax.item() - 1) < 1e-5
        if plain and same and layer.record.inputs.format == format:
            return layer.input_scale
    return None


def calibrate_cache(
    spec: CacheSpec, calls: Calls, folded: Folded, ranks: ProcessGroup
) -> dict[str, Scales]:
    """Each attention module's scales. The folds are in effect, since they rescale the values."""
    with folded.simulated(calls.model), left_as_it_was(calls.model):
        batches = bar("Calibrating the cache", calls.spool)
        return calibrated_scales(calls.model, spec, batches, ranks.gather)
