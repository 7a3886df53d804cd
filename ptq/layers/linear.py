"""The quantized linear layer."""

from math import prod

from torch import Tensor

from ptq import kernels
from ptq.layers.base import QuantLayer


class QuantLinear(QuantLayer):
    """Stands in for `nn.Linear` and for Hugging Face's `Conv1D`."""

    _op = "linear"

    @property
    def in_features(self) -> int:
        return self.geometry.in_channels

    @property
    def out_features(self) -> int:
        return self.geometry.shape[0]

    nx, nf = in_features, out_features  # Conv1D's names for them

    def _native_product(self, codes: Tensor) -> Tensor:
        leading = codes.shape[:-1]
        rows = codes.reshape(prod(leading), self.in_features)
        return kernels.matmul_codes(rows, self.weight_codes).reshape(*leading, self.out_features)
