"""The CPU kernels: rounding an input, decoding a weight, and the product of a few rows.

Generating a token reads every weight once, so memory sets the speed, and codes are a quarter or an
eighth of float32's size. `FewRows` decodes each in a register as it multiplies. With more rows,
the weight is decoded for torch's matmul.

`devices.py` and `table.py` say which inputs and weights these kernels may be given.
"""

import math
import os
import threading
from functools import cache
from typing import Any, NamedTuple

import numba
import torch
from torch import Tensor

from ptq.errors import PtqError
from ptq.kernels import loops
from ptq.numerics.codes import AS_FLOAT16
from ptq.numerics.formats import MOST_INT8_TERMS, UNQUANTIZED, Format
from ptq.numerics.quantized import Quantized
from ptq.numerics.quantizer import InputTransform, Quantizer
from ptq.numerics.schemes import Scheme

_CPU = torch.device("cpu")
_RUNNING = threading.Lock()  # numba's default thread pool takes one caller at a time
_PROCESS = os.getpid()  # numba's threads do not survive a fork
_LAST = threading.local()
_WHOLE_ROW = 40  # the bits of a group that no row reaches the end of


@cache
def _grid(fmt: Format) -> tuple[float, ...]:
    """How `loops.round_rows` rounds to the format. Integers are one octave with a step of 1."""
    if fmt is UNQUANTIZED:
        return fmt.lowest, fmt.largest, 0.0, 0.0, math.nan
    if fmt.is_table:
        return tuple(map(float, fmt.rising_levels))
    if fmt.is_integer:
        return fmt.lowest, fmt.largest, 128.0, 1.5 * 2**23 / 128, 0.0
    large = 1.5 * 2**23 / fmt.steps_per_octave
    return fmt.lowest, fmt.largest, fmt.smallest_normal, large, math.nan


