"""`quantize`: choose the layers, run the loop over blocks, and swap the results in."""

import hashlib
from contextlib import ExitStack
from functools import partial

from torch import nn

import ptq
from ptq.calibrate.batchnorm import norms_merged
from ptq.calibrate.blocks import over_blocks
from ptq.calibrate.calls import replayable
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
    Batches,
    device_of,
)
from ptq.running.paging import is_paged
from ptq.running.patching import full_precision, inference
from ptq.running.spool import raw_bytes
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
    with inference(model), full_precision():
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
    with inference(model), full_precision(), ExitStack() as stack:
        candidates, skipped = select_layers(model, recipe)
        check_weights([] if is_paged(model) else candidates)  # else each block checks its own
        folds = any(c.settings.smoothing.fold or c.settings.fold_batchnorm for c in candidates)
        calls = stack.enter_context(replayable(model, batches, team, folds))
        run = {
            "model": [provenance.fingerprint, provenance.dtype, _settings_of(model)],
            "data": calls.digest.hexdigest(),
            "recipe": recipe.model_dump_json(),
            "machine": [device_of(model).type, team.size, ptq.__version__],
        }
        if any(other != run for other in team.gather(run)):
            raise PtqError("the ranks differ in their model, data, recipe or version of ptq")
        if journal:
            journal.begin(run)
        with norms_merged(model, candidates, calls, team) as norms:
            stages = partial(finished_block, model, team, journal)
            blocks = over_blocks(model, calls, candidates, stages, team, journal)
            folded = Folded.merged(block.folded for block in blocks)
            # A streamed model would be read from disk twice more for each batch.
            folded.check((lambda: [calls.run_first]) if is_paged(model) else calls.runs, team)
            if team.rank:
                return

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
        signature=calls.signature(),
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
