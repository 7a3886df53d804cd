"""The GPU matmuls that take a scale for each block of codes, through torch's `scaled_mm`.

Sizes are padded with zeros. The product comes back in bfloat16, which every such kernel can give.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ptq.kernels import devices
from ptq.kernels.matmul import Bias, Operand, padded

_TERMS = 128  # the sum's length is padded to a multiple of this
_ONE = {torch.uint8: 127, torch.float8_e4m3fn: 0x38}  # the byte of a scale of 1


def block_linear(x: Operand, w: Operand, bias: Bias, dtype: torch.dtype, fast: bool) -> Tensor:
    """Here each operand's codes and scales are as stored: 4-bit codes are packed in bytes."""
    per_byte = 2 if w.codes.dtype == torch.uint8 else 1
    are_tiles, (m, width), n = w.scale.dtype == torch.float32, x.codes.shape, len(w.codes)
    more = -width % (_TERMS // per_byte)
    a, b = padded(x.codes, -m % 16, more), padded(w.codes, -n % (128 if are_tiles else 16), more)
    if per_byte == 2:
        a, b = a.view(torch.float4_e2m1fn_x2), b.view(torch.float4_e2m1fn_x2)
    scaling, swizzle = F.ScalingType, F.SwizzleType.NO_SWIZZLE
    if are_tiles:  # both sets of scales are column-major
        kinds = scaling.BlockWise1x128, scaling.BlockWise128x128
        scale_a = F.pad(x.scale.T, (0, -m % 16), value=1.0).contiguous().T
        scale_b = F.pad(w.scale, (0, -w.scale.shape[1] % 4), value=1.0).T
    else:
        kinds = (
            scaling.BlockWise1x32 if w.scale.dtype == torch.uint8 else scaling.BlockWise1x16,
        ) * 2
        groups = a.shape[1] * per_byte // (32 if w.scale.dtype == torch.uint8 else 16)
        if devices.architecture(a.device).startswith("sm"):
            swizzle = F.SwizzleType.SWIZZLE_32_4_4
        scale_a, scale_b = (
            _laid_out(scale, len(codes), groups, swizzle != F.SwizzleType.NO_SWIZZLE)
            for scale, codes in ((x.scale, a), (w.scale, b))
        )
    y = F.scaled_mm(
        a, b.T, scale_a, kinds[0], scale_b, kinds[1], swizzle, swizzle, output_dtype=torch.bfloat16
    )[:m, :n].float()
    return (y if bias is None else y.add_(bias)).to(dtype)


def _laid_out(scales: Tensor, rows: int, groups: int, swizzled: bool) -> Tensor:
    """One-byte scales for `rows` by `groups` blocks, in the order that the GPU reads them.

    NVIDIA's order has tiles of 128 rows by 4 groups, and in each it interleaves every 32nd row.
    """
    rows += -rows % 128 if swizzled else 0
    missing = (0, groups - scales.shape[1], 0, rows - len(scales))
    full = F.pad(scales.view(torch.uint8), missing, value=_ONE[scales.dtype])
    if swizzled:
        full = full.reshape(-1, 4, 32, groups // 4, 4).permute(0, 3, 2, 1, 4).flatten()
    return full.view(torch.float8_e8m0fnu if scales.dtype == torch.uint8 else scales.dtype)
