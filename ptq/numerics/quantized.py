"""A quantized weight, and the grid that its layer's bias has to lie on in integer runtimes."""

from typing import NamedTuple, Self

from torch import Tensor

from ptq.numerics.codes import decode, decode_finite, encode
from ptq.numerics.quantizer import Quantizer
from ptq.numerics.schemes import Scheme


class Quantized(NamedTuple):
    """It stands for `(codes - zero_point) * scale`. Only this class knows how codes are stored."""

    scheme: Scheme
    codes: Tensor
    """[out, in / groups, *kernel], with no NaN."""
    scale: Tensor
    zero_point: Tensor | None = None

    @classmethod
    def from_codes(cls, scheme: Scheme, codes: Tensor, scale: Tensor) -> Self:
        """`codes` are float32 numbers, which are rounded and put into their storage."""
        return cls(scheme, encode(codes, scheme.format).contiguous(), scale)

    def float_codes(self) -> Tensor:
        return decode(self.codes)

    def scales(self) -> Tensor:
        """The scale of each code, shaped to broadcast over them."""
        return self.scheme.spread(self.scale, self.codes.shape)

    def centered(self, values: Tensor | None = None) -> Tensor:
        """The codes, or `values` in their place, less the zero point."""
        codes = self.codes if values is None else values
        if self.zero_point is None:
            return codes
        return decode(codes) - self.scheme.spread(self.zero_point, codes.shape)

    def dequantize(self) -> Tensor:
        return decode_finite(self.centered(), self.scales())

    def factored(self) -> tuple[Tensor, Tensor]:
        """A tensor to multiply by, and the scale or scales by row that its product then needs.

        Scales that vary along a row cannot wait until after the sum, so they are applied at once.
        """
        if not self.scheme.grouped:
            return self.centered(), self.scale
        return self.dequantize(), self.scale.new_ones(())


def bias_step(scheme: Scheme, weight_scale: Tensor, inputs: Quantizer) -> Tensor | None:
    """INT8 runtimes hold a bias as an int32 count of this step. None for any other layer."""
    is_int8 = scheme.format.name == inputs.scheme.format.name == "int8"
    has_grid = is_int8 and not scheme.grouped
    return inputs.scale * weight_scale if has_grid and inputs.scale is not None else None


def on_grid(bias: Tensor, step: Tensor | None) -> Tensor:
    return bias if step is None else (bias / step).round() * step
