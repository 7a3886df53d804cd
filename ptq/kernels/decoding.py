"""A float32 matmul that decodes the weight's codes as it goes, a tile at a time on a CPU."""

import threading

import torch
from torch import Tensor

from ptq.kernels.float32 import product
from ptq.numerics.codes import decode_finite

_TILE = 2**21  # weights decoded at once, which bounds the memory of a call
_SCRATCH = threading.local()


def float_mm(values: Tensor, codes: Tensor, scale: Tensor | None = None) -> Tensor:
    """`values @ (codes * scale).T`, where `scale` is a scalar or has one value for each row."""
    scale = None if scale is None else scale.expand(codes.shape[0])[:, None]
    if torch.compiler.is_compiling() and values.shape[0] == 1:
        return (values * decode_finite(codes, scale)).sum(dim=1)[None]  # fuses, unlike a matmul
    if not is_eager_cpu(values) or not 0 < codes.shape[1] <= _TILE or not len(codes):
        return values @ decode_finite(codes, scale).T
    parts, step = [], _TILE // codes.shape[1]
    for start in range(0, len(codes), step):
        rows = slice(start, start + step)
        tile = decode_finite(codes[rows], None if scale is None else scale[rows], _scratch())
        parts.append(product(values, tile))
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)


def is_eager_cpu(x: Tensor) -> bool:
    """Whether `x` is a plain CPU tensor that is not being compiled or traced."""
    traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
    return not traced and x.is_cpu and type(x) is Tensor


def _scratch() -> tuple[Tensor, Tensor]:
    """This thread's buffers for decoding a tile.

    They are reused because the page faults of fresh memory cost several times more than decoding.
    """
    if not hasattr(_SCRATCH, "buffers"):
        with torch.inference_mode(False):
            types = (torch.int16, torch.float32)
            _SCRATCH.buffers = [torch.empty(_TILE, dtype=t, device="cpu") for t in types]
    return _SCRATCH.buffers
