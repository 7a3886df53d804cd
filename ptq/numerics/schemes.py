"""Which values share a scale, and the one convention for using it: real = code * scale."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ptq.numerics import scales
from ptq.numerics.codes import encode, round_
from ptq.numerics.formats import Format

# QOp multiplies two scales, and the product has to stay a normal float32.
SMALLEST_SCALE = 2.0**-63


class Scheme(NamedTuple):
    """A format, the block of values that share a scale, and how that scale is computed.

    A tensor is treated as a matrix, with a row for each output channel of a weight or for each
    token of an input. A block is (`block_rows`, `block_columns`), where None means the whole axis.
    So per-tensor is (None, None), per-channel or per-token is (1, None), and groups are (1, n).
    """

    format: Format
    block_rows: int | None = None
    block_columns: int | None = None
    power_of_two: bool = False
    margin: int = 0
    scale_format: str | None = None
    """What a group's scale is stored in, if not float32. `scales.py` has the formats."""

    @property
    def has_global_scale(self) -> bool:
        return self.scale_format == "e4m3fn"

    @property
    def grouped(self) -> bool:
        """Whether the scales are by group or tile, and not by tensor, channel or token."""
        return self.block_columns is not None or self.block_rows not in (None, 1)

    def scale_for(self, amax: Tensor, global_scale: Tensor | None = None) -> Tensor:
        """The scale that fits magnitudes up to `amax * 2**margin` into the format.

        Where scales have a format of their own, it is the nearest that this holds.
        """
        if self.scale_format == "e8m0":
            scale = scales.mx_scale(amax.float(), self.format)
        else:
            # Divide by a tensor. Given a Python number, a GPU multiplies by the reciprocal instead,
            # which rounds differently from ONNX.
            scale = amax.float() / amax.new_full((), self.format.largest, dtype=torch.float32)
        scale = scale.clamp(min=SMALLEST_SCALE)
        if self.power_of_two:
            scale = scales.power_of_two_above(scale)
        return scales.nearest(scale * 2.0**self.margin, self.scale_format, global_scale)

    def global_scale_for(self, amax: Tensor) -> Tensor | None:
        """The global scale of a tensor with this maximum, if the scheme has one."""
        if not self.has_global_scale:
            return None
        return scales.global_scale_for(amax, self.format) * 2.0**self.margin

    def encode(self, values: Tensor, scale: Tensor) -> Tensor:
        """The codes of `values`, in the format's dtype. `scale` has to broadcast over them."""
        return encode(values / scale, self.format)

    def round(self, values: Tensor, scale: Tensor, zero_point: Tensor | None = None) -> Tensor:
        """Like `encode`, but the codes are returned as float32 numbers."""
        codes = values / scale
        return round_(codes if zero_point is None else codes.add_(zero_point), self.format)

    def fake_quantize(self, values: Tensor, scale: Tensor) -> Tensor:
        return self.round(values, scale).mul_(scale)

    def scale_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The shape of a weight's scales: the number of blocks along each axis that is split."""
        sides = ((shape[0], self.block_rows), (prod(shape[1:]), self.block_columns))
        return tuple(-(-size // block) for size, block in sides if block)

    def blocks(self, weight: Tensor) -> Tensor:
        """The weight with one row for each block. Blocks at its edges are filled with zeros."""
        matrix = weight.flatten(1)
        rows, columns = self._block_of(weight.shape)
        if any(missing := (0, -matrix.shape[1] % columns, 0, -len(matrix) % rows)):
            matrix = F.pad(matrix, missing)
        tiles = matrix.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
        return tiles.transpose(1, 2).reshape(-1, rows * columns)

    def spread(self, scale: Tensor, shape: Sequence[int]) -> Tensor:
        """A weight's scales or zero points, shaped to broadcast over the weight."""
        if not self.grouped:
            return scale.reshape(-1, *[1] * (len(shape) - 1))
        rows, columns = self._block_of(shape)
        grid = scale.reshape(-(-shape[0] // rows), -1)
        wide = grid[:, None, :, None].expand(-1, rows, -1, columns).flatten(2).flatten(0, 1)
        return wide[: shape[0], : prod(shape[1:])].reshape(tuple(shape))

    def _block_of(self, shape: Sequence[int]) -> tuple[int, int]:
        rows, columns = shape[0], prod(shape[1:])
        return min(self.block_rows or rows, rows), min(self.block_columns or columns, columns)
