"""`quantize`: choose the layers, run the loop over blocks, and swap the results in."""

import hashlib
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

from torch import nn

import ptq
from ptq.calibrate.batchnorm import norms_merged
from ptq.calibrate.blocks import over_blocks
from ptq.calibrate.journal import Journal
from ptq.calibrate.planning import Folded
from ptq.calibrate.proof import apply
from ptq.calibrate.selection import nothing_to_quantize, select_layers
from ptq.calibrate.stages import check_weights, finished_block
from ptq.calibrate.team import Team
from ptq.errors import PtqError, listing, warn, warnings_kept
from ptq.layers import swap_layers
from ptq.layers.experts import settle, unstacked
from ptq.layers.records import ModelRecord, Provenance, amend_record, attach_record
from ptq.layers.swap import Model, float_originals, swapped
from ptq.recipe import Recipe, RecipeLike
from ptq.running.batches import (
    Batch,
    Batches,
    as_batches,
    call,
    calls_recorded,
    device_of,
    named_tensors,
)
from ptq.running.paging import is_paged
from ptq.running.patching import inference
from ptq.running.signature import record_signature
from ptq.running.spool import Spool, raw_bytes
from ptq.sources.provenance import provenance_of

UNREACHED = "calibration never called it (its weight may be used directly)"


def quantize(model: Model, batches: Batches, recipe: RecipeLike = "fp8-mi300") -> Model:
    """Calibrate on `batches` and swap in quantized layers. Returns the same model, in QDQ mode.

    `batches` is an iterable of tensors, of tuples or lists (positional arguments), or of mappings
    (keyword arguments); or else a function that takes the model and runs it, and may be called
    more than once. `recipe` is a built-in name, a YAML file, a dict or a `Recipe`.

    If this raises, the model is as it was.
    """
    quantize_together(model, batches, Recipe.load(recipe), Team(), None)
    return model


def quantize_together(
    model: nn.Module, batches: Batches, recipe: Recipe, team: Team, journal: Journal | None
) -> None:
    """Every rank passes the same batches. Rank 0 has the journal, and gets the result."""
    with inference(model):
        experts = unstacked(model)
    with swapped(model, float_originals(model)), warnings_kept() as told:
        provenance = provenance_of(model)
        with swapped(model, experts):
            _quantize(model, batches, recipe, provenance, team, journal)
    amend_record(model, warnings=tuple(told), unstacked_experts=settle(model, experts))


def _quantize(
    model: nn.Module,
    batches: Batches,
    recipe: Recipe,
    provenance: Provenance,
    team: Team,
    journal: Journal | None,
) -> None:
    with inference(model), ExitStack() as stack:
        candidates, skipped = select_layers(model, recipe)
        check_weights([] if is_paged(model) else candidates)  # else each block checks its own
        data, calls, digest = _replayable(model, batches, team, stack)
        run = {
            "model": [provenance.fingerprint, provenance.dtype, _settings_of(model)],
            "data": digest,
            "recipe": recipe.model_dump_json(),
            "machine": [device_of(model).type, team.size, ptq.__version__],
        }
        if any(other != run for other in team.gather(run)):
            raise PtqError("the ranks differ in their model, data, recipe or version of ptq")
        if journal:
            journal.begin(run)
        first = partial(_first_call, model, data, calls)
        with norms_merged(model, candidates, lambda: call(model, first())) as norms:
            stages = partial(finished_block, model, team, journal)
            blocks = over_blocks(model, data, candidates, stages, first, team, journal)
            if team.rank:
                return
            folded = Folded.merged(block.folded for block in blocks)
            folded.check(lambda: call(model, first()))

    solved = {name: layer for block in blocks for name, layer in block.layers.items()}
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


def _settings_of(model: nn.Module) -> str:
    """What the fingerprint of its parameters leaves out: its modules, config and buffers."""
    describe = getattr(getattr(model, "config", None), "to_json_string", str)
    digest = hashlib.sha256(f"{[type(m).__name__ for m in model.modules()]}{describe()}".encode())
    for buffer in model.buffers():
        digest.update(raw_bytes(buffer))
    return digest.hexdigest()


def _replayable(
    model: nn.Module, batches: Batches, team: Team, stack: ExitStack
) -> tuple[Spool | Callable[[Any], Any], list[Batch], str]:
    """This rank's share in a form that can run again; a list that has, or will get, the first
    batch of all; and a digest of them all."""
    if callable(batches):
        return batches, stack.enter_context(calls_recorded(model, most=1)), ""
    spool, first, digest = stack.enter_context(closing(Spool())), list[Batch](), hashlib.sha256()
    for index, batch in enumerate(as_batches(batches)):
        for name, tensor in named_tensors(batch).items():
            digest.update(f"{name}{tensor.shape}".encode() + raw_bytes(tensor))
        if index % team.size == team.rank:
            spool.append(batch)
        first = first or [batch if team.rank else spool[0]]
    if not first:
        raise PtqError("there is no calibration data: batches is empty")
    return spool, first, digest.hexdigest()


def _first_call(model: nn.Module, data: Any, calls: list[Batch]) -> Batch:
    if not calls:
        data(model)
    if not calls:
        raise PtqError(
            "a fold is proven on a call of the model, and the function only calls its parts. "
            "Quantize a part, or set smoothing.fold and fold_batchnorm to false."
        )
    return calls[0]
