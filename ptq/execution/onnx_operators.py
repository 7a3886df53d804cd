"""ONNX's common operators in PyTorch, as they are from opset 19 on.

They are here so that a gradient passes through them. ONNX Runtime computes every other operator,
and any case for which a function here returns `NotImplemented` or lacks an attribute. Each takes a
node's inputs by position, and its attributes by name.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from math import prod
from typing import Any

import onnx_ir as ir
import torch
import torch.nn.functional as F
from onnx_ir.tensor_adapters import to_torch_dtype
from torch import Tensor

_CASTS = {ir.DataType[name] for name in ("FLOAT", "FLOAT16", "DOUBLE", "INT32", "INT64", "BOOL")}


def _reshape(x: Tensor, shape: Tensor, allowzero: int = 0) -> Tensor:
    return x.reshape([n if n or allowzero else x.shape[i] for i, n in enumerate(shape.tolist())])


def _unsqueeze(x: Tensor, axes: Tensor) -> Tensor:
    rank = x.dim() + axes.numel()
    return reduce(torch.unsqueeze, sorted(axis % rank for axis in axes.flatten().tolist()), x)


def _gather(x: Tensor, index: Tensor, axis: int = 0) -> Tensor:
    before: list[Any] = [slice(None)] * (axis % x.dim())
    return x[(*before, index.unsqueeze(0))].squeeze(len(before))


def _slice(x: Tensor, starts: Tensor, ends: Tensor, axes: Any = None, steps: Any = None) -> Tensor:
    axes = range(len(starts)) if axes is None else axes.tolist()
    steps = [1] * len(starts) if steps is None else steps.tolist()
    for axis, start, end, step in zip(axes, starts.tolist(), ends.tolist(), steps, strict=True):
        size = x.shape[axis]
        kept = range(size)[max(start, -size) : end : step]
        if step == 1:
            x = x.narrow(axis, kept.start, len(kept))
        else:
            x = x.index_select(axis, torch.tensor(kept, dtype=torch.int64, device=x.device))
    return x


def _split(x: Tensor, sizes: Tensor | None = None, axis: int = 0, num_outputs: int = 1) -> Any:
    return x.split(-(-x.shape[axis] // num_outputs) if sizes is None else sizes.tolist(), axis)


def _to_sequence(x: Tensor, sizes: Tensor | None = None, axis: int = 0, keepdims: int = 1) -> Any:
    if sizes is None:
        return list(x.split(1, axis) if keepdims else x.unbind(axis))
    return list(x.split(sizes.tolist(), axis))


def _pad(x: Tensor, pads: Tensor, value: Tensor | None = None, mode: str = "constant") -> Any:
    if mode != "constant":
        return NotImplemented
    sides = pads.reshape(2, -1).T.flip(0).flatten().tolist()  # torch has the last axis first
    return F.pad(x, sides, value=0 if value is None else value.item())


def _reduce(
    function: Any, x: Tensor, axes: Any = None, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Any:
    if axes is None or not axes.numel() or not x.is_floating_point():
        return NotImplemented
    return function(x, dim=axes.tolist(), keepdim=bool(keepdims))


def _pool(
    kind: str,
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    strides: Sequence[int] = (1,),
    pads: Sequence[int] = (),
    dilations: Sequence[int] = (),
    ceil_mode: int = 0,
    auto_pad: str = "NOTSET",
    count_include_pad: int = 0,
    storage_order: int = 0,
) -> Any:
    leaves_out_zeros = kind == "avg" and any(pads) and not count_include_pad
    if ceil_mode or auto_pad != "NOTSET" or prod(dilations) > 1 or leaves_out_zeros:
        return NotImplemented
    sides = [n for axis in reversed(range(len(pads) // 2)) for n in pads[axis :: len(pads) // 2]]
    x = F.pad(x, sides, value=0 if kind == "avg" else -torch.inf) if any(pads) else x
    return getattr(F, f"{kind}_pool{len(kernel_shape)}d")(x, kernel_shape, strides)


def _layer_norm(
    x: Tensor,
    weight: Tensor,
    bias: Any = None,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    y = F.layer_norm(x, x.shape[axis:], eps=epsilon) * weight
    return y if bias is None else y + bias


def _batch_norm(
    x: Tensor, *parts: Tensor, epsilon: float = 1e-5, momentum: float = 0, training_mode: int = 0
) -> Any:
    scale, bias, mean, variance = parts
    if training_mode:
        return NotImplemented
    return F.batch_norm(x, mean, variance, scale, bias, eps=epsilon)


def _cast(x: Tensor, *, to: int, saturate: int = 1) -> Any:
    return x.to(to_torch_dtype(ir.DataType(to))) if to in _CASTS else NotImplemented


def _plain(function: Any) -> Callable[..., Tensor]:
    """A function of the inputs alone."""
    return lambda *inputs: function(*inputs)


_ALIKE = ("Abs", "Neg", "Sqrt", "Reciprocal", "Exp", "Log", "Erf", "Sin", "Cos", "Tanh", "Sigmoid")
_ALIKE += ("Relu", "Add", "Sub", "Mul", "MatMul", "Where")  # type: ignore[assignment]

OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: _plain(getattr(torch, name.lower())) for name in _ALIKE},
    "Div": lambda a, b: a.div(b, rounding_mode=None if a.is_floating_point() else "trunc"),
    "Pow": lambda x, power: x.pow(power).to(x.dtype),
    "Sum": lambda *terms: reduce(torch.add, terms),
    "Max": lambda *terms: reduce(torch.maximum, terms),
    "Min": lambda *terms: reduce(torch.minimum, terms),
    "Clip": lambda x, low=None, high=None: (
        x if low is None and high is None else x.clamp(low, high)
    ),
    "Equal": _plain(torch.eq),
    "LeakyRelu": lambda x, alpha=0.01: F.leaky_relu(x, alpha),
    "PRelu": lambda x, slope: x.where(x >= 0, x * slope),
    "Gelu": lambda x, approximate="none": F.gelu(x, approximate=approximate),
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: (alpha * x + beta).clamp(0, 1),
    "HardSwish": _plain(F.hardswish),
    "Softplus": _plain(F.softplus),
    "Softmax": lambda x, axis=-1: x.softmax(axis),
    "LogSoftmax": lambda x, axis=-1: x.log_softmax(axis),
    "LayerNormalization": _layer_norm,
    "BatchNormalization": _batch_norm,
    "InstanceNormalization": lambda x, w, b, epsilon=1e-5: F.group_norm(x, len(w), w, b, epsilon),
    "ReduceMean": partial(_reduce, torch.mean),
    "ReduceSum": partial(_reduce, torch.sum),
    "ReduceL2": partial(_reduce, torch.linalg.vector_norm),
    "GlobalAveragePool": lambda x: x.mean([*range(2, x.dim())], keepdim=True),
    "MaxPool": partial(_pool, "max"),
    "AveragePool": partial(_pool, "avg"),
    "Identity": lambda x: x,
    "Cast": _cast,
    "Shape": lambda x, start=0, end=None: torch.tensor(x.shape[start:end], dtype=torch.int64).to(
        x.device
    ),
    "Reshape": _reshape,
    "Flatten": lambda x, axis=1: x.reshape(prod(x.shape[:axis]), prod(x.shape[axis:])),
    "Transpose": lambda x, perm=None: x.permute(perm or [*reversed(range(x.dim()))]),
    "Squeeze": lambda x, axes=None: x.squeeze() if axes is None else x.squeeze(axes.tolist()),
    "Unsqueeze": _unsqueeze,
    "Expand": lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, shape.tolist())),
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Split": _split,
    "SplitToSequence": _to_sequence,
    "SequenceAt": lambda sequence, index: sequence[index.item()],
    "SequenceEmpty": lambda dtype=None: [],
    "SequenceConstruct": lambda *tensors: list(tensors),
    "SequenceInsert": lambda sequence, x: [*sequence, x],
    "SequenceLength": lambda sequence: torch.tensor(len(sequence)),
    "ConcatFromSequence": lambda sequence, *, axis, new_axis=0: (
        torch.stack if new_axis else torch.cat
    )(sequence, axis),
    "Slice": _slice,
    "Gather": _gather,
    "Pad": _pad,
}
"""A tuple is several outputs, and a list is a sequence."""
