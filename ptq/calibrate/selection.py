"""Which layers a recipe quantizes, and why each remaining layer stays in float."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from torch import nn

from ptq.calibrate.candidate import Candidate
from ptq.calibrate.serving import for_server
from ptq.errors import PtqError, listing, warn
from ptq.layers import QuantLayer
from ptq.layers.experts import Experts
from ptq.layers.geometry import geometry_of, obstacle, stock_class
from ptq.layers.records import Skipped
from ptq.models.provenance import require_values
from ptq.numerics.formats import FORMATS
from ptq.recipe import Recipe
from ptq.recipe.patterns import matches, require_match


def select_layers(
    model: nn.Module,
    recipe: Recipe,
    select: Callable[[nn.Module, str], bool] | None = None,
    keeps_ties: bool = False,
) -> tuple[list[Candidate], list[Skipped]]:
    """Sort the model's layers into those to quantize and those to leave in float.

    `select(module, name)` can narrow the recipe's choice. A layer with a tied weight is left in
    float, unless `keeps_ties` says that the caller will preserve the tie.
    """
    refuse_unfit(model)
    if not keeps_ties:  # training keeps the float parameters, so an adapter goes on working
        _refuse_unmerged_adapter(model)
    names: dict[nn.Module, list[str]] = defaultdict(list)
    # A parametrization, such as weight norm, keeps a layer's weight in a module inside it.
    inner = {m for layer in model.modules() if stock_class(layer) for m in [*layer.modules()][1:]}
    for name, module in model.named_modules(remove_duplicate=False):
        if stock_class(module) or (_matrices(module) and module not in inner):
            names[module].append(name)
    if not names:
        raise PtqError("nothing to quantize: the model has no linear or convolution layer")
    _check_patterns(recipe, [name for aliases in names.values() for name in aliases])

    holders: dict[int, list[str]] = defaultdict(list)
    for module, aliases in names.items():
        for matrix in _matrices(module):
            holders[id(matrix)].append(aliases[0])
    heads = set() if recipe.quantize_head else _output_heads(model)
    routed = {m for e in model.modules() if isinstance(e, Experts) for m in e.modules()}

    candidates, skipped = [], []
    for module, aliases in names.items():
        name, matrices = aliases[0], _matrices(module)
        tied = [other for matrix in matrices for other in holders[id(matrix)] if other != name]
        if any(matches(pattern, aliases) for pattern in recipe.exclude):
            reason = "excluded by the recipe"
        elif not any(matches(pattern, aliases) for pattern in recipe.include):
            reason = "not included by the recipe"
        elif stock_class(module) and geometry_of(module).op not in recipe.operators:
            reason = "not one of the recipe's operators"
        elif module in heads:
            reason = "the language model's output head (see quantize_head)"
        elif select and stock_class(module) and not any(select(module, a) for a in aliases):
            reason = "not accepted by select"
        elif not (reason := _unfit(module, [] if keeps_ties else tied, recipe, aliases)):
            settings = recipe.settings_for(aliases)
            candidates.append(
                Candidate(name, module, geometry_of(module), settings, module in routed)
            )
            continue
        elif stock_class(module):  # the recipe selected this layer, so warn as well as list it
            warn(f"{name} stays in float: {reason}")
        # A tied matrix counts once, for its first holder.
        weights = sum(m.numel() for m in matrices if holders[id(m)][0] == name)
        skipped.append(Skipped(name=name or "(the model itself)", reason=reason, weights=weights))
    candidates, refused = for_server(model, recipe, candidates, [own[0] for own in names.values()])
    skipped += refused
    if not candidates:
        raise nothing_to_quantize(skipped)
    return candidates, skipped


def nothing_to_quantize(skipped: list[Skipped]) -> PtqError:
    by_reason = defaultdict(list)
    for layer in skipped:
        by_reason[layer.reason].append(layer.name)
    reasons = listing([f"{listing(names, 3)} ({why})" for why, names in by_reason.items()], 6, "; ")
    return PtqError(f"nothing to quantize. Left in float: {reasons}")


def _unfit(module: Any, tied: list[str], recipe: Recipe, names: list[str]) -> str:
    if isinstance(module, nn.Embedding):
        return "an embedding is a lookup, not a matmul"
    if tied and stock_class(module):
        return f"its weight is tied to {tied[0]}, and quantizing would untie it"
    if reason := obstacle(module) or ("" if module.weight.numel() else "its weight is empty"):
        return reason
    geometry, inputs = geometry_of(module), recipe.settings_for(names).inputs
    if geometry.spatial and (inputs.group_size or inputs.rotation):
        return "a convolution's input takes neither groups nor a rotation"
    if geometry.in_channels % (inputs.rotation or 1):
        return f"a rotation of {inputs.rotation} does not divide its {geometry.in_channels} inputs"
    return ""


def _matrices(module: nn.Module) -> list[nn.Parameter]:
    return [p for p in module.parameters(recurse=False) if p.dim() >= 2]


def refuse_unfit(model: nn.Module) -> None:
    """Raise if the model is already quantized, is one bare layer, or has no weight values."""
    eight_bit = {fmt.dtype for fmt in FORMATS.values()}
    if (
        any(isinstance(module, QuantLayer) for module in model.modules())
        or any(type(m).__module__.startswith("torch.ao.nn.quantized") for m in model.modules())
        or any(p.dtype in eight_bit for p in model.parameters())
        or any(_holds_integer_weights(module) for module in model.modules())
        or getattr(getattr(model, "config", None), "quantization_config", None)
    ):
        raise PtqError("the model is already quantized. Start from the float model.")
    if stock_class(model):
        raise PtqError(
            "the model is a single layer, which cannot be replaced in place. "
            "Wrap it: torch.nn.Sequential(layer)"
        )
    require_values(model)


def _holds_integer_weights(module: nn.Module) -> bool:
    """Whether the module is a layer whose weight another tool has replaced with packed codes."""
    weight = module._parameters.get("weight") if stock_class(module) else None
    is_integer = weight is not None and not (weight.is_floating_point() or weight.is_complex())
    return is_integer or "qweight" in (*module._parameters, *module._buffers)


def _refuse_unmerged_adapter(model: nn.Module) -> None:
    if any(type(module).__module__.startswith("peft.") for module in model.modules()):
        raise PtqError(
            "the model has a peft adapter that is not merged into its weights. Merge it first "
            "(model = model.merge_and_unload()), or pass the adapter's folder as --model."
        )


def _check_patterns(recipe: Recipe, names: list[str]) -> None:
    for pattern in recipe.include:
        require_match("include", pattern, names)
    for pattern in recipe.exclude:
        require_match("exclude", pattern, names)
    for override in recipe.overrides:
        require_match("override", override.match, names)


def _output_heads(model: nn.Module) -> set[nn.Module]:
    """What a model declares as its output embeddings, and anything named lm_head."""
    heads = set()
    for name, module in model.named_modules(remove_duplicate=False):
        declared: Any = getattr(module, "get_output_embeddings", None)
        if callable(declared):
            heads.add(declared())
        if name.rpartition(".")[2] == "lm_head":
            heads.add(module)
    return heads
