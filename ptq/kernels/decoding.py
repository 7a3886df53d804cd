"""A float32 matmul that decodes the weight's codes as it goes, a tile at a time on a CPU."""

import threading

import torch
from torch import Tensor

from ptq.kernels import devices, optional, table
from ptq.kernels.float32 import product
from ptq.numerics.quantized import Quantized

_TILE = 2**21  # weights decoded at once, which bounds the memory of a call
_SCRATCH = threading.local()


def float_mm(values: Tensor, weight: Quantized) -> Tensor:
    """`values @ weight.dequantize().T`, for a matrix of values."""
    count, width = weight.shape
    if torch.compiler.is_compiling() and values.shape[0] == 1:
        return (values * weight.dequantize()).sum(dim=1)[None]  # fuses, unlike a matmul
    if not devices.is_eager_cpu(values) or not 0 < width <= _TILE or not count:
        return values @ weight.dequantize().T
    in_one_pass = devices.suits_one_pass_kernels(values) and table.vector_reads(weight)
    step, parts = _TILE // width, []
    for rows in (range(count)[start : start + step] for start in range(0, count, step)):
        if in_one_pass:
            tile = optional.vector().decoded(weight, rows, _scratch()[1])
        else:
            some = weight if step >= count else weight.rows(torch.arange(rows.start, rows.stop))
            tile = some.dequantize(_scratch())
        parts.append(product(values, tile))
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)


def _scratch() -> tuple[Tensor, Tensor]:
    """This thread's buffers for decoding a tile.

    They are reused because the page faults of fresh memory cost several times more than decoding.
    """
    if not hasattr(_SCRATCH, "buffers"):
        with torch.inference_mode(False):
            types = (torch.int16, torch.float32)
            _SCRATCH.buffers = [torch.empty(_TILE, dtype=t, device="cpu") for t in types]
    return _SCRATCH.buffers
