"""Transposed convolutions, with any stride, padding, output padding, dilation and groups.

One is a plain convolution, with its kernel reversed, of an input that has `stride - 1` zeros
between its values. `patches` shows it so, which is all that the solver needs to know.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from ptq.errors import PtqError
from ptq.operators.conv import onnx_attributes, spans, windows

if TYPE_CHECKING:
    from torch import Tensor, nn

    from ptq.layers.geometry import Geometry

_SETTINGS = ("stride", "dilation", "groups")  # named alike in torch and `Geometry`


class ConvTranspose:
    def __init__(self, spatial: int) -> None:
        self.name, self.spatial = f"conv_transpose{spatial}d", spatial

    def is_float_class(self, cls: type) -> bool:
        return cls is self._float_class()

    def describe(self, module: Any) -> dict[str, Any]:
        shape = module.out_channels, module.in_channels // module.groups, *module.kernel_size
        sides = zip(module.padding, module.output_padding, strict=True)
        return {key: getattr(module, key) for key in _SETTINGS} | {
            "shape": shape,
            "padding": ((0, 0),) * self.spatial,
            "cropping": tuple((both, both - extra) for both, extra in sides),
        }

    def float_layer(self, geometry: Geometry) -> nn.Module:
        sizes = geometry.in_channels, geometry.shape[0], geometry.shape[2:]
        return self._float_class()(*sizes, bias=False, device="meta", **stock_settings(geometry))

    def stock_layout(self, geometry: Geometry, weight: Tensor) -> Tensor:
        """torch has [in, out / groups, *kernel]: within each group, the two axes change places."""
        return weight.unflatten(0, (geometry.groups, -1)).transpose(1, 2).flatten(0, 1)

    def product(self, geometry: Geometry, x: Tensor, weight: Tensor) -> Tensor:
        import torch

        transposed = getattr(torch.nn.functional, self.name)
        return transposed(x, self.stock_layout(geometry, weight), **stock_settings(geometry))

    def patches(self, geometry: Geometry, x: Tensor) -> Tensor:
        import torch

        sizes = zip(x.shape[-self.spatial :], geometry.stride, strict=True)
        spread = x.new_zeros(*x.shape[: -self.spatial], *((n - 1) * step + 1 for n, step in sizes))
        steps: list[Any] = [..., *(slice(None, None, step) for step in geometry.stride)]
        spread[tuple(steps)] = x
        axes = reversed([*zip(spans(geometry), geometry.cropping, strict=True)])
        spread = torch.nn.functional.pad(spread, [n - 1 - cut for n, cuts in axes for cut in cuts])
        return windows(geometry, spread, (1,) * self.spatial).flip([*range(-self.spatial, 0)])

    def output_sizes(self, geometry: Geometry, sizes: Sequence[int]) -> list[int]:
        axes = zip(sizes, geometry.stride, spans(geometry), geometry.cropping, strict=True)
        return [(size - 1) * step + span - sum(cuts) for size, step, span, cuts in axes]

    def onnx_node(self, geometry: Geometry) -> tuple[str, dict[str, Any]]:
        own = stock_settings(geometry)
        sides = {"pads": [*own["padding"]] * 2, "output_padding": [*own["output_padding"]]}
        return "ConvTranspose", onnx_attributes(geometry) | sides

    def _float_class(self) -> Any:
        from torch import nn

        return getattr(nn, f"ConvTranspose{self.spatial}d")


def stock_settings(geometry: Geometry) -> dict[str, Any]:
    """The arguments that torch's layer and its function have in common."""
    return {key: getattr(geometry, key) for key in _SETTINGS} | {
        "padding": tuple(before for before, _ in geometry.cropping),
        "output_padding": tuple(before - after for before, after in geometry.cropping),
    }


def call_at_size(
    call: Callable[..., Tensor],
    geometry: Geometry,
    input: Tensor,
    output_size: Sequence[int] | None = None,
    **options: Any,
) -> Tensor:
    """Give torch's `output_size` argument to a `call` of the layer that takes only the input.

    One more zero at the end of the input makes the output a whole stride longer, and it is then
    cut. So hooks, checks and graphs all see a layer of one fixed geometry.
    """
    import torch

    if output_size is None:
        return call(input, **options)
    sizes, wanted = input.shape[-geometry.spatial :], list(output_size)[-geometry.spatial :]
    extra = stock_settings(geometry)["output_padding"]
    least = [n - more for n, more in zip(geometry.output_sizes(sizes), extra, strict=True)]
    if not all(
        n <= size < n + s for n, size, s in zip(least, wanted, geometry.stride, strict=True)
    ):
        raise PtqError(f"an input of size {list(sizes)} cannot give an output of size {wanted}")
    longer = call(torch.nn.functional.pad(input, [0, 1] * geometry.spatial), **options)
    kept: list[Any] = [..., *map(slice, wanted)]
    return longer[tuple(kept)].contiguous()
