"""What goes into the file: its keys and its tensors, from ptq's own tables or from a template."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch
from torch import Tensor, nn

from ptq.errors import PtqError, listing
from ptq.export.features import recipe_of
from ptq.export.gguf import files
from ptq.export.gguf.by_name import ROPE_DIVISORS, placed_by_name
from ptq.export.gguf.by_value import placed_by_value
from ptq.export.gguf.files import Entry
from ptq.export.gguf.weights import Placement, Source, Weight, weights_of
from ptq.layers.records import record_of
from ptq.layers.rewrites import rewritten_twin
from ptq.models.gguf_metadata import (
    HOW_TO_MAKE_A_TEMPLATE,
    metadata_of,
    require_same_rope,
    rope_divisors,
)
from ptq.models.provenance import public_name
from ptq.numerics.ggml_scheme import GgmlScheme
from ptq.numerics.ggml_types import GGML_TYPES
from ptq.outputs import SEAL

FROM_TEMPLATE = "ptq.from_template"
_FLOAT_TYPES = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32}
# A file's type is a label for lists of models. These have several mixes, of which ours is like M.
_LABELS = {"q3_k": "Q3_K_M", "q4_k": "Q4_K_M", "q5_k": "Q5_K_M"}


class Contents(NamedTuple):
    keys: dict[str, Any]
    entries: list[Entry]
    placement: Placement


def from_tables(model: Any, tokenizer: Any) -> Contents:
    try:
        keys = metadata_of(model, tokenizer)
    except PtqError as reason:
        message = f"this model's export needs a template, since {reason}. {HOW_TO_MAKE_A_TEMPLATE}."
        raise PtqError(message) from None
    if name := public_name(record_of(model).provenance):
        keys["general.name"] = name.partition("@")[0].rpartition("/")[2]
    placement = placed_by_name(model, weights := weights_of(model))
    entries = [
        _quantized(name, weights[source.name].shape, [source], weights)
        if weights[source.name].is_quantized
        else _in_float(name, weights[source.name], source.rows)
        for name, (source,) in placement.items()
    ]
    if (divisors := rope_divisors(model)) is not None:
        entries.append(Entry(ROPE_DIVISORS, divisors.shape, "F32", partial(_bytes, divisors)))
    return Contents(_own_keys(model) | keys, entries, placement)


def from_template(model: nn.Module, template: Path, reference: nn.Module) -> Contents:
    """The template with the model's quantized layers in it. `reference` is the float model."""
    file, weights = files.opened(template), weights_of(model)
    if narrow := [t.name for t in file.tensors if t.tensor_type.name not in _FLOAT_TYPES]:
        raise PtqError(f"{template} is quantized ({listing(narrow, 3)}). {HOW_TO_MAKE_A_TEMPLATE}.")
    floats = weights_of(
        rewritten_twin(reference) if record_of(model).unstacked_experts else reference
    )
    _require_unchanged(weights, floats)
    theirs = files.keys_of(file)
    try:
        require_same_rope(model, {key: each.value for key, each in theirs.items()})
        quantized = [name for name, weight in weights.items() if weight.is_quantized]
        placement = placed_by_value(file.tensors, floats, quantized)
    except PtqError as reason:
        raise PtqError(f"{template} is not a template of this model: {reason}.") from None
    entries = [
        _quantized(t.name, files.shape_of(t), placement[t.name], weights)
        if t.name in placement
        else Entry(t.name, files.shape_of(t), t.tensor_type.name, partial(_copied, t))
        for t in file.tensors
    ]
    own = _own_keys(model) | {FROM_TEMPLATE: True}
    theirs.pop("general.alignment", None)  # the writer has the default one
    return Contents(own | theirs | own, entries, placement)  # the seal has to come first


def _own_keys(model: nn.Module) -> dict[str, Any]:
    formats = Counter[str]()
    for weight in weights_of(model).values():
        if weight.is_quantized:
            formats[weight.module.record.weights.format] += prod(weight.shape)
    usual = recipe_of(model).weights.format
    usual = usual if usual in GGML_TYPES else formats.most_common(1)[0][0]
    return {
        "ptq.seal": SEAL,
        "general.file_type": int(gguf.LlamaFileType[f"MOSTLY_{_LABELS.get(usual, usual.upper())}"]),
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
    }


def _require_unchanged(weights: Mapping[str, Weight], floats: Mapping[str, Weight]) -> None:
    """A template has the float model's norms and biases, so the checkpoint needs those too."""

    def is_changed(name: str) -> bool:
        if name not in floats or floats[name].shape != weights[name].shape:
            return True
        if weights[name].is_quantized:
            return False
        return not all(map(torch.equal, weights[name].values(), floats[name].values()))

    if changed := list(filter(is_changed, weights)):
        raise PtqError(
            f"the checkpoint's {listing(changed, 3)} are not the float model's, which a template "
            "has. Calibrate with no smoothing and no bias correction, and export with no --dtype."
        )


def _quantized(
    name: str, shape: tuple[int, ...], sources: Sequence[Source], weights: Mapping[str, Weight]
) -> Entry:
    kinds = {weights[source.name].module.record.weights.format for source in sources}
    if len(kinds) > 1:
        raise PtqError(
            f"llama.cpp holds {name} as one tensor, and its layers are in {listing(sorted(kinds))}"
        )

    def rows_of(source: Source) -> Tensor:
        weight = weights[source.name].quantized()
        assert isinstance(weight.scheme, GgmlScheme)
        rows = weight.scheme.file_rows(weight.codes, weight.stored_scale)
        return rows if source.rows is None else rows[source.rows]

    return Entry(name, shape, kinds.pop(), lambda: torch.cat([*map(rows_of, sources)]))


def _in_float(name: str, weight: Weight, rows: Tensor | None) -> Entry:
    """llama.cpp needs vectors and positions in float32. A matrix gets the least that is exact."""
    is_free = len(weight.shape) > 1 and not name.startswith("position_embd.")
    kind = next(
        (
            kind
            for kind, dtype in _FLOAT_TYPES.items()
            if is_free
            and all(torch.equal(part.to(dtype).float(), part) for part in weight.values())
        ),
        "F32",
    )

    def read() -> Tensor:
        return torch.cat([_bytes(part.to(_FLOAT_TYPES[kind])) for part in weight.values(rows)])

    return Entry(name, weight.shape, kind, read)


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.cpu().flatten().view(torch.uint8)


def _copied(tensor: Any) -> Tensor:
    return _bytes(torch.from_numpy(np.array(tensor.data)))
