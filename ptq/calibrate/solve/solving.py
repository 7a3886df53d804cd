"""From what was observed and chosen to one quantized layer: scales, codes and bias."""

from functools import partial
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from ptq.calibrate.layer_progress import LayerProgress
from ptq.calibrate.observe.observers import Hessian
from ptq.calibrate.observe.statistics import InputStats
from ptq.calibrate.solve.ranges import global_weight_scale, input_scale, weight_scales
from ptq.calibrate.solve.rounding import DAMPING, Grid, drift_corrected, gptq
from ptq.calibrate.solve.sampled import sampled_gptq, suits_sampling
from ptq.calibrate.transform.smoothing import InputPlan
from ptq.errors import warn
from ptq.kernels import fake_quantized
from ptq.layers import QuantLayer, build_layer, parts_of
from ptq.layers.base import weight_tensors
from ptq.layers.geometry import float_weight
from ptq.layers.records import LayerRecord, Statistics, scheme_of
from ptq.measure.diagnosis import can_take, input_figures, note, relative_error
from ptq.numerics.quantized import Quantized, bias_step, on_grid
from ptq.numerics.quantizer import InputTransform, Quantizer, on_columns
from ptq.numerics.schemes import Scales
from ptq.recipe import InputSpec

# The share of the Hessian's diagonal that is added to it. It is large because a close fit to the
# calibration rows would hide from later layers the drift that other data will have.
_SEQUENTIAL_DAMPING = 0.3


class FusedScales(NamedTuple):
    """The scales that a layer has in common with the layers that a server fuses it with."""

    inputs: Tensor | None = None
    weight: Tensor | None = None


def own_scales(progress: LayerProgress) -> FusedScales:
    """What the layer would choose alone, for each scale that it has to share."""
    layer, spec, scale = progress.candidate, progress.candidate.settings.weights, None
    inputs = input_quantizer(progress, None)
    if layer.weight_group and (spec.granularity == "tensor" or scheme_of(spec).has_global_scale):
        exact, bias = _float_parameters(progress, inputs)
        if (scale := global_weight_scale(exact, spec)) is None:
            scale = _fitted_scales(progress.stats, exact, bias, inputs, None).scale
    return FusedScales(inputs.global_scale if inputs.scale is None else inputs.scale, scale)


def solve(progress: LayerProgress) -> QuantLayer:
    """Build one quantized layer from its statistics, its plan and its input quantizer."""
    stats, plan, inputs = progress.stats, progress.plan, progress.inputs
    module, geometry = stats.candidate.module, stats.candidate.geometry
    spec = _input_spec(stats, plan)
    shift, mul, _ = transform = inputs.transform
    exact, bias = _float_parameters(progress, inputs)
    weight = _rounded(progress, exact, bias)
    rounded = weight.dequantize()
    offset = _bias_offset(stats, inputs, exact, rounded)
    if (step := bias_step(weight.scheme, weight.scale, inputs)) is not None:
        if offset is not None:  # bias + offset has to lie on the grid
            stored = 0.0 if bias is None else bias.to(module.weight.dtype).float()
            offset = on_grid(stored + offset, step) - stored
        elif bias is not None and stats.candidate.served_in in (None, module.weight.dtype):
            bias = on_grid(bias, step)
    if bias is not None and progress.output_mul is not None and stats.candidate.served_in:
        bias = bias.to(stats.candidate.served_in)  # the fold was chosen so that this loses nothing

    # A folded multiplier has been applied by the time that the input reaches the layer.
    arrives = InputTransform(mul=mul if plan.folded_into else None)
    tensors = {
        **weight_tensors(weight),
        "input_shift": None if shift is None else arrives(shift),
        "input_mul": None if plan.folded_into or mul is None else mul.clone(),
        "input_scale": inputs.scale,
        "input_global_scale": inputs.global_scale,
        "bias": bias,
        "bias_offset": offset,
    }
    record = LayerRecord(
        geometry=geometry,
        weights=stats.candidate.settings.weights,
        inputs=spec,
        statistics=_statistics(stats, plan, transform),
    )
    layer = build_layer(record, tensors, module.weight.dtype)
    if stats.example is not None and can_take(layer, stats.example):
        centre = None if (raw := stats.centre(shift)) is None else transform(raw)
        _diagnose(layer, arrives(stats.example, geometry.spatial), rounded.sub_(exact), centre)
    return layer


