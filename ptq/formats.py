"""The 8-bit formats and the one convention for using them: real = code * scale.

Scales are float32, rounding is to nearest even, and every cast is clamped first.
"""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Format:
    name: str
    dtype: torch.dtype
    lowest: float
    largest: float
    mantissa_bits: int = 0
    smallest_step: float = 1.0
    """The gap between the codes around zero."""

    @property
    def is_integer(self) -> bool:
        return not self.dtype.is_floating_point


FORMATS = {
    fmt.name: fmt
    for fmt in (
        Format("e4m3fnuz", torch.float8_e4m3fnuz, -240.0, 240.0, 3, 2.0**-10),
        Format("e4m3fn", torch.float8_e4m3fn, -448.0, 448.0, 3, 2.0**-9),
        Format("e5m2", torch.float8_e5m2, -57344.0, 57344.0, 2, 2.0**-16),
        Format("e5m2fnuz", torch.float8_e5m2fnuz, -57344.0, 57344.0, 2, 2.0**-17),
        Format("int8", torch.int8, -128.0, 127.0),
    )
}

# QOp multiplies two scales, and the product has to stay a normal float32.
SMALLEST_SCALE = 2.0**-63


def encode(values: Tensor, fmt: Format) -> Tensor:
    """The nearest codes to float32 `values`. Overflow saturates; NaN stays NaN, or is 0 in int8."""
    # Unclamped, a cast overflows to NaN in the fnuz types and to infinity in e5m2.
    clamped = values.clamp(fmt.lowest, fmt.largest)
    if fmt.is_integer:
        clamped = clamped.round_().nan_to_num_(0.0)
    return clamped.to(fmt.dtype)


def decode(codes: Tensor) -> Tensor:
    """The codes' values, exactly, in float32."""
    return codes.float()


def round_(values: Tensor, fmt: Format) -> Tensor:
    """`decode(encode(values))` in place, and several times faster than the two casts on a CPU."""
    values.clamp_(fmt.lowest, fmt.largest)
    if fmt.is_integer:
        return values.round_().nan_to_num_(0.0)
    if values.device.type != "cpu" or torch.compiler.is_compiling():
        return values.to(fmt.dtype).float()
    # Adding a number whose last bit is worth one step of the format rounds to that step.
    octave = (values.view(torch.int32) & 0x7F800000).view(torch.float32)
    octave.clamp_(min=fmt.smallest_step * 2**fmt.mantissa_bits)
    large = 1.5 * 2 ** (23 - fmt.mantissa_bits)
    return values.add_(octave, alpha=large).sub_(octave, alpha=large)


def fake_quantize(values: Tensor, scale: Tensor, fmt: Format) -> Tensor:
    return round_(values / scale, fmt).mul_(scale)


def scale_for(amax: Tensor, fmt: Format, power_of_two: bool = False, margin: int = 0) -> Tensor:
    """The scale that fits magnitudes up to `amax * 2**margin` into the format."""
    # Divided by a Python number, a GPU multiplies by its reciprocal, and rounds unlike ONNX.
    scale = amax.float() / amax.new_full((), fmt.largest, dtype=torch.float32)
    scale = scale.clamp(min=SMALLEST_SCALE)
    if power_of_two:
        # Round up by carrying any mantissa bit into the exponent: log2 is not exact.
        scale = ((scale.view(torch.int32) + 0x007FFFFF) & 0x7F800000).view(torch.float32)
    return scale * 2.0**margin
