"""Made-up values for a model's inputs: token ids from all over a table, masks, and huge floats."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ptq.execution.batches import Batch, call, calls_watched, named_inputs
from ptq.execution.padding import mask_polarity
from ptq.execution.patching import left_as_it_was
from ptq.export.onnx.dry_run import without_products

Padding = Literal["none", "right", "everywhere"]


def embedded_inputs(model: nn.Module, batch: Batch) -> dict[str, int]:
    """The inputs that the model looks up in an embedding, each with the rows of its table."""
    names: dict[int, str] = {}
    rows: dict[str, int] = {}

    def on_model(given: Batch) -> None:
        for name, tensor in named_inputs(model, given).items():
            names[tensor.untyped_storage().data_ptr()] = name

    # Not a hook on each nn.Embedding: tables of positions take the ids only for their shape.
    class Lookups(TorchFunctionMode):
        def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            if func is F.embedding and (name := names.get(args[0].untyped_storage().data_ptr())):
                rows[name] = min(len(args[1]), rows.get(name, len(args[1])))
            return func(*args, **(kwargs or {}))

    with left_as_it_was(model), without_products(model), calls_watched(model, on_model), Lookups():
        call(model, batch)
    return rows


class Values:
    """Seeded replacements for the tensors of a batch."""

    def __init__(self, rows: Mapping[str, int], special: Iterable[int]) -> None:
        """`rows` is from `embedded_inputs`. `special` are numbers that the model or the graph
        mentions, and so might treat apart when they come as an id."""
        self.rows, self.special = rows, sorted(set(special))
        self.generator = torch.Generator().manual_seed(0)

    def fresh(self, name: str, like: Tensor, gain: float = 1.0) -> Tensor:
        """New values of the same kind. Floats are about `gain` times as large as in `like`."""
        if _is_mask(name, like) or not like.numel():
            return like
        if like.is_floating_point():
            values = like.detach().cpu().float()
            noise = torch.randn(like.shape, generator=self.generator)
            spread = values.std(correction=0).nan_to_num(0, 0, 0) or 1.0
            return (gain * (values + spread / 2 * noise)).to(like)
        if name not in self.rows:  # nothing says which values are valid, but for those it holds
            order = torch.randperm(like.numel(), generator=self.generator)
            return like.flatten()[order].reshape(like.shape)
        rows = self.rows[name]
        special = torch.tensor([rows - 1, 0, *(n for n in self.special if 0 < n < rows)])
        special = special[torch.randperm(len(special), generator=self.generator)]
        rest = torch.randperm(rows, generator=self.generator).repeat(like.numel() // rows + 1)
        ids = torch.cat([special[: like.numel() // 2], rest])[: like.numel()]
        return ids[torch.randperm(len(ids), generator=self.generator)].reshape(like.shape).to(like)

    def masked(self, name: str, like: Tensor, padding: Padding) -> Tensor:
        """A mask with this padding. Any other tensor is returned as it is."""
        real = mask_polarity(name)
        if real is not None and like.dim() == 2:
            return _as_mask(self._real_tokens(len(like), like.shape[1], padding), like, real)
        if padding != "everywhere" or not (_is_mask(name, like) and like.dim() and like.numel()):
            return like
        if like.is_floating_point() and not ((like == 0) | (like == 1)).all():
            return like
        # Its meaning is unknown. The first position stays, so that no row ends up empty.
        flips = (torch.rand(like.shape, generator=self.generator) < 0.3).to(like.device)
        flips[..., 0] = False
        return ((like != 0) ^ flips).to(like)

    def _real_tokens(self, rows: int, length: int, padding: Padding) -> Tensor:
        real = torch.ones(rows, length, dtype=torch.bool)
        if padding == "everywhere":
            real = torch.rand(rows, length, generator=self.generator) > 0.2
            # The same for all masks of one shape, since what a left pad gives is undefined.
            real[::2, : length // 4] = False
            real[::2, length // 4] = real[1::2, 0] = True
        if padding != "none":
            real[-1, max(length // 4 + 1, length * 3 // 4) :] = False
        return real


def without_empty_rows(name: str, tensor: Tensor) -> Tensor:
    """Cutting a padded batch short may leave a sample with no token. Such a row becomes real."""
    real = mask_polarity(name)
    if real is None or tensor.dim() != 2 or tensor.is_floating_point():
        return tensor
    return tensor.masked_fill(((tensor != 0) != real).all(dim=1, keepdim=True), real)


def _is_mask(name: str, tensor: Tensor) -> bool:
    return name.endswith("mask") or tensor.dtype == torch.bool


def _as_mask(real_tokens: Tensor, like: Tensor, polarity: bool) -> Tensor:
    """In the convention of `like`: true or false at real tokens, or else added to the scores."""
    if like.is_floating_point() and (not polarity or like.min() < 0 or not like.any()):
        lowest = like.min().item() if like.min() < 0 else torch.finfo(like.dtype).min
        return like.new_zeros(like.shape).masked_fill(~real_tokens.to(like.device), lowest)
    return (real_tokens == polarity).to(like)
