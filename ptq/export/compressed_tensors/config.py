"""The `quantization_config` of an export.

A layer is named twice where its names differ: transformers matches the name that it has in memory,
and vLLM the published one. Patterns cover the names that servers make of those.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

from torch import nn

from ptq.export.compressed_tensors import consumers, schemes
from ptq.export.compressed_tensors.layout import Layout
from ptq.export.compressed_tensors.patterns import Patterns
from ptq.layers.experts import is_stacked
from ptq.layers.records import record_of
from ptq.recipe import WeightSpec
from ptq.targets import VLLM


def quantization_config(layout: Layout) -> dict[str, Any]:
    # The names of modules, by their scheme as JSON, or by the size of their rotation.
    dense, experts, rotated = (defaultdict[Any, list[str]](list) for _ in range(3))
    for name, layer in layout.layers.items():
        stack = layout.stack_of(name)
        scheme = json.dumps(schemes.entry(layer, stack is not None))
        if stack is None:
            dense[scheme] += (names := [name, layout.pieces(name)[0].name])
            if size := layer.record.inputs.rotation:
                rotated[size] += names
        elif layout.places[name].index == 0:
            experts[scheme] += _stack_names(layout, stack)
    for name, embedding in layout.embeddings.items():
        scheme = json.dumps(schemes.table_entry(embedding))
        dense[scheme] += [name, layout.naming.layer(name) or name]
    in_float, float_stacks = [*_float_layers(layout)], [*_float_stacks(layout)]
    patterns = Patterns(chain(in_float, float_stacks, *dense.values(), *experts.values()))

    # transformers gives all experts the first scheme that has "experts" in a pattern.
    targets = {scheme: patterns.of(stacks, inside=True) for scheme, stacks in experts.items()}
    groups = [{"targets": found} | json.loads(scheme) for scheme, found in targets.items()]
    groups += _dense_groups(layout, dense, {*chain(*rotated.values())}, patterns)
    formats = {group["format"] for group in groups} or {"dense"}
    ignored_stacks = patterns.of(float_stacks, inside=True)
    if (ignored_stacks or layout.naming.converts()) and not experts:
        # transformers stacks or joins float tensors only if the experts' scheme is FP8. So here is
        # one that quantizes nothing: all loaders put `ignore` first.
        weights = schemes.arguments(WeightSpec(format="e4m3fn"), "channel")
        nothing = ignored_stacks or ["re:no experts"]
        groups.insert(0, {"targets": nothing, "weights": weights, "format": "float-quantized"})
    cache = record_of(layout.model).kv_cache
    config = {
        "quant_method": "compressed-tensors",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": [*dict.fromkeys(in_float), *patterns.of(in_float), *ignored_stacks],
        "kv_cache_scheme": cache and schemes.arguments(cache.spec, "tensor"),
        "transform_config": _rotations(rotated, patterns),
    }
    return consumers.with_their_keys(config, layout)


def _dense_groups(
    layout: Layout, dense: Mapping[str, list[str]], rotated: set[str], patterns: Patterns
) -> Iterator[dict[str, Any]]:
    tables = {*layout.embeddings, layout.head}  # no server takes these for a Linear
    # A layer that a server knows by an unforeseen name matches no pattern. By its class it would
    # get the usual scheme and no rotation, with no error. So that is for where it cannot be wrong,
    # and for tiles, whose size SGLang finds only under the class.
    linear = [scheme for scheme, names in dense.items() if set(names[::2]) - tables]
    is_tiled = any(layer.record.weights.group_rows > 1 for layer in layout.layers.values())
    is_uniform = len(linear) == 1 and not rotated and (is_tiled or not _keeps_some_in_float(layout))
    for scheme, names in sorted(dense.items(), key=lambda group: -len(group[1])):
        by_class = is_uniform and scheme in linear
        named = [
            each
            for own, published in zip(names[::2], names[1::2], strict=True)
            for each in (own, published)
            if own not in rotated and (own in tables or not by_class)
        ]
        found = [*dict.fromkeys(named), *patterns.of(named)]
        found += _untranslated(patterns.of(name for name in names if name in rotated))
        if layout.embeddings.keys() & names:  # in several models, vLLM gives this one no name
            found.append("VocabParallelEmbedding")
        yield {"targets": ["Linear"] * by_class + found} | json.loads(scheme)


def _keeps_some_in_float(layout: Layout) -> bool:
    """Whether a layer is in float that a server would build quantized, if its class said so."""
    head = layout.model.get_output_embeddings()
    return any(
        isinstance(module, nn.Linear) and module is not head and not VLLM.why_float(name)
        for name, module in layout.model.named_modules()
        if name not in layout.layers
    )


def _rotations(rotated: Mapping[int, list[str]], patterns: Patterns) -> dict[str, Any] | None:
    """Each size of rotation is applied to the inputs at run time, and is already in the weights."""
    halves = ({"location": "input"}, {"location": "weight_input", "inverse": True})
    groups = {
        f"hadamard_{size}": {
            "type": "hadamard",
            "head_dim": size,
            "apply": [{"targets": _untranslated(patterns.of(names))} | half for half in halves],
        }
        for size, names in rotated.items()
    }
    return {"config_groups": groups} if groups else None


def _untranslated(patterns: Iterable[str]) -> list[str]:
    """The same patterns, spelt so that vLLM finds no names to translate in them."""
    return [pattern.replace(r"\.", "[.]") for pattern in patterns]


def _float_layers(layout: Layout) -> Iterator[str]:
    """Everything that a loader may build as a linear layer, such as a router or a draft head."""
    for name, module in layout.model.named_modules(remove_duplicate=False):
        is_safe = isinstance(module, nn.Embedding) and not layout.embeddings  # nothing targets it
        weight = None if is_safe else module._parameters.get("weight")
        if weight is not None and weight.dim() == 2 and not layout.stack_of(name):
            yield from (name, layout.naming.layer(name) or name)
            yield from layout.naming.parts_of(name)
    for key in layout.naming.unloaded:
        if key.endswith(".weight") and ".experts." not in key:
            yield key.removesuffix(".weight")


def _float_stacks(layout: Layout) -> Iterator[str]:
    for name, module in layout.model.named_modules():
        if is_stacked(module):
            yield from _stack_names(layout, name)
    for key in layout.naming.unloaded:  # a draft head's
        yield from re.findall(r"^(.*\.experts)\.", key)


def _stack_names(layout: Layout, stack: str) -> list[str]:
    count = layout.model.get_submodule(stack).num_experts
    return [stack, layout.naming.experts(stack, count) or stack]
