"""Checking that a model, run in two steps with a past, still computes what one plain call does.

The other checks compare a graph with those steps, so they cannot see a state that the past lacks.
"""

from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor, nn

from ptq.equivalence.verdict import Record, relative_l2
from ptq.execution.batches import Batch, call
from ptq.execution.choices import RecordedChoices
from ptq.execution.fixed_shapes import Tensors
from ptq.execution.patching import inference
from ptq.execution.precision import full_precision
from ptq.execution.resizing import resized
from ptq.export.onnx.checks.lockstep import tolerance_for
from ptq.layers import quant_layers
from ptq.layers.swap import inputs_unrounded
from ptq.models import past
from ptq.models.kv_cache import cache_unrounded

TOKENS = 8  # of the sequence that is decoded in two steps


def check_decoder(model: nn.Module, ids: Tensor) -> Record:
    ids = resized(ids[:1], 1, TOKENS)
    mask, half = torch.ones_like(ids), TOKENS // 2

    def in_two_steps() -> Tensor:
        with past.with_past(model):
            first = call(model, past.step(ids, mask, 0, half, {}))
            second = call(model, past.step(ids, mask, half, TOKENS, first["present"]))
        return torch.cat([first["logits"], second["logits"]], dim=1)

    return check_steps(model, in_two_steps, {"input_ids": ids})


def check_steps(model: nn.Module, in_steps: Callable[[], Tensor], inputs: Tensors) -> Record:
    """Compare the logits of `in_steps()` with those of one call on `inputs`.

    The layers do not round their inputs here, so that no flipped rounding can hide a fault.
    """
    layers, choices = quant_layers(model), RecordedChoices()
    tolerance = tolerance_for(layers)
    with full_precision(), inputs_unrounded(model), cache_unrounded(model):
        with inference(model), choices.recording():
            found = in_steps()
        # Each of two equal steps has made half of the choices, for half of the tokens.
        made, half = list(choices.made), len(choices.made) // 2
        pairs = (
            (a, b) for a, b in zip(made[:half], made[half:], strict=False) if a.shape == b.shape
        )
        choices.made = deque(torch.cat(pair, dim=int(len(pair[0]) == 1)) for pair in pairs)
        with inference(model), choices.followed(tolerance):
            distance = relative_l2(found, call(model, Batch((), inputs)).logits)
    detail = "two steps with a cache, against one call of the model"
    return Record("(cache)", "end-to-end", distance, tolerance, detail)
