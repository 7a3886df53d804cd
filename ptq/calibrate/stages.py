"""The loop over blocks, and the stages that each block goes through."""

from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import replace
from math import prod

import torch
from torch import Tensor, nn

from ptq.calibrate.candidate import Candidate
from ptq.calibrate.observe.float_inputs import FloatInputs
from ptq.calibrate.observe.observers import Histogram
from ptq.calibrate.observe.observing import observe_inputs, observe_smoothed
from ptq.calibrate.observe.outputs import quantize_outputs
from ptq.calibrate.observe.sequential import observe_drifted, stages
from ptq.calibrate.observe.statistics import InputStats
from ptq.calibrate.refine.block_reconstruction import fitted_batches, tune_block
from ptq.calibrate.solve.solving import FusedScales, input_quantizer, own_scales, solve
from ptq.calibrate.transform.planning import Folded, plan
from ptq.calibrate.transform.proof import edited
from ptq.calibrate.transform.rotating import Rotation, proven_rotations
from ptq.calibrate.transform.smoothing import InputPlan
from ptq.calibrate.walk.blocks import Block
from ptq.calibrate.walk.journal import Journal
from ptq.calibrate.walk.ranks import ProcessGroup
from ptq.calibrate.walk.results import BlockResult, tensor_name
from ptq.calibrate.walk.stand_ins import StandIn, standing_in
from ptq.errors import PtqError, warnings_kept
from ptq.execution import paging
from ptq.execution.batches import device_of
from ptq.execution.patching import left_as_it_was
from ptq.layers import QuantLayer
from ptq.measure.diagnosis import note
from ptq.numerics.quantizer import Quantizer


def calibrate_blocks(
    model: nn.Module,
    ranks: ProcessGroup,
    journal: Journal | None,
    blocks: Iterable[Block],
    drift: bool,
    tuning_steps: int,
) -> list[BlockResult]:
    """Calibrate each block in turn, or take its result from an interrupted run's journal.

    With `drift`, each quantized block then runs, to give the next one its inputs.
    """
    results, paged = [], paging.is_paged(model)
    for block in blocks:
        names = [layer.name for layer in block.layers]
        result = _from_journal(model, names, ranks, journal)
        if result is None:
            with paging.resident(paging.own_tensors(block.resident)), left_as_it_was(model):
                check_weights(block.layers if paged else [])
                rotations, edits = proven_rotations(model, block, ranks)
                with edited(edits):
                    result = calibrate_block(model, block, ranks, tuning_steps)
                _note_rotations(result, rotations)
            if journal:
                journal.write_result(names, result.packed(model))
        if drift:
            with standing_in(_stand_ins(model, result.layers, result.folded)):
                block.drifted.pass_on()
        if paged and journal:
            for name, layer in result.layers.items():
                stored = paging.Stored(
                    journal.result_file(names), tensor_name(name, "weight_codes")
                )
                paging.page_out(layer.weight_codes, stored)
        # Only rank 0 writes the checkpoint, so the others need not hold the layers.
        results.append(replace(result, layers={}) if paged and ranks.rank else result)
    return results


def calibrate_block(
    model: nn.Module, block: Block, ranks: ProcessGroup, tuning_steps: int
) -> BlockResult:
    """Observe, plan, solve each layer on one rank, and then tune the layers together."""
    floats = FloatInputs(block.drifted.paired)
    with warnings_kept() as messages, closing(floats.spool):
        with floats.sums_watched(block.layers):
            seen = observe_inputs(block, ranks, floats)
        plans, folded = plan(model, block, seen, ranks)
        owners = ranks.owners(_solving_costs(seen))
        transforms = {name: each.transform for name, each in plans.items()}
        fitting = block
        if tuning_steps:
            count = fitted_batches(max(floats.masks, default=0) + 1)
            fitting = block.on_first(count)
            floats.forget_from(count)
        histograms, hessians = observe_smoothed(fitting, seen, transforms, ranks, owners)
        own = {
            name: folded.gains.get(seen[name].layer.module)
            for name in seen
            if owners[name] == ranks.rank
        }
        inputs, weight_scales = _ranges(seen, plans, histograms, own, ranks)

        result, stand_ins = BlockResult({}, folded, []), dict[str, StandIn]()
        sequential = {n: o for n, o in seen.items() if o.layer.settings.weights.sequential}
        order = ranks.from_first(lambda: list(floats.calls))
        for names in stages(seen, order) if sequential else [list(seen)]:
            with standing_in(stand_ins):
                drifting = {name: seen[name] for name in names if name in sequential}
                hessians |= observe_drifted(fitting, drifting, inputs, floats, ranks, owners)
            layers = {
                name: solve(
                    seen[name],
                    plans[name],
                    inputs[name],
                    hessians.pop(name, None),
                    own[name],
                    weight_scales[name],
                )
                for name in names
                if name in own
            }
            layers = _joined(model, ranks, BlockResult(layers, Folded(), list(messages))).layers
            result.layers |= layers
            if sequential or tuning_steps:
                stand_ins |= _stand_ins(model, layers, folded)
    if tuning_steps and stand_ins:
        result.layers = tune_block(
            block, result.layers, stand_ins, floats.masks, tuning_steps, ranks
        )
    quantize_outputs(block, seen, result.layers, folded.gains, ranks)
    return replace(result, warnings=messages)


