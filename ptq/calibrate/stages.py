"""`quantize`, and the stages that each block goes through, in order."""

from contextlib import ExitStack, closing

import torch
from torch import Tensor, nn

from ptq.calibrate.blocks import Origin, Replay, over_blocks
from ptq.calibrate.observers import ChannelMax, Histogram
from ptq.calibrate.ranges import input_scale, spec_scale, weight_scale
from ptq.calibrate.selection import Candidate, nothing_to_quantize, select_layers
from ptq.calibrate.smoothing import multiplier
from ptq.errors import PtqError, listing, warn
from ptq.formats import FORMATS, encode
from ptq.layers import QuantLayer, build_layer, swap_layers
from ptq.layers.geometry import float_weight
from ptq.layers.records import LayerRecord, ModelRecord, Statistics, attach_record
from ptq.layers.swap import Model
from ptq.recipe import Recipe, RecipeLike
from ptq.running.batches import Batches, as_batches, calls_recorded
from ptq.running.padding import real_rows
from ptq.running.patching import inference
from ptq.running.signature import record_signature
from ptq.running.spool import Spool
from ptq.sources.provenance import provenance_of

UNREACHED = "calibration never called it (its weight may be used directly)"


def quantize(model: Model, batches: Batches, recipe: RecipeLike = "fp8-mi300") -> Model:
    """Calibrate on `batches` and swap in quantized layers. Returns the same model, in QDQ mode.

    `batches` is an iterable of tensors, of tuples or lists (positional arguments), or of mappings
    (keyword arguments); or else a function that takes the model and runs it, and may be called
    more than once. `recipe` is a built-in name, a YAML file, a dict or a `Recipe`.

    If this raises, the model is as it was.
    """
    recipe = Recipe.load(recipe)
    with inference(model), ExitStack() as stack:
        candidates, skipped = select_layers(model, recipe)
        _check_weights(candidates)
        if callable(batches):
            first = stack.enter_context(calls_recorded(model, most=1))
            layers = over_blocks(model, batches, candidates, _calibrate_block)
        else:
            spool = stack.enter_context(closing(Spool()))
            for batch in as_batches(batches):
                spool.append(batch)
            if not len(spool):
                raise PtqError("there is no calibration data: batches is empty")
            first = [spool[0]]
            layers = over_blocks(model, spool, candidates, _calibrate_block)

    unreached = [layer.skipped(UNREACHED) for layer in candidates if layer.name not in layers]
    if not layers:
        raise nothing_to_quantize(unreached)
    if unreached:
        names = listing([layer.name for layer in unreached])
        warn(f"calibration gave no input to these layers, so they stay in float: {names}")
    record = ModelRecord(
        recipe=recipe.model_dump(mode="json"),
        skipped=(*skipped, *unreached),
        signature=record_signature(model, first[0]) if first else None,
        provenance=provenance_of(model),
    )
    swap_layers(model, {c.module: layers[c.name] for c in candidates if c.name in layers})
    attach_record(model, record)
    return model


def _calibrate_block(layers: list[Candidate], replay: Replay) -> dict[str, QuantLayer]:
    maxima = _observe_maxima(layers, replay)
    layers = [layer for layer in layers if maxima[layer.name].rows]
    muls = {layer.name: _smooth(layer, maxima[layer.name].amax) for layer in layers}
    histograms = _observe_histograms(layers, replay, maxima, muls)
    return {
        layer.name: _solve(layer, maxima[layer.name], muls[layer.name], histograms.get(layer.name))
        for layer in layers
    }


def _rows(layer: Candidate, x: Tensor, origin: Origin) -> Tensor:
    """A layer's input as [tokens or pixels, channels], without the padding."""
    masks = origin.masks if layer.geometry.op == "linear" else []
    return real_rows(layer.geometry.channels_last(x), masks)


