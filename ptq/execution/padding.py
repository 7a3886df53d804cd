"""Telling real tokens from padding, by the masks among a model's inputs."""

import re
from collections.abc import Mapping, Sequence
from math import prod
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

# The indices of the rows that a mask keeps. Finding them for each layer would make the host wait.
_REAL_ROWS = WeakIdKeyDictionary()


def mask_polarity(name: str) -> bool | None:
    """Whether the mask of this name is True or False at real tokens. None if it is no mask."""
    if name.endswith("attention_mask"):  # Hugging Face's convention
        return True
    return False if name.endswith("key_padding_mask") else None  # torch.nn's


def is_mask(name: str) -> bool:
    return name.endswith("mask")


def inputs_named_for(mask: str, inputs: Mapping[str, Tensor]) -> list[str]:
    """The inputs that a mask may cover, going by their names.

    A mask with a prefix covers the inputs with that prefix: decoder_attention_mask covers
    decoder_input_ids. A plain attention_mask covers the inputs with no such prefix.
    """
    stems = {n: re.sub(r"(attention_|key_padding_)?mask$", "", n) for n in filter(is_mask, inputs)}
    stem, prefixes = stems[mask], ("decoder_", *filter(None, stems.values()))
    others = [name for name in inputs if not is_mask(name)]
    return [n for n in others if (n.startswith(stem) if stem else not n.startswith(prefixes))]


def sequence_axes(mask: Tensor, x: Tensor) -> list[int]:
    """The one axis of `x` that could be a [batch, sequence] mask's sequence, or [] if none can."""
    return _matching_axes(mask, x)[1:] or ([0] if x.shape[:2] == mask.T.shape else [])


def masked_axes(inputs: Mapping[str, Tensor]) -> dict[tuple[str, int], tuple[str, int]]:
    """Map each axis of each mask to the input axis that it covers, both as (name, axis).

    Masks are matched to inputs by their names and shapes.
    """
    others = [name for name in inputs if not is_mask(name)]
    found: dict[tuple[str, int], tuple[str, int]] = {}
    for mask in filter(is_mask, inputs):
        for name in inputs_named_for(mask, inputs) or others:
            if axes := _matching_axes(inputs[mask], inputs[name]):
                found |= {(mask, own): (name, axis) for own, axis in enumerate(axes)}
                break
    return found


def _matching_axes(mask: Tensor, x: Tensor) -> list[int]:
    """The axes of `x` that have the mask's sizes, or [] if there are none.

    The leading axes are tried first, and then the batch axis together with the trailing axes.
    """
    if 2 <= mask.dim() <= x.dim():
        for axes in (range(mask.dim()), (0, *range(x.dim() - mask.dim() + 1, x.dim()))):
            if mask.shape == tuple(x.shape[axis] for axis in axes):
                return list(axes)
    return []


def token_masks(inputs: Mapping[str, Tensor]) -> list[Tensor]:
    """Each [batch, sequence] mask, true at real tokens. Empty when nothing is padded."""
    return list(named_token_masks(inputs).values())


def named_token_masks(inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """`token_masks`, each under its input's name."""
    masks = {}
    for name, tensor in inputs.items():
        real = mask_polarity(name)
        if real is not None and tensor.dim() == 2:
            additive = tensor.is_floating_point() and bool((tensor < 0).any())
            masks[name] = tensor == 0 if additive or not real else tensor != 0
    return masks if any(not mask.all() for mask in masks.values()) else {}


def real_rows(x: Tensor, masks: list[Tensor]) -> Tensor:
    """`x` as [rows, last axis], without the rows that are padding.

    A mask applies if its shape matches the leading axes of `x`: as it is, flattened into one axis,
    or as [sequence, batch]. If several apply, a row is kept when any of them marks it as real.
    """
    rows = x.reshape(prod(x.shape[:-1]), x.shape[-1] if x.dim() else 1)
    leading = x.shape[:-1]
    keep, used = None, []
    for mask in masks:
        if leading[: mask.dim()] == mask.shape or leading == (mask.numel(),):
            flat = mask.flatten()
        elif mask.dim() == 2 and leading[:2] == mask.T.shape:
            flat = mask.T.flatten()
        else:
            continue
        keep = flat if keep is None else keep | flat
        used.append(mask)
    if keep is None or not len(rows):
        return rows
    known = _REAL_ROWS.setdefault(used[0], {}) if len(used) == 1 else {}
    if (key := (leading, x.device)) not in known:
        known[key] = keep.to(x.device).repeat_interleave(len(rows) // len(keep)).nonzero()[:, 0]
    return rows.index_select(0, known[key])


def stretched(mask: Tensor, sizes: Sequence[int]) -> Tensor:
    """A [batch, ...] mask at other sizes, as after a stride. A place with any padding is out."""
    pool = getattr(F, f"adaptive_max_pool{len(sizes)}d")
    return pool((~mask)[:, None].float(), tuple(sizes))[:, 0] == 0


class Span(NamedTuple):
    """How a tensor inside a model holds the positions of a masked sequence."""

    axis: int
    repeats: int | None
    """How many of its places each position takes. None for no whole number, as after a stride."""
    offset: int = 0
    """How many places of its own come first, such as a class token or a convolution's zeros."""

    def fitted(self, mask: Tensor, length: int) -> Tensor:
        """The [batch, sequence] mask for a tensor that has `length` places."""
        if self.repeats is None:
            return stretched(mask, [length])
        mask = mask.repeat_interleave(self.repeats, dim=1)
        if (extra := length - mask.shape[1]) < 0:  # each place covers several, as a window does
            return mask.unfold(1, 1 - extra, 1).all(dim=2)
        return F.pad(mask, (offset := min(self.offset, extra), extra - offset), value=True)


def real_tokens(count: int, masks: list[Tensor]) -> Tensor:
    """Which of `count` tokens, flattened from [batch, sequence], are not padding. On the CPU."""
    real = torch.zeros(count, dtype=torch.bool)
    real[real_rows(torch.arange(count)[:, None], masks).flatten()] = True
    return real
