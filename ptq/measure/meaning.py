"""What a model's outputs mean: class scores, an embedding, a single score, or other values.

The metrics and the ranking of layers both read the outputs through this.
"""

import math
import re
from collections.abc import Callable
from functools import cached_property
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ptq.errors import PtqError, warn
from ptq.execution.batches import Batch, named_inputs, with_tensors
from ptq.execution.labels import LABELS, UNLABELLED, marks_scored_tokens
from ptq.execution.padding import stretched
from ptq.measure.sequences import Sequences
from ptq.models.hugging_face import is_causal_language_model
from ptq.models.masking import is_masked_language_model, with_masks
from ptq.models.pooling import TOKEN_STATES, Pooling
from ptq.models.processors import own_tokenizer

SPAN_ENDS = ("start_logits", "end_logits")
# Outputs that only show the way to the scores, or follow from them.
_BESIDE_SCORES = re.compile(
    r"hidden_state|attentions|router_logits|_outputs?\.|^(encoder_|present|cache|mems|state(\.|$))"
)
# The config's ids for the tokens that hold the place of a picture or a sound in a text.
_PLACEHOLDERS = ("image_token_id", "video_token_id", "audio_token_id")

Outputs = dict[str, Tensor]
_Kind = Literal["classes", "labels", "span"] | None


class Reading(NamedTuple):
    """One model's outputs for a batch. A part that the model does not have is None."""

    scores: Tensor | None = None
    """[samples, positions, classes]. A span has two positions, whose classes are the tokens."""
    scored: Tensor | None = None
    """[samples, positions]: true where a user would read the scores."""
    embedding: Tensor | None = None
    """[samples, values]."""
    others: Tensor | None = None
    """Each sample's other outputs as one vector, with zeros for padding."""
    widths: tuple[int, ...] = ()
    """How many of those values come from each output."""

    @property
    def is_single_score(self) -> bool:
        return self.scores is None and self.others is not None and self.others.shape[1] == 1


class Meaning:
    """Reads the outputs of a float model, and of its quantized version."""

    def __init__(
        self, model: nn.Module, logits: str | None, pooling: Pooling | None, guess: bool = False
    ) -> None:
        """With `guess`, an unnamed output is read both as class scores and as other values."""
        self.model, self.logits, self.pooling, self.guess = model, logits, pooling, guess
        self.sequences = Sequences(model)

    @cached_property
    def tokenizer(self) -> Any:
        return own_tokenizer(self.model)

    def as_used(self, batch: Batch, labels: Any) -> tuple[Batch, Any]:
        """The batch and its labels. For a masked model, with masks that the labels point to."""
        inputs = named_inputs(self.model, batch)
        if labels is not None or "input_ids" not in inputs:
            return batch, labels
        if not is_masked_language_model(self.model):
            return batch, None
        if LABELS in inputs and (inputs[LABELS] == UNLABELLED).any():  # a collator has masked it
            return batch, inputs[LABELS] != UNLABELLED
        source: Any = self.tokenizer or self.model.config
        if (mask_id := getattr(source, "mask_token_id", None)) is None:
            warn("the model's mask token is not known, so every token is measured, and none masked")
            return batch, None
        special = getattr(source, "all_special_ids", None) or [source.pad_token_id or 0]
        ids = torch.stack([with_masks(row, mask_id, special) for row in inputs["input_ids"]])
        return with_tensors(batch, (inputs | {"input_ids": ids}).values()), ids == mask_id

    def read(self, batch: Batch, labels: Any, *sides: Outputs) -> list[Reading]:
        """A reading of each side's outputs. The first side is the float model's."""
        inputs, masks_at = named_inputs(self.model, batch), self.sequences.masks_in(batch)
        floats = {name: t for name, t in sides[0].items() if t.is_floating_point() and t.numel()}
        floats = {n: t for n, t in floats.items() if not n.endswith("loss")} or floats

        def real(name: str) -> Tensor:
            output = floats[name] if floats[name].dim() == 3 else None
            shaped = class_last(floats[name]) if name == scores else floats[name]
            return real_positions(shaped, masks_at(name, 0, output))

        kind, scores, rest = self._roles(floats, has_labels=labels is not None)
        readings = []
        for side in sides:
            for name, tensor in floats.items():
                if name not in side or side[name].shape != tensor.shape:
                    raise PtqError(
                        f"the two models differ in their output {name!r}: are they a pair? "
                        "An output whose size depends on its values cannot be compared."
                    )
            own = {name: side[name].to(tensor.device) for name, tensor in floats.items()}
            reading = _of_others([_unpadded(own[n], n, masks_at, inputs) for n in rest])
            if kind == "classes":
                found = class_last(own[scores])
                if _are_probabilities(class_last(floats[scores])):
                    found = found.float().clamp(min=1e-30).log()
                scored = self._scored(real(scores), inputs, labels)
            elif kind == "labels":  # each is a choice of two
                found = F.pad(own[scores].flatten(1)[..., None], (1, 0))
                scored = real_positions(found, [])
            elif kind == "span":
                found = torch.stack([own[name] for name in SPAN_ENDS], dim=1)
                found = found.where(real(SPAN_ENDS[0])[:, None], -math.inf)
                scored = real_positions(found, [])
            else:
                readings.append(reading._replace(embedding=self._embedding(own, inputs, real)))
                continue
            readings.append(reading._replace(scores=found, scored=scored))
        return readings

    def _roles(self, outputs: Outputs, has_labels: bool) -> tuple[_Kind, str, list[str]]:
        """The kind of scores that the model gives, their output's name, and its other outputs."""
        config = None if self.logits else getattr(self.model, "config", None)
        task = getattr(config, "problem_type", None)
        if "logits" in outputs and task == "multi_label_classification":
            return "labels", "logits", ["logits"]
        scores = None if task == "regression" else scores_name(outputs, self.logits, has_labels)
        if scores or outputs.keys() >= set(SPAN_ENDS):
            rest = [n for n in outputs if n not in (scores, *SPAN_ENDS)]
            rest = [name for name in rest if not _BESIDE_SCORES.search(name)]
            return "classes" if scores else "span", scores or "", rest
        if "logits" in outputs:  # a single score, or a regressor's
            return None, "", ["logits"]
        if self.guess and not self.pooling:
            scores = scores_name(outputs, None, expected=True)
        return "classes" if scores else None, scores or "", list(outputs)

    def _scored(self, real: Tensor, inputs: Outputs, labels: Any) -> Tensor:
        if marks_scored_tokens(labels) and labels.shape == real.shape:
            real = real & labels.to(real.device)
        elif is_masked_language_model(self.model) and labels is not None:
            real = real & (torch.as_tensor(labels).to(real.device).reshape(real.shape) >= 0)
        if (ids := self.predicted_ids(inputs)) is not None and ids.shape == real.shape:
            # The scores before a placeholder are never trained, and never read.
            real = real & F.pad(ids[:, 1:] != UNLABELLED, (0, 1), value=True).to(real.device)
        return real

    def predicted_ids(self, inputs: Outputs) -> Tensor | None:
        """A causal model's ids, with UNLABELLED for placeholders, which it never has to predict."""
        if not (is_causal_language_model(self.model) and "input_ids" in inputs):
            return None
        ids = inputs["input_ids"]
        for name in _PLACEHOLDERS:
            if (placeholder := getattr(self.model.config, name, None)) is not None:
                ids = ids.masked_fill(ids == placeholder, UNLABELLED)
        return ids

    def _embedding(
        self, outputs: Outputs, inputs: Outputs, real: Callable[[str], Tensor]
    ) -> Tensor | None:
        if self.pooling and TOKEN_STATES in outputs:
            return self.pooling(outputs[TOKEN_STATES], real(TOKEN_STATES))
        if self.pooling:
            kind = type(self.model).__name__
            warn(f"no embedding cosine: {kind} gives no {TOKEN_STATES} to pool")
        names = [name for name in outputs if name.endswith("_embeds") and outputs[name].dim() == 2]
        # A text model's pooler is for a task of its training. Its users read the tokens' states.
        if not names and "pooler_output" in outputs and "input_ids" not in inputs:
            names = ["pooler_output"]
        if len({len(outputs[name]) for name in names}) != 1:
            return None
        return torch.cat([F.normalize(outputs[name].flatten(1).float()) for name in names], dim=1)


