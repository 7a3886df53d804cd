"""`quantize`: choose the layers, run the loop over blocks, and swap the results in."""

import hashlib
from collections.abc import Iterable
from contextlib import ExitStack

from torch import nn

from ptq.calibrate.observe.cache import calibrate_cache
from ptq.calibrate.observe.observing import with_own_masks
from ptq.calibrate.selection import Selection, nothing_to_quantize, refuse_unfit, select_layers
from ptq.calibrate.solve.embeddings import quantized_embeddings
from ptq.calibrate.stages import calibrate_blocks, check_weights
from ptq.calibrate.transform.batchnorm import norms_merged
from ptq.calibrate.transform.planning import Folded
from ptq.calibrate.transform.proof import apply
from ptq.calibrate.walk.blocks import Block, over_blocks
from ptq.calibrate.walk.calls import Calls
from ptq.calibrate.walk.journal import Journal
from ptq.calibrate.walk.ranks import ALONE, ProcessGroup
from ptq.calibrate.walk.results import BlockResult
from ptq.errors import PtqError, listing, warn, warnings_kept
from ptq.execution.batches import Batches, device_of
from ptq.execution.paging import is_paged
from ptq.execution.patching import inference
from ptq.execution.precision import full_precision, without_autocast
from ptq.execution.spool import raw_bytes
from ptq.layers import swap_layers
from ptq.layers.experts import settle, unstacked
from ptq.layers.records import ModelRecord, amend_record, attach_record
from ptq.layers.swap import Model, float_originals, swapped
from ptq.measure.routed import RoutedSequences
from ptq.models import kv_cache
from ptq.models.provenance import fingerprint, provenance_of
from ptq.models.rewriting import watch_weights
from ptq.recipe import Recipe, RecipeLike
from ptq.version import __version__

UNREACHED = "calibration never called it (its weight may be used directly)"


def quantize(model: Model, batches: Batches, recipe: RecipeLike = "fp8-mi300") -> Model:
    """Calibrate on `batches` and swap in quantized layers. Returns the same model, in QDQ mode.

    `batches` is an iterable of tensors, of tuples or lists (positional arguments), of mappings
    (keyword arguments) or of (input, label) pairs; or else a function that takes the model and runs
    it, and may be called more than once. `recipe` is a built-in name, a YAML file, a dict or a
    `Recipe`.

    If this raises, the model is as it was.
    """
    quantize_together(model, batches, Recipe.load(recipe))
    return model


@without_autocast()
def quantize_together(
    model: nn.Module,
    batches: Batches,
    recipe: Recipe,
    ranks: ProcessGroup = ALONE,
    journal: Journal | None = None,
    is_trial: bool = False,
) -> None:
    """Quantize one model across all ranks. Each must pass the same batches.

    Only rank 0 has the journal. If the model is streamed, only that rank's ends up quantized.
    `is_trial` says that the model will never be saved, so its weights need no fingerprint.
    """
    experts = unstacked(model)
    with swapped(model, float_originals(model)), warnings_kept() as messages:
        refuse_unfit(model)
        provenance, weights = provenance_of(model), list(model.parameters())
        with swapped(model, experts):
            selection = select_layers(model, recipe)
            hashed = {} if is_trial else {"fingerprint": fingerprint(weights)}
            provenance = provenance.model_copy(update=hashed)
            keys = recipe.model_dump(mode="json")
            record = ModelRecord(recipe=keys, provenance=provenance)
            _quantize(model, batches, selection, recipe, record, ranks, journal)
    amend_record(model, warnings=tuple(messages), unstacked_experts=settle(model, experts))


