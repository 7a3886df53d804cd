"""The table of export formats, which `export`, `verify --exported` and `eval --exported` read."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from torch import nn

from ptq.equivalence import Verdict
from ptq.errors import PtqError
from ptq.execution.batches import Batch
from ptq.export.comfyui import writing as comfyui
from ptq.export.compressed_tensors import checking, reading
from ptq.export.compressed_tensors import writing as compressed_tensors
from ptq.export.gguf import writing as gguf
from ptq.export.onnx import writing as onnx
from ptq.export.optimum import writing as optimum
from ptq.export.optimum.checking import verify_folder
from ptq.export.optimum.reading import FolderRunner, is_export
from ptq.export.quant_params import writing as quant_params
from ptq.outputs import Output, is_gguf


class Request(NamedTuple):
    """What `ptq export` was given, beside the model. Each format takes what applies to it."""

    output: Output
    batches: list[Batch]
    onnx: onnx.OnnxOptions
    own_dtype: bool
    """Whether float tensors keep the model's dtype, and not the published one."""
    template: Path | None
    float_model: Callable[[], nn.Module]
    """It loads the model that the checkpoint was made from."""


class Reader(NamedTuple):
    """How an export is read as its consumer reads it. The model is the checkpoint it came from."""

    recognizes: Callable[[Path], bool]
    verify: Callable[[nn.Module, Sequence[Batch], Path], Verdict]
    load: Callable[[nn.Module, Path], nn.Module]


class Format(NamedTuple):
    write: Callable[[nn.Module, Request], Verdict]
    """Writes the export, checks it, and keeps it only if the checks pass."""
    traces: bool = False
    """Whether it holds ONNX graphs, which need batches to be traced on."""
    streams: bool = False
    """Whether it can be written from a model that is paged in from the disk."""
    reader: Reader | None = None


# By the names of `outputs.EXPORTS`, which says what files each has without importing torch.
FORMATS = {
    "onnx": Format(
        lambda model, r: onnx.export_verified(model, r.batches, r.output, r.onnx), traces=True
    ),
    "compressed-tensors": Format(
        lambda model, r: compressed_tensors.export_verified(
            model, r.output, None, r.batches or None, r.own_dtype
        ),
        streams=True,
        reader=Reader(reading.is_export, checking.verify_folder, reading.load_folder),
    ),
    "optimum": Format(
        lambda model, r: optimum.export_verified(model, r.batches, r.output),
        traces=True,
        reader=Reader(is_export, verify_folder, FolderRunner),
    ),
    "quant-params": Format(lambda model, r: quant_params.export_verified(model, r.output)),
    "comfyui": Format(lambda model, r: comfyui.export_verified(model, r.output)),
    "gguf": Format(
        lambda model, r: gguf.export_verified(model, r.output, r.template, r.float_model),
        streams=True,
        reader=Reader(is_gguf, gguf.verify_file, gguf.load_file),
    ),
}


def format_of(path: Path) -> tuple[Format, Reader]:
    """The format of an exported folder or GGUF file, and its reader."""
    if not path.exists():
        raise PtqError(f"the export {path} does not exist")
    if not (path.is_dir() or is_gguf(path)):
        raise PtqError(f"the export {path} is not a folder or a .gguf file. For ONNX, use --onnx.")
    for format in FORMATS.values():
        if format.reader and format.reader.recognizes(path):
            return format, format.reader
    raise PtqError(f"{path} is neither a compressed-tensors export nor an Optimum one")