def _stand_ins(
    model: nn.Module, layers: Mapping[str, QuantLayer], folded: Folded
) -> dict[str, StandIn]:
    return {
        name: StandIn(layer, model.get_submodule(name), folded) for name, layer in layers.items()
    }


def _note_rotations(result: BlockResult, rotations: list[Rotation]) -> None:
    result.folded.rotations = rotations
    for name in (name for each in rotations for name in (each.producer, *each.consumers)):
        note(result.layers[name], folded_rotation=True)


def _ranges(
    seen: Mapping[str, InputStats],
    plans: Mapping[str, InputPlan],
    histograms: Mapping[str, Histogram],
    own: Mapping[str, Tensor | None],
    ranks: ProcessGroup,
) -> tuple[dict[str, Quantizer], dict[str, Tensor | None]]:
    """Each layer's input quantizer, and any weight scale that it shares with other layers.

    `own` has the layers that this rank solves, each with its gain.
    """
    alone = {
        name: own_scales(seen[name], plans[name], histograms.get(name), gain)
        for name, gain in own.items()
        if seen[name].layer.input_group
    }
    shared = _largest_in_each_group(seen, ranks.joined(alone))
    inputs = {
        n: input_quantizer(seen[n], plans[n], histograms.get(n), shared[n].inputs) for n in own
    }
    return ranks.joined(inputs), {name: scales.weight for name, scales in shared.items()}


def _largest_in_each_group(
    seen: Mapping[str, InputStats], alone: Mapping[str, FusedScales]
) -> dict[str, FusedScales]:
    """For each layer, the scales that it has to share: the largest that its group would choose."""
    largest: dict[tuple[int, str | None], Tensor] = {}
    keys = {n: [*enumerate((o.layer.input_group, o.layer.weight_group))] for n, o in seen.items()}
    for name, scales in alone.items():
        for key, scale in zip(keys[name], scales, strict=True):
            if scale is not None:
                largest[key] = largest.get(key, scale).maximum(scale)
    shared = dict.fromkeys(seen, FusedScales())
    for name, scales in alone.items():
        pairs = zip(keys[name], scales, strict=True)
        shared[name] = FusedScales(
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


def _solving_costs(seen: Mapping[str, InputStats]) -> dict[str, float]:
    """A rough cost of solving each layer, for sharing the layers out among the ranks.

    Every layer costs its number of weights. GPTQ adds the size of its Hessians.
    """
    costs = {}
    for name, observed in seen.items():
        geometry, gptq = observed.layer.geometry, observed.layer.settings.weights.rounding == "gptq"
        costs[name] = prod(geometry.shape) + gptq * geometry.groups * geometry.reduction**2.0
    return costs


def _joined(model: nn.Module, ranks: ProcessGroup, own: BlockResult) -> BlockResult:
    """This rank's result, with the layers that the other ranks have solved.

    Their warnings are issued here too.
    """
    parts = ranks.gather(own.packed(model)) if ranks.size > 1 else []
    for other in (BlockResult.unpacked(model, p) for i, p in enumerate(parts) if i != ranks.rank):
        own.layers |= other.layers
    return own
