"""The options that several commands share, and `command`, which adds them to a function."""

import inspect
import re
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from ptq.commands.harness import Result, present
from ptq.errors import PtqError

if TYPE_CHECKING:
    from ptq.data.sampling import DataOptions
    from ptq.models.loading import ModelOptions

DEFAULT_RECIPE = "fp8-mi300"


def _option(help: str, *names: str, panel: str | None = None, **settings: Any) -> Any:
    return Option(*names, help=help, rich_help_panel=panel, **settings)


_MODEL = "A hub id, a folder, an .onnx file, or a function that builds the model: file.py:function"
_DATA = (
    "A file, folder or glob of text, CSV, TSV, JSON, Parquet, images, sound or tensors; "
    "or a data set's NAME:CONFIG:SPLIT"
)

Checkpoint = Annotated[Path, Argument(metavar="DIR", help="A checkpoint's folder or hub id")]
Overwrite = Annotated[
    bool, _option("Replace files in the way that ptq did not write. Never an input", "--overwrite")
]
Json = Annotated[bool, _option("Print the result as JSON", "--json")]
Onnx = Annotated[Path | None, _option("The checkpoint's ONNX export", metavar="FILE")]
Exported = Annotated[
    Path | None, _option("Its compressed-tensors or Optimum folder, or GGUF file", metavar="PATH")
]
Out = Annotated[
    Path | None, _option("The checkpoint to write. Default: out/MODEL-RECIPE", metavar="DIR")
]
RecipeName = Annotated[
    str | None,
    _option(f"A built-in recipe or a YAML file. Default: the target's, or {DEFAULT_RECIPE}"),
]
TargetName = Annotated[
    str | None,
    _option(
        "What will run the model: iree, migraphx, tensorrt, onnxruntime, vllm, llama.cpp, comfyui "
        "or sharktank"
    ),
]
Bits = Annotated[int | None, _option("8 or 4, for the weights. Default: 8")]
Changes = Annotated[
    list[str] | None,
    _option("Change a recipe key, as in smoothing.alpha=0.8", "--set", metavar="KEY=VALUE"),
]

Model = Annotated[str, _option(_MODEL, panel="Model")]
OptionalModel = Annotated[str | None, _option(_MODEL, panel="Model")]
Device = Annotated[str | None, _option("Default: a GPU if there is one, else cpu", panel="Model")]
Dtype = Annotated[str | None, _option("float32, float16 or bfloat16", panel="Model")]
LowMemory = Annotated[
    bool,
    _option(
        "Stream the weights from disk. Default: if they would not fit",
        "--low-memory",
        panel="Model",
    ),
]
Revision = Annotated[
    str | None,
    _option("A branch, tag or commit: of DIR if that is a hub id, else of --model", panel="Model"),
]
Trust = Annotated[
    bool, _option("Run code that comes with the model", "--trust-remote-code", panel="Model")
]

Data = Annotated[str, _option(_DATA, panel="Data")]
OptionalData = Annotated[str | None, _option(f"{_DATA}. Default: seeded inputs", panel="Data")]
DataOrOwn = Annotated[
    str | None, _option(f"{_DATA}. Default: a language model writes its own", panel="Data")
]
OwnSamples = Annotated[
    int | None,
    _option(
        "How many samples a language model writes, to add to the data. "
        "Default: as many as it has, for recipes under 8 bits",
        panel="Data",
        min=0,
    ),
]
Samples = Annotated[int, _option("How many samples to use", panel="Data", min=1)]
SeqLen = Annotated[
    int | None,
    _option("Tokens in a sample. Default: 512, or the model's limit", panel="Data", min=1),
]
BatchSize = Annotated[
    int | None, _option("Default: 1 for a causal language model, else 8", panel="Data", min=1)
]
Column = Annotated[
    str | None, _option("The column that holds the input, or A,B for pairs", panel="Data")
]
Encoding = Annotated[
    str | None,
    _option(
        "Of text files. Default: a UTF or cp1252, whichever fits", panel="Data", metavar="NAME"
    ),
]
Seed = Annotated[
    int, _option("Decides which samples are drawn", panel="Data", min=0, max=2**63 - 1)
]
Steps = Annotated[
    int | None,
    _option("Denoising steps for each prompt. Default: the pipeline's", panel="Data", min=1),
]
NoShuffle = Annotated[bool, _option("Take the first samples", "--no-shuffle", panel="Data")]
LabelColumn = Annotated[
    str | None, _option("The column that holds class labels. Default: label", panel="Data")
]
Logits = Annotated[
    str | None, _option("The output that holds class scores. Default: logits", panel="Model")
]
HeldOut = Annotated[
    int | None,
    _option("Samples on top of --samples, to measure on", panel="Data", min=2),
]
NewCheckpoint = Annotated[Path, _option("The checkpoint to write", metavar="DIR")]

