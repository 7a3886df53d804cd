"""The quantized layers, and swapping them into a model."""

from ptq.layers.base import QuantLayer, parts_of
from ptq.layers.conv import QuantConv1d, QuantConv2d
from ptq.layers.embedding import QuantEmbedding, quant_embeddings
from ptq.layers.linear import QuantLinear
from ptq.layers.swap import build_layer, quant_layers, set_mode, swap_layers
