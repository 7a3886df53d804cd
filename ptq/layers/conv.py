"""The quantized convolutions."""

import torch
from torch import Tensor

from ptq import kernels
from ptq.formats import FORMATS, decode_finite
from ptq.layers.base import QuantLayer


class QuantConv(QuantLayer):
    """With any stride, padding, padding mode, dilation and groups."""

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

    def _product(self, kernel: str, codes: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
        geometry = self.geometry
        if kernel == kernels.FLOAT:
            y = geometry.apply(codes, decode_finite(self._centered_codes()))
            return self._biased(y.mul_(scale * geometry.on_channels(self.weight_scale)))
        # Lay each receptive field out as a row. FP8 tensors cannot be padded, so their bytes
        # go through float16, which holds 0 to 255 exactly.
        bits = codes.to(FORMATS[self._demands[0]].dtype)
        padded = bits.view(torch.uint8)
        if any(map(any, geometry.padding)):
            padded = geometry.pad(padded.half()).to(torch.uint8)
        patches = geometry.patches(padded)
        positions = patches.shape[: -1 - geometry.spatial]
        rows = patches.reshape(-1, geometry.reduction).view(bits.dtype)
        if scale.dim():
            scale = scale.squeeze(-1).expand(positions).flatten()
        y = self._matmul(kernel, rows, scale, dtype)
        return (
            y.reshape(*positions, geometry.shape[0]).movedim(-1, -1 - geometry.spatial).contiguous()
        )


class QuantConv1d(QuantConv):
    """Stands in for `nn.Conv1d`."""

    _op = "conv1d"


class QuantConv2d(QuantConv):
    """Stands in for `nn.Conv2d`."""

    _op = "conv2d"
