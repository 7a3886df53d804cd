"""A quantized weight, and the grid that its layer's bias has to lie on in integer runtimes."""

from typing import NamedTuple, Self

from torch import Tensor

from ptq.numerics.codes import decode, decode_finite, encode
from ptq.numerics.quantizer import Quantizer
from ptq.numerics.schemes import Scheme


class Quantized(NamedTuple):
    """A quantized weight, whose real values are `(codes - zero_point) * scale`.

    Only this class knows how the codes are stored.
    """

    scheme: Scheme
    codes: Tensor
    """[out, in / groups, *kernel], with no NaN."""
    scale: Tensor
    zero_point: Tensor | None = None

    @classmethod
    def from_codes(cls, scheme: Scheme, codes: Tensor, scale: Tensor) -> Self:
        """Build a weight from codes given as float32 numbers, which are rounded and stored."""
        return cls(scheme, encode(codes, scheme.format).contiguous(), scale)

    def float_codes(self) -> Tensor:
        return decode(self.codes)

    def scales(self) -> Tensor:
        """The scale of each code, shaped to broadcast over them."""
        return self.scheme.spread(self.scale, self.codes.shape)

    def centered(self, values: Tensor | None = None) -> Tensor:
        """The codes minus the zero point, if any. `values` replaces the stored codes if given."""
        codes = self.codes if values is None else values
        if self.zero_point is None:
            return codes
        return decode(codes) - self.scheme.spread(self.zero_point, codes.shape)

    def dequantize(self) -> Tensor:
        return decode_finite(self.centered(), self.scales())

    def factored(self) -> tuple[Tensor, Tensor]:
        """Split the weight into a matmul operand and a scale to apply to the matmul's result.

        Usually these are the centered codes and the scale of the tensor or of each row. Group
        scales vary along a row and cannot be applied after the sum, so a grouped weight is
        dequantized here, and its scale is 1.
        """
        if not self.scheme.grouped:
            return self.centered(), self.scale
        return self.dequantize(), self.scale.new_ones(())


def bias_step(scheme: Scheme, weight_scale: Tensor, inputs: Quantizer) -> Tensor | None:
    """The scale of the int32 bias in INT8 runtimes: the input scale times the weight scale.

    None unless the weight and the input are both int8, with a static input scale and no groups.
    """
    is_int8 = scheme.format.name == inputs.scheme.format.name == "int8"
    has_grid = is_int8 and not scheme.grouped
    return inputs.scale * weight_scale if has_grid and inputs.scale is not None else None


def on_grid(bias: Tensor, step: Tensor | None) -> Tensor:
    """The bias rounded to a multiple of `step`, or unchanged if `step` is None."""
    return bias if step is None else (bias / step).round() * step
