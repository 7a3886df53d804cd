"""The stages that each block goes through, in order."""

from collections.abc import Mapping
from math import prod

import torch
from torch import nn

from ptq.calibrate.blocks import Block
from ptq.calibrate.journal import Journal
from ptq.calibrate.observing import Observed, observe_inputs, observe_smoothed
from ptq.calibrate.outputs import quantize_outputs
from ptq.calibrate.planning import Folded, plan
from ptq.calibrate.results import Solved, tensor_name
from ptq.calibrate.selection import Candidate
from ptq.calibrate.solving import solve
from ptq.calibrate.team import Team
from ptq.errors import PtqError, warn, warnings_kept
from ptq.running import paging
from ptq.running.batches import device_of


def calibrate_block(model: nn.Module, team: Team, block: Block) -> Solved:
    with warnings_kept() as told:
        seen = observe_inputs(block, team)
        transforms, folded = plan(model, block, seen, team)
        owners = team.owners(_solving_costs(seen))
        histograms, hessians = observe_smoothed(block, seen, transforms, team, owners)
        layers = {
            name: solve(
                observed,
                transforms[name],
                histograms.get(name),
                hessians.pop(name, None),
                folded.gains.get(observed.layer.module),
            )
            for name, observed in seen.items()
            if owners[name] == team.rank
        }
    solved = _joined(model, team, Solved(layers, folded, told))
    quantize_outputs(block, seen, solved.layers, folded.gains, team)
    return solved


def finished_block(model: nn.Module, team: Team, journal: Journal | None, block: Block) -> Solved:
    """The block's result: from the journal, or else calibrated, with its weights paged in."""
    names = [layer.name for layer in block.layers]
    packed = team.from_first(lambda: journal and journal.read_result(names, device_of(model)))
    paged = paging.is_paged(model)
    if packed:
        solved = Solved.unpacked(model, packed)
        for message in solved.warnings:
            warn(message)
    else:
        with paging.resident(paging.own_tensors(block.resident)):
            check_weights(block.layers if paged else [])
            solved = calibrate_block(model, team, block)
        if journal:
            journal.write_result(names, solved.packed(model))
    if paged and team.rank:
        solved = Solved({}, Folded(), [])  # only rank 0 writes the checkpoint
    elif paged and journal:
        for name, layer in solved.layers.items():
            stored = paging.Stored(journal.result_file(names), tensor_name(name, "weight_codes"))
            paging.page_out(layer.weight_codes, stored)
    return solved


def check_weights(layers: list[Candidate]) -> None:
    for layer in layers:
        module: nn.Linear = layer.module
        for tensor in (module.weight, module.bias):
            if tensor is not None and not torch.stack(tensor.aminmax()).isfinite().all():
                raise PtqError(f"the weights of {layer.name} hold NaN or infinity")


def _solving_costs(seen: Mapping[str, Observed]) -> dict[str, float]:
    """GPTQ factors a Hessian, and then spreads each weight's error along its row."""
    costs = {}
    for name, observed in seen.items():
        geometry, gptq = observed.layer.geometry, observed.layer.settings.weights.rounding == "gptq"
        costs[name] = prod(geometry.shape) + gptq * geometry.groups * geometry.reduction**2.0
    return costs


def _joined(model: nn.Module, team: Team, own: Solved) -> Solved:
    if team.size > 1:
        for rank, packed in enumerate(
            team.gather(Solved(own.layers, Folded(), own.warnings).packed(model))
        ):
            if rank != team.rank:
                other = Solved.unpacked(model, packed)
                own.layers |= other.layers
                own.warnings += other.warnings
                for message in other.warnings:
                    warn(message)
    return own
