"""The `quantization_config` of an export.

A layer is named twice where its names differ: transformers matches the name that it has in memory,
and vLLM the published one.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torch import nn

from ptq.export.compressed_tensors import schemes
from ptq.export.compressed_tensors.layout import Layout
from ptq.layers.experts import is_stacked
from ptq.layers.records import record_of
from ptq.recipe import WeightSpec


def quantization_config(layout: Layout) -> dict[str, Any]:
    dense: dict[str, dict[str, None]] = defaultdict(dict)
    experts: dict[str, dict[str, None]] = defaultdict(dict)
    for name, layer in layout.layers.items():
        stack = layout.stack_of(name)
        scheme = json.dumps(schemes.entry(layer, stack is not None))
        if stack is None:
            dense[scheme] |= dict.fromkeys((name, layout.pieces(name)[0].name))
        elif layout.places[name].index == 0:
            experts[scheme] |= dict.fromkeys(_experts_patterns(layout, stack))
    # A name beats a class in both loaders, so the largest group can go by its class.
    ordered = sorted(dense.items(), key=lambda group: -len(group[1]))
    ordered[:1] = [(scheme, {"Linear": None}) for scheme, _ in ordered[:1]]
    groups = [{"targets": [*names]} | json.loads(s) for s, names in (*ordered, *experts.items())]
    formats = {group["format"] for group in groups}
    stacked = (name for name, module in layout.model.named_modules() if is_stacked(module))
    in_float = dict.fromkeys(p for stack in stacked for p in _experts_patterns(layout, stack))
    if in_float and not experts and groups[0]["format"] != "float-quantized":
        # transformers loads float experts only if the scheme that it finds for them is FP8. They
        # are in `ignore` too, which both loaders put first, so this group quantizes nothing.
        weights = schemes.arguments(WeightSpec(format="e4m3fn"), "channel")
        groups.append({"targets": [*in_float], "weights": weights, "format": "float-quantized"})
    cache = record_of(layout.model).kv_cache
    return {
        "quant_method": "compressed-tensors",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": [*dict.fromkeys(_float_layers(layout)), *in_float],
        "kv_cache_scheme": cache and schemes.arguments(cache.spec, "tensor"),
        "transform_config": _rotations(layout),
    }


def _rotations(layout: Layout) -> dict[str, Any] | None:
    """Each size of rotation is applied to the inputs at run time, and is already in the weights."""
    by_size: dict[int, dict[str, None]] = defaultdict(dict)
    for name, layer in layout.layers.items():
        if size := layer.record.inputs.rotation:
            by_size[size] |= dict.fromkeys((name, layout.pieces(name)[0].name))
    halves = ({"location": "input"}, {"location": "weight_input", "inverse": True})
    groups = {
        f"hadamard_{size}": {
            "type": "hadamard",
            "head_dim": size,
            "apply": [{"targets": [*names]} | half for half in halves],
        }
        for size, names in by_size.items()
    }
    return {"config_groups": groups} if groups else None


def _float_layers(layout: Layout) -> Iterator[str]:
    """Everything that a loader may build as a linear layer, such as a router or a draft head."""
    for name, module in layout.model.named_modules(remove_duplicate=False):
        weight = None if isinstance(module, nn.Embedding) else module._parameters.get("weight")
        if weight is not None and weight.dim() == 2 and not layout.stack_of(name):
            yield from (name, layout.naming.layer(name) or name)
            yield from layout.naming.parts_of(name)
    for key in layout.naming.unloaded:
        if key.endswith(".weight"):
            yield key.removesuffix(".weight")
        elif found := re.match(r"(.*\.experts)\.\w+$", key):  # a draft head's stacked experts
            yield _inside(found[1])


def _experts_patterns(layout: Layout, stack: str) -> Iterator[str]:
    count = layout.model.get_submodule(stack).num_experts
    yield from map(_inside, (stack, layout.naming.experts(stack, count) or stack))


def _inside(module: str) -> str:
    """A pattern for all that a module holds.

    It starts at the list of blocks, because vLLM adds prefixes to names, but not to patterns.
    """
    tail = re.sub(r"^.*?(?=\w+\.\d+\.)", "", module, count=1)
    return rf"re:(.*\.)?{re.escape(tail)}\..*"
