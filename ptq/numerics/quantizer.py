"""Quantizing an activation: `codes = encode(transform(x) / scale)`, in float32."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ptq.numerics.codes import round_with_gradient
from ptq.numerics.constants import kept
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


def rotate(x: Tensor, size: int) -> Tensor:
    """Multiply each run of `size` values on the last axis by an orthonormal Hadamard matrix.

    That spreads an outlier over its run. `size` is a power of two. The matrix is Sylvester's, which
    is symmetric, so rotating twice gives `x` back.
    """
    matrix = kept(_hadamard, size, x)
    return (x.unflatten(-1, (x.shape[-1] // size, size)) @ matrix / size**0.5).flatten(-2)


def _hadamard(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    matrix = pair = torch.tensor([[1, 1], [1, -1]], dtype=dtype, device=device)
    while len(matrix) < size:
        matrix = torch.kron(matrix, pair)
    return matrix


class InputTransform(NamedTuple):
    """`(x - shift) * mul`, channel by channel, then a rotation. The weight and bias undo it."""

    shift: Tensor | None = None
    mul: Tensor | None = None
    rotation: int | None = None
    """The size of the blocks of a Hadamard rotation. Only a linear layer can have one."""

    def __call__(self, x: Tensor, spatial: int = 0) -> Tensor:
        """Transform `x`, in float32. `spatial` is the number of axes after its channel axis."""
        x = x.float() if self.shift is None else x.float() - on_channels(self.shift, spatial)
        return self.rotated(x if self.mul is None else x * on_channels(self.mul, spatial))

    def rotated(self, x: Tensor) -> Tensor:
        """Apply the rotation alone, to an input or to a weight. It is its own inverse."""
        return x if self.rotation is None else rotate(x, self.rotation)

    def unrotated(self) -> "InputTransform":
        return self._replace(rotation=None)

    def on_power(self, power: Tensor) -> Tensor:
        """Transform each channel's mean square, taking the channels to be uncorrelated."""
        power = power if self.mul is None else power * self.mul.square()
        if self.rotation is None:
            return power
        return power.reshape(-1, self.rotation).mean(dim=1).repeat_interleave(self.rotation)

    def into_weight(self, weight: Tensor) -> Tensor:
        """The weight that gives the same product from the transformed input."""
        weight = weight if self.mul is None else weight / on_columns(self.mul, weight.shape)
        return self.rotated(weight)

    def out_of_weight(self, weight: Tensor) -> Tensor:
        """The inverse of `into_weight`."""
        weight = self.rotated(weight)
        return weight if self.mul is None else weight * on_columns(self.mul, weight.shape)


class Quantizer(NamedTuple):
    """How one activation is quantized: a layer's input, or a convolution's output."""

    scheme: Scheme
    scale: Tensor | None
    """The static scale, or None for dynamic scaling by each input's own maximum."""
    transform: InputTransform = InputTransform()
    spatial: int = 0
    """How many axes follow the channels. With per-token scales, one image counts as one token."""
    global_scale: Tensor | None = None
    """The static scale that the groups' dynamic scales are relative to, if the scheme has one."""

    @property
    def rounds(self) -> bool:
        """False for an input that stays in float."""
        return self.scheme.format.bits < 32

    def prepare(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The transformed input, and its scale, shaped to broadcast over it."""
        x = self.transform(x, self.spatial)
        if self.scale is not None:
            return x, on_channels(self.scale, self.spatial) if self.scale.dim() else self.scale
        if not (x.numel() and self.rounds):
            return x, x.new_ones(())
        if size := self.scheme.block_columns:
            return x, self.group_scales(x).repeat_interleave(size, dim=-1)[..., : x.shape[-1]]
        sizes = x.detach().abs()
        token = tuple(range(-1 - self.spatial, 0))
        amax = sizes.amax(token, keepdim=True) if self.scheme.block_rows else sizes.amax()
        return x, self.scheme.scale_for(amax)

    def group_scales(self, x: Tensor) -> Tensor:
        """A scale for each group along the last axis of a transformed input."""
        size, sizes = self.scheme.block_columns or x.shape[-1], x.detach().abs()
        sizes = F.pad(sizes, (0, missing)) if (missing := -x.shape[-1] % size) else sizes
        amax = sizes.unflatten(-1, (-1, size)).amax(dim=-1)
        return self.scheme.scale_for(amax, self.global_scale)

    def in_codes(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The input in units of codes, clamped but not yet rounded, and its scale."""
        x, scale = self.prepare(x)
        return (x / scale).clamp(self.scheme.format.lowest, self.scheme.format.largest), scale

    def fake_quantize(self, x: Tensor) -> Tensor:
        """The transformed input, rounded to what its codes stand for."""
        x, scale = self.prepare(x)
        return self.scheme.fake_quantize(x, scale) if self.rounds else x

    def straight_through(self, x: Tensor) -> Tensor:
        """Like `fake_quantize`, but the gradient passes through rounding (not clamping)."""
        if not self.rounds:
            return self.transform(x, self.spatial)
        exact, scale = self.in_codes(x)
        return round_with_gradient(exact, self.scheme.format) * scale
