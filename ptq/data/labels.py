"""Converting the labels in data files to the model's class indices."""

import ast
import re
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import zip_longest
from pathlib import Path
from typing import Any
from unicodedata import normalize

import torch
from torch import Tensor

from ptq.data.examples import Example, as_list
from ptq.data.rows import ClassLabel
from ptq.errors import PtqError, explained, listing, warn
from ptq.execution.labels import UNLABELLED
from ptq.text_files import composed


def class_indices(labels: Sequence[Any], model: Any, origin: str) -> list[Tensor] | None:
    """Convert labels to class indices. None if no sample has a label.

    A label is a class's name in the model's config, or its index. An empty or negative label marks
    a sample as unlabelled.
    """
    names = _class_names(model)
    if classes := next((each.names for each in labels if isinstance(each, ClassLabel)), None):
        if (meanings := _meanings(tuple(classes), tuple(names.items()))) is None:
            warn(
                f"no accuracy: the classes of {origin} ({listing(classes, 3)}) have other names "
                f"than the model's ({listing(list(names), 3)}). Give both the same names."
            )
            return None
        labels = [
            meanings[each.number] if isinstance(each, ClassLabel) else each for each in labels
        ]
        if all(isinstance(meaning, int) for meaning in meanings):
            names = {}  # these are indices, even if a class is named by a number
    indices = [_index(label, names) for label in labels]
    has_minus_one = any(_number(label) == -1 for label in labels) and "-1" not in names
    if has_minus_one and 1 in indices and 0 not in indices:
        raise PtqError(
            f"{origin} has the labels -1 and 1, and -1 usually marks a row with no label. "
            f"Write each as a class index from 0, or as its name: {listing(list(names))}"
        )
    for label, index in zip(labels, indices, strict=True):
        if index is None:
            raise PtqError(
                f"{origin} has the label {label!r}, which is neither a class index nor one of "
                f"the model's classes: {listing(list(names))}"
            )
    return None if set(indices) <= {UNLABELLED} else [torch.tensor(index) for index in indices]


@cache
def _meanings(
    classes: tuple[str, ...], model: tuple[tuple[str, int], ...]
) -> Sequence[str | int] | None:
    """What each of a data set's classes is to the model: its name, or else its index.

    The indices count if the model's classes have no names, or if nearly all names agree, place by
    place. None if neither the names nor the indices can be trusted.
    """
    names, own = dict(model), list(map(_folded, classes))
    if names.keys() >= set(own) and len(set(own)) == len(own):
        return classes
    agreeing = sum(own[index : index + 1] == [name] for name, index in model)
    is_moved = any(name in own and own[index : index + 1] != [name] for name, index in model)
    nearly_all = agreeing and not is_moved and len(own) - agreeing <= max(1, len(own) // 20)
    unnamed = all(name == f"label_{index}" for name, index in model)
    return range(len(classes)) if nearly_all or unnamed else None


def folder_labels(files: Sequence[Path], folder: Path, model: Any) -> list[Any]:
    """The name of each file's subfolder, if those are the model's classes."""
    labels = [None if file.parent == folder else file.parent.name for file in files]
    names = _class_names(model)
    if unknown := sorted({str(label) for label in labels if _index(label, names) is None}):
        warn(f"no accuracy: these subfolders are not named for a class: {listing(unknown, 3)}")
        return [None] * len(files)
    return labels


def token_labels(example: Example, encoded: Any, model: Any, origin: str) -> Tensor:
    """Each word's label on its first token. Other tokens are unlabelled."""
    result = torch.full((len(encoded["input_ids"]),), UNLABELLED)
    words, tags = example.words or " ".join(example.texts).split(), as_list(example.label, origin)
    if not isinstance(tags, list) or (len(tags) == 1 < len(words)):
        warn(f"{origin} has rows without a label for each word, so accuracy leaves them out")
        return result
    if len(tags) != len(words):
        raise PtqError(f"{origin} has a row with {len(words)} words and {len(tags)} labels")
    position = 0
    for word, index in zip(words, class_indices(tags, model, origin) or (), strict=False):
        position = example.texts[0].find(word.strip(), position)
        if word.strip() and (token := encoded.char_to_token(position)) is not None:
            result[token] = index
        position += len(word.strip())
    return result


def answer_labels(example: Example, encoded: Any, origin: str) -> Tensor:
    """The first and the last token of each answer that the sample's context still holds.

    As in SQuAD, a question with an empty list of answers has the span (0, 0).
    """
    if not example.texts[1:]:
        raise PtqError(f"answers need a question and its context. Name both columns of {origin}.")
    context, answers = example.texts[1], _answers(example.label, origin)
    spans = [0, 0] if answers == [] else []
    for text, near in answers or ():
        text = composed(text).strip()
        places = [match.start() for match in re.finditer(f"(?={re.escape(text)})", context)]
        if not places:
            raise PtqError(f"{origin} has the answer {text[:60]!r}, which is not in its context")
        start = min(places, key=lambda place: abs(place - near))
        ends = [
            encoded.char_to_token(at, sequence_index=1) for at in (start, start + len(text) - 1)
        ]
        spans += [] if None in ends else ends
    return torch.tensor(spans or [UNLABELLED] * 2)


def _answers(cell: Any, origin: str) -> list[tuple[str, int]] | None:
    """Each answer's text and about where it starts. None for a row that has no label."""
    if isinstance(cell, str) and re.match(r"\s*(\{|\[\s*[]{'\"])", cell):  # nested, in a CSV
        with explained(f"{origin}: cannot read the answers {cell[:60]!r}"):
            cell = ast.literal_eval(cell.strip())
    if cell is None or (isinstance(cell, str) and not cell.strip()):
        return None
    found: list[tuple[str, int]] = []
    for answer in cell if isinstance(cell, list) else [cell]:
        answer = answer if isinstance(answer, Mapping) else {"text": answer}
        if "text" not in answer:
            raise PtqError(f"{origin} has answers without a `text`: {listing(list(answer))}")
        texts, starts = (
            value if isinstance(value, list) else [value]
            for value in (answer["text"], answer.get("answer_start"))
        )
        pairs = zip_longest(texts, starts[: len(texts)])
        found += [(str(text), _number(start) or 0) for text, start in pairs if str(text).strip()]
    return found


def _class_names(model: Any) -> dict[str, int]:
    names = getattr(getattr(model, "config", None), "id2label", None) or {}
    return {_folded(name): int(index) for index, name in names.items()}


def _index(label: Any, names: Mapping[str, int]) -> int | None:
    text = "" if label is None else _folded(label)
    if text in names:
        return names[text]
    if isinstance(label, bool):
        return int(label)
    number = _number(text) if text else -1
    if number is None or number >= 2**31:
        return None
    return UNLABELLED if number < 0 else number  # GLUE marks its test rows with -1


def _number(label: Any) -> int | None:
    """A whole number, however it is written: `1`, `+1`, `1.0` or `1e0`."""
    try:
        number = float(_folded(label))
    except ValueError:
        return None
    return int(number) if number.is_integer() else None


def _folded(name: Any) -> str:
    return normalize("NFKC", str(name)).strip().casefold()
