"""Refusing, before any calibration, what the export for vLLM would refuse afterwards.

serving.py has by then left in float what it can. The export's own rules, which also cover a model
that was calibrated for no target, are in export/compressed_tensors/rules.py.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ptq.calibrate.candidate import Candidate
from ptq.errors import PtqError, listing
from ptq.models import compressed
from ptq.models.architecture import describe, skeleton_of
from ptq.models.hugging_face import is_transformers_model
from ptq.recipe import Recipe
from ptq.targets import VLLM, vllm


def require_servable(model: Any, layers: Sequence[Candidate], recipe: Recipe) -> None:
    if not is_transformers_model(model) or describe(model) is None:
        raise PtqError("vLLM takes only a model that transformers builds from a config")
    if recipe.kv_cache and (misfit := vllm.cache_misfit(recipe.kv_cache, model.config)):
        problem, line = misfit
        raise PtqError(f"vLLM would not run this model: {problem}. Put `{line}` in the recipe.")
    found = defaultdict[str, list[str]](list)
    for problem, names in _problems({layer.name: layer for layer in layers}):
        found[problem] += names
    if found:
        texts = [f"{problem} ({listing(names, 3)})" for problem, names in found.items()]
        raise PtqError(
            f"vLLM would not run this model: {listing(texts, 3, '; ')}. "
            "Change the recipe for those layers, or leave them in float with `exclude`."
        )
    if compressed.is_installed():
        compressed.require_loadable(skeleton_of(model), [c.name for c in layers if not c.routed])


def _problems(layers: Mapping[str, Candidate]) -> Iterator[tuple[str, list[str]]]:
    kinds, stacks = {}, defaultdict(list)
    for name, layer in layers.items():
        weights, inputs = layer.settings.weights, layer.settings.inputs
        scheme = vllm.scheme_for(weights, inputs, layer.routed)
        kinds[name] = scheme, weights.group_size, inputs.rotation
        if scheme is None:
            yield vllm.no_kernel(weights, inputs, layer.routed), [name]
        if layer.expert:
            stacks[layer.expert.stack].append(name)
    for group in (*VLLM.fused_groups(layers), *stacks.values()):
        if len({kinds[name] for name in group}) > 1:
            yield "it runs these as one, and they are not quantized alike", group
