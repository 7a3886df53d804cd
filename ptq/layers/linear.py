"""The quantized linear layer."""

from ptq.layers.base import QuantLayer


class QuantLinear(QuantLayer):
    """Stands in for `nn.Linear` and for Hugging Face's `Conv1D`."""

    _op = "linear"

    in_features = property(lambda self: self.geometry.in_channels)
    out_features = property(lambda self: self.geometry.shape[0])
    nx, nf = in_features, out_features  # Conv1D's names for them
