"""One call of a quantized embedding: Gather the codes and the scales, and decode only those rows.

Gather takes neither FP8 nor 4-bit types. So such codes are stored as bytes, and a second Gather
looks each byte's value up. An int8 table that is tied to a head reads the head's own constants.
"""

import onnx_ir as ir
import torch
from torch import Tensor

from ptq.export.onnx.nodes.builder import Nodes
from ptq.layers import QuantEmbedding
from ptq.layers.embedding import table_of
from ptq.numerics.codes import decode
from ptq.numerics.packing import nibble_values
from ptq.numerics.quantized import Quantized


def embedding_nodes(nodes: Nodes, embedding: QuantEmbedding, ids: ir.Value, rank: int) -> ir.Value:
    """The constants of `nodes` have to go by the name of the module that holds the table."""
    table, transform = table_of(embedding)
    y = _codes(nodes, table, ids, rank)
    if table.zero_point is not None:
        y = nodes.op("Sub", y, _of_rows(nodes, "row_zero_points", table, table.zero_point, ids))
    y = nodes.op("Mul", y, _of_rows(nodes, "row_scales", table, table.scale, ids))
    if transform.mul is not None:
        y = nodes.op("Mul", y, nodes.constant("input_mul", transform.mul))
    if (gain := embedding.record.gain) != 1:
        y = nodes.op("Mul", y, nodes.constant(f"gain_{gain}", gain))
    return y if embedding.float_dtype == torch.float32 else nodes.cast(y, embedding.float_dtype)


def _codes(nodes: Nodes, table: Quantized, ids: ir.Value, rank: int) -> ir.Value:
    """The codes of the rows, as float32 numbers."""
    fmt, of_head = table.scheme.format, nodes.existing("weight_codes")
    # The head has them as [in, out], unless it has padded them.
    if fmt.name == "int8" and of_head and of_head.shape and of_head.shape[0] == table.shape[1]:
        chosen = nodes.op("Gather", of_head, ids, axis=1)
        y = nodes.cast(nodes.op("Transpose", chosen, perm=[*range(1, rank + 1), 0]))
        has_offset = of_head.dtype == ir.DataType.UINT8
        return nodes.op("Sub", y, nodes.constant("offset", 128.0)) if has_offset else y
    if fmt.name == "int8":
        return nodes.cast(nodes.op("Gather", nodes.constant("rows", table.codes), ids))
    stored = nodes.op("Gather", nodes.constant("rows", table.codes.view(torch.uint8)), ids)
    index, every_byte = nodes.cast(stored, torch.int32), torch.arange(256)
    if fmt.bits == 8:
        values = decode(every_byte.to(torch.uint8).view(fmt.dtype)).nan_to_num(0, 0, 0)
    else:  # the values of a byte's low half, and then of its high half
        values = torch.tensor(nibble_values(fmt))[torch.cat([every_byte % 16, every_byte // 16])]
        columns = torch.arange(table.shape[1], dtype=torch.int32)
        index = nodes.op("Gather", index, nodes.constant("byte_of_column", columns // 2), axis=-1)
        index = nodes.op("Add", index, nodes.constant("half_of_column", columns % 2 * 256))
    return nodes.op("Gather", nodes.constant("byte_values", values), index)


def _of_rows(nodes: Nodes, name: str, table: Quantized, values: Tensor, ids: ir.Value) -> ir.Value:
    """The scales or the zero points of the rows, shaped to broadcast over their codes."""
    (count, width), scheme = table.shape, table.scheme
    blocks = torch.arange(count) // (scheme.block_rows or count)
    by_row = values.cpu().float().reshape(int(blocks[-1]) + 1, -1)[blocks]
    y = nodes.op("Gather", nodes.constant(name, by_row), ids)
    if by_row.shape[1] == 1:
        return y
    groups = torch.arange(width, dtype=torch.int32) // (scheme.block_columns or width)
    return nodes.op("Gather", y, nodes.constant("group_of_column", groups), axis=-1)
