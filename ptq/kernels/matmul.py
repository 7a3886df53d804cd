"""Multiplying two matrices of 8-bit codes, with one of torch's matmuls.

Operands are padded with zeros to the sizes that torch's matmuls require. Errors from those matmuls
are not caught.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ptq.kernels import devices, optional, table
from ptq.kernels.decoding import float_mm
from ptq.kernels.operands import Bias, Operand, in_device_formats, padded
from ptq.numerics.codes import FORMAT_OF_DTYPE
from ptq.numerics.quantized import Quantized
from ptq.numerics.quantizer import InputTransform
from ptq.numerics.schemes import Scheme

_E4M3 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
_SCALES_BY_ROW = ("sm89", "sm90", "sm100", "gfx942", "gfx950")


def linear(
    kernel: str, x: Operand, w: Operand, bias: Bias, dtype: torch.dtype, fast_accum: bool = False
) -> Tensor:
    """Compute `(x.codes @ w.codes.T) * (x.scale * w.scale) + bias` with `kernel`.

    Empty operands take the float kernel instead, and a few rows on a CPU take the vector kernel.
    The weight's codes must hold no NaN and no negative zero: the kernels do not check for them.
    """
    kernel = kernel if x.codes.numel() and w.codes.numel() else table.FLOAT
    if table.has_few_rows(x.codes) and (weight := _as_weight(*w)) and table.vector_reads(weight):
        scale = x.scale.contiguous()
        bias = None if bias is None else bias.detach().float().contiguous()
        few_rows = optional.vector().FewRows.of(InputTransform(), scale, None, weight)
        return few_rows(x.codes, bias).to(dtype)
    if kernel == table.SCALED_MM:
        return _fp8_linear(x, w, bias, dtype, fast_accum)
    if kernel == table.INT_MM:
        product = _int_mm(x.codes.to(torch.int8), w.codes).float()
    else:  # in float32, each product of two codes is exact, so only the sum rounds
        values, weight = x.codes.float(), _as_weight(w.codes, w.scale.new_ones(()))
        product = values @ w.codes.T if weight is None else float_mm(values, weight)
    return _rescaled(product, x, w, bias).to(dtype)


def _as_weight(codes: Tensor, scale: Tensor) -> Quantized | None:
    """None unless the codes are in an 8-bit dtype."""
    if codes.dtype not in FORMAT_OF_DTYPE:
        return None
    scheme = Scheme(FORMAT_OF_DTYPE[codes.dtype], 1 if scale.dim() else None)
    return Quantized(scheme, tuple(codes.shape), codes, scale)


def _fp8_linear(x: Operand, w: Operand, bias: Bias, dtype: torch.dtype, fast: bool) -> Tensor:
    """Multiply FP8 codes on a GPU, with `torch._scaled_mm`."""
    x, w = in_device_formats(x, w)
    e4m3 = x.codes.dtype in _E4M3 and w.codes.dtype in _E4M3
    if dtype == torch.bfloat16 and e4m3 and devices.architecture(x.codes.device) in _SCALES_BY_ROW:
        return _scaled_mm(x, w, bias, dtype, fast)
    # Scalar scales with a float32 output and no bias is the one form that every GPU accepts.
    one = x.scale.new_ones(())
    product = _scaled_mm(Operand(x.codes, one), Operand(w.codes, one), None, torch.float32, fast)
    return _rescaled(product, x, w, bias).to(dtype)


def _rescaled(product: Tensor, x: Operand, w: Operand, bias: Bias) -> Tensor:
    product *= (x.scale[:, None] if x.scale.dim() else x.scale) * w.scale
    return product if bias is None else product.add_(bias)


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
