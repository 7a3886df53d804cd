"""Refusing a model that vLLM would not load, or would run differently. See targets/vllm.py."""

import glob
import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

from torch import nn

from ptq.errors import PtqError, listing, warn
from ptq.export import features
from ptq.export.compressed_tensors import consumers, schemes
from ptq.export.compressed_tensors.layout import Layout
from ptq.layers.geometry import stock_class
from ptq.layers.records import record_of
from ptq.models.architecture import describe
from ptq.models.attention import attentions, is_latent
from ptq.models.hugging_face import is_transformers_model
from ptq.models.kv_cache import Scales, cache_scales
from ptq.targets import VLLM, vllm
from ptq.targets.repairs import PER_TOKEN

_SERVER = "server: vllm"
_DYNAMIC = "inputs: {granularity: token, scaling: dynamic}"

BrokenRules = Iterator[tuple[str, str | None, Sequence[str]]]
"""For each broken rule: what is wrong, the recipe line that mends it if any, and the layers."""


def require_representable(model: nn.Module) -> None:
    """Refuse what the format itself has no place for."""
    if not is_transformers_model(model) or describe(model) is None:
        raise PtqError(
            "compressed-tensors holds only a model that transformers builds from a config"
        )
    features.require(model, VLLM)


def require_servable(layout: Layout) -> None:
    """Refuse a model that breaks one of vLLM's rules, with the recipe lines that mend it."""
    found = defaultdict[tuple[str, str | None], list[str]](list)
    for check in (_in_float, _unknown_schemes, _misfits, _unlike_groups, _cache_rules):
        for problem, line, names in check(layout):
            found[problem, line] += names
    texts = []
    for (problem, line), names in found.items():
        in_recipe_already = line == _SERVER and _calibrated_for_vllm(layout)
        if line is None or in_recipe_already:
            advice = "leave those layers in float, with `exclude`"
        else:
            advice = f"calibrate with `{line}`"
        texts.append(f"{problem} ({listing(names, 3)}): {advice} in the recipe")
    if texts:
        raise PtqError(f"vLLM would not run this model as it is. {listing(texts, 3, '. ')}.")


def warn_of_limits(layout: Layout) -> None:
    """Say where the export is slow, or does not run."""
    for loader, reason in consumers.unable(layout).items():
        warn(f"{loader} will refuse to load this export, since {reason}")
    if latent := _latent_scales(layout):
        warn(
            f"vLLM {vllm.VERSION} and SGLang load no scales for a latent cache "
            f"({listing([*latent], 2)}). They round it at a scale of 1, which differs from `eval`."
        )
    counts = Counter[vllm.Scheme]()
    for name, layer in layout.layers.items():
        weights, inputs = layer.record.weights, layer.record.inputs
        scheme = vllm.scheme_for(weights, inputs, name in layout.places)
        if scheme and scheme.caveat_for(weights):
            counts[scheme] += 1
    for scheme, count in counts.items():
        warn(
            f"{count} layers have weights in {scheme.weights}, and inputs in {scheme.inputs}. In "
            f"vLLM {vllm.VERSION} that has fused kernels on {scheme.fused_on}. It "
            f"{scheme.caveat}."
        )


def _in_float(layout: Layout) -> BrokenRules:
    layers, config = layout.layers, layout.model.config
    reasons = {}
    for name, record in ((name, layer.record) for name, layer in layers.items()):
        specs, expert = (record.weights, record.inputs), name in layout.places
        reasons[name] = VLLM.why_float(name) or vllm.why_float_in(
            layout.model, name, *specs, expert
        )
    for name, table in layout.embeddings.items():
        spec, is_of_tokens = table.record.weights, table is layout.model.get_input_embeddings()
        reasons[name] = vllm.why_float_embedding(spec, table.embedding_dim, is_of_tokens, config)
    for name, reason in (reasons | layout.naming.obstacles(layers, layout.stacks)).items():
        if reason:
            yield reason, _SERVER, [name]


