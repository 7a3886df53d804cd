"""The 8-bit formats and the one convention for using them: real = code * scale.

Scales are float32, rounding is to nearest even, and every cast is clamped first.
"""

from collections.abc import Sequence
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

# A code's bits, shifted and masked, are a float16 that is smaller by a constant factor.
_AS_FLOAT16 = {
    torch.float8_e4m3fn: (7, ~0x4000, 256.0),
    torch.float8_e4m3fnuz: (7, ~0x4000, 128.0),
    torch.float8_e5m2: (8, ~0, 1.0),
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


def decode_finite(
    codes: Tensor, scale: Tensor | None = None, scratch: Sequence[Tensor] = ()
) -> Tensor:
    """`decode(codes) * scale` for codes with no NaN, several times faster on a CPU.

    `scratch` is a flat int16 and a flat float32 buffer to work in, and to hold the result.
    """

    def converted(tensor: Tensor, dtype: torch.dtype) -> Tensor:
        if not scratch:
            return tensor.to(dtype, copy=True)
        buffer = scratch[dtype.is_floating_point]
        return buffer[: codes.numel()].view(codes.shape).copy_(tensor)

    if not codes.is_cpu or codes.dtype not in _AS_FLOAT16 or torch.compiler.is_exporting():
        values = converted(codes, torch.float32)
        return values if scale is None else values.mul_(scale)
    shift, mask, factor = _AS_FLOAT16[codes.dtype]
    bits = converted(codes.view(torch.int8), torch.int16).bitwise_left_shift_(shift)
    values = converted(bits.bitwise_and_(mask).view(torch.float16), torch.float32)
    return values.mul_(factor if scale is None else scale * factor)


def without_negative_zero(codes: Tensor) -> Tensor:
    if codes.dtype not in (torch.float8_e4m3fn, torch.float8_e5m2):
        return codes
    bits = codes.view(torch.uint8)
    return bits.masked_fill(bits == 0x80, 0).view(codes.dtype)


def as_fnuz(codes: Tensor) -> Tensor:
    """e4m3fn codes as e4m3fnuz codes of exactly half their value."""
    bits = without_negative_zero(codes).view(torch.uint8)
    return bits.masked_fill(bits & 0x7F == 0x7F, 0x80).view(torch.float8_e4m3fnuz)


def round_(values: Tensor, fmt: Format) -> Tensor:
    """`decode(encode(values))` in place, and several times faster than the two casts on a CPU."""
    values.clamp_(fmt.lowest, fmt.largest)
    if fmt.is_integer:
        return values.round_().nan_to_num_(0.0)
    if not values.is_cpu and not torch.compiler.is_compiling():
        return values.to(fmt.dtype).float()
    octave = _octave(values, fmt)
    if torch.compiler.is_compiling():  # a compiler may lack the type, or cancel the sum below
        step = octave * 2.0**-fmt.mantissa_bits
        return (values / step).round() * step
    # Adding a number whose last bit is worth one step of the format rounds to that step.
    large = 1.5 * 2 ** (23 - fmt.mantissa_bits)
    return values.add_(octave, alpha=large).sub_(octave, alpha=large)


def _octave(values: Tensor, fmt: Format) -> Tensor:
    """The power of two at or below each magnitude, and at least the format's smallest normal."""
    octave = (values.view(torch.int32) & 0x7F800000).view(torch.float32)
    return octave.clamp_(min=fmt.smallest_step * 2**fmt.mantissa_bits)


def step_at(values: Tensor, fmt: Format) -> Tensor | float:
    """The gap between the two codes around each value."""
    return 1.0 if fmt.is_integer else _octave(values, fmt) * 2.0**-fmt.mantissa_bits


def round_stochastically(values: Tensor, fmt: Format, generator: torch.Generator) -> Tensor:
    """To the code below or the one above, with the odds that make the mean exact."""
    values = values.clamp(fmt.lowest, fmt.largest)
    step = step_at(values, fmt)
    noise = torch.rand(values.shape, generator=generator, dtype=values.dtype, device=values.device)
    below = (steps := values / step).floor()
    return (below + (noise < steps - below)) * step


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
