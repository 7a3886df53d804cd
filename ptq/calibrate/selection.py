"""Which layers a recipe quantizes, and why each remaining layer stays in float."""

from collections import defaultdict
from collections.abc import Callable, Container, Mapping
from typing import Any, NamedTuple

from torch import nn

from ptq.calibrate.candidate import Candidate
from ptq.calibrate.serving import for_server, why_float_table
from ptq.calibrate.solve.embeddings import IN_FLOAT_BY_DEFAULT, Table, as_table, why_float
from ptq.errors import PtqError, listing, warn
from ptq.layers import QuantEmbedding, QuantLayer, quant_layers
from ptq.layers.embedding import embedding_records
from ptq.layers.experts import ExpertPlace, expert_places
from ptq.layers.geometry import geometry_of, obstacle, stock_class
from ptq.layers.records import Skipped, record_of
from ptq.layers.recurrent import WeightTable
from ptq.layers.rewrites import rewrites_in
from ptq.models.provenance import require_values
from ptq.numerics.formats import FORMATS
from ptq.numerics.ggml_types import GGML_TYPES
from ptq.recipe import Recipe, WeightSpec
from ptq.recipe.patterns import matches, require_match

# They are decoded to float in any case, and INT8 is the most precise of the formats of 8 bits.
_RECURRENT_WEIGHTS = WeightSpec(format="int8", range="max")
_EXCLUDED, _NOT_INCLUDED = "excluded by the recipe", "not included by the recipe"
_HEAD = "the language model's output head (see quantize_head)"
_MUCH, _NEARLY_ALL = 0.2, 0.8  # shares of the weights


class Selection(NamedTuple):
    layers: list[Candidate]
    tables: list[Table]
    skipped: list[Skipped]


def select_layers(
    model: nn.Module,
    recipe: Recipe,
    select: Callable[[nn.Module, str], bool] | None = None,
    keeps_ties: bool = False,
    for_target: bool = False,
) -> Selection:
    """Sort the model's layers and embeddings into those to quantize and those to leave in float.

    `select(module, name)` can narrow the recipe's choice. A layer with a tied weight is left in
    float, unless it is a head whose embeddings are quantized with it, or `keeps_ties` says that the
    caller will preserve the tie. With `for_target`, the recipe's `server` has to take some layer.
    """
    require_float_model(model)
    has_adapter = any(type(module).__module__.startswith("peft.") for module in model.modules())
    if has_adapter and not keeps_ties:  # training keeps the float parameters, so it goes on working
        raise PtqError(
            "the model has a peft adapter that is not merged into its weights. Merge it first "
            "(model = model.merge_and_unload()), or pass the adapter's folder as --model."
        )
    names: dict[Any, list[str]] = defaultdict(list)
    # A parametrization, such as weight norm, keeps a layer's weight in a module inside it.
    inner = {m for layer in model.modules() if stock_class(layer) for m in [*layer.modules()][1:]}
    for name, module in model.named_modules(remove_duplicate=False):
        if stock_class(module) or (_matrices(module) and module not in inner):
            names[module].append(name)
    for name, stand_in in rewrites_in(model).items():  # a pattern may name what it replaces
        for module in filter(names.__contains__, stand_in.modules()):
            names[module] += [name] * (module is not stand_in)
    if not names:
        raise PtqError("nothing to quantize: the model has no linear or convolution layer")
    patterns = [("include", p) for p in recipe.include] + [("exclude", p) for p in recipe.exclude]
    every_name = [name for aliases in names.values() for name in aliases]
    for key, pattern in patterns + [("override", each.match) for each in recipe.overrides]:
        require_match(key, pattern, every_name)

    holders: dict[int, list[Any]] = defaultdict(list)
    for module in names:
        for matrix in _matrices(module):
            holders[id(matrix)].append(module)
    heads = set() if recipe.quantize_head else _output_heads(model)
    reasons = {m: _unselected(m, own, recipe, heads, select) for m, own in names.items()}
    selected = [module for module, reason in reasons.items() if not reason]
    reasons |= {module: _why_unsupported(module, recipe, names[module]) for module in selected}
    for group in () if keeps_ties else holders.values():
        for module in (m for m in group if _is_embedding(m) and not reasons[m]):
            assert recipe.embeddings
            tied = [recipe.settings_for(names[m]).weights for m in group if stock_class(m)]
            spec = tied[0] if tied else recipe.embeddings.as_weights()
            misfit = _misfit(spec, module.embedding_dim)
            reasons[module] = why_float_table(model, recipe, module, spec) or misfit
        reasons |= _broken_ties(group, reasons, names)
    for module in filter(stock_class, selected):
        if reasons[module]:  # the recipe selected this layer, so warn as well as list it
            warn(f"{names[module][0]} stays in float: {reasons[module]}")

    experts = expert_places(model)
    candidates = [
        _candidate(own, m, recipe, experts.get(own[0]))
        for m, own in names.items()
        if stock_class(m) and not reasons[m]
    ]
    skipped = [
        Skipped(
            name=names[module][0] or "(the model itself)",
            reason=reason,
            # A tied matrix counts once, for its first holder.
            weights=sum(m.numel() for m in _matrices(module) if holders[id(m)][0] is module),
        )
        for module, reason in reasons.items()
        if reason
    ]
    first_names = [own[0] for own in names.values()]
    candidates, refused = for_server(model, recipe, candidates, first_names, for_target)
    skipped += refused
    recurrent = (m for m in names if isinstance(m, WeightTable) and not reasons[m])
    tables = [Table({names[module][0]: module}, _RECURRENT_WEIGHTS, None) for module in recurrent]
    if not (candidates or tables) and (any(map(stock_class, selected)) or not recipe.kv_cache):
        raise nothing_to_quantize(skipped)
    by_module = {layer.module: layer for layer in candidates}
    for group in holders.values():
        embeddings = {names[m][0]: m for m in group if _is_embedding(m) and not reasons[m]}
        if embeddings and recipe.embeddings:
            head = next((as_table(by_module[m]) for m in group if m in by_module), None)
            by_module |= {head.module: head} if head else {}
            spec = head.settings.weights if head else recipe.embeddings.as_weights()
            width = next(iter(embeddings.values())).embedding_dim
            tables.append(Table(embeddings, _fitted_to(spec, width), head))
    return Selection(list(by_module.values()), tables, skipped)


