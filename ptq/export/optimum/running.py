"""Running an Optimum folder's graphs in ONNX Runtime, in the place of the model they came from."""

from pathlib import Path
from typing import Any

from torch import nn

from ptq.errors import PtqError, listing
from ptq.execution.batches import Batch
from ptq.execution.fixed_shapes import run_fitted
from ptq.execution.onnx_session import Runtime, Session
from ptq.export.optimum import steps
from ptq.export.optimum.folder import WHOLE, graph_files
from ptq.export.optimum.tasks import Tensors, fed, task_of
from ptq.files import PathLike
from ptq.models import past


def runner(model: nn.Module, folder: PathLike) -> nn.Module:
    """A module that takes the model's inputs, and returns the outputs of the folder's graphs.

    `model` only says what the inputs are, so it may be the float model or the quantized one.
    """
    return _Runner(model, Path(folder).expanduser())


class _Runner(nn.Module):
    def __init__(self, model: nn.Module, folder: Path) -> None:
        super().__init__()
        self.task, self.folder = task_of(model), folder
        files = graph_files(self.task, folder)
        self.sessions = {name: Session(Runtime(path)) for name, path in files.items()}
        self.model = lambda: model  # not a submodule, so that its weights do not count as ours

    def forward(self, *args: Any, **kwargs: Any) -> Tensors:
        inputs = fed(self.model(), self.task, Batch(args, kwargs))
        if self.task.kind == "encoder-decoder":
            return steps.through_all(self._run, inputs)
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
