"""The formats that the scales of groups can be stored in, apart from float32.

A scale is always handled as a float32 value that its format holds exactly, and is converted only
for storage. An e4m3fn scale has too little range alone, so it is relative to a *global scale*: one
float32 number for the whole tensor.
"""

import math

import torch
from torch import Tensor

from ptq.numerics.codes import round_
from ptq.numerics.formats import FORMATS, Format

_E4M3 = FORMATS["e4m3fn"]
_EXPONENT_BITS = 0x7F800000
_SMALLEST_FP8_SCALE = 1 / (_E4M3.largest * 512)  # in vLLM's quantizer


def dtype_of(scale_format: str | None) -> torch.dtype:
    """e8m0 is stored as its byte: the exponent plus 127."""
    known = {None: torch.float32, "e8m0": torch.uint8, "e4m3fn": _E4M3.dtype}
    return known.get(scale_format) or getattr(torch, str(scale_format))


def power_of_two_above(values: Tensor) -> Tensor:
    # Carry any mantissa bit into the exponent, because log2 is not exact.
    return ((values.view(torch.int32) + 0x007FFFFF) & _EXPONENT_BITS).view(torch.float32)


def mx_scale(amax: Tensor, fmt: Format) -> Tensor:
    """The power of two that takes `amax` to the format's top octave, as compressed-tensors has it.

    A maximum within an eighth of the next power of two counts as that power.
    """
    octave = ((amax.view(torch.int32) + (1 << 21)) & _EXPONENT_BITS).view(torch.float32)
    return octave * 2.0 ** -math.floor(math.log2(fmt.largest))


def global_scale_for(amax: Tensor, fmt: Format) -> Tensor:
    """The global scale under which e4m3fn scales reach `amax`.

    It is a power of two. That costs no precision, and multiplying by it gives exactly what other
    programs get by dividing by its reciprocal.
    """
    return power_of_two_above((amax.float() / (fmt.largest * _E4M3.largest)).clamp(min=2.0**-54))


def nearest(scale: Tensor, scale_format: str | None, global_scale: Tensor | None) -> Tensor:
    """The positive values that the format holds, nearest to `scale`."""
    if scale_format is None:
        return scale
    if scale_format == "e8m0":
        return power_of_two_above(scale * 0.5**0.5)
    if global_scale is not None:
        # A group too small for any scale gets a large one, which rounds it to zeros.
        codes = round_(scale / global_scale, _E4M3)
        return codes.masked_fill_(codes == 0, 0.125).mul_(global_scale)
    info = torch.finfo(dtype := dtype_of(scale_format))
    return scale.clamp(info.smallest_normal * info.eps, info.max).to(dtype).float()


def split_for_fp8(scale: Tensor) -> tuple[Tensor, Tensor]:
    """The [rows, groups] scales of int4 codes, as e4m3fn values and one factor for each row.

    vLLM's W4A8 kernel holds them so (`convert_bf16_scales_to_fp8` in its quant_utils.py). A row's
    largest value is 56, so that any code times any value is within the range of e4m3fn.
    """
    unit = (scale.abs().amax(dim=1, keepdim=True) / _E4M3.largest).clamp(min=_SMALLEST_FP8_SCALE)
    return round_(round_(scale / unit, _E4M3) / 8, _E4M3), unit * 8


def nearest_for_fp8(scale: Tensor) -> Tensor:
    """The bfloat16 scales nearest to what `split_for_fp8` makes of these. None becomes zero."""
    values, factor = split_for_fp8(scale)
    sizes = values.abs().clamp(min=_E4M3.smallest_step) * factor
    return nearest(sizes, "bfloat16", None).copysign(scale)


def to_storage(scale: Tensor, scale_format: str | None, global_scale: Tensor | None) -> Tensor:
    if scale_format == "e8m0":
        return (scale.contiguous().view(torch.int32) >> 23).to(torch.uint8)
    return (scale if global_scale is None else scale / global_scale).to(dtype_of(scale_format))


def from_storage(stored: Tensor, global_scale: Tensor | None) -> Tensor:
    if stored.dtype == torch.uint8:
        return stored.view(torch.float8_e8m0fnu).float()
    return stored.float() if global_scale is None else stored.float() * global_scale
