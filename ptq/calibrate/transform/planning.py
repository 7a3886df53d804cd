"""Deciding what is done to each layer's input, and which module applies its multiplier."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ptq.calibrate.observe.statistics import InputStats
from ptq.calibrate.transform.folding import Fold, Producer, Prover
from ptq.calibrate.transform.proof import Edits, edited, keeps_output, tied_modules
from ptq.calibrate.transform.rotating import Rotation
from ptq.calibrate.transform.search import LayerErrorModel, choose
from ptq.calibrate.transform.smoothing import InputPlan
from ptq.calibrate.walk.blocks import Block
from ptq.calibrate.walk.calls import Run
from ptq.calibrate.walk.ranks import ProcessGroup
from ptq.errors import PtqError
from ptq.execution.hooks import inputs_hooked, outputs_hooked
from ptq.layers.geometry import geometry_of

_HALF = (torch.bfloat16, torch.float16)


@dataclass
class Folded:
    """The changes that folds make to the model. They are applied once calibration succeeds."""

    edits: Edits = field(default_factory=dict)
    """The new parameters of modules that stay in float."""
    gains: dict[nn.Module, Tensor] = field(default_factory=dict)
    """For a quantized producer, the factors on its outputs: a later layer's multiplier."""
    divisors: dict[nn.Module, Tensor] = field(default_factory=dict)
    """For a quantized consumer, the multiplier already in its input. It divides the weight."""
    rotations: list[Rotation] = field(default_factory=list)
    """Those that are already in the quantized layers' weights. They come before any multiplier."""

    def add(self, fold: Fold, mul: Tensor, quantized: Iterable[nn.Module]) -> None:
        quantized = set(quantized)
        self.edits |= fold.edits(mul, self.edits, skip=quantized)
        self.divisors |= {m: mul[index] for m, index in fold.consumers.items() if m in quantized}
        if fold.producer.module in quantized:
            self.gains[fold.producer.module] = fold.producer.gain(mul)

    def named(self, model: nn.Module) -> dict[str, Tensor]:
        """The changes as a flat dict of tensors, for a file or another rank."""
        names = {module: name for name, module in model.named_modules()}
        tensors = {f"edit:{names[m]}:{key}": t for (m, key), t in self.edits.items()}
        tensors |= {f"gain:{names[m]}:": t for m, t in self.gains.items()}
        return tensors | {f"divisor:{names[m]}:": t for m, t in self.divisors.items()}

    @classmethod
    def from_named(cls, model: nn.Module, tensors: Mapping[str, Tensor]) -> "Folded":
        folded = cls()
        for name, tensor in tensors.items():
            kind, _, rest = name.partition(":")
            module, _, key = rest.rpartition(":")
            if kind == "edit":
                folded.edits[model.get_submodule(module), key] = tensor
            elif kind in ("gain", "divisor"):
                getattr(folded, f"{kind}s")[model.get_submodule(module)] = tensor
        return folded

    @classmethod
    def merged(cls, parts: Iterable["Folded"]) -> "Folded":
        whole = cls()
        for part in parts:
            whole.edits |= part.edits
            whole.gains |= part.gains
            whole.divisors |= part.divisors
            whole.rotations += part.rotations
        return whole

    def check(
        self, model: nn.Module, runs: Callable[[], Iterable[Run]], ranks: ProcessGroup
    ) -> None:
        """Raise unless the whole float model gives the same output with all the folds applied.

        Each fold was proven on its own block only. That misses values that blocks pass to each
        other outside their outputs.
        """
        own = not (self.divisors or self.rotations) or all(
            keeps_output(run, self.simulated(model), run(), slack=10) for run in runs()
        )
        if not all(ranks.gather(own)):
            raise PtqError(
                "folding keeps each block's output, but changes the float model's. "
                "Calibrate this model with smoothing.fold: false."
            )

    @contextmanager
    def simulated(self, model: nn.Module) -> Iterator[None]:
        """The float model with the folds. Hooks stand in for the weights of quantized layers."""

        def times(module: nn.Module, x: Tensor, factors: Tensor) -> Tensor:
            return (x * geometry_of(module).on_channels(factors)).to(x.dtype)

        makers = {model.get_submodule(r.producer): r for r in self.rotations}
        readers = {model.get_submodule(name): r for r in self.rotations for name in r.consumers}
        with (
            edited(self.edits),
            outputs_hooked(makers, lambda m, y: makers[m].on_outputs(y)),
            inputs_hooked(self.divisors, lambda m, x: times(m, x, 1 / self.divisors[m])),
            outputs_hooked(self.gains, lambda m, y: times(m, y, self.gains[m])),
            inputs_hooked(readers, lambda m, x: readers[m].on_inputs(x)),
        ):
            yield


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


