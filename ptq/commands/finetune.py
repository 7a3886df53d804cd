"""`ptq finetune`: train a checkpoint towards its float model."""

from dataclasses import asdict
from typing import Annotated

from typer import Option

from ptq.commands import options as o
from ptq.commands import tables
from ptq.commands.harness import Result
from ptq.outputs import CHECKPOINT, Output

_HELD_OUT_WINDOWS, _HELD_OUT_SAMPLES = 8, 128


def text(result: Result) -> str:
    kept = ["the weights rounded again"] * result["rerounded"]
    kept += [f"step {result['best_step']} of {result['train_steps']}"] * bool(result["best_step"])
    return tables.table(
        [
            ["Trained on", f"{result['samples']} samples"],
            ["Before", tables.distance(result["before"])],
            ["After", tables.distance(result["after"])],
            ["Kept", ", then ".join(kept) or "the model as it was"],
            ["Checkpoint", result["checkpoint"]],
        ]
    )


@o.command(text, o.OPTIONAL_MODEL, o.DATA)
def main(
    shared: o.Shared,
    folder: o.Checkpoint,
    out: o.NewCheckpoint,
    train_steps: Annotated[int, Option(help="Each takes one batch", min=1)] = 100,
    learning_rate: Annotated[
        float | None, Option(help="Default: 0.05 to 0.5, by the distance from float")
    ] = None,
    held_out: o.HeldOut = None,
    logits: o.Logits = None,
    overwrite: o.Overwrite = False,
) -> Result:
    """Train a checkpoint towards its float model, and keep the best result on held-out data."""
    from ptq.calibrate.held_out import split_samples
    from ptq.calibrate.refine.distillation import check_schedule, finetune
    from ptq.commands import opening, results
    from ptq.data.samples import check_data
    from ptq.models import diffusion, hugging_face

    options, data = shared.model, shared.data
    check_schedule(train_steps, learning_rate)
    check_data(data.data)
    # The checkpoint itself may be replaced, as `finetune DIR --out DIR` asks for just that.
    in_place = out.resolve() == folder.resolve()
    inputs = opening.input_files(options, data, None if in_place else folder)
    output = Output(out, CHECKPOINT, overwrite).checked(inputs)
    reference = opening.open_reference(folder, options)
    model = opening.open_pair(folder, options, reference)
    usual = _HELD_OUT_WINDOWS if hugging_face.is_causal_language_model(model) else _HELD_OUT_SAMPLES
    count = held_out or (1 if diffusion.is_denoiser(model) else usual)
    read = opening.sample_reader(reference, options, data, folder)
    split = split_samples(read, data, count, share=4, insist=True, work="training")
    result = finetune(
        model,
        reference,
        split.used.batches(reference),
        held_out=split.held_out.scored_batches(reference),
        steps=train_steps,
        learning_rate=learning_rate,
        logits=logits,
        seed=data.seed,
    )
    saved = results.saved(model, options, output) | split.counts()
    return saved | {"train_steps": train_steps} | asdict(result)
