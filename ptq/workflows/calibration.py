"""`ptq calibrate`."""

import math
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import nn

from ptq.calibrate import quantize
from ptq.checkpoint import check_destination, save
from ptq.diagnosis import inputs_measured
from ptq.errors import PtqError, warn, warnings_kept
from ptq.evaluation import Evaluation, evaluate, far_from_float
from ptq.layers import quant_layers
from ptq.layers.records import amend_record, record_of
from ptq.progress import log
from ptq.recipe import Recipe
from ptq.running.patching import twin_of
from ptq.sources.data import Samples, check_data, read_samples
from ptq.sources.diffusion import is_denoiser
from ptq.sources.models import ModelOptions, load_float_model
from ptq.sources.provenance import size_in_bytes
from ptq.sources.sampling import DataOptions
from ptq.workflows.inspection import coverage, folding
from ptq.workflows.opening import processor_loader

HELD_OUT = 8


def calibrate(
    options: ModelOptions, data: DataOptions, recipe: Recipe, out: Path
) -> dict[str, Any]:
    with warnings_kept() as told:
        model = open_float_model(options, data, out)
        held_out = 1 if is_denoiser(model) else HELD_OUT  # a prompt is dozens of calls
        processor, used, held = split_samples(model, options, data, held_out, share=8)
        reference = twin_of(model)
        quantize(model, used.batches(reference), recipe)
        distance = _measure(model, reference, held)
    amend_record(model, warnings=tuple(told))
    counts = {"samples": len(used), "tokens": used.tokens()}
    return (
        finish(model, processor, options, out)
        | counts
        | {"distance": distance and asdict(distance)}
    )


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
