"""`ptq eval`, `ptq tune` and `ptq finetune`."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from torch import nn

from ptq.checkpoint import check_destination
from ptq.checkpoint.manifest import read_manifest
from ptq.checkpoint.writing import RECIPE_FILE
from ptq.errors import PtqError
from ptq.evaluation import evaluate
from ptq.recipe import Recipe
from ptq.running.batches import float_dtype_of
from ptq.sources.data import check_data, read_samples
from ptq.sources.diffusion import is_denoiser
from ptq.sources.hugging_face import is_causal_language_model
from ptq.sources.models import ModelOptions
from ptq.sources.sampling import DataOptions
from ptq.training import finetune
from ptq.training.distillation import check_schedule
from ptq.tuning import tune
from ptq.tuning.budget import check_budget
from ptq.workflows.calibration import HELD_OUT, finish, open_float_model, split_samples
from ptq.workflows.opening import input_files, open_checkpoint, open_reference, processor_loader

# A window of text is hundreds of predictions, and a classifier's sample is one.
HELD_OUT_WINDOWS, HELD_OUT_SAMPLES = 24, 384


def evaluate_checkpoint(
    folder: Path, onnx: Path | None, options: ModelOptions, data: DataOptions, logits: str | None
) -> dict[str, Any]:
    check_data(data.data)
    if onnx is not None and not onnx.expanduser().is_file():
        raise PtqError(f"the ONNX file {onnx} does not exist")
    reference = open_reference(folder, options)
    model = onnx or _open_beside(reference, folder, options)
    processor = processor_loader(reference, str(folder), options)
    samples = read_samples(reference, processor, replace(data, labelled=True), data.samples)
    evaluation = evaluate(model, reference, samples.batches(reference), logits=logits)
    where = {"checkpoint": str(folder), "onnx": onnx and str(onnx), "tokens": samples.tokens()}
    return where | asdict(evaluation)


def tune_model(
    options: ModelOptions,
    data: DataOptions,
    recipe: Recipe,
    out: Path,
    *,
    max_kl: float | None,
    max_drop: float | None,
    held_out: int | None,
    logits: str | None,
) -> dict[str, Any]:
    check_budget(max_kl, max_drop)
    check_destination(out, input_files(options, data))
    model = open_float_model(options, data)
    count = held_out or (HELD_OUT_WINDOWS if is_causal_language_model(model) else HELD_OUT_SAMPLES)
    data = replace(data, labelled=max_drop is not None)
    processor, used, held = split_samples(model, options, data, count, share=2, insist=True)
    held = replace(held, batch_size=max(1, min(held.batch_size, len(held) // 3)))
    budget: dict[str, Any] = {"max_kl": max_kl, "max_drop": max_drop}
    batches = used.batches(model)
    tuning = tune(model, batches, recipe, held_out=held.batches(model), logits=logits, **budget)
    fields = {key: value for key, value in asdict(tuning).items() if key != "recipe"}
    saved = finish(model, processor, options, out) | {"samples": len(used), "tokens": used.tokens()}
    return saved | budget | fields | {"recipe_file": str(out / RECIPE_FILE)}


def finetune_checkpoint(
    folder: Path,
    out: Path,
    options: ModelOptions,
    data: DataOptions,
    *,
    train_steps: int,
    learning_rate: float | None,
    held_out: int | None,
    logits: str | None,
) -> dict[str, Any]:
    check_schedule(train_steps, learning_rate)
    check_data(data.data)
    check_destination(out, input_files(options, data))
    reference = open_reference(folder, options)
    model = _open_beside(reference, folder, options)
    count = HELD_OUT if is_causal_language_model(model) else HELD_OUT_SAMPLES // 3
    count = held_out or (1 if is_denoiser(model) else count)
    processor, used, held = split_samples(
        reference, options, data, count, share=4, insist=True, checkpoint=folder
    )
    result = finetune(
        model,
        reference,
        used.batches(reference),
        held_out=held.batches(reference),
        steps=train_steps,
        learning_rate=learning_rate,
        logits=logits,
        seed=data.seed,
    )
    saved = finish(model, processor, options, out) | {"samples": len(used), "tokens": used.tokens()}
    return saved | {"train_steps": train_steps} | asdict(result)


def _open_beside(reference: nn.Module, folder: Path, options: ModelOptions) -> nn.Module:
    rebuilds = read_manifest(folder).architecture is not None
    model = open_checkpoint(folder, replace(options, model=None) if rebuilds else options)
    return model.to(float_dtype_of(reference))
