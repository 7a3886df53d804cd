"""The quantized convolution."""

import torch
from torch import Tensor

from ptq import kernels
from ptq.layers.base import QuantLayer


class QuantConv2d(QuantLayer):
    """Stands in for `nn.Conv2d`, with any stride, padding, padding mode, dilation and groups."""

    _op = "conv2d"

    in_channels = property(lambda self: self.geometry.in_channels)
    out_channels = property(lambda self: self.geometry.shape[0])
    kernel_size = property(lambda self: self.geometry.shape[2:])
    stride = property(lambda self: self.geometry.stride)
    dilation = property(lambda self: self.geometry.dilation)
    groups = property(lambda self: self.geometry.groups)
    padding_mode = property(lambda self: self.geometry.padding_mode)

    @property
    def padding(self) -> tuple[int, ...] | str:
        sides = self.geometry.padding
        return tuple(a for a, _ in sides) if all(a == b for a, b in sides) else "same"

    def _native_product(self, codes: Tensor) -> Tensor:
        # Lay each receptive field out as a row. FP8 tensors cannot be padded, so their bytes
        # go through float16, which holds 0 to 255 exactly.
        padded = self.geometry.pad(codes.view(torch.uint8).half()).to(torch.uint8)
        patches = self.geometry.patches(padded)
        rows = patches.reshape(-1, self.geometry.reduction).view(codes.dtype)
        product = kernels.matmul_codes(rows, self.weight_codes.flatten(1))
        product = product.reshape(*patches.shape[:-3], self.out_channels)
        return product.movedim(-1, -3).contiguous()
