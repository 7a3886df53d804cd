"""The oldest release of ONNX Runtime that loads a file, on a CPU and with default options.

Each figure was found by loading exports in the wheels of 1.17 to 1.32. Every later release loads
the file too. benchmarks/old_onnxruntime.py checks that for any export.
"""

from collections.abc import Iterator
from pathlib import Path

import onnx_ir as ir

from ptq.export.onnx.graph import Graph, Site

Release = tuple[int, int]

_FOR_IR_VERSION = {10: (1, 18)}
_FOR_OPSET = {
    19: (1, 18),
    20: (1, 18),
    21: (1, 19),  # 1.18 takes this opset, but neither int4 nor scales for groups, which it is for
    23: (1, 24),  # 1.23 takes this opset, but has no QuantizeLinear in it
}
_FOR_CONV_AT_OPSET = {21: (1, 20)}  # 1.19 crashes on a convolution's weight in groups
_FOR_FUSED_ATTENTION = (1, 20)  # the first whose mask may be the same for all heads
# Earlier releases fuse a product of FP8 codes into a kernel for integers, and then reject it.
_FOR_FP8_GEMM, _FOR_FP8_MATMUL = (1, 22), (1, 32)
_NEWEST = (1, 32)  # ptq needs this release itself, and checks every export in it or a later one


def oldest_release(*files: Path) -> str:
    """The oldest release that loads all of these exports, such as "1.18"."""
    return "{}.{}".format(*max(need for file in files for need in _needs(Graph(file))))


def _needs(graph: Graph) -> Iterator[Release]:
    yield _FOR_IR_VERSION.get(graph.proto.ir_version, _NEWEST)
    yield _FOR_OPSET.get(opset := graph.nodes.opset_imports[""], _NEWEST)
    if any(node.op_type == "MultiHeadAttention" for node in graph.nodes.all_nodes()):
        yield _FOR_FUSED_ATTENTION
    for site in graph.sites.values():
        product = site.products[0]
        if product.op_type == "Conv" and opset in _FOR_CONV_AT_OPSET:
            yield _FOR_CONV_AT_OPSET[opset]
        if product.op_type == "MatMul" and _is_fp8(product.inputs[0]):
            yield _FOR_FP8_GEMM if _becomes_gemm(site) else _FOR_FP8_MATMUL


def _is_fp8(operand: ir.Value | None) -> bool:
    """Whether it is dequantized from FP8, which shows in the type of the zero point."""
    node = operand.producer() if operand else None
    inputs = node.inputs if node and node.op_type == "DequantizeLinear" else ()
    return any(value and value.dtype and "FLOAT8" in value.dtype.name for value in inputs)


def _becomes_gemm(site: Site) -> bool:
    """ONNX Runtime makes a Gemm of a MatMul of two matrices and the Add of its bias."""
    following = [node.op_type for node in site.products[0].outputs[0].consumers()]
    has_bias = following == ["Add"] and site.output != site.products[0].outputs[0].name
    return has_bias and len(site.input.shape or ()) == 2
