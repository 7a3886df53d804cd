"""Reading an ONNX file into one plain form, whichever exporter wrote it.

That form has an opset of 19 or later, no functions, no float16 inside, and every constant as an
initializer of the main graph.
"""

import re
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnx_ir.passes.common as passes
from onnx import version_converter

from ptq.errors import PtqError, explained
from ptq.execution.onnx_noise import NOISE, RANDOM
from ptq.files import is_inside
from ptq.models.graphs.editing import only_reader

OPSET = 19  # the first with FP8, and the one that ONNX Runtime, TensorRT and MIGraphX all take
WAS_HALF = "ptq.was_float16"
"""In the metadata of a graph that was widened."""

_QUANTIZED = re.compile(r"Quantiz|Quant$|Integer|NBits|Bnb4|FpQ4|Float8|^Q[A-Z]")
_LARGE = 1024  # in elements. ONNX's own tools need the values of smaller constants
_ASIDE = "ptq.aside"
_HALF, _FLOAT = ir.DataType.FLOAT16, ir.DataType.FLOAT


def read_graph(path: Path, fetch: Callable[[str], object]) -> ir.Model:
    """`fetch` downloads a file of weights, given its name relative to the graph's folder."""
    model = _parsed(path)
    if found := next((n for n in model.graph.all_nodes() if _QUANTIZED.search(n.op_type)), None):
        raise PtqError(
            f"{path} is already quantized: it has a {found.op_type} node. "
            "Start from the float model."
        )
    for value in model.graph.initializers.values():
        if isinstance(tensor := value.const_value, ir.ExternalTensor):
            value.const_value = _located(tensor, path, fetch)
    refuse_external_data(model, str(path), but_for_initializers=True)
    for value in (*model.graph.inputs, *model.graph.outputs):
        if not isinstance(value.type, ir.TensorType) or value.dtype == ir.DataType.STRING:
            advice = "Export it without that, as skl2onnx does with zipmap=False"
            raise PtqError(f"{value.name} of {path} is not a tensor of numbers. {advice}.")
    with explained(f"cannot bring {path} to opset {OPSET}"):
        _widen(model)
        _rename_old_resizing(model.graph)
        model = at_opset(model, OPSET)
        _unflatten_softmaxes(model.graph)
        _lift_constants(model)
    if any(node.op_type in RANDOM for node in model.graph.all_nodes()):
        model.metadata_props[NOISE] = "true"
    return model


def weight_files(path: Path) -> set[Path]:
    """The other files that a graph reads."""
    tensors = (value.const_value for value in _parsed(path).graph.initializers.values())
    return {path.parent / t.location for t in tensors if isinstance(t, ir.ExternalTensor)}


def _parsed(path: Path) -> ir.Model:
    with explained(f"{path} is truncated, or is not an ONNX file"):
        with path.open("rb") as file:
            if file.read(24) == b"version https://git-lfs.":
                raise PtqError(f"{path} is only a pointer to a file. Run `git lfs pull`.")
        model = ir.from_proto(onnx.load(path, format="protobuf", load_external_data=False))
        if not len(model.graph):
            raise ValueError("it has no nodes")
        passes.InlinePass()(model)
        passes.RemoveInitializersFromInputsPass()(model)
        _lift_constants(model)
    for node in model.graph.all_nodes():  # exporters leave stack traces here, with local paths
        node.doc_string = None
        node.metadata_props.clear()
        for value in node.outputs:
            value.metadata_props.clear()
    model.graph.metadata_props.clear()
    for value in (*model.graph.inputs, *model.graph.initializers.values()):
        value.metadata_props.clear()
    return model


def _lift_constants(model: ir.Model) -> None:
    passes.TopologicalSortPass()(model)
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    passes.LiftSubgraphInitializersToMainGraphPass()(model)
    passes.NameFixPass()(model)


def _located(tensor: ir.ExternalTensor, graph: Path, fetch: Callable[[str], object]) -> Any:
    """The tensor mapped from its file, which has to lie in the graph's folder, links and all."""
    name = PurePosixPath(str(tensor.location))
    leaves = PtqError(f"{graph} names weights outside its own folder: {str(name)!r}")
    if name.is_absolute() or ".." in name.parts:
        raise leaves
    fetch(str(name))
    if not is_inside(file := graph.parent / name, graph.parent):
        raise leaves
    with explained(f"{file}, which holds the weights of {graph.name}, is missing or truncated"):
        data = np.memmap(file, np.uint8, "r", tensor.offset or 0, tensor.nbytes)
        return ir.Tensor(data.view(tensor.dtype.numpy()).reshape(tensor.shape.numpy()))


def refuse_external_data(model: ir.Model, label: str, but_for_initializers: bool = False) -> None:
    """Raise if reading one of the graph's tensors would open a file that has not been checked."""
    graphs = [*model.graphs()][but_for_initializers:]
    stored = [value.const_value for graph in graphs for value in graph.initializers.values()]
    for attribute in _attributes(model):
        is_list = attribute.type == ir.AttributeType.TENSORS
        stored += attribute.value if is_list else [attribute.value]
    if any(isinstance(each, ir.ExternalTensor) for each in stored):
        raise PtqError(
            f"{label} names a file for a tensor that ptq reads only from the graph itself"
        )


def _attributes(model: ir.Model) -> Iterator[ir.Attr]:
    return (each for node in model.graph.all_nodes() for each in node.attributes.values())


