"""Folding smoothing multipliers into an earlier module, with no knowledge of the architecture.

A fold scales the output channels of a "producer", such as a norm, and divides the weights of the
"consumers" that read those channels. The consumers then need no multiply at run time.

Folds are found by experiment. Each module with a weight for every output channel is tried as a
producer. Its channels are scaled by random powers of two, and the block is run. A layer whose input
changes by just those factors is a consumer, and gets its old input back, as dividing its weight
would do. If the block's output is then unchanged, nothing else depends on the producer, and the
fold is sound. Last, the block runs with the real multipliers in its weights, on every batch.

Some of the powers are huge, so that an operator which is linear only on small inputs, such as
ReLU6, is detected even if the data never drives it that far.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ptq.calibrate.transform.proof import Edits, edited, keeps_output, tied_modules, tolerance
from ptq.calibrate.walk.replay import Block
from ptq.execution.hooks import Stop, inputs_hooked, outputs_hooked
from ptq.layers.geometry import geometry_of, obstacle, stock_class
from ptq.numerics.quantizer import InputTransform


@dataclass(frozen=True)
class Producer:
    """A module whose output `channels` can be scaled by changing its weight and bias."""

    module: Any
    channels: range
    adds_one: bool = False
    """Whether the module multiplies by 1 + weight, as Gemma's norms do."""

    def output_mul(self, mul: Tensor) -> Tensor:
        """A factor for each of the module's outputs: `mul` on `channels`, and 1 elsewhere."""
        factors = mul.new_ones(_outputs(self.module), device=self.module.weight.device)
        factors[self.channels.start : self.channels.stop] = mul
        return factors

    def scaled(self, mul: Tensor, edits: Edits) -> Edits:
        """The module's parameters with `mul` applied, on top of any changes already in `edits`."""
        module, factors, changes = self.module, self.output_mul(mul), {}
        weight = edits.get((module, "weight"), module.weight).float()
        if not stock_class(module):
            changes["weight"] = (weight + 1) * factors - 1 if self.adds_one else weight * factors
        else:
            geometry = geometry_of(module)
            scaled = geometry.stock_layout(weight) * geometry.on_rows(factors)
            changes["weight"] = geometry.stock_layout(scaled)
        if isinstance(getattr(module, "bias", None), nn.Parameter):
            changes["bias"] = edits.get((module, "bias"), module.bias).float() * factors
        return {(module, name): tensor for name, tensor in changes.items()}


@dataclass(frozen=True)
class Fold:
    producer: Producer
    consumers: Mapping[Any, Tensor]
    """For each layer that reads the producer: which of its `channels` feeds each input channel."""

    def edits(self, mul: Tensor, earlier: Edits, skip: Any = ()) -> Edits:
        """The new parameters that fold `mul`, on top of `earlier`, for modules not in `skip`."""
        edits: Edits = {}
        if self.producer.module not in skip:
            edits |= self.producer.scaled(mul, earlier)
        for module, index in self.consumers.items():
            if module not in skip:
                layout = geometry_of(module).stock_layout
                transform = InputTransform(mul=mul.to(index.device)[index])
                weight = earlier.get((module, "weight"), module.weight).float()
                edits[module, "weight"] = layout(transform.into_weight(layout(weight)))
        return edits

    def exact_in(self, dtype: torch.dtype, mul: Tensor, earlier: Edits, quantized: Any) -> Tensor:
        """The multiplier nearest to `mul` for which every float tensor still fits `dtype` exactly.

        If the fold changes only one such vector, the multiplier can be whatever takes that vector
        to its nearest value in `dtype`. Otherwise it has to be a power of two.
        """
        module, channels = self.producer.module, self.producer.channels
        changed = self.producer.scaled(mul, earlier)
        if module in quantized:
            del changed[module, "weight"]
        floats = [*changed.values(), *(m.weight for m in self.consumers if m not in quantized)]
        if len(floats) > 1 or any(tensor.dim() > 1 for tensor in floats):
            return mul.log2().round().exp2()
        for key, new in changed.items():
            old, one = earlier.get(key, getattr(*key)).float(), float(self.producer.adds_one)
            ratio = ((new.to(dtype).float() + one) / (old + one))[channels.start : channels.stop]
            ratio = ratio.to(mul.device)
            mul = ratio.where(ratio.isfinite() & (ratio > 0), mul.where(ratio.isnan(), 1))
        return mul