def _candidate(
    names: list[str], module: nn.Module, recipe: Recipe, expert: ExpertPlace | None
) -> Candidate:
    geometry, settings = geometry_of(module), recipe.settings_for(names)
    weights = _fitted_to(settings.weights, geometry.reduction)
    settings = settings.model_copy(update={"weights": weights})
    return Candidate(names[0], module, geometry, settings, expert)


def _fitted_to(weights: WeightSpec, width: int) -> WeightSpec:
    if (own := weights.for_width(width)).format != weights.format:
        warn(f"rows of {width} get {own.format}, as {weights.format}'s blocks do not divide them")
    return own


def _misfit(weights: WeightSpec, width: int) -> str:
    fits = weights.format not in GGML_TYPES or GGML_TYPES[weights.format].for_width(width)
    return "" if fits else f"the blocks of none of ggml's types divide its rows of {width}"


def _unselected(
    module: nn.Module,
    names: list[str],
    recipe: Recipe,
    heads: set[nn.Module],
    select: Callable[[nn.Module, str], bool] | None,
) -> str:
    """Why the user has not asked for this module. Empty if they have."""
    if any(matches(pattern, names) for pattern in recipe.exclude):
        return _EXCLUDED
    if not any(matches(pattern, names) for pattern in recipe.include):
        return _NOT_INCLUDED
    op = "linear" if isinstance(module, WeightTable) else None
    op = geometry_of(module).op if stock_class(module) else op
    if op and op not in recipe.operators:
        return "not one of the recipe's operators"
    if module in heads:
        return _HEAD
    if select and stock_class(module) and not any(select(module, name) for name in names):
        return "not accepted by select"
    return ""


def _broken_ties(
    group: list[Any], reasons: Mapping[Any, str], names: Mapping[Any, list[str]]
) -> dict[Any, str]:
    """Why the modules that share a matrix stay in float, unless they can go on sharing it.

    Embeddings can, with at most one `nn.Linear` among them, if all are to be quantized.
    """
    others = [module for module in group if not isinstance(module, nn.Embedding)]
    can_share = len(others) < 2 and all(isinstance(module, nn.Linear) for module in others)
    if len(group) < 2 or (can_share and not any(reasons[module] for module in group)):
        return {}
    by_blame = sorted(group, key=lambda module: not reasons[module])
    partners = {m: next(names[other][0] for other in by_blame if other is not m) for m in group}
    return {
        module: f"its weight is tied to {partner}, and quantizing would untie it"
        for module, partner in partners.items()
        if not reasons[module]
    }


