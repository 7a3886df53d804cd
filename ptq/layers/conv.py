"""The quantized convolutions."""

from typing import Any

from torch import Tensor

from ptq.layers.base import QuantLayer
from ptq.operators.conv import stock_padding
from ptq.operators.conv_transpose import call_at_size, stock_settings


class QuantConv(QuantLayer):
    """A quantized convolution, with the attributes that models read from torch's."""

    in_channels = property(lambda self: self.geometry.in_channels)
    out_channels = property(lambda self: self.geometry.shape[0])
    kernel_size = property(lambda self: self.geometry.shape[2:])
    stride = property(lambda self: self.geometry.stride)
    dilation = property(lambda self: self.geometry.dilation)
    groups = property(lambda self: self.geometry.groups)
    padding_mode = property(lambda self: self.geometry.padding_mode)
    padding = property(lambda self: stock_padding(self.geometry))


class QuantConv1d(QuantConv):
    """Stands in for `nn.Conv1d`."""

    _op = "conv1d"


class QuantConv2d(QuantConv):
    """Stands in for `nn.Conv2d`."""

    _op = "conv2d"


class QuantConvTranspose(QuantConv):
    """Stands in for `nn.ConvTranspose1d`, `2d` and `3d`."""

    padding = property(lambda self: stock_settings(self.geometry)["padding"])
    output_padding = property(lambda self: stock_settings(self.geometry)["output_padding"])

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        return call_at_size(super().__call__, self.geometry, *args, **kwargs)
