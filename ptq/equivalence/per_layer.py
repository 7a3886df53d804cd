"""Check 1: on the same real input, QDQ and QOp use the same codes and match a float64 reference."""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from ptq import kernels
from ptq.equivalence.verdict import Findings
from ptq.errors import PtqError
from ptq.execution.batches import Batch, call
from ptq.layers import QuantLayer, parts_of
from ptq.layers.experts import Experts, experts_in
from ptq.layers.swap import forwards_replaced
from ptq.numerics.formats import Format

# FP8 tensor cores keep about 14 bits of a partial sum. Without fast accumulation, they hand it
# over to float32 every 128 terms.
_HARDWARE_TOLERANCE = 2.0**-10
_ROWS_FOR_IDLE_EXPERTS = 16


def check_layers(
    model: nn.Module, layers: Mapping[str, QuantLayer], batch: Batch, findings: Findings
) -> set[str]:
    """Returns the names of the layers that the batch reached."""
    reached = set()

    def forward(name: str, layer: QuantLayer, x: Tensor) -> Tensor:
        if not x.numel():
            return layer.qdq_forward(x)
        if not x.isfinite().all():
            raise PtqError(f"cannot verify: the input of {name} holds NaN or infinity")
        reached.add(name)
        return _check_layer(name, layer, x, findings)

    with forwards_replaced(layers, forward), ExitStack() as hooks:
        for experts in experts_in(model).values():
            hooks.enter_context(experts.register_forward_pre_hook(_run_idle, with_kwargs=True))
        call(model, batch)
    return reached


def _run_idle(experts: Experts, args: Any, kwargs: Any) -> None:
    """Run the experts that get no token on some of the others' tokens, so that all are checked."""
    routes = experts.routes(*args, **kwargs)
    for index, chosen in enumerate(routes.chosen):
        if not chosen.any():
            experts.expert(index, routes.all_tokens(index)[-_ROWS_FOR_IDLE_EXPERTS:])


def _check_layer(name: str, layer: QuantLayer, x: Tensor, findings: Findings) -> Tensor:
    outputs = {"qdq": layer.qdq_forward(x), "qop": layer.qop_forward(x)}
    parts, geometry = parts_of(layer), layer.geometry
    scheme, (smoothed, scale) = parts.inputs.scheme, parts.inputs.prepare(x)
    codes = _nearest_code(smoothed / scale, scheme.format)
    for used in (scheme.round(smoothed, scale), scheme.encode(smoothed, scale)):
        findings.add(name, "codes", (used.double() != codes).double().mean().item(), 0.0)

    if scheme.grouped:  # its scales cannot be applied after the sum
        codes, scale = codes * scale, scale.new_ones(())
    weight = parts.weight.centered().double().mul_(parts.weight.scales())
    terms = (
        geometry.on_channels(t.double()) for t in (layer.bias, layer.bias_offset) if t is not None
    )
    bias = sum(terms, weight.new_zeros(()))
    reference = geometry.apply(codes, weight) * scale + bias
    # Rounding error grows with the terms' magnitudes, however much the terms then cancel.
    magnitude = (
        geometry.apply(codes.abs().float(), weight.abs_().float()).double() * scale + bias.abs()
    )

    for check, output in outputs.items():
        tolerance = (8 + 4 * math.sqrt(geometry.reduction)) * 2.0**-23
        slack, detail = 0.0 * bias, ""
        if check == "qop":
            kernel, reason = parts.kernel()
            detail = f"{kernel}: {reason}"
            if kernel == kernels.SCALED_MM:
                handovers = max(1, layer.fast_accum * geometry.reduction / 128)
                tolerance += _HARDWARE_TOLERANCE * handovers
                slack = bias.abs() * torch.finfo(output.dtype).eps  # it takes the bias in that type
            elif kernel == kernels.BLOCK_MM:
                tolerance += _HARDWARE_TOLERANCE
                slack = (reference - bias).abs() * 2.0**-8  # its product comes in bfloat16
            elif kernel in (kernels.TRITON_CONV, kernels.TRITON_BLOCKS):
                tolerance += 0 if scheme.format.is_integer else _HARDWARE_TOLERANCE
        error = _error(layer, output, reference, magnitude, tolerance, slack)
        findings.add(name, check, error, tolerance, detail)
    return outputs["qdq"]


def _error(
    layer: QuantLayer,
    output: Tensor,
    reference: Tensor,
    magnitude: Tensor,
    tolerance: float,
    slack: Tensor,
) -> float:
    """The largest error as a share of the magnitude, beyond rounding to the output's type."""
    if output.shape != reference.shape or output.dtype != layer.float_dtype:
        return math.inf
    low = high = reference
    if layer.output_scale is not None:  # the result may lie on either side of a rounding tie
        reach = magnitude * tolerance
        finish = parts_of(layer).finish
        low, high = (finish(reference + s, reference.dtype) for s in (-reach, reach))
    info, found = torch.finfo(output.dtype), output.double()
    distance = (found - found.clamp(low, high)).abs()
    excess = distance - slack - info.eps * (reference.abs() + info.smallest_normal)
    return torch.where(excess <= 0, 0, excess / magnitude).max().item()


def _nearest_code(values: Tensor, fmt: Format) -> Tensor:
    """Round to the format in float64 arithmetic, sharing nothing with the cast under test."""
    values = values.double().clamp(fmt.lowest, fmt.largest)
    if fmt.bits == 32:
        return values
    if fmt.is_integer:
        return values.round()
    smallest_normal, steps = _grid(fmt)
    exponent = values.abs().clamp(min=smallest_normal).view(torch.int64) & (0x7FF << 52)
    step = exponent.view(torch.float64) / steps
    return (values / step).round() * step


@cache
def _grid(fmt: Format) -> tuple[float, int]:
    """An FP8 format's smallest normal value and its steps to the octave, read off its codes."""
    if not fmt.is_native:  # no dtype has just its codes
        return fmt.smallest_normal, fmt.steps_per_octave
    values = torch.arange(128, dtype=torch.uint8).view(fmt.dtype).double()
    steps = int(((values >= 1) & (values < 2)).sum())
    return values[steps].item(), steps
