"""The report's row for each layer, and the recipe changes that it suggests for the worst layers."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import yaml
from torch import nn

from ptq.calibrate.refine.moves import pattern_for, units
from ptq.export.features import features_of, recipe_of
from ptq.layers import QuantLayer, quant_layers
from ptq.layers.experts import expert_places
from ptq.layers.records import LayerRecord, record_of
from ptq.targets import TARGETS, Target, target_of
from ptq.targets.choosing import target_named
from ptq.targets.repairs import Repair, repairs

_WIDTH, _HEIGHT, _DECADES = 120, 28, 4


@dataclass(frozen=True)
class Row:
    number: int
    name: str
    record: LayerRecord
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
        seen = layer.record.statistics
        errors = (seen.input_error or 0, seen.weight_error or 0) if seen else (0, 0)
        rows.append(Row(number, name, layer.record, *errors))
    return rows


def advice(model: nn.Module, worst: Sequence[Row]) -> str:
    """Suggest a recipe, as YAML, that gives each of the worst layers a repair, or else float.

    Layers that a runtime runs as one get the same change.
    """
    recipe, experts, used = recipe_of(model), expert_places(model), features_of(model).keys()
    target = target_named(record_of(model).target) or target_of(recipe)
    exports = [each for each in TARGETS.values() if used <= each.accepts]
    records = {name: layer.record for name, layer in quant_layers(model).items()}
    movers = units(records, recipe, experts, [target] if target else exports)
    unit_of = {name: unit for unit in movers for name in unit}
    changes: dict[str, Repair | None] = {}
    for row in worst:
        repair = _repair_for(row, target, exports)
        for name in unit_of[row.name]:
            changes.setdefault(pattern_for(name, experts), repair)
    keys = {
        "extends": "recipe.yaml",
        "exclude": [pattern for pattern, repair in changes.items() if not repair],
        "overrides": [{"match": p} | r.override for p, r in changes.items() if r],
    }
    lines = {key: value for key, value in keys.items() if value}
    return yaml.safe_dump(lines, sort_keys=False, default_flow_style=None, width=200)


def _repair_for(row: Row, target: Target | None, exports: Sequence[Target]) -> Repair | None:
    """A repair of the weights or the inputs, whichever cause more error.

    Without a target, one that keeps all the model's `exports` comes first.
    """
    record, side = row.record, "weights" if row.weight_error > row.input_error else "inputs"
    useful = [
        repair
        for repair in repairs(record.weights, record.inputs, target)
        if side in repair.override or repair.name == "eight_bit"
        if not (repair.name == "shift" and record.geometry.pads_with_zeros)
    ]
    keeping = [] if target else [each for each in useful if all(map(each.suits, exports))]
    return next(iter(keeping + useful), None)
