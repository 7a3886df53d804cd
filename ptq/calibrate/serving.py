"""Making a selection of layers keep the rules of the target that the recipe's `server` names."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from ptq.calibrate.candidate import Candidate
from ptq.errors import listing, warn
from ptq.layers import quant_layers
from ptq.layers.experts import ExpertPlace, expert_places, experts_in
from ptq.layers.records import Skipped
from ptq.models.hugging_face import is_transformers_model
from ptq.models.naming import Naming
from ptq.models.published import published_dtype, published_tensors
from ptq.numerics.ggml_types import GGML_TYPES
from ptq.recipe import Recipe, WeightSpec
from ptq.recipe.settings import Override
from ptq.targets import LLAMA_CPP, VLLM, target_of, vllm
from ptq.targets.repairs import PER_TOKEN

_PER_TOKEN = Override.model_validate({"match": "*", "inputs": PER_TOKEN})
_NO_ROTATION = Override.model_validate({"match": "*", "inputs": {"rotation": None}})


def for_server(
    model: Any, recipe: Recipe, candidates: Sequence[Candidate], names: Sequence[str], strict: bool
) -> tuple[list[Candidate], list[Skipped]]:
    """The candidates as the target needs them, and those that it needs in float.

    `names` are those of all the model's layers, selected or not. Unless `strict`, a selection of
    which the target can run nothing is kept, since its recipe must be meant for something else.
    """
    if (target := target_of(recipe)) is None:
        return list(candidates), []
    layers = {layer.name: replace(layer, shares_input=target.shares_inputs) for layer in candidates}
    reasons = {name: reason for name in layers if (reason := target.why_float(name))}
    stacks, places = experts_in(model), expert_places(model)
    if target is LLAMA_CPP:
        spatial = (name for name, layer in layers.items() if layer.geometry.spatial)
        reasons |= dict.fromkeys(spatial, "llama.cpp runs a convolution in float")
    if target is VLLM and is_transformers_model(model):
        naming = Naming(model, published_tensors(model) or ())
        reasons |= naming.obstacles(layers, stacks)
        dtype, config = published_dtype(model), model.config
        layers = {name: replace(layer, served_in=dtype) for name, layer in layers.items()}
        layers = _with_suited_groups(layers, config)
        for name, layer in layers.items():
            specs = layer.settings.weights, layer.settings.inputs
            if reason := vllm.why_float_in(model, name, *specs, layer.routed):
                reasons.setdefault(name, reason)

    fused, misfits = target.fused_groups(names), set[str]()
    if target is VLLM:
        parts = {name for group in fused for name in group}
        for name, layer in layers.items():
            specs, is_part = (layer.settings.weights, layer.settings.inputs), name in parts
            shape = layer.geometry.shape[0], layer.geometry.reduction
            if reason := vllm.misfit(*specs, shape, name, is_part, layer.routed):
                reasons.setdefault(name, reason)
                misfits.add(name)
        runs = {name: layer for name, layer in layers.items() if name not in reasons}
        layers |= _unrotated(model, runs, fused)
    experts = [[name for name in places if places[name].stack == stack] for stack in stacks]
    for group in (*fused, *experts):
        if any(name not in layers or name in reasons for name in group):
            why = f"{target.title} runs it as one with a layer that stays in float"
            reasons |= {name: why for name in group if name in layers and name not in reasons}
    for group in fused:
        for name in layers.keys() & group:
            layers[name] = replace(layers[name], input_group=group[0], weight_group=group[0])
    for name in layers.keys() & places:
        layers[name] = _as_expert(layers[name], places[name])
    kept = [layer for name, layer in layers.items() if name not in reasons]
    if layers and not (kept or misfits or strict):
        name, reason = next(iter(reasons.items()))
        warn(
            f"{target.title} can run none of the selected layers quantized ({name}: {reason}). "
            "They are quantized as the recipe selects them, and an export for it will be refused."
        )
        return list(candidates), []
    return kept, [layers[name].skipped(reason) for name, reason in reasons.items()]


def gpu_counts(model: Any) -> list[int] | None:
    """The numbers of GPUs that vLLM can split a quantized model over, if transformers built it."""
    if not is_transformers_model(model):
        return None
    records = {name: layer.record for name, layer in quant_layers(model).items()}
    return vllm.gpu_counts(records, expert_places(model), model.config)


def why_float_table(model: Any, recipe: Recipe, embedding: Any, weights: WeightSpec) -> str:
    """Why the target needs this embedding in float, if it does. It would get `weights`."""
    if (target := target_of(recipe)) not in (VLLM, LLAMA_CPP) or target is None:
        return ""
    if not is_transformers_model(model):
        return f"{target.title} takes a quantized embedding only in a model of transformers"
    is_of_tokens = embedding is model.get_input_embeddings()
    if target is LLAMA_CPP:
        suits = is_of_tokens and weights.format in GGML_TYPES
        return "" if suits else "llama.cpp quantizes only the table of tokens, in ggml's types"
    return vllm.why_float_embedding(weights, embedding.embedding_dim, is_of_tokens, model.config)


def _with_suited_groups(layers: Mapping[str, Candidate], config: Any) -> dict[str, Candidate]:
    """The layers, with smaller groups where tensor parallelism or their width calls for those."""
    sizes: dict[str, int] = {}
    # All the layers of a module's experts have one scheme.
    units = {name: layer.expert.stack if layer.expert else name for name, layer in layers.items()}
    for name, layer in layers.items():
        weights = layer.settings.weights
        size = vllm.suited_group_size(weights, layer.geometry.reduction, name, config)
        if size and size != weights.group_size:
            sizes[units[name]] = min(size, sizes.get(units[name], size))

    def suited(layer: Candidate, size: int) -> Candidate:
        change = Override.model_validate({"match": "*", "weights": {"group_size": size}})
        return replace(layer, settings=layer.settings.overridden(change))

    return {n: suited(c, sizes[units[n]]) if units[n] in sizes else c for n, c in layers.items()}


def _unrotated(
    model: nn.Module, layers: Mapping[str, Candidate], fused: list[list[str]]
) -> dict[str, Candidate]:
    """The layers whose rotation vLLM would not apply, each without it."""
    unable = {name for name, layer in layers.items() if not vllm.rotates(model, name, layer.routed)}
    unable.update(*(group for group in fused if unable.intersection(group)))
    names = [n for n, layer in layers.items() if n in unable and layer.settings.inputs.rotation]
    if names:
        warn(f"{vllm.CANNOT_ROTATE}, so these have no rotation: {listing(names, 3)}")
    return {
        n: replace(layers[n], settings=layers[n].settings.overridden(_NO_ROTATION)) for n in names
    }


def _as_expert(layer: Candidate, place: ExpertPlace) -> Candidate:
    """An expert's layer, with a scheme that vLLM has for experts.

    Any static input scale is shared by all the module's experts, since vLLM keeps only one.
    """
    settings, dynamic = layer.settings, layer.settings.overridden(_PER_TOKEN)
    runs = [vllm.scheme_for(s.weights, s.inputs, is_expert=True) for s in (settings, dynamic)]
    settings = dynamic if runs[1] and not runs[0] else settings
    return replace(layer, settings=settings, input_group=f"{place.stack}.{place.projection}")
