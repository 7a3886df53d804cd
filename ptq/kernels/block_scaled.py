"""The GPU matmuls that take a scale for each block of codes, through torch's `scaled_mm`.

Sizes are padded with zeros. The product comes back in bfloat16, which every such kernel can give.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ptq.kernels import devices
from ptq.kernels.operands import padded
from ptq.numerics.quantized import Quantized

_TERMS = 128  # the sum's length is padded to a multiple of this
_ONE = {torch.uint8: 127, torch.float8_e4m3fn: 0x38}  # the byte of a scale of 1


def block_product(x: Quantized, w: Quantized) -> Tensor:
    """`x @ w.T` in float32, without their global scales. Both are in the same block format."""
    per_byte, are_tiles = 8 // w.scheme.format.bits, w.scheme.block_rows != 1
    (m, width), n = x.codes.shape, len(w.codes)
    more = -width % (_TERMS // per_byte)
    a, b = padded(x.codes, -m % 16, more), padded(w.codes, -n % (128 if are_tiles else 16), more)
    if per_byte == 2:
        a, b = a.view(torch.float4_e2m1fn_x2), b.view(torch.float4_e2m1fn_x2)
    swizzled = not are_tiles and devices.architecture(a.device).startswith("sm")
    if are_tiles:  # both sets of scales are column-major
        scale_a = F.pad(x.stored_scale.T, (0, -m % 16), value=1.0).contiguous().T
        scale_b = F.pad(w.stored_scale, (0, -w.stored_scale.shape[1] % 4), value=1.0).T
    else:
        groups = a.shape[1] * per_byte // (w.scheme.block_columns or 1)
        scale_a = _laid_out(x.stored_scale, len(a), groups, swizzled)
        scale_b = _laid_out(w.stored_scale, len(b), groups, swizzled)
    kind_a, kind_b = (
        getattr(F.ScalingType, f"BlockWise{scheme.block_rows}x{scheme.block_columns}")
        for scheme in (x.scheme, w.scheme)
    )
    swizzle = F.SwizzleType.SWIZZLE_32_4_4 if swizzled else F.SwizzleType.NO_SWIZZLE
    return F.scaled_mm(
        a, b.T, scale_a, kind_a, scale_b, kind_b, swizzle, swizzle, output_dtype=torch.bfloat16
    )[:m, :n].float()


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
