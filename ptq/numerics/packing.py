"""4-bit codes, two to a byte along each row, with the first in the low half.

An int4 nibble is the code plus 8. An e2m1 nibble is its bits: a sign, then a magnitude's index.
compressed-tensors stores both in just this way.
"""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from ptq.numerics.formats import Format

_E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def nibble_values(fmt: Format) -> list[float]:
    """The value of each of the 16 nibbles."""
    if fmt.is_integer:
        return [float(code) for code in range(-8, 8)]
    return [sign * magnitude for sign in (1, -1) for magnitude in _E2M1_MAGNITUDES]


def pack(codes: Tensor, fmt: Format) -> Tensor:
    """[rows, columns] of codes in float32, as [rows, half the columns] bytes. Odd rows end in 0."""
    codes = F.pad(codes, (0, codes.shape[1] % 2))
    if fmt.is_integer:
        nibbles = (codes + 8).to(torch.uint8)
    else:
        sizes, known = codes.abs().contiguous(), codes.new_tensor(_E2M1_MAGNITUDES)
        index = torch.bucketize(sizes, known, out_int32=True)
        nibbles = (index + 8 * (codes < 0)).to(torch.uint8)
    return nibbles[:, ::2] | nibbles[:, 1::2] << 4


def unpack(packed: Tensor, fmt: Format, columns: int) -> Tensor:
    """The inverse of `pack`."""
    is_plain = type(packed) is Tensor and packed.is_cpu and not torch.compiler.is_compiling()
    table = _kept_pairs(fmt) if is_plain else _pairs(fmt)
    return F.embedding(packed.int(), table.to(packed.device)).flatten(1)[:, :columns]


def _pairs(fmt: Format) -> Tensor:
    """[256, 2]: the two values in each byte."""
    values = nibble_values(fmt)
    with torch.inference_mode(False):
        pairs = [(low, high) for high in values for low in values]
        return torch.tensor(pairs, dtype=torch.float32, device="cpu")


_kept_pairs = cache(_pairs)
