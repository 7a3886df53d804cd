"""Computing one ONNX node on torch tensors: in PyTorch where that has it, else in ONNX Runtime."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import from_torch_dtype
from torch import Tensor

from ptq.errors import PtqError
from ptq.execution.onnx_operators import OPERATORS
from ptq.execution.onnx_session import Runtime, Session

Compute = Callable[..., Sequence[Any]]
"""From the values that a node reads, in the order of `values_read`, to its outputs."""

_SEVERAL_OUTPUTS = ("Split",)


def as_tensor(stored: ir.TensorProtocol) -> Tensor:
    return torch.from_numpy(np.array(stored.numpy()))


def subgraphs(node: ir.Node) -> Iterator[ir.Graph]:
    return (a.value for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH)


def values_read(node: ir.Node) -> list[ir.Value | None]:
    """A node's inputs, and then what the branches of an If or a Loop read from outside."""
    outer: dict[ir.Value, None] = {}
    for graph in subgraphs(node):
        read = (*(value for inner in graph for value in values_read(inner)), *graph.outputs)
        made = {*graph.inputs, *graph.initializers.values(), *(v for n in graph for v in n.outputs)}
        outer |= dict.fromkeys(value for value in read if value and value not in made)
    return [*node.inputs, *outer]


def computing(node: ir.Node, opsets: Mapping[str, int]) -> Compute:
    function = None if node.domain else OPERATORS.get(node.op_type)
    attributes = {name: attribute.value for name, attribute in node.attributes.items()}
    has_more = (
        any(value.name for value in node.outputs[1:]) and node.op_type not in _SEVERAL_OUTPUTS
    )
    if function and (has_more or not _takes(function, len(node.inputs), *attributes)):
        function = None

    @cache
    def session(*dtypes: torch.dtype | None) -> tuple[Session, list[str]]:
        graph, names = _alone(node, opsets, dtypes)
        return _session_of(graph), names

    def compute(*values: Any) -> Sequence[Any]:
        with suppress(RuntimeError):  # as for a dtype that torch lacks. ONNX Runtime then decides
            if function and (result := function(*values, **attributes)) is not NotImplemented:
                return result if isinstance(result, tuple) else (result,)
        if any(isinstance(value, list) for value in values):
            raise PtqError(f"ptq cannot give a sequence of tensors to {node.op_type} ({node.name})")
        own, names = session(*(None if value is None else value.dtype for value in values))
        outputs = own.run({name: t for name, t in zip(names, values, strict=True) if name})
        device = next((value.device for value in values if value is not None), "cpu")
        found = (outputs.get(f"ptq.output_{i}") for i in range(len(node.outputs)))
        return [None if output is None else output.to(device) for output in found]

    return compute


@cache
def _takes(function: Callable[..., Any], inputs: int, *attributes: str) -> bool:
    try:
        inspect.signature(function).bind(*range(inputs), **dict.fromkeys(attributes))
    except TypeError:
        return False
    return True


def _alone(
    node: ir.Node, opsets: Mapping[str, int], dtypes: Sequence[torch.dtype | None]
) -> tuple[bytes, list[str]]:
    """A graph of just this node, and its name for each value that the node reads.

    The node's own names are left out, so that equal nodes share one session.
    """
    proto, count = ir.to_proto(node), len(node.inputs)
    names = [f"ptq.input_{i}" if dtype else "" for i, dtype in enumerate(dtypes[:count])]
    proto.name, proto.input[:] = "", names
    proto.output[:] = [name and f"ptq.output_{i}" for i, name in enumerate(proto.output)]
    names += [str(value.name) for value in values_read(node)[count:] if value]
    inputs = [
        onnx.helper.make_tensor_value_info(name, from_torch_dtype(dtype), None)
        for name, dtype in zip(names, dtypes, strict=True)
        if dtype
    ]
    outputs = [onnx.ValueInfoProto(name=name) for name in proto.output if name]
    model = onnx.helper.make_model(
        onnx.helper.make_graph([proto], node.op_type, inputs, outputs),
        opset_imports=[onnx.helper.make_opsetid(*each) for each in opsets.items()],
        ir_version=10,
    )
    return model.SerializeToString(), names


@lru_cache(maxsize=256)
def _session_of(graph: bytes) -> Session:
    return Session(Runtime(Path()), graph, optimize=False)
