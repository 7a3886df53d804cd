"""Converting the labels in data files to the model's class indices."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ptq.data import columns
from ptq.data.rows import file_rows
from ptq.data.sampling import DataOptions
from ptq.data.streams import METADATA
from ptq.errors import PtqError, listing, warn
from ptq.execution.labels import UNLABELLED


def class_indices(labels: Sequence[Any], model: Any, origin: str) -> list[Tensor] | None:
    """Convert labels to class indices. None if no sample has a label.

    A label is a class's name in the model's config, or its index. An empty or negative label marks
    a sample as unlabelled.
    """
    names = _class_names(model)
    indices = [_index(label, names) for label in labels]
    for label, index in zip(labels, indices, strict=True):
        if index is None:
            raise PtqError(
                f"{origin} has the label {label!r}, which is neither a class index nor one of "
                f"the model's classes: {listing(list(names))}"
            )
    return None if set(indices) <= {UNLABELLED} else [torch.tensor(index) for index in indices]


def file_labels(
    everything: Sequence[Path], files: Sequence[Path], model: Any, options: DataOptions
) -> list[Any]:
    """The label of each of `files`: from the folder's metadata file, or else its subfolder's name.

    `everything` is all the files of the data, from which `files` were drawn.
    """
    folder = Path(options.data).expanduser()
    if not folder.is_dir():
        folder = Path(os.path.commonpath([file.parent for file in everything]))
    for name in METADATA:
        if (path := folder / name).is_file():
            asked = replace(options, column="file_name")
            rows = columns.values(file_rows(path, float("inf"), asked), "text", asked, str(path))
            known = {folder / file.replace("\\", "/"): label for file, label in rows}
            if missing := [file.name for file in files if file not in known]:
                warn(f"{path} has no row for {listing(missing, 3)}, so accuracy leaves them out")
            return [known.get(file) for file in files]
    if options.label_column is not None:
        raise PtqError(f"--label-column needs a {' or '.join(METADATA)} in {folder}")
    labels = [None if file.parent == folder else file.parent.name for file in files]
    names = _class_names(model)
    if unknown := sorted({str(label) for label in labels if _index(label, names) is None}):
        warn(f"no accuracy: these subfolders are not named for a class: {listing(unknown, 3)}")
        return [None] * len(files)
    return labels


def _class_names(model: Any) -> dict[str, int]:
    names = getattr(getattr(model, "config", None), "id2label", None) or {}
    return {str(name).strip().casefold(): int(index) for index, name in names.items()}


def _index(label: Any, names: Mapping[str, int]) -> int | None:
    text = "" if label is None else str(label).strip().casefold()
    if text in names:
        return names[text]
    if isinstance(label, bool):
        return int(label)
    if not text or re.fullmatch(r"-\d+(\.0*)?", text):  # GLUE marks its test rows with -1
        return UNLABELLED
    return int(float(text)) if re.fullmatch(r"\d{1,9}(\.0*)?", text) else None
