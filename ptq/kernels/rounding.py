"""Rounding, with the same results as in `numerics`, but in one pass where a kernel can do that."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ptq.kernels import devices, optional, table
from ptq.numerics.quantizer import Quantizer
from ptq.numerics.schemes import Scheme


def fake_quantized(inputs: Quantizer, x: Tensor) -> Tensor:
    """`inputs.fake_quantize(x)`."""
    if _rounds_in_one_pass(inputs, x):
        return optional.vector().rounded(inputs, x, times_scale=True)[0]
    return inputs.fake_quantize(x)


def input_codes(
    inputs: Quantizer, x: Tensor, kernel: str, needs: table.Requirements
) -> tuple[Tensor, Tensor]:
    """The input's codes, in the form that `kernel` takes, and their scale."""
    scheme = inputs.scheme
    is_local = inputs.scale is not None or (scheme.block_rows and not inputs.transform.rotation)
    # A compiler fuses these steps by itself.
    may_fuse = kernel != table.FLOAT and is_local and not torch.compiler.is_compiling()
    if may_fuse and table.encodes_in_triton(x.device, needs.inputs, needs.weights):
        return optional.triton().encode(x, inputs)
    # A CPU's kernels take the codes as float32 numbers, which are quicker to make.
    as_floats = kernel == table.FLOAT or (kernel == table.INT_MM and x.is_cpu)
    if as_floats and _rounds_in_one_pass(inputs, x):
        return optional.vector().rounded(inputs, x, times_scale=False)
    x, scale = inputs.prepare(x)
    return (scheme.round if as_floats else scheme.encode)(x, scale), scale


def rounding_errors(
    scheme: Scheme, rows: Tensor, counts: Tensor, tried: Tensor, middle: Tensor | None
) -> Tensor:
    """`scheme.rounding_errors`."""
    if middle is None and devices.suits_one_pass_kernels(rows):
        return optional.vector().rounding_errors(rows, counts, tried, scheme.format)
    return scheme.rounding_errors(rows, counts, tried, middle)


def round_columns(
    scheme: Scheme,
    columns: Tensor,
    exact: Tensor,
    spread: Tensor,
    steps: Tensor | None,
    bounds: Sequence[Tensor],
) -> None:
    """GPTQ's inner loop. `columns` become their codes, and `exact` becomes each column's error.

    Before it is rounded, column j takes over `spread[:, i, j]` of each earlier column i's error.
    The other tensors are [groups, columns, rows]. With no `steps`, they are in units of codes.
    """
    if len(columns) == 1 and not bounds and devices.suits_one_pass_kernels(columns):
        steps = None if steps is None else steps[0]
        optional.vector().round_columns(columns[0], exact[0], spread[0], steps, scheme.format)
        return
    for j in range(columns.shape[1]):
        column = columns[:, j : j + 1].baddbmm(spread[:, None, :j, j], exact[:, :j])
        if bounds:
            column.clamp_(*(each[:, j, None] for each in bounds))
        codes, values = scheme.round_column(column, None if steps is None else steps[:, j, None])
        columns[:, j : j + 1] = codes
        exact[:, j : j + 1].sub_(values)


def _rounds_in_one_pass(inputs: Quantizer, x: Tensor) -> bool:
    is_plain = inputs.rounds and not (inputs.spatial or inputs.scheme.block_columns)
    return is_plain and devices.suits_one_pass_kernels(x)
