"""The linear operator: `nn.Linear`, and Hugging Face's `Conv1D`, whose weight is transposed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor, nn

    from ptq.layers.geometry import Geometry


class Linear:
    name = "linear"
    spatial = 0
    """How many axes follow the channels in its input."""

    def is_float_class(self, cls: type) -> bool:
        from torch import nn

        is_conv1d = cls.__name__ == "Conv1D" and cls.__module__.startswith("transformers.")
        return cls is nn.Linear or is_conv1d

    def describe(self, module: Any) -> dict[str, Any]:
        """The fields of a float layer's `Geometry`."""
        from torch import nn

        shape, transposed = tuple(module.weight.shape), not isinstance(module, nn.Linear)
        return {"shape": shape[::-1] if transposed else shape, "transposed": transposed}

    def float_layer(self, geometry: Geometry) -> nn.Module:
        """A float layer with this geometry, on the meta device and without a bias."""
        from torch import nn

        return nn.Linear(geometry.in_channels, geometry.shape[0], bias=False, device="meta")

    def stock_layout(self, geometry: Geometry, weight: Tensor) -> Tensor:
        """A weight with a row for each output, as the float layer holds it, or the reverse."""
        return weight.T if geometry.transposed else weight

    def product(self, geometry: Geometry, x: Tensor, weight: Tensor) -> Tensor:
        """The float operator, without its bias."""
        import torch

        return torch.nn.functional.linear(x, weight)

    def patches(self, geometry: Geometry, x: Tensor) -> Tensor:
        """The input as rows: the values that each output position multiplies by the weight."""
        return x

    def output_sizes(self, geometry: Geometry, sizes: Sequence[int]) -> list[int]:
        """The sizes of the output's spatial axes, from those of the input's."""
        return []

    def onnx_node(self, geometry: Geometry) -> tuple[str, dict[str, Any]]:
        """The type and the attributes of the ONNX node for `product`."""
        return "MatMul", {}
