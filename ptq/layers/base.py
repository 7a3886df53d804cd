"""The arithmetic that every quantized layer shares.

    codes = encode(((x - shift) * mul) / input_scale)
    QDQ   = op(codes * input_scale, weight_codes * weight_scale) + bias
    QOp   = op(codes, weight_codes) * (input_scale * weight_scale) + bias

Everything is float32 until the result is cast to the float layer's dtype. ONNX graphs do the
same steps in the same order, which is why they get the same codes.
"""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from ptq import kernels
from ptq.errors import PtqError
from ptq.formats import FORMATS, decode, encode, fake_quantize, scale_for
from ptq.layers.quant_params import read_entry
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
        self.qop = False
        for name in TENSORS:
            self.register_buffer(name, tensors.get(name))
        bias = tensors.get("bias")
        self.bias = None if bias is None else nn.Parameter(bias.to(dtype), requires_grad=False)

    @classmethod
    def from_quant_param(cls, layer: nn.Module, entry: Mapping[str, Any]) -> Self:
        """Build from a float layer with smoothed weights and its entry in quant_params.json."""
        return cls(*read_entry(layer, entry, cls._op))

    def forward(self, input: Tensor, qop: bool | None = None) -> Tensor:
        """QOp if `qop` is true, QDQ if it is false, and the layer's mode if it is None."""
        use_qop = self.qop if qop is None else qop
        return self.qop_forward(input) if use_qop else self.qdq_forward(input)

    def qdq_forward(self, x: Tensor) -> Tensor:
        """Fake quantization: decode both operands, then run the float operator."""
        codes, scale = self._quantize_input(x)
        with torch.autocast(x.device.type, enabled=False):
            y = self.geometry.apply(decode(codes) * scale, self._dequantized_weight())
        return self._finish(y, x)

    def qop_forward(self, x: Tensor) -> Tensor:
        """Real low precision: multiply the codes, then rescale."""
        codes, scale = self._quantize_input(x)
        with torch.autocast(x.device.type, enabled=False):
            if self._native():
                product = self._native_product(codes)
            else:
                product = self.geometry.apply(decode(codes), self._centered_codes())
        return self._finish(product * (scale * self.geometry.on_channels(self.weight_scale)), x)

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
        x = x.detach().float()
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

    def _quantize_input(self, x: Tensor) -> tuple[Tensor, Tensor]:
        smoothed = self._smooth(x)
        scale = self._scale_of(smoothed)
        return encode(smoothed / scale, FORMATS[self.record.inputs.format]), scale

    def _centered_codes(self) -> Tensor:
        values = decode(self.weight_codes)
        if self.weight_zero_point is None:
            return values
        return values - self.geometry.on_rows(self.weight_zero_point)

    def _dequantized_weight(self) -> Tensor:
        return self._centered_codes() * self.geometry.on_rows(self.weight_scale)

    def _total_bias(self) -> Tensor | None:
        if self.bias is None:
            return self.bias_offset
        bias = self.bias.detach().float()
        return bias if self.bias_offset is None else bias + self.bias_offset

    def _native(self) -> bool:
        """Whether QOp runs on FP8 hardware."""
        codes = self.weight_codes
        input_dtype = FORMATS[self.record.inputs.format].dtype
        native = kernels.has_fp8_matmul(codes.device, input_dtype, codes.dtype)
        return native and self.geometry.groups == 1

    def _native_product(self, codes: Tensor) -> Tensor:
        """op(codes, weight_codes) in float32, as a matmul."""
        raise NotImplementedError

    def _finish(self, y: Tensor, x: Tensor) -> Tensor:
        if (bias := self._total_bias()) is not None:
            y = y + self.geometry.on_channels(bias)
        y = self._quantize_output(y)
        device = x.device.type
        autocast = torch.is_autocast_enabled(device)
        return y.to(torch.get_autocast_dtype(device) if autocast else self.float_dtype)

    def _quantize_output(self, y: Tensor) -> Tensor:
        if self.output_scale is None or self.record.output_format is None:
            return y
        return fake_quantize(y.float(), self.output_scale, FORMATS[self.record.output_format])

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
