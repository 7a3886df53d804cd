"""The report's row for each layer, and the recipe changes that it suggests for the worst layers."""

import glob
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import yaml

from ptq.layers import QuantLayer
from ptq.layers.records import LayerRecord
from ptq.recipe.widening import in_eight_bits

_WIDTH, _HEIGHT, _DECADES = 120, 28, 4


@dataclass(frozen=True)
class Row:
    number: int
    name: str
    record: LayerRecord
    weights: int
    input_error: float
    weight_error: float

    @property
    def error(self) -> float:
        return math.hypot(self.input_error, self.weight_error)

    @property
    def inputs(self) -> str:
        spec = self.record.inputs
        dynamic = ", dynamic" * (spec.scaling == "dynamic")
        return "float" if spec.format == "none" else spec.format + dynamic

    def curve(self, ranges: Sequence[float]) -> str:
        """SVG points that plot the quantiles of the channels' ranges.

        Each is drawn as a share of the widest range, on a log scale.
        """
        points = []
        for index, value in enumerate(ranges):
            decades = math.log10(ranges[-1] / value) if 0 < value <= ranges[-1] else _DECADES
            x, y = index / max(1, len(ranges) - 1), min(decades / _DECADES, 1)
            points.append(f"{x * _WIDTH:.0f},{y * _HEIGHT:.1f}")
        return " ".join(points)

    def spread(self, ranges: Sequence[float]) -> str:
        """The ratio of the widest channel's range to the median channel's, as text."""
        median = ranges[len(ranges) // 2] if ranges else 0
        return f"{ranges[-1] / median:,.1f}" if median else "-"


def rows_of(layers: Mapping[str, QuantLayer]) -> list[Row]:
    rows = []
    for number, (name, layer) in enumerate(layers.items()):
        seen, weights = layer.record.statistics, math.prod(layer.geometry.shape)
        errors = (seen.input_error or 0, seen.weight_error or 0) if seen else (0, 0)
        rows.append(Row(number, name, layer.record, weights, *errors))
    return rows


def mending(worst: Sequence[Row]) -> str:
    """Suggest a recipe, as YAML, that reduces the error of the worst layers.

    Each layer gets the mildest change that it does not have yet, for its weights or its inputs,
    whichever cause more error. A 4-bit layer gets 8 bits, and one with no change left is excluded.
    """
    overrides, excluded = [], []
    for row in worst:
        inputs, weights, change = row.record.inputs, row.record.weights, dict[str, Any]()
        if eight_bits := in_eight_bits(weights, inputs):
            change = eight_bits
        elif row.weight_error > row.input_error:
            if weights.rounding != "gptq" or weights.granularity != "channel":
                change["weights"] = {"granularity": "channel", "rounding": "gptq"}
        elif inputs.format == "int8" and inputs.granularity != "token":
            change["inputs"] = {"granularity": "token", "scaling": "dynamic", "range": "max"}
        elif not inputs.shift and not row.record.geometry.pads_with_zeros:
            change["inputs"] = {"shift": True}
        if change:
            overrides.append({"match": glob.escape(row.name)} | change)
        else:
            excluded.append(glob.escape(row.name))
    keys = {"extends": "recipe.yaml", "exclude": excluded, "overrides": overrides}
    lines = {key: value for key, value in keys.items() if value}
    return yaml.safe_dump(lines, sort_keys=False, default_flow_style=None, width=200)
