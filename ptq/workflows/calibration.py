"""`ptq calibrate`."""

import math
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import nn

from ptq.calibrate import quantize
from ptq.checkpoint import check_destination, save
from ptq.errors import PtqError, warn
from ptq.evaluation import Evaluation, evaluate
from ptq.layers import quant_layers
from ptq.layers.records import attach_record, record_of
from ptq.progress import log
from ptq.recipe import Recipe
from ptq.running.patching import twin_of
from ptq.sources.data import Samples, check_data, read_samples
from ptq.sources.models import ModelOptions, load_float_model
from ptq.sources.provenance import size_in_bytes
from ptq.sources.sampling import DataOptions
from ptq.workflows.inspection import coverage, folding
from ptq.workflows.opening import processor_loader

HELD_OUT = 8
LARGE_KL = 0.1
LOW_SQNR_DB = 15.0


def calibrate(
    options: ModelOptions, data: DataOptions, recipe: Recipe, out: Path
) -> dict[str, Any]:
    model = open_float_model(options, data, out)
    processor, used, held = split_samples(model, options, data, HELD_OUT, share=8)
    reference = twin_of(model)
    quantize(model, used.batches(model), recipe)
    distance = None
    if len(held):
        distance = evaluate(model, reference, held.batches(reference))
        _warn_if_far(distance)
    else:
        warn("there is no sample to spare, so the distance from float was not measured")
    return finish(model, processor, options, out) | {
        "samples": len(used),
        "tokens": used.tokens(),
        "distance": distance and asdict(distance),
    }


def open_float_model(options: ModelOptions, data: DataOptions, out: Path) -> nn.Module:
    """Load the model, unless the work would fail later over a path."""
    check_destination(out)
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
) -> tuple[Any, Samples, Samples]:
    """The model's processor if it has one, and the samples to use and to hold out.

    The held-out samples come on top of --samples. If that leaves none, or with `insist` too few,
    one in `share` of what there is is held out.
    """
    loader = processor_loader(model, getattr(model, "name_or_path", None), options)
    samples = read_samples(model, loader, data, data.samples + held_out)
    count = data.samples
    spare = min(held_out, math.ceil((len(samples) - 1) / share))
    if len(samples) <= count or (insist and len(samples) - spare < count):
        count = len(samples) - spare
        tokens = f" ({samples[:count].tokens():,} tokens)" if samples.tokens() else ""
        warn(
            f"{data.data} has {len(samples)} samples, and --samples is {data.samples}: "
            f"calibrating on {count}{tokens} and holding out {len(samples) - count}"
        )
    processor = None
    with suppress(PtqError):  # the data did not need one
        processor = loader()
    return processor, samples[:count], samples[count:]


def finish(model: nn.Module, processor: Any, options: ModelOptions, out: Path) -> dict[str, Any]:
    """Save the model, and summarise it."""
    record = record_of(model)
    if options.names_function:
        provenance = record.provenance.model_copy(update={"source": None, "from_function": True})
        attach_record(model, record.model_copy(update={"provenance": provenance}))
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


def _warn_if_far(distance: Evaluation) -> None:
    # Written with `not`, so that NaN warns too.
    if distance.kl is not None and not distance.kl <= LARGE_KL:
        measured = f"KL {distance.kl:.3g}, above {LARGE_KL}"
    elif distance.sqnr_db is not None and not distance.sqnr_db >= LOW_SQNR_DB:
        measured = f"SQNR {distance.sqnr_db:.1f} dB, below {LOW_SQNR_DB:g}"
    else:
        return
    warn(
        f"the quantized model is far from float ({measured}). Check it on your task before you "
        "deploy it, or try more samples, a -best recipe, or ptq tune."
    )
