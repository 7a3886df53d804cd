"""From what was observed and chosen to one quantized layer: scales, codes and bias."""

from dataclasses import replace
from math import prod

import torch
from torch import Tensor

from ptq.calibrate.observers import Hessian, Histogram
from ptq.calibrate.observing import Observed
from ptq.calibrate.ranges import input_scale, spec_scale, weight_scale
from ptq.calibrate.rounding import DAMPING, gptq
from ptq.calibrate.smoothing import Transform
from ptq.diagnosis import can_take, input_figures, note, relative_error
from ptq.errors import warn
from ptq.formats import FORMATS, Format, encode, fake_quantize, round_
from ptq.layers import QuantLayer, build_layer
from ptq.layers.geometry import float_weight
from ptq.layers.records import LayerRecord, Statistics
from ptq.recipe import InputSpec


def solve(
    seen: Observed,
    transform: Transform,
    histogram: Histogram | None,
    hessian: Hessian | None,
    gain: Tensor | None,
) -> QuantLayer:
    """`gain` is a later layer's multiplier, which this layer applies to its outputs."""
    layer = seen.layer
    geometry, weights = layer.geometry, layer.settings.weights
    inputs, x_scale, transform = _input_scale(seen, transform, histogram)
    mul = torch.ones_like(seen.extremes.amax) if transform.mul is None else transform.mul

    weight = float_weight(layer.module, geometry) / geometry.on_columns(mul)
    bias = None if layer.module.bias is None else layer.module.bias.detach().float().clone()
    if gain is not None:
        weight, bias = weight * geometry.on_rows(gain), None if bias is None else bias * gain
    power = None
    if weights.range == "weighted":
        unsmoothed = seen.power(transform.shift).maximum(seen.peak_power())
        power = geometry.on_columns(unsmoothed * mul.square())
    w_scale = weight_scale(weight, weights, power)

    # Integer runtimes hold the bias as an int32 count of input_scale * weight_scale. It has to
    # lie on that grid, and the count has to stay in range on channels with almost no weight.
    unit = x_scale if weights.format == inputs.format == "int8" else None
    if bias is not None and unit is not None:
        floor = bias.abs() / unit / 2**30 * FORMATS["int8"].largest
        w_scale = torch.maximum(
            w_scale, spec_scale(floor if w_scale.dim() else floor.max(), weights)
        )

    fmt, scaled = FORMATS[weights.format], weight / geometry.on_rows(w_scale)
    codes = gptq_codes(seen, transform, hessian, scaled, fmt) if hessian else round_(scaled, fmt)
    rounded = codes * geometry.on_rows(w_scale)
    offset = _bias_offset(seen, transform, weight, rounded, inputs, x_scale)
    if unit is not None:
        bias, offset = _on_grid(bias, offset, unit * w_scale, layer.module.weight.dtype)

    folded = transform.folded_into is not None
    statistics = Statistics(
        rows=seen.extremes.rows,
        input_max=seen.extremes.amax.max().item(),
        ranges_before=_quantiles(seen.extremes.amax),
        ranges_after=_quantiles(transform.ranges(seen.extremes)),
        smoothed_max=transform.largest(seen.extremes).item(),
        **{key: getattr(transform, key) for key in ("alpha", "cap", "headroom", "folded_into")},
    )
    shift = transform.shift
    tensors = {
        "weight_codes": encode(codes, fmt).contiguous(),
        "weight_scale": w_scale,
        "input_shift": shift * mul if folded and shift is not None else shift,
        "input_mul": None if folded or transform.mul is None else mul.clone(),
        "input_scale": x_scale,
        "bias": bias,
        "bias_offset": offset,
    }
    record = LayerRecord(geometry=geometry, weights=weights, inputs=inputs, statistics=statistics)
    solved = build_layer(record, tensors, layer.module.weight.dtype)
    if seen.example is not None and can_take(solved, seen.example):
        x = seen.example * geometry.on_channels(mul) if folded else seen.example
        _diagnose(solved, x, rounded.sub_(weight), seen.centre(shift), transform)
    return solved


