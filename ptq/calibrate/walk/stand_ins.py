"""Running a block with some of its layers quantized, while the model itself stays in float."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager

from torch import Tensor, nn

from ptq.calibrate.transform.folded import Folded
from ptq.execution.patching import patched
from ptq.execution.spool import Spool
from ptq.layers import QuantLayer, parts_of
from ptq.layers.geometry import float_weight
from ptq.numerics.quantizer import InputTransform


class StandIn:
    """A quantized layer as a forward for the float layer that it will replace.

    Folds reach the model only once calibration succeeds. So this applies the multiplier that the
    layer expects in its input, and takes out the one that it leaves in its output.
    """

    def __init__(self, layer: QuantLayer, module: nn.Module, folded: Folded) -> None:
        self.module, self.parts = module, parts_of(layer)
        self.weight = self.parts.weight.dequantize()
        """Decoded once. Tuning replaces it."""
        self._mul = folded.input_muls.get(module)
        self._output_mul = folded.output_muls.get(module)

    def exact_weight(self) -> Tensor:
        """The float layer's weight in the quantized layer's terms."""
        geometry, weight = self.parts.geometry, float_weight(self.module, self.parts.geometry)
        weight = InputTransform(mul=self._mul).into_weight(weight)
        weight = self.parts.inputs.transform.into_weight(weight)
        factors = self._output_mul
        return weight if factors is None else weight * geometry.on_rows(factors)

    def __call__(self, input: Tensor) -> Tensor:
        geometry, inputs, bias = self.parts.geometry, self.parts.inputs, self.parts.bias
        x = input if self._mul is None else input * geometry.on_channels(self._mul)
        x = inputs.straight_through(x) if x.requires_grad else inputs.fake_quantize(x)
        y = geometry.apply(x, self.weight)
        y = y if bias is None else y + geometry.on_channels(bias)
        if self._output_mul is not None:
            y = y / geometry.on_channels(self._output_mul)
        return y.to(input.dtype)


def computed_once(
    stand_in: StandIn, batch: Callable[[], int], outputs: Spool
) -> Callable[..., Tensor]:
    """The stand-in of a layer that runs once in a batch, with each batch's output remembered."""
    places: dict[int, int] = {}

    def forward(input: Tensor) -> Tensor:
        if batch() in places:
            return outputs[places[batch()]]
        places[batch()] = len(outputs)
        outputs.append(output := stand_in(input))
        return output

    return forward


def standing_in(stand_ins: Iterable[StandIn]) -> AbstractContextManager[None]:
    return patched("forward", [(each.module, each) for each in stand_ins])
