"""Chat messages: reading them as data sets spell them, and writing them as a model takes them."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from ptq.data.delimited import plain
from ptq.errors import PtqError, explained, listing, warn
from ptq.text_files import composed

Turn = dict[str, Any]
"""A `role`, its `content`, and whatever else a template may read, such as `tool_calls`."""

_ROLE_KEYS = ("role", "from", "speaker", "author")
_CONTENT_KEYS = ("content", "value", "text", "message", "utterance")
_AS_WRITTEN = "as_written"
_ROLES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "bot", "model", "ai", "chatgpt", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function"), "tool"),
}


def is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(t, Mapping) for t in value)


def turns_of(value: Any, role: str, where: str) -> list[Turn]:
    """A list of messages in any usual spelling; or a text, as one message of this `role`."""
    if not is_chat(value):
        # A template does its own spacing. Without one, the text's own parts it from the next.
        text = (value or "").strip()
        return [{"role": role, "content": text, _AS_WRITTEN: value}] if text else []
    turns = []
    for given in value:
        turn = {key: item for key, item in given.items() if item is not None}  # Parquet's gaps
        keys = [
            next((k for k in usual if k in turn), None) for usual in (_ROLE_KEYS, _CONTENT_KEYS)
        ]
        if keys[0] is not None and (keys[1] is not None or "tool_calls" in turn or len(turn) == 1):
            name = plain(str(turn.pop(keys[0]))).rstrip(".:")
            content = turn.pop(keys[1], "")
            turns.append(turn | {"role": _ROLES.get(name, name), "content": content})
        elif turn and {_ROLES.get(key, key) for key in turn} <= {"system", "user", "assistant"}:
            turns += [{"role": _ROLES.get(key, key), "content": text} for key, text in turn.items()]
        else:
            raise PtqError(
                f"{where}: a message has the keys {listing(list(given))}. It needs a role and a "
                "content. If this column is no chat, choose another with --column."
            )
    return turns


def rendered(turns: Sequence[Turn], tools: Any, templated: Any) -> tuple[str, bool]:
    """The chat as one text, and whether it went through the template of `templated`.

    That is a tokenizer or a processor. A template writes the special tokens itself.
    """
    if not getattr(templated, "chat_template", None):
        return composed(_plain(turns, tools)), False
    with explained("the model's chat template fails on the data"):
        text = templated.apply_chat_template(list(turns), tools=tools or None, tokenize=False)
        if tools and text == templated.apply_chat_template(list(turns), tokenize=False):
            warn("the model's chat template has no place for tools, so they are left out")
    return composed(text), True


def text_of(content: Any) -> str:
    """A message's content is a text, or a list of parts of which some are text."""
    if isinstance(content, list):
        return "\n".join(filter(None, map(text_of, content)))
    return composed(content.get("text") or "" if isinstance(content, Mapping) else str(content))


def _plain(turns: Sequence[Turn], tools: Any) -> str:
    """Everything in order, on lines of its own unless white space already parts two pieces."""
    pieces = [json.dumps(tools)] if tools else []
    for turn in turns:
        pieces.append(turn.get(_AS_WRITTEN) or text_of(turn["content"]))
        pieces += [json.dumps(call) for call in turn.get("tool_calls") or ()]
    text = ""
    for piece in filter(None, pieces):
        text += piece if not text or text[-1].isspace() or piece[0].isspace() else f"\n{piece}"
    return text.strip()
