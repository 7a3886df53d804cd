"""A float32 matmul that decodes the weight's codes as it goes, a tile at a time on a CPU."""

import threading
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from ptq.kernels import devices
from ptq.kernels.float32 import product
from ptq.numerics.codes import decode_finite
from ptq.numerics.formats import NATIVE_FORMATS
from ptq.numerics.quantized import Quantized
from ptq.numerics.schemes import Scheme

_TILE = 2**21  # weights decoded at once, which bounds the memory of a call
_SCRATCH = threading.local()
_FORMATS = {fmt.dtype: fmt for fmt in NATIVE_FORMATS.values()}
# One thread of `vector.py` outruns a few of torch's, which make several passes over the data.
_MOST_THREADS_TO_BEAT = 4


def float_mm(values: Tensor, weight: Quantized) -> Tensor:
    """`values @ weight.dequantize().T`, for a matrix of values."""
    count, width = weight.shape
    if torch.compiler.is_compiling() and values.shape[0] == 1:
        return (values * weight.dequantize()).sum(dim=1)[None]  # fuses, unlike a matmul
    if not is_eager_cpu(values) or not 0 < width <= _TILE or not count:
        return values @ weight.dequantize().T
    vector, step, parts = one_pass_kernels(values), _TILE // width, []
    for rows in (range(count)[start : start + step] for start in range(0, count, step)):
        if vector and vector.reads(weight):
            tile = vector.decoded(weight, rows, _scratch()[1])
        else:
            some = weight if step >= count else weight.rows(torch.arange(rows.start, rows.stop))
            tile = decode_finite(some.centered(), some.scales(), _scratch())
        parts.append(product(values, tile))
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)


def as_weight(codes: Tensor, scale: Tensor) -> Quantized | None:
    """A matrix of 8-bit codes with a scale for it or for each row. None for any other dtype."""
    if codes.dtype not in _FORMATS:
        return None
    scheme = Scheme(_FORMATS[codes.dtype], 1 if scale.dim() else None)
    return Quantized(scheme, tuple(codes.shape), codes, scale)


def is_eager_cpu(x: Tensor) -> bool:
    """Whether `x` is a plain CPU tensor that is not being compiled or traced."""
    traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
    traced = traced or is_in_torch_dispatch_mode()
    return not traced and x.is_cpu and type(x) is Tensor


def vector_kernels(x: Tensor) -> Any:
    """The module `vector.py`, if it can run on this input, or else None."""
    return (
        _vector()
        if is_eager_cpu(x) and not x.requires_grad and devices.has_vector_kernel()
        else None
    )


def one_pass_kernels(x: Tensor) -> Any:
    """Like `vector_kernels`, for its kernels that use one thread."""
    vector = vector_kernels(x)
    return vector if vector and torch.get_num_threads() <= _MOST_THREADS_TO_BEAT else None


@cache
def _vector() -> Any:
    from ptq.kernels import vector  # numba is slow to import

    return vector


def _scratch() -> tuple[Tensor, Tensor]:
    """This thread's buffers for decoding a tile.

    They are reused because the page faults of fresh memory cost several times more than decoding.
    """
    if not hasattr(_SCRATCH, "buffers"):
        with torch.inference_mode(False):
            types = (torch.int16, torch.float32)
            _SCRATCH.buffers = [torch.empty(_TILE, dtype=t, device="cpu") for t in types]
    return _SCRATCH.buffers
