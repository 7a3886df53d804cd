"""What a quantized layer is made of, and the arithmetic of QDQ. `qop.py` has that of QOp.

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
        y = kernels.float_mm(x.reshape(prod(leading), terms), self.weight)
        return y.reshape(*leading, y.shape[1])

    def unrounded_output(self, x: Tensor) -> Tensor:
        """The float operator plus the bias, on a transformed input. The output is not quantized."""
        return self.with_bias(self.float_product(x))

    def finish(self, y: Tensor, dtype: torch.dtype) -> Tensor:
        """Fake-quantize the output if the layer has an output scale, and cast it to `dtype`."""
        return (y if self.outputs is None else self.outputs.fake_quantize(y)).to(dtype)

    def with_bias(self, y: Tensor) -> Tensor:
        """Add the bias in place."""
        return y if self.bias is None else y.add_(self.geometry.on_channels(self.bias))
