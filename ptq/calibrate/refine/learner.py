"""A quantized layer's codes and bias as parameters, and the way back to a quantized layer."""

from typing import Any

import torch
from torch import Tensor, nn

from ptq.layers import QuantLayer, parts_of
from ptq.layers.base import with_codes
from ptq.layers.geometry import float_weight, geometry_of, stock_class
from ptq.numerics.codes import round_, round_with_gradient, step_at
from ptq.numerics.formats import Format

# The unit of a bias's change, as a share of the median output: about the noise that rounding adds.
_NOISE = 0.01
# The largest relative difference between a float weight and its codes that rounding can explain.
_MOST_ROUNDING = {8: 0.1, 4: 0.25}  # by the codes' bits
# How far a trainable weight starts from its code, as a share of the way to its unrounded value.
_REACH = 0.9


class Learner:
    """A trainable stand-in for one quantized layer.

    `weights` are unrounded codes, and `nudges` are changes to the bias, in multiples of `_unit`.
    Shifts, multipliers and scales stay fixed, so the layer remains as exportable as it was.
    """

    def __init__(
        self, layer: QuantLayer, original: nn.Module | None, generator: torch.Generator
    ) -> None:
        self.layer, self.parts = layer, parts_of(layer)
        self.format = self.parts.weight.scheme.format
        self.weights = _unrounded(layer, original, self.format, generator).requires_grad_()
        self.nudges = self.weights.new_zeros(len(self.weights), requires_grad=True)
        self._unit: Tensor | None = None

    def groups(self, rate: float) -> list[dict[str, Any]]:
        """The parameter groups for Adam, each with its learning rate.

        Adam moves all of a row's weights by a similar amount at once, so longer rows get a lower
        rate.
        """
        step = float(step_at(self.weights.detach().abs().mean(), self.format))
        return [
            {"params": [self.weights], "lr": rate * step / self.layer.geometry.reduction**0.5},
            {"params": [self.nudges], "lr": rate},
        ]

    def forward(self, input: Tensor, qop: bool | None = None) -> Tensor:
        geometry, weight = self.parts.geometry, self.parts.weight
        x = self.parts.inputs.straight_through(input)
        codes = weight.centered(round_with_gradient(self.weights, self.format))
        if not weight.scheme.grouped:  # scale the outputs, which are fewer than the weights
            y = geometry.apply(x, codes) * geometry.on_channels(weight.scale)
        else:
            y = geometry.apply(x, codes * weight.scales())
        if self._unit is None and y.numel():
            self._unit = _NOISE * y.detach().abs().median()
        if (bias := self._bias()) is not None:
            y = y + geometry.on_channels(bias)
        outputs = self.parts.outputs
        return (y if outputs is None else outputs.straight_through(y)).to(self.layer.float_dtype)

    @torch.no_grad()
    def quantized(self) -> QuantLayer:
        """A new quantized layer with the trained codes and bias."""
        return with_codes(self.layer, self.weights, self._bias())

    def _bias(self) -> Tensor | None:
        bias = self.parts.bias
        return bias if bias is None or self._unit is None else bias + self.nudges * self._unit


def original_weight(layer: QuantLayer, original: nn.Module | None) -> Tensor | None:
    """The float weight that the layer's codes were rounded from, with the input transform applied.

    None if `original` no longer matches the codes, as after a fold or an import.
    """
    geometry = layer.geometry
    if original is None or not stock_class(original) or geometry_of(original) != geometry:
        return None
    parts = parts_of(layer)
    codes = parts.weight.float_codes()
    exact = parts.inputs.transform.into_weight(float_weight(original, geometry).to(codes.device))
    codes, most = parts.weight.centered(codes), _MOST_ROUNDING[parts.weight.scheme.format.bits]
    return exact if (exact / parts.weight.scales() - codes).norm() <= most * codes.norm() else None


def _unrounded(
    layer: QuantLayer, original: nn.Module | None, fmt: Format, generator: torch.Generator
) -> Tensor:
    """Starting values for the trainable weights, each of which rounds to its current code.

    They come from the float weight where that rounds to the code, and are random elsewhere.
    Starting at the code itself, no code would change until its weight had moved by half a step.
    Starting at a rounding boundary, gradient noise would flip the code and undo what GPTQ has
    balanced. So the values are pulled a little towards the codes.
    """
    codes = parts_of(layer).weight.float_codes()
    offsets = torch.rand(codes.shape, generator=generator).to(codes.device) - 0.5
    choices = [codes + offsets * step_at(codes, fmt)]
    if (exact := original_weight(layer, original)) is not None:
        weight = parts_of(layer).weight
        choices.append(exact / weight.scales() + (codes - weight.centered(codes)))
    values = codes
    for choice in choices:
        values = choice.where(round_(choice.clone(), fmt) == codes, values)
    return codes.lerp(values, _REACH)