def plan(
    model: nn.Module, block: Block, seen: Mapping[str, InputStats], ranks: ProcessGroup
) -> tuple[dict[str, InputPlan], Folded]:
    """Choose each layer's `InputPlan`, and fold the multipliers that can be folded."""
    plans, folded = dict[str, InputPlan](), Folded()
    smoothings = [observed.layer.settings.smoothing for observed in seen.values()]
    if any(smoothing.fold and smoothing.alpha != "none" for smoothing in smoothings):
        proposals = ranks.from_first(lambda: list(_proposals(model, block, seen)))
        for proposal in _proven(model, block, proposals, ranks):
            folded.add(proposal.fold(model), proposal.mul, (o.layer.module for o in seen.values()))
            plans |= proposal.plans
        if (
            dtype := block.layers[0].served_in
        ) in _HALF:  # this only removes float32's own rounding
            folded.edits = {key: tensor.to(dtype).float() for key, tensor in folded.edits.items()}
    rest = {name: observed for name, observed in seen.items() if name not in plans}
    own: dict[str, InputPlan] = {}
    owners = ranks.owners({name: o.layer.geometry.in_channels for name, o in rest.items()})
    for name, observed in rest.items():
        if owners[name] == ranks.rank and name not in own:
            explicit = observed.layer.settings.smoothing.fold != "only"
            is_alone = explicit and not observed.layer.shares_input
            group = {name: observed} if is_alone else _siblings(observed, rest)
            chosen = choose([LayerErrorModel(each) for each in group.values()], smooth=explicit)
            own |= dict(zip(group, chosen, strict=True))
    return plans | ranks.joined(own), folded


def _siblings(one: InputStats, seen: Mapping[str, InputStats]) -> dict[str, InputStats]:
    """The layers with this layer's input and settings, itself included. A runtime may fuse them."""
    key = one.first_sibling, one.layer.settings
    return {name: o for name, o in seen.items() if (o.first_sibling, o.layer.settings) == key}


def _proposals(
    model: nn.Module, block: Block, seen: Mapping[str, InputStats]
) -> Iterator[_Proposal]:
    """Choose a multiplier for each of the block's folds, and yield those that hold on one batch."""
    names = {module: name for name, module in model.named_modules()}
    quantized = {observed.layer.module: observed for observed in seen.values()}
    prover, proven = Prover(block, tied_modules(model)), Edits()
    for fold in prover.folds():
        group = [
            LayerErrorModel(quantized[m], i) for m, i in fold.consumers.items() if m in quantized
        ]
        if len({c.settings.smoothing for c in group}) != 1 or not group[0].settings.smoothing.fold:
            continue
        chosen = choose(group)
        first = chosen[0].transform.mul
        if first is None:
            continue
        mul = first.new_ones(len(fold.producer.channels))
        mul[group[0].index] = first * _normaliser(first, group[0].seen.extremes.amax)
        if (dtype := group[0].seen.layer.served_in) in _HALF:
            mul = fold.exact_in(dtype, mul, proven, quantized)
        edits = proven | fold.edits(mul, proven)
        if not prover.holds(edits):
            continue
        proven, producer, name = edits, fold.producer, names[fold.producer.module]
        plans = {
            consumer.seen.layer.name: own._replace(
                transform=own.transform._replace(mul=mul[consumer.index]), folded_into=name
            )
            for consumer, own in zip(group, chosen, strict=True)
        }
        consumers = {names[module]: index for module, index in fold.consumers.items()}
        yield _Proposal(name, producer.channels, producer.adds_one, consumers, mul, plans)


def _proven(
    model: nn.Module, block: Block, proposals: list[_Proposal], ranks: ProcessGroup
) -> list[_Proposal]:
    """The proposals that together keep the block's output on every batch of every rank."""
    while proposals:
        culprits = ranks.gather(_first_unsound(model, block, proposals))
        if all(index is None for index in culprits):
            break
        proposals = [proposal for index, proposal in enumerate(proposals) if index not in culprits]
    return proposals


def _first_unsound(model: nn.Module, block: Block, proposals: Sequence[_Proposal]) -> int | None:
    """The index of the first proposal that changes the block's output on a batch, or None."""
    steps = [Edits()]  # steps[i] has the edits of the first i proposals together
    for proposal in proposals:
        steps.append(steps[-1] | proposal.fold(model).edits(proposal.mul, steps[-1]))
    for run, expected in block.runs_with_outputs():
        if not keeps_output(run, edited(steps[-1]), expected):
            holds = (keeps_output(run, edited(edits), expected) for edits in steps[1:])
            return next((index for index, held in enumerate(holds) if not held), 0)
    return None


def _normaliser(mul: Tensor, amax: Tensor) -> Tensor:
    """A factor for a folded multiplier, to keep activations in range of the model's dtype.

    It brings the multiplier's geometric mean to 1, or lower if the input's maximum would grow.
    """
    return (-mul.log().mean()).exp().fmin(amax.max() / (amax * mul).max())
