"""A quantized layer's codes and bias as parameters, and the way back to a quantized layer."""

from typing import Any

import torch
from torch import Tensor, nn

from ptq.formats import FORMATS, Format, decode, encode, round_, step_at
from ptq.layers import QuantLayer, build_layer
from ptq.layers.geometry import float_weight, geometry_of, stock_class
from ptq.layers.records import TENSORS

_NOISE = 0.01  # about what rounding adds to an output, as a share of it
_MOST_ROUNDING = 0.1  # and the most that it changes a weight by
_REACH = 0.9


class Learner:
    """Shifts, multipliers and scales stay, so the layer remains as exportable as it was."""

    def __init__(
        self, layer: QuantLayer, original: nn.Module | None, generator: torch.Generator
    ) -> None:
        self.layer, self.format = layer, FORMATS[layer.record.weights.format]
        self.weights = _unrounded(layer, original, self.format, generator).requires_grad_()
        self.nudges = self.weights.new_zeros(len(self.weights), requires_grad=True)
        self._unit: Tensor | None = None

    def groups(self, rate: float) -> list[dict[str, Any]]:
        """For Adam, which moves all of a row's weights in step: the more of them, the slower."""
        step = float(step_at(self.weights.detach().abs().mean(), self.format))
        return [
            {"params": [self.weights], "lr": rate * step / self.layer.geometry.reduction**0.5},
            {"params": [self.nudges], "lr": rate},
        ]

    def forward(self, input: Tensor, qop: bool | None = None) -> Tensor:
        layer, geometry = self.layer, self.layer.geometry
        x = layer._transform(input.float())
        scale = layer._scale_of(x.detach())
        x = _rounded(x, scale, FORMATS[layer.record.inputs.format])
        codes = _StraightThrough.apply(self.weights, self.format)
        if layer.weight_zero_point is not None:
            codes = codes - geometry.on_rows(layer.weight_zero_point)
        y = geometry.apply(x, codes) * geometry.on_channels(layer.weight_scale)
        if self._unit is None and y.numel():
            self._unit = _NOISE * y.detach().abs().median()
        if (bias := self._bias()) is not None:
            y = y + geometry.on_channels(bias)
        if layer.output_scale is not None and layer.record.output_format is not None:
            scale = geometry.on_channels(layer.output_scale)
            y = _rounded(y, scale, FORMATS[layer.record.output_format])
        return y.to(layer.float_dtype)

    @torch.no_grad()
    def quantized(self) -> QuantLayer:
        return with_codes(self.layer, self.weights, self._bias())

    def _bias(self) -> Tensor | None:
        bias = self.layer._total_bias()
        return bias if bias is None or self._unit is None else bias + self.nudges * self._unit


def with_codes(layer: QuantLayer, values: Tensor, bias: Tensor | None) -> QuantLayer:
    """A copy of the layer, with these values rounded for its codes, and this whole bias."""
    tensors: dict[str, Any] = {key: getattr(layer, key) for key in (*TENSORS, "bias")}
    tensors["weight_codes"] = encode(values, FORMATS[layer.record.weights.format]).contiguous()
    if bias is not None:
        integer = layer.record.weights.format == layer.record.inputs.format == "int8"
        if integer and layer.input_scale is not None:  # integer runtimes count it on a grid
            grid = layer.input_scale * layer.weight_scale
            bias = (bias / grid).round() * grid
        if layer.bias_offset is None:
            tensors["bias"] = bias
        else:
            tensors["bias_offset"] = bias if layer.bias is None else bias - layer.bias.float()
    new = build_layer(layer.record, tensors, layer.float_dtype)
    new.qop, new.fast_accum = layer.qop, layer.fast_accum
    return new


def float_codes(layer: QuantLayer, original: nn.Module | None) -> Tensor | None:
    """The float layer's weight in units of codes, unless a fold or an import has changed it."""
    geometry = layer.geometry
    if original is None or not stock_class(original) or geometry_of(original) != geometry:
        return None
    exact = float_weight(original, geometry).to(layer.weight_codes.device)
    if layer.input_mul is not None:
        exact = exact / geometry.on_columns(layer.input_mul)
    exact = exact / geometry.on_rows(layer.weight_scale)
    codes = decode(layer.weight_codes)
    return exact if (exact - codes).norm() <= _MOST_ROUNDING * codes.norm() else None


def _unrounded(
    layer: QuantLayer, original: nn.Module | None, fmt: Format, generator: torch.Generator
) -> Tensor:
    """Values that round to the layer's codes: the float weights where they do, else random ones.

    From the codes themselves, no weight would change until it had moved by half a step. From the
    very edge, the gradient's noise would change it, and undo what GPTQ has balanced.
    """
    codes = decode(layer.weight_codes)
    offsets = torch.rand(codes.shape, generator=generator).to(codes.device) - 0.5
    choices = [codes + offsets * step_at(codes, fmt)]
    if (exact := float_codes(layer, original)) is not None:
        choices.append(exact)
    values = codes
    for choice in choices:
        values = choice.where(round_(choice.clone(), fmt) == codes, values)
    return codes.lerp(values, _REACH)


def _rounded(values: Tensor, scale: Tensor, fmt: Format) -> Tensor:
    """Its gradient is that of the clamp."""
    return _StraightThrough.apply((values / scale).clamp(fmt.lowest, fmt.largest), fmt) * scale


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, fmt: Format) -> Tensor:
        return round_(values.clone(), fmt)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None
