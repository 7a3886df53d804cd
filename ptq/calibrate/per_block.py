"""The stages that one block goes through: observe, transform, solve, tune."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from math import prod

import torch
from torch import Tensor, nn

from ptq.calibrate.candidate import Candidate
from ptq.calibrate.layer_progress import LayerProgress
from ptq.calibrate.observe.gradients import observe_gradients
from ptq.calibrate.observe.observing import observe_inputs, observe_transformed
from ptq.calibrate.observe.outputs import quantize_outputs
from ptq.calibrate.observe.sequential import FloatInputs, observe_drifted, stages
from ptq.calibrate.refine.block_reconstruction import fitted_batches, tune_block
from ptq.calibrate.solve.solving import input_quantizer, own_scales, solve
from ptq.calibrate.transform.planning import plan_inputs
from ptq.calibrate.transform.proof import edited
from ptq.calibrate.transform.rotating import proven_rotations
from ptq.calibrate.walk.journal import Journal
from ptq.calibrate.walk.ranks import ProcessGroup
from ptq.calibrate.walk.replay import Block
from ptq.calibrate.walk.results import BlockResult, tensor_name
from ptq.calibrate.walk.stand_ins import StandIn, computed_once, standing_in
from ptq.errors import PtqError, warn, warnings_kept
from ptq.execution import paging
from ptq.execution.batches import device_of
from ptq.execution.patching import left_as_it_was, patched
from ptq.measure.diagnosis import note


def calibrate_block(block: Block, ranks: ProcessGroup, tuning_steps: int) -> BlockResult:
    """Quantize the block's layers. The model itself stays in float.

    Rotations, stages, tuning and output scales do nothing unless the recipe asks for them.
    """
    rotations, rotated_weights = proven_rotations(block, ranks)
    floats = FloatInputs(block)  # call order, masks, and inputs for sequential layers
    with edited(rotated_weights), warnings_kept() as messages, ExitStack() as spools:
        spools.enter_context(closing(floats.spool))
        # Observe each layer's input, and choose its transform.
        with floats.sums_watched(block.layers):
            layers = observe_inputs(block, ranks, on_input=floats)
        for layer, owner in zip(layers, ranks.owners([*map(_solving_cost, layers)]), strict=True):
            layer.owner = owner
        folded = plan_inputs(block, layers, ranks)

        # Observe the transformed inputs, and choose their scales.
        fitting = block
        if tuning_steps:  # the last batches are kept to judge the tuning by
            count = fitted_batches(max(floats.masks, default=0) + 1)
            fitting = replace(block, batch_limit=count)
            floats.forget_from(count)
        observe_transformed(fitting, layers, ranks)
        observe_gradients(fitting, layers, floats.masks, ranks)
        _choose_input_quantizers(layers, ranks)

        # Solve each layer on one rank. Sequential layers see the earlier stages quantized.
        solved: list[LayerProgress] = []
        forwards: list[tuple[nn.Module, Callable[..., Tensor]]] = []
        in_stages = any(map(_is_sequential, layers))
        order = ranks.from_first(lambda: list(floats.calls))
        for stage in stages(layers, order) if in_stages else [layers]:
            if sequential := [*filter(_is_sequential, stage)]:
                with patched("forward", forwards):
                    observe_drifted(fitting, sequential, floats, ranks)
            results = ranks.joined({p.name: solve(p) for p in stage if p.owner == ranks.rank})
            for layer in stage:
                layer.result, layer.hessian = results[layer.name], None
                if in_stages or tuning_steps:
                    layer.stand_in = StandIn(layer.result, layer.candidate.module, folded)
                    forwards.append(
                        (layer.candidate.module, _forward(layer, block, floats, spools))
                    )
            solved += stage

        # Tune the layers together.
        if tuning_steps and solved:
            tune_block(block, solved, floats.masks, tuning_steps, ranks)
        elif in_stages:  # now, while the earlier stages' outputs are at hand
            with patched("forward", forwards):
                block.pass_on(quantized=True)
        quantize_outputs(block, solved, ranks)
        for message in (m for theirs in ranks.gather(messages) for m in theirs):
            if message not in messages:  # only rank 0's warnings reach the user
                warn(message)
    results = {layer.name: layer.result for layer in solved}
    for name in (name for each in rotations for name in (each.producer, *each.consumers)):
        note(results[name], folded_rotation=True)
    return BlockResult(results, replace(folded, rotations=rotations), messages)


def calibrate_or_resume(
    block: Block,
    key: str,
    known: BlockResult | None,
    ranks: ProcessGroup,
    journal: Journal | None,
    tuning_steps: int,
) -> BlockResult:
    """`calibrate_block`, unless the result is `known`, or is in the journal under `key`.

    A streamed model has the block's weights in memory only during this call.
    """
    model, paged = block.model, paging.is_paged(block.model)
    if known and not paged:  # a streamed model's layers are whole only in the journal
        result = known
    elif packed := ranks.from_first(lambda: journal and journal.read_result(key, device_of(model))):
        result = BlockResult.unpacked(model, packed)
    else:
        with paging.resident(paging.own_tensors(block.resident())), left_as_it_was(model):
            check_weights(block.layers if paged else [])
            result = calibrate_block(block, ranks, tuning_steps)
        if journal:
            journal.write_result(key, result.packed(model))
    if block.quantized_outputs is not None:
        layers = result.layers.items()
        with standing_in(StandIn(q, model.get_submodule(n), result.folded) for n, q in layers):
            block.pass_on(quantized=True)
    if paged and journal:
        for name, layer in result.layers.items():
            stored = paging.Stored(journal.result_file(key), tensor_name(name, "weight_codes"))
            paging.page_out(layer.weight_codes, stored)
    # Only rank 0 writes the checkpoint, so the others need not hold the layers.
    return result.with_names_only() if paged and ranks.rank else result


def check_weights(layers: list[Candidate]) -> None:
    for layer in layers:
        module: nn.Linear = layer.module
        for tensor in (module.weight, module.bias):
            if tensor is not None and not torch.stack(tensor.aminmax()).isfinite().all():
                raise PtqError(f"the weights of {layer.name} hold NaN or infinity")


def _choose_input_quantizers(layers: Sequence[LayerProgress], ranks: ProcessGroup) -> None:
    """Set each layer's `inputs` and `shared_weight_scale`.

    Layers that a server fuses get the largest of the scales that each would choose alone.
    """
    own = [layer for layer in layers if layer.owner == ranks.rank]
    alone = ranks.joined(
        {layer.name: own_scales(layer) for layer in own if layer.candidate.input_group}
    )
    fused = [(layer.candidate, alone[layer.name]) for layer in layers if layer.name in alone]
    input_scales = _largest_by_group({c.name: (c.input_group, s.inputs) for c, s in fused})
    weight_scales = _largest_by_group({c.name: (c.weight_group, s.weight) for c, s in fused})
    quantizers = ranks.joined({p.name: input_quantizer(p, input_scales.get(p.name)) for p in own})
    for layer in layers:
        layer.inputs = quantizers[layer.name]
        layer.shared_weight_scale = weight_scales.get(layer.name)


def _largest_by_group(scales: Mapping[str, tuple[str | None, Tensor | None]]) -> dict[str, Tensor]:
    """Given each layer's group and scale, return the group's largest for each that has a scale."""
    largest: dict[str | None, Tensor] = {}
    for group, scale in scales.values():
        if scale is not None:
            largest[group] = largest.get(group, scale).maximum(scale)
    return {name: largest[group].clone() for name, (group, s) in scales.items() if s is not None}


def _forward(
    layer: LayerProgress, block: Block, floats: FloatInputs, spools: ExitStack
) -> Callable[..., Tensor]:
    """A solved layer's stand-in for the later stages, in all of which it gets the same inputs.

    A CPU takes longer to compute its outputs again than to keep them. A GPU does not.
    """
    has_room = block.module is not None and not paging.is_paged(block.model)
    if has_room and layer.stand_in.weight.is_cpu and floats.runs_once(layer.candidate):
        outputs = spools.enter_context(closing(block.new_spool()))
        return computed_once(layer.stand_in, lambda: block.runner.batch, outputs)
    return layer.stand_in


def _is_sequential(layer: LayerProgress) -> bool:
    return layer.candidate.settings.weights.sequential


def _solving_cost(layer: LayerProgress) -> float:
    """For sharing layers out among the ranks: the weight's size, and with GPTQ the Hessian's."""
    geometry, gptq = layer.candidate.geometry, layer.candidate.settings.weights.rounding == "gptq"
    return prod(geometry.shape) + gptq * geometry.groups * geometry.reduction**2.0
