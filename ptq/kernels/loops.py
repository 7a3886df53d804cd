"""The loops of the CPU kernels. numba compiles each at its first use, and caches it on disk.

Tensors come as addresses, with 0 for one that is absent. In generation, making an array of each
would take longer than a small layer's product. `vector.py` checks their sizes.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numpy import float32, int8, int16, int32

from ptq.kernels import simd
from ptq.kernels.simd import STEP, pointer

INT8, FLOAT_INT8, FP8, INT4 = range(4)
"""The kinds of dot product."""
_CACHED_ROWS = 32  # of the weight, which every input row meets before the next ones are read
_ROWS_AT_ONCE = 4  # of the input, which share the decoding of a weight


def _compiled(function: Callable[..., Any], parallel: bool = False) -> Any:
    options: Any = {"nogil": True, "error_model": "numpy", "parallel": parallel}
    try:
        return numba.njit(function, cache=True, **options)
    except RuntimeError:  # there is no folder for numba's cache, so each process compiles anew
        return numba.njit(function, **options)


@numba.njit(inline="always")
def _nearest(value: Any, grid: Any) -> Any:
    """`codes.round_`, on what `vector._grid` gives."""
    if len(grid) > 5:  # it is a table of levels. Only the branch that is taken is compiled
        return simd.nearest_level(value, grid)
    lowest, largest, smallest_octave = float32(grid[0]), float32(grid[1]), float32(grid[2])
    exponent = int32(0x7F800000 if grid[3] else 0)  # with no rounding, infinity has to stay
    low = lowest if value < lowest else value
    inside = largest if low > largest else low
    octave = int32(float32(inside).view(int32) & exponent).view(float32)
    large = float32(grid[3]) * (smallest_octave if octave < smallest_octave else octave)
    return (inside + large) - large if inside == inside else float32(grid[4])


@numba.njit(fastmath={"reassoc"})
def _sum(values: Any) -> Any:
    total = float32(0)
    for k in range(len(values)):
        total += values[k]
    return total


@_compiled
def round_rows(x: Any, rows: Any, inputs: Any, grid: Any, times_scale: Any, out: Any) -> None:
    """`Quantizer.prepare` and `Scheme.round` in one pass, bit for bit."""
    width, shift, mul, scales, scale_step = inputs
    shifts, muls = pointer(shift, float32), pointer(mul, float32)
    for row in range(rows):
        values = pointer(x + 4 * row * width, float32)
        codes = pointer(out + 4 * row * width, float32)
        scale = pointer(scales, float32)[row * scale_step] if scales else float32(1)
        factor = scale if times_scale else float32(1)
        for k in range(width):
            value = values[k] - shifts[k] if shift else values[k]
            value = (value * muls[k] if mul else value) / scale
            codes[k] = _nearest(value, grid) * factor


@_compiled
def rounding_errors(rows: Any, counts: Any, scales: Any, grid: Any, out: Any) -> None:
    """At each of a row's scales, the sum of its squared errors in codes, times `counts`."""
    lost = np.empty(rows.shape[1], float32)
    for row in range(len(rows)):
        values, weights = rows[row], counts[row % len(counts)]
        for trial in range(len(scales)):
            scale = scales[trial, row]
            for k in range(len(lost)):
                exact = values[k] / scale
                error = _nearest(exact, grid) - exact
                lost[k] = error * error * weights[k]
            out[trial, row] = _sum(lost)


@_compiled
def round_columns(columns: Any, exact: Any, spread: Any, steps: Any, grid: Any) -> None:
    """GPTQ's inner loop. `steps` has a row for each column, or one for them all."""
    for j in range(len(columns)):
        column, error, step = columns[j], exact[j], steps[j % len(steps)]
        for i in range(j):
            share, earlier = spread[i, j], exact[i]
            for k in range(len(column)):
                column[k] += share * earlier[k]
        for k in range(len(column)):
            column[k] = _nearest(column[k] / step[k], grid)
            error[k] -= column[k] * step[k]


@_compiled
def _scales(weight: Any, first: Any, last: Any) -> Any:
    """The scales of some rows, in float32."""
    scales, scale_bytes, scale_step = weight[3:6]
    out, start = np.empty((last - first) * scale_step or 1, int32), first * scale_step
    if scale_bytes == 2:
        for k in range(len(out)):
            out[k] = int32(pointer(scales, int16)[start + k]) << 16
    else:
        for k in range(len(out)):
            out[k] = pointer(scales, int32)[start + k]
    return out.view(float32)


