"""How the inputs of an encoder-decoder go through its three graphs, as Optimum passes them."""

from collections.abc import Callable

import torch

from ptq.export.optimum.folder import ENCODER, FIRST_STEP, LATER_STEP
from ptq.export.optimum.tasks import DECODER_IDS, DECODER_MASK, MASK, Tensors
from ptq.models.past import PAST

Run = Callable[[str, Tensors], Tensors]
"""Runs the graph of this name, or the part of the model that it stands for."""


def encoder_inputs(inputs: Tensors) -> Tensors:
    return {name: t for name, t in inputs.items() if name not in (DECODER_IDS, DECODER_MASK)}


def decoder_inputs(run: Run, inputs: Tensors) -> Tensors:
    """Run the encoder, and return the inputs of one step over all of the decoder's tokens."""
    step = {"input_ids": inputs[DECODER_IDS], MASK: inputs[DECODER_MASK]}
    step["encoder_hidden_states"] = run(ENCODER, encoder_inputs(inputs))["last_hidden_state"]
    return step | ({"encoder_attention_mask": inputs[MASK]} if MASK in inputs else {})


def split(run: Run, step: Tensors, start: int) -> tuple[Tensors, Tensors]:
    """Run the first `start` tokens of a step. Return its outputs, and the inputs for the rest."""
    first = run(FIRST_STEP, step | {name: step[name][:, :start] for name in ("input_ids", MASK)})
    past = {n.replace("present", PAST, 1): t for n, t in first.items() if n.startswith("present")}
    return first, step | {"input_ids": step["input_ids"][:, start:]} | past


def through_all(run: Run, inputs: Tensors) -> Tensors:
    """The model's outputs, with the first token as a step of its own and the rest from its past."""
    step = decoder_inputs(run, inputs)
    first, rest = split(run, step, 1)
    logits = [first["logits"]]
    if rest["input_ids"].numel():
        logits.append(run(LATER_STEP, rest)["logits"])
    states = step["encoder_hidden_states"]
    return {"logits": torch.cat(logits, dim=1), "encoder_last_hidden_state": states}
