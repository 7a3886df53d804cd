"""What transformers and SGLang would load wrongly, and the keys that make them refuse it.

The format has no field for a feature that a loader must have. So an export relies on how each one
reads `config_groups`: transformers rejects a key that it does not know, and SGLang a group without
weights. vLLM ignores such a key, and skips a group whose one target ends in "Attention".
"""

import json
from typing import Any

from ptq.export.compressed_tensors import schemes
from ptq.export.compressed_tensors.layout import Layout
from ptq.models.compressed import REFUSAL
from ptq.targets import sglang

_ROTATION = "it would ignore the rotation of inputs"


def unable(layout: Layout) -> dict[str, str]:
    """The loaders that would compute this export wrongly, each with the reason."""
    found = {}
    if layout.unpacked_on_loading and not can_be_unpacked(layout):
        found["transformers"] = (
            "it would have to unpack the model, and cannot with several schemes or experts"
        )
    if not transformers_reads_experts(layout):
        found["transformers"] = "it cannot unpack these experts"
    if layout.embeddings:
        found["SGLang"] = "it has no quantized embeddings"
    for name, layer in layout.layers.items():
        weights, is_expert = layer.record.weights, name in layout.places
        if reason := sglang.why_wrong(layout.model.config, name, weights, is_expert):
            found["SGLang"] = reason
    if any(layer.record.inputs.rotation for layer in layout.layers.values()):
        found = dict.fromkeys(("transformers", "SGLang"), _ROTATION)
    return found


def can_be_unpacked(layout: Layout) -> bool:
    """With `dequantize`, transformers unpacks every layer by one scheme, and converts nothing."""
    entries = [schemes.entry(layer, False) for layer in layout.layers.values()]
    entries += map(schemes.table_entry, layout.embeddings.values())
    is_one = len({json.dumps(entry) for entry in entries}) <= 1
    return is_one and not layout.places and not layout.naming.converts()


def transformers_reads_experts(layout: Layout) -> bool:
    """transformers needs a rule for stacking the experts, and one scheme that it knows for all."""
    names = [name for name in layout.layers if layout.stack_of(name) in layout.stacked_on_loading]
    entries = {json.dumps(schemes.entry(layout.layers[name], True)) for name in names}
    if len(entries) != 1:
        return not entries
    entry = json.loads(entries.pop())
    known = {
        "float-quantized": entry["weights"]["strategy"] != "block",
        schemes.PACKED_INTEGERS: entry["weights"]["symmetric"],
    }
    return known.get(entry["format"], False) and layout.naming.stacks_on_loading()


def with_their_keys(config: dict[str, Any], layout: Layout) -> dict[str, Any]:
    """The config, with the keys that stop a loader, or that help transformers to load it."""
    groups, reasons = config["config_groups"], unable(layout)
    if layout.unpacked_on_loading and "transformers" not in reasons:
        config["dequantize"] = True
    if reason := reasons.get("transformers"):
        groups["group_0"][f"{REFUSAL}transformers: {reason}"] = True
    if reason := reasons.get("SGLang"):
        groups[f"{REFUSAL}SGLang: {reason}"] = {"targets": ["NoAttention"]}
    return config
