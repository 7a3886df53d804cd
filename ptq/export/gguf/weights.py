"""A model's tensors as a GGUF file sees them, and where each of the file's tensors comes from."""

from collections.abc import Iterator
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ptq.execution.paging import own_tensors, paged_in, resident
from ptq.layers import QuantEmbedding, QuantLayer, parts_of
from ptq.layers.base import QuantModule, total_bias
from ptq.layers.embedding import table_of
from ptq.layers.geometry import geometry_of, stock_class
from ptq.numerics.quantized import Quantized

_VALUES_AT_ONCE = 2**22


class Weight(NamedTuple):
    """One tensor of a module. A matrix has a row for each output channel, even a Conv1D's."""

    module: Any
    key: str

    @property
    def is_quantized(self) -> bool:
        return self.key == "weight" and isinstance(self.module, QuantModule)

    @property
    def shape(self) -> tuple[int, ...]:
        if self.is_quantized:
            return tuple(self.module.record.geometry.shape)
        return tuple(self.oriented(getattr(self.module, self.key)).shape)

    def quantized(self) -> Quantized:
        with resident(own_tensors([self.module])):
            is_layer = isinstance(self.module, QuantLayer)
            weight = parts_of(self.module).weight if is_layer else table_of(self.module)[0]
            return weight._replace(
                codes=weight.codes.cpu().detach(), stored_scale=weight.stored_scale.cpu()
            )

    def floats(self) -> Tensor:
        """The values of a tensor that is not quantized."""
        is_corrected = isinstance(self.module, QuantLayer)
        own: Any = total_bias(self.module) if is_corrected else getattr(self.module, self.key)
        return self.oriented(paged_in(own)).cpu()

    def oriented(self, tensor: Tensor) -> Tensor:
        """From the module's layout to the file's, or back."""
        is_layer = self.key == "weight" and stock_class(self.module)
        return tensor.T if is_layer and geometry_of(self.module).transposed else tensor

    def values(self, rows: Tensor | None = None) -> Iterator[Tensor]:
        """These rows in float32, or else all of them, some at a time."""
        shape = self.shape or (1,)
        parts = in_parts(torch.arange(shape[0]) if rows is None else rows, prod(shape[1:]))
        if self.is_quantized:
            weight = self.quantized()
            return (weight.rows(some).dequantize() for some in parts)
        whole = self.floats().reshape(shape)
        return (whole[some].float() for some in parts)


class Source(NamedTuple):
    """Some rows of one of the model's tensors, in the file's order. None is all, as they are."""

    name: str
    rows: Tensor | None = None


Placement = dict[str, list[Source]]
"""What each of a file's tensors holds. A tensor of experts has a source for each of them."""


def in_parts(rows: Tensor, width: int) -> tuple[Tensor, ...]:
    return rows.split(max(1, _VALUES_AT_ONCE // max(1, width)))


def weights_of(model: nn.Module) -> dict[str, Weight]:
    """The tensors that the model saves. One that is tied has only the first of its names."""
    found: dict[object, tuple[str, Weight]] = {}
    for name, module in model.named_modules():
        own: dict[str, object] = {}
        if isinstance(module, QuantModule):
            holder = module.holder or module if isinstance(module, QuantEmbedding) else module
            found.setdefault(holder, (f"{name}.weight", Weight(holder, "weight")))
        else:
            own = {
                k: t
                for k, t in module._buffers.items()
                if k not in module._non_persistent_buffers_set
            }
        for key, tensor in (module._parameters | own).items():
            if isinstance(tensor, Tensor) and tensor.is_floating_point():
                found.setdefault(id(tensor), (f"{name}.{key}".lstrip("."), Weight(module, key)))
    return dict(found.values())
