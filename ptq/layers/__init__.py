"""The quantized layers, and swapping them into a model."""

from ptq.layers.base import QuantLayer
from ptq.layers.conv import QuantConv1d, QuantConv2d
from ptq.layers.linear import QuantLinear
from ptq.layers.swap import build_layer, quant_layers, set_mode, swap_layers

__all__ = [
    "QuantConv1d",
    "QuantConv2d",
    "QuantLayer",
    "QuantLinear",
    "build_layer",
    "quant_layers",
    "set_mode",
    "swap_layers",
]
