"""The options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option


def _option(help: str, *names: str, panel: str | None = None, **settings: Any) -> Any:
    return Option(*names, help=help, rich_help_panel=panel, **settings)


_MODEL = "A hub id, a folder, or a function that builds the model: file.py:function"
_DATA = (
    "A file, folder or glob of text, CSV, TSV, JSON, Parquet, images, sound or tensors; "
    "or a data set's NAME:CONFIG:SPLIT"
)

Checkpoint = Annotated[Path, Argument(metavar="DIR", help="A checkpoint folder")]
Json = Annotated[bool, _option("Print the result as JSON", "--json")]
Onnx = Annotated[Path | None, _option("The checkpoint's ONNX export", metavar="FILE")]
Out = Annotated[
    Path | None, _option("The checkpoint to write. Default: out/MODEL-RECIPE", metavar="DIR")
]
RecipeName = Annotated[str, _option("A built-in recipe or a YAML file", "--recipe")]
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
Trust = Annotated[
    bool, _option("Run code that comes with the model", "--trust-remote-code", panel="Model")
]

Data = Annotated[str, _option(_DATA, panel="Data")]
OptionalData = Annotated[str | None, _option(f"{_DATA}. Default: seeded inputs", panel="Data")]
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
