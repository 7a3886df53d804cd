"""Launching the kernels of `triton_code.py`. No operand may be empty."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from triton import cdiv

from ptq.kernels import triton_code
from ptq.kernels.operands import Bias, Operand, in_device_formats
from ptq.numerics.codes import FORMAT_OF_DTYPE
from ptq.numerics.quantized import Quantized
from ptq.numerics.quantizer import Quantizer
from ptq.numerics.scales import from_storage

_NAN = {"e4m3fn": 0x7F, "e5m2": 0x7F, "e4m3fnuz": 0x80, "e5m2fnuz": 0x80, "int8": 0}
_ENCODED_AT_ONCE, _TILE = 1024, 64


def encode(x: Tensor, inputs: Quantizer) -> tuple[Tensor, Tensor]:
    """The input's codes, and their scale as `Quantizer.prepare` shapes it.

    The scale has to be static or by token, and there is no rotation.
    """
    scheme, fmt, lead = inputs.scheme, inputs.scheme.format, x.dim() - 1 - inputs.spatial
    rows, width, dynamic = x.shape[:lead].numel(), x.shape[lead:].numel(), inputs.scale is None
    codes, scale = x.new_empty(x.shape, dtype=torch.uint8), inputs.scale
    if scale is None:
        scale = x.new_empty((*x.shape[:lead], *[1] * (1 + inputs.spatial)), dtype=torch.float32)
    _launch(
        triton_code.encode,
        (rows, 1 if dynamic else min(cdiv(width, _ENCODED_AT_ONCE), 1024)),
        [x.contiguous(), inputs.transform.shift, inputs.transform.mul, scale, codes],
        [width, width // x.shape[lead], dynamic, scheme.power_of_two, 2.0**scheme.margin],
        [fmt.lowest, fmt.largest, fmt.mantissa_bits or 0, fmt.smallest_step, _NAN[fmt.name]],
        [_ENCODED_AT_ONCE],
    )
    return codes.view(fmt.dtype), scale


def convolve(
    x: Operand,
    weight: Operand,
    bias: Bias,
    dtype: torch.dtype,
    stride: Sequence[int],
    dilation: Sequence[int],
    padding: Sequence[tuple[int, int]],
) -> Tensor:
    """A 1-D or 2-D convolution of codes, padded with zeros. `x` may have a scale for each image."""
    (x, weight), spatial = in_device_formats(x, weight), len(stride)
    sides = zip(
        x.codes.shape[-spatial:], weight.codes.shape[2:], stride, dilation, padding, strict=True
    )
    sizes = [(n + sum(pad) - gap * (k - 1) - 1) // step + 1 for n, k, step, gap, pad in sides]
    lead, outputs = x.codes.shape[: -1 - spatial], len(weight.codes)
    out = x.codes.new_empty((*lead, outputs, *sizes), dtype=dtype)

    def in_2d(values: Sequence[int], for_height: int = 1) -> list[int]:
        return [for_height, *values][-2:]

    _launch(
        triton_code.convolve,
        (lead.numel() * cdiv(math.prod(sizes), _TILE), cdiv(outputs, _TILE)),
        [_bytes(x.codes), x.scale.contiguous(), _bytes(weight.codes), weight.scale, bias, out],
        [int(x.scale.numel() > 1), int(weight.scale.numel() > 1), weight.codes.shape[1]],
        [*in_2d(x.codes.shape[-spatial:]), outputs, *in_2d(sizes), *in_2d(weight.codes.shape[2:])],
        [*in_2d(stride), *in_2d(dilation), *in_2d([before for before, _ in padding], 0)],
        [FORMAT_OF_DTYPE[x.codes.dtype].name, FORMAT_OF_DTYPE[weight.codes.dtype].name, _TILE],
    )
    return out


def int4_linear(x: Tensor, weight: Quantized, bias: Bias, dtype: torch.dtype) -> Tensor:
    """A matrix of floats times packed int4 weights, whose groups are multiples of 16."""
    (outputs, terms), scheme = weight.shape, weight.scheme
    scale = weight.stored_scale if scheme.scale_format in ("bfloat16", "float16") else weight.scale
    group = scheme.block_columns or terms, scheme.block_rows or outputs
    operands = [x.contiguous(), None, weight.codes, scale, weight.zero_point, bias]
    step = math.gcd(scheme.block_columns or _TILE, _TILE)
    return _multiplied(operands, terms, group, ("none", "int4"), step, dtype)


def block_product(x: Quantized, w: Quantized) -> Tensor:
    """Like `block_scaled.block_product`, on GPUs that have no such matmul of their own."""
    a, b = in_device_formats(
        *(Operand(q.codes, from_storage(q.stored_scale, None)) for q in (x, w))
    )
    fmt = FORMAT_OF_DTYPE.get(b.codes.dtype, w.scheme.format)  # packed codes are plain bytes
    terms, size = a.codes.shape[1] * 8 // fmt.bits, w.scheme.block_columns or 1
    operands = [_bytes(a.codes), a.scale.contiguous(), _bytes(b.codes), b.scale, None, None]
    group = size, w.scheme.block_rows or 1
    return _multiplied(operands, terms, group, (fmt.name, fmt.name), size, torch.float32)


def _multiplied(
    operands: list[Any],
    terms: int,
    group: tuple[int, int],
    formats: tuple[str, str],
    step: int,
    dtype: torch.dtype,
) -> Tensor:
    rows, outputs = len(operands[0]), len(operands[2])
    out, height = operands[0].new_empty((rows, outputs), dtype=dtype), 16 if rows <= 16 else _TILE
    _launch(
        triton_code.multiply_groups,
        (cdiv(rows, height), cdiv(outputs, _TILE)),
        [*operands, out, rows, outputs, terms, *group, *formats, height, _TILE, step],
    )
    return out


def _bytes(codes: Tensor) -> Tensor:
    return codes.contiguous().view(torch.uint8)


def _launch(kernel: Any, grid: tuple[int, int], *arguments: list[Any]) -> None:
    """Triton runs on the current GPU, which need not be that of the tensors."""
    first = arguments[0][0]
    with torch.cuda.device(first.device) if first.is_cuda else nullcontext():
        kernel[grid](*(argument for some in arguments for argument in some), enable_fp_fusion=True)