def _rounded(progress: LayerProgress, weight: Tensor, bias: Tensor | None) -> Quantized:
    """Correct the weight for its input's drift, choose its scales, and round it."""
    stats, inputs, shared_scale = progress.stats, progress.inputs, progress.shared_weight_scale
    spec, transform = stats.candidate.settings.weights, inputs.transform
    hessian, progress.hessian = progress.hessian, None  # they are large, so each is freed at once
    if hessian is not None:
        total, plain = floored_hessian(hessian, stats, transform), transform.rotated(weight)
        if (missing := hessian.missing(plain)) is not None:
            corrected = drift_corrected(plain, total[0], missing, _SEQUENTIAL_DAMPING)
            weight = transform.rotated(corrected)
    scheme, fitted = scheme_of(spec), _fitted_scales(stats, weight, bias, inputs, shared_scale)
    grid = partial(Grid.of, weight, scheme, fitted, spec.limit_pairs and weight.dim() == 2)
    if hessian is not None:
        damping = _SEQUENTIAL_DAMPING if spec.sequential else DAMPING
        total, of_outputs = rotated_hessian(total, transform), _output_hessian(progress)
        codes = gptq(weight, total, grid(), damping, of_outputs)
    elif spec.rounding == "sampled" and suits_sampling(stats):
        codes = sampled_gptq(weight, stats, transform, grid())
    else:
        codes = scheme.round_weight(weight, fitted)
    return Quantized.from_codes(scheme, codes, fitted)


def _output_hessian(progress: LayerProgress) -> Tensor | None:
    """The one of the quantized layer, whose outputs may be multiples of the float layer's."""
    hessian, mul = progress.output_hessian, progress.output_mul
    if hessian is None or mul is None:
        return hessian
    mul = mul.reshape(len(hessian), -1)
    return hessian / mul[:, :, None] / mul[:, None, :]


def rotated_hessian(hessian: Tensor, transform: InputTransform) -> Tensor:
    """A Hessian is summed before the input's rotation. This is the one after it."""
    return transform.rotated(transform.rotated(hessian).mT).mT


def _float_parameters(progress: LayerProgress, inputs: Quantizer) -> tuple[Tensor, Tensor | None]:
    """The float weight and bias that the quantized layer has to stand for."""
    module, geometry = progress.candidate.module, progress.candidate.geometry
    weight = inputs.transform.into_weight(float_weight(module, geometry))
    bias = None if module.bias is None else module.bias.detach().float().clone()
    if (mul := progress.output_mul) is None:
        return weight, bias
    return weight * geometry.on_rows(mul), None if bias is None else bias * mul


def floored_hessian(hessian: Hessian, stats: InputStats, transform: InputTransform) -> Tensor:
    """The Hessian's sum, with its diagonal raised in place to at least `InputStats.peak_power`."""
    geometry, peaks = stats.candidate.geometry, transform.unrotated().on_power(stats.peak_power())
    floor = peaks.repeat_interleave(prod(geometry.shape[2:])) * hessian.rows
    hessian.sum.diagonal(dim1=1, dim2=2).clamp_(min=floor.reshape(geometry.groups, -1))
    return hessian.sum


def mean_output(stats: InputStats, weight: Tensor, x: Tensor) -> Tensor:
    """Each output channel's mean, without bias, when `weight` gets `x` at every position."""
    return (weight * (on_columns(x, weight.shape) * stats.coverage())).flatten(1).sum(dim=1)


def _input_spec(stats: InputStats, plan: InputPlan) -> InputSpec:
    """The recipe's input settings, made dynamic if the transformed input was always zero."""
    spec = stats.candidate.settings.inputs
    if spec.scaling == "dynamic" or stats.extremes.after(plan.transform).any():
        return spec
    saw = "one and the same input" if stats.extremes.amax.any() else "zeros"
    warn(f"{stats.candidate.name} saw only {saw} in calibration, so it gets a dynamic input scale")
    return spec.model_copy(update={"scaling": "dynamic", "range": "max"})


