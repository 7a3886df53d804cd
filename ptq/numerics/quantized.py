"""A quantized weight, and the grid that its layer's bias has to lie on in integer runtimes."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ptq.numerics import scales
from ptq.numerics.codes import decode, decode_finite, round_with_gradient
from ptq.numerics.formats import FORMATS
from ptq.numerics.quantizer import Quantizer
from ptq.numerics.schemes import Scales, Scheme


class Quantized(NamedTuple):
    """A quantized weight, as it is stored. `Scales` has the formula for its real values."""

    scheme: Scheme
    shape: tuple[int, ...]
    """[out, in / groups, *kernel]."""
    codes: Tensor
    """As `Scheme.pack` stores them, with no NaN."""
    stored_scale: Tensor
    zero_point: Tensor | None = None
    global_scale: Tensor | None = None

    @classmethod
    def from_codes(cls, scheme: Scheme, codes: Tensor, fitted: Scales) -> Self:
        """Build a weight from codes given as float32 numbers, which are rounded and stored."""
        scale, zero_point, global_scale, _, stored = fitted
        if stored is None:
            stored = scales.to_storage(scale, scheme.scale_format, global_scale)
        zero_point = None if zero_point is None else zero_point.to(torch.int8)
        packed = scheme.pack(codes).contiguous()
        return cls(scheme, tuple(codes.shape), packed, stored, zero_point, global_scale)

    @property
    def fitted(self) -> Scales:
        return self.scheme.read_scales(self.stored_scale, self.zero_point, self.global_scale)

    @property
    def scale(self) -> Tensor:
        """The scale of each block in float32, with any global scale multiplied in."""
        return self.fitted.scale

    def float_codes(self) -> Tensor:
        return decode(self.scheme.unpack(self.codes, self.shape))

    def scales(self) -> Tensor:
        """The scale of each code, shaped to broadcast over them."""
        return self.scheme.spread(self.scale, self.shape)

    def centered(self, values: Tensor | None = None) -> Tensor:
        """The weight in units of its scales: the codes, minus `Scales.zeros` if there are any.

        `values` replaces the stored codes if given. With `via_fp8` the result is a little off the
        codes: a kernel that multiplies in FP8 first rounds each code times its scale to FP8.
        """
        codes = self.scheme.unpack(self.codes, self.shape) if values is None else values
        if self.scheme.via_fp8:
            in_fp8, factor = scales.split_for_fp8(scale := self.scale)
            products = decode(codes) * self.scheme.spread(in_fp8, self.shape)
            back = self.scheme.spread(factor / scale, self.shape)
            return round_with_gradient(products, FORMATS["e4m3fn"]) * back
        if (zeros := self.fitted.zeros) is None:
            return codes
        return decode(codes) - self.scheme.spread(zeros, self.shape)

    def dequantize(self, scratch: Sequence[Tensor] = ()) -> Tensor:
        """The real values. `scratch` is as in `decode_finite`."""
        fitted, spread = self.fitted, partial(self.scheme.spread, shape=self.shape)
        is_centred = fitted.zero_point is None and not self.scheme.via_fp8
        codes = self.scheme.unpack(self.codes, self.shape) if is_centred else self.centered()
        values = decode_finite(codes, spread(fitted.scale), scratch)
        return values if fitted.offset is None else values.add_(spread(fitted.offset))

    def rows(self, ids: Tensor) -> "Quantized":
        """Some rows of a matrix, one for each element of `ids`."""
        codes = F.embedding(ids, self.codes.view(torch.uint8)).reshape(-1, self.codes.shape[1])
        rows = self._replace(shape=(len(codes), self.shape[1]), codes=codes.view(self.codes.dtype))
        if not self.scheme.block_rows:
            return rows
        blocks = ids.flatten() // self.scheme.block_rows
        return rows._replace(
            scheme=self.scheme._replace(block_rows=1),
            stored_scale=self.stored_scale[blocks],
            zero_point=None if self.zero_point is None else self.zero_point[blocks],
        )


def bias_step(scheme: Scheme, weight_scale: Tensor, inputs: Quantizer) -> Tensor | None:
    """The scale of the int32 bias in INT8 runtimes: the input scale times the weight scale.

    None unless the weight and the input are both int8, with a static input scale and no groups.
    """
    is_int8 = scheme.format.name == inputs.scheme.format.name == "int8"
    has_grid = is_int8 and not scheme.grouped
    return inputs.scale * weight_scale if has_grid and inputs.scale is not None else None


def on_grid(bias: Tensor, step: Tensor | None) -> Tensor:
    """The bias rounded to a multiple of `step`, or unchanged if `step` is None."""
    return bias if step is None else (bias / step).round() * step
