"""The kernels that `table.KERNELS` lists. All take the arguments of `table.linear`.

Operands are padded with zeros to the sizes that torch's matmuls require. Errors from those matmuls
are not caught.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ptq.kernels import devices
from ptq.kernels.decoding import as_weight, float_mm
from ptq.numerics.codes import as_fnuz

_E4M3 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
_SCALES_BY_ROW = ("sm89", "sm90", "sm100", "gfx942", "gfx950")

MOST_INT8_TERMS = 2**31 // 128**2 - 1
"""The most int8 products that can be summed with no risk of overflowing int32."""

Bias = Tensor | None


class Operand(NamedTuple):
    """One side of a matmul: its codes and their scale."""

    codes: Tensor
    """[rows, terms to sum]. Every kernel but `scaled_mm` also takes input codes as float32."""
    scale: Tensor
    """A scalar, or one for each row."""


def scaled_linear(x: Operand, w: Operand, bias: Bias, dtype: torch.dtype, fast: bool) -> Tensor:
    """Multiply FP8 codes on a GPU, with `torch._scaled_mm`."""
    x, w = in_device_formats(x, w)
    e4m3 = x.codes.dtype in _E4M3 and w.codes.dtype in _E4M3
    if dtype == torch.bfloat16 and e4m3 and devices.architecture(x.codes.device) in _SCALES_BY_ROW:
        return _scaled_mm(x, w, bias, dtype, fast)
    # Scalar scales with a float32 output and no bias is the one form that every GPU accepts.
    one = x.scale.new_ones(())
    product = _scaled_mm(Operand(x.codes, one), Operand(w.codes, one), None, torch.float32, fast)
    return _rescaled(product, x, w, bias).to(dtype)


def int_linear(x: Operand, w: Operand, bias: Bias, dtype: torch.dtype, fast: bool) -> Tensor:
    """Multiply int8 codes with `torch._int_mm`, which sums in int32."""
    return _rescaled(_int_mm(x.codes.to(torch.int8), w.codes).float(), x, w, bias).to(dtype)


def float_linear(x: Operand, w: Operand, bias: Bias, dtype: torch.dtype, fast: bool) -> Tensor:
    """Multiply codes in float32. Each product of two codes is exact, so only the sum rounds."""
    values, weight = x.codes.float(), as_weight(w.codes, w.scale.new_ones(()))
    product = values @ w.codes.T if weight is None else float_mm(values, weight)
    return _rescaled(product, x, w, bias).to(dtype)


def _rescaled(product: Tensor, x: Operand, w: Operand, bias: Bias) -> Tensor:
    product *= (x.scale[:, None] if x.scale.dim() else x.scale) * w.scale
    return product if bias is None else product.add_(bias)


def in_device_formats(x: Operand, weight: Operand) -> tuple[Operand, Operand]:
    """On MI300, convert e4m3fn operands to e4m3fnuz at twice the scale, which is exact.

    A weight holds no NaN and no negative zero, so its bytes only need to be reinterpreted.
    """
    if not devices.reads_only_fnuz(x.codes.device):
        return x, weight
    if x.codes.dtype == torch.float8_e4m3fn:
        x = Operand(as_fnuz(x.codes), x.scale * 2)
    if weight.codes.dtype == torch.float8_e4m3fn:
        weight = Operand(weight.codes.view(torch.float8_e4m3fnuz), weight.scale * 2)
    return x, weight


def _scaled_mm(
    x: Operand, weight: Operand, bias: Tensor | None, out_dtype: torch.dtype, fast_accum: bool
) -> Tensor:
    (m, k), n = x.codes.shape, weight.codes.shape[0]
    scale_a, scale_b = x.scale, weight.scale
    if scale_a.dim() or scale_b.dim():  # a scalar cannot be mixed with a vector
        scale_a = scale_a.expand(m).contiguous().reshape(m, 1)
        scale_b = F.pad(scale_b.expand(n), (0, -n % 16), value=1.0).reshape(1, -1)
    product = torch._scaled_mm(
        padded(x.codes, 0, -k % 16),
        padded(weight.codes, -n % 16, -k % 16).T,
        scale_a=scale_a,
        scale_b=scale_b,
        bias=None if bias is None else F.pad(bias, (0, -n % 16)).to(out_dtype),
        out_dtype=out_dtype,
        use_fast_accum=fast_accum,
    )
    return product[:, :n].contiguous()


def _int_mm(codes: Tensor, weight_codes: Tensor) -> Tensor:
    (m, k), n = codes.shape, weight_codes.shape[0]
    on_cpu = devices.architecture(codes.device).startswith("cpu")
    rows = 0 if on_cpu or m > 16 else 32 - m
    # A CPU takes any size, but misreads the strides of a matrix with a single row or column.
    terms, columns = (-size % 8 if size == 1 or not on_cpu else 0 for size in (k, n))
    product = torch._int_mm(padded(codes, rows, terms), padded(weight_codes, columns, terms).T)
    return product[:m, :n].contiguous()


def padded(codes: Tensor, rows: int, columns: int) -> Tensor:
    """Row-major codes with zeros added. The byte 0 is the value 0 in every format."""
    if rows or columns:
        codes = F.pad(codes.view(torch.uint8), (0, columns, 0, rows)).view(codes.dtype)
    # Flattened, because a tensor with one row counts as contiguous whatever its stride.
    return codes.contiguous().flatten().reshape(codes.shape)
