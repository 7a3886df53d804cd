"""Check 1: on the same real input, QDQ and QOp use the same codes and match a float64 reference."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor, nn

from ptq import kernels
from ptq.equivalence.verdict import Findings
from ptq.errors import PtqError
from ptq.formats import FORMATS, Format
from ptq.layers import QuantLayer
from ptq.running.batches import Batch, call
from ptq.running.patching import patched

# FP8 tensor cores keep about 14 bits of a partial sum. Without fast accumulation, they hand it
# over to float32 every 128 terms.
_HARDWARE_TOLERANCE = 2.0**-10


def check_layers(
    model: nn.Module, layers: Mapping[str, QuantLayer], batch: Batch, findings: Findings
) -> set[str]:
    """Returns the names of the layers that the batch reached."""
    reached = set()

    def checked(name: str, layer: QuantLayer) -> tuple[QuantLayer, object]:
        def forward(input: Tensor, qop: bool | None = None) -> Tensor:
            if not input.numel():
                return layer.qdq_forward(input)
            if not input.isfinite().all():
                raise PtqError(f"cannot verify: the input of {name} holds NaN or infinity")
            reached.add(name)
            return _check_layer(name, layer, input, findings)

        return layer, forward

    with patched("forward", [checked(name, layer) for name, layer in layers.items()]):  # type: ignore[misc]
        call(model, batch)
    return reached


def _check_layer(name: str, layer: QuantLayer, x: Tensor, findings: Findings) -> Tensor:
    with _spied_on(layer) as used:
        outputs = {"qdq": layer.qdq_forward(x), "qop": layer.qop_forward(x)}
    smoothed = layer._smooth(x)
    scale = layer._scale_of(smoothed)
    codes = _nearest_code(smoothed / scale, FORMATS[layer.record.inputs.format])
    differing = max(((c.double() != codes).double().mean().item() for c in used), default=1.0)
    findings.add(name, "codes", differing, 0.0)

    geometry = layer.geometry
    weight = layer.weight_codes.double()
    if layer.weight_zero_point is not None:
        weight = weight - geometry.on_rows(layer.weight_zero_point.double())
    rescale = scale.double() * geometry.on_channels(layer.weight_scale.double())
    parts = [
        geometry.on_channels(t.double()) for t in (layer.bias, layer.bias_offset) if t is not None
    ]
    bias = sum(parts, rescale.new_zeros(()))
    reference = geometry.apply(codes, weight) * rescale + bias
    # Rounding error grows with the terms' magnitudes, however much the terms then cancel.
    magnitude = geometry.apply(codes.abs().float(), weight.abs().float()) * rescale + bias.abs()

    for check, output in outputs.items():
        tolerance = (8 + 4 * math.sqrt(geometry.reduction)) * 2.0**-23
        slack, detail = 0.0 * bias, ""
        if check == "qop":
            kernel, reason = layer._path()
            detail = f"{kernel}: {reason}"
            if kernel == kernels.SCALED_MM:
                tolerance += _HARDWARE_TOLERANCE * max(
                    1, layer.fast_accum * geometry.reduction / 128
                )
                slack = bias.abs() * torch.finfo(output.dtype).eps  # it takes the bias in that type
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
        low, high = (layer._quantize_output(reference + s).double() for s in (-reach, reach))
    info, found = torch.finfo(output.dtype), output.double()
    distance = (found - found.clamp(low, high)).abs()
    excess = distance - slack - info.eps * (reference.abs() + info.smallest_normal)
    return torch.where(excess <= 0, 0, excess / magnitude).max().item()


@contextmanager
def _spied_on(layer: QuantLayer) -> Iterator[list[Tensor]]:
    """Collect the codes that the layer's forwards use."""
    used, quantize = [], layer._quantize_input

    def spy(x: Tensor, encoded: bool = False) -> tuple[Tensor, Tensor]:
        codes, scale = quantize(x, encoded)
        used.append(codes.clone())
        return codes, scale

    with patched("_quantize_input", [(layer, spy)]):
        yield used


def _nearest_code(values: Tensor, fmt: Format) -> Tensor:
    """Round to the format in float64 arithmetic, sharing nothing with the cast under test."""
    values = values.double().clamp(fmt.lowest, fmt.largest)
    if fmt.is_integer:
        return values.round()
    smallest_normal, steps = _grid(fmt)
    exponent = values.abs().clamp(min=smallest_normal).view(torch.int64) & (0x7FF << 52)
    step = exponent.view(torch.float64) / steps
    return (values / step).round() * step


@cache
def _grid(fmt: Format) -> tuple[float, int]:
    """An FP8 format's smallest normal value and its steps to the octave, read off its codes."""
    values = torch.arange(128, dtype=torch.uint8).view(fmt.dtype).double()
    steps = int(((values >= 1) & (values < 2)).sum())
    return values[steps].item(), steps
