"""The same batch at another batch size or sequence length."""

import torch
from torch import Tensor, nn

from ptq.errors import PtqError
from ptq.running.batches import Batch, call, map_leaves, named_tensors


def resized(tensor: Tensor, axis: int, size: int) -> Tensor:
    """The tensor cut, or repeated, to `size` along an axis."""
    return tensor.index_select(axis, torch.arange(size, device=tensor.device) % tensor.shape[axis])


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
    try:
        call(model, batch)
    except PtqError:
        return False
    return True
