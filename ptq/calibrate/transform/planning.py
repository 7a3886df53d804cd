"""Deciding what is done to each layer's input, and which module applies its multiplier."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ptq.calibrate.layer_progress import LayerProgress
from ptq.calibrate.observe.statistics import InputStats
from ptq.calibrate.transform.folded import Folded
from ptq.calibrate.transform.folding import Fold, Producer, Prover
from ptq.calibrate.transform.proof import Edits, edited, proven
from ptq.calibrate.transform.search import LayerErrorModel, choose
from ptq.calibrate.transform.smoothing import InputPlan
from ptq.calibrate.walk.ranks import ProcessGroup
from ptq.calibrate.walk.replay import Block

_HALF = (torch.bfloat16, torch.float16)


class _Proposal(NamedTuple):
    """A fold that holds on the first batch. Modules go by name, so that it can cross ranks."""

    producer: str
    channels: range
    adds_one: bool
    consumers: dict[str, Tensor]
    mul: Tensor
    plans: dict[str, InputPlan]

    def fold(self, model: nn.Module) -> Fold:
        producer = Producer(model.get_submodule(self.producer), self.channels, self.adds_one)
        return Fold(producer, {model.get_submodule(n): i for n, i in self.consumers.items()})


def plan_inputs(block: Block, layers: Sequence[LayerProgress], ranks: ProcessGroup) -> Folded:
    """Give each layer its `plan`, and fold the multipliers that can be folded."""
    plans, folded = dict[str, InputPlan](), Folded()
    smoothings = [layer.candidate.settings.smoothing for layer in layers]
    if any(smoothing.fold and smoothing.alpha != "none" for smoothing in smoothings):
        quantized = {layer.candidate.module: layer.stats for layer in layers}
        proposals = ranks.from_first(lambda: list(_proposals(block, quantized)))
        applier = partial(_applier, block.model)
        for proposal in proven(proposals, applier, block.runs_with_outputs, ranks, block.dtype):
            folded.add(proposal.fold(block.model), proposal.mul, quantized)
            plans |= proposal.plans
        dtype = block.layers[0].served_in
        if dtype in _HALF:  # this only removes float32's own rounding
            folded.edits = {key: tensor.to(dtype).float() for key, tensor in folded.edits.items()}
    plans |= _unfolded_plans([layer for layer in layers if layer.name not in plans], ranks)
    for layer in layers:
        layer.plan = plans[layer.name]
        layer.output_mul = folded.output_muls.get(layer.candidate.module)
    return folded


def _unfolded_plans(layers: Sequence[LayerProgress], ranks: ProcessGroup) -> dict[str, InputPlan]:
    """The plans of layers that apply their own multiplier, or have none."""
    plans: dict[str, InputPlan] = {}
    owners = ranks.owners([layer.candidate.geometry.in_channels for layer in layers])
    for layer, owner in zip(layers, owners, strict=True):
        if owner == ranks.rank and layer.name not in plans:
            settings, group = layer.candidate.settings, [layer]
            may_multiply = settings.smoothing.fold != "only"
            if layer.candidate.shares_input or not may_multiply:  # a runtime may fuse siblings
                group = [s for s in layer.siblings(layers) if s.candidate.settings == settings]
            chosen = choose([LayerErrorModel(each.stats) for each in group], smooth=may_multiply)
            plans |= {each.name: plan for each, plan in zip(group, chosen, strict=True)}
    return ranks.joined(plans)


def _proposals(block: Block, quantized: Mapping[nn.Module, InputStats]) -> Iterator[_Proposal]:
    """Choose a multiplier for each of the block's folds, and yield those that hold on one batch."""
    names = {module: name for name, module in block.model.named_modules()}
    prover, earlier = Prover(block), Edits()
    for fold in prover.folds():
        group = [
            LayerErrorModel(quantized[m], i) for m, i in fold.consumers.items() if m in quantized
        ]
        kinds = {(c.settings.smoothing, c.index.device) for c in group}
        if len(kinds) != 1 or not group[0].settings.smoothing.fold:
            continue
        chosen = choose(group)
        first = chosen[0].transform.mul
        if first is None:
            continue
        mul = first.new_ones(len(fold.producer.channels))
        mul[group[0].index] = first * _normaliser(first, group[0].stats.extremes.amax)
        if (dtype := group[0].stats.candidate.served_in) in _HALF:
            mul = fold.exact_in(dtype, mul, earlier, quantized)
        edits = earlier | fold.edits(mul, earlier)
        if not prover.holds(edits):
            continue
        earlier, producer, name = edits, fold.producer, names[fold.producer.module]
        plans = {
            consumer.stats.candidate.name: own._replace(
                transform=own.transform._replace(mul=mul[consumer.index]), folded_into=name
            )
            for consumer, own in zip(group, chosen, strict=True)
        }
        consumers = {names[module]: index for module, index in fold.consumers.items()}
        yield _Proposal(name, producer.channels, producer.adds_one, consumers, mul, plans)


def _applier(model: nn.Module, proposals: list[_Proposal]) -> Callable[[], Any]:
    edits = Edits()
    for proposal in proposals:
        edits |= proposal.fold(model).edits(proposal.mul, edits)
    return partial(edited, edits)


def _normaliser(mul: Tensor, amax: Tensor) -> Tensor:
    """A factor for a folded multiplier, to keep activations in range of the model's dtype.

    It brings the multiplier's geometric mean to 1, or lower if the input's maximum would grow.
    """
    return (-mul.log().mean()).exp().fmin(amax.max() / (amax * mul).max())
