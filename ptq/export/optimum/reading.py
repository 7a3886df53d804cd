"""Reading an Optimum folder: telling it from other folders, and running its graphs."""

from pathlib import Path
from typing import Any

from torch import nn

from ptq.errors import PtqError, listing
from ptq.execution.batches import Batch
from ptq.execution.fixed_shapes import Tensors, run_fitted
from ptq.execution.onnx_session import Runtime, Session
from ptq.export.optimum.parts import ENCODER, FIRST_STEP, LATER_STEP, WHOLE, through_all
from ptq.export.optimum.tasks import Task, fed, task_of
from ptq.files import PathLike
from ptq.models import past
from ptq.outputs import MANIFEST

_BY_PTQ = b"\x12\x03ptq"  # the field `producer_name`, which follows the version in an ONNX file


def is_export(folder: Path) -> bool:
    """Whether ptq wrote this folder for Optimum."""
    for path in (folder / name for name in (WHOLE, ENCODER, FIRST_STEP, LATER_STEP)):
        if path.is_file() and (folder / "config.json").is_file():
            with path.open("rb") as file:
                # A checkpoint has a config too, and may hold a plain ONNX export.
                return _BY_PTQ in file.read(16) and not (folder / MANIFEST).exists()
    return False


def graph_files(task: Task, folder: Path) -> dict[str, Path]:
    """The graphs that Optimum needs for this task, by name. Raises if one is missing."""
    names = (ENCODER, FIRST_STEP, LATER_STEP) if task.kind == "encoder-decoder" else (WHOLE,)
    if missing := [name for name in (*names, "config.json") if not (folder / name).is_file()]:
        raise PtqError(f"{folder} lacks {listing(missing)}, which {task.loader} needs")
    return {name: folder / name for name in names}


class FolderRunner(nn.Module):
    """Takes the model's inputs, and returns what the folder's graphs give in ONNX Runtime."""

    def __init__(self, model: nn.Module, folder: PathLike) -> None:
        """`model` only says what the inputs are, so it may be float or quantized."""
        super().__init__()
        self.task, self.folder = task_of(model), Path(folder).expanduser()
        files = graph_files(self.task, self.folder)
        self.sessions = {name: Session(Runtime(path)) for name, path in files.items()}
        self.model = lambda: model  # not a submodule, so that its weights do not count as ours

    def forward(self, *args: Any, **kwargs: Any) -> Tensors:
        inputs = fed(self.model(), self.task, Batch(args, kwargs))
        if self.task.kind == "encoder-decoder":
            return through_all(self._run, inputs)
        if self.task.kind == "decoder":
            inputs = past.first_step(self.model(), Batch((), inputs), self.sessions[WHOLE].inputs)
            return {"logits": self._run(WHOLE, inputs)["logits"]}
        return run_fitted(lambda some: self._run(WHOLE, some), self.sessions[WHOLE].inputs, inputs)

    def _run(self, file: str, inputs: Tensors) -> Tensors:
        session = self.sessions[file]
        if inputs.keys() != session.inputs.keys():
            raise PtqError(
                f"{self.folder / file} takes {listing(list(session.inputs))}, but the data gives "
                f"{listing(list(inputs))}. Is it the export of this model?"
            )
        return session.run(inputs)
