"""The names that tables usually give their columns."""

import re
from typing import Any
from unicodedata import normalize

TEXT_NAMES = ("text", "sentence", "content", "prompt", "document")
KNOWN_NAMES = {
    *TEXT_NAMES,
    *("sentence1", "premise", "question", "question1", "text1", "messages", "conversations"),
    *("completion", "instruction", "input", "output", "chosen", "rejected"),
    *("file_name", "image", "audio", "transcription", "caption", "tokens", "ner_tags"),
}


def plain(name: str) -> str:
    """Normalize a column's name for comparison."""
    return normalize("NFKC", name).strip().lower()


def names_sought(column: str | None) -> set[str]:
    """What marks a table's columns: the names in --column, or else the usual ones."""
    return set(map(plain, [column, *column.split(",")])) if column else KNOWN_NAMES


def is_prose(value: Any) -> bool:
    """Whether the value is a string with at least one letter, and no number such as 1e5."""
    has_letter = isinstance(value, str) and any(character.isalpha() for character in value)
    return has_letter and not re.fullmatch(r"\s*[-+]?[\d.]+[eE][-+]?\d+\s*", value)
