"""Taking a graph's weights out into torch modules. What is left of the graph is its skeleton.

In the skeleton, a `CALL` node stands for each use of a module. A module is a layer, an embedding,
or `Constants`: a norm's weight and bias, which a fold may change, or a matrix that stays in float.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from math import prod
from typing import Any

import onnx_ir as ir
import onnx_ir.passes.common as passes
import torch
from torch import Tensor, nn

from ptq.execution.onnx_nodes import as_tensor, computing, subgraphs, values_read
from ptq.models.graphs import layer_nodes
from ptq.models.graphs.editing import END, add_before, only_reader
from ptq.models.graphs.program import CALL, DOMAIN, MODULES, ModuleSpec, Specs

# In elements. A float constant stays in the skeleton if it is no matrix, and is small.
_SMALLEST_MATRIX, _MOST_IN_SKELETON = 64, 1024
_RESERVED = {
    *dir(nn.Module()),
    "config",
    "name_or_path",
    "main_input_name",
    "base_model",
    "skeleton",
}


@dataclass(eq=False)
class _Module:
    name: str
    spec: ModuleSpec
    tensors: dict[str, Tensor]
    calls: list[ir.Node] = field(default_factory=list)


def lift(model: ir.Model) -> dict[str, Tensor]:
    """Turn the model into its skeleton, and return the modules' parameters by name."""
    passes.RemoveUnusedNodesPass()(model)
    lifter = _Lifter(model.graph)
    for take in (lifter.take_layer, lifter.take_embedding, lifter.take_norm, lifter.take_large):
        for node in list(model.graph):
            if node.graph is not None:  # or else a layer has taken it over
                take(node)
        passes.RemoveUnusedNodesPass()(model)

    modules = dict(
        zip(_distinct_names([*lifter.modules.values()]), lifter.modules.values(), strict=True)
    )
    _tie_tables([*modules.values()])
    for name, module in modules.items():
        for call in module.calls:
            call.attributes["module"] = ir.AttrString("module", name)
    model.opset_imports[DOMAIN] = 1
    specs = Specs.dump_json({name: module.spec for name, module in modules.items()})
    model.metadata_props[MODULES] = specs.decode()
    passes.NameFixPass()(model)
    return {f"{name}.{key}": t for name, m in modules.items() for key, t in m.tensors.items()}


class _Lifter:
    def __init__(self, graph: ir.Graph) -> None:
        self.graph = graph
        self.modules: dict[Any, _Module] = {}
        """By the constants that each is made from, so that shared weights stay shared."""
        self._is_constant = cache(self._is_constant)  # type: ignore[method-assign]

    def take_embedding(self, node: ir.Node) -> None:
        is_lookup = node.op_type == "Gather" and not node.attributes.get_int("axis", 0)
        table = self.floats(node.inputs[0]) if is_lookup else None
        if table is not None and table.dim() == 2 and _is_matrix(table.shape):
            spec = ModuleSpec(kind="embedding", shape=tuple(table.shape))
            module = self._module(node, node.inputs[:1], spec, {"weight": table})
            self._replace([node], self._call(module, node, [node.inputs[1]]).outputs[0])

    def take_layer(self, node: ir.Node) -> None:
        if not (found := layer_nodes.recognized(node, self.floats)):
            return
        tensors = {"weight": found.weight} | ({} if found.bias is None else {"bias": found.bias})
        shape, has_bias = tuple(found.weight.shape), found.bias is not None
        spec = ModuleSpec(kind="layer", shape=shape, bias=has_bias, geometry=found.geometry)
        operands = (*node.inputs[1:], *(value for each in found.nodes[1:] for value in each.inputs))
        module = self._module(
            node, [v for v in operands if v and self._is_constant(v)], spec, tensors
        )
        call = self._call(module, node, [_padded(node, node.inputs[0], found.padding)])
        self._replace(found.nodes, _cropped(node, call.outputs[0], found.cropping))

    def take_norm(self, node: ir.Node) -> None:
        """A vector that multiplies, with the one that is then added. A fold is proven by trial."""
        if not (node.op_type == "Mul" or node.op_type.endswith("Normalization")):
            return
        places = [(node, index) for index in range(len(node.inputs))]
        if node.op_type == "Mul" and (add := only_reader(node, "Add")):
            places += [(add, 0), (add, 1)]
        found = ((place, self.floats(place[0].inputs[place[1]])) for place in places)
        vectors = [
            (place, t) for place, t in found if t is not None and t.dim() == 1 and len(t) > 1
        ][:2]
        if not vectors or vectors[0][0][0] is not node or len({t.shape for _, t in vectors}) > 1:
            return
        tensors = dict(zip(("weight", "bias"), (t for _, t in vectors), strict=False))
        spec = ModuleSpec(
            kind="constants", shape=tuple(tensors["weight"].shape), bias=len(vectors) > 1
        )
        module = self._module(node, [n.inputs[i] for (n, i), _ in vectors], spec, tensors)
        call = self._call(module, node, [], len(vectors))
        for ((reader, index), _), value in zip(vectors, call.outputs, strict=True):
            reader.replace_input_with(index, value)

    def take_large(self, node: ir.Node) -> None:
        for value in filter(None, values_read(node)):
            stored = value.const_value if value.uses() else None
            if stored is None or stored.dtype not in (ir.DataType.FLOAT, ir.DataType.DOUBLE):
                continue
            if stored.size > _MOST_IN_SKELETON or _is_matrix(stored.shape.numpy()):
                reason = f"ptq cannot quantize this operand of {_reader_of(value, node).op_type}"
                if value not in node.inputs:
                    reason = f"it is read in a subgraph of {node.op_type}"
                spec = ModuleSpec(
                    kind="constants", shape=tuple(stored.shape.numpy()), why_float=reason
                )
                module = self._module(node, [value], spec, {"weight": as_tensor(stored)})
                (new,) = self._call(module, node, []).outputs
                for reader, index in value.uses():
                    reader.replace_input_with(index, new)

    def floats(self, value: ir.Value | None) -> Tensor | None:
        """The value, if it is float32 and follows from constants alone, as a normed weight does."""
        tensor = self._computed(value) if value and self._is_constant(value) else None
        return tensor if isinstance(tensor, Tensor) and tensor.dtype == torch.float32 else None

    def _is_constant(self, value: ir.Value, depth: int = 16) -> bool:
        if (node := value.producer()) is None or not depth:
            return value.const_value is not None
        is_plain = not (
            node.domain or node.op_type.startswith(("Random", "Bernoulli")) or [*subgraphs(node)]
        )
        return is_plain and all(self._is_constant(v, depth - 1) for v in node.inputs if v)

    def _computed(self, value: Any) -> Any:
        if value is None or (node := value.producer()) is None:
            return value and as_tensor(value.const_value)
        return computing(node, self.graph.opset_imports)(*map(self._computed, node.inputs))[
            value.index()
        ]

    def _module(self, node: ir.Node, made_from: Any, spec: ModuleSpec, tensors: Any) -> _Module:
        roots = [root for value in made_from for root in _roots(value)]
        for key, known in self.modules.items():
            if key[:2] == (tuple(roots), spec) and all(
                map(torch.equal, known.tensors.values(), tensors.values())
            ):
                return known
        name = _name_for(node, [str(root.name) for root in roots], is_operand=bool(spec.why_float))
        contiguous = {key: tensor.contiguous() for key, tensor in tensors.items()}
        new = self.modules[tuple(roots), spec, node] = _Module(name, spec, contiguous)
        return new

    def _call(
        self, module: _Module, before: ir.Node, inputs: list[Any], outputs: int = 1
    ) -> ir.Node:
        call = ir.node(CALL, inputs, domain=DOMAIN, num_outputs=outputs)
        self.graph.insert_before(before, call)
        module.calls.append(call)
        return call

    def _replace(self, nodes: list[ir.Node], y: ir.Value) -> None:
        """Remove a chain of nodes. `y` takes over the name and the readers of its output."""
        replace, old = ir.convenience.replace_nodes_and_values, nodes[-1].outputs[:1]
        replace(self.graph, nodes[0], nodes, [], old, [y])


