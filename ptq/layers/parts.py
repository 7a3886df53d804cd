"""What a quantized layer is made of, and the arithmetic that those parts do together.

    codes = encode(((x - shift) * mul) / input_scale)
    QDQ   = op(codes * input_scale, weight_codes * weight_scale) + bias
    QOp   = op(codes, weight_codes) * (input_scale * weight_scale) + bias

Everything is float32 until the result is cast to the float layer's dtype. ONNX graphs do the
same steps in the same order, which is why they get the same codes.
"""

from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from ptq import kernels
from ptq.layers.geometry import Geometry
from ptq.numerics.codes import decode_finite
from ptq.numerics.quantized import Quantized, bias_step
from ptq.numerics.quantizer import Quantizer


class Parts(NamedTuple):
    """A view of a layer's tensors. Code outside this package reads a layer through `parts_of`."""

    geometry: Geometry
    weight: Quantized
    inputs: Quantizer
    outputs: Quantizer | None
    bias: Tensor | None
    """The total bias in float32, including what the input shift and bias correction add."""
    requirements: kernels.Requirements

    def kernel(self) -> kernels.Choice:
        """The kernel that QOp takes on the layer's device, and why."""
        return kernels.choose(self.weight.codes.device, self.requirements)

    def bias_step(self) -> Tensor | None:
        return bias_step(self.weight.scheme, self.weight.scale, self.inputs)

    def float_product(self, x: Tensor) -> Tensor:
        """The operator on a transformed input and the decoded weight, without the bias."""
        if self.geometry.spatial:
            return self.geometry.apply(x, self.weight.dequantize())
        *leading, terms = x.shape
        y = kernels.float_mm(x.reshape(prod(leading), terms), *self.weight.factored())
        return y.reshape(*leading, y.shape[1])

    def unrounded_output(self, x: Tensor) -> Tensor:
        """The float operator plus the bias, on a transformed input. The output is not quantized."""
        return self._with_bias(self.float_product(x))

    def finish(self, y: Tensor, dtype: torch.dtype) -> Tensor:
        """Fake-quantize the output if the layer has an output scale, and cast it to `dtype`."""
        return (y if self.outputs is None else self.outputs.fake_quantize(y)).to(dtype)

    def code_product(self, x: Tensor, dtype: torch.dtype, fast_accum: bool) -> Tensor:
        """QOp up to `finish`: encode the raw input, multiply codes, rescale and add the bias."""
        geometry, scheme = self.geometry, self.inputs.scheme
        kernel = kernels.kernel_for(self.weight.codes.device, *self.requirements)
        if kernel == kernels.BLOCK_MM and x.numel():
            return self._with_bias(self._block_product(self.inputs.transform(x)))
        x, scale = self.inputs.prepare(x)
        if scheme.grouped:  # such scales vary along the sum, so they go into the operand
            return self._with_bias(self.float_product(scheme.fake_quantize(x, scale)))
        weight, weight_scale = self.weight.factored()
        # A CPU's kernels take the codes as float32 numbers, which are quicker to make.
        as_bytes = kernel == kernels.SCALED_MM or (kernel != kernels.FLOAT and not weight.is_cpu)
        codes = scheme.encode(x, scale) if as_bytes else scheme.round(x, scale)
        if geometry.spatial and kernel == kernels.FLOAT:
            y = geometry.apply(codes, decode_finite(weight))
            return self._with_bias(y.mul_(scale * geometry.on_channels(weight_scale)))
        if geometry.spatial:
            codes = _patches(geometry, codes.to(scheme.format.dtype))
        positions = codes.shape[: -1 - geometry.spatial]
        if scale.dim():
            scale = scale.squeeze(-1).expand(positions).flatten()
        rows = kernels.Operand(codes.reshape(prod(positions), weight.shape[1:].numel()), scale)
        columns = kernels.Operand(weight.flatten(1), weight_scale)
        y = kernels.linear(kernel, rows, columns, self.bias, dtype, fast_accum)
        y = y.reshape(*positions, y.shape[1])
        return y.movedim(-1, -1 - geometry.spatial).contiguous() if geometry.spatial else y

    def _block_product(self, x: Tensor) -> Tensor:
        """The product of a transformed input and the weight, both with a scale for each block."""
        inputs, weight, rows = self.inputs, self.weight, x.reshape(-1, x.shape[-1])
        scale = inputs.group_scales(rows)
        codes = rows / inputs.scheme.spread(scale, rows.shape)
        stored = Quantized.from_codes(inputs.scheme, codes, scale, None, inputs.global_scale)
        a, b = (kernels.Operand(each.codes, each.stored_scale) for each in (stored, weight))
        y = kernels.linear(kernels.BLOCK_MM, a, b, None, torch.float32)
        if inputs.global_scale is not None and weight.global_scale is not None:
            y *= inputs.global_scale * weight.global_scale
        return y.reshape(*x.shape[:-1], y.shape[1])

    def _with_bias(self, y: Tensor) -> Tensor:
        return y if self.bias is None else y.add_(self.geometry.on_channels(self.bias))


def _patches(geometry: Geometry, codes: Tensor) -> Tensor:
    """Each output's receptive field: [..., *positions, channel, *kernel]."""
    # FP8 tensors cannot be padded, so their bytes go through float16, which holds 0 to 255 exactly.
    padded = codes.view(torch.uint8)
    if any(map(any, geometry.padding)):
        padded = geometry.pad(padded.half()).to(torch.uint8)
    return geometry.patches(padded).contiguous().view(codes.dtype)