def _widen(model: ir.Model) -> None:
    """Turn float16 into float32, which is exact. The graph's inputs and outputs keep their type."""
    graph = model.graph
    inputs, outputs = (
        [v for v in own if v.dtype == _HALF] for own in (graph.inputs, graph.outputs)
    )
    for value in graph.initializers.values():
        if value.const_value is not None and value.const_value.dtype == _HALF:
            value.const_value, value.dtype = (
                ir.tensor(value.const_value.numpy().astype("f4")),
                _FLOAT,
            )
            model.metadata_props[WAS_HALF] = "true"
    for node in graph.all_nodes():
        for name, attribute in [*node.attributes.items()]:
            if name in ("to", "dtype") and attribute.value == _HALF:
                node.attributes[name] = ir.AttrInt64(name, _FLOAT)
                model.metadata_props[WAS_HALF] = "true"
            elif attribute.type == ir.AttributeType.TENSOR and attribute.value.dtype == _HALF:
                wide = ir.tensor(attribute.value.numpy().astype("f4"))
                node.attributes[name] = ir.AttrTensor(name, wide)
    inner = (value for each in model.graphs() for value in each.inputs if each is not graph)
    for value in (*inner, *(value for node in graph.all_nodes() for value in node.outputs)):
        if value.dtype == _HALF:
            value.dtype = _FLOAT
    for value in inputs:
        readers, cast = value.uses(), ir.node("Cast", [value], {"to": _FLOAT})
        for node, index in readers:
            node.replace_input_with(index, cast.outputs[0])
        graph.insert_before(graph.node(0), cast)
    for value in outputs:
        name, value.name = str(value.name), f"{value.name}/float32"
        narrow = ir.val(name, _HALF, value.shape)
        graph.append(ir.node("Cast", [value], {"to": _HALF}, outputs=[narrow]))
        graph.outputs[graph.outputs.index(value)] = narrow


def _rename_old_resizing(graph: ir.Graph) -> None:
    """Opset 13 dropped a mode that tf2onnx uses: floor(x) is x - 0.5, rounded with ties upwards."""
    key = "coordinate_transformation_mode"
    for node in (node for node in graph.all_nodes() if node.op_type == "Resize"):
        modes = [node.attributes.get_string(name) for name in (key, "nearest_mode")]
        if modes == ["tf_half_pixel_for_nn", "floor"]:
            node.attributes.add(ir.AttrString(key, "half_pixel"))
            node.attributes.add(ir.AttrString("nearest_mode", "round_prefer_ceil"))


def at_opset(model: ir.Model, least: int) -> ir.Model:
    """The model at this opset or its own later one, with the shapes that ONNX can infer.

    ONNX's tools take at most 2 GB, so the large constants pass as inputs. They also reject the
    operators that ONNX Runtime has added to the standard domain, so those are set aside.
    """
    graph = model.graph
    large = {
        n: t for n, v in graph.initializers.items() if (t := v.const_value) and t.size > _LARGE
    }
    for name, tensor in large.items():
        value = graph.initializers.pop(name)
        value.const_value, value.dtype = None, tensor.dtype
        value.shape = ir.Shape(tensor.shape.numpy())
        graph.inputs.append(value)
    for node in filter(is_unofficial, graph.all_nodes()):
        node.domain, graph.opset_imports[_ASIDE] = _ASIDE, 1
    model.ir_version = max(model.ir_version, 10)  # the first in which a node has metadata
    proto, metadata = ir.to_proto(model), dict(model.metadata_props)
    if graph.opset_imports.setdefault("", least) < least:
        proto = version_converter.convert_version(proto, least)
    new = ir.from_proto(onnx.shape_inference.infer_shapes(proto, data_prop=True))
    new.metadata_props.update(metadata)
    new.graph.opset_imports.pop(_ASIDE, None)
    for node in new.graph.all_nodes():
        node.domain = "" if node.domain == _ASIDE else node.domain
    for value in [value for value in new.graph.inputs if value.name in large]:
        new.graph.inputs.remove(value)
        value.const_value = large[str(value.name)]
        new.graph.register_initializer(value)
    for value, own in zip(new.graph.outputs, graph.outputs, strict=True):
        value.shape = own.shape or value.shape  # inference renames their axes
    return new


def _unflatten_softmaxes(graph: ir.Graph) -> None:
    """ONNX's converter flattens an old Softmax's input even along the last axis. Undo that."""
    flattens: list[Any] = [node for node in graph if node.op_type == "Flatten"]
    for flatten in flattens:
        x, node = flatten.inputs[0], only_reader(flatten, "Softmax")
        reshape: Any = node and only_reader(node, "Reshape")
        shape = reshape and reshape.inputs[1].producer()
        is_restored = shape and (shape.op_type, shape.inputs[:1]) == ("Shape", (x,))
        is_last = flatten.attributes.get_int("axis", 1) in (-1, len(x.shape or ()) - 1)
        if node and is_restored and is_last and node.attributes.get_int("axis", -1) in (-1, 1):
            graph.insert_before(node, plain := ir.node("Softmax", [x]))
            ir.convenience.replace_nodes_and_values(
                graph, node, [reshape, node], [], reshape.outputs, plain.outputs
            )


def is_unofficial(node: ir.Node) -> bool:
    """Whether the node is in the standard domain, and its graph's opset does not have it."""
    opset = node.graph.opset_imports.get("") if node.graph else None
    return not node.domain and not onnx.defs.has(
        node.op_type, opset or onnx.defs.onnx_opset_version()
    )
