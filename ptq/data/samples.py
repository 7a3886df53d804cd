"""Turning the files or the data set that `--data` names into batches for one model."""

import inspect
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ptq.data import audio, chats, for_graphs, images, labels, multimodal, streams, tensors, text
from ptq.data.columns import Wanted
from ptq.data.drawing import Source
from ptq.data.examples import Example
from ptq.data.inputs import SCORED, Inputs, Reading, Sample
from ptq.data.prompts import Prompts
from ptq.data.sampling import DataOptions, draw
from ptq.errors import PtqError, warn
from ptq.execution.batches import is_graph
from ptq.execution.labels import LABELS
from ptq.models.decoding import decoder_inputs
from ptq.models.hugging_face import class_name, is_causal_language_model, is_transformers_model
from ptq.models.masking import is_masked_language_model, with_masks
from ptq.models.processors import input_kind, media_beside_text, tokenizer_of

Samples = Inputs | Prompts
Files = Sequence[Path] | None
"""The files that `--data` names, or None if it names a `datasets` data set."""


def check_data(data: str) -> Files:
    """Return the files that `data` names. Call it early, to catch a wrong path before loading."""
    files, name = streams.expand(data), os.path.expanduser(data.partition(":")[0])
    if files and len(files) == 1 and streams.kind_of(files[0]) is None:
        known = ", ".join(filter(None, chain(*streams.KINDS.values())))
        raise PtqError(f"cannot read {files[0]}: --data takes files that end in {known}")
    is_hub_name = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) and not (
        streams.suffix_of(Path(name)) and streams.kind_of(Path(name))
    )
    if files is None and not (is_hub_name or os.path.isdir(name)):
        raise PtqError(f"the data {data!r} does not exist")
    return files


def read_samples(
    model: nn.Module, processor: Callable[[], Any], options: DataOptions, count: int, skip: int = 0
) -> Samples:
    """Read up to `count` samples for the model. Finding none is an error.

    `processor` loads the tokenizer or processor, and is called only if the data needs one. `skip`
    says that the caller has the first so many, so that they may be left out if that saves work.
    """
    takes = input_kind(model)
    if options.steps is not None and takes != "prompts":
        raise PtqError("--steps is for a diffusion pipeline")
    if is_graph(model) and "tensors" not in map(streams.kind_of, check_data(options.data) or ()):
        processor()  # if there is none, what the graph takes is only a guess
    source = _source(model, takes, options)
    samples: Samples
    if source.kind == "tensors" and is_graph(model):
        samples = for_graphs.tensor_calls(source.files or (), model, count, options)
    elif source.kind == "tensors":
        items = tensors.tensor_samples(source.files or (), model, count, options)
        samples = Inputs(items, options.batch_size or 8)
    elif takes == "prompts":
        prompts = [_plain_text(example) for example in source.examples(count)]
        samples = Prompts(list(enumerate(prompts, options.seed)), processor(), options.steps)
    elif takes in ("images", "audio"):
        samples = _media_samples(model, processor(), source, count, skip)
    elif source.kind == "text" and is_causal_language_model(model):
        tokenizer = tokenizer_of(processor())
        length = text.sequence_length(model, tokenizer, options.seq_len)
        windows = text.windows(source.lines(), tokenizer, length, count, options)
        samples = _batched([_as_inputs(window, model) for window in windows], model, options)
    else:
        examples = _with_clips(source.examples(count), processor(), count, options)
        examples = examples[skip:] or examples[-1:]
        with_media = takes == "multimodal" and (
            any(example.media for example in examples) or not is_causal_language_model(model)
        )
        make = _multimodal_samples if with_media else _text_samples
        samples = make(model, processor(), examples, source)
    if not samples.items:
        raise PtqError(f"{options.data} is empty: it holds no samples for this model")
    if is_graph(model) and isinstance(samples, Inputs) and source.kind != "tensors":
        samples = for_graphs.fitted(samples, model, options)
    tokenizer = None if source.kind == "tensors" else tokenizer_of(processor())
    return replace(samples, reading=Reading(source.encodings, source.columns_used, tokenizer))


