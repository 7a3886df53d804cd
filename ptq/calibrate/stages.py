"""`quantize`, and the stages that each block goes through, in order."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import torch
from torch import nn

from ptq.calibrate.batchnorm import norms_merged
from ptq.calibrate.blocks import Block, over_blocks
from ptq.calibrate.observing import observe_inputs, observe_smoothed
from ptq.calibrate.outputs import quantize_outputs
from ptq.calibrate.planning import Folded, plan
from ptq.calibrate.proof import apply
from ptq.calibrate.selection import Candidate, nothing_to_quantize, select_layers
from ptq.calibrate.solving import solve
from ptq.errors import PtqError, listing, warn, warnings_kept
from ptq.layers import QuantLayer, swap_layers
from ptq.layers.experts import settle, unstacked
from ptq.layers.records import ModelRecord, amend_record, attach_record
from ptq.layers.swap import Model, swapped
from ptq.recipe import Recipe, RecipeLike
from ptq.running.batches import Batch, Batches, as_batches, call, calls_recorded
from ptq.running.patching import inference
from ptq.running.signature import record_signature
from ptq.running.spool import Spool
from ptq.sources.provenance import provenance_of

UNREACHED = "calibration never called it (its weight may be used directly)"


def quantize(model: Model, batches: Batches, recipe: RecipeLike = "fp8-mi300") -> Model:
    """Calibrate on `batches` and swap in quantized layers. Returns the same model, in QDQ mode.

    `batches` is an iterable of tensors, of tuples or lists (positional arguments), or of mappings
    (keyword arguments); or else a function that takes the model and runs it, and may be called
    more than once. `recipe` is a built-in name, a YAML file, a dict or a `Recipe`.

    If this raises, the model is as it was.
    """
    recipe = Recipe.load(recipe)
    with inference(model):
        experts = unstacked(model)
    with swapped(model, experts), warnings_kept() as told:
        _quantize(model, batches, recipe)
    amend_record(model, warnings=tuple(told), unstacked_experts=settle(model, experts))
    return model


def _quantize(model: nn.Module, batches: Batches, recipe: Recipe) -> None:
    with inference(model), ExitStack() as stack:
        candidates, skipped = select_layers(model, recipe)
        _check_weights(candidates)
        provenance = provenance_of(model)
        data, calls = _replayable(model, batches, stack)
        first, folded = partial(_first_call, model, data, calls), Folded()
        with norms_merged(model, candidates, lambda: call(model, first())) as norms:
            stages = partial(_calibrate_block, model, folded)
            solved = over_blocks(model, data, candidates, stages, first)
            folded.check(lambda: call(model, first()))

    unreached = [layer.skipped(UNREACHED) for layer in candidates if layer.name not in solved]
    if not solved:
        raise nothing_to_quantize(unreached)
    if unreached:
        names = listing([layer.name for layer in unreached])
        warn(f"calibration gave no input to these layers, so they stay in float: {names}")
    record = ModelRecord(
        recipe=recipe.model_dump(mode="json"),
        skipped=(*skipped, *unreached),
        folded_norms=tuple(name for name, module in model.named_modules() if module in norms),
        signature=record_signature(model, calls[0]) if calls else None,
        provenance=provenance,
    )
    layers = {c.module: solved[c.name] for c in candidates if c.name in solved}
    apply(folded.edits)
    swap_layers(model, layers | {norm: nn.Identity() for norm in norms})
    attach_record(model, record)


def _calibrate_block(model: nn.Module, folded: Folded, block: Block) -> dict[str, QuantLayer]:
    seen = observe_inputs(block)
    transforms = plan(model, block, seen, folded)
    histograms, hessians = observe_smoothed(block, seen, transforms)
    layers = {
        name: solve(
            observed,
            transforms[name],
            histograms.get(name),
            hessians.pop(name, None),
            folded.gains.get(observed.layer.module),
        )
        for name, observed in seen.items()
    }
    quantize_outputs(block, seen, layers, folded.gains)
    return layers


def _replayable(
    model: nn.Module, batches: Batches, stack: ExitStack
) -> tuple[Spool | Callable[[Any], Any], list[Batch]]:
    """The data in a form that can run again, and a list that has, or will get, its first batch."""
    if callable(batches):
        return batches, stack.enter_context(calls_recorded(model, most=1))
    spool = stack.enter_context(closing(Spool()))
    for batch in as_batches(batches):
        spool.append(batch)
    if not len(spool):
        raise PtqError("there is no calibration data: batches is empty")
    return spool, [spool[0]]


def _first_call(model: nn.Module, data: Any, calls: list[Batch]) -> Batch:
    if not calls:
        data(model)
    if not calls:
        raise PtqError(
            "a fold is proven on a call of the model, and the function only calls its parts. "
            "Quantize a part, or set smoothing.fold and fold_batchnorm to false."
        )
    return calls[0]


def _check_weights(layers: list[Candidate]) -> None:
    for layer in layers:
        module: nn.Linear = layer.module
        for tensor in (module.weight, module.bias):
            if tensor is not None and not torch.stack(tensor.aminmax()).isfinite().all():
                raise PtqError(f"the weights of {layer.name} hold NaN or infinity")
