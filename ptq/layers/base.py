"""The arithmetic that every quantized layer shares.

    codes = encode(((x - shift) * mul) / input_scale)
    QDQ   = op(codes * input_scale, weight_codes * weight_scale) + bias
    QOp   = op(codes, weight_codes) * (input_scale * weight_scale) + bias

Everything is float32 until the result is cast to the float layer's dtype. ONNX graphs do the
same steps in the same order, which is why they get the same codes.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from ptq import kernels
from ptq.errors import PtqError
from ptq.formats import (
    FORMATS,
    decode,
    decode_finite,
    encode,
    fake_quantize,
    round_,
    scale_for,
    without_negative_zero,
)
from ptq.layers.quant_params import read_layer
from ptq.layers.records import TENSORS, LayerRecord, check_tensors


class QuantLayer(nn.Module):
    """A layer with 8-bit weights and inputs. `ptq.quantize` and `ptq.load` build these."""

    _op: ClassVar[str]
    weight_codes: Tensor
    weight_scale: Tensor
    weight_zero_point: Tensor | None
    input_shift: Tensor | None
    input_mul: Tensor | None
    input_scale: Tensor | None
    output_scale: Tensor | None
    bias_offset: Tensor | None
    """What a shift and bias correction add to the bias. Half precision would round it away."""

    def __init__(
        self, record: LayerRecord, tensors: Mapping[str, Tensor | None], dtype: torch.dtype
    ) -> None:
        super().__init__()
        check_tensors(record, tensors)
        self.record = record
        self.geometry = record.geometry
        self.float_dtype = dtype
        self.qop = self.fast_accum = False
        self._demands = demands(record, tensors.get("weight_zero_point") is not None)
        for name in TENSORS:
            self.register_buffer(name, tensors.get(name))
        self.weight_codes = without_negative_zero(self.weight_codes)  # it is NaN on MI300
        bias = tensors.get("bias")
        self.bias = None if bias is None else nn.Parameter(bias.to(dtype), requires_grad=False)

    @classmethod
    def from_quant_param(cls, layer: nn.Module, entry: Mapping[str, Any]) -> Self:
        """Build from a float layer with smoothed weights and its entry in quant_params.json."""
        return cls(*read_layer(layer, entry, cls._op))

    def forward(self, input: Tensor, qop: bool | None = None) -> Tensor:
        """QOp if `qop` is true, QDQ if it is false, and the layer's mode if it is None."""
        use_qop = self.qop if qop is None else qop
        return self.qop_forward(input) if use_qop else self.qdq_forward(input)

    def qdq_forward(self, x: Tensor) -> Tensor:
        """Fake quantization: decode both operands, then run the float operator."""
        values, scale = self._quantize_input(x)
        with no_autocast(x):
            y = self._float_product(values.mul_(scale))
        return self._finish(self._biased(y), self._output_dtype(x))

    def qop_forward(self, x: Tensor) -> Tensor:
        """Real low precision: multiply the codes, then rescale."""
        codes, dtype = self.weight_codes, self._output_dtype(x)
        kernel = kernels.kernel_for(codes.device, *self._demands)
        encoded = kernel == kernels.SCALED_MM or (kernel != kernels.FLOAT and not codes.is_cpu)
        values, scale = self._quantize_input(x, encoded)
        # A shift's bias can dwarf the result, so it has to be added before any rounding.
        wide = self.input_shift is not None or self.output_scale is not None
        with no_autocast(x):
            y = self._product(kernel, values, scale, torch.float32 if wide else dtype)
        return self._finish(y, dtype)

    @property
    def weight(self) -> Tensor:
        """The float weight that the layer stands for, decoded on every access."""
        weight = self._dequantized_weight()
        if self.input_mul is not None:
            weight = weight * self.geometry.on_columns(self.input_mul)
        return (weight.T if self.geometry.transposed else weight).to(self.float_dtype)

    def _smooth(self, x: Tensor) -> Tensor:
        axis = -1 - self.geometry.spatial
        if x.dim() < -axis or x.shape[axis] != self.geometry.in_channels:
            # The multiplier would broadcast over a single channel and hide the mistake.
            raise PtqError(
                f"the layer takes {self.geometry.in_channels} input channels; "
                f"got an input of shape {list(x.shape)}"
            )
        return self._transform(x.detach().float())

    def _transform(self, x: Tensor) -> Tensor:
        if self.input_shift is not None:
            x = x - self.geometry.on_channels(self.input_shift)
        return x if self.input_mul is None else x * self.geometry.on_channels(self.input_mul)

    def _scale_of(self, smoothed: Tensor) -> Tensor:
        if self.input_scale is not None:
            return self.input_scale
        if not smoothed.numel():
            return smoothed.new_ones(())
        spec = self.record.inputs
        if spec.granularity == "token":
            amax = smoothed.abs().amax(tuple(range(-1 - self.geometry.spatial, 0)), keepdim=True)
        else:
            amax = smoothed.abs().amax()
        return scale_for(amax, FORMATS[spec.format], spec.power_of_two, spec.margin)

    def _quantize_input(self, x: Tensor, encoded: bool = False) -> tuple[Tensor, Tensor]:
        """The codes, in 8 bits if `encoded` and otherwise as float32 values, and their scale."""
        smoothed = self._smooth(x)
        scale, fmt = self._scale_of(smoothed), FORMATS[self._demands[0]]
        return (encode if encoded else round_)(smoothed / scale, fmt), scale

    def _centered_codes(self) -> Tensor:
        if self.weight_zero_point is None:
            return self.weight_codes
        return decode(self.weight_codes) - self.geometry.on_rows(self.weight_zero_point)

    def _dequantized_weight(self) -> Tensor:
        return decode_finite(self._centered_codes(), self.geometry.on_rows(self.weight_scale))

    def _total_bias(self) -> Tensor | None:
        if self.bias is None:
            return self.bias_offset
        bias = self.bias.detach().float()
        return bias if self.bias_offset is None else bias + self.bias_offset

    def _biased(self, y: Tensor) -> Tensor:
        bias = self._total_bias()
        return y if bias is None else y.add_(self.geometry.on_channels(bias))

    def _path(self) -> kernels.Path:
        """The kernel that QOp takes on the layer's device, and why."""
        return kernels.path_for(self.weight_codes.device, *self._demands)

    def _float_product(self, x: Tensor) -> Tensor:
        return self.geometry.apply(x, self._dequantized_weight())

    def _product(self, kernel: str, codes: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
        """op(codes, weight_codes), rescaled and with the bias."""
        raise NotImplementedError

    def _matmul(self, kernel: str, rows: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
        weight = kernels.Operand(self._centered_codes().flatten(1), self.weight_scale)
        x, bias = kernels.Operand(rows, scale), self._total_bias()
        return kernels.linear(kernel, x, weight, bias, dtype, self.fast_accum)

    def _output_dtype(self, x: Tensor) -> torch.dtype:
        return torch.get_autocast_dtype(x.device.type) if autocasts(x) else self.float_dtype

    def _finish(self, y: Tensor, dtype: torch.dtype) -> Tensor:
        return self._quantize_output(y).to(dtype)

    def _quantize_output(self, y: Tensor) -> Tensor:
        if self.output_scale is None or self.record.output_format is None:
            return y
        scale = self.geometry.on_channels(self.output_scale)
        return fake_quantize(y.float(), scale, FORMATS[self.record.output_format])

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Let `.to()` and `.half()` move codes and scales, but never convert them."""
        probe = fn(torch.empty(0, dtype=self.float_dtype, device=self.weight_codes.device))
        self.float_dtype = probe.dtype
        own = {id(buffer) for buffer in self._buffers.values()}

        def convert(tensor: Tensor) -> Tensor:
            if id(tensor) not in own:
                return fn(tensor)
            # Float conversions pass integers by. Only `.type()` does not.
            bits = tensor.view(torch.uint8 if tensor.element_size() == 1 else torch.int32)
            moved = fn(bits)
            return (moved if moved.dtype == bits.dtype else bits.to(moved.device)).view(
                tensor.dtype
            )

        return super()._apply(convert, recurse)

    def extra_repr(self) -> str:
        weights, inputs = self.record.weights, self.record.inputs
        return (
            f"{self.geometry.in_channels} -> {self.geometry.shape[0]}, "
            f"weights={weights.format}/{weights.granularity}, "
            f"inputs={inputs.format}/{inputs.granularity}/{inputs.scaling}, "
            f"mode={'qop' if self.qop else 'qdq'}"
        )


def demands(record: LayerRecord, has_zero_point: bool) -> tuple[str, str, int, str]:
    """What `kernels.path_for` has to know of a layer."""
    geometry, obstacle = record.geometry, ""
    if geometry.groups > 1:
        obstacle = "a grouped convolution is not one matmul"
    elif has_zero_point:
        obstacle = "its weights have a zero point"
    return record.inputs.format, record.weights.format, geometry.reduction, obstacle


def autocasts(x: Tensor) -> bool:
    return not x.is_meta and torch.is_autocast_enabled(x.device.type)


def no_autocast(x: Tensor) -> AbstractContextManager[Any]:
    return torch.autocast(x.device.type, enabled=False) if autocasts(x) else nullcontext()