# A group maps each option's name to its annotated type and its default.
Group = Mapping[str, tuple[Any, Any]]
_REQUIRED = inspect.Parameter.empty
_LOADING: dict[str, Any] = {
    "device": (Device, None),
    "dtype": (Dtype, None),
    "trust_remote_code": (Trust, False),
    "revision": (Revision, None),
}
_SAMPLING = {
    "seq_len": (SeqLen, None),
    "batch_size": (BatchSize, None),
    "column": (Column, None),
    "encoding": (Encoding, None),
    "seed": (Seed, 0),
    "no_shuffle": (NoShuffle, False),
    "steps": (Steps, None),
}
MODEL: Group = {"model": (Model, _REQUIRED), **_LOADING}
OPTIONAL_MODEL: Group = {"model": (OptionalModel, None), **_LOADING}
STREAMING: Group = {"low_memory": (LowMemory, False)}
DATA: Group = {"data": (Data, _REQUIRED), "samples": (Samples, 128), **_SAMPLING}
DATA_OR_OWN: Group = {**DATA, "data": (DataOrOwn, None)}
OWN_SAMPLES: Group = {"own_samples": (OwnSamples, None)}
LABELS: Group = {"label_column": (LabelColumn, None)}
# Few samples by default: the equivalence checks need coverage, not statistics, and they run the
# model some ten times for each sample.
DATA_TO_CHECK: Group = {"data": (OptionalData, None), "samples": (Samples, 8), **_SAMPLING}


@dataclass(frozen=True)
class Shared:
    """The values of a command's shared options."""

    values: Mapping[str, Any]

    @property
    def model(self) -> "ModelOptions":
        from ptq.models.loading import ModelOptions

        keys = (*MODEL, *STREAMING)
        return ModelOptions(**{key: self.values[key] for key in keys if key in self.values})

    @property
    def data(self) -> "DataOptions":
        from ptq.data.sampling import DataOptions

        given = {key: self.values[key] for key in (*DATA, *LABELS) if key in self.values}
        return DataOptions(shuffle=not given.pop("no_shuffle"), **given)

    @property
    def optional_data(self) -> "DataOptions | None":
        return None if self.values["data"] is None else self.data

    def default_out(self, recipe: str, suffix: str = "") -> Path:
        name = (
            f"{Path(self.values['model']).name.removesuffix('.onnx')}-{Path(recipe).stem}{suffix}"
        )
        return Path("out", re.sub(r"[^\w.-]+", "-", name))


def _with_hub_ids_resolved(given: Mapping[str, Any]) -> dict[str, Any]:
    """The options with a checkpoint's hub id turned into its folder, and --revision applied."""
    options = dict(given)
    folder, revision = options.get("folder"), options.pop("revision", None)
    if folder is not None and not folder.exists():
        from ptq.checkpoint.locating import is_on_the_hub, located

        if is_on_the_hub(folder):
            options["folder"], revision = located(folder, revision), None
    if revision is not None:
        from ptq.models.hub import at_revision

        if options["model"] is None:
            raise PtqError("--revision chooses a version of a hub id, and none is given")
        options["model"] = at_revision(options["model"], revision)
    return options


def command(
    text: Callable[[Result], str], *groups: Group, on_ranks: bool = False
) -> Callable[[Callable[..., Result]], Callable[..., None]]:
    """Make a command of a function that takes `Shared` and its own options, and returns a result.

    The command also has the options of `groups`, and --json. It prints the result through `text`.
    With `on_ranks` it may run under torchrun, where only rank 0 prints.
    """
    shared = {name: option for group in groups for name, option in group.items()}

    def decorate(work: Callable[..., Result]) -> Callable[..., None]:
        def run(as_json: bool, **given: Any) -> None:
            from ptq.progress import launched_rank

            given = {k: v.expanduser() if isinstance(v, Path) else v for k, v in given.items()}

            def located_and_run() -> Result:
                own = _with_hub_ids_resolved(given)
                return work(Shared({name: own.pop(name) for name in shared if name in own}), **own)

            if on_ranks and launched_rank():
                with warnings.catch_warnings(action="ignore"):
                    located_and_run()
            else:
                present(located_and_run, text, as_json)

        _, *own = inspect.signature(work).parameters.values()
        added = (
            inspect.Parameter(
                name, inspect.Parameter.KEYWORD_ONLY, annotation=kind, default=default
            )
            for name, (kind, default) in (shared | {"as_json": (Json, False)}).items()
        )
        signature = inspect.Signature([*own, *added])
        run.__annotations__ = {name: p.annotation for name, p in signature.parameters.items()}
        run.__doc__, vars(run)["__signature__"] = work.__doc__, signature  # Typer reads all three
        return run

    return decorate
