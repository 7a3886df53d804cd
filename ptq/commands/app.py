"""The commands and their arguments."""

import json
import re
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer

import ptq
from ptq.commands import options as o
from ptq.commands import text
from ptq.commands.harness import Result, report
from ptq.errors import PtqError

DEFAULT_RECIPE = "fp8-mi300"
# The checks need coverage, not statistics, and run the model some ten times for each sample.
CHECK_SAMPLES = 8

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _version(asked: bool) -> None:
    if asked:
        print(f"ptq {ptq.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version", callback=_version, is_eager=True)
    ] = False,
) -> None:
    """Quantize a trained PyTorch model to FP8 or INT8, and export it with proof of equivalence."""


def _model_options(given: dict[str, Any]) -> Any:
    from ptq.sources.models import ModelOptions

    keys = ("model", "device", "dtype", "trust_remote_code", "low_memory")
    return ModelOptions(**{key: given[key] for key in keys if key in given})


def _data_options(given: dict[str, Any]) -> Any:
    from ptq.sources.sampling import DataOptions

    if given["data"] is None:
        return None
    keys = ("data", "samples", "seq_len", "batch_size", "column", "seed", "steps")
    shuffle, labels = not given["no_shuffle"], given.get("label_column")
    return DataOptions(**{key: given[key] for key in keys}, shuffle=shuffle, label_column=labels)


def _default_out(model: str, recipe: str) -> Path:
    return Path("out", re.sub(r"[^\w.-]+", "-", f"{Path(model).name}-{Path(recipe).stem}"))


@app.command("calibrate")
def _calibrate(
    context: typer.Context,
    model: o.Model,
    data: o.Data,
    recipe: o.RecipeName = DEFAULT_RECIPE,
    changes: o.Changes = None,
    out: o.Out = None,
    samples: o.Samples = 128,
    seq_len: o.SeqLen = None,
    batch_size: o.BatchSize = None,
    column: o.Column = None,
    seed: o.Seed = 0,
    no_shuffle: o.NoShuffle = False,
    steps: o.Steps = None,
    device: o.Device = None,
    dtype: o.Dtype = None,
    trust_remote_code: o.Trust = False,
    low_memory: o.LowMemory = False,
    as_json: o.Json = False,
) -> None:
    """Calibrate a model on some data, quantize it, and write a checkpoint."""

    def work() -> Result:
        resolved = ptq.Recipe.load(recipe, changes or ())
        from ptq.workflows.calibration import calibrate

        given, folder = context.params, out or _default_out(model, recipe)
        return calibrate(_model_options(given), _data_options(given), resolved, folder.expanduser())

    from ptq.progress import launched_rank

    if launched_rank():  # only rank 0 speaks, unless another fails
        with warnings.catch_warnings(action="ignore"):
            work()
    else:
        report(work, text.calibration, as_json)


@app.command("export")
def _export(
    context: typer.Context,
    folder: o.Checkpoint,
    out: Annotated[Path, typer.Option(help="The file or folder to write", metavar="PATH")],
    format: Annotated[
        str, typer.Option(help="onnx, compressed-tensors, quant-params or comfyui")
    ] = "onnx",
    target: Annotated[
        str | None, typer.Option(help="For ONNX: onnxruntime (default), iree, migraphx or tensorrt")
    ] = None,
    shapes: Annotated[
        list[str] | None,
        typer.Option(
            "--shape",
            help="For ONNX: an input's axes, as in input_ids=1,128. A word makes an axis dynamic",
            metavar="NAME=AXES",
        ),
    ] = None,
    with_past: Annotated[
        bool, typer.Option("--with-past", help="For ONNX: take and return past keys and values")
    ] = False,
    kv_cache: Annotated[
        bool,
        typer.Option("--kv-cache", help="For compressed-tensors: scale an FP8 cache on --data"),
    ] = False,
    data: o.OptionalData = None,
    samples: o.Samples = CHECK_SAMPLES,
    seq_len: o.SeqLen = None,
    batch_size: o.BatchSize = None,
    column: o.Column = None,
    seed: o.Seed = 0,
    no_shuffle: o.NoShuffle = False,
    steps: o.Steps = None,
    model: o.OptionalModel = None,
    device: o.Device = None,
    dtype: o.Dtype = None,
    trust_remote_code: o.Trust = False,
    low_memory: o.LowMemory = False,
    as_json: o.Json = False,
) -> None:
    """Export a checkpoint for a runtime. The result appears only if it verifies."""

    def work() -> Result:
        from ptq.workflows.deployment import ExportOptions, export_checkpoint

        asked = ExportOptions(format, target, with_past, kv_cache, shapes or ())
        sources = _model_options(context.params), _data_options(context.params)
        return export_checkpoint(folder.expanduser(), out.expanduser(), asked, *sources, seed)

    report(work, text.export, as_json)