def _unpadded(
    output: Tensor, name: str, masks_at: Callable[..., list[Tensor]], inputs: Outputs
) -> Tensor:
    """The output with zeros at padding, whether its channels come last or first."""
    pixels = inputs.get("pixel_mask")
    if output.dim() == 4 and pixels is not None and pixels.shape[:-2] == output.shape[:1]:
        real = stretched(pixels != 0, output.shape[2:])
        return output.where(real.to(output.device)[:, None], 0)
    if output.dim() != 3:
        return output
    masks = masks_at(name, 0, output)
    if any(mask.shape == output.shape[:2] for mask in masks):
        return output.where(real_positions(output, masks)[..., None], 0)
    return output.where(real_positions(output.mT, masks_at(name, 0, None))[:, None], 0)


def _of_others(outputs: list[Tensor]) -> Reading:
    if not outputs:
        return Reading()
    sizes = {len(t) for t in map(torch.atleast_1d, outputs)}
    vectors = [tensor.reshape(max(sizes) if len(sizes) == 1 else 1, -1) for tensor in outputs]
    return Reading(others=torch.cat(vectors, dim=1), widths=tuple(v.shape[1] for v in vectors))


def _are_probabilities(scores: Tensor) -> bool:
    """Whether a model ends in a softmax, by its first sample's first positions."""
    some = scores.detach()[0, :8].float()
    return bool((some >= 0).all() & ((some.sum(dim=-1) - 1).abs() < 0.02).all())


def scores_name(outputs: Outputs, asked: str | None, expected: bool) -> str | None:
    """The name of the output that holds class scores, or None if no output does.

    That is `asked` if it is given, and by default "logits". If scores are `expected`, an unnamed
    output is taken to hold them.
    """
    if asked is not None and asked not in outputs:
        raise PtqError(f"the model has no output {asked!r}. Its outputs: {', '.join(outputs)}")
    unnamed = [name for name in outputs if expected and name.partition(".")[0] == "output"]
    name = asked or next(iter(unnamed), "logits")
    found = name in outputs and outputs[name].dim() > 1 and class_last(outputs[name]).shape[-1] > 1
    if asked is not None and not found:
        raise PtqError(f"the output {asked!r} is not [samples, ..., classes] with several classes")
    return name if found else None


def class_last(scores: Tensor) -> Tensor:
    """Reshape scores to [samples, positions, classes]. 4-D scores have their classes on axis 1."""
    scores = scores.movedim(1, -1) if scores.dim() == 4 else scores
    return scores.reshape(len(scores), -1, scores.shape[-1])


def real_positions(output: Tensor, masks: list[Tensor]) -> Tensor:
    """A [samples, positions] mask, false at padding, for a [samples, positions, ...] output."""
    fitting = [mask.to(output.device) for mask in masks if mask.shape == output.shape[:2]]
    return fitting[-1] if fitting else output.new_ones(output.shape[:2], dtype=torch.bool)
