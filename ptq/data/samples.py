"""Turning the files or the data set that `--data` names into batches for one model."""

import inspect
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from ptq.data import audio, columns, images, labels, rows, streams, tensors, text
from ptq.data.prompts import Prompts
from ptq.data.sampling import DataOptions, draw
from ptq.errors import PtqError
from ptq.execution.batches import Batch, float_dtype_of
from ptq.execution.labels import LABELS, UNLABELLED
from ptq.models.hugging_face import is_causal_language_model
from ptq.models.processors import decoder_inputs, input_kind

Sample = dict[str, Tensor]
Files = Sequence[Path] | None
"""The files that `--data` names, or None if it names a `datasets` data set."""


@dataclass(frozen=True)
class Inputs:
    """Model inputs without their batch axis, and how to batch them."""

    items: list[Sample]
    batch_size: int
    pad_id: int = 0

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, part: slice) -> "Inputs":
        return replace(self, items=self.items[part])

    def tokens(self) -> int | None:
        """The number of tokens without padding, or None if the samples have no `input_ids`."""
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
        # Pad on the right, so that each token has the position that it would have unbatched.
        padding = self.pad_id if name.endswith("input_ids") else UNLABELLED if name == LABELS else 0
        return pad_sequence(values, batch_first=True, padding_value=padding)


Samples = Inputs | Prompts


def check_data(data: str) -> Files:
    """Return the files that `data` names. Call it early, to catch a wrong path before loading."""
    files, name = streams.expand(data), os.path.expanduser(data.partition(":")[0])
    if files and len(files) == 1 and streams.kind_of(files[0]) is None:
        known = ", ".join(filter(None, chain(*streams.KINDS.values())))
        raise PtqError(f"cannot read {files[0]}: --data takes files that end in {known}")
    is_hub_name = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) and not (
        streams.suffix_of(Path(name)) and streams.kind_of(Path(name))
    )
    if files is None and not (is_hub_name or os.path.isdir(name)):
        raise PtqError(f"the data {data!r} does not exist")
    return files


def read_samples(
    model: nn.Module, processor: Callable[[], Any], options: DataOptions, count: int
) -> Samples:
    """Read up to `count` samples for the model. Finding none is an error.

    `processor` loads the tokenizer or processor, and is called only if the data needs one.
    """
    files, wanted = check_data(options.data), input_kind(model)
    if options.steps is not None and wanted != "prompts":
        raise PtqError("--steps is for a diffusion pipeline")
    kinds = {"images": ("images", "tables"), "audio": ("audio", "tables")}.get(
        wanted, ("text", "tables")
    )
    kind = "tables"
    if files is not None:
        kind, files = streams.chosen(files, (*kinds, "tensors"), options.data)
    # A row has one label, so use labels only if the model predicts one class for a whole sample.
    classifies = re.search(r"(?<!Token)(?<!Frame)Classification", type(model).__name__)
    options = replace(options, labelled=options.labelled and bool(kind == "tensors" or classifies))

    samples: Samples
    if kind == "tensors":
        items = tensors.tensor_samples(files or (), model, count, options)
        samples = Inputs(items, options.batch_size or 8)
    elif wanted == "prompts":
        drawn = draw(_texts(kind, files, options, count), count, options)
        samples = Prompts(
            [(options.seed + i, str(p)) for i, (p, _) in enumerate(drawn)],
            processor(),
            options.steps,
        )
    elif wanted == "text":
        samples = _text_samples(model, processor(), kind, files, options, count)
    else:
        samples = _media_samples(model, processor(), kind, files, options, count)
    if not samples.items:
        raise PtqError(f"{options.data} is empty: it holds no samples for this model")
    if isinstance(samples, Inputs) and kind != "tensors":
        samples = replace(samples, items=[_fitted_to_model(item, model) for item in samples.items])
    return samples


def _fitted_to_model(item: Sample, model: nn.Module) -> Sample:
    """Drop the inputs that the model does not take, such as token types, and add decoder inputs."""
    names = inspect.signature(model.forward).parameters
    own = {name: tensor for name, tensor in item.items() if name in names and name != LABELS}
    return own | decoder_inputs(model, own) | ({LABELS: item[LABELS]} if LABELS in item else {})


def _table(files: Files, kind: str, options: DataOptions, count: int) -> Iterator[tuple[Any, Any]]:
    """Yield (value, label) for each row of the table files, or of the data set."""
    if files is None:
        yield from columns.values(
            rows.dataset_rows(options.data, count), kind, options, options.data
        )
    for path, budget in streams.budgets(files or (), options):
        yield from columns.values(rows.file_rows(path, budget, options), kind, options, str(path))


def _lines(files: Files, options: DataOptions) -> Iterator[str]:
    if column := options.label_column or options.column:
        raise PtqError(f"{options.data} is plain text, so it has no column {column!r}")
    for path, budget in streams.budgets(files or (), options):
        line = "\n"
        for line in streams.lines(path, budget, options, may_jump=True):
            yield line
        yield "" if line.endswith("\n") or len(files or ()) == 1 else "\n"


def _texts(kind: str, files: Files, options: DataOptions, count: int) -> Iterator[tuple[Any, Any]]:
    """Yield (text, label) for each row of a table, or for each non-empty line of plain text."""
    if kind == "tables":
        return _table(files, "text", options, count)
    return ((line, None) for line in map(str.strip, _lines(files, options)) if line)


def _with_labels(items: list[Sample], drawn: Any, model: nn.Module, origin: str) -> list[Sample]:
    indices = labels.class_indices([label for _, label in drawn], model, origin)
    if indices is None:
        return items
    return [item | {LABELS: index} for item, index in zip(items, indices, strict=True)]


def _media_samples(
    model: Any, processor: Any, kind: str, files: Files, options: DataOptions, count: int
) -> Inputs:
    if kind == "tables":
        drawn = draw(_table(files, input_kind(model), options, count), count, options)
    else:
        paths = draw(files or (), count, options)
        named = labels.file_labels(files or (), paths, model, options) if options.labelled else []
        drawn = list(zip_longest(paths, named))
    if input_kind(model) == "audio":
        items = [audio.features(clip, processor, options.data) for clip, _ in drawn]
    else:
        channels = getattr(model.config, "num_channels", 3)
        items = [images.pixels(image, processor, channels, options.data) for image, _ in drawn]
    one_size = len({item[model.main_input_name].shape for item in items}) == 1
    default = 1 if getattr(model.config, "is_encoder_decoder", False) else 8
    batch_size = (options.batch_size or default) if one_size else 1
    return Inputs(_with_labels(items, drawn, model, options.data), batch_size)


def _text_samples(
    model: Any, tokenizer: Any, kind: str, files: Files, options: DataOptions, count: int
) -> Inputs:
    length = text.sequence_length(model, tokenizer, options.seq_len)
    causal = is_causal_language_model(model)
    if kind == "text" and causal:
        items = text.windows(_lines(files, options), tokenizer, length, count, options)
    else:
        drawn = draw(_texts(kind, files, options, count), count, options)
        items = [text.tokenized(value, tokenizer, length) for value, _ in drawn]
        items = [s for s in _with_labels(items, drawn, model, options.data) if len(s["input_ids"])]
    pad_id = getattr(model.config, "pad_token_id", None)
    # Batches of 1 for a causal model, whose logits are large, and for a model that cannot pad.
    default = 1 if causal or pad_id is None else 8
    return Inputs(items, options.batch_size or default, max(pad_id or 0, 0))