def _source(model: Any, takes: str, options: DataOptions) -> Source:
    files, kind = check_data(options.data), "tables"
    media = (takes,) if takes in ("images", "audio") else media_beside_text(model)
    if files is not None:
        # A table may name the pictures beside it, and a .txt file describe a picture or a sound.
        described = {file.with_suffix("") for file in files if streams.kind_of(file) in media}
        if takes == "multimodal" and any(streams.kind_of(file) == "tables" for file in files):
            files = [file for file in files if streams.kind_of(file) not in media]
        files = [f for f in files if f.suffix != ".txt" or f.with_suffix("") not in described]
        preferred = ("tables", *media, "text") if takes == "multimodal" else (*media, "tables")
        choices = (*(preferred if media else ("text", "tables")), "tensors")
        kind, files = streams.chosen(files, choices, options.data)
    name = class_name(model)
    wanted = Wanted(
        media=media,
        needs_media=takes in ("images", "audio"),
        generates=is_transformers_model(model) and model.can_generate(),
        tags_tokens=name.endswith("TokenClassification"),
        marks_answers=name.endswith("ForQuestionAnswering") and takes == "text",
    )
    classifies = (
        kind == "tensors" or wanted.marks_answers or re.search(r"(?<!Frame)Classification", name)
    )
    return Source(
        kind, files, replace(options, labelled=options.labelled and bool(classifies)), wanted
    )


def _plain_text(example: Example) -> str:
    return " ".join(example.texts) or chats.rendered(example.turns, example.tools, None)[0]


def _as_inputs(item: Sample, model: nn.Module, answer: list[int] | None = None) -> Sample:
    """Drop the inputs that the model does not take, such as token types, and add decoder inputs."""
    if is_graph(model):  # `for_graphs.fitted` sees to that
        return item
    names = inspect.signature(model.forward).parameters
    own = {
        name: tensor for name, tensor in item.items() if name in (*names, SCORED) and name != LABELS
    }
    return own | decoder_inputs(model, own, answer)


def _with_labels(items: list[Sample], given: list[Any], model: Any, source: Source) -> list[Sample]:
    options = source.options
    if not (options.labelled and (indices := labels.class_indices(given, model, options.data))):
        return items
    return [item | {LABELS: index} for item, index in zip(items, indices, strict=True)]


def _batched(items: list[Sample], model: Any, options: DataOptions) -> Inputs:
    pad_id = getattr(model.config, "pad_token_id", None)
    # Batches of 1 for a causal model, whose logits are large, and for a model that cannot pad.
    default = 1 if is_causal_language_model(model) or pad_id is None else 8
    return Inputs(items, options.batch_size or default, max(pad_id or 0, 0))


def _text_samples(model: Any, processor: Any, examples: list[Example], source: Source) -> Inputs:
    options, tokenizer, items = source.options, tokenizer_of(processor), []
    length = text.sequence_length(model, tokenizer, options.seq_len)
    answers_apart = source.wanted.generates and not is_causal_language_model(model)
    if not tokenizer.chat_template and any(len(example.turns) > 2 for example in examples):
        warn(
            "the model's tokenizer has no template for chats, so messages are joined as plain text"
        )
    if any(example.media for example in examples):
        raise PtqError(f"{options.data} names pictures or sound, and the model takes only text")
    answers: list[list[int] | None] = [None] * len(examples)
    for index, example in enumerate(examples := list(examples)):
        if answers_apart and example.turns[1:] and example.turns[-1]["role"] == "assistant":
            said = chats.text_of(example.turns[-1]["content"])
            encoded = tokenizer(said, add_special_tokens=False, verbose=False)
            answers[index] = encoded["input_ids"][:length]
            examples[index] = replace(example, turns=example.turns[:-1])
    room = options.seq_len or min(text.MOST_WITH_PREAMBLE, text.position_limit(model, tokenizer))
    rows = text.encoded_rows(examples, tokenizer, length, room)
    for example, (encoded, _), answer in zip(examples, rows, answers, strict=True):
        item = {name: torch.tensor(values, dtype=torch.int64) for name, values in encoded.items()}
        items.append(_as_inputs(item, model, answer) if encoded["input_ids"] else item)
        if options.labelled and source.wanted.tags_tokens and any(e.label for e in examples):
            items[-1][LABELS] = labels.token_labels(example, encoded, model, options.data)
        elif options.labelled and source.wanted.marks_answers and any(e.label for e in examples):
            items[-1][LABELS] = labels.answer_labels(example, encoded, options.data)
    if is_masked_language_model(model) and (mask_id := tokenizer.mask_token_id) is not None:
        for item in items:
            item["input_ids"] = with_masks(item["input_ids"], mask_id, tokenizer.all_special_ids)
            item[SCORED] = item["input_ids"] == mask_id
    if is_causal_language_model(model) and any(row.preamble for row in rows):
        for item, row in zip(items, rows, strict=True):
            item[SCORED] = torch.arange(len(item["input_ids"])) >= row.preamble
    if not (source.wanted.tags_tokens or source.wanted.marks_answers):
        items = _with_labels(items, [example.label for example in examples], model, source)
    return _batched([item for item in items if len(item["input_ids"])], model, options)