@app.command("verify")
def _verify(
    context: typer.Context,
    folder: o.Checkpoint,
    onnx: o.Onnx = None,
    provider: Annotated[
        str | None, typer.Option(help="ONNX Runtime's execution provider. Default: cpu")
    ] = None,
    data: o.OptionalData = None,
    samples: o.Samples = CHECK_SAMPLES,
    seq_len: o.SeqLen = None,
    batch_size: o.BatchSize = None,
    column: o.Column = None,
    seed: o.Seed = 0,
    no_shuffle: o.NoShuffle = False,
    steps: o.Steps = None,
    model: o.OptionalModel = None,
    device: o.Device = None,
    dtype: o.Dtype = None,
    trust_remote_code: o.Trust = False,
    low_memory: o.LowMemory = False,
    as_json: o.Json = False,
) -> None:
    """Check that QDQ, QOp and an ONNX export compute the same thing. Exits 1 if they do not."""

    def work() -> Result:
        from ptq.workflows.deployment import verify_checkpoint

        sources = _model_options(context.params), _data_options(context.params)
        return verify_checkpoint(folder.expanduser(), onnx, provider, *sources, seed)

    report(work, text.verdict, as_json)


@app.command("import")
def _import(
    context: typer.Context,
    source: Annotated[
        Path, typer.Argument(metavar="QUANT_PARAMS_DIR", help="Its folder, or the JSON file")
    ],
    model: o.Model,
    out: Annotated[Path, typer.Option(help="The checkpoint to write", metavar="DIR")],
    skip_unsupported: Annotated[
        bool, typer.Option("--skip-unsupported", help="Leave in float what ptq cannot honour")
    ] = False,
    data: Annotated[
        str | None, typer.Option(help="Example inputs, whose shapes are recorded for export")
    ] = None,
    column: o.Column = None,
    device: o.Device = None,
    dtype: o.Dtype = None,
    trust_remote_code: o.Trust = False,
    as_json: o.Json = False,
) -> None:
    """Make a checkpoint from quant_params.json and params.safetensors."""

    def work() -> Result:
        from ptq.sources.sampling import DataOptions
        from ptq.workflows.deployment import import_checkpoint

        example = None if data is None else DataOptions(data, column=column, shuffle=False)
        options = _model_options(context.params)
        return import_checkpoint(source, out.expanduser(), options, example, skip_unsupported)

    report(work, text.imported, as_json)


@app.command("eval")
def _eval(
    context: typer.Context,
    folder: o.Checkpoint,
    data: o.Data,
    onnx: o.Onnx = None,
    samples: o.Samples = 128,
    seq_len: o.SeqLen = None,
    batch_size: o.BatchSize = None,
    column: o.Column = None,
    label_column: o.LabelColumn = None,
    seed: o.Seed = 0,
    no_shuffle: o.NoShuffle = False,
    steps: o.Steps = None,
    model: o.OptionalModel = None,
    logits: o.Logits = None,
    device: o.Device = None,
    dtype: o.Dtype = None,
    trust_remote_code: o.Trust = False,
    as_json: o.Json = False,
) -> None:
    """Compare a checkpoint, or its ONNX export, with the float model."""

    def work() -> Result:
        from ptq.workflows.accuracy import evaluate_checkpoint

        sources = _model_options(context.params), _data_options(context.params)
        return evaluate_checkpoint(folder.expanduser(), onnx, *sources, logits)

    report(work, text.evaluation, as_json)


