"""The 8-bit counterpart of each 4-bit scheme, chosen so that a server still runs it."""

from typing import Any

from ptq.recipe.settings import InputSpec, WeightSpec

_EIGHT_BITS = {"int4": "int8", "e2m1": "e4m3fn"}


def in_eight_bits(weights: WeightSpec, inputs: InputSpec) -> dict[str, Any]:
    """The override that gives a layer's 4-bit operands 8 bits. Empty if it has none."""
    change: dict[str, Any] = {}
    for side, spec in (("weights", weights), ("inputs", inputs)):
        if spec.format not in _EIGHT_BITS:
            continue
        change[side] = {"format": _EIGHT_BITS[spec.format]}
        if spec.scale_format == "e4m3fn":  # NVFP4 has no counterpart in groups
            change[side] |= {"group_size": None, "scale_format": "float32"}
    if weights.zero_point:
        change["weights"]["zero_point"] = False
    if inputs.rotation and "inputs" in change:
        change["inputs"]["rotation"] = None
    return change
