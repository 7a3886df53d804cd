"""Pictures with text, for models that take both, through their processor."""

from typing import Any

import torch
from torch import Tensor

from ptq.data import chats, images
from ptq.data.chats import Turn
from ptq.data.examples import Example
from ptq.errors import PtqError, explained

_PLACEHOLDER = "<image>"  # as LLaVA's data sets mark a picture in a message
_QUESTION = "Describe the picture."


def contrasted(example: Example, processor: Any, length: int, origin: str) -> dict[str, Tensor]:
    """One picture and its caption, for a model with a tower for each, such as CLIP."""
    text = " ".join(example.texts or (chats.text_of(turn["content"]) for turn in example.turns))
    if not text or len(example.media) != 1:
        raise PtqError(
            f"this model takes a picture and a text together, and {origin} has a sample without "
            "both. Give a folder of pictures with a metadata.csv of file_name and text."
        )
    # A model that takes no mask, such as SigLIP, was trained on texts padded to its full length.
    padding = "attention_mask" not in processor.tokenizer.model_input_names and "max_length"
    options = {"truncation": True, "max_length": length, "padding": padding, "return_tensors": "pt"}
    picture = images.opened(example.media[0], origin).convert("RGB")
    with explained(f"the model's processor fails on {origin}"):
        inputs = processor(text=[text], images=[picture], **options)
    return {name: tensor[0] for name, tensor in inputs.items()}


def conversed(
    example: Example, model: Any, processor: Any, length: int, origin: str
) -> dict[str, Tensor]:
    """A chat about pictures, as a whole batch of one. Only its text counts against `length`."""
    pictures = [images.opened(each, origin).convert("RGB") for each in example.media]
    turns, tokenizer = _turns(example, origin), processor.tokenizer
    mark = str(getattr(processor, "image_token", _PLACEHOLDER))
    if not processor.chat_template:
        turns = [{"role": t["role"], "content": _with_marks(t["content"], mark)} for t in turns]
    text, _ = chats.rendered(
        turns, example.tools, processor if processor.chat_template else tokenizer
    )
    has_start = bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)
    with explained(f"the model's processor fails on {origin}"):
        given = {"images": pictures} if pictures else {}
        inputs = processor(
            text=[text], add_special_tokens=not has_start, return_tensors="pt", **given
        )

    ids = inputs["input_ids"]
    is_picture = ids[0] == getattr(model.config, "image_token_id", -1)
    after_pictures = int(is_picture.nonzero().max()) + 1 if is_picture.any() else 0
    end = max(after_pictures, int(((~is_picture).cumsum(0) <= length).sum()))
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None) or end
    if after_pictures > limit:
        raise PtqError(
            f"a sample's pictures in {origin} need {after_pictures} tokens, and the model's limit "
            f"is {limit}. Use fewer or smaller pictures."
        )
    tensors = {name: t for name, t in inputs.items() if isinstance(t, torch.Tensor)}
    return {n: t[:, : min(end, limit)] if t.shape == ids.shape else t for n, t in tensors.items()}


def _turns(example: Example, origin: str) -> list[Turn]:
    """Messages whose contents are lists of parts, with one part for each picture.

    A caption becomes the answer to a plain question. Pictures with no place of their own go first.
    """
    turns = list(example.turns)
    if not turns:
        texts = (
            example.texts if example.texts[1:] or not example.media else (_QUESTION, *example.texts)
        )
        turns = [
            {"role": r, "content": t} for r, t in zip(("user", "assistant"), texts, strict=False)
        ]
    turns = [turn | {"content": _parts(turn["content"])} for turn in turns]
    places = sum(part["type"] == "image" for turn in turns for part in turn["content"])
    if places not in (0, len(example.media)):
        raise PtqError(f"a chat in {origin} marks {places} pictures, and has {len(example.media)}")
    first = next((turn for turn in turns if turn["role"] == "user"), turns[0])
    first["content"][:0] = [{"type": "image"}] * (len(example.media) - places)
    return turns


def _parts(content: Any) -> list[dict[str, Any]]:
    if isinstance(content, list):
        return [part if isinstance(part, dict) else _parts(part)[0] for part in content]
    parts: list[dict[str, Any]] = []
    for index, piece in enumerate(str(content).split(_PLACEHOLDER)):
        parts += [{"type": "image"}] * bool(index)
        parts += [{"type": "text", "text": piece.strip()}] * bool(piece.strip())
    return parts


def _with_marks(parts: list[dict[str, Any]], mark: str) -> str:
    return "\n".join(mark if part["type"] == "image" else chats.text_of(part) for part in parts)
