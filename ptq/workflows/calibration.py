"""`ptq calibrate`."""

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from torch import nn

from ptq.calibrate.journal import Journal, journal_for
from ptq.calibrate.team import launched_team
from ptq.calibrate.whole_model import quantize_together
from ptq.checkpoint import check_destination, save
from ptq.diagnosis import inputs_measured
from ptq.errors import PtqError, warn, warnings_kept
from ptq.evaluation import Evaluation, evaluate, far_from_float
from ptq.layers import quant_layers
from ptq.layers.records import amend_record, record_of
from ptq.progress import log
from ptq.recipe import Recipe
from ptq.running.paging import is_paged
from ptq.running.patching import twin_of
from ptq.sources.data import Samples, check_data, read_samples
from ptq.sources.diffusion import is_denoiser
from ptq.sources.models import ModelOptions, load_float_model
from ptq.sources.provenance import size_in_bytes
from ptq.sources.sampling import DataOptions
from ptq.workflows.inspection import coverage, folding
from ptq.workflows.opening import input_files, processor_loader

HELD_OUT = 8
_WORTH_RESUMING = 60  # seconds


def calibrate(
    options: ModelOptions, data: DataOptions, recipe: Recipe, out: Path
) -> dict[str, Any]:
    options = replace(options, low_memory=options.low_memory or None)
    with ExitStack() as stack:
        told = stack.enter_context(warnings_kept())
        with launched_team(options.torch_device()) as team:
            if not team.rank:
                check_destination(out, input_files(options, data))
            journal = None if team.rank else stack.enter_context(journal_for(out))
            model = open_float_model(options, data)
            # A prompt is dozens of calls.
            held_out = 1 if is_denoiser(model) else min(HELD_OUT, data.samples)
            processor, used, held = split_samples(model, options, data, held_out, share=8)
            reference = twin_of(model)
            if journal:
                stack.enter_context(_cleared_unless_resumable(journal, is_paged(model)))
            quantize_together(model, used.batches(reference), recipe, team, journal)
        if team.rank:
            return {}
        distance = _measure(model, reference, held)
        amend_record(model, warnings=tuple(told))
        return finish(model, processor, options, out) | {
            "samples": len(used),
            "tokens": used.tokens(),
            "distance": distance and asdict(distance),
            "streamed": is_paged(model),
            "resumed": bool(journal and journal.resumed),
            "ranks": team.size,
        }


@contextmanager
def _cleared_unless_resumable(journal: Journal, streamed: bool) -> Iterator[None]:
    """A short run that fails leaves nothing behind. A kill leaves the journal in any case."""
    start = time.monotonic()
    try:
        yield
    except BaseException:
        worth_it = streamed or journal.resumed or time.monotonic() - start > _WORTH_RESUMING
        if not (worth_it and journal.has_results()):
            journal.clear()
        else:
            log.info(f"The finished blocks are kept in {journal.folder}")
        raise
    journal.clear()


def _measure(model: nn.Module, reference: nn.Module, held: Samples) -> Evaluation | None:
    if not len(held):
        warn("there is no sample to spare, so the distance from float was not measured")
        return None
    batches = list(held.batches(reference))
    with inputs_measured(model):
        distance = evaluate(model, reference, batches)
    amend_record(model, distance=distance.figures())
    if measured := far_from_float(distance.figures()):
        warn(
            f"the quantized model is far from float ({measured}). Check it on your task before "
            "you deploy it, or try more samples, a -best recipe, or ptq tune."
        )
    return distance


def open_float_model(options: ModelOptions, data: DataOptions) -> nn.Module:
    """Load the model, unless the work would fail later over a path."""
    check_data(data.data)
    log.info(f"Loading {options.model}")
    return load_float_model(options)


def split_samples(
    model: nn.Module,
    options: ModelOptions,
    data: DataOptions,
    held_out: int,
    share: int,
    insist: bool = False,
    checkpoint: Path | None = None,
) -> tuple[Any, Samples, Samples]:
    """The model's processor if it has one, and the samples to use and to hold out.

    The held-out samples come on top of --samples. If that leaves none, or with `insist` too few,
    one in `share` of what there is is held out.
    """
    source = getattr(model, "name_or_path", None) if checkpoint is None else str(checkpoint)
    loader = processor_loader(model, source, options)
    samples = read_samples(model, loader, data, data.samples + held_out)
    count = data.samples
    spare = min(held_out, math.ceil((len(samples) - 1) / share))
    if len(samples) <= count or (insist and len(samples) - spare < count):
        count = len(samples) - spare
        tokens = f" ({samples[:count].tokens():,} tokens)" if samples.tokens() else ""
        warn(
            f"{data.data} has {len(samples)} samples, and --samples is {data.samples}: "
            f"{'training' if checkpoint else 'calibrating'} on {count}{tokens} and holding out "
            f"{len(samples) - count}"
        )
    processor = None
    with suppress(PtqError):  # the data did not need one
        processor = None if is_denoiser(model) else loader()
    return processor, samples[:count], samples[count:]


def finish(model: nn.Module, processor: Any, options: ModelOptions, out: Path) -> dict[str, Any]:
    """Save the model, and summarise it."""
    record = record_of(model)
    if options.names_function:
        provenance = record.provenance.model_copy(update={"source": None, "from_function": True})
        amend_record(model, provenance=provenance)
    log.info(f"Writing {out}")
    save(model, out, processor=processor)
    layers = [layer.record for layer in quant_layers(model).values()]
    return {
        "checkpoint": str(out),
        **coverage([layer.geometry for layer in layers], record.skipped),
        "folding": folding(layers, record.folded_norms),
        "float_bytes": record.provenance.float_bytes,
        "quantized_bytes": size_in_bytes(model),
    }
