"""A skeleton as a list of steps to run, divided into blocks for calibration to walk."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import pairwise
from typing import Any, Literal, NamedTuple, Self

import onnx
import onnx_ir as ir
import onnx_ir.passes.common as passes
from onnx_ir.tensor_adapters import to_torch_dtype
from pydantic import NonNegativeInt, TypeAdapter

from ptq.execution.batches import GraphInput
from ptq.execution.onnx_nodes import Compute, as_tensor, computing, subgraphs, values_read
from ptq.execution.onnx_noise import NOISE, with_fixed_noise
from ptq.layers.geometry import Geometry
from ptq.models.graphs.reading import WAS_HALF, refuse_external_data
from ptq.recipe.settings import Strict

DOMAIN, CALL = "ptq", "Call"
MODULES = "ptq.modules"
"""In a skeleton's metadata: the `Specs` of its modules. Checkpoints hold both: keep them."""

_FEWEST_LAYERS, _MOST_LAYERS = 4, 16  # in a block


class ModuleSpec(Strict):
    kind: Literal["layer", "embedding", "constants"]
    shape: tuple[NonNegativeInt, ...]
    """Of its weight, as the torch module holds it."""
    bias: bool = False
    geometry: Geometry | None = None
    why_float: str | None = None


Specs = TypeAdapter(dict[str, ModuleSpec])


class Step(NamedTuple):
    inputs: Sequence[str]
    """An optional input that is left out has the empty name."""
    outputs: Sequence[str]
    compute: Compute | None
    module: str | None
    """In place of `compute`, the module to call."""
    op_type: str


class Program:
    """It never changes, so the copies of a model share it."""

    def __init__(self, skeleton: bytes) -> None:
        self.skeleton = skeleton
        refuse_external_data(self.graph(), "the graph")
        model = ir.from_proto(onnx.load_from_string(with_fixed_noise(skeleton)))
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
        graph, opsets = model.graph, {k: v for k, v in model.opset_imports.items() if k != DOMAIN}
        self.specs = Specs.validate_json(model.metadata_props[MODULES])
        self.was_half, self.has_noise = (key in model.metadata_props for key in (WAS_HALF, NOISE))
        self.inputs = {str(value.name): _described(value) for value in graph.inputs}
        self.outputs = [str(value.name) for value in graph.outputs]
        self.steps = [_step(node, opsets) for node in graph]
        self.last_read = {name: i for i, step in enumerate(self.steps) for name in step.inputs}
        branching = (node for node in graph if [*subgraphs(node)])
        self.watched = {
            *self.outputs,
            *(v.name for node in branching for v in values_read(node) if v),
        }
        """The values that a block shows, so that no fold changes them unseen: the graph's outputs,
        and what a branch reads, which the data may never take."""
        self.blocks = [range(*ends) for ends in pairwise([0, *self._cuts(), len(self.steps)])]
        stored = {n: as_tensor(t) for n, v in graph.initializers.items() if (t := v.const_value)}
        self.constants = cache(lambda device: {name: t.to(device) for name, t in stored.items()})

    def graph(self) -> ir.Model:
        """A new copy of the skeleton, with its random nodes."""
        return ir.from_proto(onnx.load_from_string(self.skeleton))

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Program, (self.skeleton,)

    def _cuts(self) -> Iterator[int]:
        """Where blocks start: at best where one activation is all that passes on, as a residual.

        Of those places, the last before the next module keeps an activation with its layer. No cut
        parts a norm from the layers that it may fold into, or one call of a layer from another.
        """
        calls_left = Counter(step.module for step in self.steps if self._is_layer(step))
        open_layers: set[str | None] = set()
        live: set[str] = set()  # the values that come from a module, and will be read again
        layers, narrow, after_norm = 0, None, False
        for index, step in enumerate(self.steps):
            may_cut = not (open_layers or after_norm) and layers >= _FEWEST_LAYERS
            narrow = index if may_cut and len(live) == 1 else narrow
            if step.module and (narrow or (may_cut and layers >= _MOST_LAYERS)):
                yield narrow or index
                layers, narrow = 0, None
            if self._is_layer(step):
                calls_left[step.module] -= 1
                (open_layers.add if calls_left[step.module] else open_layers.discard)(step.module)
                layers += 1
            after_norm = not self._is_layer(step) if step.module else after_norm
            if step.module or (step.op_type != "Shape" and live.intersection(step.inputs)):
                live.update(step.outputs)
            live = {name for name in live if self.last_read.get(name, -1) > index}

    def _is_layer(self, step: Step) -> bool:
        return step.module is not None and self.specs[step.module].kind == "layer"


def _step(node: ir.Node, opsets: dict[str, int]) -> Step:
    inputs, outputs = (
        [v.name or "" if v else "" for v in own] for own in (values_read(node), node.outputs)
    )
    if node.domain == DOMAIN:
        return Step(inputs, outputs, None, node.attributes["module"].as_string(), node.op_type)
    return Step(inputs, outputs, computing(node, opsets), None, node.op_type)


def _described(value: Any) -> GraphInput:
    sizes = value.shape and tuple(n if isinstance(n, int) and n >= 0 else None for n in value.shape)
    return GraphInput(to_torch_dtype(value.dtype), None if value.shape is None else tuple(sizes))
