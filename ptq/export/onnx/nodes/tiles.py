"""A batched matmul of any sizes, as a larger batch of matmuls whose sizes suit IREE.

IREE 3.14 picks matrix instructions only where it knows, as it compiles, that the matrices fill
them. The batch may be dynamic. So a fixed axis is padded with zeros, and a dynamic one is also cut
into tiles, which join the batch. Tiles along the sum are added up afterwards.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import onnx_ir as ir

from ptq.export.onnx.nodes.builder import Nodes

Size = int | ir.Value
"""A number, or a vector of one integer that the graph computes."""

# For the rows, the terms of the sum and the columns: what a fixed size is rounded up to, and the
# tile of a dynamic one. The keys and values are copied for each tile of rows.
_MULTIPLES, _TILES = (16, 32, 16), (32, 128, 128)


class _Axis(NamedTuple):
    size: Size
    tiles: Size
    tile: int
    padded: Size
    missing: Size


class Tiles:
    """The nodes that take [batch, rows, terms] and [batch, terms, columns] to tiles, and back."""

    def __init__(self, nodes: Nodes, values: Sequence[ir.Value], shapes: Sequence[Any]) -> None:
        self.nodes, self.values = nodes, values
        self.batch, *sizes = (
            self._size(values[operand], shapes[operand], axis)
            for operand, axis in ((0, 0), (0, 1), (0, 2), (1, 2))
        )
        self.rows, self.terms, self.columns = axes = list(
            map(self._axis, sizes, _MULTIPLES, _TILES)
        )
        self.are_needed = any(axis.missing != 0 for axis in axes)
        self.grid = self.batch, self.rows.tiles, self.columns.tiles, self.terms.tiles

    def operands(self) -> tuple[ir.Value, ir.Value]:
        """Each has a tile for every place in `grid`."""
        a, b = self.values
        return (
            self._cut(a, self.rows, self.terms, [0, 1, 3, 2, 4], lacks=2),
            self._cut(b, self.terms, self.columns, [0, 3, 1, 2, 4], lacks=1),
        )

    def joined(self, y: ir.Value) -> ir.Value:
        """The whole product, from that of the tiles."""
        op, rows, columns = self.nodes.op, self.rows, self.columns
        y = self._reshaped(y, *self.grid, rows.tile, columns.tile)
        y = op("ReduceSum", y, self.nodes.integers(3), keepdims=0)
        y = op("Transpose", y, perm=[0, 1, 3, 2, 4])
        y = self._reshaped(y, self.batch, rows.padded, columns.padded)
        bounds = self._vector(0, 0), self._vector(rows.size, columns.size), self._vector(1, 2)
        return _stated(op("Slice", y, *bounds), self.batch, rows.size, columns.size)

    def _cut(self, x: ir.Value, down: _Axis, across: _Axis, perm: Any, lacks: int) -> ir.Value:
        """`perm` puts the tiles in the order of `grid`, and they are repeated along `lacks`."""
        op, tile = self.nodes.op, (down.tile, across.tile)
        x = op("Pad", x, self._vector(0, 0, 0, 0, down.missing, across.missing))
        x = _stated(x, self.batch, down.padded, across.padded)
        x = self._reshaped(x, self.batch, down.tiles, down.tile, across.tiles, across.tile)
        x = op("Unsqueeze", op("Transpose", x, perm=perm), self.nodes.integers(lacks))
        x = _stated(op("Expand", x, self._vector(*self.grid, *tile)), *self.grid, *tile)
        return self._reshaped(x, reduce(self._times, self.grid), *tile)

    def _size(self, x: ir.Value, shape: Any, axis: int) -> Size:
        if shape is not None and isinstance(shape[axis], int):
            return int(shape[axis])
        return self.nodes.op("Shape", x, start=axis, end=axis + 1)

    def _axis(self, size: Size, multiple: int, tile: int) -> _Axis:
        if isinstance(size, int):
            missing = -size % multiple
            return _Axis(size, 1, size + missing, size + missing, missing)
        op, integers = self.nodes.op, self.nodes.integers
        tiles = op("Div", op("Add", size, integers(tile - 1)), integers(tile))
        padded = op("Mul", tiles, integers(tile))
        return _Axis(size, tiles, tile, padded, op("Sub", padded, size))

    def _times(self, a: Size, b: Size) -> Size:
        if isinstance(a, int) and isinstance(b, int):
            return a * b
        return self.nodes.op("Mul", self._vector(a), self._vector(b))

    def _vector(self, *sizes: Any) -> ir.Value:
        if all(isinstance(size, int) for size in sizes):
            return self.nodes.integers(*sizes)
        parts = [self.nodes.integers(n) if isinstance(n, int) else n for n in sizes]
        return parts[0] if len(parts) == 1 else self.nodes.op("Concat", *parts, axis=0)

    def _reshaped(self, x: ir.Value, *sizes: Size) -> ir.Value:
        return _stated(self.nodes.op("Reshape", x, self._vector(*sizes)), *sizes)


def _stated(value: ir.Value, *sizes: Size) -> ir.Value:
    """State the fixed sizes, which ONNX's shape inference loses beside computed ones."""
    value.dtype = ir.DataType.FLOAT
    value.shape = ir.Shape([size if isinstance(size, int) else None for size in sizes])
    return value
