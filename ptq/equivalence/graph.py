"""Finding the quantized layers in an ONNX file, by the tags that the exporter puts on its nodes."""

import json
import os
from collections import defaultdict
from collections.abc import Container, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
import onnx_ir.passes.common as passes
import torch
from torch import Tensor

from ptq.equivalence.targets import Target, target_named
from ptq.errors import PtqError, explained
from ptq.layers import QuantLayer
from ptq.running.batches import named_outputs

_LAYER, _CALL, _TARGET, _UNUSED = "ptq.layer", "ptq.call", "ptq.target", "ptq.unused_calls"


class Call(NamedTuple):
    """One use of a layer in a forward pass. The first is number 0."""

    layer: str
    number: int

    @property
    def prefix(self) -> str:
        return f"{self.layer}#{self.number}" if self.number else self.layer

    def tags(self) -> dict[str, str]:
        return {_LAYER: self.layer, _CALL: str(self.number)}


def mark(model: ir.Model, target: Target, unused: Iterable[Call]) -> None:
    """`unused` are the calls that no output depends on, which the graph is right to lack."""
    model.metadata_props[_TARGET] = target.name
    model.metadata_props[_UNUSED] = json.dumps(sorted(unused))


def output_units(layer: QuantLayer) -> Tensor | float:
    """A Q node has one scale. So with one for each channel, the operator computes in codes: its
    weight and bias are divided by these, and a Mul after the DQ restores them."""
    scale = layer.output_scale
    return scale if scale is not None and scale.dim() else 1.0


def layer_of(node: ir.Node) -> str:
    return node.metadata_props.get(_LAYER, str(node.name))


def graph_outputs(result: Any, input_names: Container[str]) -> dict[str, Tensor]:
    """A model's outputs under their ONNX names, which cannot repeat an input's."""
    outputs = named_outputs(result).items()
    return {f"{name}_output" if name in input_names else name: t for name, t in outputs}


@dataclass(frozen=True)
class Site:
    """Where one call lies in the graph: the names of its values, and its weight's DQ node."""

    input: str
    codes: str
    output: str
    weight: ir.Node
    offset: bool
    """Whether the codes are stored with 128 added."""


class Graph:
    """An ONNX file that ptq exported, perhaps edited since."""

    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise PtqError(f"the ONNX file {path} does not exist")
        self.path = path
        with explained(f"{path} is truncated, or is not an ONNX file"):
            self.proto = onnx.load(path, format="protobuf", load_external_data=False)
            model = ir.from_proto(self.proto)
            ir.external_data.set_base_dir(model.graph, path.parent)
            self.nodes = model.graph
            self.target = target_named(model.metadata_props.get(_TARGET, "onnxruntime"))
            self.unused = {
                Call(*call) for call in json.loads(model.metadata_props.get(_UNUSED, "[]"))
            }
            self.inputs = [value for value in model.graph.inputs if not value.is_initializer()]
            self.outputs = [str(value.name) for value in model.graph.outputs]
            passes.RemoveUnusedNodesPass()(model)  # a bypassed node must not stand for its layer
            tagged = defaultdict(list)
            for node in model.graph:
                if _LAYER in node.metadata_props:
                    tags = node.metadata_props
                    tagged[Call(tags[_LAYER], int(tags[_CALL]))].append(node)
        if not tagged:
            raise PtqError(
                f"{path} has no nodes tagged by ptq, so its layers cannot be checked. "
                "Verify the file that ptq exported, before other tools rewrite it."
            )
        for value in model.graph.initializers.values():
            tensor = value.const_value
            if isinstance(tensor, ir.ExternalTensor):
                end = (tensor.offset or 0) + tensor.nbytes
                if not os.path.isfile(tensor.path) or os.path.getsize(tensor.path) < end:
                    raise PtqError(
                        f"{tensor.path}, which holds its weights, is missing or truncated"
                    )
        self.sites = {call: site for call, nodes in tagged.items() if (site := _site(nodes))}

    def exposing(self, names: Iterable[str]) -> bytes:
        """The serialized graph, with these values added to its outputs."""
        extra = onnx.ModelProto()
        wanted = (name for name in dict.fromkeys(names) if name not in self.outputs)
        extra.graph.output.extend(onnx.ValueInfoProto(name=name) for name in wanted)
        # Concatenated protobuf messages merge, so the weights are not copied once more.
        return self.proto.SerializeToString() + extra.SerializeToString()


def _site(nodes: list[ir.Node]) -> Site | None:
    """Read from the wiring, so that a layer with a node missing is still found and blamed."""

    def is_constant(value: ir.Value | None) -> bool:
        return value is None or value.is_initializer()

    own = {value for node in nodes for value in node.outputs}
    entering = (v for n in nodes for v in n.inputs if v and v not in own and not is_constant(v))
    quantizers = (node for node in nodes if node.op_type == "QuantizeLinear")
    weights = (n for n in nodes if n.op_type == "DequantizeLinear" and is_constant(n.inputs[0]))
    x, quantizer, weight = next(entering, None), next(quantizers, None), next(weights, None)
    if x is None or quantizer is None or weight is None:
        return None
    zero = quantizer.inputs[2] if len(quantizer.inputs) > 2 else None
    offset = bool(zero and zero.const_value is not None and zero.const_value.tobytes() == b"\x80")
    codes, output = (str(node.outputs[0].name) for node in (quantizer, nodes[-1]))
    return Site(str(x.name), codes, output, weight, offset)


def dequantized_weight(node: ir.Node) -> Tensor | None:
    """What a weight's DQ node computes, or None if its operands are not constants that fit."""
    operands = [value.const_value for value in node.inputs if value is not None]
    if any(tensor is None for tensor in operands):
        return None
    codes, scale, *zero = (
        tensor.numpy().astype(np.float32) for tensor in operands if tensor is not None
    )
    shape = [1] * codes.ndim
    try:
        shape[node.attributes.get_int("axis", 1)] = -1
        return torch.from_numpy(
            (codes - (zero[0].reshape(shape) if zero else 0)) * scale.reshape(shape)
        )
    except (IndexError, ValueError):
        return None
