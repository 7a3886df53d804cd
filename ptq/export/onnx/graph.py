"""Finding the quantized layers in an ONNX file, by the tags that the exporter puts on its nodes."""

import copy
import json
import os
from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import onnx
import onnx_ir as ir
import onnx_ir.passes.common as passes
import torch
from onnx_ir.tensor_adapters import to_torch_dtype
from torch import Tensor

from ptq.errors import PtqError, explained
from ptq.execution.batches import named_outputs
from ptq.execution.onnx_noise import NOISE
from ptq.execution.onnx_session import HALVED
from ptq.execution.signature import dtype_name, dtype_named
from ptq.export.onnx.interface import Interface
from ptq.layers import QuantLayer
from ptq.models.past import LAST_TOKEN, PAST
from ptq.targets import OnnxTarget, onnx_target

LAYER_TAG = "ptq.layer"
"""In a node's metadata: the name of the quantized layer that it belongs to."""
GUARD_TAG = "ptq.guard"
"""In the metadata of the nodes that check the inputs' sizes."""
PRODUCTS = ("MatMul", "Conv", "ConvTranspose", "MatMulInteger", "ConvInteger")
TRACED_PREFIX = "model."
"""Starts the name of a float tensor. The tracer sees the model as an attribute of that name."""
OWN_GRAPH = "ptq.own_graph"
"""In the metadata of a file that was not traced, as its source was an ONNX file."""
_CALL, _TARGET, _UNUSED = "ptq.call", "ptq.target", "ptq.unused_calls"
_EXPERTS, _ROLE, _EMBEDDING = "ptq.experts", "ptq.role", "ptq.embedding"
_MATMUL, _ROUNDING = "ptq.attention", "ptq.cache"


class Call(NamedTuple):
    """One use of a layer in a forward pass. The first is number 0."""

    layer: str
    number: int

    @property
    def prefix(self) -> str:
        return f"{self.layer}#{self.number}" if self.number else self.layer

    def tags(self) -> dict[str, str]:
        return {LAYER_TAG: self.layer, _CALL: str(self.number)}

    def lookup_tags(self) -> dict[str, str]:
        """For the nodes of a quantized embedding."""
        return {_EMBEDDING: self.layer, _CALL: str(self.number)}

    def matmul_tags(self) -> dict[str, str]:
        """For the nodes of one matmul of a quantized attention."""
        return {_MATMUL: self.layer, _CALL: str(self.number)}

    def rounding_tags(self) -> dict[str, str]:
        """For the nodes that round the keys, the values or the queries of a quantized KV cache."""
        return {_ROUNDING: self.layer, _CALL: str(self.number)}

    def experts_tags(self, role: str) -> dict[str, str]:
        """For the node that marks one of the values of a call of a module of experts."""
        return {_EXPERTS: self.layer, _CALL: str(self.number), _ROLE: role}


def mark(
    model: ir.Model,
    target: OnnxTarget,
    unused: Iterable[Call],
    half: torch.dtype | None,
    last_token: bool,
) -> None:
    """`unused` are the calls that no output depends on, which the graph is right to lack."""
    model.metadata_props.update({HALVED: dtype_name(half)} if half else {})
    model.metadata_props.update({LAST_TOKEN: "true"} if last_token else {})
    model.metadata_props[_TARGET] = target.name
    model.metadata_props[_UNUSED] = json.dumps(sorted(unused))


def output_units(layer: QuantLayer) -> Tensor | float:
    """What a layer's weight and bias are divided by in the graph.

    A Q node has one scale. So a layer with an output scale for each channel computes its output
    divided by those scales, and a Mul after the DQ restores them. Any other layer gets 1.
    """
    scale = layer.output_scale
    return scale if scale is not None and scale.dim() else 1.0


def is_blocked(layer: QuantLayer) -> bool:
    """Whether the weight's DequantizeLinear has a scale for each block along the sum."""
    return layer.record.weights.group_size is not None or layer.record.weights.format == "int4"


def is_never_negative(value: Any) -> bool:
    """Whether the graph itself shows that: the value comes from a Relu, perhaps through pooling."""
    while (source := value.producer()) and source.op_type == "MaxPool":
        value = source.inputs[0]
    return source is not None and source.op_type == "Relu"


def float_type(value: Any) -> ir.DataType:
    """Of a float value. Where the tracer left its type out, the nodes that lead to it decide."""
    while value.dtype is None and (source := value.producer()) and source.inputs:
        if source.op_type == "Cast":
            return ir.DataType(source.attributes.get_int("to"))
        value = source.inputs[1 if source.op_type in ("Where", "CastLike") else 0]
    return ir.DataType(value.dtype or ir.DataType.FLOAT)


