"""The module that every kind of quantized layer shares. `parts.py` has its arithmetic."""

import copy
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from ptq.errors import PtqError
from ptq.kernels import fake_quantized
from ptq.layers.geometry import float_weight, geometry_of, obstacle
from ptq.layers.gradient import StraightThrough, needs_gradient
from ptq.layers.guards import refuse_if_in_save_pretrained
from ptq.layers.parts import Parts
from ptq.layers.qop import code_product
from ptq.layers.quant_params import read_entry
from ptq.layers.read_only import READ_ONLY, read_only
from ptq.layers.records import TENSORS, WEIGHT_TENSORS, LayerRecord, check_tensors, scheme_of
from ptq.numerics.codes import without_negative_zero
from ptq.numerics.formats import FORMATS
from ptq.numerics.pairs import pair_bounds
from ptq.numerics.quantized import Quantized, on_grid
from ptq.numerics.quantizer import InputTransform, Quantizer
from ptq.numerics.schemes import Scheme

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class _Picklable:
    """Holds a buffer while it is copied or pickled. `pickle` cannot load FP8 tensors."""

    def __init__(self, tensor: Tensor | None, dtype: torch.dtype | None = None) -> None:
        self.tensor = tensor if tensor is None or dtype is None else tensor.view(dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        if self.tensor is not None and self.tensor.element_size() == 1:
            return _Picklable, (self.tensor.view(torch.uint8), self.tensor.dtype)
        return _Picklable, (self.tensor,)

    def __deepcopy__(self, memo: Any) -> "_Picklable":
        return _Picklable(copy.deepcopy(self.tensor, memo))  # so that a twin can share the tensor


class FixedDtypeBuffers(nn.Module):
    """A module whose buffers `.to()` and `.half()` move to a device, but never convert."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def moved(buffer: Tensor) -> Tensor:
            # Module.to() and .half() never cast integers, so the bits go through as integers.
            # Module.type() does cast them, and then only the device of its result is used.
            new = fn(bits := buffer.view(_INTEGERS[buffer.element_size()]))
            return (new if new.dtype == bits.dtype else bits.to(new.device)).view(buffer.dtype)

        own = {id(buffer) for buffer in self._buffers.values()}
        return super()._apply(lambda t: moved(t) if id(t) in own else fn(t), recurse)


class QuantModule(FixedDtypeBuffers):
    """Stands in for a float module of dtype `float_dtype`. Its buffers are codes and scales."""

    float_dtype: torch.dtype

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        device = next((buffer.device for buffer in self.buffers()), "cpu")
        self.float_dtype = fn(torch.empty(0, dtype=self.float_dtype, device=device)).dtype
        return super()._apply(fn, recurse)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            raise PtqError(READ_ONLY)
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        buffers = {key: _Picklable(tensor) for key, tensor in self._buffers.items()}
        return super().__getstate__() | {"_buffers": buffers}

    def __setstate__(self, state: dict[str, Any]) -> None:
        buffers = {key: each.tensor for key, each in state["_buffers"].items()}
        super().__setstate__(state | {"_buffers": buffers})

    @property
    def _tied_weights_keys(self) -> None:
        """transformers asks every module for these as it saves, even if given a `state_dict`."""
        refuse_if_in_save_pretrained()
        raise AttributeError("_tied_weights_keys")

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        refuse_if_in_save_pretrained()
        super()._save_to_state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        state, prefix, *_ = args
        if f"{prefix}weight" in state:  # with strict=False, torch would pass over it in silence
            raise PtqError(f"cannot load {prefix}weight: {READ_ONLY}")
        super()._load_from_state_dict(*args, **kwargs)


class QuantLayer(QuantModule):
    """A layer with quantized weights, and usually inputs. `quantize` and `load` build these."""

    _op: ClassVar[str]
    weight_codes: Tensor
    """This and `weight_scale` are as stored. `parts_of(layer).weight` unpacks them."""
    weight_scale: Tensor
    weight_zero_point: Tensor | None
    weight_global_scale: Tensor | None
    input_shift: Tensor | None
    input_mul: Tensor | None
    input_scale: Tensor | None
    input_global_scale: Tensor | None
    output_scale: Tensor | None
    bias_offset: Tensor | None
    """What the input shift and bias correction add to the bias.

    It is kept apart, in float32, because a half-precision bias would round it away.
    """

    def __init__(
        self, record: LayerRecord, tensors: Mapping[str, Tensor | None], dtype: torch.dtype
    ) -> None:
        super().__init__()
        check_tensors(record, tensors)
        self.record = record
        self.geometry = record.geometry
        self.float_dtype = dtype
        self.qop = self.fast_accum = False
        # Cached, because deriving these from the record on every call would slow the forward.
        self._requirements = record.requirements(tensors.get("weight_zero_point") is not None)
        self._weight_scheme = scheme_of(record.weights)
        self._input_scheme = scheme_of(record.inputs)
        for name in TENSORS:
            tensor = tensors.get(name)
            self.register_buffer(name, None if tensor is None else tensor.contiguous())
        self.weight_codes = without_negative_zero(self.weight_codes)  # -0 is NaN on MI300
        bias = tensors.get("bias")
        self.bias = (
            None if bias is None else nn.Parameter(bias.to(dtype).contiguous(), requires_grad=False)
        )

    @classmethod
    def from_quant_param(cls, layer: Any, entry: Mapping[str, Any]) -> Self:
        """Build from a float layer with smoothed weights and its entry in quant_params.json."""
        if reason := obstacle(layer):
            raise PtqError(f"cannot quantize this layer: {reason}")
        geometry = geometry_of(layer)
        if geometry.op != cls._op:
            raise PtqError(f"expected a {cls._op} layer, not {type(layer).__name__}")
        record, tensors = read_entry(geometry, float_weight(layer, geometry), entry)
        tensors["bias"] = None if layer.bias is None else layer.bias.detach().clone()
        return cls(record, tensors, layer.weight.dtype)

    def forward(self, input: Tensor, qop: bool | None = None) -> Tensor:
        """QOp if `qop` is true, QDQ if it is false, and the layer's mode if it is None."""
        use_qop = self.qop if qop is None else qop
        return self.qop_forward(input) if use_qop else self.qdq_forward(input)

    def qdq_forward(self, x: Tensor) -> Tensor:
        """Fake quantization: decode both operands, then run the float operator."""
        return self._differentiable(self._qdq, x)

    def qop_forward(self, x: Tensor) -> Tensor:
        """Real low precision: multiply the codes, then rescale."""
        return self._differentiable(self._qop, x)

    def _differentiable(self, compute: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        if not needs_gradient(x, self.bias):
            return compute(x)
        return StraightThrough.apply(x, self.bias, compute, lambda: parts_of(self))

    def _qdq(self, x: Tensor) -> Tensor:
        parts = parts_of(self)
        with no_autocast(x):
            y = parts.unrounded_output(fake_quantized(parts.inputs, self._checked(x)))
        return parts.finish(y, self._output_dtype(x))

    def _qop(self, x: Tensor) -> Tensor:
        parts, dtype = parts_of(self), self._output_dtype(x)
        # The bias that undoes a shift can dwarf the result, so it has to be added in float32. An
        # output that will be quantized has to stay in float32 until then too.
        wide = parts.inputs.transform.shift is not None or parts.outputs is not None
        inner = torch.float32 if wide else dtype
        with no_autocast(x):
            y = code_product(parts, self._checked(x), inner, self.fast_accum)
        return parts.finish(y, dtype)

    @property
    def weight(self) -> Tensor:
        """The float weight that the layer stands for, decoded on every access."""
        parts = parts_of(self)
        weight = parts.inputs.transform.out_of_weight(parts.weight.dequantize())
        return read_only(self.geometry.stock_layout(weight).to(self.float_dtype))

    def _checked(self, x: Tensor) -> Tensor:
        axis = -1 - self.geometry.spatial
        if x.dim() < -axis or x.shape[axis] != self.geometry.in_channels:
            # The multiplier would broadcast over a single channel and hide the mistake.
            raise PtqError(
                f"the layer takes {self.geometry.in_channels} input channels; "
                f"got an input of shape {list(x.shape)}"
            )
        return x.detach()

    def _output_dtype(self, x: Tensor) -> torch.dtype:
        return torch.get_autocast_dtype(x.device.type) if autocasts(x) else self.float_dtype

    def extra_repr(self) -> str:
        weights, inputs = self.record.weights, self.record.inputs
        of_inputs = f"{inputs.format}/{inputs.group_size or inputs.granularity}/{inputs.scaling}"
        return (
            f"{self.geometry.in_channels} -> {self.geometry.shape[0]}, "
            f"weights={weights.format}/{weights.group_size or weights.granularity}, "
            f"inputs={of_inputs if parts_of(self).inputs.rounds else 'float'}, "
            f"mode={'qop' if self.qop else 'qdq'}"
        )


def parts_of(layer: QuantLayer) -> Parts:
    """The layer's geometry, weight, quantizers and bias: how other packages read a layer."""
    own: Any = layer._buffers  # several times quicker than reading them as attributes
    spatial, outputs = layer.geometry.spatial, None
    if layer.record.output_format is not None:
        scheme = Scheme(FORMATS[layer.record.output_format])
        outputs = Quantizer(scheme, own["output_scale"], spatial=spatial)
    transform = InputTransform(own["input_shift"], own["input_mul"], layer.record.inputs.rotation)
    static, relative_to = own["input_scale"], own["input_global_scale"]
    inputs = Quantizer(layer._input_scheme, static, transform, spatial, relative_to)
    stored = [own[key] for key in WEIGHT_TENSORS]
    weight = Quantized(layer._weight_scheme, layer.geometry.shape, *stored)
    return Parts(layer.geometry, weight, inputs, outputs, total_bias(layer), layer._requirements)


def total_bias(layer: QuantLayer) -> Tensor | None:
    offset, stock = layer._buffers["bias_offset"], layer.bias
    if stock is None:
        return offset
    return stock.detach().float() if offset is None else stock.detach().float() + offset


def weight_tensors(weight: Quantized) -> dict[str, Tensor | None]:
    """A weight's tensors under the names that a layer has for them."""
    return dict(zip(WEIGHT_TENSORS, weight[2:], strict=True))


def with_codes(
    layer: QuantLayer, values: Tensor, bias: Tensor | None, scale: Tensor | None = None
) -> QuantLayer:
    """A copy of the layer with new weight codes and, unless they are None, a new bias and scale.

    `values` are in units of codes, and are rounded here. `bias` is the total, which includes any
    `bias_offset`.
    """
    parts = parts_of(layer)
    fitted = parts.weight.fitted if scale is None else parts.weight.fitted._replace(scale=scale)
    values = values.clamp(*pair_bounds(values)) if layer.record.limits_pairs else values
    weight = Quantized.from_codes(parts.weight.scheme, values, fitted)
    tensors: dict[str, Any] = {key: getattr(layer, key) for key in (*TENSORS, "bias")}
    tensors |= weight_tensors(weight)
    if bias is not None:
        bias = on_grid(bias, parts.bias_step())
        if layer.bias_offset is None:
            tensors["bias"] = bias
        else:
            tensors["bias_offset"] = bias if layer.bias is None else bias - layer.bias.float()
    new = type(layer)(layer.record, tensors, layer.float_dtype)
    new.qop, new.fast_accum = layer.qop, layer.fast_accum
    return new


def autocasts(x: Tensor) -> bool:
    return not x.is_meta and torch.is_autocast_enabled(x.device.type)


def no_autocast(x: Tensor) -> AbstractContextManager[Any]:
    return torch.autocast(x.device.type, enabled=False) if autocasts(x) else nullcontext()
