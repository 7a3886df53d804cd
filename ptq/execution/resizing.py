"""The same batch at another batch size or sequence length."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from ptq.errors import PtqError
from ptq.execution.batches import Batch, call, map_leaves, named_inputs, named_tensors, with_tensors
from ptq.execution.patching import left_as_it_was

Axis = tuple[str, int]
"""An input's name, and the index of one of its axes."""


def resized(tensor: Tensor, axis: int, size: int) -> Tensor:
    """The tensor cut, or repeated, to `size` along an axis."""
    return tensor.index_select(axis, torch.arange(size, device=tensor.device) % tensor.shape[axis])


def with_axes(model: nn.Module, batch: Batch, sizes: Mapping[Axis, int]) -> Batch:
    """The batch with some axes cut or repeated to these sizes. The model may not accept it."""
    inputs = named_inputs(model, batch)
    for (name, axis), size in sizes.items():
        if inputs[name].shape[axis] != size:
            inputs[name] = resized(inputs[name], axis, size)
    return with_tensors(batch, inputs.values())


def batch_size(batch: Batch) -> int:
    return next((len(tensor) for tensor in named_tensors(batch).values() if tensor.dim()), 0)


def with_samples(batch: Batch, size: int) -> Batch:
    """The batch cut or repeated to `size` samples. The model may not accept it."""
    current = batch_size(batch)
    if current in (0, size):
        return batch
    return map_leaves(lambda t: resized(t, 0, size) if t.shape[:1] == (current,) else t, batch)


def with_few_tokens(batch: Batch, most: int) -> Batch:
    """The batch with its token ids and masks cut short. The model may not accept it."""
    return map_leaves(lambda t: t if t.dim() != 2 or t.is_floating_point() else t[:, :most], batch)


def accepts(model: nn.Module, batch: Batch) -> bool:
    """Whether the model runs on the batch without an error. Its attributes are restored after."""
    try:
        with left_as_it_was(model):
            call(model, batch)
    except PtqError:
        return False
    return True