def gptq_codes(
    seen: Observed,
    transform: Transform,
    hessian: Hessian,
    scaled: Tensor,
    fmt: Format,
    damping: float = DAMPING,
) -> Tensor:
    """For a weight that is already divided by its multiplier and its scales."""
    geometry, peaks = seen.layer.geometry, seen.peak_power()
    peaks = peaks if transform.mul is None else peaks * transform.mul.square()
    floor = peaks.repeat_interleave(prod(geometry.shape[2:])) * hessian.rows
    hessian.sum.diagonal(dim1=1, dim2=2).clamp_(min=floor.reshape(geometry.groups, -1))
    codes = gptq(geometry.grouped(scaled).flatten(2), hessian.sum, fmt, damping)
    return codes.reshape(scaled.shape)


def response(seen: Observed, weight: Tensor, x: Tensor) -> Tensor:
    """Each channel's mean output for an input that is `x` everywhere."""
    return (weight * (seen.layer.geometry.on_columns(x) * seen.coverage())).flatten(1).sum(dim=1)


def _diagnose(
    layer: QuantLayer, x: Tensor, weight_error: Tensor, centre: Tensor | None, transform: Transform
) -> None:
    """At `centre`, the bias cancels the weight's error."""
    smoothed = centred = layer._smooth(x)
    if centre is not None:
        centred = smoothed - layer.geometry.on_channels(transform(centre))
    error = relative_error(layer, layer.geometry.apply(centred, weight_error), smoothed)
    note(layer, weight_error=error, **input_figures(layer, x, x))


def _quantiles(ranges: Tensor) -> tuple[float, ...]:
    values = ranges.quantile(torch.linspace(0, 1, 13, device=ranges.device)).tolist()
    return tuple(float(f"{value:.3g}") for value in values)


def _input_scale(
    seen: Observed, transform: Transform, histogram: Histogram | None
) -> tuple[InputSpec, Tensor | None, Transform]:
    inputs, largest = seen.layer.settings.inputs, transform.largest(seen.extremes)
    if inputs.scaling == "static" and largest == 0:
        saw = "one and the same input" if seen.extremes.amax.any() else "zeros"
        warn(f"{seen.layer.name} saw only {saw} in calibration, so it gets a dynamic input scale")
        inputs = inputs.model_copy(update={"scaling": "dynamic", "range": "max"})
    if inputs.scaling == "dynamic":
        return inputs, None, transform
    scale = input_scale(largest * transform.headroom, histogram, inputs)
    if transform.shift is None:
        return inputs, scale, transform
    # After a ReLU or a gate, most values are at or near zero. Unless zero lands on a code, they
    # all get the same error, and those errors add up instead of cancelling.
    step = scale if transform.mul is None else scale / transform.mul
    aligned = fake_quantize(transform.shift, step, FORMATS[inputs.format])
    has_zero = (seen.extremes.low.amin(dim=0) <= step) & (seen.extremes.high.amax(dim=0) >= -step)
    return inputs, scale, replace(transform, shift=aligned.where(has_zero, transform.shift))


def _bias_offset(
    seen: Observed,
    transform: Transform,
    weight: Tensor,
    rounded: Tensor,
    inputs: InputSpec,
    scale: Tensor | None,
) -> Tensor | None:
    """What makes up for the shift and, with bias correction, for the output's mean error."""
    corrects = seen.layer.settings.bias_correction
    if not corrects and transform.shift is None:
        return None
    smooth = Transform(mul=transform.mul)
    if not corrects and transform.shift is not None:
        return response(seen, weight, smooth(transform.shift))
    smoothed = transform(seen.sample)
    if scale is not None:
        smoothed = fake_quantize(smoothed, scale, FORMATS[inputs.format])
    exact = response(seen, weight, smooth(seen.mean))
    return exact - response(seen, rounded, seen.shares @ smoothed)


def _on_grid(
    bias: Tensor | None, offset: Tensor | None, step: Tensor, dtype: torch.dtype
) -> tuple[Tensor | None, Tensor | None]:
    """The bias and its offset, with their sum on the grid."""
    if offset is None:
        return None if bias is None else (bias / step).round() * step, None
    stored = 0.0 if bias is None else bias.to(dtype).float()
    return bias, ((stored + offset) / step).round() * step - stored
