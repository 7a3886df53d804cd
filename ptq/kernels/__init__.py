"""The only caller of low-precision matmuls. `table.py` says which kernel a product takes.

A kernel is chosen before the call. If it fails, there is no fallback to another kernel.
"""

from ptq.kernels.decoding import float_mm
from ptq.kernels.devices import reads_only_fnuz
from ptq.kernels.matmul import linear
from ptq.kernels.operands import Operand
from ptq.kernels.rounding import fake_quantized, round_columns, rounding_errors
from ptq.kernels.table import (
    BLOCK_MM,
    FLOAT,
    SCALED_MM,
    TRITON_BLOCKS,
    TRITON_CONV,
    Choice,
    Requirements,
    choose,
    kernel_for,
)
