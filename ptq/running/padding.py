"""Telling real tokens from padding, by the masks among a model's inputs."""

from collections.abc import Mapping
from math import prod

from torch import Tensor


def mask_polarity(name: str) -> bool | None:
    """The value that marks a real token in the input of this name; None if it is no mask."""
    if name.endswith("attention_mask"):  # Hugging Face's convention
        return True
    return False if name.endswith("key_padding_mask") else None  # torch.nn's


def token_masks(inputs: Mapping[str, Tensor]) -> list[Tensor]:
    """Each [batch, sequence] mask, true at real tokens. Empty when nothing is padded."""
    masks = []
    for name, tensor in inputs.items():
        real = mask_polarity(name)
        if real is not None and tensor.dim() == 2:
            additive = tensor.is_floating_point() and bool((tensor < 0).any())
            masks.append(tensor == 0 if additive or not real else tensor != 0)
    return masks if any(not mask.all() for mask in masks) else []


def real_rows(x: Tensor, masks: list[Tensor]) -> Tensor:
    """`x` as [rows, last axis], less the rows that are padding.

    A mask applies when its shape is that of the leading axes: [batch, sequence, ...], the two
    flattened into one, or [sequence, batch, ...]. Where several apply, any may keep a row.
    """
    rows = x.reshape(prod(x.shape[:-1]), x.shape[-1] if x.dim() else 1)
    leading = x.shape[:-1]
    keep = None
    for mask in masks:
        if leading[:2] == mask.shape or leading == (mask.numel(),):
            flat = mask.flatten()
        elif leading[:2] == mask.T.shape:
            flat = mask.T.flatten()
        else:
            continue
        keep = flat if keep is None else keep | flat
    if keep is None or not len(rows):
        return rows
    return rows[keep.to(x.device).repeat_interleave(len(rows) // len(keep))]
