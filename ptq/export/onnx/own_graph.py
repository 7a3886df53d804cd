"""For a model that came from an ONNX file: its own graph, with a placeholder for each layer.

This takes the place of tracing. The modules that stay in float become plain nodes again.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Any

import onnx_ir as ir
import onnx_ir.passes.common as passes
import torch
from onnx_ir.tensor_adapters import TorchTensor, from_torch_dtype
from torch import Tensor, nn

from ptq.errors import PtqError, listing
from ptq.execution.batches import Batch, call
from ptq.execution.hooks import inputs_hooked
from ptq.export.onnx.graph import OWN_GRAPH, TRACED_PREFIX, is_blocked
from ptq.export.onnx.interface import Shape
from ptq.export.onnx.trace.tracing import BLOCKED_OPSET
from ptq.layers import QuantEmbedding, QuantLayer
from ptq.layers.geometry import geometry_of, stock_class
from ptq.models.graphs.editing import add_before, replace_with
from ptq.models.graphs.model import Constants, program_of
from ptq.models.graphs.program import DOMAIN, MODULES
from ptq.models.graphs.reading import WAS_HALF, at_opset


def own_graph(model: nn.Module, batch: Batch, shapes: Mapping[str, Shape]) -> ir.Model:
    """`shapes` are those of --shape."""
    result = program_of(model).graph()
    if any(is_blocked(m) for m in model.modules() if isinstance(m, QuantLayer)):
        result = at_opset(result, BLOCKED_OPSET)
    del result.metadata_props[MODULES]
    result.metadata_props[OWN_GRAPH] = "true"
    floats = _FloatNodes(result.graph, result.metadata_props.pop(WAS_HALF, None) is not None)
    _fix_shapes(result.graph, shapes)
    seen, counts = _inputs_seen(model, batch), Counter[str]()
    for node in [node for node in result.graph if node.domain == DOMAIN]:
        name = node.attributes.pop("module").as_string()
        module = model.get_submodule(name)
        if not isinstance(module, QuantLayer | QuantEmbedding):
            floats.replace(node, name, module)
            continue
        x, is_layer = seen[module][counts[name]], isinstance(module, QuantLayer)
        own: Any = {"layer": name, "call": counts[name]} if is_layer else {"embedding": name}
        counts[name] += 1
        _describe(node.inputs[0], x, module)
        node.op_type = "Layer" if is_layer else "Embedding"
        for attribute in ir.convenience.convert_attributes(own | {"rank": x.dim()}):
            node.attributes.add(attribute)
        node.outputs[0].dtype = ir.DataType.FLOAT
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(result)
    return result


def _inputs_seen(model: nn.Module, batch: Batch) -> dict[nn.Module, list[Tensor]]:
    seen = defaultdict(list)
    modules = [m for m in model.modules() if isinstance(m, QuantLayer | QuantEmbedding)]
    with inputs_hooked(modules, lambda module, x: seen[module].append(x.to("meta"))):
        call(model, batch)
    return seen


def _describe(value: Any, example: Tensor, module: nn.Module) -> None:
    """State the rank and the channels of a module's input, which inference often loses."""
    sizes: list[Any] = list(value.shape or [None] * example.dim())
    if isinstance(module, QuantLayer):
        sizes[-1 - module.geometry.spatial] = module.geometry.in_channels
    if not (value.is_graph_input() or value.is_graph_output()):
        value.dtype, value.shape = from_torch_dtype(example.dtype), ir.Shape(sizes)


def _fix_shapes(graph: ir.Graph, shapes: Mapping[str, Shape]) -> None:
    """Give each named axis its number wherever the inputs have it. No axis can become dynamic."""
    inputs = {str(value.name): value for value in graph.inputs}
    sizes: dict[Any, Any] = {}
    for name, wanted in shapes.items():
        if name not in inputs:
            raise PtqError(f"the graph has no input {name!r}. It has: {listing([*inputs], 8)}")
        own = list(inputs[name].shape or [None] * len(wanted))
        pairs = list(zip(own, wanted, strict=False))
        if len(own) != len(wanted) or any(
            isinstance(a, int) and a not in (b, -1) for a, b in pairs
        ):
            raise PtqError(
                f"the graph takes {name} as {inputs[name].shape}, and --shape can only fix an axis"
            )
        sizes |= {a: b for a, b in pairs if isinstance(b, int) and getattr(a, "value", None)}
        inputs[name].shape = ir.Shape([b if isinstance(b, int) else a for a, b in pairs])
    for value in (*graph.inputs, *(y for node in graph for y in node.outputs)) if sizes else ():
        value.shape = value.shape and ir.Shape([sizes.get(size, size) for size in value.shape])


class _FloatNodes:
    """Writes the modules that stay in float, with any fold that their parameters have taken."""

    def __init__(self, graph: ir.Graph, was_half: bool) -> None:
        self.graph, self.was_half = graph, was_half
        self._stored: dict[int, ir.Value] = {}

    def replace(self, call: ir.Node, name: str, module: Any) -> None:
        add = partial(add_before, call)

        def operand(key: str, tensor: Tensor) -> ir.Value:
            value = self._initializer(f"{TRACED_PREFIX}{name}.{key}", tensor)
            is_half = value.dtype == ir.DataType.FLOAT16
            return add("Cast", value, to=ir.DataType.FLOAT) if is_half else value

        outputs = [operand(*each) for each in module.named_parameters(recurse=False)]
        if stock_class(module) and (geometry := geometry_of(module)).spatial:
            op_type, attributes = geometry.onnx_node()
            outputs = [add(op_type, *call.inputs, *outputs, **attributes)]
        elif stock_class(module):  # a runtime transposes the weight once, as it loads the file
            y = add("MatMul", *call.inputs, add("Transpose", outputs[0], perm=[1, 0]))
            outputs = [add("Add", y, outputs[1]) if outputs[1:] else y]
        elif not isinstance(module, Constants):
            outputs = [add("Gather", *outputs, *call.inputs)]
        if isinstance(module, Constants) or not call.outputs[0].is_graph_output():
            ir.convenience.replace_all_uses_with(call.outputs, outputs)
            self.graph.remove(call, safe=True)
        else:
            replace_with(call, outputs[0])

    def _initializer(self, name: str, tensor: Tensor) -> ir.Value:
        """A matrix that the source had in float16 is stored so again, if that is still exact."""
        if id(tensor) not in self._stored:
            own = tensor.detach().cpu().contiguous()
            if self.was_half and own.dim() > 1 and torch.equal(own.half().to(own.dtype), own):
                own = own.half()
            stored = TorchTensor(own, name=name)
            self._stored[id(tensor)] = ir.val(name, stored.dtype, stored.shape, const_value=stored)
            self.graph.register_initializer(self._stored[id(tensor)])
        return self._stored[id(tensor)]
