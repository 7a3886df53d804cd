"""One matmul of quantized attention as ONNX nodes. Masks, the softmax and the means are traced.

    QDQ:  a ─ Max Q DQ ─┐               QOp:  a ─ Clip Q Cast [tiles] ─┐
          b ─ Max Q DQ ─┴ MatMul              b ─ Clip Q Cast [tiles] ─┴ MatMul [untile] Mul scales

Both operands get the nodes of a layer's input, for the reasons that `qdq.py` and `qop.py` give.
"""

from typing import Any

import onnx_ir as ir
import torch

from ptq.export.onnx.nodes.builder import Nodes
from ptq.export.onnx.nodes.qdq import quantize_dequantize
from ptq.export.onnx.nodes.qop import encoded
from ptq.export.onnx.nodes.tiles import Tiles
from ptq.layers.attention import QuantAttention


def matmul_nodes(nodes: Nodes, attention: QuantAttention, matmul: str, *operands: Any) -> ir.Value:
    """The operands are float32 batches of matrices. The checks find each at its Identity."""
    fmt, scales = attention.scheme.format, {each: attention.scale(each) for each in matmul}
    inputs = {each: nodes.op("Identity", x) for each, x in zip(matmul, operands, strict=True)}
    if not nodes.target.multiplies_codes:
        rounded = [
            quantize_dequantize(nodes, each, nodes.barrier(x), scales[each], fmt)
            for each, x in inputs.items()
        ]
        return nodes.op("MatMul", *rounded)

    codes, rescale = [], torch.tensor(1.0)
    for each, x in inputs.items():
        stored, factor = encoded(nodes, each, x, scales[each], fmt.name)
        codes.append(nodes.cast(stored))
        rescale = rescale * (scales[each] * factor)

    def restored(x: ir.Value) -> ir.Value:
        """A Q of scale 1 changes no code, and puts the Cast from FP8 right before the MatMul."""
        x = nodes.clipped("tile", x, torch.tensor(1 / factor), fmt.name)
        constants = nodes.constant("one", 1.0), nodes.existing(f"{matmul[0]}_zero_point")
        return nodes.cast(nodes.op("QuantizeLinear", x, *constants))

    tiles = Tiles(nodes, codes, [x.shape for x in operands])
    if tiles.are_needed:
        y = tiles.joined(nodes.op("MatMul", *map(restored, tiles.operands())))
    else:
        y = nodes.op("MatMul", *codes)
    return nodes.op("Mul", y, nodes.constant("rescale", rescale))
