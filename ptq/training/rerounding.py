"""Fine-tuning's first move: round the weights again, by GPTQ on all the training data.

A gradient step cannot find these codes. Each weight's share of the error is far below the noise of
one batch, and it takes the Hessian to spread it over the others.
"""

from collections.abc import Mapping, Sequence
from functools import partial

from torch import nn

from ptq.calibrate.blocks import Block, over_blocks
from ptq.calibrate.calls import replayable
from ptq.calibrate.observing import observe_inputs, observe_smoothed
from ptq.calibrate.selection import Candidate
from ptq.calibrate.smoothing import Transform
from ptq.calibrate.solving import gptq_codes, response
from ptq.calibrate.team import Team
from ptq.formats import FORMATS, decode
from ptq.layers import QuantLayer, quant_layers
from ptq.recipe import LayerSettings, WeightSpec
from ptq.running.batches import Batch
from ptq.running.patching import inference
from ptq.training.learner import float_codes, with_codes

_DAMPING = 0.04  # less than in calibration, as held-out data will show an overfit


def rerounded(
    model: nn.Module, originals: Mapping[str, nn.Module], data: Sequence[Batch]
) -> dict[str, QuantLayer]:
    """New layers, for those that the data reaches and whose float weights are known."""
    candidates, weights = [], WeightSpec(rounding="gptq")
    for name, layer in quant_layers(model).items():
        settings = LayerSettings(weights=weights, bias_correction=layer._total_bias() is not None)
        candidates.append(Candidate(name, layer, layer.geometry, settings))
    with inference(model), replayable(model, data, Team(), folds=False) as calls:
        blocks = over_blocks(model, calls, candidates, partial(_solve, originals), Team(), None)
    return {name: layer for block in blocks for name, layer in block.items()}


def _solve(originals: Mapping[str, nn.Module], block: Block) -> dict[str, QuantLayer]:
    seen = observe_inputs(block, Team())
    layers = {name: observed.layer.module for name, observed in seen.items()}
    transforms = {name: Transform(q.input_shift, q.input_mul) for name, q in layers.items()}
    _, hessians = observe_smoothed(block, seen, transforms, Team(), dict.fromkeys(seen, 0))
    solved = {}
    for name, layer in layers.items():
        if (exact := float_codes(layer, originals.get(name))) is None:
            continue
        observed, transform = seen[name], transforms[name]
        fmt = FORMATS[layer.record.weights.format]
        codes = gptq_codes(observed, transform, hessians.pop(name), exact, fmt, _DAMPING)
        change = (codes - decode(layer.weight_codes)) * layer.geometry.on_rows(layer.weight_scale)
        bias = layer._total_bias()
        if bias is not None:  # it keeps the mean output where it was
            bias = bias - response(observed, change, transform(observed.mean))
        solved[name] = with_codes(layer, codes, bias)
    return solved
