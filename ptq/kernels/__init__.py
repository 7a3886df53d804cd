"""The only caller of low-precision matmuls.

A kernel is chosen before the call. If it fails, there is no fallback to another kernel.
"""

from ptq.kernels.decoding import float_mm, one_pass_kernels, vector_kernels
from ptq.kernels.devices import reads_only_fnuz
from ptq.kernels.matmul import Operand
from ptq.kernels.table import (
    BLOCK_FORMATS,
    BLOCK_MM,
    FLOAT,
    INT_MM,
    SCALED_MM,
    TRITON_BLOCKS,
    TRITON_CONV,
    TRITON_INPUT,
    TRITON_INT4,
    Choice,
    Requirements,
    choose,
    encodes_in_triton,
    is_few_rows,
    kernel_for,
    launch,
    linear,
)
