"""The quantized convolutions."""

from ptq.layers.base import QuantLayer


class QuantConv(QuantLayer):
    """The base of the quantized convolutions: any stride, padding (and mode), dilation, groups."""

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


class QuantConv1d(QuantConv):
    """Stands in for `nn.Conv1d`."""

    _op = "conv1d"


class QuantConv2d(QuantConv):
    """Stands in for `nn.Conv2d`."""

    _op = "conv2d"