class Prover:
    """Finds and tests a block's folds, against its inputs and output on the first batch."""

    def __init__(self, block: Block) -> None:
        self.block, self.tied = block, tied_modules(block.model)
        self.layers = [module for module in block.modules if stock_class(module)]
        self.inputs: dict[nn.Module, list[Tensor]] = defaultdict(list)
        self.order: list[nn.Module] = []
        with (
            outputs_hooked(filter(_outputs, block.modules), lambda m, _: self.order.append(m)),
            inputs_hooked(self.layers, lambda m, x: self.inputs[m].append(x.clone())),
        ):
            self.output = block.probe()

    def folds(self) -> Iterator[Fold]:
        """Yield the sound folds, last producer first. No layer is a consumer in two folds."""
        taken: set[nn.Module] = set(self.tied)
        unseen = {geometry_of(m).in_channels for m in self.layers if m not in self.inputs}
        for module in reversed(dict.fromkeys(self.order)):
            for producer in self._producer_candidates(module):
                # A layer that the probe missed, such as an expert, could be a consumer too.
                if len(producer.channels) in unseen or module in self.tied:
                    continue
                consumers = self._trial(producer)
                if consumers and not any(m in taken or obstacle(m) for m in consumers):
                    taken.update(consumers)
                    yield Fold(producer, consumers)
                    break

    def holds(self, edits: Edits) -> bool:
        """Whether the block's output on the first batch stays the same with these edits."""
        return keeps_output(self.block.probe, edited(edits), self.output, self.block.dtype)

    def _producer_candidates(self, module: Any) -> Iterator[Producer]:
        """The ways that the module might be a producer: all its channels, or a part of them."""
        later = self.order[self.order.index(module) + 1 :]
        if not (widths := [geometry_of(m).in_channels for m in later if stock_class(m)]):
            return
        size = _outputs(module)
        yield Producer(module, range(size))
        if not stock_class(module):
            yield Producer(module, range(size), adds_one=True)
        elif widths[0] < size:  # a fused projection: the values in qkv, or the up in gate_up
            yield Producer(module, range(size - widths[0], size))
            yield Producer(module, range(widths[0]))
            if 0 < (grouped := (size - widths[0]) // 2) < widths[0]:  # fewer values than queries
                yield Producer(module, range(size - grouped, size))

    def _trial(self, producer: Producer) -> dict[nn.Module, Tensor]:
        """Scale the producer at random, and return its consumers. {} if the fold is unsound."""
        generator = torch.Generator().manual_seed(0)
        may_overflow = producer.module.weight.dtype == torch.float16
        exponents = torch.tensor([-2.0, -1.0, 1.0, *((2.0, 4.0) if may_overflow else (8.0, 12.0))])
        draws = torch.randint(len(exponents), (len(producer.channels),), generator=generator)
        factors = exponents[draws].exp2().to(producer.module.weight.device)
        found: dict[nn.Module, list[Tensor | None]] = defaultdict(list)

        def restore(module: nn.Module, x: Tensor) -> Tensor:
            calls = self.inputs.get(module, [])[len(found[module]) :]
            feeds_itself = module is producer.module and found[module]
            if not calls or calls[0].shape != x.shape or feeds_itself:
                raise Stop
            found[module].append(_source_channels(module, x, calls[0], factors))
            return calls[0].clone()

        sound, scaled = False, producer.scaled(factors, {})
        with suppress(Stop), inputs_hooked(self.layers, restore):
            sound = self.holds(scaled)
        if not sound:
            return {}
        consumers = {m: i for m, calls in found.items() for i in calls if i is not None}
        for module, index in consumers.items():  # all of a layer's calls have to agree
            if not all(i is not None and torch.equal(i, index) for i in found[module]):
                return {}
        return consumers


def _outputs(module: Any) -> int:
    """How many output channels can be scaled one by one through the module's weight, or 0."""
    if stock_class(module):
        return 0 if obstacle(module) else geometry_of(module).shape[0]
    weight, bias = module._parameters.get("weight"), module._parameters.get("bias")
    if weight is None or weight.dim() != 1 or (bias is not None and bias.shape != weight.shape):
        return 0
    return len(weight)


def _source_channels(
    module: nn.Module, x: Tensor, before: Tensor, factors: Tensor
) -> Tensor | None:
    """For each of the layer's input channels, the index of the factor that scaled it.

    Returns None if the input did not change. Raises `Stop` if it changed in any other way.
    """
    if torch.equal(x, before):
        return None
    geometry = geometry_of(module)
    x, before = (geometry.channels_last(t).reshape(-1, geometry.in_channels) for t in (x, before))
    size, channels = len(factors), torch.arange(len(factors), device=x.device)
    repeats, rest = divmod(geometry.in_channels, size)
    # Grouped-query attention repeats each head, of a size that is not known here.
    heads = [size] if repeats == 1 else [d for d in range(size, 0, -1) if size % d == 0]
    for head in () if rest else heads:
        index = channels.reshape(-1, 1, head).expand(-1, repeats, -1).flatten()
        error = (x / factors.to(x.device)[index] - before).norm(dim=0)
        if (error <= tolerance(x.dtype) * before.float().norm(dim=0)).all():
            return index
    raise Stop
