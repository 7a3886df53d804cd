"""`export_optimum`: write each graph and its companions, verify, and only then keep the folder."""

from typing import Any

from torch import nn

from ptq.equivalence import Verdict
from ptq.errors import PtqError
from ptq.execution.batches import Batch, as_batch, is_graph, require_module
from ptq.execution.placement import on_one_device
from ptq.execution.precision import without_autocast
from ptq.export import state
from ptq.export.onnx import writing as onnx
from ptq.export.onnx.trace.axes import varied_axes
from ptq.export.optimum import checking
from ptq.export.optimum.config import write_configs
from ptq.export.optimum.parts import acting_as, parts_of_folder
from ptq.export.optimum.processor import write_processor
from ptq.export.optimum.tasks import task_of
from ptq.files import PathLike
from ptq.models.companions import copy_licence, remove_local_paths
from ptq.models.provenance import source_files
from ptq.outputs import OPTIMUM, Output
from ptq.progress import log
from ptq.targets import ONNXRUNTIME


def export_optimum(
    model: nn.Module,
    batch: Any,
    folder: PathLike,
    *,
    processor: Any = None,
    overwrite: bool = False,
) -> Verdict:
    """Write a folder that Optimum's ORTModel classes load, and return one verdict on its graphs.

    `batch` is one example of the model's inputs. A model that generates text gets graphs with a KV
    cache. `processor` is the tokenizer or processor to save; by default the model's own. If a check
    fails, this raises `VerificationError` and leaves `folder` as it was.
    """
    require_module(model)
    batches, output = [as_batch(batch)], Output.at(folder, OPTIMUM, overwrite)
    return export_verified(model, batches, output, processor)


@without_autocast()
def export_verified(
    model: nn.Module, batches: list[Batch], output: Output, processor: Any = None
) -> Verdict:
    """Trace on the first batch, and verify on all of them."""
    if is_graph(model):
        raise PtqError(
            "an ONNX source comes back as one file. Export that, into a copy of its folder."
        )
    task = task_of(model)
    onnx.require_representable(model, ONNXRUNTIME)
    with on_one_device(model), output.checked(source_files(model)).written() as new:
        data = checking.as_fed(model, task, batches)
        total = state.require_ok(checking.check_model(model, task, data), output.path)
        write_processor(model, processor, new)
        copy_licence(model, new)
        for part in parts_of_folder(model, task, data):
            log.info(f"Writing {part.file}")
            (new / part.file).parent.mkdir(exist_ok=True)
            options = onnx.OnnxOptions(ONNXRUNTIME, task.kind == "decoder", part.shapes, True)
            with acting_as(model, part.file):
                verdict, interface = onnx.write_graph(model, part.batches, new / part.file, options)
            total += checking.graph_verdict(task, part.file, verdict, interface)
            state.require_ok(total, output.path)
            if task.kind == "encoder":
                onnx.warn_of_limits(interface, options, varied_axes(model, part.batches))
        write_configs(model, new)
        remove_local_paths(new)
    return total
