"""Quantizing the tables of embeddings. They need no data, so this comes after the layers.

Modules that share one table go on sharing it. If one of them is a head, it is calibrated with the
other layers, and the embeddings read its codes.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ptq.calibrate.candidate import Candidate
from ptq.calibrate.solve.ranges import weight_scales
from ptq.errors import PtqError
from ptq.execution.paging import source_of
from ptq.execution.placement import has_foreign_hooks
from ptq.layers import QuantEmbedding
from ptq.layers.embedding import row_multiplier
from ptq.layers.geometry import Geometry
from ptq.layers.records import EmbeddingRecord, scheme_of
from ptq.numerics.ggml_types import GGML_TYPES
from ptq.numerics.quantized import Quantized
from ptq.recipe import Recipe, WeightSpec
from ptq.targets import TARGETS, Feature

IN_FLOAT_BY_DEFAULT = "an embedding (see the recipe key embeddings)"
# Shorter rows are mostly biases of attention, which are small and sensitive.
_SHORTEST_ROW = 32
_WEIGHTS_AT_ONCE = 2**22


class Table(NamedTuple):
    """One matrix to quantize, with the embeddings that look it up, by name."""

    embeddings: dict[str, Any]
    weights: WeightSpec
    head: Candidate | None

    def records(self) -> dict[str, EmbeddingRecord]:
        first = self.head.name if self.head else next(iter(self.embeddings))
        return {
            name: EmbeddingRecord(
                geometry=Geometry(op="linear", shape=tuple(module.weight.shape)),
                weights=self.weights,
                gain=row_multiplier(module) or 0.0,
                padding_idx=module.padding_idx,
                tied_to=None if name == first else first,
            )
            for name, module in self.embeddings.items()
        }


def as_table(head: Candidate) -> Candidate:
    """A tied head is not fitted to the drift of its input, which would change the embedding.

    In ggml's types it is solved for both uses: `InputStats.peak_power` keeps GPTQ from sacrificing
    the columns that only the embedding needs. In other formats it is rounded to nearest.
    """
    spec = head.settings.weights
    changes: dict[str, Any] = {"sequential": False, "guided": False, "via_fp8": False}
    if spec.format not in GGML_TYPES:
        changes |= {
            "rounding": "nearest",
            "range": "mse" if spec.range == "weighted" else spec.range,
        }
    settings = head.settings.model_copy(update={"weights": spec.model_copy(update=changes)})
    return replace(head, settings=settings, tied_to_embedding=True)


def why_float(module: nn.Embedding, recipe: Recipe) -> str:
    """Why this embedding cannot be quantized, whatever it is tied to. Empty if it can."""
    if recipe.embeddings is None:
        return IN_FLOAT_BY_DEFAULT
    if recipe.server and Feature.EMBEDDINGS not in (target := TARGETS[recipe.server]).accepts:
        return f"the export for {target.title} has no quantized embeddings (see server)"
    if module.embedding_dim < _SHORTEST_ROW or not module.num_embeddings:
        return f"its rows have under {_SHORTEST_ROW} values"
    if module.max_norm is not None:
        return "it changes its own table, for max_norm"
    if has_foreign_hooks(module):
        return "it has forward hooks, which would be lost"
    if "forward" in vars(module) or row_multiplier(module) is None:
        return f"{type(module).__name__} has a forward of its own, which would be lost"
    return ""


def quantized_embeddings(
    tables: Sequence[Table], layers: Mapping[Any, Any]
) -> dict[nn.Module, nn.Module]:
    """Each embedding's replacement. `layers` has those of the heads, by float module."""
    replacements: dict[nn.Module, nn.Module] = {}
    for table in tables:
        holder = table.head and layers[table.head.module]
        for name, record in table.records().items():
            module = table.embeddings[name]
            source = holder or _rounded(name, module.weight, table.weights)
            replacements[module] = new = QuantEmbedding(record, source, module.weight.dtype)
            holder = holder or new
    return replacements


def _rounded(name: str, weight: Tensor, spec: WeightSpec) -> dict[str, Tensor | None]:
    """The table's codes and scales. It goes some rows at a time, since it may be streamed."""
    scheme, parts = scheme_of(spec), []
    read = source_of(weight) or weight.__getitem__
    step = max(1, _WEIGHTS_AT_ONCE // weight.shape[1])
    for start in range(0, len(weight), step):
        rows = read(slice(start, start + step)).detach().to(weight.device, weight.dtype).float()
        if not rows.isfinite().all():
            raise PtqError(f"the weights of {name} hold NaN or infinity")
        fitted = weight_scales(rows, spec)
        parts.append(Quantized.from_codes(scheme, scheme.round_weight(rows, fitted), fitted))
    return {
        "weight_codes": torch.cat([part.codes for part in parts]),
        "weight_scale": torch.cat([part.stored_scale for part in parts]),
    }
