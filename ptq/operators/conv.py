"""Convolutions, with any stride, padding, padding mode, dilation and groups."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor, nn

    from ptq.layers.geometry import Geometry

_SETTINGS = ("stride", "dilation", "padding_mode", "groups")  # named alike in torch and `Geometry`


class Conv:
    def __init__(self, spatial: int) -> None:
        self.name, self.spatial = f"conv{spatial}d", spatial

    def is_float_class(self, cls: type) -> bool:
        return cls is self._float_class()

    def describe(self, module: Any) -> dict[str, Any]:
        if isinstance(module.padding, str):
            gaps = [d * (k - 1) for d, k in zip(module.dilation, module.kernel_size, strict=True)]
            padding = [(s // 2, s - s // 2) if module.padding == "same" else (0, 0) for s in gaps]
        else:
            padding = [(amount, amount) for amount in module.padding]
        same = {key: getattr(module, key) for key in _SETTINGS}
        return {"shape": tuple(module.weight.shape), "padding": tuple(padding), **same}

    def float_layer(self, geometry: Geometry) -> nn.Module:
        sizes = geometry.in_channels, geometry.shape[0], geometry.shape[2:]
        same, padding = {key: getattr(geometry, key) for key in _SETTINGS}, stock_padding(geometry)
        return self._float_class()(*sizes, padding=padding, bias=False, device="meta", **same)

    def stock_layout(self, geometry: Geometry, weight: Tensor) -> Tensor:
        return weight

    def product(self, geometry: Geometry, x: Tensor, weight: Tensor) -> Tensor:
        import torch

        padding: Any = stock_padding(geometry)
        if geometry.padding_mode != "zeros" or padding == "same":
            x, padding = padded(geometry, x), 0
        conv = getattr(torch.nn.functional, self.name)
        return conv(x, weight, None, geometry.stride, padding, geometry.dilation, geometry.groups)

    def patches(self, geometry: Geometry, x: Tensor) -> Tensor:
        """A view of each output's receptive field: [..., *positions, channel, *kernel]."""
        return windows(geometry, padded(geometry, x), geometry.stride)

    def output_sizes(self, geometry: Geometry, sizes: Sequence[int]) -> list[int]:
        axes = zip(sizes, geometry.stride, spans(geometry), geometry.padding, strict=True)
        return [(size + sum(sides) - span) // step + 1 for size, step, span, sides in axes]

    def onnx_node(self, geometry: Geometry) -> tuple[str, dict[str, Any]]:
        """A Conv pads only with zeros. For any other mode, its input has to be padded already."""
        sides = geometry.padding if geometry.padding_mode == "zeros" else [(0, 0)] * self.spatial
        pads = [amount for side in zip(*sides, strict=True) for amount in side]
        return "Conv", onnx_attributes(geometry) | {"pads": pads}

    def _float_class(self) -> Any:
        from torch import nn

        return getattr(nn, self.name.capitalize())


def spans(geometry: Geometry) -> list[int]:
    """How many places the dilated kernel covers along each axis."""
    axes = zip(geometry.shape[2:], geometry.dilation, strict=True)
    return [gap * (size - 1) + 1 for size, gap in axes]


def windows(geometry: Geometry, x: Tensor, stride: Sequence[int]) -> Tensor:
    """What the kernel covers of a padded input at each step: [..., *steps, channel, *kernel]."""
    spatial = geometry.spatial
    for span, step, gap in zip(spans(geometry), stride, geometry.dilation, strict=True):
        # Each unfold appends an axis, so the next spatial axis moves to the same place.
        x = x.unfold(-spatial, span, step)[..., ::gap]
    return x.movedim(-1 - 2 * spatial, -1 - spatial)


def onnx_attributes(geometry: Geometry) -> dict[str, Any]:
    return {
        "kernel_shape": list(geometry.shape[2:]),
        "strides": list(geometry.stride),
        "dilations": list(geometry.dilation),
        "group": geometry.groups,
    }


def stock_padding(geometry: Geometry) -> tuple[int, ...] | str:
    """The padding as torch's layers take it. Only "same" can pad the two sides unequally."""
    sides = geometry.padding
    return tuple(a for a, _ in sides) if all(a == b for a, b in sides) else "same"


def padded(geometry: Geometry, x: Tensor) -> Tensor:
    """An input, or the bytes of its codes, with the convolution's padding."""
    import torch

    if not any(map(any, geometry.padding)):
        return x
    amounts = [amount for axis in reversed(geometry.padding) for amount in axis]
    mode = "constant" if geometry.padding_mode == "zeros" else geometry.padding_mode
    # Not every mode can pad bytes, so they go through float16, which holds 0 to 255 exactly.
    wide = x.half() if x.dtype == torch.uint8 else x
    return torch.nn.functional.pad(wide, amounts, mode).to(x.dtype)
