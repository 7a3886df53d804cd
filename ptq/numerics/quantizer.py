"""Quantizing an activation: `codes = encode(transform(x) / scale)`, in float32."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ptq.numerics.schemes import Scheme


def on_channels(values: Tensor, spatial: int) -> Tensor:
    """One value for each channel, shaped to broadcast over an activation with `spatial` axes."""
    return values.reshape(-1, *[1] * spatial) if spatial else values


def on_columns(values: Tensor, shape: Sequence[int]) -> Tensor:
    """One value for each input channel, shaped to broadcast over a weight of this shape.

    In a grouped convolution, each group's rows get the values of that group's own channels.
    """
    columns = values.reshape(-1, shape[1], *[1] * (len(shape) - 2))
    groups = len(columns)
    return columns if groups == 1 else columns.repeat_interleave(shape[0] // groups, dim=0)


class InputTransform(NamedTuple):
    """`(x - shift) * mul`, channel by channel. The layer's weight and bias undo it."""

    shift: Tensor | None = None
    mul: Tensor | None = None

    def __call__(self, x: Tensor, spatial: int = 0) -> Tensor:
        """Transform `x`, in float32. `spatial` is the number of axes after its channel axis."""
        x = x.float() if self.shift is None else x.float() - on_channels(self.shift, spatial)
        return x if self.mul is None else x * on_channels(self.mul, spatial)

    def on_power(self, power: Tensor) -> Tensor:
        """Apply the multiplier to each channel's mean square, such as a Hessian's diagonal."""
        return power if self.mul is None else power * self.mul.square()

    def on_patches(self, rows: Tensor, taps: int) -> Tensor:
        """Apply the multiplier, but not the shift, to the input rows that a Hessian is built from.

        A row has `taps` consecutive values for each channel, one for each position in the kernel.
        """
        return rows if self.mul is None else rows * self.mul.repeat_interleave(taps)

    def into_weight(self, weight: Tensor) -> Tensor:
        """The weight that gives the same product from the transformed input."""
        return weight if self.mul is None else weight / on_columns(self.mul, weight.shape)

    def out_of_weight(self, weight: Tensor) -> Tensor:
        """The inverse of `into_weight`."""
        return weight if self.mul is None else weight * on_columns(self.mul, weight.shape)


class Quantizer(NamedTuple):
    """How one activation is quantized: a layer's input, or a convolution's output."""

    scheme: Scheme
    scale: Tensor | None
    """The static scale, or None for dynamic scaling by each input's own maximum."""
    transform: InputTransform = InputTransform()
    spatial: int = 0
    """How many axes follow the channels. With per-token scales, one image counts as one token."""

    def prepare(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The transformed input, and its scale."""
        assert not self.scheme.grouped, "only weights have scales for groups"
        x = self.transform(x, self.spatial)
        if self.scale is not None:
            return x, on_channels(self.scale, self.spatial) if self.scale.dim() else self.scale
        if not x.numel():
            return x, x.new_ones(())
        sizes = x.detach().abs()
        token = tuple(range(-1 - self.spatial, 0))
        amax = sizes.amax(token, keepdim=True) if self.scheme.block_rows else sizes.amax()
        return x, self.scheme.scale_for(amax)

    def in_codes(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The input in units of codes, clamped but not yet rounded, and its scale."""
        x, scale = self.prepare(x)
        return (x / scale).clamp(self.scheme.format.lowest, self.scheme.format.largest), scale

    def fake_quantize(self, x: Tensor) -> Tensor:
        """The transformed input, rounded to what its codes stand for."""
        return self.scheme.fake_quantize(*self.prepare(x))