@_compiled
def decode_rows(weight: Any, width: Any, zeros: Any, first: Any, last: Any, out: Any) -> None:
    """Some rows of a weight's codes times their scales, in float32."""
    kind, codes, size, _, _, scale_step, group_bits, shift, mask, factor = weight
    scales = _scales(weight, first, last)
    for row in range(last - first):
        own, values = codes + (first + row) * size, out + 4 * row * width
        scale = scales[row * scale_step] * float32(factor)
        if kind == FP8:
            for k in range(width):
                value = simd.fp8_value(pointer(own, int8)[k], int16(shift), int16(mask))
                pointer(values, float32)[k] = value * scale
        elif kind != INT4:
            for k in range(width):
                pointer(values, float32)[k] = float32(pointer(own, int8)[k]) * scale
        else:
            for k in range(0, width, STEP):
                group = row * scale_step + (k >> group_bits)
                zero = 8 + (pointer(zeros, int8)[first * scale_step + group] if zeros else 0)
                simd.decode_int4(own + k // 2, float32(zero), scales[group], values + 4 * k)


@_compiled
def _arranged(x: Any, rows: Any, inputs: Any, grid: Any, rounds: Any, kind: Any) -> Any:
    """The input's codes, in the type and the order in which the dot products read them."""
    width = inputs[0]
    padded = -(-width // STEP) * STEP
    out = np.empty((2 * rows, padded), float32)  # the second half is for the codes in plain order
    codes = np.int64(out.ctypes.data) + rows * out.strides[0] if rounds else x
    if rounds:
        round_rows(x, rows, inputs, grid, False, codes)
    for row in range(rows):
        values = pointer(codes + 4 * row * width, float32)
        own = np.int64(out.ctypes.data) + row * out.strides[0]
        if kind == INT4:
            for start in range(0, width, 64):
                for k in range(64):
                    pointer(own, float32)[start + k] = values[start + k % 8 * 8 + k // 8]
            continue
        for start in range(0, padded, STEP):
            first = min(start, width - STEP)
            for k in range(STEP):  # the last step may overlap the one before, and has zeros there
                source = first + (2 * k % STEP + 2 * k // STEP if kind == FP8 else k)
                value = values[source] if source >= start else float32(0)
                if kind == INT8:
                    pointer(own, int16)[start + k] = int32(value)
                else:
                    pointer(own, float32)[start + k] = value
    return out[:rows]


def _dots_of(rows: int) -> Any:
    """A function that multiplies so many input rows at once by the weight's rows in a range."""

    @numba.njit(inline="always")
    def dots(x: Any, weight: Any, groups: Any, y: Any, count: Any, start: Any, stop: Any) -> None:
        kind, codes, size, _, _, scale_step, group_bits, shift, mask, _ = weight
        for n in range(start, stop):
            own = codes + n * size
            if kind == INT8:
                sums = simd.dot_int8(rows, x, own, size)
            elif kind == FLOAT_INT8:
                sums = simd.dot_float_int8(rows, x, own, size)
            elif kind == FP8:
                sums = simd.dot_fp8(rows, x, own, size, int16(shift), int16(mask))
            else:
                sums = simd.dot_int4(rows, x, own, size, groups + 4 * n * scale_step, group_bits)
            for row in range(rows):
                pointer(y, float32)[row * count + n] = sums[row]

    return dots


_dots_of_one, _dots_of_several = _dots_of(1), _dots_of(_ROWS_AT_ONCE)


@_compiled
def _dot_rows(x: Any, inputs: Any, weight: Any, result: Any, first: Any, last: Any) -> None:
    kind, scale_step, factor = weight[0], weight[5], weight[9]
    (out, count, bias), scales = result, _scales(weight, first, last)
    groups, stride = np.int64(scales.ctypes.data) - 4 * first * scale_step, x.strides[0]
    for start in range(first, last, _CACHED_ROWS):
        stop, row = min(start + _CACHED_ROWS, last), 0
        while row < len(x):
            some, sums = (np.int64(x.ctypes.data) + row * stride, stride), out + 4 * row * count
            if row + _ROWS_AT_ONCE <= len(x):
                _dots_of_several(some, weight, groups, sums, count, start, stop)
                row += _ROWS_AT_ONCE
            else:
                _dots_of_one(some, weight, groups, sums, count, start, stop)
                row += 1
    for row in range(len(x)):
        y = pointer(out + 4 * row * count, float32)
        of_input = pointer(inputs[3], float32)[row * inputs[4]] if inputs[3] else float32(1)
        for n in range(first, last):
            of_weight = float32(1) if kind == INT4 else scales[(n - first) * scale_step]
            scaled = y[n] * float32(factor) * (of_input * of_weight)
            y[n] = scaled + pointer(bias, float32)[n] if bias else scaled


@_compiled
def multiply(
    x: Any, rows: Any, inputs: Any, grid: Any, rounds: Any, weight: Any, result: Any
) -> None:
    """Quantize a few rows, multiply them by the weight's codes, rescale and add the bias."""
    codes = _arranged(x, rows, inputs, grid, rounds, weight[0])
    _dot_rows(codes, inputs, weight, result, 0, result[1])


def _multiply_on_threads(
    x: Any, rows: Any, inputs: Any, grid: Any, rounds: Any, weight: Any, result: Any, threads: Any
) -> None:
    codes, count = _arranged(x, rows, inputs, grid, rounds, weight[0]), result[1]
    for index in numba.prange(threads):
        first, last = count * np.int64(index) // threads, count * np.int64(index + 1) // threads
        _dot_rows(codes, inputs, weight, result, first, last)


multiply_on_threads = _compiled(_multiply_on_threads, parallel=True)
