"""The quantized linear layer."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import has_torch_function_unary

from ptq.kernels import optional, table
from ptq.layers.base import QuantLayer, parts_of, total_bias


class QuantLinear(QuantLayer):
    """Stands in for `nn.Linear` and for Hugging Face's `Conv1D`."""

    _op = "linear"
    _few_rows: tuple[list[int], Any] = ([], None)
    """The addresses that the buffers had, and the CPU kernel for them, if there is one."""

    in_features = property(lambda self: self.geometry.in_channels)
    out_features = property(lambda self: self.geometry.shape[0])
    nx, nf = in_features, out_features  # Conv1D's names for them

    def _qop(self, x: Tensor) -> Tensor:
        """In generation, setting the vector kernel up takes longer than running it. So keep it."""
        needs = self._requirements
        fits = x.ndim and x.shape[-1] == needs.terms and table.suits_vector(x, needs)
        # A torch function mode may be paging the weight in and out.
        if not fits or has_torch_function_unary(x) or torch.is_autocast_enabled("cpu"):
            return super()._qop(x)
        addresses = [tensor.data_ptr() for tensor in self._buffers.values() if tensor is not None]
        known, kernel = self._few_rows
        if addresses != known:
            self._few_rows = addresses, (kernel := self._reusable_kernel())
        if not kernel:
            return super()._qop(x)
        y = kernel(x, total_bias(self))
        return y if self.float_dtype is torch.float32 else y.to(self.float_dtype)

    def __getstate__(self) -> dict[str, Any]:
        """A copy sets its own kernel up, since this one points at these buffers."""
        return {key: value for key, value in super().__getstate__().items() if key != "_few_rows"}

    def _reusable_kernel(self) -> Any:
        """None if each call needs more than the kernel does, such as a dynamic scale."""
        parts = parts_of(self)
        scheme, scale, transform, *_ = inputs = parts.inputs
        needs_more = (inputs.rounds and scale is None) or transform.rotation or parts.outputs
        if needs_more or not table.vector_reads(parts.weight):
            return None
        return optional.vector().FewRows.of(transform, scale, scheme.format, parts.weight)