def without_unreached(selection: Selection, reached: Container[str], recipe: Recipe) -> Selection:
    """The selection with the layers that calibration gave no input moved to `skipped`."""
    missed = [layer for layer in selection.layers if layer.name not in reached]
    why = "calibration never called it (its weight may be used directly)"
    skipped, tables = [layer.skipped(why) for layer in missed], []
    if missed and len(missed) == len(selection.layers):
        raise nothing_to_quantize(skipped)
    if missed:
        names = listing([layer.name for layer in missed])
        if recipe.expert_tokens != "all" and any(layer.routed for layer in missed):
            names += ". To calibrate every expert, set expert_tokens: all in the recipe."
        warn(f"calibration gave no input to these layers, so they stay in float: {names}")
    for table in selection.tables:
        if (head := table.head) and head.name not in reached:
            why = f"its weight is tied to {head.name}, which stays in float"
            # The head has counted the weights already.
            skipped += [Skipped(name=name, reason=why, weights=0) for name in table.embeddings]
        else:
            tables.append(table)
    layers = [layer for layer in selection.layers if layer.name in reached]
    return Selection(layers, tables, selection.skipped + skipped)


def warn_of_float_weights(model: nn.Module) -> None:
    """Say if much of a quantized model is still in float, other than by the recipe's patterns.

    Embeddings and a head usually are, so they count only where they are nearly the whole model.
    """
    unasked = [s for s in record_of(model).skipped if s.reason not in (_EXCLUDED, _NOT_INCLUDED)]
    records = [
        *(q.record for q in quant_layers(model).values()),
        *embedding_records(model).values(),
    ]
    total = sum(r.own_weights for r in records) + sum(s.weights for s in record_of(model).skipped)
    share = sum(each.weights for each in unasked) / max(1, total)
    unusual = sum(s.weights for s in unasked if s.reason not in (_HEAD, IN_FLOAT_BY_DEFAULT))
    if records and (unusual > _MUCH * total or share > _NEARLY_ALL):
        largest = sorted(unasked, key=lambda each: -each.weights)
        warn(f"{share:.0%} of the weights stay in float: {_by_reason(largest)}")


def _by_reason(skipped: list[Skipped]) -> str:
    by_reason = defaultdict(list)
    for layer in skipped:
        by_reason[layer.reason].append(layer.name)
    return listing([f"{listing(names, 3)} ({why})" for why, names in by_reason.items()], 6, "; ")


def nothing_to_quantize(skipped: list[Skipped]) -> PtqError:
    return PtqError(f"nothing to quantize. Left in float: {_by_reason(skipped)}")


def _why_unsupported(module: Any, recipe: Recipe, names: list[str]) -> str:
    if isinstance(module, nn.Embedding):
        return why_float(module, recipe) if _is_embedding(module) else ""
    if reason := obstacle(module) or ("" if module.weight.numel() else "its weight is empty"):
        return reason
    geometry, settings = geometry_of(module), recipe.settings_for(names)
    inputs = settings.inputs
    if geometry.spatial and (inputs.group_size or inputs.rotation):
        return "a convolution's input takes neither groups nor a rotation"
    if geometry.in_channels % (inputs.rotation or 1):
        return f"a rotation of {inputs.rotation} does not divide its {geometry.in_channels} inputs"
    return _misfit(settings.weights, geometry.reduction)


def _is_embedding(module: nn.Module) -> bool:
    return isinstance(module, nn.Embedding) and not isinstance(module, WeightTable)


def _matrices(module: nn.Module) -> list[nn.Parameter]:
    return [p for p in module.parameters(recurse=False) if p.dim() >= 2]


def require_float_model(model: nn.Module) -> None:
    """Raise if the model is already quantized, is one bare layer, or has no weight values."""
    eight_bit = {fmt.dtype for fmt in FORMATS.values() if fmt.bits == 8}
    if (
        any(isinstance(module, QuantLayer | QuantEmbedding) for module in model.modules())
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
