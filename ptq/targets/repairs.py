"""The repairs: changes to a recipe that bring a layer closer to float and keep it quantized.

`tune` and the report's advice both choose from this list. After the last repair comes float.
"""

from collections.abc import Iterator, Set
from typing import Any, NamedTuple

from ptq.numerics.formats import UNQUANTIZED
from ptq.numerics.ggml_types import GGML_TYPES
from ptq.recipe import InputSpec, WeightSpec
from ptq.targets.features import Feature, formats
from ptq.targets.record import Target

PER_TOKEN = {"granularity": "token", "scaling": "dynamic", "range": "max"}
_EIGHT_BITS = {"int4": "int8", "e2m1": "e4m3fn"}
_EIGHT_BITS |= {name: "q8_0" for name, kind in GGML_TYPES.items() if kind.bits < 8}


class Repair(NamedTuple):
    name: str
    override: dict[str, Any]
    """The recipe's keys for the layer: `weights` or `inputs`, and any that those need."""
    needs: Set[str]
    """The features that it adds to the model."""

    def suits(self, target: Target) -> bool:
        return self.needs <= target.accepts


def repairs(weights: WeightSpec, inputs: InputSpec, target: Target | None) -> list[Repair]:
    """The repairs that a layer does not have yet and its target can export, the best first."""
    if in_eight_bits := _in_eight_bits(weights, inputs):  # no other repair comes near it
        needs = formats(*(change["format"] for change in in_eight_bits.values()))
        possible = [Repair("eight_bit", in_eight_bits, needs)]
    else:
        possible = [*_of_weights(weights), *_of_inputs(inputs)]
    return [repair for repair in possible if target is None or repair.suits(target)]


def _of_weights(weights: WeightSpec) -> Iterator[Repair]:
    if weights.granularity != "channel":
        change = {"granularity": "channel", "rounding": "gptq"}
        yield Repair("channel_scales", {"weights": change}, {Feature.CHANNEL_SCALES})
    if weights.rounding != "gptq":
        yield Repair("gptq", {"weights": {"rounding": "gptq"}}, set())


def _of_inputs(inputs: InputSpec) -> list[Repair]:
    found = []
    if inputs.format != UNQUANTIZED.name and inputs.granularity != "token":
        adjusted = [Feature.ADJUSTED_DYNAMIC] if inputs.margin or inputs.power_of_two else []
        found.append(Repair("dynamic", {"inputs": {**PER_TOKEN}}, {Feature.DYNAMIC, *adjusted}))
    if not inputs.shift:
        found.append(Repair("shift", {"inputs": {"shift": True}}, {Feature.SHIFT}))
    # FP8 is as precise for small tokens as for large ones, so it gains more from the shift.
    if inputs.format == "int8":
        return found
    is_plain = inputs.scaling == "static" and inputs.range == "max" and not inputs.power_of_two
    if is_plain and inputs.format != UNQUANTIZED.name and not inputs.align:
        change = {"inputs": {"align": True}, "smoothing": {"alpha": "auto"}}
        found.insert(0, Repair("align", change, {Feature.MULTIPLIER}))
    return found[::-1]


def _in_eight_bits(weights: WeightSpec, inputs: InputSpec) -> dict[str, Any]:
    """The override that gives a layer's narrower operands 8 bits. Empty if it has none."""
    change: dict[str, Any] = {}
    for side, spec in (("weights", weights), ("inputs", inputs)):
        if spec.format not in _EIGHT_BITS:
            continue
        change[side] = {"format": _EIGHT_BITS[spec.format]}
        if spec.scale_format == "e4m3fn":  # NVFP4 has no counterpart in groups
            change[side] |= {"group_size": None, "scale_format": "float32"}
    if weights.zero_point:
        change["weights"]["zero_point"] = False
    if weights.via_fp8:  # the matmul stays in FP8, where weights have a scale for each channel
        change["weights"] = {"format": "e4m3fn", "group_size": None, "scale_format": "float32"}
        change["weights"]["via_fp8"] = False
    if inputs.rotation and "inputs" in change:
        change["inputs"]["rotation"] = None
    return change
