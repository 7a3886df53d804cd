"""Optimum's classes: which of them loads a model, and what it feeds to the model's graph.

The table follows optimum/onnxruntime/modeling.py, modeling_decoder.py and modeling_seq2seq.py in
optimum-onnx 0.1.0.
"""

import inspect
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from ptq.errors import PtqError, listing
from ptq.execution.batches import Batch, named_inputs
from ptq.execution.fixed_shapes import Tensors
from ptq.execution.labels import LABELS
from ptq.export.optimum.model_types import MODEL_TYPES
from ptq.layers.records import record_of
from ptq.models.decoding import decoder_inputs
from ptq.models.heads import has_head
from ptq.models.hugging_face import is_transformers_model


class Task(NamedTuple):
    loader: str
    """The name of Optimum's class."""
    inputs: tuple[str, ...]
    """The inputs that it can pass on to the model."""
    outputs: tuple[str, ...] = ("logits",)
    """The outputs that it reads."""
    kind: Literal["encoder", "decoder", "encoder-decoder"] = "encoder"


MASK, DECODER_IDS, DECODER_MASK = "attention_mask", "decoder_input_ids", "decoder_attention_mask"
_TEXT, _IMAGE, _SOUND = ("input_ids", MASK, "token_type_ids"), ("pixel_values",), ("input_values",)
_SPEECH = (*_SOUND, "input_features", MASK)


def _with_decoder(loader: str, *inputs: str) -> Task:
    return Task(loader, (*inputs, DECODER_IDS, DECODER_MASK), kind="encoder-decoder")


# By transformers' name for the head. The first match counts: BART is listed as a masked LM too.
_TASKS = {
    "SPEECH_SEQ_2_SEQ": _with_decoder("ORTModelForSpeechSeq2Seq", *_SPEECH),
    "SEQ_TO_SEQ_CAUSAL_LM": _with_decoder("ORTModelForSeq2SeqLM", "input_ids", MASK),
    "IMAGE_TEXT_TO_TEXT": _with_decoder("ORTModelForVision2Seq", *_IMAGE),
    "MASKED_LM": Task("ORTModelForMaskedLM", _TEXT),
    "CAUSAL_LM": Task("ORTModelForCausalLM", ("input_ids", MASK), kind="decoder"),
    "SEQUENCE_CLASSIFICATION": Task("ORTModelForSequenceClassification", _TEXT),
    "TOKEN_CLASSIFICATION": Task("ORTModelForTokenClassification", _TEXT),
    "MULTIPLE_CHOICE": Task("ORTModelForMultipleChoice", _TEXT),
    "QUESTION_ANSWERING": Task(
        "ORTModelForQuestionAnswering", _TEXT, ("start_logits", "end_logits")
    ),
    "IMAGE_CLASSIFICATION": Task("ORTModelForImageClassification", _IMAGE),
    "SEMANTIC_SEGMENTATION": Task("ORTModelForSemanticSegmentation", _IMAGE),
    "AUDIO_CLASSIFICATION": Task("ORTModelForAudioClassification", _SPEECH),
    "CTC": Task("ORTModelForCTC", _SOUND),
}
_FEATURES = Task(
    "ORTModelForFeatureExtraction",
    (*_TEXT, "position_ids", *_IMAGE, *_SPEECH),
    ("last_hidden_state",),
)
# These take a mask and never read it. Optimum passes none to them unless the user gives one.
_IGNORE_THE_MASK = {"whisper"}
# Arguments that do not change what a model computes.
_WITHOUT_EFFECT = (LABELS, "use_cache", "return_dict")


def task_of(model: Any) -> Task:
    """How Optimum runs this model. One that it cannot load is refused."""
    name = type(model).__name__
    if not is_transformers_model(model):
        raise PtqError(
            f"Optimum loads only models from transformers, and this is a {name}. "
            "Use --format onnx, or ptq.export_onnx."
        )
    if model.config.model_type not in MODEL_TYPES:
        raise PtqError(
            f"Optimum needs transformers 4, which cannot read the config of the model type "
            f"{model.config.model_type!r} of {name}. Use --format onnx, or ptq.export_onnx."
        )
    task = next((task for head, task in _TASKS.items() if has_head(model, head)), _FEATURES)
    has_both = getattr(model.config, "is_encoder_decoder", False)
    if task.kind != "encoder" and has_both != (task.kind == "encoder-decoder"):
        raise PtqError(f"Optimum has no class that generates with a {name}. Use --format onnx.")
    if task.kind != "encoder":
        config = getattr(model.config, "decoder", model.config)
        needed = ("hidden_size", "num_attention_heads")
        if lacking := [key for key in needed if not hasattr(config, key)]:
            raise PtqError(f"{task.loader} needs {listing(lacking)}, which {name}'s config lacks")
    return task


def finds_padding(model: Any, task: Task) -> bool:
    """Whether the graph has to make its own mask: the model needs one, and Optimum passes none.

    A model of sound needs one if it was trained with one, which its layer norms show, or if it was
    calibrated with one.
    """
    if task.inputs != _SOUND:
        return False
    signature = record_of(model).signature
    had_mask = signature is not None and MASK in signature.items["1"].items
    return had_mask or getattr(model.config, "feat_extract_norm", None) == "layer"


def fed(model: Any, task: Task, batch: Batch) -> Tensors:
    """The model's inputs as Optimum passes them. A batch that it cannot pass is refused."""
    given = batch.kwargs | named_inputs(model, batch)
    given = {k: v for k, v in given.items() if v is not None and k not in _WITHOUT_EFFECT}
    if task.kind == "encoder" and "input_ids" in given:  # BART's classifier derives these itself
        given = {k: v for k, v in given.items() if k not in (DECODER_IDS, DECODER_MASK)}
    if model.config.model_type in _IGNORE_THE_MASK or finds_padding(model, task):
        given.pop(MASK, None)
    if odd := [k for k, v in given.items() if k not in task.inputs or not isinstance(v, Tensor)]:
        raise PtqError(
            f"{task.loader} cannot pass {listing(odd)} to a {type(model).__name__}. It takes the "
            f"tensors {listing(task.inputs, 9)}. Use --format onnx, or ptq.export_onnx."
        )
    given = _with_defaults(model, task, given)
    return {name: given[name] for name in task.inputs if name in given}


def _with_defaults(model: Any, task: Task, given: Tensors) -> Tensors:
    """Add what the example left out. Optimum would silently drop an input that the graph lacks."""
    takes, defaults = inspect.signature(model.forward).parameters, {}
    if (ids := given.get("input_ids")) is not None:
        if MASK in takes:
            defaults[MASK] = torch.ones_like(ids)
        if "token_type_ids" in takes and getattr(model.config, "type_vocab_size", 0) > 1:
            defaults["token_type_ids"] = torch.zeros_like(ids)
    inputs = defaults | given
    if task.kind == "encoder-decoder":
        if DECODER_IDS not in inputs:
            sample = {name: tensor[0] for name, tensor in inputs.items() if name != DECODER_MASK}
            answer, samples = decoder_inputs(model, sample)[DECODER_IDS], len(inputs[min(inputs)])
            inputs[DECODER_IDS] = answer.repeat(samples, 1)
        inputs.setdefault(DECODER_MASK, torch.ones_like(inputs[DECODER_IDS]))
    return inputs
