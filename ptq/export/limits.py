"""Refusing, by name and before anything is written, what a format cannot represent."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping

from torch import nn

from ptq.errors import PtqError, listing
from ptq.layers import QuantLayer, quant_layers
from ptq.layers.records import record_of

Problems = Callable[[QuantLayer], Iterator[str]]


def refuse_any(what: str, recipe: str, problems: Mapping[str, list[str]]) -> None:
    """`problems` has the names of the layers that have each one."""
    if found := [
        f"{problem} ({listing(names, 3)})" for problem, names in problems.items() if names
    ]:
        raise PtqError(f"{what} cannot represent {'; '.join(found)}. Use the recipe {recipe}.")


def by_problem(model: nn.Module, problems: Problems) -> dict[str, list[str]]:
    found = defaultdict(list)
    for name, layer in quant_layers(model).items():
        for problem in problems(layer):
            found[problem].append(name)
    return found


def restructured(model: nn.Module) -> dict[str, list[str]]:
    """For a format whose consumer builds the stock architecture."""
    refuse_experts(model)
    return {"a BatchNorm merged into its convolution": list(record_of(model).folded_norms)}


def refuse_experts(model: nn.Module) -> None:
    if names := record_of(model).unstacked_experts:
        raise PtqError(
            f"quantized experts cannot be exported ({listing(names, 3)}). "
            "Leave them in float, with --set 'exclude=*.experts.*'"
        )


def format_problems(layer: QuantLayer, formats: Container[str]) -> Iterator[str]:
    inputs, weights = layer.record.inputs.format, layer.record.weights.format
    yield from {f"the format {name}" for name in (inputs, weights) if name not in formats}
    if inputs != weights:
        yield "inputs and weights in different formats"


def stock_layer_problems(layer: QuantLayer) -> Iterator[str]:
    """For a format that swaps 8-bit weights into the architecture's own `nn.Linear`."""
    if layer.geometry.op != "linear" or layer.geometry.transposed:
        yield "a layer other than nn.Linear"
    if layer.input_mul is not None:
        yield "an unfolded multiplier"
    if layer.input_shift is not None:
        yield "a shift"
    if layer.bias_offset is not None and layer.bias is None:
        yield "a bias that the architecture lacks"
    elif layer.bias_offset is not None and layer.float_dtype.itemsize < 4:
        yield "a bias correction in half precision"
    if layer.weight_zero_point is not None:
        yield "a zero point"
    if layer.output_scale is not None:
        yield "a quantized output"