def _multimodal_samples(
    model: Any, processor: Any, examples: list[Example], source: Source
) -> Inputs:
    options, tokenizer = source.options, tokenizer_of(processor)
    if tokenizer is processor:
        raise PtqError("pictures and sound need the model's whole processor, and it has none")
    for kind, name in (("images", "pictures"), ("audio", "sound")):
        if kind not in source.wanted.media and any(getattr(e, kind) for e in examples):
            raise PtqError(f"{options.data} names {name}, which the model does not take")
    length = text.sequence_length(model, tokenizer, options.seq_len)
    if is_causal_language_model(model):
        items = [multimodal.conversed(e, model, processor, length, options.data) for e in examples]
        return Inputs([_as_inputs(item, model) for item in items], 1, already_batched=True)
    items = [multimodal.contrasted(e, processor, length, options.data) for e in examples]
    return Inputs(
        [_as_inputs(i, model) for i in items], options.batch_size or 8, tokenizer.pad_token_id or 0
    )


def _with_clips(
    examples: list[Example], processor: Any, count: int, options: DataOptions
) -> list[Example]:
    """Up to `count` examples, with clips for sounds. A long recording gives one for each part."""
    if not any(example.audio for example in examples):
        return examples
    cut, seconds = [], audio.most_seconds(getattr(processor, "feature_extractor", processor))
    for example in examples:
        parts = [audio.clips_of(recording, seconds, options.data) for recording in example.audio]
        for index in range(max(map(len, parts), default=1)):
            clips = tuple(own[index % len(own)] for own in parts)
            if example.texts and not all(clip.is_whole for clip in clips):
                warn(f"recordings over {seconds:g} s are divided, and lose their transcript")
                example = replace(example, texts=())
            cut.append(replace(example, audio=clips))
    return cut if len(cut) == len(examples) else draw(cut, count, options)


def _media_samples(model: Any, processor: Any, source: Source, count: int, skip: int) -> Inputs:
    options, tokenizer = source.options, tokenizer_of(processor)
    examples = _with_clips(source.examples(count), processor, count, options)
    examples, items, transcripts = examples[skip:] or examples[-1:], [], []
    for example in examples:
        said = " ".join(example.texts) or None
        if example.audio:
            extractor = getattr(processor, "feature_extractor", processor)
            item = audio.features(example.audio[0], extractor, options.data)
        else:
            channels = getattr(model.config, "num_channels", 3)
            converter = getattr(processor, "image_processor", processor)
            item = images.pixels(example.images[0], converter, channels, options.data)
        # A decoder writes its first word as it does any other, after a space.
        answer = (
            tokenizer.encode(f" {said}", add_special_tokens=False) if said and tokenizer else None
        )
        items.append(_as_inputs(item, model, answer))
        transcripts.append(said)
    given = [example.label for example in examples]
    if options.labelled and source.kind != "tables" and all(label is None for label in given):
        files = [e.audio[0].recording if e.audio else e.images[0] for e in examples]
        given = labels.folder_labels(files, source.folder, model)
    one_size = len({item[model.main_input_name].shape for item in items}) == 1
    default = 1 if getattr(model.config, "is_encoder_decoder", False) else 8
    batch_size = (options.batch_size or default) if one_size else 1
    return Inputs(_with_labels(items, given, model, source), batch_size, transcripts=transcripts)
