"""Making samples fit the inputs that an ONNX graph declares: their names and their fixed sizes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ptq.data import tensors
from ptq.data.inputs import SCORED, Inputs, Sample
from ptq.data.sampling import DataOptions, draw
from ptq.errors import PtqError, explained, listing
from ptq.execution.batches import GraphInput, graph_inputs
from ptq.execution.labels import LABELS, UNLABELLED


def fitted(samples: Inputs, model: Any, options: DataOptions) -> Inputs:
    """Samples of text, pictures or sound, under the graph's names and padded to its length."""
    declared, main = graph_inputs(model), model.main_input_name
    own = main if main in declared else next(iter(declared))
    size, length = [*(declared[own].shape or ()), None, None][:2]
    has_mask = "attention_mask" in declared

    def fit(item: Sample) -> Sample:
        item = {own if name == main else name: tensor for name, tensor in item.items()}
        item = {name: t for name, t in item.items() if name in (*declared, LABELS, SCORED)}
        if main != "input_ids" or length is None:
            return item
        fills = {own: samples.pad_id, LABELS: UNLABELLED}
        return {
            name: F.pad(t, (0, length - len(t)), value=fills.get(name, 0)) if t.dim() else t
            for name, t in item.items()
        }

    if size and options.batch_size not in (None, size):
        raise PtqError(f"the graph takes only batches of {size}, so leave out --batch-size")
    usual = samples.batch_size if has_mask or main != "input_ids" else 1  # padding would count
    items = [*map(fit, samples.items)]
    return replace(samples, items=items, batch_size=size or usual, fills_batches=bool(size))


def tensor_calls(files: Sequence[Path], model: Any, count: int, options: DataOptions) -> Inputs:
    """Each sample is one whole call: an input such as a voice's speed may have no batch axis."""
    declared, calls = graph_inputs(model), []
    for file in files:
        with explained(f"cannot read {file}"):
            own, labels = tensors.inputs_and_labels(
                tensors.read_file(file), options, LABELS not in declared
            )
        if len(own) == len(declared) == 1:
            own = dict(zip(declared, own.values(), strict=True))
        if unknown := [name for name in own if name not in declared]:
            raise PtqError(
                f"{file} holds {listing(unknown)}, but the graph takes {listing([*declared], 8)}. "
                "Rename the tensors, or choose with --column a,b"
            )
        found = _calls(own, declared, file)
        for key, tensor in labels.items() if options.labelled else ():
            with explained(f"the labels in {file} do not match its {len(found)} samples"):
                parts = tensor.unflatten(0, (len(found), -1))
            found = [each | {key: part} for each, part in zip(found, parts, strict=True)]
        calls += found
    chosen = [{name: t.clone() for name, t in each.items()} for each in draw(calls, count, options)]
    return Inputs(chosen, 1, already_batched=True)


def _calls(
    given: Mapping[str, Tensor], declared: Mapping[str, GraphInput], file: Path
) -> list[Sample]:
    """A tensor holds the samples on its first axis, or on an added one, or is the same for all."""
    parts: dict[str, Sequence[Tensor]] = {}
    for name, tensor in given.items():
        shape = declared[name].shape
        if shape is not None and tensor.dim() == len(shape) + 1:
            parts[name] = tensor.unbind()
        else:
            size = (shape[0] if shape else None) or 1
            groups = tensor.split(size) if tensor.dim() else [tensor]
            parts[name] = [group for group in groups if group.shape[:1] in ((), (size,))] or [
                tensor
            ]
    count = max(map(len, parts.values()), default=0)
    if any(len(each) not in (1, count) for each in parts.values()):
        shapes = listing([f"{name} {list(tensor.shape)}" for name, tensor in given.items()])
        raise PtqError(f"the tensors in {file} do not hold the same number of samples: {shapes}")
    return [{name: each[i % len(each)] for name, each in parts.items()} for i in range(count)]
