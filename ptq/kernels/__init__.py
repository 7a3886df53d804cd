"""The only caller of low-precision matmuls. The kernel is chosen before the call, never after."""

from ptq.kernels.decoding import float_mm
from ptq.kernels.devices import reads_only_fnuz
from ptq.kernels.matmul import Operand
from ptq.kernels.table import FLOAT, SCALED_MM, Choice, Requirements, choose, kernel_for, linear
