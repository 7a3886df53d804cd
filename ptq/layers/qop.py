"""QOp: a layer's product on the kernel that `kernels/table.py` chooses for it."""

from math import prod

import torch
from torch import Tensor

from ptq import kernels
from ptq.kernels import Operand, block_scaled, optional, table
from ptq.kernels.rounding import input_codes
from ptq.layers.parts import Parts
from ptq.numerics.codes import decode_finite
from ptq.numerics.quantized import Quantized
from ptq.numerics.schemes import Scales
from ptq.operators.conv import padded


def code_product(parts: Parts, x: Tensor, dtype: torch.dtype, fast_accum: bool) -> Tensor:
    """QOp up to `Parts.finish`: encode the raw input, multiply codes, rescale and add the bias."""
    geometry, weight, inputs = parts.geometry, parts.weight, parts.inputs
    kernel = table.kernel_for_input(x, weight, parts.requirements)
    if kernel == table.VECTOR:
        vector = optional.vector()
        x, transform, scale = vector.prepared(inputs, x)
        return vector.FewRows.of(transform, scale, inputs.scheme.format, weight)(x, parts.bias)
    if kernel in (table.BLOCK_MM, table.TRITON_BLOCKS):
        return parts.with_bias(_block_product(parts, inputs.transform(x), kernel))
    if kernel == table.TRITON_INT4:
        return _int4_product(parts, x, dtype)
    if inputs.scheme.grouped or weight.scheme.grouped or not inputs.rounds:
        # Scales that vary along the sum have to go into the operands.
        return parts.unrounded_output(kernels.fake_quantized(inputs, x))

    codes, scale = input_codes(inputs, x, kernel, parts.requirements)
    if kernel == table.TRITON_CONV:
        return _convolved(parts, Operand(codes, scale), dtype)
    if geometry.spatial and kernel == table.FLOAT:
        y = geometry.apply(codes, decode_finite(weight.centered()))
        return parts.with_bias(y.mul_(scale * geometry.on_channels(weight.scale)))
    if geometry.spatial:
        stored = codes.to(inputs.scheme.format.dtype)
        codes = geometry.patches(stored.view(torch.uint8)).contiguous().view(stored.dtype)
    positions = codes.shape[: -1 - geometry.spatial]
    if scale.dim():
        scale = scale.squeeze(-1).expand(positions).flatten()
    rows = Operand(codes.reshape(prod(positions), geometry.reduction), scale)
    columns = Operand(weight.centered().flatten(1), weight.scale)
    y = kernels.linear(kernel, rows, columns, parts.bias, dtype, fast_accum)
    y = y.reshape(*positions, y.shape[1])
    return y.movedim(-1, -1 - geometry.spatial).contiguous() if geometry.spatial else y


def _block_product(parts: Parts, x: Tensor, kernel: str) -> Tensor:
    """The product of a transformed input and the weight, both with a scale for each block."""
    inputs, weight, rows = parts.inputs, parts.weight, x.reshape(-1, x.shape[-1])
    scale = inputs.group_scales(rows)
    codes = rows / inputs.scheme.spread(scale, rows.shape)
    stored = Quantized.from_codes(inputs.scheme, codes, Scales(scale, None, inputs.global_scale))
    home = block_scaled if kernel == table.BLOCK_MM else optional.triton()
    y = home.block_product(stored, weight)
    if inputs.global_scale is not None and weight.global_scale is not None:
        y *= inputs.global_scale * weight.global_scale
    return y.reshape(*x.shape[:-1], y.shape[1])


def _int4_product(parts: Parts, x: Tensor, dtype: torch.dtype) -> Tensor:
    """An input in half precision stays so, for the matrix units, unless it is transformed."""
    transform = parts.inputs.transform
    is_plain = all(step is None for step in transform) and x.dtype.itemsize == 2
    rows = (x if is_plain else transform(x)).reshape(-1, x.shape[-1])
    y = optional.triton().int4_linear(rows, parts.weight, parts.bias, dtype)
    return y.reshape(*x.shape[:-1], y.shape[1])


def _convolved(parts: Parts, x: Operand, dtype: torch.dtype) -> Tensor:
    geometry, padding = parts.geometry, parts.geometry.padding
    if geometry.padding_mode != "zeros":  # the kernel itself pads only with zeros
        x = x._replace(codes=padded(geometry, x.codes.view(torch.uint8)).view(x.codes.dtype))
        padding = ((0, 0),) * geometry.spatial
    operands = x, Operand(parts.weight.codes, parts.weight.scale), parts.bias, dtype
    return optional.triton().convolve(*operands, geometry.stride, geometry.dilation, padding)