@app.command("tune")
def _tune(
    context: typer.Context,
    model: o.Model,
    data: o.Data,
    max_kl: Annotated[float | None, typer.Option(help="The budget, as KL from float")] = None,
    max_drop: Annotated[
        float | None, typer.Option(help="Or as a fraction of float's accuracy or perplexity")
    ] = None,
    recipe: o.RecipeName = DEFAULT_RECIPE,
    changes: o.Changes = None,
    out: o.Out = None,
    samples: o.Samples = 128,
    held_out: o.HeldOut = None,
    seq_len: o.SeqLen = None,
    batch_size: o.BatchSize = None,
    column: o.Column = None,
    label_column: o.LabelColumn = None,
    seed: o.Seed = 0,
    no_shuffle: o.NoShuffle = False,
    steps: o.Steps = None,
    logits: o.Logits = None,
    device: o.Device = None,
    dtype: o.Dtype = None,
    trust_remote_code: o.Trust = False,
    as_json: o.Json = False,
) -> None:
    """Move the fewest weights to dynamic scales or float that meet a budget. Exits 1 if none do."""

    def work() -> Result:
        resolved = ptq.Recipe.load(recipe, changes or ())
        from ptq.workflows.accuracy import tune_model

        given = context.params
        folder = (out or _default_out(model, f"{Path(recipe).stem}-tuned.yaml")).expanduser()
        asked = {key: given[key] for key in ("max_kl", "max_drop", "held_out", "logits")}
        return tune_model(_model_options(given), _data_options(given), resolved, folder, **asked)

    report(work, text.tuning, as_json)


@app.command("finetune")
def _finetune(
    context: typer.Context,
    folder: o.Checkpoint,
    data: o.Data,
    out: Annotated[Path, typer.Option(help="The checkpoint to write", metavar="DIR")],
    train_steps: Annotated[int, typer.Option(help="Each takes one batch", min=1)] = 100,
    learning_rate: Annotated[
        float | None, typer.Option(help="Default: 0.05 to 0.5, by the distance from float")
    ] = None,
    samples: o.Samples = 128,
    held_out: o.HeldOut = None,
    seq_len: o.SeqLen = None,
    batch_size: o.BatchSize = None,
    column: o.Column = None,
    seed: o.Seed = 0,
    no_shuffle: o.NoShuffle = False,
    steps: o.Steps = None,
    model: o.OptionalModel = None,
    logits: o.Logits = None,
    device: o.Device = None,
    dtype: o.Dtype = None,
    trust_remote_code: o.Trust = False,
    as_json: o.Json = False,
) -> None:
    """Train a checkpoint towards its float model, and keep the best result on held-out data."""

    def work() -> Result:
        from ptq.workflows.accuracy import finetune_checkpoint

        given = context.params
        asked = {key: given[key] for key in ("train_steps", "learning_rate", "held_out", "logits")}
        sources = _model_options(given), _data_options(given)
        return finetune_checkpoint(folder.expanduser(), out.expanduser(), *sources, **asked)

    report(work, text.finetuning, as_json)