def _quantize(
    model: nn.Module,
    batches: Batches,
    selection: Selection,
    recipe: Recipe,
    record: ModelRecord,
    ranks: ProcessGroup,
    journal: Journal | None,
) -> None:
    """Calibrate the selection, and swap it in. `record` is completed and attached."""
    candidates = selection.layers
    check_weights([] if is_paged(model) else candidates)  # else each block checks its own
    settings, steps = [layer.settings for layer in candidates], recipe.block_tuning_steps
    folds = any(s.smoothing.fold or s.smoothing.fold_rotation or s.fold_batchnorm for s in settings)
    drift = steps > 0 or any(each.weights.sequential for each in settings)
    digest = hashlib.sha256() if journal or ranks.size > 1 else None
    all_tokens, cache = recipe.expert_tokens == "all", recipe.kv_cache
    if cache:
        kv_cache.require_attentions(model)
    sequences = RoutedSequences(model, (layer.module for layer in candidates), all_tokens)

    refuse_if_rewritten = watch_weights(model, (layer.module for layer in candidates))

    def loop(blocks: Iterable[Block]) -> list[BlockResult]:
        masked = (with_own_masks(block, sequences) for block in blocks)
        return calibrate_blocks(model, ranks, journal, masked, drift, steps)

    with inference(model), full_precision(), ExitStack() as stack:
        # Match masks to layers as the batches are read, since later the blocks are stubbed.
        calls = Calls(
            model, batches, ranks, bool(folds or cache or steps), digest, on_read=sequences.masks_in
        )
        stack.callback(calls.spool.close)
        if digest:  # to compare with the other ranks' runs, or with an interrupted one
            run = {
                "model": [
                    record.provenance.fingerprint,
                    record.provenance.dtype,
                    _settings_of(model),
                ],
                "data": digest.hexdigest(),
                "recipe": record.recipe,
                "machine": [device_of(model).type, ranks.size, __version__],
            }
            if any(other != run for other in ranks.gather(run)):
                raise PtqError("the ranks differ in their model, data, recipe or version of ptq")
            if journal:
                journal.begin(run)
        with norms_merged(model, candidates, calls, ranks) as norms:
            results = over_blocks(loop, calls, candidates, ranks, journal, drift)
            folded = Folded.merged(result.folded for result in results)
            # Check a streamed model on the first batch only: each batch reads it from disk twice.
            folded.check(
                model, (lambda: [calls.run_first]) if is_paged(model) else calls.runs, ranks
            )
            cache_scales = calibrate_cache(cache, calls, folded, ranks) if cache else {}
        refuse_if_rewritten(calls.run_first)
    if ranks.rank and is_paged(model):
        return

    solved = {name: layer for result in results for name, layer in result.layers.items()}
    unreached = [layer.skipped(UNREACHED) for layer in candidates if layer.name not in solved]
    if not solved:
        raise nothing_to_quantize(unreached)
    if unreached:
        names = listing([layer.name for layer in unreached])
        if not all_tokens and any(c.routed and c.name not in solved for c in candidates):
            names += ". To calibrate every expert, set expert_tokens: all in the recipe."
        warn(f"calibration gave no input to these layers, so they stay in float: {names}")
    merged = tuple(name for name, module in model.named_modules() if module in norms)
    layers = {c.module: solved[c.name] for c in candidates if c.name in solved}
    tables = [table for table in selection.tables if not table.head or table.head.name in solved]
    for table in selection.tables:
        if table.head and table.head.name not in solved:
            unreached += table.skipped(
                f"its weight is tied to {table.head.name}, which stays in float"
            )
    embeddings = quantized_embeddings(tables, layers)
    apply(folded.edits)
    swap_layers(model, layers | embeddings | {norm: nn.Identity() for norm in norms})
    attach_record(model, record)
    if cache:
        kv_cache.quantize_caches(model, cache, cache_scales)
    skipped = (*selection.skipped, *unreached)
    amend_record(model, skipped=skipped, folded_norms=merged, signature=calls.signature())


def _settings_of(model: nn.Module) -> str:
    """A hash of what the parameters' fingerprint leaves out: module types, config and buffers."""
    describe = getattr(getattr(model, "config", None), "to_json_string", str)
    digest = hashlib.sha256(f"{[type(m).__name__ for m in model.modules()]}{describe()}".encode())
    for buffer in model.buffers():
        digest.update(raw_bytes(buffer))
    return digest.hexdigest()
