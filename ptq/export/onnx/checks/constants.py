"""Comparing a graph's stored tensors with the model's.

This is exact, since one wrong row among thousands can hide under any tolerance on outputs.
"""

from collections.abc import Mapping
from math import prod
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor, nn

from ptq.equivalence import Findings, relative_l2
from ptq.export.onnx.graph import TRACED_PREFIX, Graph, is_blocked, output_units
from ptq.layers import QuantLayer, parts_of
from ptq.layers.experts import Experts, is_stacked


def check_weights(layers: Mapping[str, QuantLayer], graph: Graph, findings: Findings) -> None:
    for call, site in graph.sites.items():
        if (layer := layers.get(call.layer)) is None:
            continue  # lockstep reports it
        expected = parts_of(layer).weight.centered().float()
        if is_blocked(layer):
            expected = expected * parts_of(layer).weight.scales()
        elif not graph.target.multiplies_codes and site.products[0].op_type == "MatMulInteger":
            both = parts_of(layer).bias_step()
            expected = expected * (torch.nan if both is None else layer.geometry.on_rows(both))
        elif not graph.target.multiplies_codes:
            expected = expected * layer.geometry.on_rows(layer.weight_scale / output_units(layer))
        elif graph.target.stored_as(layer.record.weights.format) != layer.record.weights.format:
            expected = expected / 2  # e4m3fn's bits, read as e4m3fnuz
        parts = [_weight_of(p, scaled=not graph.target.multiplies_codes) for p in site.products]
        found = [part for part in parts if part is not None]
        if len(found) < len(parts) or len({part.shape for part in found}) > 1:
            findings.fail(call.layer, "weights", "its weight is not a constant of the right form")
        else:
            if graph.target.multiplies_codes and site.products[0].op_type.startswith("MatMul"):
                # Zeros may fill the last tiles, and a convolution may multiply its patches.
                expected, rows = expected.flatten(1), len(expected) // len(found)
                found = [part.T[:rows, : expected.shape[1]] for part in found]
            elif not layer.geometry.spatial:
                expected = expected.T
            elif layer.geometry.cropping and site.products[0].op_type == "Conv":
                expected = expected.flip([*range(-layer.geometry.spatial, 0)])
            elif layer.geometry.cropping:
                expected = layer.geometry.stock_layout(expected)
            elif graph.target.multiplies_codes and layer.geometry.spatial == 1:
                expected = expected[:, :, None]
            compare_exactly(findings, call.layer, torch.cat(found), expected)


def check_float_tensors(model: nn.Module, graph: Graph, findings: Findings) -> None:
    """Embeddings, norms and the layers left in float, which keep their names in the graph."""
    state = model.state_dict()
    for name, module in model.named_modules():
        if is_stacked(module):  # the graph has a tensor for each expert
            state |= Experts(module).state_dict(prefix=f"{name}.")
    for name, tensor in state.items():
        stored = graph.nodes.initializers.get(TRACED_PREFIX + name)
        if stored is not None and stored.const_value is not None and tensor.is_floating_point():
            compare_exactly(findings, name, _as_float(stored.const_value), tensor.float())


def compare_exactly(findings: Findings, name: str, found: Tensor, expected: Tensor) -> None:
    same = found.shape == expected.shape and torch.equal(found, expected.cpu())
    findings.add(name, "weights", 0.0 if same else relative_l2(found, expected), 0.0)


def _weight_of(product: ir.Node, scaled: bool) -> Tensor | None:
    """With `scaled`, a MatMulInteger's codes are multiplied by the scales that its result gets."""
    weight = _stored_weight(product.inputs[1])
    if weight is None or not scaled or product.op_type != "MatMulInteger":
        return weight
    try:
        node: Any = product
        for _ in ("Cast", "Mul"):
            (node,) = node.outputs[0].consumers()
        return weight * _as_float(node.inputs[1].producer().inputs[1].const_value)
    except (AttributeError, IndexError, RuntimeError, ValueError):  # other nodes stand there
        return None


def _stored_weight(weight: ir.Value | None) -> Tensor | None:
    """What a MatMul or a Conv multiplies by: its codes, or what their DQ node makes of them."""
    node = weight.producer() if weight else None
    if node and node.op_type in ("Transpose", "Reshape"):  # a blocked or transposed kernel
        return _rearranged(node)
    if node and node.op_type not in ("Cast", "DequantizeLinear"):
        return None
    constants = [value.const_value for value in (node.inputs if node else [weight]) if value]
    operands = [_as_float(tensor) for tensor in constants if tensor is not None]
    if not operands or len(operands) < len(constants):
        return None
    if not node or node.op_type == "Cast":
        return operands[0]
    codes, scale, *zero = operands
    axis, size = (node.attributes.get_int(*each) for each in (("axis", 1), ("block_size", 0)))

    def spread(values: Tensor) -> Tensor:
        if size:
            return values.repeat_interleave(size, dim=axis).narrow(axis, 0, codes.shape[axis])
        shape = [1] * codes.dim()
        shape[axis] = -1
        return values.reshape(shape)

    try:
        return (codes - (spread(zero[0]) if zero else 0)) * spread(scale)
    except (IndexError, RuntimeError):  # its scales do not fit its codes
        return None


def _rearranged(node: ir.Node) -> Tensor | None:
    source, *rest = map(_stored_weight, node.inputs)
    if source is None:
        return None
    if node.op_type == "Transpose":
        axes = list(range(source.dim()))
        order = list(node.attributes.get_ints("perm", axes[::-1]))
        return source.permute(order) if sorted(order) == axes else None
    shape = [] if rest[0] is None else rest[0].long().flatten().tolist()
    return source.reshape(shape) if prod(shape) == source.numel() else None


def _as_float(tensor: ir.TensorProtocol) -> Tensor:
    array = tensor.numpy()
    if "FLOAT8" not in tensor.dtype.name:
        return torch.from_numpy(np.array(array, dtype=np.float32))
    # Looking each code up is several times faster than converting it.
    values = np.arange(256, dtype=np.uint8).view(array.dtype).astype(np.float32)
    return torch.from_numpy(values.take(array.reshape(-1).view(np.uint8))).reshape(array.shape)
