"""The recipes that are tried, their exports, and what transformers makes of each."""

import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import zoo
from torch import Tensor, nn

import ptq
from ptq.calibrate.serving import gpu_counts
from ptq.layers import parts_of, quant_embeddings, quant_layers
from ptq.layers.embedding import table_of
from ptq.layers.rewrites import rewritten
from ptq.layers.swap import swapped
from ptq.models.kv_cache import cache_scales
from ptq.recipe.reading import builtin_recipes
from ptq.recipe.settings import merge
from ptq.targets import VLLM
from ptq.targets.repairs import repairs

_ATTENTION = r"re:.*att(n|ention)\..*"
_FIRST_MLP = r"re:(?!.*att(n|ention)\.).*layers?\.0\..*"


def _repaired(name: str, pattern: str) -> dict[str, Any]:
    """A recipe in which some layers have the repair that the quality ceiling would give them."""
    recipe = ptq.Recipe.load(name)
    repair = repairs(recipe.weights, recipe.inputs, VLLM)[0]
    return {"extends": name, "overrides": [{"match": pattern, **repair.override}]}


RECIPES: dict[str, dict[str, Any]] = {
    **{n: {"extends": n} for n in builtin_recipes() if ptq.Recipe.load(n).server == "vllm"},
    "fp8 repaired": _repaired("fp8-vllm", _ATTENTION),
    "int4 repaired": _repaired("int4", _FIRST_MLP),
    "w4a8 repaired": _repaired("w4a8", _ATTENTION),
    "nvfp4 repaired": _repaired("nvfp4", _ATTENTION),
    "excluded": {
        "extends": "fp8-vllm",
        "exclude": r"re:.*(o_proj|Wo|dense|fc1|w1|gate_(up_)?proj)",
    },
    "rotated": {"extends": "mxfp4", "inputs": {"rotation": 32}},
    "zero points": {"extends": "int4", "weights": {"zero_point": True}},
    "head": {"extends": "int4", "quantize_head": True},
    "embeddings": {"extends": "int4", "quantize_head": True, "embeddings": "int8"},
    "cache": {"extends": "fp8-vllm-dynamic", "kv_cache": True},
    "cache alone": {"extends": "fp8-vllm-dynamic", "kv_cache": True, "exclude": "*"},
}
# These choose values, and change nothing of what a server has to find.
_QUICKLY = {"weights": {"rounding": "nearest"}, "smoothing": {"alpha": "none"}}
_QUICKLY |= {"block_tuning_steps": 0, "quality": None}


@torch.no_grad()
def export_all(source: Path, labels: Iterable[str]) -> dict[Path, str]:
    """Write a float model, and its exports beside it. Returns ptq's refusals, by folder.

    Each folder gets a file with the suffix .pt, which holds what a loader has to make of it.
    """
    torch.manual_seed(0)
    zoo.publish(model := zoo.build(source.parent.name).bfloat16(), source)
    cls, batch, refusals = type(model), zoo.batch_for(model), {}
    model = cls.from_pretrained(source, dtype=torch.float32)
    exact = _output(model, batch)
    noise = _distance(_output(cls.from_pretrained(source), batch), exact)
    with swapped(model, rewritten(model, accepts=())):
        modules = dict(model.named_modules(remove_duplicate=False))
    weights = {n: m.weight for n, m in modules.items() if isinstance(m, nn.Linear | nn.Embedding)}
    torch.save({"layers": {}, "caches": [], "weights": weights}, source.with_suffix(".pt"))
    for label in labels:
        model, out = cls.from_pretrained(source, dtype=torch.float32), source.with_name(label)
        try:
            with warnings.catch_warnings(record=True, action="always") as said:
                ptq.quantize(model, [batch], merge(RECIPES[label], _QUICKLY))
                ptq.export_compressed_tensors(model, out, overwrite=True)
        except ptq.PtqError as error:
            refusals[out] = str(error)[:400]
            continue
        # Roundings flip between float32 and bfloat16, so two right results can be far apart. They
        # are about equally far from float, though.
        limit = 1.5 * _distance(_output(model, batch), exact) + 2 * noise
        whole = {"batch": batch, "exact": exact, "limit": limit}
        whole["warnings"] = [str(warning.message) for warning in said]
        torch.save(meant_by(model) | whole, out.with_suffix(".pt"))
    return refusals


@torch.no_grad()
def in_transformers(folder: Path) -> tuple[str, str]:
    """Run an export after a plain `from_pretrained`: ok, refused or wrong, and why."""
    meant = torch.load(folder.with_suffix(".pt"))
    try:
        model = zoo.class_of(folder.parent.name).from_pretrained(folder)
        distance = _distance(_output(model, meant["batch"]), meant["exact"])
    except Exception as error:
        announced = [text for text in meant["warnings"] if text.startswith("transformers will ref")]
        return ("refused", announced[0]) if announced else ("wrong", f"it fails: {error}"[:240])
    if not distance <= meant["limit"]:
        return "wrong", f"it is {distance:.2f} from float, and may be {meant['limit']:.2f}"
    return "ok", ""


def _distance(found: Tensor, exact: Tensor) -> float:
    """The median token's relative error. In bfloat16, a few tokens go to other experts."""
    return ((found - exact).norm(dim=-1) / exact.norm(dim=-1)).median().item()


def _output(model: Any, batch: dict[str, Tensor]) -> Tensor:
    own = {key: x.to(model.dtype) if x.is_floating_point() else x for key, x in batch.items()}
    return model(**own)[0].float()


def meant_by(model: Any) -> dict[str, Any]:
    """What the checkpoint holds, taken from the model and not from the exporter."""
    layers = {}
    for name, layer in quant_layers(model).items():
        parts, spec = parts_of(layer), layer.record.inputs
        form, scale = parts.inputs.scheme.format, parts.inputs.scale or parts.inputs.global_scale
        strategy = "tensor_group" if parts.inputs.global_scale else spec.group_size and "group"
        kind = f"{'int' if form.is_integer else 'float'}{form.bits}"
        scheme = kind, strategy or spec.granularity, spec.group_size
        inputs = {"input scheme": scheme if parts.inputs.rounds else None}
        inputs |= {"rotation": spec.rotation, "input scale": scale and scale.item()}
        bias = None if parts.bias is None else parts.bias.detach().float()
        layers[name] = {"weight": parts.weight.dequantize(), "bias": bias, "inputs": inputs}
    for name, embedding in quant_embeddings(model).items():
        layers[name] = {"weight": table_of(embedding)[0].dequantize(), "bias": None, "inputs": {}}
    caches = [
        {key: scale.item() for key, scale in scales.tensors().items()}
        for scales in cache_scales(model).values()
    ]
    return {"layers": layers, "caches": caches, "gpus": gpu_counts(model)}
