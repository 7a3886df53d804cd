"""Chat messages: reading them as data sets spell them, and writing them as a model takes them."""

import ast
import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from ptq.data.names import plain
from ptq.data.preambles import common_length
from ptq.errors import PtqError, explained, listing, warn
from ptq.text_files import composed

Turn = dict[str, Any]
"""A `role`, its `content`, and whatever else a template may read, such as `tool_calls`."""

_ROLE_KEYS = ("role", "from", "speaker", "author")
_CONTENT_KEYS = ("content", "value", "text", "message", "utterance")
_SAID_KEYS = (*_CONTENT_KEYS, "tool_calls", "function_call")
_AS_WRITTEN = "as_written"
_SYSTEM = ("system", "developer")
_ROLES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "bot", "model", "ai", "chatgpt", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function"), "tool"),
}


def is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(t, Mapping) for t in value)


def has_roles(value: Any) -> bool:
    """Whether the value is a list of messages, and not of some other records."""
    first = value[0] if is_chat(value) else {}
    role = plain(str(first.get("role") or first.get("from"))).rstrip(".:")
    is_role = _ROLES.get(role, role) in (*_SYSTEM, "user", "assistant", "tool")
    return is_role and any(key in first for key in _SAID_KEYS)


def decoded(cell: Any) -> Any:
    """A chat that a table holds as JSON text, or as Python prints it. Any other cell as it is."""
    if isinstance(cell, str) and re.match(r"\s*\[\s*\{", cell):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError):
                if has_roles(chat := parse(cell.strip())):
                    return chat
    return cell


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
        if keys[0] is not None and (turn.keys() & set(_SAID_KEYS) or len(turn) == 1):
            name = plain(str(turn.pop(keys[0]))).rstrip(".:")
            content = turn.pop(keys[1], "")
            if name == "function_call":  # ShareGPT's way to write a call
                turn["function_call"], content = content, ""
            elif _is_data(content):  # a tool's result. A server gets it as JSON text
                content = json.dumps(content, ensure_ascii=False)
            if calls := _calls_of(turn, where):
                turn["tool_calls"] = calls
            turns.append(turn | {"role": _ROLES.get(name, name), "content": content})
        elif turn and {_ROLES.get(key, key) for key in turn} <= {"system", "user", "assistant"}:
            turns += [{"role": _ROLES.get(key, key), "content": text} for key, text in turn.items()]
        else:
            raise PtqError(
                f"{where}: a message has the keys {listing(list(given))}. It needs a role and a "
                "content. If this column is no chat, choose another with --column."
            )
    return turns


def _is_data(content: Any) -> bool:
    """Whether a message's content is records of some kind, and not parts such as text or images."""
    records = content if is_chat(content) else [content] if isinstance(content, Mapping) else []
    part_keys = {"type", "text", "image", "audio", "video"}
    return bool(records) and not any(part_keys & record.keys() for record in records)


def _calls_of(turn: Turn, where: str) -> list[Any]:
    """Take a message's tool calls out of it, and return them as a server gives them to a template.

    OpenAI's format has a call's arguments as JSON text, and a template expects them parsed.
    """

    def parsed(value: Any) -> Any:
        return json.loads(value.strip() or "{}") if isinstance(value, str) else value

    def listed(value: Any) -> list[Any]:
        return value if isinstance(value, list) else [value] if value else []

    def with_arguments(call: Any) -> Any:
        if "function" in call:
            return call | {"function": with_arguments({"arguments": {}} | call["function"])}
        return call | {"arguments": parsed(call["arguments"])} if "arguments" in call else call

    with explained(f"{where}: a tool call, or its arguments, is not a JSON object"):
        calls = listed(parsed(turn.pop("tool_calls", None)))
        older = listed(parsed(turn.pop("function_call", None)))
        calls = [*calls, *({"type": "function", "function": call} for call in older)]
        return [with_arguments(call) for call in calls]


def rendered(turns: Sequence[Turn], tools: Any, templated: Any) -> tuple[str, bool]:
    """The chat as one text, and whether it went through the template of `templated`.

    That is a tokenizer or a processor. A template writes the special tokens itself. A chat that
    awaits an answer ends with the prompt for it, as on a server.
    """
    if not getattr(templated, "chat_template", None):
        return composed(_plain(turns, tools)), False
    awaits = bool(turns) and turns[-1]["role"] != "assistant"
    apply = partial(templated.apply_chat_template, tokenize=False, add_generation_prompt=awaits)
    with explained("the model's chat template fails on the data"):
        try:
            text = apply(list(turns), tools=tools or None)
        except TypeError:  # a template such as DeepSeek's joins a call's arguments to its own text
            text = apply(turns := list(map(_with_arguments_as_text, turns)), tools=tools or None)
        if tools and text == apply(list(turns)):
            warn("the model's chat template has no place for tools, so they are left out")
    return composed(text), True


def _with_arguments_as_text(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_with_arguments_as_text, value))
    if not isinstance(value, dict):
        return value
    as_text = partial(json.dumps, ensure_ascii=False)
    return {
        k: (as_text if k == "arguments" else _with_arguments_as_text)(v) for k, v in value.items()
    }


def preamble_length(turns: Sequence[Turn], encode: Callable[[Sequence[Turn]], list[int]]) -> int:
    """How many tokens come before the text of the first message that is not the system's."""
    first = next((i for i, turn in enumerate(turns) if turn["role"] not in _SYSTEM), None)
    if first is None:
        return 0
    said = turns[first]["content"]
    other = [{"type": "text", "text": "~"}, *said] if isinstance(said, list) else f"~ {said}"
    changed = [*turns[:first], turns[first] | {"content": other, _AS_WRITTEN: None}]
    return common_length(encode(turns), encode([*changed, *turns[first + 1 :]]))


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