@cache
def _layout(scheme: Scheme, width: int) -> tuple[Any, ...]:
    """The kind; a row's bytes and scales; a group's bits; FP8's shift and mask; a sum's factor."""
    fmt, group = scheme.format, scheme.block_columns
    scales = -(-width // group) if group else scheme.block_rows or 0
    row = width * fmt.bits // 8, scales, group.bit_length() - 1 if group else _WHOLE_ROW
    if fmt.bits == 4:
        return loops.INT4, *row, 0, 0, 2.0**-28
    if fmt.is_integer:
        return loops.FLOAT_INT8, *row, 0, 0, 1.0
    up, mask, factor = AS_FLOAT16[fmt.dtype]  # the kernels start with the code in the top byte
    return loops.FP8, *row, 8 - up, mask & -1 << up, factor


def prepared(inputs: Quantizer, x: Tensor) -> tuple[Tensor, InputTransform, Tensor]:
    """The input, the part of its transform that is left for a kernel to do, and its scale."""
    if inputs.scale is not None:  # then there is no rotation
        return x, inputs.transform, inputs.scale
    x, scale = inputs.prepare(x)
    return x, InputTransform(), scale.contiguous()


def rounded(inputs: Quantizer, x: Tensor, times_scale: bool) -> tuple[Tensor, Tensor]:
    """A linear layer's input codes in float32, or the values they stand for, and their scale."""
    x, transform, scale = prepared(inputs, x)
    x, grid = x.float().contiguous(), _grid(inputs.scheme.format)
    out, addresses = torch.empty_like(x), _inputs(x.shape[-1], transform, scale)
    rows = math.prod(x.shape[:-1])
    loops.round_rows(x.data_ptr(), rows, addresses, grid, times_scale, out.data_ptr())
    return out, scale


def rounding_errors(rows: Tensor, counts: Tensor, scales: Tensor, fmt: Format) -> Tensor:
    """[trials, rows], like `scales`: each row's sum of squared errors in codes, times `counts`."""
    counts = counts[:1] if counts.stride(0) == 0 else counts
    arrays = [each.float().contiguous().numpy() for each in (rows, counts, scales)]
    out = torch.empty_like(scales, memory_format=torch.contiguous_format)
    loops.rounding_errors(*arrays, _grid(fmt), out.numpy())
    return out


def round_columns(
    columns: Tensor, exact: Tensor, spread: Tensor, steps: Tensor | None, fmt: Format
) -> None:
    """`rounding.round_columns` for one group."""
    steps = columns.new_ones(1, columns.shape[1]) if steps is None else steps
    arrays = (each.numpy() for each in (columns, exact, spread.contiguous(), steps))
    loops.round_columns(*arrays, _grid(fmt))


def decoded(weight: Quantized, rows: range, out: Tensor) -> Tensor:
    """Some rows of `weight.dequantize()`, written to the start of the float32 buffer `out`."""
    width, zeros = weight.shape[1], _address(weight.zero_point, weight.stored_scale.numel())
    out = out[: len(rows) * width].view(len(rows), width)
    loops.decode_rows(_weight(weight), width, zeros, rows.start, rows.stop, out.data_ptr())
    return out


class FewRows(NamedTuple):
    """A linear layer as the addresses of its tensors. They have to stay where they are."""

    inputs: tuple[int, ...]
    grid: tuple[float, ...]
    rounds: bool
    weight: tuple[Any, ...]
    outputs: int

    @classmethod
    def of(
        cls, transform: InputTransform, scale: Tensor | None, fmt: Format | None, weight: Quantized
    ) -> "FewRows":
        """Inputs are rounded to `fmt`. If that is None, they are codes already."""
        (count, width), described = weight.shape, _weight(weight)
        if described[0] == loops.FLOAT_INT8 and fmt and fmt.is_integer and width <= MOST_INT8_TERMS:
            described = loops.INT8, *described[1:]
        grid = _grid(fmt or UNQUANTIZED)
        return cls(_inputs(width, transform, scale), grid, fmt is not None, described, count)

    def __call__(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """The layer's output in float32. With a scale for each row, `x` has just those rows."""
        inputs, grid, rounds, weight, count = self
        x = x if x.dtype is torch.float32 and x.is_contiguous() else x.float().contiguous()
        out = torch.empty(*x.shape[:-1], count, dtype=torch.float32, device=_CPU)
        rows = x.numel() // inputs[0]
        result = out.data_ptr(), count, _address(bias, 4 * count)
        if (threads := torch.get_num_threads()) == 1 or os.getpid() != _PROCESS:
            loops.multiply(x.data_ptr(), rows, inputs, grid, rounds, weight, result)
            return out
        with _RUNNING:
            if getattr(_LAST, "threads", None) != threads:
                numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]
                torch.set_num_threads(threads)  # starting numba's threads resets OpenMP's count
                _LAST.threads = threads
            arguments = x.data_ptr(), rows, inputs, grid, rounds, weight, result
            loops.multiply_on_threads(*arguments, threads)
        return out


def _inputs(width: int, transform: InputTransform, scale: Tensor | None) -> tuple[int, ...]:
    shift, mul = _address(transform.shift, 4 * width), _address(transform.mul, 4 * width)
    count = 1 if scale is None else scale.numel()
    return width, shift, mul, _address(scale, 4 * count), int(count > 1)


def _weight(weight: Quantized) -> tuple[Any, ...]:
    scheme, count = weight.scheme, weight.shape[0]
    kind, size, scales, *rest = _layout(scheme, weight.shape[1])
    codes, scale_bytes = _address(weight.codes, count * size), 2 if scheme.scale_format else 4
    scale = _address(weight.stored_scale, scale_bytes * (count * scales or 1))
    return kind, codes, size, scale, scale_bytes, scales, *rest


def _address(tensor: Tensor | None, size: int) -> int:
    """Where the tensor's `size` bytes are. The caller keeps the tensor alive."""
    if tensor is None:
        return 0
    if tensor.nbytes != size or not (tensor.is_cpu and tensor.is_contiguous()):
        raise PtqError(
            f"a quantized layer has a tensor ({tensor.dtype} {list(tensor.shape)} on "
            f"{tensor.device}) that does not fit its other tensors, or its input on the CPU"
        )
    return tensor.data_ptr()
