"""Text with pictures or sound, for the models that take both, through their processor."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ptq.data import audio, chats, images
from ptq.data.chats import Turn
from ptq.data.examples import Example
from ptq.data.inputs import SCORED
from ptq.errors import PtqError, explained
from ptq.execution.limits import most_positions

_MARKS = re.compile(r"<(image|audio)>")  # as LLaVA's data sets, and their like, mark a place
_QUESTIONS = {"image": "Describe the picture.", "audio": "Transcribe the recording."}


def contrasted(example: Example, processor: Any, length: int, origin: str) -> dict[str, Tensor]:
    """One picture or sound with its caption, for a model with a tower for each, such as CLIP."""
    text = " ".join(example.texts or (chats.text_of(turn["content"]) for turn in example.turns))
    if not text or len(example.media) != 1:
        kind = "picture" if hasattr(processor, "image_processor") else "sound"
        raise PtqError(
            f"this model takes a {kind} and a text together, and {origin} has a sample without "
            "both. Give a folder of them with a metadata.csv of file_name and text."
        )
    # A model that takes no mask, such as SigLIP, was trained on texts padded to its full length.
    padding = "attention_mask" not in processor.tokenizer.model_input_names and "max_length"
    options = {"truncation": True, "max_length": length, "padding": padding}
    media = _media(example, processor, origin)
    with explained(f"the model's processor fails on {origin}"):
        inputs = processor(text=[text], text_kwargs=options, return_tensors="pt", **media)
    return {name: tensor[0] for name, tensor in inputs.items()}


def conversed(
    example: Example, model: Any, processor: Any, length: int, origin: str
) -> dict[str, Tensor]:
    """A chat as a whole batch of one. Its media and system prompt do not count against `length`."""
    turns, tokenizer = _turns(example, origin), processor.tokenizer

    def written(turns: Sequence[Turn]) -> str:
        if processor.chat_template:
            return chats.rendered(turns, example.tools, processor)[0]
        plain = [turn | {"content": _with_marks(turn["content"], processor)} for turn in turns]
        return chats.rendered(plain, example.tools, tokenizer)[0]

    text, media = written(turns), _media(example, processor, origin)
    has_start = bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)
    with explained(f"the model's processor fails on {origin}"):
        inputs = processor(
            text=[text], add_special_tokens=not has_start, return_tensors="pt", **media
        )
    if example.audio and not any(
        "audio" in n or "input_features" in n or "input_values" in n for n in inputs
    ):
        raise PtqError(f"the model's processor leaves out the sound of {origin}")
    preamble = chats.preamble_length(
        turns,
        lambda some: tokenizer.encode(
            written(some), add_special_tokens=not has_start, verbose=False
        ),
    )

    ids = inputs["input_ids"]
    marks = [getattr(model.config, f"{kind}_token_id", None) for kind in _QUESTIONS]
    is_medium = torch.isin(ids[0], torch.tensor([mark for mark in marks if mark is not None]))
    needed = max(preamble + 1, int(is_medium.nonzero().max()) + 1 if is_medium.any() else 0)
    if needed > (limit := most_positions(model) or ids.shape[1]):
        raise PtqError(
            f"a sample's pictures, sound and system prompt in {origin} need {needed} tokens, and "
            f"the model's limit is {limit}. Use fewer or smaller ones."
        )
    free = preamble if preamble > length // 2 else 0
    end = min(limit, max(needed, int(((~is_medium).cumsum(0) <= free + length).sum())))
    tensors = {name: t for name, t in inputs.items() if isinstance(t, torch.Tensor)}
    tensors |= {SCORED: torch.arange(ids.shape[1])[None] >= free} if free else {}
    return {name: t[:, :end] if t.shape == ids.shape else t for name, t in tensors.items()}


def _media(example: Example, processor: Any, origin: str) -> dict[str, Any]:
    """The example's pictures and sounds, as the processor's arguments."""
    media: dict[str, Any] = {}
    if example.images:
        media["images"] = [images.opened(each, origin).convert("RGB") for each in example.images]
    if example.audio:
        extractor = getattr(processor, "feature_extractor", None) or processor.audio_processor
        media["sampling_rate"] = rate = extractor.sampling_rate
        media["audio"] = [audio.waveform(clip, rate, origin) for clip in example.audio]
    return media


def _turns(example: Example, origin: str) -> list[Turn]:
    """Messages whose contents are lists of parts, with one part for each picture or sound.

    A caption becomes the answer to a plain question. Media with no place of their own go first.
    """
    turns, texts = list(example.turns), example.texts
    if not turns:
        question = _QUESTIONS["image" if example.images else "audio"]
        texts = texts if texts[1:] or not example.media else (question, *texts)
        turns = [
            {"role": r, "content": t} for r, t in zip(("user", "assistant"), texts, strict=False)
        ]
    turns = [turn | {"content": _parts(turn["content"])} for turn in turns]
    first = next((turn for turn in turns if turn["role"] == "user"), turns[0])
    for kind, name, given in (
        ("audio", "sounds", example.audio),
        ("image", "pictures", example.images),
    ):
        places = sum(part["type"] == kind for turn in turns for part in turn["content"])
        if places not in (0, len(given)):
            raise PtqError(f"a chat in {origin} marks {places} {name}, and has {len(given)}")
        first["content"][:0] = [{"type": kind}] * (len(given) - places)
    return turns


def _parts(content: Any) -> list[dict[str, Any]]:
    if isinstance(content, list):
        return [part if isinstance(part, dict) else _parts(part)[0] for part in content]
    parts: list[dict[str, Any]] = []
    for index, piece in enumerate(_MARKS.split(str(content))):  # text and marks take turns
        if index % 2 or piece.strip():
            parts.append({"type": piece} if index % 2 else {"type": "text", "text": piece.strip()})
    return parts


def _with_marks(parts: list[dict[str, Any]], processor: Any) -> str:
    def written(part: dict[str, Any]) -> str:
        if (kind := part["type"]) not in _QUESTIONS:
            return chats.text_of(part)
        return str(getattr(processor, f"{kind}_token", f"<{kind}>"))

    return "\n".join(map(written, parts))
