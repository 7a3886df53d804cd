"""One side of a matmul, and putting it into the form that a device takes."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ptq.kernels import devices
from ptq.numerics.codes import as_fnuz

Bias = Tensor | None


class Operand(NamedTuple):
    """One side of a matmul: its codes and their scale."""

    codes: Tensor
    """[rows, terms to sum]. Every kernel but `scaled_mm` also takes input codes as float32."""
    scale: Tensor
    """A scalar, or one for each row."""


def in_device_formats(x: Operand, weight: Operand) -> tuple[Operand, Operand]:
    """On MI300, convert e4m3fn operands to e4m3fnuz at twice the scale, which is exact.

    A weight holds no NaN and no negative zero, so its bytes only need to be reinterpreted.
    """
    if not devices.reads_only_fnuz(x.codes.device):
        return x, weight
    if x.codes.dtype == torch.float8_e4m3fn:
        x = Operand(as_fnuz(x.codes), x.scale * 2)
    if weight.codes.dtype == torch.float8_e4m3fn:
        weight = Operand(weight.codes.view(torch.float8_e4m3fnuz), weight.scale * 2)
    return x, weight


def padded(codes: Tensor, rows: int, columns: int) -> Tensor:
    """Row-major codes with zeros added. The byte 0 is the value 0 in every format."""
    if rows or columns:
        codes = F.pad(codes.view(torch.uint8), (0, columns, 0, rows)).view(codes.dtype)
    # Flattened, because a tensor with one row counts as contiguous whatever its stride.
    return codes.contiguous().flatten().reshape(codes.shape)
