"""The checks of an Optimum folder.

The usual checks compare each graph with its part of the model. What they cannot see is whether the
parts, called in turn with a cache, still are the model, or whether Optimum can call them at all.
"""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ptq.equivalence import Verdict
from ptq.equivalence.verdict import Record
from ptq.errors import PtqError, listing
from ptq.execution.batches import Batch, Batches, call, collected, named_outputs
from ptq.execution.fixed_shapes import Tensors
from ptq.execution.labels import inputs_only
from ptq.execution.patching import inference
from ptq.execution.resizing import resized
from ptq.export.onnx.checks.cache import TOKENS, check_decoder, check_steps
from ptq.export.onnx.checks.stages import GRAPH, verify_graph
from ptq.export.onnx.interface import Interface, as_text
from ptq.export.optimum import parts
from ptq.export.optimum.reading import graph_files
from ptq.export.optimum.tasks import DECODER_IDS, DECODER_MASK, Task, fed, task_of
from ptq.export.verification import verify
from ptq.files import PathLike
from ptq.models import past


def verify_folder(model: nn.Module, batches: Batches, folder: PathLike) -> Verdict:
    """Run every check of the export again, on an existing folder. Failures are not raised."""
    task = task_of(model)
    files = graph_files(task, Path(folder).expanduser())
    data = as_fed(model, task, batches)
    total = check_model(model, task, data)
    for part in parts.parts_of_folder(model, task, data):
        with parts.acting_as(model, part.file):
            verdict = verify_graph(model, part.batches, files[part.file])
        total += graph_verdict(task, part.file, verdict, Interface.of_file(files[part.file]))
    return total


def as_fed(model: nn.Module, task: Task, batches: Batches) -> list[Tensors]:
    with inference(model):
        data = [fed(model, task, batch) for batch in inputs_only(model, collected(model, batches))]
    if not data:
        raise PtqError("cannot verify: there is no data")
    return data


def check_model(model: nn.Module, task: Task, data: list[Tensors]) -> Verdict:
    """The checks that need no graph: each layer, and decoding with a cache."""
    outputs = named_outputs(_called(model, data[0]))
    if lacking := [name for name in task.outputs if name not in outputs]:
        raise PtqError(
            f"Optimum has no class for a {type(model).__name__}: {task.loader} reads "
            f"{listing(lacking)}, and the model gives {listing(list(outputs))}. Use --format onnx."
        )
    cache = [] if task.kind == "encoder" else [_check_cache(model, task, data[0])]
    return verify(model, data) + Verdict(tuple(cache))


def graph_verdict(task: Task, file: str, verdict: Verdict, interface: Interface) -> Verdict:
    """One graph's results under the graph's name, and whether Optimum can generate with it."""
    records = list(verdict.layers)
    if task.kind != "encoder" and file != parts.ENCODER:
        records.append(_check_steps_admitted(task, file, interface))
    named = tuple(replace(record, name=f"{file}: {record.name}") for record in records)
    skipped = tuple(replace(skip, reason=f"{file}: {skip.reason}") for skip in verdict.skipped)
    return Verdict(named, skipped=skipped)


def _called(model: nn.Module, inputs: Tensors) -> Any:
    with inference(model):
        return call(model, Batch((), inputs))


def _check_cache(model: nn.Module, task: Task, inputs: Tensors) -> Record:
    try:
        if task.kind == "decoder":
            return check_decoder(model, inputs["input_ids"])
        ids = resized(inputs[DECODER_IDS], 1, TOKENS)
        inputs = inputs | {DECODER_IDS: ids, DECODER_MASK: torch.ones_like(ids)}
        run = partial(parts.run_part, model)
        return check_steps(model, lambda: parts.through_all(run, inputs)["logits"], inputs)
    except PtqError as error:
        raise PtqError(
            f"{task.loader} caches a key and a value for each layer, and a "
            f"{type(model).__name__} does not run that way: {error}"
        ) from error


def _check_steps_admitted(task: Task, file: str, interface: Interface) -> Record:
    """A graph may refuse sizes at which the model takes another path. Generation needs these."""
    cached = past.past_axes(interface.shapes)
    if bool(cached) != (task.kind == "decoder" or file == parts.LATER_STEP):
        return Record(GRAPH, "target", 1.0, 0.0, f"its inputs are not those of {task.loader}")
    calls = [(0, 2), (2, 1)] if task.kind == "decoder" else [(1, 1)] if cached else [(0, 1)]
    broken = set()
    for earlier, new in calls:
        shapes = {"input_ids": (1, new), "attention_mask": (1, earlier + new)}
        sizes = interface.sizes_of(shapes | {name: (1, 0, earlier) for name, _ in cached})
        broken |= set(map(as_text, interface.broken_by(sizes)))
        broken |= {"a fixed shape" for n in shapes if interface.shapes_at(sizes)[n] != shapes[n]}
    detail = f"{task.loader} cannot generate, as the graph needs {listing(sorted(broken))}"
    return Record("(generation)", "target", len(broken), 0.0, detail if broken else "")
