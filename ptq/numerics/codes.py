"""Rounding to a format's codes, and reading codes back. Scales do not appear here.

Rounding is to nearest even, and every cast is clamped first.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ptq.numerics.constants import constant
from ptq.numerics.formats import NATIVE_FORMATS, Format

FORMAT_OF_DTYPE = {fmt.dtype: fmt for fmt in NATIVE_FORMATS.values()}

# A fast way to decode FP8: a code's bits, shifted and masked, read as a float16 that is the code's
# value divided by a constant factor. For each dtype: the shift, the mask and that factor.
AS_FLOAT16 = {
    torch.float8_e4m3fn: (7, ~0x4000, 256.0),
    torch.float8_e4m3fnuz: (7, ~0x4000, 128.0),
    torch.float8_e5m2: (8, ~0, 1.0),
}


def encode(values: Tensor, fmt: Format) -> Tensor:
    """The nearest codes to float32 `values`. Overflow saturates; NaN stays NaN, or is 0 in int8."""
    if fmt.is_integer or not fmt.is_native:
        return _round_clamped_(values.clamp(fmt.lowest, fmt.largest), fmt).to(fmt.dtype)
    # Unclamped, a cast overflows to NaN in the fnuz types and to infinity in e5m2.
    return values.clamp(fmt.lowest, fmt.largest).to(fmt.dtype)


def decode(codes: Tensor) -> Tensor:
    """The codes' values, exactly, in float32."""
    return codes.float()


def decode_finite(
    codes: Tensor, scale: Tensor | None = None, scratch: Sequence[Tensor] = ()
) -> Tensor:
    """`decode(codes) * scale` for codes with no NaN, several times faster on a CPU.

    `scratch`, if given, is a flat int16 buffer and a flat float32 buffer to work in. The result is
    then a view of the float32 buffer.
    """

    def converted(tensor: Tensor, dtype: torch.dtype) -> Tensor:
        if not scratch:
            return tensor.to(dtype, copy=True)
        buffer = scratch[dtype.is_floating_point]
        return buffer[: codes.numel()].view(codes.shape).copy_(tensor)

    if not codes.is_cpu or codes.dtype not in AS_FLOAT16 or torch.compiler.is_exporting():
        values = converted(codes, torch.float32)
        return values if scale is None else values.mul_(scale)
    shift, mask, factor = AS_FLOAT16[codes.dtype]
    bits = converted(codes.view(torch.int8), torch.int16).bitwise_left_shift_(shift)
    values = converted(bits.bitwise_and_(mask).view(torch.float16), torch.float32)
    return values.mul_(factor if scale is None else scale * factor)


def without_negative_zero(codes: Tensor) -> Tensor:
    """The codes with -0 replaced by +0. The byte of -0, 0x80, means NaN in the fnuz formats."""
    if codes.dtype not in (torch.float8_e4m3fn, torch.float8_e5m2):
        return codes
    bits = codes.view(torch.uint8)
    return bits.masked_fill(bits == 0x80, 0).view(codes.dtype)


def as_fnuz(codes: Tensor) -> Tensor:
    """e4m3fn codes as e4m3fnuz codes of exactly half their value."""
    bits = without_negative_zero(codes).view(torch.uint8)
    return bits.masked_fill(bits & 0x7F == 0x7F, 0x80).view(torch.float8_e4m3fnuz)


def round_(values: Tensor, fmt: Format) -> Tensor:
    """`decode(encode(values))`, several times faster on a CPU. It overwrites `values`.

    Use the returned tensor: on some paths, `values` itself is only clamped.
    """
    return _round_clamped_(values.clamp_(fmt.lowest, fmt.largest), fmt)


def _round_clamped_(values: Tensor, fmt: Format) -> Tensor:
    if fmt.bits == 32:
        return values
    if fmt.is_integer:
        return values.round_().nan_to_num_(0.0)
    if fmt.is_table:
        return constant(fmt.rising_levels, values)[nearest_level(values, fmt)]
    if not values.is_cpu and not torch.compiler.is_compiling() and fmt.is_native:
        return values.to(fmt.dtype).float()
    octave = _octave(values, fmt)
    # A compiler may lack the FP8 dtype, or optimize away the add and subtract below.
    if torch.compiler.is_compiling():
        step = octave * (1 / fmt.steps_per_octave)
        return (values / step).round() * step
    # Add a number so large that its last float32 bit is worth one step of the format. The addition
    # rounds the value to that step, and the subtraction removes the number again.
    large = 1.5 * 2**23 / fmt.steps_per_octave
    return values.add_(octave, alpha=large).sub_(octave, alpha=large)


def nearest_level(values: Tensor, fmt: Format) -> Tensor:
    """The rank of each value's nearest level, among `fmt.rising_levels`."""
    levels = constant(fmt.rising_levels, values)
    return torch.bucketize(values.contiguous(), (levels[1:] + levels[:-1]) / 2, out_int32=True)


def _octave(values: Tensor, fmt: Format) -> Tensor:
    """The power of two at or below each magnitude, and at least the format's smallest normal."""
    octave = (values.view(torch.int32) & 0x7F800000).view(torch.float32)
    return octave.clamp_(min=fmt.smallest_normal)


def step_at(values: Tensor, fmt: Format) -> Tensor | float:
    """The gap between the two codes around each value."""
    if fmt.is_table:  # the narrower of the two gaps beside the nearest level
        gaps = constant([-torch.inf, *fmt.rising_levels, torch.inf], values).diff()
        return torch.minimum(gaps[1:], gaps[:-1])[nearest_level(values, fmt)]
    return 1.0 if fmt.is_integer else _octave(values, fmt) * (1 / fmt.steps_per_octave)


def round_stochastically(values: Tensor, fmt: Format, generator: torch.Generator) -> Tensor:
    """Round each value up or down to a code at random, so that the result is right on average."""
    values = values.clamp(fmt.lowest, fmt.largest)
    step = step_at(values, fmt)
    noise = torch.rand(values.shape, generator=generator, dtype=values.dtype, device=values.device)
    below = (steps := values / step).floor()
    return (below + (noise < steps - below)) * step


def round_with_gradient(values: Tensor, fmt: Format) -> Tensor:
    """The nearest codes as float32 numbers, with a gradient as if nothing had been rounded."""
    return _StraightThrough.apply(values, fmt)


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, fmt: Format) -> Tensor:
        return round_(values.clone(), fmt)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None
