"""A layer's input as rows, in the shapes for which IREE picks matrix instructions.

IREE 3.14 picks them only where it knows, as it compiles, that the rows fill an instruction's tile.
So rows of zeros are added, and a dynamic number of rows is split into tiles: [tiles, 16, width].
With dynamic rows, the weight has to fill whole tiles too.
"""

from math import prod
from typing import Any

import onnx_ir as ir
import torch
import torch.nn.functional as F
from torch import Tensor

from ptq.export.onnx.nodes.builder import Nodes
from ptq.layers.geometry import Geometry

_TILE, _TILE_DEPTH = 16, 32  # an instruction multiplies [16, 32] by [32, 16]
_FEWEST_ROWS = 8  # a fixed number of rows needs no padding from here on


class Rows:
    """The nodes that take the input `x` to rows and tiles, and the result back."""

    def __init__(self, nodes: Nodes, x: ir.Value, shape: list[Any]) -> None:
        """`shape` is that of `x`. Its last size has to be a number."""
        self.nodes, self.x = nodes, x
        *self.leading, self.width = shape
        fixed = [size for size in self.leading if isinstance(size, int)]
        self.count = prod(fixed) if len(fixed) == len(self.leading) else None
        """How many rows there are. None if that is dynamic."""

    def flattened(self) -> ir.Value:
        if len(self.leading) == 1:
            return self.x
        return self.nodes.op("Reshape", self.x, self.nodes.integers(self.count or -1, self.width))

    def tiled(self, rows: ir.Value) -> ir.Value:
        op, integers = self.nodes.op, self.nodes.integers
        if self.count is None:
            self._end = op("Shape", rows, end=1)
            tiles = op("Div", op("Add", self._end, integers(_TILE - 1)), integers(_TILE))
            missing = op("Sub", op("Mul", tiles, integers(_TILE)), self._end)
            columns = -self.width % _TILE_DEPTH
            pads = op("Concat", integers(0, 0), missing, integers(columns), axis=0)
            padded = _matrix(op("Pad", rows, pads), self.width + columns)
            return op("Reshape", padded, integers(-1, _TILE, self.width + columns))
        if self.count >= _FEWEST_ROWS:
            return rows
        self._end = integers(self.count)
        return op("Pad", rows, integers(0, 0, _TILE - self.count, 0))

    def weight(self, codes: Tensor) -> Tensor:
        """What to multiply the tiles by, for a weight of [outputs, width]."""
        if self.count is not None:
            return codes.T
        sides = (0, -self.width % _TILE_DEPTH, 0, -len(codes) % _TILE)
        return F.pad(codes.view(torch.uint8), sides).view(codes.dtype).T

    def untiled(self, y: ir.Value, width: int) -> ir.Value:
        op, integers = self.nodes.op, self.nodes.integers
        if self.count is None:
            y = op("Reshape", y, integers(-1, width + -width % _TILE))
            if width % _TILE:
                y = op("Slice", y, integers(0), integers(width), integers(1))
        elif self.count >= _FEWEST_ROWS:
            return y
        return _matrix(op("Slice", y, integers(0), self._end, integers(0)), width, self.count)

    def unflattened(self, y: ir.Value, width: int) -> ir.Value:
        op, integers = self.nodes.op, self.nodes.integers
        if len(self.leading) == 1:
            return y
        if self.count is not None:
            return op("Reshape", y, integers(*self.leading, width))
        shape = op("Concat", op("Shape", self.x, end=len(self.leading)), integers(width), axis=0)
        y = op("Reshape", y, shape)
        y.dtype, y.shape = ir.DataType.FLOAT, ir.Shape([*self.leading, width])
        return y


def patches(
    nodes: Nodes, geometry: Geometry, x: ir.Value, shape: list[Any]
) -> tuple[ir.Value, list[Any]]:
    """What a convolution's kernel covers at each position, and the shape of that.

    `x` is one group of the padded input, as [batch, channels, height, width], and `shape` that of
    the layer's own input. The result is [batch, height, width, channels * kernel]. A volume has
    one more axis in both.
    """
    counts = [1] * (2 - geometry.spatial)
    x = nodes.op("Unsqueeze", x, nodes.integers(2)) if counts else x
    sizes = geometry.output_sizes(shape[2:])
    axes = zip(sizes, geometry.shape[2:], geometry.stride, geometry.dilation, strict=True)
    for count, kernel, stride, gap in axes:
        step = 1 if geometry.skips_positions else stride  # those were skipped before the Q
        indices = step * torch.arange(count)[:, None] + gap * torch.arange(kernel)
        places = nodes.constant(f"patches_{len(counts)}_{count}", indices)
        x = nodes.op("Gather", x, places, axis=2 + 2 * len(counts))  # adds an axis for the kernel
        counts.append(count)
    width = prod(geometry.shape[1:])
    rank = 2 + 2 * len(counts)
    x = nodes.op("Transpose", x, perm=[*range(0, rank, 2), *range(1, rank, 2)])
    return nodes.op("Reshape", x, nodes.integers(-1, *counts, width)), [shape[0], *counts, width]


def _matrix(value: ir.Value, width: int, rows: int | None = None) -> ir.Value:
    """State the width, which ONNX's shape inference loses at a dynamic Pad or Slice."""
    value.dtype, value.shape = ir.DataType.FLOAT, ir.Shape([rows, width])
    return value