def input_quantizer(progress: LayerProgress, scale: Tensor | None) -> Quantizer:
    """The layer's input quantizer. `scale` is `FusedScales.inputs`."""
    stats, plan = progress.stats, progress.plan
    spec = _input_spec(stats, plan)
    scheme, (shift, mul, _) = scheme_of(spec), plan.transform
    amax = stats.extremes.after(plan.transform).max()
    if spec.scaling == "dynamic":
        scale = scheme.global_scale_for(amax) if scale is None else scale
        return Quantizer(scheme, None, plan.transform, global_scale=scale)
    if scale is None:
        scale = input_scale(amax * plan.headroom, progress.histogram, spec)
    if shift is not None:
        # After a ReLU or a gate, most values are at or near zero. Unless zero lands on a code,
        # they all get the same error, and those errors add up instead of cancelling.
        step, ends = scale if mul is None else scale / mul, stats.extremes
        has_zero = (ends.low.amin(dim=0) <= step) & (ends.high.amax(dim=0) >= -step)
        shift = scheme.fake_quantize(shift, step).where(has_zero, shift)
    return Quantizer(scheme, scale, InputTransform(shift, mul))


def _fitted_scales(
    stats: InputStats, exact: Tensor, bias: Tensor | None, inputs: Quantizer, shared: Tensor | None
) -> Scales:
    spec, power = stats.candidate.settings.weights, None
    if (scheme := scheme_of(spec)).has_global_scale:
        shared = global_weight_scale(exact, spec) if shared is None else shared
    elif shared is not None:
        return Scales(shared)
    if spec.range == "weighted":
        power = stats.power(inputs.transform.shift).maximum(stats.peak_power())
        power = on_columns(inputs.transform.on_power(power), exact.shape)
    scale, *_ = found = weight_scales(exact, spec, power, shared)
    if bias is not None and (unit := bias_step(scheme, scale.new_ones(()), inputs)) is not None:
        # The bias has to fit an int32 count of steps, even on a channel with almost no weight.
        floor = bias.abs() / unit / 2**30 * scheme.format.largest
        scale = torch.maximum(scale, scheme.scale_for(floor if scale.dim() else floor.max()))
    return found._replace(scale=scale)


def _bias_offset(
    stats: InputStats, inputs: Quantizer, exact: Tensor, rounded: Tensor
) -> Tensor | None:
    """What to add to the bias to undo the shift and, with bias correction, the mean error."""
    shift, multiplied = inputs.transform.shift, inputs.transform._replace(shift=None)
    if not stats.candidate.settings.bias_correction:
        return None if shift is None else mean_output(stats, exact, multiplied(shift))
    is_static = inputs.scale is not None
    sample = fake_quantized(inputs, stats.sample) if is_static else inputs.transform(stats.sample)
    wanted = mean_output(stats, exact, multiplied(stats.mean))
    return wanted - mean_output(stats, rounded, stats.row_weights @ sample)


def _statistics(stats: InputStats, plan: InputPlan, transform: InputTransform) -> Statistics:
    before, after = stats.extremes.amax, stats.extremes.after(transform)
    return Statistics(
        rows=stats.extremes.rows,
        input_max=before.max().item(),
        smoothed_max=after.max().item(),
        ranges_before=_quantiles(before),
        ranges_after=_quantiles(after),
        first_sibling=stats.first_sibling,
        **{key: getattr(plan, key) for key in ("alpha", "cap", "headroom", "folded_into")},
    )


def _quantiles(ranges: Tensor) -> tuple[float, ...]:
    values = ranges.quantile(torch.linspace(0, 1, 13, device=ranges.device)).tolist()
    return tuple(float(f"{value:.3g}") for value in values)


def _diagnose(layer: QuantLayer, x: Tensor, weight_error: Tensor, centre: Tensor | None) -> None:
    """Record the layer's errors on the example input `x` in its statistics.

    The weight's error is measured about `centre`, the input for which the bias cancels it.
    """
    smoothed = parts_of(layer).inputs.transform(x, layer.geometry.spatial)
    centred = smoothed if centre is None else smoothed - layer.geometry.on_channels(centre)
    error = relative_error(layer, layer.geometry.apply(centred, weight_error), smoothed)
    note(layer, weight_error=error, **input_figures(layer, x, x))