def _observe_maxima(layers: list[Candidate], replay: Replay) -> dict[str, ChannelMax]:
    maxima = {c.name: ChannelMax(c.geometry.in_channels, c.module.weight.device) for c in layers}

    def observe(layer: Candidate, x: Tensor, origin: Origin) -> None:
        maxima[layer.name].update(_rows(layer, x, origin))
        if not maxima[layer.name].amax.isfinite().all():
            raise PtqError(
                f"the input of {layer.name} holds NaN or infinity in batch {origin.batch} "
                f"(counting from 0). Check that data"
                + (", or calibrate in bfloat16 or float32." if x.dtype == torch.float16 else ".")
            )

    replay(observe)
    return maxima


def _smooth(layer: Candidate, input_max: Tensor) -> Tensor | None:
    alpha = layer.settings.smoothing.alpha
    if alpha == "none":
        return None
    column_max = layer.geometry.column_max(float_weight(layer.module, layer.geometry))
    return multiplier(input_max, column_max, alpha)


def _times(values: Tensor, mul: Tensor | None) -> Tensor:
    return values if mul is None else values * mul


def _observe_histograms(
    layers: list[Candidate],
    replay: Replay,
    maxima: dict[str, ChannelMax],
    muls: dict[str, Tensor | None],
) -> dict[str, Histogram]:
    """A second pass, for the ranges that need the smoothed input's distribution."""
    histograms = {
        layer.name: Histogram(_times(maxima[layer.name].amax, muls[layer.name]).max())
        for layer in layers
        if layer.settings.inputs.range != "max" and maxima[layer.name].amax.any()
    }

    def observe(layer: Candidate, x: Tensor, origin: Origin) -> None:
        if layer.name in histograms:
            histograms[layer.name].update(_times(_rows(layer, x, origin), muls[layer.name]))

    if histograms:
        replay(observe)
    return histograms


def _solve(
    layer: Candidate, seen: ChannelMax, mul: Tensor | None, histogram: Histogram | None
) -> QuantLayer:
    geometry, weights, inputs = layer.geometry, layer.settings.weights, layer.settings.inputs
    smoothed_max = _times(seen.amax, mul).max()
    if inputs.scaling == "static" and smoothed_max == 0:
        warn(f"{layer.name} saw only zeros in calibration, so it gets a dynamic input scale")
        inputs = inputs.model_copy(update={"scaling": "dynamic", "range": "max"})
    x_scale = input_scale(smoothed_max, histogram, inputs) if inputs.scaling == "static" else None

    weight = float_weight(layer.module, geometry)
    if mul is not None:
        weight = weight / geometry.on_columns(mul)
    w_scale = weight_scale(weight, weights)

    bias = None if layer.module.bias is None else layer.module.bias.detach().float().clone()
    if bias is not None and x_scale is not None and weights.format == inputs.format == "int8":
        # Integer runtimes hold the bias as an int32 count of input_scale * weight_scale. Put it
        # on that grid here, and keep the count in range on channels with almost no weight.
        floor = bias.abs() / x_scale / 2**30 * FORMATS["int8"].largest
        w_scale = torch.maximum(
            w_scale, spec_scale(floor if w_scale.dim() else floor.max(), weights)
        )
        bias = (bias / (x_scale * w_scale)).round() * (x_scale * w_scale)

    alpha = layer.settings.smoothing.alpha
    statistics = Statistics(
        rows=seen.rows,
        alpha=None if alpha == "none" else alpha,
        input_max=seen.amax.max().item(),
        smoothed_max=smoothed_max.item(),
    )
    tensors = {
        "weight_codes": encode(weight / geometry.on_rows(w_scale), FORMATS[weights.format]),
        "weight_scale": w_scale,
        "input_mul": mul,
        "input_scale": x_scale,
        "bias": bias,
    }
    record = LayerRecord(geometry=geometry, weights=weights, inputs=inputs, statistics=statistics)
    return build_layer(record, tensors, layer.module.weight.dtype)


def _check_weights(layers: list[Candidate]) -> None:
    for layer in layers:
        module: nn.Linear = layer.module
        for tensor in (module.weight, module.bias):
            if tensor is not None and not torch.stack(tensor.aminmax()).isfinite().all():
                raise PtqError(f"the weights of {layer.name} hold NaN or infinity")