def graph_outputs(result: Any, input_names: Container[str]) -> dict[str, Tensor]:
    """A model's outputs under their ONNX names, which cannot repeat an input's."""
    outputs = named_outputs(result).items()
    return {f"{name}_output" if name in input_names else name: t for name, t in outputs}


@dataclass(frozen=True)
class Site:
    """Where one call lies in the graph: its values, and its matmuls or convolutions."""

    input: ir.Value
    codes: str
    """For an input that stays in float, the transformed input itself."""
    output: str
    wide_output: str
    """The output in float32. A runtime may skip the cast to float16, unless that is exposed."""
    products: tuple[ir.Node, ...]
    """One, or one for each group of a convolution that the exporter has split."""
    offset: bool
    """Whether the codes are stored with 128 added."""


class MatmulSite(NamedTuple):
    """Where one call of a matmul of attention lies in the graph."""

    inputs: tuple[ir.Value, ...]
    codes: tuple[str, ...]
    output: str
    product: ir.Node


class RoundingSite(NamedTuple):
    """Where a quantized KV cache rounds one module's new keys, values or queries."""

    input: Any
    codes: str
    output: str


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
            self.target = onnx_target(model.metadata_props.get(_TARGET, "onnxruntime"))
            self.unused = {
                Call(*call) for call in json.loads(model.metadata_props.get(_UNUSED, "[]"))
            }
            half = model.metadata_props.get(HALVED)
            self.half = dtype_named(half) if half else None
            """The dtype of the `half_twin` that it was traced from, if it was."""
            self.last_token = LAST_TOKEN in model.metadata_props
            self.is_own, self.has_noise = (
                key in model.metadata_props for key in (OWN_GRAPH, NOISE)
            )
            self.interface = Interface.of(model)
            self.outputs = [str(value.name) for value in model.graph.outputs]
            passes.RemoveUnusedNodesPass()(model)  # a bypassed node must not stand for its layer
            tagged, matmuls, roundings = defaultdict(list), defaultdict(list), defaultdict(list)
            self.mixtures: dict[Call, dict[str, str]] = {}
            """For each call of a module of experts, the names of its values: `argument_0` and so
            on, `chosen` (as in `Routes`) and `output`."""
            self.lookups: dict[Call, list[ir.Node]] = defaultdict(list)
            """The nodes of each call of a quantized embedding."""
            for node in model.graph:
                if LAYER_TAG in (tags := node.metadata_props):
                    tagged[Call(tags[LAYER_TAG], int(tags[_CALL]))].append(node)
                elif _MATMUL in tags:
                    matmuls[Call(tags[_MATMUL], int(tags[_CALL]))].append(node)
                elif _ROUNDING in tags:
                    roundings[Call(tags[_ROUNDING], int(tags[_CALL]))].append(node)
                elif _EMBEDDING in tags:
                    self.lookups[Call(tags[_EMBEDDING], int(tags[_CALL]))].append(node)
                elif _EXPERTS in tags:
                    marks = self.mixtures.setdefault(Call(tags[_EXPERTS], int(tags[_CALL])), {})
                    marks[tags[_ROLE]] = str(node.outputs[0].name)
            choosers = (node for node in model.graph if self.mixtures and node.op_type == "TopK")
            self.top_k = [str(node.outputs[1].name) for node in choosers]
            """The indices that the routers choose, in order."""
        if not (tagged or self.lookups):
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
        self.matmuls = {call: own for call, nodes in matmuls.items() if (own := _matmul(nodes))}
        self.roundings = {
            call: RoundingSite(
                nodes[0].inputs[0], *(str(n.outputs[0].name) for n in (q, nodes[-1]))
            )
            for call, nodes in roundings.items()
            for q in nodes
            if q.op_type == "QuantizeLinear"
        }

    @property
    def has_past(self) -> bool:
        """Whether it was exported with a past. An ONNX source's past is an input like any other."""
        return f"{PAST}.0.key" in self.interface.shapes and not self.is_own

    @property
    def input_types(self) -> dict[str, torch.dtype]:
        return {str(x.name): to_torch_dtype(float_type(x)) for x in self.nodes.inputs}

    @property
    def attention_codes(self) -> list[str]:
        """The values that hold the codes of attention's operands, and of the KV cache."""
        operands = (codes for matmul in self.matmuls.values() for codes in matmul.codes)
        return [*operands, *(site.codes for site in self.roundings.values())]

    @property
    def routing(self) -> list[str]:
        """The values that say where the tokens went. Lockstep always follows them."""
        return self.top_k + [m["chosen"] for m in self.mixtures.values() if "chosen" in m]

    def within(self, experts: Call) -> "Graph":
        """The graph as one call of a module of experts sees it, with that call as number 0."""
        inner, prefix = copy.copy(self), f"{experts.layer}."
        inner.top_k, inner.mixtures = [], {Call(experts.layer, 0): self.mixtures[experts]}
        inner.sites = {
            Call(call.layer, 0): site
            for call, site in self.sites.items()
            if call.layer.startswith(prefix) and call.number == experts.number
        }
        return inner

    def exposing(self, names: Iterable[str], fed: Collection[str] = ()) -> bytes:
        """The serialized graph, with these values and its `routing` added to its outputs.

        The float32 values named in `fed` become inputs, in place of the nodes that compute them.
        """
        extra, names = onnx.ModelProto(), [*names, *self.routing]
        wanted = (name for name in dict.fromkeys(names) if name not in self.outputs)
        extra.graph.output.extend(onnx.ValueInfoProto(name=name) for name in wanted)
        if not fed:  # concatenated messages merge, so the weights need not be serialized again
            return self.path.read_bytes() + extra.SerializeToString()
        whole, edited = self.proto.graph, extra.graph
        extra.ir_version = self.proto.ir_version
        extra.opset_import.extend(self.proto.opset_import)
        extra.functions.extend(self.proto.functions)
        edited.node.extend(n for n in whole.node if not any(name in fed for name in n.output))
        read = {*self.outputs, *(name for node in edited.node for name in _names_read(node))}
        edited.initializer.extend(each for each in whole.initializer if each.name in read)
        edited.input.extend([*whole.input, *(_float_input(name) for name in fed)])
        edited.output.extend(whole.output)
        edited.value_info.extend(whole.value_info)
        return extra.SerializeToString()

    def part(
        self, pieces: Iterable[tuple[str, Mapping[str, str]]], any_shape: bool = False
    ) -> bytes:
        """A serialized graph that computes only some values.

        Each piece is a value's name, and the values to start from, each with the name of a new
        input to take its place. Where those do not suffice, the graph's own inputs are used.
        A new input has the shape of the value that it replaces, unless `any_shape` is set.
        """
        whole, part = self.proto.graph, onnx.ModelProto(ir_version=self.proto.ir_version)
        part.opset_import.extend(self.proto.opset_import)
        makers = {name: index for index, node in enumerate(whole.node) for name in node.output}
        values = ir.convenience.create_value_mapping(self.nodes)
        copied: set[int] = set()
        needed: set[str] = set()
        for output, cuts in pieces:
            part.graph.output.add(name=output)
            for old, new in cuts.items():
                dtype = int(values[old].dtype or ir.DataType.FLOAT)
                own = None if any_shape else values[old].shape
                shape = None if own is None else [n if isinstance(n, int) else None for n in own]
                part.graph.input.append(onnx.helper.make_tensor_value_info(new, dtype, shape))
            pending = [output]
            while pending:
                needed.add(name := pending.pop())
                if name in makers and makers[name] not in copied:
                    copied.add(makers[name])
                    part.graph.node.append(node := whole.node[makers[name]])
                    part.graph.node[-1].input[:] = [cuts.get(each, each) for each in node.input]
                    pending += [each for each in _names_read(node) if each not in cuts]
        part.graph.input.extend(value for value in whole.input if value.name in needed)
        part.graph.initializer.extend(each for each in whole.initializer if each.name in needed)
        return part.SerializeToString()


