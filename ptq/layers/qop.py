"""QOp: encoding a layer's input, and handing it to the kernel that the table chooses."""

from math import prod
from typing import Any

import torch
from torch import Tensor

from ptq import kernels
from ptq.kernels import Operand
from ptq.layers.geometry import Geometry
from ptq.layers.parts import Parts, fake_quantized, has_plain_rows, prepared
from ptq.numerics.codes import decode_finite
from ptq.numerics.quantized import Quantized


def code_product(parts: Parts, x: Tensor, dtype: torch.dtype, fast_accum: bool) -> Tensor:
    """QOp up to `Parts.finish`: encode the raw input, multiply codes, rescale and add the bias."""
    geometry, weight, inputs = parts.geometry, parts.weight, parts.inputs
    vector = kernels.vector_kernels(x)
    if vector and takes_few_rows(parts, vector) and kernels.is_few_rows(x):
        x, transform, scale = prepared(inputs, x)
        return vector.FewRows.of(transform, scale, inputs.scheme.format, weight)(x, parts.bias)
    kernel = kernels.kernel_for(weight.codes.device, *parts.requirements)
    kernel = kernel if x.numel() else kernels.FLOAT
    if kernel in (kernels.BLOCK_MM, kernels.TRITON_BLOCKS):
        return parts.with_bias(_block_product(parts, inputs.transform(x), kernel))
    if kernel == kernels.TRITON_INT4:
        return _int4_product(parts, x, dtype)
    if inputs.scheme.grouped or weight.scheme.grouped or not inputs.rounds:
        # Scales that vary along the sum have to go into the operands.
        return parts.unrounded_output(fake_quantized(inputs, x))

    codes, scale = _codes(parts, x, kernel)
    if kernel == kernels.TRITON_CONV:
        return _convolved(parts, Operand(codes, scale), dtype)
    if geometry.spatial and kernel == kernels.FLOAT:
        y = geometry.apply(codes, decode_finite(weight.centered()))
        return parts.with_bias(y.mul_(scale * geometry.on_channels(weight.scale)))
    if geometry.spatial:
        stored = codes.to(inputs.scheme.format.dtype)
        codes = geometry.patches(_padded(geometry, stored)).contiguous().view(stored.dtype)
    positions = codes.shape[: -1 - geometry.spatial]
    if scale.dim():
        scale = scale.squeeze(-1).expand(positions).flatten()
    rows = Operand(codes.reshape(prod(positions), geometry.reduction), scale)
    columns = Operand(weight.centered().flatten(1), weight.scale)
    y = kernels.linear(kernel, rows, columns, parts.bias, dtype, fast_accum)
    y = y.reshape(*positions, y.shape[1])
    return y.movedim(-1, -1 - geometry.spatial).contiguous() if geometry.spatial else y


def takes_few_rows(parts: Parts, vector: Any) -> bool:
    """Whether `vector.FewRows` can compute the layer."""
    return (
        has_plain_rows(parts.inputs)
        and parts.weight.zero_point is None
        and vector.reads(parts.weight)
    )


def _codes(parts: Parts, x: Tensor, kernel: str) -> tuple[Tensor, Tensor]:
    """The input's codes, in the form that the kernel takes, and their scale."""
    inputs, scheme = parts.inputs, parts.inputs.scheme
    is_local = inputs.scale is not None or (scheme.block_rows and not inputs.transform.rotation)
    # A compiler fuses these steps by itself.
    may_fuse = kernel != kernels.FLOAT and is_local and not torch.compiler.is_compiling()
    if may_fuse and kernels.encodes_in_triton(x.device, *parts.requirements[:2]):
        return kernels.launch(kernels.TRITON_INPUT, x, inputs)
    # A CPU's kernels take the codes as float32 numbers, which are quicker to make.
    as_floats = kernel == kernels.FLOAT or (kernel == kernels.INT_MM and x.is_cpu)
    if as_floats and has_plain_rows(parts.inputs) and (vector := kernels.one_pass_kernels(x)):
        x, transform, scale = prepared(inputs, x)
        return vector.rounded(x, transform, scale, scheme, times_scale=False), scale
    x, scale = inputs.prepare(x)
    return (scheme.round if as_floats else scheme.encode)(x, scale), scale


def _block_product(parts: Parts, x: Tensor, kernel: str) -> Tensor:
    """The product of a transformed input and the weight, both with a scale for each block."""
    inputs, weight, rows = parts.inputs, parts.weight, x.reshape(-1, x.shape[-1])
    scale = inputs.group_scales(rows)
    codes = rows / inputs.scheme.spread(scale, rows.shape)
    stored = Quantized.from_codes(inputs.scheme, codes, scale, None, inputs.global_scale)
    a, b = (Operand(each.codes, each.stored_scale) for each in (stored, weight))
    y = kernels.linear(kernel, a, b, None, torch.float32)
    if inputs.global_scale is not None and weight.global_scale is not None:
        y *= inputs.global_scale * weight.global_scale
    return y.reshape(*x.shape[:-1], y.shape[1])


def _int4_product(parts: Parts, x: Tensor, dtype: torch.dtype) -> Tensor:
    """An input in half precision stays so, for the matrix units, unless it is transformed."""
    transform = parts.inputs.transform
    is_plain = all(step is None for step in transform) and x.dtype.itemsize == 2
    rows = (x if is_plain else transform(x)).reshape(-1, x.shape[-1])
    y = kernels.launch(kernels.TRITON_INT4, rows, parts.weight, parts.bias, dtype)
    return y.reshape(*x.shape[:-1], y.shape[1])


def _convolved(parts: Parts, x: Operand, dtype: torch.dtype) -> Tensor:
    geometry, padding = parts.geometry, parts.geometry.padding
    if geometry.padding_mode != "zeros":  # the kernel itself pads only with zeros
        x = x._replace(codes=_padded(geometry, x.codes).view(x.codes.dtype))
        padding = ((0, 0),) * geometry.spatial
    operands = x, Operand(parts.weight.codes, parts.weight.scale), parts.bias, dtype
    return kernels.launch(
        kernels.TRITON_CONV, *operands, geometry.stride, geometry.dilation, padding
    )


def _padded(geometry: Geometry, codes: Tensor) -> Tensor:
    """The bytes of a convolution's input codes, with its padding."""
    # FP8 tensors cannot be padded, so their bytes go through float16, which holds 0 to 255 exactly.
    stored, pads = codes.view(torch.uint8), any(map(any, geometry.padding))
    return geometry.pad(stored.half()).to(torch.uint8) if pads else stored
