"""4-bit codes, two to a byte along each row, with the first in the low half.

An int4 nibble is the code plus 8. Any other is the code's place in its format's `levels`.
compressed-tensors stores int4 and e2m1 in just this way.
"""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from ptq.numerics.codes import nearest_level
from ptq.numerics.formats import Format


def nibble_values(fmt: Format) -> list[float]:
    """The value of each of the 16 nibbles."""
    return [float(value) for value in fmt.levels or range(-8, 8)]


def pack(codes: Tensor, fmt: Format) -> Tensor:
    """[rows, columns] of codes in float32, as [rows, half the columns] bytes. Odd rows end in 0."""
    codes = F.pad(codes, (0, codes.shape[1] % 2))
    if fmt.is_integer:
        nibbles = (codes + 8).to(torch.uint8)
    else:
        by_rank = [fmt.levels.index(level) for level in fmt.rising_levels]
        nibbles = codes.new_tensor(by_rank, dtype=torch.uint8)[nearest_level(codes, fmt)]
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
