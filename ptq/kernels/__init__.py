"""The only caller of low-precision matmuls. The kernel is chosen before the call, never after."""

from ptq.kernels.choice import FLOAT, SCALED_MM, Path, kernel_for, path_for, reads_only_fnuz
from ptq.kernels.decoding import float_mm
from ptq.kernels.matmul import Operand, linear

__all__ = [
    "FLOAT",
    "SCALED_MM",
    "Operand",
    "Path",
    "float_mm",
    "kernel_for",
    "linear",
    "path_for",
    "reads_only_fnuz",
]
