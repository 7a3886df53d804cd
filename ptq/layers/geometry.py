"""What a layer computes, apart from its numbers, and which float layers ptq can stand in for.

Weights are always laid out [out, in / groups, *kernel], so that the rest of ptq can treat every
operator alike. What differs between them is in `ptq/operators/`.
"""

import copy
import inspect
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from math import prod
from typing import Any, Literal, Self

import torch
import torch.nn.functional as F
from pydantic import NonNegativeInt, PositiveInt, model_validator
from torch import Tensor, nn

from ptq.execution.patching import patched
from ptq.execution.placement import has_foreign_hooks
from ptq.numerics.quantizer import on_channels
from ptq.operators import OPERATORS
from ptq.operators.conv_transpose import ConvTranspose, call_at_size
from ptq.recipe.settings import Operator, Strict

_HOLDERS = ("_parameters", "_buffers", "_modules")


class Geometry(Strict):
    """A layer's operator, weight shape and convolution settings."""

    op: Operator
    shape: tuple[NonNegativeInt, ...]
    transposed: bool = False
    """The float layer held its weight as [in, out], as Hugging Face's Conv1D does."""
    stride: tuple[PositiveInt, ...] = ()
    dilation: tuple[PositiveInt, ...] = ()
    padding: tuple[tuple[int, int], ...] = ()
    """(before, after) for each spatial axis."""
    padding_mode: Literal["zeros", "reflect", "replicate", "circular"] = "zeros"
    groups: PositiveInt = 1
    cropping: tuple[tuple[int, int], ...] = ()
    """Only a transposed convolution has this: what it cuts from each end of its output's axes."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        spatial, axes = OPERATORS[self.op].spatial, (self.stride, self.dilation, self.padding)
        cropped = spatial if isinstance(OPERATORS[self.op], ConvTranspose) else 0
        if {self.spatial, *map(len, axes)} != {spatial} or len(self.cropping) != cropped:
            raise ValueError(f"its sizes are not those of a {self.op} layer")
        return self

    @property
    def spatial(self) -> int:
        """The number of axes after the channels: 0 for a linear layer, and 2 for images."""
        return len(self.shape) - 2

    @property
    def in_channels(self) -> int:
        return self.shape[1] * self.groups

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.shape[1] == 1

    @property
    def skips_positions(self) -> bool:
        """Whether it is a strided convolution with a kernel of size 1, which skips some inputs."""
        return prod(self.shape[2:]) == 1 and prod(self.stride) > 1 and not self.cropping

    @property
    def reduction(self) -> int:
        """How many products are summed into each output."""
        return prod(self.shape[1:])

    def on_channels(self, values: Tensor) -> Tensor:
        """Per-channel values, shaped to broadcast over an input or an output."""
        return on_channels(values.reshape(-1), self.spatial)

    def on_rows(self, values: Tensor) -> Tensor:
        """Per-output-channel values, shaped to broadcast over the weight."""
        return values.reshape(-1, *[1] * (self.spatial + 1))

    def stock_layout(self, weight: Tensor) -> Tensor:
        """From ptq's layout to the float layer's, or back."""
        return OPERATORS[self.op].stock_layout(self, weight)

    def grouped(self, weight: Tensor) -> Tensor:
        """The weight as [groups, a group's outputs, a group's inputs, kernel taps]."""
        return weight.reshape(self.groups, self.shape[0] // self.groups, self.shape[1], -1)

    def column_max(self, weight: Tensor) -> Tensor:
        """For each input channel, the largest magnitude among the weights that multiply it."""
        return self.grouped(weight.abs()).amax(dim=1).amax(dim=-1).flatten()

    def column_energy(self, weight: Tensor) -> Tensor:
        """For each input channel, the sum of squares of the weights that multiply it."""
        return self.grouped(weight.square()).sum(dim=1).sum(dim=-1).flatten()

    @property
    def pads_with_zeros(self) -> bool:
        """Whether the kernel reads zeros that are not the input's, as a transposed one does."""
        return bool(self.cropping) or (self.padding_mode == "zeros" and any(map(any, self.padding)))

    def channels_last(self, x: Tensor) -> Tensor:
        return x.movedim(-1 - self.spatial, -1)

    def patches(self, x: Tensor) -> Tensor:
        """What each output reads of an input, padding included: [*positions, channel, *kernel]."""
        return OPERATORS[self.op].patches(self, x)

    def apply(self, x: Tensor, weight: Tensor) -> Tensor:
        """The operator without its bias, in the dtype of its operands."""
        return OPERATORS[self.op].product(self, x, weight)

    def output_sizes(self, sizes: Sequence[int]) -> list[int]:
        return OPERATORS[self.op].output_sizes(self, sizes)

    def onnx_node(self) -> tuple[str, dict[str, Any]]:
        return OPERATORS[self.op].onnx_node(self)


