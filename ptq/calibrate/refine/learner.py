"""Learning a quantized layer's roundings by gradient: the parameters, and their optimizer.

Distillation trains codes and biases through the whole model. Block reconstruction trains codes and
scales through one block. In both, the forward pass rounds and the gradient passes straight through.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ptq.calibrate.walk.stand_ins import StandIn
from ptq.layers import QuantLayer, parts_of
from ptq.layers.base import with_codes
from ptq.layers.geometry import float_weight, geometry_of, stock_class
from ptq.numerics import scales
from ptq.numerics.codes import round_, round_with_gradient, step_at

# The unit of a bias's change, as a share of the median output: about the noise that rounding adds.
_NOISE = 0.01
# The largest relative difference between a float weight and its codes that rounding can explain.
_MOST_ROUNDING = {8: 0.1, 6: 0.1, 5: 0.15, 4: 0.25, 3: 0.4, 2: 0.6}  # by the codes' bits
# How far a trainable weight starts from its code, as a share of the way to its unrounded value.
_REACH = 0.9


def adam(
    groups: list[dict[str, Any]], betas: tuple[float, float], steps: int, warm_up: int = 1
) -> Callable[[], None]:
    """A function that takes one of `steps` steps. The rate warms up, then falls linearly to 0."""
    optimizer = torch.optim.Adam(groups, betas=betas, eps=1e-20, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / warm_up, 1 - step / steps)
    )

    def take_step() -> None:
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()

    return take_step


class BlockLearner:
    """One layer's codes and scales, for block reconstruction.

    `moves` are changes to the codes, in steps of their grid. `growth` is log(new scale / scale).
    """

    def __init__(self, stand_in: StandIn) -> None:
        self.stand_in, self.weight = stand_in, stand_in.parts.weight
        scheme, codes = self.weight.scheme, self.weight.float_codes()
        self.codes, self.step = codes, step_at(codes, scheme.format)
        # Start within each code, leaning towards the float weight. The codes that GPTQ has moved
        # farthest are then the first to go back, unless the gradient holds them.
        away = stand_in.exact_weight() / self.weight.scales() - self.weight.centered(codes)
        self.moves = (2 * away / self.step).tanh_().mul_(0.499)
        # Below a power of two, a float format's codes are twice as dense.
        self.moves *= torch.where(self._rounded() == codes, 1.0, 0.5)
        self.growth = torch.zeros_like(self.weight.scale)
        self.signs = self.weight.scales().sign().to(torch.int8)
        # A scale for a whole tensor may be shared with other layers, and an INT8 bias lies on a
        # grid that the scale sets. Powers of two, FP8 values and ggml's integers are too coarse.
        has_grid = stand_in.parts.bias is not None and stand_in.parts.bias_step() is not None
        is_coarse = scheme.power_of_two or scheme.via_fp8 or self.weight.fitted.stored is not None
        self.scales_move = bool(scheme.block_rows) and not (is_coarse or has_grid)

    def scale(self) -> Tensor:
        weight = self.weight
        grown = weight.scale.abs() * self.growth.exp()
        size = scales.nearest(grown, weight.scheme.scale_format, weight.global_scale)
        return size.copysign(weight.scale)

    def decode(self) -> Tensor:
        """Give the stand-in the present weight, and return it."""
        steps = self.weight.scheme.spread(self.scale(), self.weight.shape)
        self.stand_in.weight = (self.weight.centered(self._rounded()) * steps).requires_grad_()
        return self.stand_in.weight

    def take_gradient(self, gradient: Tensor) -> None:
        """Pass the weight's gradient straight through the rounding. Adam ignores its size."""
        # Under a negative scale, a larger code is a smaller weight.
        self.moves.grad = gradient * self.signs
        if self.scales_move:
            blocks = self.weight.scheme.blocks(gradient * self.stand_in.weight.detach())
            self.growth.grad = blocks.sum(dim=1).reshape(self.growth.shape)

    def applied_to(self, layer: QuantLayer) -> QuantLayer:
        return with_codes(layer, self._rounded(), None, self.scale())

    def _rounded(self) -> Tensor:
        return round_((self.moves * self.step).add_(self.codes), self.weight.scheme.format)


class Learner:
    """One layer's codes and bias, for distillation. `forward` runs in the layer's place.

    `weights` are unrounded codes, and `nudges` are changes to the bias, in multiples of `_unit`.
    Shifts, multipliers and scales stay fixed, so the layer remains as exportable as it was.
    """

    def __init__(
        self, layer: QuantLayer, original: nn.Module | None, generator: torch.Generator
    ) -> None:
        self.layer, self.parts = layer, parts_of(layer)
        self.format = self.parts.weight.scheme.format
        self.weights = _unrounded(layer, original, generator).requires_grad_()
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


def _unrounded(layer: QuantLayer, original: nn.Module | None, generator: torch.Generator) -> Tensor:
    """Starting values for the trainable weights, each of which rounds to its current code.

    They come from the float weight where that rounds to the code, and are random elsewhere.
    Starting at the code itself, no code would change until its weight had moved by half a step.
    Starting at a rounding boundary, gradient noise would flip the code and undo what GPTQ has
    balanced. So the values are pulled a little towards the codes.
    """
    weight = parts_of(layer).weight
    codes, fmt = weight.float_codes(), weight.scheme.format
    offsets = torch.rand(codes.shape, generator=generator).to(codes.device) - 0.5
    choices = [codes + offsets * step_at(codes, fmt)]
    if (exact := original_weight(layer, original)) is not None:
        choices.append(exact / weight.scales() + (codes - weight.centered(codes)))
    values = codes
    for choice in choices:
        values = choice.where(round_(choice.clone(), fmt) == codes, values)
    return codes.lerp(values, _REACH)