def _padded(before: ir.Node, x: Any, sides: Sequence[int]) -> ir.Value:
    begin, end = sides[: len(sides) // 2], sides[len(sides) // 2 :]
    return add_before(before, "Pad", x, [0, 0, *begin, 0, 0, *end]) if any(sides) else x


def _cropped(before: ir.Node, y: ir.Value, sides: Sequence[int]) -> ir.Value:
    begin, end = sides[: len(sides) // 2], [-n or END for n in sides[len(sides) // 2 :]]
    return add_before(before, "Slice", y, begin, end, range(2, 2 + len(end))) if any(sides) else y


def _name_for(node: ir.Node, weights: list[str], is_operand: bool) -> str:
    """The name that the module had before it was exported, as far as the graph still tells."""
    if own := next((name for name in weights if name.endswith((".weight", ".bias"))), None):
        return own.rpartition(".")[0]
    if "/" in (node.name or "") and not is_operand:
        return re.sub(rf"/{node.op_type}(_\d+)?$", "", str(node.name))
    return weights[0] if weights else node.op_type


def _is_matrix(shape: Sequence[int]) -> bool:
    return sum(size > 1 for size in shape) > 1 and prod(shape) >= _SMALLEST_MATRIX


def _roots(value: ir.Value) -> Iterator[ir.Value]:
    """The float initializers that a constant value is computed from."""
    if node := value.producer():
        yield from (root for each in node.inputs if each for root in _roots(each))
    elif value.const_value is not None and value.const_value.dtype.is_floating_point():
        yield value


def _reader_of(value: ir.Value, node: ir.Node) -> ir.Node:
    """The node that computes with the value, past any that only rearrange it."""
    while node.op_type in ("Identity", "Transpose", "Cast", "Reshape") and node.outputs[0].uses():
        node = node.outputs[0].consumers()[0]
    return node


def _tie_tables(modules: list[_Module]) -> None:
    """Give a head the table that it equals. Exporters often write it again, transposed."""
    tables = [m.tensors["weight"] for m in modules if m.spec.kind == "embedding"]
    for module in (m for m in modules if m.spec.kind != "constants"):
        own = module.tensors["weight"]
        module.tensors["weight"] = next((table for table in tables if torch.equal(table, own)), own)


def _distinct_names(modules: list[_Module]) -> Iterator[str]:
    """Dotted names that torch takes for submodules: no two alike, and none inside another."""
    words = (
        [word for word in re.split(r"[^\w-]+", module.name) if word] or ["node"]
        for module in modules
    )
    paths = [
        tuple(word + "_" * (word in _RESERVED or word[0] == "_") for word in own) for own in words
    ]
    taken = {path[:end] for path in paths for end in range(1, len(path))}
    counts: Counter[tuple[str, ...]] = Counter()
    for wanted in paths:
        path = wanted
        while path in taken:
            counts[wanted] += 1
            path = (*wanted[:-1], f"{wanted[-1]}_{counts[wanted]}")
        taken.add(path)
        yield ".".join(path)