def stock_class(module: nn.Module) -> Any:
    """The operator's float class that the module is or derives from, such as nn.Linear, or None."""
    classes = type(module).__mro__
    return next((c for c in classes for op in OPERATORS.values() if op.is_float_class(c)), None)


def geometry_of(module: nn.Module) -> Geometry:
    """The geometry of a float layer for which `stock_class` is not None."""
    stock = stock_class(module)
    (operator,) = (each for each in OPERATORS.values() if each.is_float_class(stock))
    return Geometry(op=operator.name, **operator.describe(module))


def float_weight(module: Any, geometry: Geometry) -> Tensor:
    """A float layer's weight in float32 and in ptq's layout. It may share the layer's memory."""
    return geometry.stock_layout(module.weight.detach().float()).contiguous()


def of_fixed_geometry(layers: Iterable[Any]) -> AbstractContextManager[None]:
    """While this is open, float layers take an `output_size` as quantized ones do."""
    calls = ((m, geometry) for m in layers if (geometry := geometry_of(m)).cropping)
    return patched("_call_impl", [(m, partial(call_at_size, m._call_impl, g)) for m, g in calls])


def obstacle(module: nn.Module) -> str | None:
    """Why a quantized layer cannot stand in for this float one, if it cannot."""
    stock = stock_class(module)
    if stock is None:
        other = f"{type(module).__name__} is not a linear layer or a convolution"
        return vars(module).get("why_float") or other  # a constant of an ONNX graph has its own
    for method in ("forward", "_conv_forward"):
        own = getattr(type(module), method, 0) is not getattr(stock, method, 0)
        if method in vars(module) or (own and not _behaves_as_linear(module)):
            return f"{type(module).__name__} has a forward of its own, which would be lost"
    if has_foreign_hooks(module):
        return "it has forward hooks, which would be lost"
    return None


def _behaves_as_linear(module: Any) -> bool:
    """Whether a subclass of nn.Linear adds no state and gives the same results, like Falcon's."""
    stock = nn.Linear(3, 2, module.bias is not None, device="meta")
    alike = all(vars(module)[k].keys() == vars(stock)[k].keys() for k in _HOLDERS)
    added = vars(module).keys() - vars(stock).keys()
    if not (isinstance(module, nn.Linear) and alike and all(k.startswith("_is_hf") for k in added)):
        return False
    generator, probe = torch.Generator().manual_seed(0), copy.copy(module)
    weight, bias, x = (torch.randn(s, generator=generator) for s in ((2, 3), (2,), (4, 5, 3)))
    vars(probe)["_parameters"] = {"weight": weight, "bias": None if module.bias is None else bias}
    x = x * torch.logspace(-3, 6, 5)[:, None]
    try:
        one_argument = len(inspect.signature(probe.forward).parameters) == 1
        expected = F.linear(x, weight, probe.bias)
        return one_argument and torch.allclose(probe.forward(x), expected, 1e-4)
    except Exception:
        return False
