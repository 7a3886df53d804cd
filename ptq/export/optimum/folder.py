"""The graphs' names in an Optimum folder, and telling such an export from other folders."""

from pathlib import Path

from ptq.errors import PtqError, listing
from ptq.export.optimum.tasks import Task

WHOLE = "model.onnx"
ENCODER = "encoder_model.onnx"
FIRST_STEP = "decoder_model.onnx"
LATER_STEP = "decoder_with_past_model.onnx"

_BY_PTQ = b"\x12\x03ptq"  # the field `producer_name`, which follows the version in an ONNX file


def is_export(folder: Path) -> bool:
    """Whether ptq wrote this folder for Optimum."""
    for path in (folder / name for name in (WHOLE, ENCODER, FIRST_STEP, LATER_STEP)):
        if path.is_file() and (folder / "config.json").is_file():
            with path.open("rb") as file:
                # A checkpoint has a config too, and may hold a plain ONNX export.
                return _BY_PTQ in file.read(16) and not (folder / "ptq.json").exists()
    return False


def graph_files(task: Task, folder: Path) -> dict[str, Path]:
    """The graphs that Optimum needs for this task, by name. Raises if one is missing."""
    names = (ENCODER, FIRST_STEP, LATER_STEP) if task.kind == "encoder-decoder" else (WHOLE,)
    if missing := [name for name in (*names, "config.json") if not (folder / name).is_file()]:
        raise PtqError(f"{folder} lacks {listing(missing)}, which {task.loader} needs")
    return {name: folder / name for name in names}
