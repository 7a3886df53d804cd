"""The loop over blocks, and the stages that each block goes through."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from math import prod

import torch
from torch import Tensor, nn

from ptq.calibrate.blocks import Block
from ptq.calibrate.candidate import Candidate
from ptq.calibrate.journal import Journal
from ptq.calibrate.observing import Observed, observe_inputs, observe_smoothed
from ptq.calibrate.outputs import quantize_outputs
from ptq.calibrate.planning import Folded, plan
from ptq.calibrate.ranks import ProcessGroup
from ptq.calibrate.results import BlockResult, tensor_name
from ptq.calibrate.solving import Shared, own_scales, solve
from ptq.errors import PtqError, warnings_kept
from ptq.execution import paging
from ptq.execution.batches import device_of
from ptq.execution.patching import left_as_it_was


def calibrate_blocks(
    model: nn.Module, ranks: ProcessGroup, journal: Journal | None, blocks: Iterable[Block]
) -> list[BlockResult]:
    """Calibrate each block in turn, or take its result from an interrupted run's journal."""
    results, paged = [], paging.is_paged(model)
    for block in blocks:
        names = [layer.name for layer in block.layers]
        result = _from_journal(model, names, ranks, journal)
        if result is None:
            with paging.resident(paging.own_tensors(block.resident)), left_as_it_was(model):
                check_weights(block.layers if paged else [])
                result = calibrate_block(model, block, ranks)
            if journal:
                journal.write_result(names, result.packed(model))
        if paged and journal:
            for name, layer in result.layers.items():
                stored = paging.Stored(
                    journal.result_file(names), tensor_name(name, "weight_codes")
                )
                paging.page_out(layer.weight_codes, stored)
        # Only rank 0 writes the checkpoint, so the others need not hold the layers.
        results.append(replace(result, layers={}) if paged and ranks.rank else result)
    return results


def calibrate_block(model: nn.Module, block: Block, ranks: ProcessGroup) -> BlockResult:
    """Observe, plan, observe again where the plan needs it, and solve each layer on one rank."""
    with warnings_kept() as messages:
        seen = observe_inputs(block, ranks)
        plans, folded = plan(model, block, seen, ranks)
        owners = ranks.owners(_solving_costs(seen))
        transforms = {name: each.transform for name, each in plans.items()}
        histograms, hessians = observe_smoothed(block, seen, transforms, ranks, owners)
        own = [name for name in seen if owners[name] == ranks.rank]
        gains = {name: folded.gains.get(seen[name].layer.module) for name in own}
        alone = {
            name: own_scales(seen[name], plans[name], histograms.get(name), gains[name])
            for name in own
            if seen[name].layer.input_group
        }
        shared = _largest_in_each_group(seen, ranks.joined(alone))
        layers = {}
        for name in own:
            found = histograms.get(name), hessians.pop(name, None)
            layers[name] = solve(seen[name], plans[name], *found, gains[name], shared[name])
    result = _joined(model, ranks, BlockResult(layers, folded, messages))
    quantize_outputs(block, seen, result.layers, folded.gains, ranks)
    return result


def _largest_in_each_group(
    seen: Mapping[str, Observed], alone: Mapping[str, Shared]
) -> dict[str, Shared]:
    """For each layer, the scales that it has to share: the largest that its group would choose."""
    largest: dict[tuple[int, str | None], Tensor] = {}
    keys = {n: [*enumerate((o.layer.input_group, o.layer.weight_group))] for n, o in seen.items()}
    for name, scales in alone.items():
        for key, scale in zip(keys[name], scales, strict=True):
            if scale is not None:
                largest[key] = largest.get(key, scale).maximum(scale)
    shared = dict.fromkeys(seen, Shared())
    for name, scales in alone.items():
        pairs = zip(keys[name], scales, strict=True)
        shared[name] = Shared(
            *(None if own is None else largest[key].clone() for key, own in pairs)
        )
    return shared


def _from_journal(
    model: nn.Module, names: list[str], ranks: ProcessGroup, journal: Journal | None
) -> BlockResult | None:
    packed = ranks.from_first(lambda: journal and journal.read_result(names, device_of(model)))
    return BlockResult.unpacked(model, packed) if packed else None


def check_weights(layers: list[Candidate]) -> None:
    for layer in layers:
        module: nn.Linear = layer.module
        for tensor in (module.weight, module.bias):
            if tensor is not None and not torch.stack(tensor.aminmax()).isfinite().all():
                raise PtqError(f"the weights of {layer.name} hold NaN or infinity")


def _solving_costs(seen: Mapping[str, Observed]) -> dict[str, float]:
    """A rough cost of solving each layer, for sharing the layers out among the ranks.

    Every layer costs its number of weights. GPTQ adds the size of its Hessians.
    """
    costs = {}
    for name, observed in seen.items():
        geometry, gptq = observed.layer.geometry, observed.layer.settings.weights.rounding == "gptq"
        costs[name] = prod(geometry.shape) + gptq * geometry.groups * geometry.reduction**2.0
    return costs


def _joined(model: nn.Module, ranks: ProcessGroup, own: BlockResult) -> BlockResult:
    """This rank's result, with the layers that the other ranks have solved."""
    parts = ranks.gather(replace(own, folded=Folded()).packed(model)) if ranks.size > 1 else []
    for other in (BlockResult.unpacked(model, p) for i, p in enumerate(parts) if i != ranks.rank):
        own.layers |= other.layers
        own.warnings += other.warnings
    return own
