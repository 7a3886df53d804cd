"""The table of rewrites: modules that hold weights without layers, rebuilt from plain layers.

A rewrite shares the memory of the module that it stands in for, and takes the same arguments.
"""

from collections.abc import Collection, Container, Mapping
from typing import Any

from torch import nn

from ptq.execution.paging import source_of
from ptq.execution.patching import inference, twin_of
from ptq.execution.placement import has_foreign_hooks
from ptq.execution.precision import full_precision
from ptq.layers.base import FixedDtypeBuffers
from ptq.layers.expert_layouts import FlatExperts, SortedExperts
from ptq.layers.experts import Experts, same_outputs
from ptq.layers.multihead import SplitAttention
from ptq.layers.records import amend_record
from ptq.layers.recurrent import GRU, LSTM, RNN
from ptq.layers.swap import swap_layers
from ptq.recipe.patterns import matches
from ptq.targets import Feature

# Each class has `fits(module)`, and is built from such a module. A target needs the feature.
REWRITES: dict[Any, Feature] = {
    Experts: Feature.EXPERTS,
    FlatExperts: Feature.OTHER_EXPERTS,
    SortedExperts: Feature.OTHER_EXPERTS,
    SplitAttention: Feature.MULTIHEAD,
    **dict.fromkeys((LSTM, GRU, RNN), Feature.RECURRENT),
}

StandIns = dict[nn.Module, nn.Module]


def rewrite_for(module: nn.Module) -> Any:
    """The class that can stand in for the module, or None."""
    found = next((cls for cls in REWRITES if cls.fits(module)), None)
    if found in (None, Experts):
        return found
    # Hooks, a forward of its own and a parametrization would all be lost.
    is_changed = has_foreign_hooks(module) or "forward" in vars(module)
    return None if is_changed or "parametrizations" in module._modules else found


def rewritten(
    model: nn.Module, accepts: Container[str] | None = None, exclude: Collection[str] = ()
) -> StandIns:
    """A stand-in for each module that has a rewrite, unless a target lacks its feature or a pattern
    excludes it.

    Plain `Experts` are always made: each target has its own rules for those. Experts are known only
    by their tensors, so a stand-in for them has to give the same on a random input.
    """
    found: StandIns = {}
    with inference(model), full_precision():
        for name, module in [*model.named_modules()][1:]:
            cls = rewrite_for(module)
            is_taken = cls and (accepts is None or REWRITES[cls] in accepts)
            is_excluded = cls and any(matches(pattern, [name]) for pattern in exclude)
            if cls is Experts or (is_taken and (not is_excluded or issubclass(cls, Experts))):
                new = cls(module)
                if not isinstance(new, Experts) or same_outputs(module, new):
                    found[module] = new
    return found


def rewritten_twin(model: nn.Module) -> nn.Module:
    """A copy of a float model that shares its tensors, and has a layer for each quantized one."""
    twin = twin_of(model)
    swap_layers(twin, rewritten(twin))
    return twin


def rewrites_in(model: nn.Module) -> dict[str, nn.Module]:
    return {name: module for name, module in model.named_modules() if type(module) in REWRITES}


def settle(
    model: nn.Module, stand_ins: Mapping[nn.Module, nn.Module], edited: Collection[nn.Module]
) -> None:
    """After calibration, put back each module in whose stand-in nothing was quantized or `edited`.

    The model's record then names those that stay. The further layouts of experts stay or go
    together, since only their stand-ins can be traced.
    """

    def is_used(stand_in: nn.Module) -> bool:
        return any(isinstance(m, FixedDtypeBuffers) or m in edited for m in stand_in.modules())

    used = set(filter(is_used, stand_ins.values()))
    others = {new for new in stand_ins.values() if REWRITES[type(new)] == Feature.OTHER_EXPERTS}
    used |= others if used & others else set()
    swap_layers(model, {new: old for old, new in stand_ins.items() if new not in used})
    for parameter in (parameter for stand_in in used for parameter in stand_in.parameters()):
        if not source_of(parameter):  # a view would keep the whole tensor alive
            parameter.data = parameter.data.clone()
    kinds = {name: type(module) for name, module in rewrites_in(model).items()}
    stacks = tuple(name for name in kinds if kinds[name] is Experts)
    others_kept = tuple(name for name in kinds if name not in stacks)
    amend_record(model, unstacked_experts=stacks, rewritten=others_kept)
