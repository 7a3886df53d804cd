"""`--data`: from a file, a folder or a data set's name to batches for one model."""

import inspect
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from ptq.errors import PtqError
from ptq.running.batches import Batch, float_dtype_of
from ptq.running.labels import LABELS, UNLABELLED
from ptq.sources import images, labels, tables, tensors, text
from ptq.sources.hugging_face import is_causal_language_model
from ptq.sources.sampling import DataOptions, draw

_TEXT_SUFFIXES = (".txt", ".text", ".md", ".raw", ".tokens", "")
_SUFFIXES = (*_TEXT_SUFFIXES, *tables.SUFFIXES, *tensors.SUFFIXES)

Sample = dict[str, Tensor]


@dataclass(frozen=True)
class Samples:
    """Model inputs without their batch axis, and how to batch them."""

    items: list[Sample]
    batch_size: int
    pad_id: int = 0

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, part: slice) -> "Samples":
        return Samples(self.items[part], self.batch_size, self.pad_id)

    def tokens(self) -> int | None:
        ids = [s.get("attention_mask", s["input_ids"] >= 0) for s in self.items if "input_ids" in s]
        return sum(int(mask.sum()) for mask in ids) if ids else None

    def batches(self, model: nn.Module) -> list[Batch]:
        dtype = float_dtype_of(model)
        batches = []
        for start in range(0, len(self), self.batch_size):
            group = self.items[start : start + self.batch_size]
            inputs = {name: self._stack(name, [s[name] for s in group]) for name in group[0]}
            inputs = {k: t.to(dtype) if t.is_floating_point() else t for k, t in inputs.items()}
            batches.append(Batch((inputs.pop(""),) if "" in inputs else (), inputs))
        return batches

    def _stack(self, name: str, values: list[Tensor]) -> Tensor:
        if values[0].dim() != 1:
            return torch.stack(values)
        # On the right, so that positions are those of the sample alone.
        padding = {"input_ids": self.pad_id, LABELS: UNLABELLED}.get(name, 0)
        return pad_sequence(values, batch_first=True, padding_value=padding)


def check_data(data: str) -> None:
    """Catch a wrong path before a model is loaded."""
    path = Path(os.path.expanduser(data))
    if path.is_file() and path.suffix.lower() not in _SUFFIXES:
        known = ", ".join(filter(None, _SUFFIXES))
        raise PtqError(
            f"cannot read {data}: --data takes an image folder or a file ending in {known}"
        )
    name = data.partition(":")[0]
    is_hub_name = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) and path.suffix.lower() not in filter(
        None, _SUFFIXES
    )
    if not (path.exists() or is_hub_name or os.path.isdir(name)) or not data:
        raise PtqError(f"the data {data!r} does not exist")


def read_samples(
    model: nn.Module, processor: Callable[[], Any], options: DataOptions, count: int
) -> Samples:
    """Up to `count` samples, and at least one. `processor` is called only if the data needs it."""
    check_data(options.data)
    path = Path(os.path.expanduser(options.data))
    if path.is_file() and path.suffix.lower() in tensors.SUFFIXES:
        samples = Samples(
            tensors.tensor_samples(path, model, count, options), options.batch_size or 8
        )
    elif getattr(model, "main_input_name", None) == "pixel_values":
        samples = _image_samples(model, processor(), path, options, count)
    else:
        samples = _text_samples(model, processor(), path, options, count)
    if not samples.items:
        raise PtqError(f"{options.data} is empty: it holds no samples for this model")
    return samples


def _is_text_file(path: Path) -> bool:
    return path.is_file() and path.suffix.lower() in _TEXT_SUFFIXES


def _column(path: Path, options: DataOptions, count: int, of_images: bool) -> Any:
    # A Path drops a trailing slash and the like, which a data set's name has to keep.
    data = str(path) if path.exists() else options.data
    wanted = options.labelled, options.label_column
    return draw(tables.read_column(data, options.column, of_images, count, *wanted), count, options)


def _with_labels(items: list[Sample], rows: Any, model: nn.Module, origin: str) -> list[Sample]:
    indices = labels.class_indices([label for _, label in rows], model, origin)
    if indices is None:
        return items
    return [item | {LABELS: index} for item, index in zip(items, indices, strict=True)]


def _image_samples(
    model: Any, processor: Any, path: Path, options: DataOptions, count: int
) -> Samples:
    if _is_text_file(path):
        raise PtqError(f"the model takes images, and {path} is text. Pass a folder of images.")
    if path.is_dir() and not any(path.rglob("*.parquet")):
        files = draw(images.image_files(path), count, options)
        named = options.labelled and labels.image_labels(path, files, model, options.label_column)
        rows = list(zip_longest(files, named or ()))
    else:
        rows = _column(path, options, count, of_images=True)
    channels = getattr(model.config, "num_channels", 3)
    items = [images.pixels(image, processor, channels, options.data) for image, _ in rows]
    items = _with_labels(items, rows, model, options.data)
    one_size = len({item["pixel_values"].shape for item in items}) == 1
    return Samples(items, (options.batch_size or 8) if one_size else 1)


def _text_samples(
    model: Any, tokenizer: Any, path: Path, options: DataOptions, count: int
) -> Samples:
    if path.is_dir() and any(p.suffix.lower() in images.SUFFIXES for p in path.iterdir()):
        raise PtqError(f"the model takes text, and {path} is a folder of images")
    length = text.sequence_length(model, tokenizer, options.seq_len)
    causal = is_causal_language_model(model)
    if _is_text_file(path) and options.label_column:
        raise PtqError(f"{path} is plain text, so it has no column {options.label_column!r}")
    # Only a model that gives one class for a whole text can be held to a row's label.
    classifies = not causal and "ForMaskedLM" not in type(model).__name__
    options = replace(options, labelled=options.labelled and classifies)
    if _is_text_file(path) and causal:
        items = text.windows(path, tokenizer, length, count, options)
    elif _is_text_file(path):
        items = text.tokenized(draw(text.lines_of(path), count, options), tokenizer, length)
    else:
        rows = _column(path, options, count, of_images=False)
        items = text.tokenized((row for row, _ in rows), tokenizer, length)
        items = _with_labels(items, rows, model, options.data)
    # A tokenizer may add inputs, such as token types, that this model does not have.
    names = {LABELS, *inspect.signature(model.forward).parameters}
    items = [{k: t for k, t in s.items() if k in names} for s in items if len(s["input_ids"])]
    pad_id = getattr(model.config, "pad_token_id", None)
    # A causal model's logits are large, and a classifier with no pad token takes no batch.
    default = 1 if causal or pad_id is None else 8
    return Samples(items, options.batch_size or default, max(pad_id or 0, 0))