@app.command("bench")
def _bench(
    context: typer.Context,
    folder: o.Checkpoint,
    batch_size: Annotated[
        list[int] | None, typer.Option(help="Repeat it for several. Default: 1 and 8", min=1)
    ] = None,
    seq_len: Annotated[
        int | None, typer.Option(help="Tokens in a prompt. Default: as calibrated", min=1)
    ] = None,
    no_compile: Annotated[bool, typer.Option("--no-compile", help="Time eager mode only")] = False,
    fast_accum: Annotated[
        bool, typer.Option("--fast-accum", help="Let FP8 hardware sum with fewer bits")
    ] = False,
    model: o.OptionalModel = None,
    device: o.Device = None,
    dtype: o.Dtype = None,
    trust_remote_code: o.Trust = False,
    as_json: o.Json = False,
) -> None:
    """Time a checkpoint in QOp against float on this machine, eager and compiled."""

    def work() -> Result:
        from ptq.workflows.benchmarking import bench_checkpoint

        path, options = folder.expanduser(), _model_options(context.params)
        sizes = batch_size or (1, 8)
        return bench_checkpoint(path, options, sizes, seq_len, not no_compile, fast_accum)

    report(work, text.bench, as_json)


@app.command("report")
def _report(
    context: typer.Context,
    folder: o.Checkpoint,
    onnx: o.Onnx = None,
    out: Annotated[
        Path | None, typer.Option(help="Default: DIR/report.html", metavar="FILE")
    ] = None,
    data: o.OptionalData = None,
    samples: o.Samples = CHECK_SAMPLES,
    seq_len: o.SeqLen = None,
    batch_size: o.BatchSize = None,
    column: o.Column = None,
    seed: o.Seed = 0,
    no_shuffle: o.NoShuffle = False,
    steps: o.Steps = None,
    model: o.OptionalModel = None,
    device: o.Device = None,
    dtype: o.Dtype = None,
    trust_remote_code: o.Trust = False,
    as_json: o.Json = False,
) -> None:
    """Write one HTML page that shows where accuracy went. Exits 1 if a check in it fails."""

    def work() -> Result:
        from ptq.workflows.deployment import report_checkpoint

        page = (out or folder / "report.html").expanduser()
        sources = _model_options(context.params), _data_options(context.params)
        return report_checkpoint(folder.expanduser(), page, onnx, *sources, seed)

    report(work, text.report, as_json)


@app.command("inspect")
def _inspect(
    context: typer.Context,
    folder: Annotated[
        Path | None, typer.Argument(metavar="DIR", help="A checkpoint folder")
    ] = None,
    model: o.OptionalModel = None,
    recipe: Annotated[
        str | None, typer.Option(help=f"With --model. Default: {DEFAULT_RECIPE}")
    ] = None,
    changes: o.Changes = None,
    device: o.Device = None,
    dtype: o.Dtype = None,
    trust_remote_code: o.Trust = False,
    as_json: o.Json = False,
) -> None:
    """List a checkpoint's layers, or what a recipe would do to a model."""

    def work() -> Result:
        if (folder is None) == (model is None) or (folder and (recipe or changes)):
            raise PtqError("inspect takes either a checkpoint folder, or --model with a recipe")
        from ptq.workflows.inspection import inspect_checkpoint, inspect_plan

        if folder is not None:
            return inspect_checkpoint(
                folder.expanduser(), _model_options(context.params).torch_device()
            )
        resolved = ptq.Recipe.load(recipe or DEFAULT_RECIPE, changes or ())
        return inspect_plan(_model_options(context.params), resolved)

    report(work, text.inspection, as_json)


@app.command("recipes")
def _recipes(
    name: Annotated[str | None, typer.Argument(help="A built-in recipe or a YAML file")] = None,
    changes: o.Changes = None,
    schema: Annotated[bool, typer.Option("--schema", help="Print the JSON Schema")] = False,
    as_json: o.Json = False,
) -> None:
    """List the built-in recipes, or print one with every key resolved."""
    from ptq.recipe import builtin_descriptions, json_schema

    if schema:
        print(json.dumps(json_schema(), indent=2))
    elif name is None and not changes:
        listed = [{"name": n, "description": d} for n, d in builtin_descriptions().items()]
        report(lambda: {"recipes": listed}, text.recipes, as_json)
    else:
        resolved = ptq.Recipe.load(name or DEFAULT_RECIPE, changes or ())
        report(lambda: {"recipe": resolved.model_dump(mode="json")}, text.recipe, as_json)
