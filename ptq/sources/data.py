"""`--data`: from a file, a folder or a data set's name to batches for one model."""

import inspect
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from ptq.errors import PtqError
from ptq.running.batches import Batch, float_dtype_of
from ptq.sources import images, tables, tensors, text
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
            batches.append(Batch((inputs[""],), {}) if "" in inputs else Batch((), inputs))
        return batches

    def _stack(self, name: str, values: list[Tensor]) -> Tensor:
        if values[0].dim() != 1:
            return torch.stack(values)
        # On the right, so that positions are those of the sample alone.
        padding = self.pad_id if name == "input_ids" else 0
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
    return tables.read_column(data, options.column, of_images, count)


def _image_samples(
    model: Any, processor: Any, path: Path, options: DataOptions, count: int
) -> Samples:
    if _is_text_file(path):
        raise PtqError(f"the model takes images, and {path} is text. Pass a folder of images.")
    if path.is_dir() and not any(path.rglob("*.parquet")):
        found = images.image_files(path)
    else:
        found = _column(path, options, count, of_images=True)
    channels = getattr(model.config, "num_channels", 3)
    items = [
        images.pixels(i, processor, channels, options.data) for i in draw(found, count, options)
    ]
    one_size = len({item["pixel_values"].shape for item in items}) == 1
    return Samples(items, (options.batch_size or 8) if one_size else 1)


def _text_samples(
    model: Any, tokenizer: Any, path: Path, options: DataOptions, count: int
) -> Samples:
    if path.is_dir() and any(p.suffix.lower() in images.SUFFIXES for p in path.iterdir()):
        raise PtqError(f"the model takes text, and {path} is a folder of images")
    length = text.sequence_length(model, tokenizer, options.seq_len)
    causal = is_causal_language_model(model)
    if _is_text_file(path) and causal:
        items = text.windows(path, tokenizer, length, count, options)
    else:
        rows = text.lines_of(path) if _is_text_file(path) else _column(path, options, count, False)
        items = text.tokenized(draw(rows, count, options), tokenizer, length)
    # A tokenizer may add inputs, such as token types, that this model does not have.
    parameters = inspect.signature(model.forward).parameters
    items = [{name: t for name, t in item.items() if name in parameters} for item in items]
    pad_id = getattr(model.config, "pad_token_id", None)
    # A causal model's logits are large, and a classifier with no pad token takes no batch.
    default = 1 if causal or pad_id is None else 8
    return Samples(items, options.batch_size or default, max(pad_id or 0, 0))
