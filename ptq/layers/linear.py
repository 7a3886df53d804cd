"""The quantized linear layer."""

from math import prod

import torch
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

    def _float_product(self, x: Tensor) -> Tensor:
        *leading, terms = x.shape
        rows = x.reshape(prod(leading), terms)
        y = kernels.float_mm(rows, self._centered_codes(), self.weight_scale)
        return y.reshape(*leading, y.shape[1])

    def _product(self, kernel: str, codes: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
        *leading, terms = codes.shape
        rows = codes.reshape(prod(leading), terms)
        y = self._matmul(kernel, rows, scale.flatten() if scale.dim() else scale, dtype)
        return y.reshape(*leading, y.shape[1])