def _cache_rules(layout: Layout) -> BrokenRules:
    if (cache := record_of(layout.model).kv_cache) is None:
        return
    if misfit := vllm.cache_misfit(cache.spec, layout.model.config):
        yield *misfit, cache.attentions
    for name, scales in _latent_scales(layout).items():
        if max(scales.tensors().values()) > 2**cache.spec.margin:
            yield "it has no scales for a latent cache, and would clip", "kv_cache: null", [name]
    # Earlier releases, which scaled no queries, did not see that a cache is shared or latent.
    for name, module in () if cache.with_queries else attentions(layout.model).items():
        if is_latent(module) or getattr(module, "is_kv_shared_layer", False):
            yield "an earlier release scaled its cache otherwise", "kv_cache: e4m3fn", [name]


def _latent_scales(layout: Layout) -> dict[str, Scales]:
    found = cache_scales(layout.model).items()
    return {name: own for name, own in found if is_latent(layout.model.get_submodule(name))}


def _unknown_schemes(layout: Layout) -> BrokenRules:
    advised = cache(lambda: features.recipe_to_advise(layout.model, VLLM))
    for name, layer in layout.layers.items():
        weights, inputs, expert = layer.record.weights, layer.record.inputs, name in layout.places
        if vllm.scheme_for(weights, inputs, expert) is None:
            problem = vllm.no_kernel(weights, inputs, expert)
            if vllm.scheme_for(weights, inputs.model_copy(update=PER_TOKEN), expert):
                line = _SERVER if expert and not _calibrated_for_vllm(layout) else _DYNAMIC
                yield problem, line, [name]
            else:
                yield problem, (recipe := advised()) and f"extends: {recipe}", [name]


def _misfits(layout: Layout) -> BrokenRules:
    parts = {name for group in VLLM.fused_groups(layout.layers) for name in group}
    for name, layer in layout.layers.items():
        weights, inputs, expert = layer.record.weights, layer.record.inputs, name in layout.places
        shape, is_part = layer.geometry.shape, name in parts
        if reason := vllm.misfit(weights, inputs, shape, name, is_part, expert):
            yield reason, _SERVER, [name]
        if inputs.rotation and not vllm.rotates(layout.model, name, expert):
            yield vllm.CANNOT_ROTATE, _SERVER, [name]


def _unlike_groups(layout: Layout) -> BrokenRules:
    """Find the layers that vLLM runs as one, and that differ in their scheme or a shared scale."""
    layers, modules = layout.layers, dict(layout.model.named_modules())
    linear = [name for name, m in modules.items() if name in layers or stock_class(m)]
    groups = [(group, "fused siblings", group) for group in VLLM.fused_groups(linear)]
    for stack in layout.stacks:
        inside = [name for name in linear if layout.stack_of(name) == stack]
        groups.append((inside, "the experts of one module", [f"{stack}.*"]))
    for group, what, patterns in groups:
        kinds, scales = set[str | None](), defaultdict[Any, set[Any]](set)
        for name in group:
            if (layer := layers.get(name)) is None:
                kinds.add(None)
                continue
            expert = name in layout.places
            kinds.add(json.dumps([schemes.entry(layer, expert), layer.record.inputs.rotation]))
            projection = expert and layout.places[name].projection
            scales[projection].add(schemes.shared_scales(layer, expert))
        if len(kinds) > 1:
            escaped = [pattern if "*" in pattern else glob.escape(pattern) for pattern in patterns]
            line = f"exclude: {json.dumps(escaped)}"
            if None in kinds and not _calibrated_for_vllm(layout):
                line = _SERVER
            yield f"{what} are not quantized alike", line, group
        elif any(len(values) > 1 for values in scales.values()):
            yield f"{what} do not share their scales", _SERVER, group


def _calibrated_for_vllm(layout: Layout) -> bool:
    return features.recipe_of(layout.model).server == VLLM.name
