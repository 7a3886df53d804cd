"""The first stage of fine-tuning: round the weights again, by GPTQ on all the training data.

Gradient steps cannot find these codes. One weight's rounding error is far below the noise of a
batch, and it takes the Hessian to compensate for that error in the other weights.
"""

from collections.abc import Mapping, Sequence
from contextlib import closing
from functools import partial

from torch import nn

from ptq.calibrate.candidate import Candidate
from ptq.calibrate.layer_progress import LayerProgress
from ptq.calibrate.observe.observing import observe_inputs, observe_transformed
from ptq.calibrate.refine.learner import original_weight
from ptq.calibrate.solve.rounding import Grid, gptq
from ptq.calibrate.solve.solving import floored_hessian, mean_output, rotated_hessian
from ptq.calibrate.transform.smoothing import InputPlan
from ptq.calibrate.walk.blocks import over_blocks
from ptq.calibrate.walk.calls import Calls
from ptq.calibrate.walk.replay import Block
from ptq.execution.batches import Batch
from ptq.execution.patching import inference
from ptq.layers import QuantLayer, parts_of, quant_layers
from ptq.layers.base import with_codes
from ptq.measure.routed import RoutedSequences
from ptq.recipe import LayerSettings, WeightSpec

_DAMPING = 0.04  # less than in calibration, as held-out data will show an overfit


def rerounded(
    model: nn.Module, originals: Mapping[str, nn.Module], data: Sequence[Batch]
) -> dict[str, QuantLayer]:
    """Round again each layer that the data reaches and whose float weight is known.

    Returns the new layers by name. The model does not change.
    """
    candidates, weights = [], WeightSpec(rounding="gptq")
    for name, layer in quant_layers(model).items():
        if original_weight(layer, originals.get(name)) is not None:
            has_bias = parts_of(layer).bias is not None
            settings = LayerSettings(weights=weights, bias_correction=has_bias)
            candidates.append(Candidate(name, layer, layer.geometry, settings))
    sequences = RoutedSequences(model, (candidate.module for candidate in candidates))
    with closing(Calls(data, sequences)) as calls, inference(model):
        blocks = over_blocks(partial(_reround_block, originals), calls, candidates)
    return {name: layer for block in blocks for name, layer in block.items()}


def _reround_block(originals: Mapping[str, nn.Module], block: Block) -> dict[str, QuantLayer]:
    """Observe as calibration does, but keep each layer's transform and scales."""
    layers = observe_inputs(block)
    for layer in layers:
        layer.plan = InputPlan(parts_of(layer.candidate.module).inputs.transform)
    observe_transformed(block, layers)
    return {layer.name: _reround(layer, originals[layer.name]) for layer in layers}


def _reround(progress: LayerProgress, original: nn.Module) -> QuantLayer:
    layer, stats, transform = progress.candidate.module, progress.stats, progress.plan.transform
    weight, bias = parts_of(layer).weight, parts_of(layer).bias
    exact = original_weight(layer, original)
    assert exact is not None and progress.hessian is not None
    hessian = rotated_hessian(floored_hessian(progress.hessian, stats, transform), transform)
    progress.hessian = None  # it is large
    grid = Grid.of(exact, weight.scheme, weight.fitted, layer.record.limits_pairs)
    codes = gptq(exact, hessian, grid, _DAMPING)
    if bias is not None:  # correct the bias, so that the mean output does not move
        change = (codes - weight.float_codes()) * weight.scales()
        bias = bias - mean_output(stats, change, transform(stats.mean))
    return with_codes(layer, codes, bias)
