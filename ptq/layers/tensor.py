"""`QuantizedTensor`: codes, a scale and a logical dtype that together act as a float tensor."""

from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ptq import kernels
from ptq.errors import PtqError, explained
from ptq.numerics.codes import FORMAT_OF_DTYPE, as_fnuz, decode
from ptq.numerics.formats import NATIVE_FORMATS
from ptq.numerics.schemes import Scheme

aten = torch.ops.aten
_LOGICAL = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
_READ_ONLY = "a QuantizedTensor cannot change in place ({}). Change its dequantize() instead."


class QuantizedTensor(Tensor):
    """A tensor that stores 8-bit `codes` and a `scale`, and acts as `codes * scale` in `dtype`.

    `scale` is float32, and broadcasts over `codes`. A matmul of two such tensors runs on a
    low-precision kernel. A view stays quantized if the scale can be viewed the same way. Every
    other operator gets the dequantized tensor, and in-place operators raise.
    """

    codes: Tensor
    scale: Tensor

    def __new__(cls, codes: Tensor, scale: Tensor, dtype: torch.dtype) -> "QuantizedTensor":
        return Tensor._make_wrapper_subclass(
            cls,
            codes.shape,
            strides=codes.stride(),
            storage_offset=codes.storage_offset(),
            dtype=dtype,
            device=codes.device,
        )

    def __init__(self, codes: Tensor, scale: Tensor, dtype: torch.dtype) -> None:
        self.codes, self.scale = codes, scale

    @classmethod
    def from_float(
        cls,
        tensor: Tensor,
        format: str = "e4m3fnuz",
        *,
        scale: Tensor | float | None = None,
        axis: int | Sequence[int] | None = None,
        power_of_two: bool = False,
        margin: int = 0,
    ) -> "QuantizedTensor":
        """Quantize with the given `scale`, or with one that fits the largest finite magnitude.

        With `axis`, each index along it has a scale of its own. A computed scale may be rounded
        up to a power of two, and is multiplied by `2**margin`.
        """
        if format not in NATIVE_FORMATS:
            raise PtqError(f"the format is one of {', '.join(NATIVE_FORMATS)}, not {format!r}")
        if not isinstance(tensor, Tensor) or tensor.dtype not in _LOGICAL:
            kind = getattr(tensor, "dtype", type(tensor).__name__)
            raise PtqError(f"from_float takes a float tensor, not {kind}")
        plain = tensor.dequantize() if isinstance(tensor, QuantizedTensor) else tensor.detach()
        scheme = Scheme(NATIVE_FORMATS[format], power_of_two=power_of_two, margin=margin)
        values, kept = plain.float(), _axes(axis, tensor.dim())
        shape = [size if i in kept else 1 for i, size in enumerate(values.shape)] if kept else []
        if scale is not None:
            if power_of_two or margin:
                raise PtqError("power_of_two and margin shape a computed scale, not a given one")
            scale = _checked(scale, values, shape if kept else None)
        elif not values.numel():
            scale = values.new_ones(shape)
        else:
            amax = values.nan_to_num(0, 0, 0).abs()
            others = [i for i in range(values.dim()) if i not in kept]
            amax = (amax.amax(others, keepdim=True) if others else amax).reshape(shape)
            scale = scheme.scale_for(amax)
        return cls(scheme.encode(values, scale), scale, tensor.dtype)

    @classmethod
    def from_state_dict(
        cls, state: Mapping[str, Tensor], prefix: str = "", dtype: torch.dtype = torch.float32
    ) -> "QuantizedTensor":
        names = f"{prefix}weight", f"{prefix}weight_scale"
        if missing := [name for name in names if name not in state]:
            raise PtqError(f"the state dict has no {' and no '.join(missing)}")
        codes, scale = (state[name] for name in names)
        if codes.dtype not in FORMAT_OF_DTYPE:
            raise PtqError(f"{names[0]} is {codes.dtype}, which is none of the 8-bit formats")
        return cls(codes, _checked(scale, codes, None), dtype)

    def state_dict(self, prefix: str = "") -> dict[str, Tensor]:
        """Plain tensors under the names `weight` and `weight_scale`, as safetensors takes them."""
        tensors = {"weight": self.codes, "weight_scale": self.scale}
        return {prefix + name: tensor.contiguous() for name, tensor in tensors.items()}

    @property
    def format(self) -> str:
        return FORMAT_OF_DTYPE[self.codes.dtype].name

    def dequantize(self) -> Tensor:
        return (decode(self.codes) * self.scale).to(self.dtype)

    def linear(
        self, weight: Tensor, bias: Tensor | None = None, out_dtype: torch.dtype | None = None
    ) -> Tensor:
        """`F.linear(self, weight, bias)`, with a choice of the output's dtype."""
        if not self.dim() or weight.dim() != 2:
            return F.linear(self.dequantize(), _plain(weight), _plain(bias)).to(out_dtype)
        count, width = prod(self.shape[:-1]), self.shape[-1]
        # With a scale for each row, reshape codes and scale directly. A plain reshape may not be a
        # view, and would then dequantize.
        if self.scale.dim() and self.scale.shape[-1] == 1:
            scale = self.scale.expand(*self.shape[:-1], 1).reshape(count, 1)
            rows: Tensor = QuantizedTensor(self.codes.reshape(count, width), scale, self.dtype)
        else:
            rows = self.reshape(count, width)
        y = _addmm(bias, rows, weight.t(), out_dtype)
        return y.reshape(*self.shape[:-1], weight.shape[0])

    def __setitem__(self, index: Any, value: Any) -> None:
        raise PtqError(_READ_ONLY.format("item assignment"))

    def __repr__(self) -> str:  # type: ignore[override]
        return (
            f"QuantizedTensor({self.format}, shape={list(self.shape)}, dtype={self.dtype}, "
            f"scale_shape={list(self.scale.shape)}, device={self.device})"
        )

    def __tensor_flatten__(self) -> tuple[list[str], torch.dtype]:
        return ["codes", "scale"], self.dtype

    @staticmethod
    def __tensor_unflatten__(inner: Any, dtype: torch.dtype, size: Any, stride: Any) -> Tensor:
        return QuantizedTensor(inner["codes"], inner["scale"], dtype)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Left to torch, a linear on a strided input becomes a batched matmul, and dequantizes.
        if func is F.linear and len(args) > 1 and all(isinstance(a, cls) for a in args[:2]):
            return args[0].linear(*args[1:], **kwargs)
        if func in (Tensor.tolist, Tensor.numpy, Tensor.__array__):  # these read raw memory
            return func(_plain(args[0]), *args[1:], **kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, operator = kwargs or {}, func.overloadpacket
        if func is aten.copy_.default and _same_layout(*args[:2]):  # as load_state_dict does
            args[0].codes.copy_(args[1].codes)
            args[0].scale.copy_(args[1].scale)
            return args[0]
        if func._schema.is_mutable:
            _refuse_writes(func, args, kwargs)
        elif operator in _VIEWS and isinstance(args[0], cls):
            if (view := _view(func, *args, **kwargs)) is not None:
                return view
            return _plain(args[0]).contiguous().view(*args[1:])
        elif operator in _OPERATORS:
            return _OPERATORS[operator](*args, **kwargs)
        elif (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result  # under inference_mode, reshape, to and matmul come undecomposed
        return func(*_plain(args), **_plain(kwargs))


torch.serialization.add_safe_globals(
    [QuantizedTensor, (QuantizedTensor, "ptq.layers.tensor.QuantizedTensor")]
)


def _plain(tree: Any) -> Any:
    return tree_map_only(QuantizedTensor, QuantizedTensor.dequantize, tree)


def _axes(axis: int | Sequence[int] | None, rank: int) -> list[int]:
    axes = [] if axis is None else [axis] if isinstance(axis, int) else list(axis)
    if not all(-rank <= each < rank for each in axes):
        raise PtqError(f"a tensor of rank {rank} has no axis {axis}")
    return [each % rank for each in axes]


def _checked(given: Tensor | float, like: Tensor, shape: list[int] | None) -> Tensor:
    scale = torch.as_tensor(given).detach().to(like.device, torch.float32, copy=True)
    problem = f"a scale of shape {list(scale.shape)} does not fit a tensor of {list(like.shape)}"
    if shape is None and scale.numel() > 1 and scale.dim() != like.dim():
        raise PtqError(f"{problem}. Give it the tensor's rank, or name its axis.")
    with explained(problem, RuntimeError):
        scale = scale.reshape(() if scale.numel() == 1 else shape or scale.shape)
        scale.expand(like.shape)
    # Reading a value back would break a compiled graph.
    if not torch.compiler.is_compiling() and not (scale.isfinite() & (scale > 0)).all():
        raise PtqError("a scale has to be positive and finite")
    return scale


def _same_layout(a: Any, b: Any) -> bool:
    """Whether `b` can be copied into `a` by copying its codes and its scale as they are."""
    if not (isinstance(a, QuantizedTensor) and isinstance(b, QuantizedTensor)):
        return False
    # `a` must not be part of a larger tensor, whose other rows could share the overwritten scale.
    whole = a.codes.untyped_storage().nbytes() == a.numel()
    return whole and (a.format, a.shape, a.scale.shape) == (b.format, b.shape, b.scale.shape)


def _refuse_writes(func: Any, args: Any, kwargs: Any) -> None:
    for index, argument in enumerate(func._schema.arguments):
        value = args[index] if index < len(args) else kwargs.get(argument.name)
        written = argument.alias_info is not None and argument.alias_info.is_write
        if written and any(isinstance(leaf, QuantizedTensor) for leaf in tree_leaves(value)):
            raise PtqError(_READ_ONLY.format(func.overloadpacket.__name__))


def _view(func: Any, x: QuantizedTensor, *args: Any, **kwargs: Any) -> Any:
    """Apply a view operator to codes and scale alike. None if the scale cannot take that view.

    The scale is expanded to the codes' shape, viewed, and cut back to size 1 on its broadcast axes.
    """
    if func is aten.view.dtype:
        raise PtqError("a QuantizedTensor has no bits of its logical dtype to view. Use .codes.")
    codes = func(x.codes, *args, **kwargs)
    try:
        scale = func(x.scale.expand(x.shape), *args, **kwargs)
    except (RuntimeError, ValueError):  # it merges axes whose scales differ
        return None

    def joined(codes: Tensor, scale: Tensor) -> Tensor:
        shrunk = scale[tuple(slice(None) if stride else slice(1) for stride in scale.stride())]
        return QuantizedTensor(codes, shrunk if x.scale.dim() else x.scale, x.dtype)

    return joined(codes, scale) if isinstance(codes, Tensor) else list(map(joined, codes, scale))


def _clone(x: QuantizedTensor, **options: Any) -> Tensor:
    return QuantizedTensor(x.codes.clone(**options), x.scale.clone(), x.dtype)


def _to_copy(x: QuantizedTensor, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
    if dtype is not None and dtype not in _LOGICAL:
        return aten._to_copy(x.dequantize(), dtype=dtype, **options)
    codes = aten._to_copy(x.codes, **options)
    return QuantizedTensor(codes, x.scale.to(codes.device, copy=True), dtype or x.dtype)


def _addmm(
    bias: Any, a: Any, b: Any, out_dtype: Any = None, *, beta: float = 1, alpha: float = 1
) -> Tensor:
    if a.dim() != 2 or b.dim() != 2 or a.shape[1] != b.shape[0]:
        raise PtqError(f"matrices of {list(a.shape)} and {list(b.shape)} cannot be multiplied")
    dtype, bias = out_dtype or a.dtype, None if beta == 0 else _plain(bias)
    if not (_factors_out(a, 1) and _factors_out(b, 0)):
        wide = a.dtype if a.dtype == b.dtype == dtype else torch.float32
        product = torch.mm(_plain(a.to(wide)), _plain(b.to(wide)))
    else:
        kernel = kernels.kernel_for(a.device, a.format, b.format, a.shape[1], "")
        x, weight = _operand(a, kernel), _operand(b.t(), kernel)
        if bias is None and alpha == 1:
            return kernels.linear(kernel, x, weight, None, dtype)
        product = kernels.linear(kernel, x, weight, None, torch.float32)
    product = product if alpha == 1 else product * alpha
    return (product if bias is None else product + beta * bias.expand_as(product)).to(dtype)


def _factors_out(x: Tensor, summed: int) -> bool:
    """Whether the scale is the same along the axis that a product sums over."""
    return isinstance(x, QuantizedTensor) and (not x.scale.dim() or x.scale.shape[summed] == 1)


def _operand(x: Any, kernel: str) -> kernels.Operand:
    """`x` as a kernel's operand.

    Its codes may hold NaN, which the kernels' fast ways of decoding a weight would misread. So the
    codes are converted here, the safe way.
    """
    scale = x.scale.reshape(()) if x.scale.numel() == 1 else x.scale.flatten()
    if kernel == kernels.FLOAT and x.format != "int8":
        return kernels.Operand(decode(x.codes), scale)
    if x.format == "e4m3fn" and kernels.reads_only_fnuz(x.device):
        return kernels.Operand(as_fnuz(x.codes), scale * 2)
    return kernels.Operand(x.codes, scale)


_VIEWS = {
    aten.view,
    aten._unsafe_view,
    aten.t,
    aten.transpose,
    aten.permute,
    aten.squeeze,
    aten.unsqueeze,
    aten.select,
    aten.slice,
    aten.split,
    aten.split_with_sizes,
    aten.unbind,
    aten.expand,
    aten.diagonal,
    aten.alias,
    aten.detach,
}
_OPERATORS: dict[Any, Callable[..., Tensor]] = {
    aten.clone: _clone,
    aten._to_copy: _to_copy,
    aten.addmm: _addmm,
    aten.mm: lambda *args, **kwargs: _addmm(None, *args, **kwargs),
}
