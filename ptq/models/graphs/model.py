"""The torch module that stands for an ONNX graph."""

from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from ptq.errors import PtqError, listing
from ptq.execution.batches import GRAPH_INPUTS, GraphInput, device_of
from ptq.models.graphs.program import ModuleSpec, Program, Step
from ptq.operators import OPERATORS

Values = dict[str, Any]
SKELETON = "skeleton"
"""The buffer that holds the skeleton's bytes, so that a checkpoint has them among its tensors."""

_MAIN_INPUTS = ("input_ids", "pixel_values", "input_values", "input_features")
_FLOATS_BY_RANK = {4: "pixel_values", 3: "input_features", 2: "input_values"}


class Constants(nn.Module):
    """Parameters that the graph's own nodes compute with. Calling it gives them."""

    def __init__(self, spec: ModuleSpec) -> None:
        super().__init__()
        self.why_float = spec.why_float
        self.weight = nn.Parameter(torch.empty(spec.shape))
        self.bias = nn.Parameter(torch.empty(spec.shape)) if spec.bias else None

    def forward(self) -> tuple[Tensor, ...]:
        return (self.weight,) if self.bias is None else (self.weight, self.bias)


class GraphModel(nn.Module):
    """Takes the graph's inputs, by name or in order, and returns a dict of its outputs.

    It makes up the inputs that a tokenizer does not give, such as an empty past.
    """

    def __init__(self, skeleton: bytes, config: Any = None) -> None:
        """Its parameters are allocated, and not yet filled."""
        super().__init__()
        self._program = program = Program(skeleton)
        vars(self)[GRAPH_INPUTS] = program.inputs
        self.config, self.main_input_name = config or SimpleNamespace(), _main_input(program.inputs)
        self.register_buffer(SKELETON, torch.frombuffer(bytearray(skeleton), dtype=torch.uint8))
        for name, spec in program.specs.items():
            parent: Any = self
            *path, last = name.split(".")
            for word in path:
                parent = parent._modules.setdefault(word, nn.Module())
            parent.add_module(last, _module_for(spec))
        # Not submodules, so that no name in a checkpoint depends on where the blocks are cut.
        self._blocks = tuple(Block(self, steps) for steps in program.blocks)

    def forward(self, *args: Tensor, **kwargs: Tensor) -> dict[str, Tensor]:
        given = dict(zip(self._program.inputs, args, strict=False)) | kwargs
        has_past = any(map(is_past, given)) or not any(map(is_past, self._program.inputs))
        wanted = [name for name in self._program.outputs if has_past or not is_present(name)]
        values: Values = self.completed(given)
        for block in self._blocks:
            values = block(values, wanted)
        values = self._program.constants(device_of(self)) | values
        return {name: values[name] for name in wanted}

    def completed(self, given: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """All the graph's inputs, in its order and its dtypes. Raises unless they fit it."""
        declared = self._program.inputs
        made = {
            name: given[name] if name in given else _made_up(name, own, given)
            for name, own in declared.items()
        }
        if given.keys() - declared.keys() or any(tensor is None for tensor in made.values()):
            raise PtqError(
                f"the graph takes {listing([*declared], 8)}, and got {listing([*given], 8)}"
            )
        return {name: _checked(name, tensor, declared[name]) for name, tensor in made.items()}  # type: ignore[arg-type]

    def get_output_embeddings(self) -> nn.Module | None:
        """A language model's head: the last layer, if it scores each row of the largest table."""
        specs = self._program.specs
        rows = max(
            (spec.shape[0] for spec in specs.values() if spec.kind == "embedding"), default=0
        )
        last = [name for name, spec in specs.items() if spec.kind == "layer"][-1:]
        heads = (name for name in last if specs[name].shape[:-1] == (rows,))
        return next(map(self.get_submodule, heads), None)

    def can_generate(self) -> bool:
        return False

    @property
    def base_model(self) -> "GraphModel | None":
        """As in transformers, it is the model itself unless that has a head."""
        return None if "logits" in self._program.outputs else self


class Block(nn.Module):
    """A run of steps: from the values that are still needed before it, to those after it."""

    model: GraphModel
    steps: range

    def __init__(self, model: GraphModel, steps: range) -> None:
        super().__init__()
        vars(self).update(model=model, steps=steps)

    def modules(self, *_: Any) -> Iterator[nn.Module]:
        names = (program_of(self.model).steps[index].module for index in self.steps)
        return map(self.model.get_submodule, dict.fromkeys(filter(None, names)))

    def forward(self, values: Values, wanted: list[str]) -> Values:
        program = program_of(self.model)
        needed = (
            n for n in values if program.last_read.get(n, -1) >= self.steps.start or n in wanted
        )
        values = {name: values[name] for name in reversed([*needed])}
        constants = program.constants(device_of(self.model))
        for index in self.steps:
            values |= run_step(self.model, step := program.steps[index], values, constants)
            for name in (*step.inputs, *step.outputs):
                if program.last_read.get(name, index) == index and name not in program.watched:
                    values.pop(name, None)
        return dict(reversed(values.items()))  # the latest comes first, as a block's main output


def run_step(model: Any, step: Step, values: Values, constants: Values) -> Values:
    """The step's outputs, by name."""
    inputs = [values[name] if name in values else constants.get(name) for name in step.inputs]
    outputs = step.compute(*inputs) if step.compute else _call(model, str(step.module), inputs)
    return {name: value for name, value in zip(step.outputs, outputs, strict=False) if name}


def _call(model: Any, name: str, inputs: list[Any]) -> tuple[Tensor, ...]:
    module, spec = model.get_submodule(name), program_of(model).specs[name]
    if spec.kind == "embedding":  # ONNX counts a negative id from the end
        inputs = [ids.where(ids >= 0, ids + spec.shape[0]) for ids in inputs]
    return module() if spec.kind == "constants" else (module(*inputs),)


def program_of(model: Any) -> Program:
    return model._program


def blocks_of(model: Any) -> tuple[Block, ...]:
    return model._blocks


def is_past(name: str) -> bool:
    return name.startswith("past")


def is_present(name: str) -> bool:
    return name.startswith("present")


def _module_for(spec: ModuleSpec) -> nn.Module:
    if spec.kind == "constants":
        return Constants(spec)
    if spec.geometry is None:
        rows, columns = spec.shape
        return nn.Embedding(rows, columns, _weight=torch.empty(spec.shape))
    layer = OPERATORS[spec.geometry.op].float_layer(spec.geometry).to_empty(device="cpu")
    if spec.bias:
        layer.bias = nn.Parameter(torch.empty(spec.geometry.shape[0]))
    return layer


def _main_input(inputs: Mapping[str, GraphInput]) -> str:
    """transformers' name for the input that a tokenizer or a processor makes."""
    if known := next((name for name in _MAIN_INPUTS if name in inputs), None):
        return known
    dtype, shape = next(iter(inputs.values()), GraphInput(torch.int64, None))
    return _FLOATS_BY_RANK.get(len(shape or ()), "") if dtype.is_floating_point else "input_ids"


def _made_up(name: str, declared: GraphInput, given: Mapping[str, Tensor]) -> Tensor | None:
    """An input as it is for the first call on a text. None if it is not of that kind."""
    if (ids := given.get("input_ids")) is None or ids.dim() != 2:
        return None
    if is_past(name) and declared.shape:
        # Its last dynamic axis is the tokens, and one before that the batch.
        dynamic = [0, len(ids)]
        return ids.new_zeros(
            [size or (dynamic or [1]).pop(0) for size in declared.shape[::-1]][::-1]
        )
    if any(map(is_past, given)):  # then the mask and the positions depend on that past
        return None
    mask = given.get("attention_mask", torch.ones_like(ids)).long()
    return {
        "attention_mask": mask,
        "position_ids": (mask.cumsum(dim=1) - 1).clamp(min=0),
        "token_type_ids": torch.zeros_like(ids),
        "use_cache_branch": ids.new_zeros(1),
    }.get(name)


def _checked(name: str, tensor: Tensor, declared: GraphInput) -> Tensor:
    if not declared.admits(tensor.shape):
        shape = ", ".join("any" if size is None else str(size) for size in declared.shape or ())
        raise PtqError(f"the graph takes {name} as [{shape}], and got {list(tensor.shape)}")
    cast = tensor.to(declared.dtype)
    if not (cast.is_floating_point() or torch.equal(cast.to(tensor.dtype), tensor)):
        raise PtqError(
            f"the graph takes {name} as {declared.dtype}, which cannot hold these values"
        )
    return cast
