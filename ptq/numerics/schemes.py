"""A scheme: which values share a scale, and how they are fitted, encoded and packed.

There is one convention for using a scale: real = code * scale.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ptq.numerics import packing, scales
from ptq.numerics.codes import encode, round_
from ptq.numerics.constants import constant
from ptq.numerics.formats import Format
from ptq.numerics.pairs import pair_reach

# QOp multiplies two scales, and the product has to stay a normal float32.
SMALLEST_SCALE = 2.0**-63
# The names of the standard block formats, by format, block rows, block columns and scale format.
_BLOCK_FORMATS: dict[tuple[object, ...], str] = {
    ("e2m1", 1, 16, "e4m3fn"): "nvfp4",
    ("e2m1", 1, 32, "e8m0"): "mxfp4",
    ("e4m3fn", 1, 32, "e8m0"): "mxfp8",
    ("e4m3fn", 128, 128, None): "fp8-block",
}
# A CPU tries every range on this many weights before moving on, so that they stay in its cache.
_CACHED = 2**16


class Scales(NamedTuple):
    """What `Scheme.fit` chooses for a weight: real = (code - zero_point) * scale + offset."""

    scale: Tensor
    """One for each block, like any zero points or offsets. It includes any global scale."""
    zero_point: Tensor | None = None
    global_scale: Tensor | None = None
    offset: Tensor | None = None
    stored: Tensor | None = None
    """The scales as they are stored, if that cannot be told from their values."""

    @property
    def zeros(self) -> Tensor | None:
        """Where zero lies among each block's codes, if not at 0. It may be between two."""
        return self.zero_point if self.offset is None else -self.offset / self.scale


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
    via_fp8: bool = False
    """Whether code * scale is rounded to FP8 when a weight is decoded. See `Quantized.centered`."""

    @property
    def has_global_scale(self) -> bool:
        return self.scale_format == "e4m3fn"

    @property
    def grouped(self) -> bool:
        """Whether the scales are by group or tile, and not by tensor, channel or token."""
        return self.block_columns is not None or self.block_rows not in (None, 1)

    @property
    def block_format(self) -> str | None:
        """The scheme's name if it is a standard block format, such as nvfp4."""
        key = self.format.name, self.block_rows, self.block_columns, self.scale_format
        return _BLOCK_FORMATS.get(key)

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

    def fit(
        self,
        weight: Tensor,
        method: str = "max",
        *,
        percentile: float = 100.0,
        power: Tensor | None = None,
        zero_point: bool = False,
        limit_pairs: bool = False,
        signed: bool = False,
        global_scale: Tensor | None = None,
        errors: Callable[..., Tensor] | None = None,
    ) -> Scales:
        """Choose a weight's scales. `method` is the recipe's `weights.range`.

        `power`, for the method `weighted`, is the mean square of the input that each weight
        multiplies. `errors` is a quicker stand-in for `Scheme.rounding_errors`.

        Integers have one more code below zero than above. With `signed`, a block whose largest
        weight is positive gets a negative scale, so that this weight can take that code.
        """
        rows, fmt, middle = self.blocks(weight), self.format, None
        if signed:
            signs = torch.where(rows.amax(dim=1) > -rows.amin(dim=1), -1.0, 1.0)
            rows = rows * signs[:, None]
        if zero_point:
            low, high = rows.amin(dim=1).clamp(max=0), rows.amax(dim=1).clamp(min=0)
            middle = (low + high) / 2
            amax = (high - low) * (fmt.largest / (fmt.largest - fmt.lowest))
        elif limit_pairs:
            amax = pair_reach(weight).reshape(len(rows), -1).amax(dim=1)
        else:
            amax = rows.abs().amax(dim=1)
        if method == "percentile":
            real = self.blocks(torch.ones_like(weight, dtype=torch.bool)).sum(dim=1, keepdim=True)
            above = real - (real.double() * percentile / 100).ceil().long().minimum(real)
            clipped = rows.abs().topk(int(above.max()) + 1, dim=1).values.gather(1, above)[:, 0]
            amax = torch.where(clipped > 0, clipped, amax)  # a sparse row would lose everything
        if method == "mse" or (method == "weighted" and power is not None):
            counts = rows.new_ones(())
            if method == "weighted" and power is not None:
                counts = self.blocks((power / power.max().clamp(min=1e-30)).expand_as(weight))
            trials = self._trial_ranges(method)
            amax = self.best_range(rows, counts, amax, trials, errors, global_scale, middle)
        elif signed:
            amax = amax * (fmt.largest / -fmt.lowest)
        scale, shape = self.scale_for(amax, global_scale), self.scale_shape(weight.shape)
        scale = scale * signs if signed else scale
        scale = scales.nearest_for_fp8(scale.reshape(shape)) if self.via_fp8 else scale
        zeros = None if middle is None else self._zero_point(middle, scale).reshape(shape)
        return Scales(scale.reshape(shape), zeros, global_scale)

    def _trial_ranges(self, method: str) -> list[float]:
        """The ranges that `fit` tries for each block, as multiples of its maximum."""
        has_8_bits = self.format.bits == 8
        if method == "mse" and has_8_bits:
            return [2 ** (-step / 16) for step in range(33)]
        if self.scale_format == "e8m0":
            return [1.0, 0.5, 2.0]
        if self.format.mantissa_bits is None:
            narrow = [1 - step / 32 for step in range(14)]
            return [1.0, 0.98, 0.96, 0.93, 0.9, 0.85, 0.8, 0.7] if has_8_bits else narrow
        # A float format loses no precision to a wider range. So try up to twice the maximum, to
        # find the range that puts the most important weights nearest to codes.
        return [2 ** (step / 8) for step in (*range(8), *(() if has_8_bits else (-1, -2, -3)))]

    def best_range(
        self,
        rows: Tensor,
        counts: Tensor,
        amax: Tensor,
        trials: list[float],
        errors: Callable[..., Tensor] | None = None,
        global_scale: Tensor | None = None,
        middle: Tensor | None = None,
    ) -> Tensor:
        """For each row, the range with the least squared error, among `trials` times `amax`.

        `counts` weights each value's error. `middle` is each row's centre, if it has a zero point.
        """
        scheme = self._replace(margin=0)  # headroom goes on top of the best range
        factors, counts = constant(trials, amax), counts.to(rows.device).expand_as(rows)
        tried = scheme.scale_for(factors[:, None] * amax, global_scale)
        in_codes = (errors or Scheme.rounding_errors)(scheme, rows, counts, tried, middle)
        return amax * factors[(in_codes * (tried / tried[0]).square()).argmin(dim=0)]

    def rounding_errors(
        self, rows: Tensor, counts: Tensor, tried: Tensor, middle: Tensor | None
    ) -> Tensor:
        """Each row's squared error at each scale in `tried`. In codes, so no square overflows."""
        step, errors = max(1, _CACHED // rows.shape[1]) if rows.is_cpu else len(rows), tried.clone()
        for part in (slice(start, start + step) for start in range(0, len(rows), step)):
            for scale, error in zip(tried[:, part], errors[:, part], strict=True):
                exact = rows[part] / scale[:, None]
                if middle is not None:
                    exact += self._zero_point(middle[part], scale)[:, None]
                lost = round_(exact.clone(), self.format).sub_(exact)
                torch.sum(lost.square_().mul_(counts[part]), dim=1, out=error)
        return errors

    def _zero_point(self, middle: Tensor, scale: Tensor) -> Tensor:
        """The code of zero that puts `middle` in the middle of the codes."""
        return round_((self.format.lowest + self.format.largest) / 2 - middle / scale, self.format)

    def encode(self, values: Tensor, scale: Tensor) -> Tensor:
        """The codes of `values`, in the format's dtype. `scale` has to broadcast over them."""
        return encode(values / scale, self.format)

    def round(self, values: Tensor, scale: Tensor) -> Tensor:
        """Like `encode`, but the codes are returned as float32 numbers."""
        return round_(values / scale, self.format)

    def round_weight(self, weight: Tensor, fitted: Scales) -> Tensor:
        """The nearest codes to a weight, as float32 numbers."""
        codes = weight / self.spread(fitted.scale, weight.shape)
        if (zeros := fitted.zeros) is not None:
            codes += self.spread(zeros, weight.shape)
        return round_(codes, self.format)

    def round_column(self, column: Tensor, scale: Tensor | None) -> tuple[Tensor, Tensor]:
        """GPTQ's step: a column's codes, and the values that they stand for. Overwrites `column`.

        With no `scale`, the column is in units of codes already.
        """
        codes = round_(column if scale is None else column.div_(scale), self.format)
        return codes, codes if scale is None else codes * scale

    def fake_quantize(self, values: Tensor, scale: Tensor) -> Tensor:
        return self.round(values, scale).mul_(scale)

    def pack(self, codes: Tensor) -> Tensor:
        """Codes as they are stored: in their own shape for 8 bits, and two to a byte for 4."""
        stored = encode(codes, self.format)
        is_packed = self.format.bits == 4
        return packing.pack(stored.float().flatten(1), self.format) if is_packed else stored

    def unpack(self, stored: Tensor, shape: Sequence[int]) -> Tensor:
        """The inverse of `pack`: one element for each code."""
        if self.format.bits != 4:
            return stored
        return packing.unpack(stored, self.format, prod(shape[1:])).reshape(tuple(shape))

    def read_scales(
        self, stored: Tensor, zero_point: Tensor | None = None, global_scale: Tensor | None = None
    ) -> Scales:
        """A weight's scales in float32, from the tensors that hold them."""
        return Scales(scales.from_storage(stored, global_scale), zero_point, global_scale)

    def storage(self, shape: Sequence[int]) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        """The shape and dtype that a weight's codes, scales and any zero points are stored in."""
        packed = (shape[0], -(-prod(shape[1:]) // 2)), torch.uint8
        return {
            "codes": packed if self.format.bits == 4 else (tuple(shape), self.format.dtype),
            "scale": (self.scale_shape(shape), scales.dtype_of(self.scale_format)),
            "zero_point": (self.scale_shape(shape), torch.int8),
        }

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
