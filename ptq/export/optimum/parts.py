"""Dividing a model into the graphs of its folder, and passing its inputs through them in turn."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ptq.execution.batches import Batch, call, named_outputs
from ptq.execution.fixed_shapes import Tensors
from ptq.execution.patching import inference, patched
from ptq.execution.resizing import resized
from ptq.export.onnx.interface import Shape
from ptq.export.optimum.tasks import DECODER_IDS, DECODER_MASK, MASK, Task, finds_padding, task_of
from ptq.models.encoder_decoder import as_decoder, as_encoder
from ptq.models.past import PAST

WHOLE = "onnx/model.onnx"  # where transformers.js looks. Optimum looks everywhere
ENCODER = "encoder_model.onnx"
FIRST_STEP = "decoder_model.onnx"
LATER_STEP = "decoder_with_past_model.onnx"

Run = Callable[[str, Tensors], Tensors]
"""Runs the graph of this name, or the part of the model that it stands for."""


class Part(NamedTuple):
    file: str
    batches: list[Batch]
    """Calls of the model inside `acting_as`. The first is the one to trace."""
    shapes: dict[str, Shape]
    """As `export_onnx` takes them. An input that is not named gets the usual dynamic axes."""


def acting_as(model: Any, file: str) -> AbstractContextManager[None]:
    """While this is open, calling the model runs the part of it that this graph holds."""
    if file != WHOLE:
        return as_encoder(model) if file == ENCODER else as_decoder(model)
    return _masking_its_padding(model) if finds_padding(model, task_of(model)) else nullcontext()


def _masking_its_padding(model: Any) -> AbstractContextManager[None]:
    """A feature extractor pads a clip with zeros at its end, and the mask is made from those."""
    original = model.forward

    def forward(input_values: Tensor) -> Any:
        places = torch.arange(1, input_values.shape[1] + 1, device=input_values.device)
        lengths = (places * (input_values != 0)).amax(dim=1, keepdim=True)
        mask = (places <= lengths) | (lengths == 0)  # a clip of pure silence has no padding
        return original(input_values, attention_mask=mask.long())

    return patched("forward", [(model, forward)])


def run_part(model: Any, file: str, inputs: Tensors) -> Tensors:
    """Compute in PyTorch what this graph computes."""
    with inference(model), acting_as(model, file):
        return named_outputs(call(model, Batch((), inputs)))


def parts_of_folder(model: Any, task: Task, data: list[Tensors]) -> list[Part]:
    if task.kind != "encoder-decoder":
        return [Part(WHOLE, _batches(data), {})]
    run = partial(run_part, model)
    first = [_decoder_inputs(run, inputs) for inputs in data]
    later = list(_later_steps(run, first))
    return [
        Part(ENCODER, _batches([_encoder_inputs(inputs) for inputs in data]), {}),
        Part(FIRST_STEP, _batches([_example(first[0]), *first]), _decoder_shapes(first[0])),
        Part(LATER_STEP, _batches(later), _decoder_shapes(later[0])),
    ]


def _encoder_inputs(inputs: Tensors) -> Tensors:
    return {name: t for name, t in inputs.items() if name not in (DECODER_IDS, DECODER_MASK)}


def _decoder_inputs(run: Run, inputs: Tensors) -> Tensors:
    """Run the encoder, and return the inputs of one step over all of the decoder's tokens."""
    step = {"input_ids": inputs[DECODER_IDS], MASK: inputs[DECODER_MASK]}
    step["encoder_hidden_states"] = run(ENCODER, _encoder_inputs(inputs))["last_hidden_state"]
    return step | ({"encoder_attention_mask": inputs[MASK]} if MASK in inputs else {})


def _split(run: Run, step: Tensors, start: int) -> tuple[Tensors, Tensors]:
    """Run the first `start` tokens of a step. Return its outputs, and the inputs for the rest."""
    first = run(FIRST_STEP, step | {name: step[name][:, :start] for name in ("input_ids", MASK)})
    past = {n.replace("present", PAST, 1): t for n, t in first.items() if n.startswith("present")}
    return first, step | {"input_ids": step["input_ids"][:, start:]} | past


def through_all(run: Run, inputs: Tensors) -> Tensors:
    """The model's outputs, with the first token as a step of its own and the rest from its past."""
    step = _decoder_inputs(run, inputs)
    first, rest = _split(run, step, 1)
    logits = [first["logits"]]
    if rest["input_ids"].numel():
        logits.append(run(LATER_STEP, rest)["logits"])
    states = step["encoder_hidden_states"]
    return {"logits": torch.cat(logits, dim=1), "encoder_last_hidden_state": states}


def _batches(data: list[Tensors]) -> list[Batch]:
    return [Batch((), inputs) for inputs in data]


def _example(step: Tensors) -> Tensors:
    """The step with 2 samples of 8 tokens. The tracer would take an axis of 1 for a constant."""
    step = {name: resized(tensor, 0, 2) for name, tensor in step.items()}
    ids = resized(step["input_ids"], 1, 8)
    return step | {"input_ids": ids, MASK: torch.ones_like(ids)}


def _later_steps(run: Run, first: list[Tensors]) -> Iterator[Tensors]:
    """A step whose axes all differ in size, to trace. Then the last token of each batch."""
    yield _split(run, _example(first[0]), 5)[1]
    for step in first:
        if (length := step["input_ids"].shape[1]) > 1:
            yield _split(run, step, length - 1)[1]


def _decoder_shapes(step: Tensors) -> dict[str, Shape]:
    _, length, width = step["encoder_hidden_states"].shape
    has_past = any(".decoder." in name for name in step)
    shapes: dict[str, Shape] = {
        "input_ids": ("batch", "sequence"),
        MASK: ("batch", "total_sequence" if has_past else "sequence"),
        "encoder_hidden_states": ("batch", "encoder_sequence", width),
    }
    if (mask := step.get("encoder_attention_mask")) is not None:
        # A speech model's mask covers its input, which the encoder shortens.
        word = "encoder_sequence" if mask.shape[1] == length else "input_sequence"
        shapes["encoder_attention_mask"] = ("batch", word)
    for name in [name for name in step if name not in shapes]:
        word = "encoder_sequence" if ".encoder." in name else "past_sequence"
        shapes[name] = ("batch", step[name].shape[1], word, step[name].shape[3])
    return shapes
