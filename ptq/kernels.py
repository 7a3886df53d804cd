"""The only caller of low-precision matmuls. The path is chosen before the call, never after."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from ptq.formats import decode

_FNUZ = frozenset({torch.float8_e4m3fnuz, torch.float8_e5m2fnuz})
_OCP = frozenset({torch.float8_e4m3fn, torch.float8_e5m2})


@cache
def architecture(device: torch.device) -> str:
    """`sm90`, `gfx942` and the like for a GPU, or else the device's type."""
    if device.type != "cuda":
        return device.type
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return properties.gcnArchName.split(":")[0]
    return f"sm{properties.major}{properties.minor}"


def has_fp8_matmul(device: torch.device, a: torch.dtype, b: torch.dtype) -> bool:
    """Whether the device multiplies these two types of code in hardware."""
    arch, types = architecture(device), {a, b}
    if arch == "gfx942":
        return types <= _FNUZ
    if arch.startswith("sm"):
        return int(arch[2:]) >= 89 and types <= _OCP and types != {torch.float8_e5m2}
    return arch == "gfx950" and types <= _OCP


def matmul_codes(codes: Tensor, weight_codes: Tensor) -> Tensor:
    """`codes @ weight_codes.T`, unscaled, in float32, for [M, K] and [N, K] codes."""
    empty = not (codes.numel() and weight_codes.numel())
    if empty or not has_fp8_matmul(codes.device, codes.dtype, weight_codes.dtype):
        # The product of any two codes is exact in float32, so only the summation rounds.
        return decode(codes) @ decode(weight_codes).T
    n, k = weight_codes.shape
    # Scalar scales with a float32 output and no bias is the one form that every GPU accepts.
    one = torch.ones((), dtype=torch.float32, device=codes.device)
    product = torch._scaled_mm(
        _padded(codes, 0, -k % 16),
        _padded(weight_codes, -n % 16, -k % 16).T,
        scale_a=one,
        scale_b=one,
        out_dtype=torch.float32,
        use_fast_accum=False,
    )
    return product[:, :n]


def _padded(codes: Tensor, rows: int, columns: int) -> Tensor:
    """Row-major codes with zeros added. The byte 0 is the value 0 in every format."""
    if rows or columns:
        codes = F.pad(codes.view(torch.uint8), (0, columns, 0, rows)).view(codes.dtype)
    return codes.contiguous()
