"""A file of tensors: ready-made model inputs, with the samples along the first axis."""

import inspect
import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from ptq.data.sampling import DataOptions, draw
from ptq.errors import PtqError, explained, listing
from ptq.execution.labels import LABELS, needs_labels
from ptq.execution.limits import require_within_positions

SUFFIXES = (".safetensors", ".npz", ".npy", ".pt", ".pth")


def tensor_samples(
    files: Sequence[Path], model: nn.Module, count: int, options: DataOptions
) -> list[dict[str, Tensor]]:
    """Draw up to `count` samples from files of tensors.

    Each sample maps the names of the forward's arguments to tensors. A single positional input has
    the name "".
    """
    path = options.data
    with explained(f"cannot read {path}"):
        parts = [read_file(file) for file in files]
        if any(part.keys() != parts[0].keys() for part in parts):
            raise ValueError("its files do not all hold the same tensors")
        joined = {name: [part[name] for part in parts] for name in parts[0]}
        tensors = {name: torch.cat(each) if each[1:] else each[0] for name, each in joined.items()}
    tensors, labels = inputs_and_labels(tensors, options, has_labels=not needs_labels(model))
    parameters = inspect.signature(model.forward).parameters
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    unknown = [name for name in tensors if name not in parameters]
    if len(tensors) == 1 and unknown:
        tensors = {"": tensors[unknown[0]]}
    elif unknown and not takes_any:
        raise PtqError(
            f"{path} holds {listing(unknown)}, but the model's forward takes "
            f"{listing(list(parameters))}. Rename the tensors, or choose with --column a,b"
        )
    tensors |= labels if options.labelled else {}
    sizes = {len(tensor) if tensor.dim() else -1 for tensor in tensors.values()}
    if len(sizes) > 1 or -1 in sizes:
        shapes = listing([f"{name} {list(t.shape)}" for name, t in tensors.items()])
        raise PtqError(f"the tensors in {path} need one first axis that counts samples: {shapes}")
    require_within_positions(
        model, {n or getattr(model, "main_input_name", n): t.shape for n, t in tensors.items()}
    )
    chosen = draw(range(max(sizes, default=0)), count, options)
    return [{name: tensor[i].clone() for name, tensor in tensors.items()} for i in chosen]


def inputs_and_labels(
    tensors: dict[str, Tensor], options: DataOptions, has_labels: bool
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Those that --column chooses, and any labels. `has_labels` says that `labels` is no input."""
    wanted = (
        [name.strip() for name in options.column.split(",")] if options.column is not None else None
    )
    named = (*filter(None, [options.label_column]), *(wanted or ()))
    if missing := [name for name in named if name not in tensors]:
        raise PtqError(
            f"{options.data} has no tensor {missing[0]!r}. It has: {listing([*tensors])}"
        )
    label = options.label_column or (LABELS if has_labels else None)
    inputs = {name: tensors[name] for name in wanted or tensors if name != label}
    return inputs, {LABELS: tensors[label]} if label in tensors else {}


def read_file(path: Path) -> dict[str, Tensor]:
    suffix = path.suffix.lower()
    if suffix == ".safetensors":
        return load_file(path)
    if suffix in (".npy", ".npz"):
        arrays = np.load(path, mmap_mode="c", allow_pickle=False)
        arrays = {"": arrays} if suffix == ".npy" else arrays
        return {name: torch.from_numpy(array) for name, array in arrays.items()}
    try:
        content: Any = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        content = None
    if isinstance(content, list) and content and all(isinstance(t, Tensor) for t in content):
        raise PtqError(f"{path} holds a list. Save one tensor, made with torch.stack or torch.cat.")
    content = {"": content} if isinstance(content, Tensor) else content
    if not isinstance(content, dict) or not all(isinstance(t, Tensor) for t in content.values()):
        raise PtqError(f"{path} has to hold a tensor or a dict of tensors, and nothing else")
    return content
