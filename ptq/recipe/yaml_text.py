"""YAML as plain data, with the line of every key.

Scalars stay strings, and the recipe's types convert them. YAML's own guesses would read `1e-5`
as a string, the layer name `0` as a number and the layer name `no` as false.
"""

import re
from typing import Any

import yaml

from ptq.errors import PtqError

MOST_CHARACTERS = 1_000_000
MOST_VALUES = 100_000  # with aliases expanded
MOST_DEPTH = 12

Lines = dict[tuple[str | int, ...], int]
"""The line number of each key or list item, by its path from the root."""


def parse_yaml(text: str, origin: str) -> tuple[Any, Lines]:
    if len(text) > MOST_CHARACTERS:
        raise PtqError(f"{origin} is longer than a recipe may be ({MOST_CHARACTERS:,} characters)")
    # Text pasted from a page brings its code fence and no-break spaces. Line numbers stay the same.
    text = re.sub(r"(?m)^```\w* *$", "", text.replace("\N{NO-BREAK SPACE}", " "))
    lines: Lines = {}

    def convert(node: yaml.Node, path: tuple[str | int, ...]) -> Any:
        lines.setdefault(path, node.start_mark.line + 1)
        if len(path) > MOST_DEPTH or len(lines) > MOST_VALUES:
            raise _too_large(origin)
        if isinstance(node, yaml.ScalarNode):
            return None if node.style is None and node.value in ("", "~", "null") else node.value
        if isinstance(node, yaml.SequenceNode):
            return [convert(item, (*path, i)) for i, item in enumerate(node.value)]
        mapping: dict[str, Any] = {}
        for key, value in node.value:
            line = key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarNode):
                raise PtqError(f"{origin}, line {line}: a key has to be a plain name")
            if key.value in mapping:
                first = lines[*path, key.value]
                raise PtqError(
                    f"{origin}, line {line}: {key.value!r} is repeated from line {first}"
                )
            lines[*path, key.value] = line
            mapping[key.value] = convert(value, (*path, key.value))
        return mapping

    try:
        root = yaml.compose(text, Loader=yaml.BaseLoader)
    except RecursionError:
        raise _too_large(origin) from None
    except yaml.YAMLError as error:
        raise PtqError(_syntax_message(error, origin)) from error
    return (None if root is None else convert(root, ())), lines


def _too_large(origin: str) -> PtqError:
    return PtqError(
        f"{origin} is larger than a recipe may be: at most {MOST_DEPTH} levels of nesting and "
        f"{MOST_VALUES:,} values, with aliases expanded"
    )


def _syntax_message(error: yaml.YAMLError, origin: str) -> str:
    if not isinstance(error, yaml.MarkedYAMLError) or error.problem_mark is None:
        return f"{origin} is not valid YAML: {' '.join(str(error).split())}"
    problem = f"{error.context or ''} {error.problem}".strip()
    hint = ""
    if "alias" in problem:
        hint = " Put a pattern that starts with * in quotes."
    elif "escape" in problem:
        hint = " Put a regular expression in single quotes."
    elif "'\\t'" in problem:
        hint = " Use spaces, not tabs."
    return f"{origin}, line {error.problem_mark.line + 1}: not valid YAML ({problem}).{hint}"
