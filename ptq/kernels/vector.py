"""A CPU kernel for a few input rows, which decodes each weight in a register as it multiplies.

Generating a token reads every weight once, so memory bandwidth sets the speed, and codes are a
quarter of float32's size. numba compiles the kernel for this processor at first use, and caches it
on disk.
"""

import threading
from typing import Any

import numba
import numpy as np
import torch
from numba.extending import intrinsic
from torch import Tensor

from ptq.numerics.formats import NATIVE_FORMATS, Format

_RUNNING = threading.Lock()  # numba's default thread pool takes one caller at a time
_LAST = threading.local()
_NO_BIAS = np.zeros(0, np.float32)


def few_rows(
    x: Tensor, scale: Tensor, weight: Tensor, weight_scale: Tensor, bias: Tensor | None
) -> Tensor:
    """`(x @ weight.T) * (scale * weight_scale) + bias` in float32. `x` and `weight` are codes."""
    values = np.ascontiguousarray(x.float().numpy())
    codes = np.ascontiguousarray(weight.view(torch.int8).numpy())
    out = np.empty((len(values), len(codes)), np.float32)
    scales = scale.numpy().ravel(), weight_scale.numpy().ravel()
    added = _NO_BIAS if bias is None else bias.detach().numpy().ravel()
    with _RUNNING:
        if getattr(_LAST, "threads", None) != (threads := torch.get_num_threads()):
            numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]
            torch.set_num_threads(threads)  # starting numba's threads resets OpenMP's count
            _LAST.threads = threads
        _multiply(values, codes, *scales, added, *_LAYOUTS[weight.dtype], out)
    return torch.from_numpy(out)


def _layout(fmt: Format) -> tuple[np.int32, np.float32]:
    """The format's mantissa bits, and the factor that turns `_dot`'s result into true values."""
    unit = 1 if fmt.is_integer else fmt.smallest_normal * 2**30
    return np.int32(fmt.mantissa_bits or 0), np.float32(unit)


_LAYOUTS = {fmt.dtype: _layout(fmt) for fmt in NATIVE_FORMATS.values()}


@intrinsic
def _fp8(_: Any, byte: Any, mantissa_bits: Any) -> Any:
    """An FP8 code's value, scaled so that the format's smallest normal is 2^-30.

    The code's bits go into a float32 with the exponent raised by 96, which avoids float32's slow
    subnormals. Call that float v. For a subnormal code, v has an implicit leading 1 that the code
    lacks, and the true value is 2v - 2^-30. For a normal code the true value is v, and 2v - 2^-30
    is at least v. So the smaller of the two is always right.

    This is written as LLVM IR because numba widens integers to 64 bits, which would halve the
    number of values in a SIMD vector.
    """

    def build(context: Any, ir: Any, signature: Any, arguments: Any) -> Any:
        integer, real = (context.get_value_type(t) for t in (numba.int32, numba.float32))
        wide, shift = ir.sext(arguments[0], integer), ir.sub(integer(23), arguments[1])
        bits = ir.or_(ir.shl(ir.and_(wide, integer(0x7F)), shift), integer(96 << 23))
        value = ir.bitcast(bits, real)
        subnormal = ir.fsub(ir.fadd(value, value), real(2.0**-30))
        size = ir.select(ir.fcmp_ordered("<", subnormal, value), subnormal, value)
        return ir.bitcast(ir.or_(ir.bitcast(size, integer), ir.and_(wide, integer(-(2**31)))), real)

    return numba.float32(numba.int8, numba.int32), build


@numba.njit(fastmath={"reassoc", "contract"})
def _dot(values: Any, codes: Any, mantissa_bits: Any) -> Any:
    total = np.float32(0)
    if mantissa_bits:
        for k in range(len(codes)):
            total += values[k] * _fp8(codes[k], mantissa_bits)  # type: ignore[call-arg]
    else:
        for k in range(len(codes)):
            total += values[k] * np.float32(codes[k])
    return total


def _multiply_rows(
    values: Any,
    codes: Any,
    scale: Any,
    weight_scale: Any,
    bias: Any,
    bits: Any,
    unit: Any,
    out: Any,
) -> None:
    for n in numba.prange(len(codes)):
        own = weight_scale[n] if len(weight_scale) > 1 else weight_scale[0]
        for m in range(len(values)):
            y = _dot(values[m], codes[n], bits) * unit * (scale[m if len(scale) > 1 else 0] * own)
            out[m, n] = y + bias[n] if len(bias) else y


try:
    _multiply = numba.njit(_multiply_rows, parallel=True, nogil=True, cache=True)
except RuntimeError:  # there is no folder for numba's cache, so each process compiles anew
    _multiply = numba.njit(_multiply_rows, parallel=True, nogil=True)