def _float_input(name: str) -> onnx.ValueInfoProto:
    return onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)


def _names_read(node: onnx.NodeProto) -> Iterator[str]:
    """A node's inputs, and what the branches of an If or a Loop read from outside."""
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _names_read(inner)


def _matmul(nodes: list[ir.Node]) -> MatmulSite | None:
    """None if a node is missing, which lockstep then reports."""
    inputs = tuple(x for node in nodes if node.op_type == "Identity" for x in node.inputs if x)
    codes = [str(node.outputs[0].name) for node in nodes if node.op_type == "QuantizeLinear"]
    products = [node for node in nodes if node.op_type == "MatMul"]
    if len(inputs) != 2 or len(codes) < 2 or len(products) != 1:
        return None
    return MatmulSite(inputs, tuple(codes[:2]), str(nodes[-1].outputs[0].name), products[0])


def _site(nodes: list[ir.Node]) -> Site | None:
    """Read from the wiring, so that a layer with a node missing is still found and blamed."""
    quantizer = next((n for n in nodes if n.op_type in ("QuantizeLinear", "Identity")), None)
    products = tuple(node for node in nodes if node.op_type in PRODUCTS)
    x = next(iter(nodes[0].inputs), None)
    if x is None or quantizer is None or not products:
        return None
    zero = quantizer.inputs[2] if len(quantizer.inputs) > 2 else None
    offset = bool(zero and zero.const_value is not None and zero.const_value.tobytes() == b"\x80")
    codes, output = (str(node.outputs[0].name) for node in (quantizer, nodes[-1]))
    wide = nodes[-1].inputs[0] if nodes[-1].op_type == "Cast" else None
    return Site(x, codes, output, str(wide.name) if wide else output, products, offset)
