"""The first stage of fine-tuning: round the weights again, by GPTQ on all the training data.

Gradient steps cannot find these codes. One weight's rounding error is far below the noise of a
batch, and it takes the Hessian to compensate for that error in the other weights.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Any

from torch import nn

from ptq.calibrate.observe.observing import observe_inputs, observe_smoothed, with_own_masks
from ptq.calibrate.refine.learner import original_weight
from ptq.calibrate.selection import Candidate
from ptq.calibrate.solve.rounding import gptq
from ptq.calibrate.solve.solving import floored, response, rotated
from ptq.calibrate.walk.blocks import Block, over_blocks
from ptq.calibrate.walk.calls import Calls
from ptq.calibrate.walk.ranks import ALONE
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
            settings = LayerSettings(
                weights=weights, bias_correction=parts_of(layer).bias is not None
            )
            candidates.append(Candidate(name, layer, layer.geometry, settings))
    sequences = RoutedSequences(model, (candidate.module for candidate in candidates))
    calls = Calls(model, data, ALONE, keep=False, on_read=sequences.masks_in)
    with inference(model), closing(calls.spool):
        return over_blocks(partial(_solved, originals, sequences), calls, candidates, ALONE)


def _solved(
    originals: Mapping[str, Any], sequences: RoutedSequences, blocks: Iterable[Block]
) -> dict[str, QuantLayer]:
    solved = {}
    for block in (with_own_masks(block, sequences) for block in blocks):
        seen = observe_inputs(block, ALONE)
        transforms = {name: parts_of(o.layer.module).inputs.transform for name, o in seen.items()}
        _, hessians = observe_smoothed(block, seen, transforms, ALONE, dict.fromkeys(seen, 0))
        for name, observed in seen.items():
            layer, transform = observed.layer.module, transforms[name]
            weight, bias = parts_of(layer).weight, parts_of(layer).bias
            exact: Any = original_weight(layer, originals[name])
            hessian = rotated(floored(hessians.pop(name), observed, transform), transform)
            options = _DAMPING, weight.zero_point, layer.record.limits_pairs
            codes = gptq(exact, hessian, weight.scheme, weight.scale, *options)
            if bias is not None:  # correct the bias, so that the mean output does not move
                change = (codes - weight.float_codes()) * weight.scales()
                bias = bias - response(observed, change, transform(observed.mean))
            solved[name] = with_codes(layer, codes, bias)
    return solved
