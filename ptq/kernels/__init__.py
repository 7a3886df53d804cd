"""The only caller of low-precision matmuls.

A kernel is chosen before the call. If it fails, there is no fallback to another kernel.
"""

from ptq.kernels.decoding import float_mm
from ptq.kernels.devices import reads_only_fnuz
from ptq.kernels.matmul import Operand
from ptq.kernels.table import (
    BLOCK_FORMATS,
    BLOCK_MM,
    FLOAT,
    SCALED_MM,
    Choice,
    Requirements,
    choose,
    kernel_for,
    linear,
)
