"""A quantized layer's codes and bias as parameters, and the way back to a quantized layer."""

from typing import Any

import torch
from torch import Tensor, nn

from ptq.layers import QuantLayer, parts_of
from ptq.layers.base import with_codes
from ptq.layers.geometry import float_weight, geometry_of, stock_class
from ptq.numerics.codes import round_, step_at
from ptq.numerics.formats import Format
from ptq.numerics.quantizer import Quantizer

_NOISE = 0.01  # about what rounding adds to an output, as a share of it
_MOST_ROUNDING = 0.1  # and the most that it changes a weight by
_REACH = 0.9


class Learner:
    """Shifts, multipliers and scales stay, so the layer remains as exportable as it was."""

    def __init__(
        self, layer: QuantLayer, original: nn.Module | None, generator: torch.Generator
    ) -> None:
        self.layer, self.parts = layer, parts_of(layer)
        self.format = self.parts.weight.scheme.format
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
        geometry, weight = self.parts.geometry, self.parts.weight
        x = _rounded(input, self.parts.inputs)
        codes = weight.centered(_StraightThrough.apply(self.weights, self.format))
        if not weight.scheme.grouped:  # cheaper, as outputs are fewer than weights
            y = geometry.apply(x, codes) * geometry.on_channels(weight.scale)
        else:
            y = geometry.apply(x, codes * weight.scales())
        if self._unit is None and y.numel():
            self._unit = _NOISE * y.detach().abs().median()
        if (bias := self._bias()) is not None:
            y = y + geometry.on_channels(bias)
        outputs = self.parts.outputs
        return (y if outputs is None else _rounded(y, outputs)).to(self.layer.float_dtype)

    @torch.no_grad()
    def quantized(self) -> QuantLayer:
        return with_codes(self.layer, self.weights, self._bias())

    def _bias(self) -> Tensor | None:
        bias = self.parts.bias
        return bias if bias is None or self._unit is None else bias + self.nudges * self._unit


def original_weight(layer: QuantLayer, original: nn.Module | None) -> Tensor | None:
    """The float weight behind the codes, unless a fold or an import has changed it."""
    geometry = layer.geometry
    if original is None or not stock_class(original) or geometry_of(original) != geometry:
        return None
    parts = parts_of(layer)
    codes = parts.weight.float_codes()
    exact = parts.inputs.transform.into_weight(float_weight(original, geometry).to(codes.device))
    rounding = exact / parts.weight.scales() - codes
    return exact if rounding.norm() <= _MOST_ROUNDING * codes.norm() else None


def _unrounded(
    layer: QuantLayer, original: nn.Module | None, fmt: Format, generator: torch.Generator
) -> Tensor:
    """Values that round to the layer's codes: the float weights where they do, else random ones.

    From the codes themselves, no weight would change until it had moved by half a step. From the
    very edge, the gradient's noise would change it, and undo what GPTQ has balanced.
    """
    codes = parts_of(layer).weight.float_codes()
    offsets = torch.rand(codes.shape, generator=generator).to(codes.device) - 0.5
    choices = [codes + offsets * step_at(codes, fmt)]
    if (exact := original_weight(layer, original)) is not None:
        choices.append(exact / parts_of(layer).weight.scales())
    values = codes
    for choice in choices:
        values = choice.where(round_(choice.clone(), fmt) == codes, values)
    return codes.lerp(values, _REACH)


def _rounded(x: Tensor, quantizer: Quantizer) -> Tensor:
    """`quantizer.fake_quantize`, with the gradient of the clamp alone."""
    exact, scale = quantizer.in_codes(x)
    return _StraightThrough.apply(exact, quantizer.scheme.format) * scale


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, fmt: Format) -> Tensor:
        return round_(values.clone(), fmt)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None
