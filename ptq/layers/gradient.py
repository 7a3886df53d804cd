"""The gradient of a quantized layer, for prompt tuning, saliency and the like.

It passes straight through rounding and saturation: the layer is differentiated as if it were the
float operator with its decoded weight. The forward's values are not touched.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ptq.errors import PtqError
from ptq.layers.parts import Parts


def needs_gradient(x: Tensor, bias: Tensor | None) -> bool:
    if not torch.compiler.is_compiling() and forward_ad.unpack_dual(x).tangent is not None:
        raise PtqError("a quantized layer has a gradient in reverse mode only, not in forward mode")
    return torch.is_grad_enabled() and (
        x.requires_grad or (bias is not None and bias.requires_grad)
    )


class StraightThrough(torch.autograd.Function):
    """Runs a layer's forward, `compute`. The weight is decoded only if a backward follows."""

    @staticmethod
    def forward(
        x: Tensor,
        bias: Tensor | None,
        compute: Callable[[Tensor], Tensor],
        parts: Callable[[], Parts],
    ) -> Tensor:
        return compute(x).clone()  # autograd forbids changing a view in place, as a ReLU may

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        x, _, _, ctx.parts = inputs
        ctx.input_shape = x.shape

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None, None]:
        parts, gradient = ctx.parts(), gradient.float()
        geometry, of_input, of_bias = parts.geometry, None, None
        if ctx.needs_input_grad[0]:
            weight = parts.inputs.transform.out_of_weight(parts.weight.dequantize())
            if geometry.spatial:  # the operator is linear, so its gradient is the same at any input
                zeros = weight.new_zeros(ctx.input_shape)
                pull_back = torch.func.vjp(lambda x: geometry.apply(x, weight), zeros)[1]
                (of_input,) = pull_back(gradient)
            else:
                of_input = gradient @ weight
        if ctx.needs_input_grad[1]:
            of_bias = geometry.channels_last(gradient).reshape(-1, geometry.shape[0]).sum(dim=0)
        return of_input, of_bias, None, None
